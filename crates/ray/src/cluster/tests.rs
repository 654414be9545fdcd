use serde_json::{Value, json};
use slipway_reconcile::View;
use slipway_resources::ray::RayStatus;

use crate::json::items;
use crate::observe::{APPLIED, APPLIED_HASH, ClusterView, own_annotation};
use crate::testing::{World, cluster_spec, service_manifest, view};

const GROUP: &str = "/spec/workerGroupSpecs/0";

fn cluster(spec: Value, group: Value) -> World {
    World::with(manifest(spec, group))
}

fn manifest(spec: Value, group: Value) -> Value {
    let mut manifest = json!({"kind": "RayCluster", "metadata": {"name": "c", "namespace": "ns"}, "spec": cluster_spec()});
    json_patch::merge(&mut manifest["spec"], &spec);
    json_patch::merge(manifest.pointer_mut(GROUP).unwrap(), &group);
    manifest
}

fn workers(world: &World) -> Vec<String> {
    world.pods("c").iter().filter(|pod| !pod.is_head).map(|pod| pod.meta.name.clone()).collect()
}

#[test]
fn the_state_is_ready_only_while_every_pod_is() {
    let mut world = cluster(json!({}), json!({"replicas": 2}));
    world.names("Pod").iter().for_each(|pod| world.set_ready(pod, true));
    world.settle();
    let status = &world.get("c")["status"];
    assert_eq!(
        [&status["state"], &status["desiredCPU"], &status["desiredMemory"]],
        ["ready", "3", "6Gi"]
    );
    world.set_ready(&workers(&world)[0], false);
    world.settle();
    let status = &world.get("c")["status"];
    assert_eq!(
        (&status["state"], &status["reason"]),
        (&json!(null), &json!("1 of 2 workers are ready."))
    );
}

#[test]
fn with_autoscaling_only_the_named_workers_of_the_group_go() {
    let mut world = cluster(json!({"enableInTreeAutoscaling": true}), json!({"replicas": 3}));
    let pods = world.names("Pod");
    let before = workers(&world);
    world.edit("c", GROUP, json!({"replicas": 2}));
    assert_eq!(world.names("Pod"), pods);
    world.edit("c", GROUP, json!({"scaleStrategy": {"workersToDelete": [before[1], pods[0]]}}));
    assert_eq!(world.names("Pod"), [&*pods[0], &before[0], &before[2]]);
}

#[test]
fn without_autoscaling_a_group_keeps_within_its_bounds_and_deletes_unready_pods_first() {
    let mut world = cluster(json!({}), json!({"replicas": 9}));
    let before = workers(&world);
    assert_eq!(before.len(), 5);
    world.set_ready(&before[4], true);
    world.edit("c", GROUP, json!({"replicas": 0, "minReplicas": 1}));
    assert_eq!(workers(&world), [&*before[4]]);
}

#[test]
fn the_hosts_of_a_replica_come_and_go_together() {
    let mut world = cluster(json!({}), json!({"replicas": 2, "numOfHosts": 2}));
    assert!(world.names("Service").contains(&"c-headless".into()));
    let before = workers(&world);
    before.iter().for_each(|pod| world.set_ready(pod, true));
    world.delete(&before[0]);
    world.settle();
    let after = workers(&world);
    assert_eq!((after.len(), &after[..2]), (4, &before[2..]));
    assert!(!after.contains(&before[1]));
}

#[test]
fn a_pod_that_fails_at_once_is_replaced_after_a_delay() {
    let mut world = cluster(json!({}), json!({}));
    let before = world.names("Pod");
    before.iter().for_each(|pod| world.patch(pod, "", &json!({"status": {"phase": "Failed"}})));
    world.wait(9);
    assert_eq!(world.names("Pod"), before);
    world.wait(1);
    let after = world.names("Pod");
    assert!(after.len() == 2 && after.iter().all(|pod| !before.contains(pod)), "{after:?}");
}

#[test]
fn a_template_edit_replaces_pods_only_under_recreate() {
    for (strategy, kept) in [("None", 2), ("Recreate", 0)] {
        let mut world = cluster(json!({"upgradeStrategy": {"type": strategy}}), json!({}));
        let before = world.names("Pod");
        world.edit(
            "c",
            "/spec/headGroupSpec/template/spec/containers/0",
            json!({"image": "ray:2"}),
        );
        let after = world.names("Pod");
        assert_eq!((after.len(), after.iter().filter(|it| before.contains(it)).count()), (2, kept));
    }
}

#[test]
fn a_suspended_cluster_has_no_pods_until_it_is_resumed() {
    let mut world = cluster(json!({}), json!({}));
    world.edit("c", "/spec", json!({"suspend": true}));
    assert_eq!(
        (world.names("Pod").len(), &world.get("c")["status"]["state"]),
        (0, &json!("suspended"))
    );
    world.edit("c", "/spec", json!({"suspend": false}));
    assert_eq!(world.names("Pod").len(), 2);
}

#[test]
fn a_head_that_never_stops_is_replaced_unless_it_may_still_write_to_redis() {
    let redis = json!({"gcsFaultToleranceOptions": {"redisAddress": "redis:6379"}});
    for (spec, is_replaced) in [(json!({}), true), (redis, false)] {
        let mut world = cluster(spec, json!({}));
        let first = head(&world);
        let now = world.now;
        world.edit(&first, "/metadata", json!({"deletionTimestamp": format!("{now:.0}")}));
        world.wait(50);
        assert_eq!(head(&world), first);
        world.wait(20);
        assert_eq!(head(&world) != first, is_replaced);
    }
}

fn reason(world: &World) -> String {
    world.get("c")["status"]["reason"].as_str().unwrap().to_owned()
}

/// The seconds until each replacement is created, as `kill` ends one pod after another.
fn backoffs(world: &mut World, is_head: bool, kill: fn(&mut World, &str)) -> [i64; 7] {
    let pod = |world: &World| {
        world.pods("c").iter().find(|it| it.is_head == is_head).map(|it| it.meta.name.clone())
    };
    [0; 7].map(|mut seconds| {
        let victim = pod(world).unwrap();
        kill(world, &victim);
        world.settle();
        while pod(world).is_none_or(|pod| pod == victim) {
            assert!(reason(world).contains(&victim), "{}", reason(world));
            world.wait(10);
            seconds += 10;
        }
        seconds
    })
}

#[test]
fn pods_that_keep_dying_are_created_with_a_growing_backoff_until_one_lasts() {
    let reject = |world: &mut World, pod: &str| {
        world.patch(pod, "", &json!({"status": {"phase": "Failed", "reason": "OutOfcpu"}}));
    };
    for is_head in [true, false] {
        let mut world = cluster(json!({}), json!({}));
        world.names("Pod").iter().for_each(|pod| world.set_ready(pod, true));
        assert_eq!(backoffs(&mut world, is_head, reject), [10, 10, 20, 40, 80, 160, 300]);
        world.wait(600);
        assert_eq!(backoffs(&mut world, is_head, World::delete), [0, 10, 20, 40, 80, 160, 300]);
    }
}

#[test]
fn scaling_down_and_up_again_has_no_backoff() {
    let mut world = cluster(json!({}), json!({}));
    for replicas in [0, 2, 0, 2, 0, 2] {
        world.edit("c", GROUP, json!({"replicas": replicas}));
        assert_eq!(workers(&world).len(), replicas);
    }
}

#[test]
fn a_worker_behind_a_running_head_says_why_it_waits() {
    let mut world = cluster(json!({}), json!({}));
    let [head, worker] = world.names("Pod").try_into().unwrap();
    world.set_ready(&head, true);
    let status = json!({"phase": "Pending", "containerStatuses": [{"name": "ray"}]});
    world.edit(&worker, "", json!({"status": status}));
    assert!(reason(&world).starts_with(&format!("Pod {worker} is waiting for its volumes")));
    world.wait(5);
    assert!(reason(&world).ends_with("FailedMount: no such secret"), "{}", reason(&world));
    let init = json!([{"name": "wait-gcs-ready", "state": {"running": {}}}]);
    world.edit(&worker, "/status", json!({"initContainerStatuses": init}));
    assert!(reason(&world).contains("its init container wait-gcs-ready"), "{}", reason(&world));
}

#[test]
fn a_finalizer_that_keeps_the_head_is_named() {
    let mut world = cluster(json!({}), json!({}));
    let head = world.names("Pod").remove(0);
    let now = world.now;
    world.edit(&head, "/metadata", json!({"deletionTimestamp": now, "finalizers": ["a.io/b"]}));
    assert!(reason(&world).ends_with("its finalizer a.io/b."), "{}", reason(&world));
}

#[test]
fn our_init_container_runs_as_the_same_user_as_ray() {
    let ray = json!({"name": "ray", "image": "ray:2", "securityContext": {"runAsNonRoot": true}});
    let world = cluster(json!({}), json!({"template": {"spec": {"containers": [ray]}}}));
    let init = &world.get(&workers(&world)[0])["spec"]["initContainers"][0];
    assert_eq!(
        [&init["image"], &init["securityContext"]],
        [&ray["image"], &ray["securityContext"]]
    );
}

fn head(world: &World) -> String {
    crate::observe::current_head(&world.pods("c")).unwrap().meta.name.clone()
}

#[test]
fn a_cluster_that_has_run_keeps_its_way_to_authenticate_through_the_loss_of_any_pod() {
    let mode = |mode: &str| json!({"name": "RAY_AUTH_MODE", "value": mode});
    let source = json!({"secretKeyRef": {"name": "shortened", "key": "auth_token"}});
    let token = json!([mode("token"), {"name": "RAY_AUTH_TOKEN", "valueFrom": source}]);
    // A head as earlier releases of Slipway made it, and as KubeRay makes it without and with a
    // token.
    let heads = [("2.61.0", json!([mode("disabled")])), ("2.46.0", json!([])), ("2.61.0", token)];
    for (version, env) in heads {
        let mut world = cluster(json!({"rayVersion": version}), json!({}));
        let pods = world.names("Pod");
        world.patch(&pods[0], "/spec/containers/0", &json!({"env": env}));
        world.edit("c", "/metadata", json!({"annotations": null}));
        assert_eq!(world.names("Pod"), pods);
        pods.iter().for_each(|pod| world.delete(pod));
        world.settle();
        assert_eq!(world.names("Pod").len(), 2);
        for pod in world.all("Pod") {
            let is_auth = |it: &&Value| it["name"].as_str().unwrap().starts_with("RAY_AUTH_");
            let variables = items(&pod["spec"]["containers"][0]["env"]).iter().filter(is_auth);
            assert_eq!(Value::from_iter(variables.cloned()), env);
        }
    }
}

#[test]
fn an_earlier_cluster_that_moves_to_a_ray_that_wants_a_token_still_starts() {
    let mut world = cluster(json!({"rayVersion": "2.46.0"}), json!({}));
    world.edit("c", "/metadata", json!({"annotations": null}));
    world.edit("c", "/spec", json!({"rayVersion": "2.61.0"}));
    world.delete(&head(&world));
    world.settle();
    let env = &world.get(&head(&world))["spec"]["containers"][0]["env"];
    assert!(items(env).contains(&json!({"name": "RAY_AUTH_MODE", "value": "disabled"})), "{env}");
}

#[test]
fn an_earlier_cluster_that_has_no_pod_just_now_is_not_taken_for_a_new_one() {
    let mut world = cluster(json!({"suspend": true}), json!({}));
    assert_eq!(world.get("c")["metadata"]["annotations"][own_annotation::AUTH], "default");
    world.edit("c", "/metadata", json!({"annotations": null}));
    assert_eq!(world.get("c")["metadata"]["annotations"][own_annotation::AUTH], "disabled");
}

#[test]
fn no_edit_of_the_templates_labels_costs_the_service_its_head() {
    let keys = ["app.kubernetes.io/name", "app.kubernetes.io/created-by", "ray.io/identifier"];
    let labels = Value::from_iter(keys.map(|key| (key, "edited")));
    for edit in [json!({"labels": labels}), json!({"template": {"metadata": {"labels": labels}}})] {
        let mut world = cluster(json!({}), json!({"replicas": 0}));
        world.set_ready(&head(&world), true);
        world.edit("c", "/spec/headGroupSpec", edit);
        let selector = world.get("c-head-svc")["spec"]["selector"].as_object().unwrap();
        let labels = &world.get(&head(&world))["metadata"]["labels"];
        assert!(selector.iter().all(|(key, value)| labels[key] == *value), "{selector:?}");
        assert_eq!(world.get("c")["status"]["state"], "ready");
    }
}

#[test]
fn the_state_is_not_ready_while_the_service_lacks_the_head() {
    let mut world = cluster(json!({}), json!({"replicas": 0}));
    let head = head(&world);
    world.set_ready(&head, true);
    for (object, pointer, patch) in [
        ("c-head-svc", "/spec/selector", json!({"tier": "other"})),
        (&head, "/metadata/labels", json!({"ray.io/cluster": "other"})),
    ] {
        world.patch(object, pointer, &patch);
        world.step();
        assert!(reason(&world).contains("does not select the head"), "{}", reason(&world));
        assert_eq!(world.get("c")["status"]["state"], json!(null));
        world.settle();
        assert_eq!(world.get("c")["status"]["state"], "ready");
        assert_eq!(world.names("Pod"), [&*head]);
    }
}

#[test]
fn a_head_that_is_asked_for_twice_has_one_name_and_its_successor_another() {
    let mut world = World::unsettled(manifest(json!({}), json!({"replicas": 0})));
    while world.all("Pod").is_empty() {
        world.step();
    }
    let first = head(&world);
    world.delete(&first);
    world.settle();
    assert_eq!(head(&world), first);
    world.delete(&first);
    world.settle();
    assert_ne!(head(&world), first);
}

#[test]
fn one_pass_makes_few_pods_of_a_large_template() {
    let ray = json!({"name": "ray", "args": ["a".repeat(1 << 20)]});
    let group = json!({"replicas": 20_000, "maxReplicas": 20_000, "template": {"spec": {"containers": [ray]}}});
    let mut world = World::unsettled(manifest(json!({}), group));
    while world.all("Pod").is_empty() {
        world.step();
    }
    assert_eq!(workers(&world).len(), 3);
}

#[test]
fn a_total_past_what_kubernetes_counts_is_still_a_quantity() {
    let ray = json!({"name": "ray", "resources": {"limits": {"memory": "7Ei"}}});
    let world =
        cluster(json!({}), json!({"replicas": 5, "template": {"spec": {"containers": [ray]}}}));
    assert_eq!(world.get("c")["status"]["desiredMemory"], i64::MAX.to_string());
}

/// A fault-tolerant cluster whose deletion has begun. Its head is slow to stop.
fn deleted() -> (World, String) {
    let mut world =
        cluster(json!({"gcsFaultToleranceOptions": {"redisAddress": "r:1"}}), json!({}));
    let head = head(&world);
    let deletion = json!({"deletionTimestamp": world.now});
    world.patch(&head, "/metadata", &deletion);
    world.patch("c", "/metadata", &deletion);
    (world, head)
}

fn has_finalizer(world: &World) -> bool {
    items(&world.get("c")["metadata"]["finalizers"]).contains(&super::cleanup::FINALIZER.into())
}

#[test]
fn keys_are_removed_once_the_head_has_gone_and_no_failure_keeps_the_cluster() {
    for exit_code in [Some(0), Some(1), None] {
        let (mut world, head) = deleted();
        let storage =
            world.get(&head)["metadata"]["annotations"]["ray.io/external-storage-namespace"]
                .clone();
        world.settle();
        world.wait(500);
        assert_eq!(world.names("Pod"), [&*head]);
        world.delete(&head);
        world.settle();
        let [cleanup] = world.names("Pod").try_into().unwrap();
        let env = &world.get(&cleanup)["spec"]["containers"][0]["env"];
        assert!(
            items(env)
                .contains(&json!({"name": "RAY_external_storage_namespace", "value": storage}))
        );
        // The token's Secret may already be deleted.
        assert!(!env.to_string().contains("RAY_AUTH"), "{env}");
        world.wait(299);
        assert!(has_finalizer(&world) && reason(&world).contains(&cleanup), "{}", reason(&world));
        match exit_code {
            Some(code) => {
                let ray = json!({"name": "ray", "state": {"terminated": {"exitCode": code}}});
                world.edit(&cleanup, "", json!({"status": {"containerStatuses": [ray]}}));
            }
            None => world.wait(1),
        }
        assert!(!has_finalizer(&world));
    }
}

#[test]
fn keys_that_may_still_be_in_use_stay() {
    let cases: [fn(&mut World, &str); 4] = [
        |world, _| world.wait(600),
        |world, head| {
            world.shares_storage = true;
            world.delete(head);
        },
        |world, _| {
            world.patch(
                "c",
                "/metadata",
                &json!({"finalizers": [super::cleanup::FINALIZER, "orphan"]}),
            )
        },
        |world, _| {
            world.patch(
                "c",
                "/metadata/annotations",
                &json!({"slipway.dev/keep-redis-keys": "true"}),
            )
        },
    ];
    for case in cases {
        let (mut world, head) = deleted();
        world.settle();
        assert!(has_finalizer(&world));
        case(&mut world, &head);
        world.settle();
        assert!(!has_finalizer(&world) && world.names("Pod").iter().all(|pod| *pod == head));
    }
}

#[test]
fn a_child_that_an_earlier_release_wrote_is_not_written_again() {
    let mut world = cluster(json!({}), json!({}));
    let rendered = crate::objects_of_cluster(world.get("c")).remove(0).to_string();
    let annotations = json!({APPLIED: rendered, APPLIED_HASH: null});
    world.patch("c-head-svc", "/metadata/annotations", &annotations);
    assert!(!world.step());
}

/// The record's phase and reason, and the events of its transitions.
fn life_cycle(world: &World) -> String {
    let record = view::<ClusterView>(world.get("c")).status.slipway.clone().unwrap();
    let events = Vec::from_iter(record.transitions.iter().map(|it| it.event.as_str()));
    format!("{} {}: {}", record.phase, record.reason, events.join(" "))
}

fn make_ready(world: &mut World) {
    world.names("Pod").iter().for_each(|pod| world.set_ready(pod, true));
    world.settle();
}

#[test]
fn a_bare_cluster_runs_degrades_suspends_and_resumes() {
    let mut world = cluster(json!({}), json!({}));
    let expect = |world: &World, expected: &str, pods: (u32, u32)| {
        assert_eq!(life_cycle(world), expected);
        let status = &view::<ClusterView>(world.get("c")).status;
        assert!(expected.starts_with(status.phase_by_conditions().0.as_str()), "{status:#?}");
        assert_eq!(status.pod_counts(), pods);
    };
    expect(&world, "Starting HeadNotReady: created", (2, 0));
    make_ready(&mut world);
    expect(&world, "Running Ready: created running", (2, 2));
    let started_at = world.get("c")["status"]["slipway"]["startedAt"].clone();
    assert_eq!(started_at, json!(world.now));
    world.set_ready(&head(&world), false);
    world.wait(5);
    expect(&world, "Degraded HeadNotReady: created running degraded", (2, 2));
    world.edit("c", "/spec", json!({"suspend": true}));
    expect(&world, "Suspended SuspendComplete: created running degraded suspended", (0, 0));
    world.edit("c", "/spec", json!({"suspend": false}));
    expect(&world, "Starting HeadNotReady: created running degraded suspended resumed", (2, 0));
    make_ready(&mut world);
    expect(&world, "Running Ready: created running degraded suspended resumed running", (2, 2));
    assert_eq!(world.get("c")["status"]["slipway"]["startedAt"], started_at);
}

#[test]
fn a_worker_that_fails_degrades_a_cluster_and_one_that_starts_does_not() {
    let mut world = cluster(json!({}), json!({}));
    make_ready(&mut world);
    world.edit("c", GROUP, json!({"replicas": 2}));
    assert_eq!(life_cycle(&world), "Running WorkersNotReady: created running");
    world.edit(&workers(&world)[1], "", json!({"status": {"phase": "Failed"}}));
    assert_eq!(life_cycle(&world), "Degraded WorkersNotReady: created running degraded");
    world.wait(10);
    make_ready(&mut world);
    assert_eq!(life_cycle(&world), "Running Ready: created running degraded running");
}

#[test]
fn an_invalid_spec_fails_a_new_cluster_and_degrades_one_that_has_pods() {
    let mut world = cluster(json!({}), json!({"minReplicas": 9}));
    assert_eq!(life_cycle(&world), "Failed ValidationFailed: created failed");
    world.edit("c", GROUP, json!({"minReplicas": 0}));
    make_ready(&mut world);
    world.edit("c", GROUP, json!({"minReplicas": 9}));
    assert_eq!(life_cycle(&world), "Degraded ValidationFailed: created failed running degraded");
}

#[test]
fn a_cluster_of_an_earlier_release_gains_a_record_and_keeps_its_pods() {
    let mut world = cluster(json!({}), json!({}));
    make_ready(&mut world);
    let pods = Vec::from_iter(world.all("Pod").into_iter().cloned());
    let started_at = json!(world.now);
    world.wait(60);
    world.edit("c", "/status", json!({"slipway": null}));
    assert_eq!(life_cycle(&world), "Running Ready: created running");
    assert_eq!(world.get("c")["status"]["slipway"]["startedAt"], started_at);
    assert_eq!(world.all("Pod"), Vec::from_iter(&pods));
}

#[test]
fn an_erased_record_is_restored_from_the_last_copy() {
    let mut world = cluster(json!({"suspend": true}), json!({}));
    world.edit("c", "/spec", json!({"suspend": false}));
    let before = view::<ClusterView>(world.get("c"));
    world.patch("c", "/status", &json!({"slipway": null}));
    let mut erased = ClusterView::clone(&view(world.get("c")));
    erased.inherit(&before);
    assert_eq!(Some(crate::record::stored_or_first(&erased)), before.status.slipway);
}

#[test]
fn a_record_that_the_crd_dropped_is_not_written_again_for_a_while() {
    let mut world = cluster(json!({}), json!({}));
    let object = view::<ClusterView>(world.get("c")).object.clone();
    world.memory(&object).omit_record_until = Some(world.now + jiff::SignedDuration::from_secs(60));
    world.patch("c", "/status", &json!({"slipway": null}));
    world.settle();
    assert!(world.get("c")["status"]["slipway"].is_null());
    world.wait(61);
    assert!(world.get("c")["status"]["slipway"].is_object());
}

#[test]
fn a_cluster_that_a_service_owns_has_no_record() {
    let world = World::serving(service_manifest());
    assert!(world.all("RayCluster")[0]["status"]["slipway"].is_null());
}
