use serde_json::json;
use slipway_resources::lifecycle::Phase;

use crate::observe::{APPLIED, ServeState, own_annotation};
use crate::testing::{CONFIG, GROUP, HEAD, World, service_manifest};

const NEWER: &str = "applications: [{import_path: 'a:c'}]";

fn serving() -> (World, String) {
    let world = World::serving(service_manifest());
    let cluster = world.selected().unwrap();
    (world, cluster)
}

fn phase_and_reason(world: &World) -> (Phase, String) {
    (world.record().phase, world.record().reason)
}

fn config_of(world: &World, cluster: &str) -> String {
    world.get(cluster)["metadata"]["annotations"][own_annotation::CONFIG]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn traffic_moves_only_to_a_running_config_with_a_ready_endpoint() {
    let (mut world, old) = serving();
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    let new = world.pending();
    let stays = |world: &mut World, reason: &str| {
        world.wait(600);
        assert_eq!(phase_and_reason(world), (Phase::Upgrading, reason.into()));
        assert_eq!((world.selected(), world.names("RayCluster").len()), (Some(old.clone()), 2));
    };
    stays(&mut world, "HeadNotReady");
    world.set_ready(&world.pods(&new)[0].meta.name, true);
    stays(&mut world, "AwaitingDashboard");
    world.set_application_status(&new, "DEPLOYING", true);
    stays(&mut world, "Deploying");
    world.set_application_status(&new, "DEPLOY_FAILED", true);
    stays(&mut world, "ApplicationFailed");
    world.set_application_status(&new, "RUNNING", false);
    world.patch(
        &world.pods(&new)[0].meta.name,
        "/metadata/labels",
        &json!({"ray.io/serve": "false"}),
    );
    stays(&mut world, "ZeroServeEndpoints");

    // An observation of the previous config says nothing about the new one.
    world.set_application_status(&new, "RUNNING", true);
    world.patch("a", "/spec", &json!({"serveConfigV2": NEWER}));
    stays(&mut world, "AwaitingDashboard");
    assert_eq!([config_of(&world, &old), config_of(&world, &new)], [CONFIG, NEWER]);

    world.run_everything();
    assert_eq!(world.selected().as_ref(), Some(&new));
    world.observations.clear();
    world.wait(61);
    assert_eq!(world.names("RayCluster"), [old, new.clone()]);
    world.wait(1);
    assert_eq!(world.names("RayCluster"), [new]);
    assert_eq!(world.events(), "created running upgrading running");
}

#[test]
fn with_no_deletion_delay_the_old_cluster_still_outlasts_the_switch() {
    let (mut world, old) = serving();
    world.patch("a", "/spec", &json!({"rayClusterDeletionDelaySeconds": 0}));
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    world.run_everything();
    let new = world.selected().unwrap();
    assert_eq!(world.names("RayCluster"), [old, new.clone()]);
    world.wait(2);
    assert_eq!(world.names("RayCluster"), [new]);
}

#[test]
fn an_old_clusters_pods_do_not_drain_unless_they_have_their_own_way_to_stop() {
    let ray = json!({"name": "ray", "image": "ray:1"});
    let other = json!({"name": "logs"});
    let hooked = json!({"name": "ray", "lifecycle": {"preStop": {"sleep": {"seconds": 9}}}});
    for (worker, skips_drain) in [
        (json!({"terminationGracePeriodSeconds": 30}), true),
        (json!({"containers": [ray, {"name": "autoscaler"}]}), true),
        (json!({"terminationGracePeriodSeconds": 300}), false),
        (json!({"containers": [hooked]}), false),
        (json!({"containers": [ray, other]}), false),
        (json!({"initContainers": [{"name": "logs", "restartPolicy": "Always"}]}), false),
    ] {
        let (mut world, old) = serving();
        let pods = Vec::from_iter(world.pods(&old).iter().map(|pod| pod.meta.name.clone()));
        world.patch(&pods[1], "/spec", &worker);
        world.edit("a", HEAD, json!({"image": "ray:2"}));
        world.run_everything();
        world.wait(61);
        assert!(world.skip_drain.is_empty());
        world.wait(1);
        assert_eq!(world.skip_drain, pods[..=usize::from(skips_drain)], "{worker}");
    }
}

#[test]
fn losing_every_replica_is_an_outage_though_ray_says_running() {
    let (mut world, cluster) = serving();
    world.observe_serve(&cluster, ServeState::NoReplicas("None.".into()), "RUNNING", true);
    world.settle();
    assert_eq!(world.record().reason, "NoReplicas");
    world.run_everything();
    assert_eq!(world.events(), "created running degraded running");
}

#[test]
fn reverting_an_edit_abandons_the_new_cluster() {
    let (mut world, old) = serving();
    let pods = world.names("Pod");
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    world.edit("a", HEAD, json!({"image": "ray:1"}));
    assert_eq!((world.names("RayCluster"), world.names("Pod")), (vec![old], pods));
    assert_eq!(world.record().phase, Phase::Running);
}

#[test]
fn a_config_and_a_further_group_are_applied_in_place() {
    let (mut world, cluster) = serving();
    let mut groups = service_manifest()["spec"]["rayClusterConfig"]["workerGroupSpecs"].take();
    let mut more = groups[0].clone();
    more["groupName"] = "more".into();
    crate::json::push(&mut groups, more);
    world.edit(
        "a",
        "/spec",
        json!({"serveConfigV2": NEWER, "rayClusterConfig": {"workerGroupSpecs": groups}}),
    );
    assert_eq!((world.names("RayCluster"), world.names("Pod").len()), (vec![cluster.clone()], 3));
    assert_eq!(
        (config_of(&world, &cluster), world.record().phase),
        (NEWER.into(), Phase::Upgrading)
    );
    assert_eq!(world.get(&cluster)["metadata"]["annotations"][own_annotation::FALLBACK], CONFIG);
}

#[test]
fn under_the_strategy_none_a_cluster_change_draws_a_warning() {
    let (mut world, cluster) = serving();
    world.patch("a", "/spec", &json!({"upgradeStrategy": {"type": "None"}}));
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    assert_eq!(world.names("RayCluster"), [cluster]);
    assert!(world.record().warnings[0].contains("upgradeStrategy.type is None"));
}

#[test]
fn a_bad_edit_leaves_what_runs_serving() {
    let (mut world, cluster) = serving();
    world.edit("a", "/spec", json!({"serveConfigV2": "applications:\n- name: b"}));
    assert_eq!(phase_and_reason(&world), (Phase::Degraded, "ValidationFailed".into()));
    assert!(world.record().message.contains("line 2"), "{}", world.record().message);
    assert_eq!(config_of(&world, &cluster), CONFIG);

    world.edit("a", "/spec", json!({"serveConfigV2": NEWER}));
    world.observe_serve(&cluster, ServeState::Rejected("no such option".into()), "RUNNING", true);
    world.settle();
    assert!(world.record().message.ends_with("no such option"));
    assert!(world.service().status.holds("Ready"));
}

#[test]
fn an_unreachable_dashboard_is_an_outage_only_after_a_while() {
    let (mut world, cluster) = serving();
    world.observe_serve(&cluster, ServeState::Unreachable("no answer".into()), "", true);
    world.settle();
    assert_eq!(phase_and_reason(&world), (Phase::Running, "DashboardUnreachable".into()));
    world.wait(15);
    world.run_everything();
    assert_eq!(world.events(), "created running degraded running");
}

#[test]
fn a_suspension_runs_to_its_end_and_a_resume_starts_afresh() {
    let (mut world, old) = serving();
    world.patch("a", "/spec", &json!({"suspend": true}));
    world.settle();
    let status = &world.service().status;
    assert!(status.holds("Suspended"));
    for over in ["Ready", "Suspending", "UpgradeInProgress", "RollbackInProgress"] {
        let condition = status.condition(over).expect(over);
        assert_eq!((&*condition.status, &*condition.reason), ("False", "SuspendComplete"));
    }
    assert!(["RayCluster", "Pod", "Service"].iter().all(|kind| world.all(kind).is_empty()));
    world.edit("a", "/spec", json!({"suspend": false}));
    world.run_everything();
    assert_ne!(world.selected().unwrap(), old);
    assert_eq!(world.events(), "created running suspended resumed running");
}

#[test]
fn a_first_start_that_takes_too_long_fails_for_good() {
    let mut manifest = service_manifest();
    manifest["metadata"]["annotations"]["ray.io/initializing-timeout"] = "5m".into();
    let mut world = World::with(manifest);
    world.wait(299);
    assert_eq!(world.record().phase, Phase::Starting);
    world.wait(1);
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    assert_eq!(phase_and_reason(&world), (Phase::Failed, "InitializingTimeout".into()));
    assert!(world.all("RayCluster").is_empty());
}

#[test]
fn a_cluster_with_no_spec_hash_is_adopted_as_it_is() {
    let (mut world, cluster) = serving();
    let pods = world.names("Pod");
    world.patch(
        &cluster,
        "/metadata/annotations",
        &json!({own_annotation::SPEC_HASH: null, own_annotation::IN_PLACE_HASH: null}),
    );
    // KubeRay stored defaults in the cluster that the service lacks.
    world.edit(&cluster, "/spec/headGroupSpec", json!({"serviceType": "ClusterIP"}));
    assert_eq!((world.names("RayCluster"), world.names("Pod")), (vec![cluster], pods));
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    assert_eq!(world.names("RayCluster").len(), 2);
}

#[test]
fn taking_over_repeats_no_event_that_observing_gave() {
    let (mut world, _) = serving();
    world.wait(600);
    world.patch("a", "/status", &json!({"slipway": null}));
    let mut observed = Default::default();
    crate::record::observe(&world.service(), &mut observed);
    world.settle();
    let record = world.record();
    assert_eq!(
        (&record.transitions, record.started_at),
        (&observed.transitions, observed.started_at)
    );
    world.edit("a", HEAD, json!({"image": "ray:2"}));
    assert_eq!(world.events(), "created running upgrading");
}

#[test]
fn an_annotation_that_cannot_be_read_is_neither_overwritten_nor_taken_as_absent() {
    for (holder, key, text) in [
        ("RayCluster", own_annotation::FORMAT, "2"),
        ("RayCluster", own_annotation::SPEC_HASH, "v2-1-abc"),
        ("RayCluster", own_annotation::RETIRED, "soon"),
        ("RayCluster", own_annotation::AUTH, "certificates"),
        ("Pod", own_annotation::SPEC_HASH, "v2-1-abc"),
        ("Service", APPLIED, "{"),
    ] {
        let (mut world, cluster) = serving();
        let holder =
            if holder == "Service" { "a-serve-svc".into() } else { world.names(holder).remove(0) };
        let readable = world.get(&holder)["metadata"]["annotations"][key].clone();
        world.patch(&holder, "/metadata/annotations", &json!({key: text}));
        let before = world.get(&holder).clone();
        world.edit("a", HEAD, json!({"image": "ray:2"}));
        assert_eq!(
            (world.get(&holder), world.names("RayCluster")),
            (&before, vec![cluster]),
            "{key}"
        );
        world.edit(&holder, "/metadata/annotations", json!({key: readable}));
        assert_eq!(world.names("RayCluster").len(), 2, "{key}");
    }
}

#[test]
fn through_any_history_traffic_goes_only_to_a_cluster_that_can_take_it() {
    let mut switches = 0;
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut world, mut selected) = serving();
        for _ in 0..40 {
            let cluster = random.choice(world.names("RayCluster")).unwrap();
            let pod = random.choice(world.names("Pod")).unwrap_or_default();
            match random.u8(..12) {
                0 => world.patch("a", HEAD, &json!({"image": format!("ray:{}", random.u8(1..4))})),
                1 => world.patch(
                    "a",
                    "/spec",
                    &json!({"serveConfigV2": random.choice([CONFIG, NEWER])}),
                ),
                2 => world.patch("a", GROUP, &json!({"replicas": random.u8(..3)})),
                3 => world.delete(&pod),
                4 => world.observations.clear(),
                5 => world.set_ready(&pod, false),
                6 | 7 => world.names("Pod").iter().for_each(|pod| world.set_ready(pod, true)),
                8 => world.set_application_status(&cluster, "DEPLOYING", random.bool()),
                _ => world.set_application_status(&cluster, "RUNNING", random.bool()),
            }
            let could_serve = |world: &World, cluster: &str| {
                let wanted = crate::observe::config_id(
                    world.get("a")["spec"]["serveConfigV2"].as_str().unwrap(),
                );
                let runs = |it: &crate::observe::ServeObservation| {
                    it.config_id == wanted && it.applications["default"].status == "RUNNING"
                };
                world.observations.get(cluster).is_some_and(|it| runs(it))
                    && world.pods(cluster).iter().any(|pod| pod.is_endpoint())
            };
            for _ in 0..random.u8(..4) {
                world.step();
                let now = world.selected().unwrap();
                assert!(world.names("RayCluster").contains(&now), "seed {seed}: {now} is gone");
                assert!(
                    now == selected || could_serve(&world, &now),
                    "seed {seed}: {now} cannot serve"
                );
                switches += u32::from(std::mem::replace(&mut selected, now) != selected);
            }
        }
        world.settle();
        world.wait(300);
        world.run_everything();
        world.wait(62);
        let clusters = world.all("RayCluster");
        assert_eq!((clusters.len(), world.record().phase), (1, Phase::Running), "seed {seed}");
        let head = &world.get("a")["spec"]["rayClusterConfig"]["headGroupSpec"];
        assert_eq!(clusters[0]["spec"]["headGroupSpec"], *head, "seed {seed}");
    }
    assert!(switches >= 5, "only {switches} switches were tried");
}

#[test]
fn a_cluster_that_keeps_being_deleted_is_created_with_a_growing_backoff() {
    let mut world = World::serving(service_manifest());
    for seconds in [0, 10, 20, 40] {
        let cluster = world.names("RayCluster").remove(0);
        world.delete(&cluster);
        world.settle();
        for _ in 0..seconds / 10 {
            assert!(world.names("RayCluster").is_empty());
            assert!(world.record().message.ends_with(&format!("{cluster} was deleted.")));
            world.wait(10);
        }
        assert_eq!(world.names("RayCluster").len(), 1);
    }
}

#[test]
fn a_service_that_serves_says_why_a_worker_is_missing() {
    let mut world = World::serving(service_manifest());
    world.edit("a", GROUP, json!({"replicas": 2}));
    let unplaced = json!({"type": "PodScheduled", "status": "False", "message": "no GPU"});
    let worker = world.names("Pod").pop().unwrap();
    world.edit(&worker, "", json!({"status": {"conditions": [unplaced]}}));
    let record = world.record();
    assert!(record.reason == "Serving" && record.message.ends_with("no GPU"), "{record:?}");
}
