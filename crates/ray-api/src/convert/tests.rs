use serde::Deserialize;
use serde_json::{Value, json};
use slipway_reconcile::Key;

use super::*;
use crate::proto::{ComputeTemplate, RayService};

fn message<T: prost::Message + Default>(name: &str, json: &Value) -> T {
    crate::json::read(name, json.to_string().as_bytes()).unwrap()
}

fn template() -> ComputeTemplate {
    let fields = json!({
        "name": "big", "namespace": "a", "cpu": 2, "memory": 4, "memoryUnit": "Gi", "gpu": 1,
        "extendedResources": {"vpc.amazonaws.com/efa": 4},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
    });
    message("ComputeTemplate", &fields)
}

/// Uses every field that a caller can set.
fn full() -> Value {
    let pod = json!({
        "computeTemplate": "big", "image": "ray:1", "imagePullPolicy": "Always",
        "serviceAccount": "a", "imagePullSecret": "b", "rayStartParams": {"num-cpus": "0"},
        "labels": {"team": "x"}, "annotations": {"note": "y"},
        "securityContext": {"privileged": false, "capabilities": {"drop": ["ALL"]}},
        "environment": {"values": {"A": "1", "B": "", "TYPE": "own"}, "valuesFrom": {
            "C": {"name": "map", "key": "k"}, "D": {"source": 1, "name": "secret", "key": "k"},
            "E": {"source": 2, "name": "ray", "key": "limits.cpu"}, "F": {"source": 3, "key": "spec.nodeName"},
        }},
        "volumes": [
            {"name": "claim", "mountPath": "/0", "source": "c", "readOnly": true},
            {"name": "host", "mountPath": "/1", "volumeType": 1, "source": "/f", "hostPathType": 1, "mountPropagationMode": 1},
            {"name": "fresh", "mountPath": "/2", "volumeType": 2, "storage": "1Gi", "accessMode": 2, "storageClassName": "s"},
            {"name": "map", "mountPath": "/3", "volumeType": 3, "source": "m", "items": {"a": "x", "b": "y"}},
            {"name": "secret", "mountPath": "/4", "volumeType": 4, "source": "s", "items": {"a": "x"}, "readOnly": true},
            {"name": "empty", "mountPath": "/5", "volumeType": 5},
        ],
    });
    let mut head = pod.clone();
    let mut group = pod;
    head["serviceType"] = "NodePort".into();
    head["enableIngress"] = true.into();
    group["groupName"] = "g".into();
    group["replicas"] = 2.into();
    group["maxReplicas"] = 5.into();
    json!({
        "name": "s", "namespace": "a", "user": "u", "version": "2.61.0",
        "serveConfigV2": "applications: [{import_path: 'a:b'}]", "serviceUnhealthySecondThreshold": 9,
        "clusterSpec": {
            "headGroupSpec": head, "workerGroupSpec": [group], "headServiceAnnotations": {"a": "b"},
            "enableInTreeAutoscaling": true,
            "autoscalerOptions": {
                "idleTimeoutSeconds": 5, "upscalingMode": "Default", "cpu": "1", "memory": "1Gi",
                "envs": {"values": {"A": "1"}, "valuesFrom": {"keys": {"source": 1, "name": "keys"}}},
                "volumes": [{"name": "map", "mountPath": "/m"}],
            },
        },
    })
}

fn written(service: &Value) -> Value {
    write_service(&message("RayService", service), &|_, _| PodSize::of(&template()).unwrap())
        .unwrap()
}

#[test]
fn every_field_reads_back_as_it_was_given() {
    let object = written(&full());
    assert_eq!(slipway_resources::ray::check_service(&object).refusal(), "");
    let read = read_service(&Deserialize::deserialize(&object).unwrap());
    assert_eq!(
        RayService { ray_service_status: None, delete_at: None, ..read },
        message("RayService", &full())
    );
    let data = &write_template(&template())["data"];
    assert_eq!(read_template(&Key::new("a", "big"), data), template());
}

#[test]
fn a_template_sizes_the_pod_and_one_stored_with_no_unit_is_in_gibibytes() {
    let group = &written(&full())["spec"]["rayClusterConfig"]["workerGroupSpecs"][0];
    let pod = &group["template"]["spec"];
    let amounts =
        json!({"cpu": "2", "memory": "4Gi", "nvidia.com/gpu": "1", "vpc.amazonaws.com/efa": "4"});
    assert_eq!(pod["containers"][0]["resources"], json!({"requests": amounts, "limits": amounts}));
    assert_eq!(
        pod["tolerations"],
        json!([{"key": "gpu", "operator": "Exists", "effect": "PreferNoSchedule"}])
    );
    assert_eq!(group["minReplicas"], 0);
    let old = read_template(&Key::default(), &json!({"cpu": "1", "memory": "4"}));
    assert_eq!(PodSize::of(&old).unwrap().resources["limits"]["memory"], "4Gi");
}

#[test]
fn an_update_changes_only_what_its_message_changes() {
    let ray = "/spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0";
    let mut stored = written(&full());
    stored["metadata"]["labels"]["foreign"] = "kept".into();
    stored["spec"]["rayClusterDeletionDelaySeconds"] = 5.into();
    let container = stored.pointer_mut(ray).unwrap();
    container["workingDir"] = "/kept".into();
    // KubeRay's own server stored them in any order.
    container["env"].as_array_mut().unwrap().reverse();
    assert_eq!(updated(&stored, &written(&full())).unwrap(), stored);

    let mut service = full();
    let group = &mut service["clusterSpec"]["workerGroupSpec"][0];
    group["image"] = "ray:2".into();
    group["environment"]["values"].as_object_mut().unwrap().remove("A");
    let next = updated(&stored, &written(&service)).unwrap();
    let container = stored.pointer_mut(ray).unwrap();
    container["image"] = "ray:2".into();
    container["env"].as_array_mut().unwrap().retain(|variable| variable["name"] != "A");
    stored["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["metadata"]["annotations"]
        [IMAGE_AS_GIVEN] = "ray:2".into();
    assert_eq!(next, stored);
}

#[test]
fn an_update_keeps_a_section_of_which_the_message_can_show_nothing() {
    let mut service = full();
    service["clusterSpec"].as_object_mut().unwrap().remove("autoscalerOptions");
    service["clusterSpec"]["headGroupSpec"].as_object_mut().unwrap().remove("securityContext");
    let mut stored = written(&service);
    let cluster = &mut stored["spec"]["rayClusterConfig"];
    cluster["autoscalerOptions"] = json!({"version": "v2"});
    cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["securityContext"] =
        json!({"runAsNonRoot": true});
    assert_eq!(updated(&stored, &written(&service)).unwrap(), stored);
}

#[test]
fn an_event_from_either_api_has_its_times_and_count() {
    let read = |fields| {
        let event = read_event(&Default::default(), &fields);
        (event.first_timestamp.unwrap().seconds, event.last_timestamp.unwrap().seconds, event.count)
    };
    let early = "1970-01-01T00:00:01.5Z";
    let late = "1970-01-01T00:00:09Z";
    assert_eq!(
        read(json!({"firstTimestamp": early, "lastTimestamp": late, "count": 3})),
        (1, 9, 3)
    );
    assert_eq!(
        read(json!({"eventTime": early, "series": {"lastObservedTime": late, "count": 4}})),
        (1, 9, 4)
    );
    assert_eq!(read(json!({"eventTime": early})), (1, 1, 1));
}

#[test]
fn a_damaged_body_is_refused_or_makes_an_object_that_reads_back() {
    let stored = written(&full());
    slipway_fuzz::values(&[full()], |body| {
        let object = crate::json::read("RayService", body.to_string().as_bytes()).and_then(|it| {
            check_service(&it)?;
            write_service(&it, &|_, _| PodSize::of(&template()).unwrap())
        });
        let Ok(object) = object else { return false };
        let read = read_service(&Deserialize::deserialize(&object).unwrap());
        assert_eq!(read.name, body["name"]);
        crate::json::write("RayService", &read);
        updated(&stored, &object).unwrap();
        true
    });
}

#[test]
fn too_many_groups_are_refused_before_they_become_pods() {
    let mut service = full();
    service["clusterSpec"]["workerGroupSpec"] = vec![json!({}); 501].into();
    let refusal = check_service(&message("RayService", &service)).unwrap_err();
    assert!(refusal.message().contains("over 500 groups"), "{refusal}");
}
