use serde_json::{Value, json};

use crate::testing::{World, cluster_spec};

const GROUP: &str = "/spec/workerGroupSpecs/0";

fn cluster(spec: Value, group: Value) -> World {
    let mut manifest = json!({"kind": "RayCluster", "metadata": {"name": "c", "namespace": "ns"}, "spec": cluster_spec()});
    json_patch::merge(&mut manifest["spec"], &spec);
    json_patch::merge(manifest.pointer_mut(GROUP).unwrap(), &group);
    World::with(manifest)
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
    let (pods, before) = (world.names("Pod"), workers(&world));
    world.edit("c", GROUP, json!({"replicas": 2}));
    assert_eq!(world.names("Pod"), pods);
    world.edit("c", GROUP, json!({"scaleStrategy": {"workersToDelete": [before[1], pods[0]]}}));
    assert_eq!(world.names("Pod"), [&*pods[0], &before[0], &before[2]]);
}

#[test]
fn without_autoscaling_a_group_keeps_within_its_bounds_and_sheds_unready_pods_first() {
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
fn a_pod_that_fails_at_once_is_replaced_after_a_pause() {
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
        let head = |world: &World| super::head_among(&world.pods("c")).unwrap().meta.name.clone();
        let (first, now) = (head(&world), world.now);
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

/// The seconds until each of the next pods is made, as `kill` ends one after the other.
fn pauses(world: &mut World, is_head: bool, kill: fn(&mut World, &str)) -> [i64; 7] {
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
fn pods_that_keep_dying_are_made_at_a_growing_pause_until_one_lasts() {
    let reject = |world: &mut World, pod: &str| {
        world.patch(pod, "", &json!({"status": {"phase": "Failed", "reason": "OutOfcpu"}}));
    };
    for is_head in [true, false] {
        let mut world = cluster(json!({}), json!({}));
        world.names("Pod").iter().for_each(|pod| world.set_ready(pod, true));
        assert_eq!(pauses(&mut world, is_head, reject), [10, 10, 20, 40, 80, 160, 300]);
        world.wait(600);
        assert_eq!(pauses(&mut world, is_head, World::delete), [0, 10, 20, 40, 80, 160, 300]);
    }
}

#[test]
fn scaling_down_and_up_again_is_never_paused() {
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
    let (head, now) = (world.names("Pod").remove(0), world.now);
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
