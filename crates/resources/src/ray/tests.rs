use serde_json::{Value, json};

use super::*;

fn refusal(patch: impl FnOnce(&mut Value)) -> String {
    let template = json!({"spec": {"containers": [{"name": "ray", "image": "ray"}]}});
    let mut service = json!({"metadata": {"name": "a"}, "spec": {
        "serveConfigV2": "applications:\n- import_path: a:b",
        "rayClusterConfig": {
            "headGroupSpec": {"template": template},
            "workerGroupSpecs": [{"groupName": "small", "template": template}],
        },
    }});
    assert_eq!(check_service(&service).iter().count(), 0);
    patch(&mut service);
    check_service(&service).refusal()
}

#[test]
fn what_cannot_work_is_refused_by_its_field() {
    let cases = [
        ("tlsOptions", json!({}), "tlsOptions: is not supported"),
        ("authOptions", json!({"mode": "token"}), "rayVersion: must be 2.52.0 or later"),
        ("autoscalerOptions", json!({"version": "v3"}), "version: must be one of v1, v2"),
        ("gcsFaultToleranceOptions", json!({}), "redisAddress: is required"),
        ("workerGroupSpec", json!([]), "did you mean \"workerGroupSpecs\"?"),
    ];
    for (field, value, expected) in cases {
        let refusal = refusal(|service| service["spec"]["rayClusterConfig"][field] = value);
        assert!(refusal.contains(expected), "{refusal}");
    }
    let long = refusal(|service| service["metadata"]["name"] = "a".repeat(48).into());
    assert!(long.starts_with("metadata.name: must be 1 to 47"), "{long}");
    let bounds = refusal(|service| {
        let group = &mut service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0];
        group["minReplicas"] = 3.into();
        group["maxReplicas"] = 2.into();
    });
    assert!(bounds.ends_with("workerGroupSpecs[0].maxReplicas: must be at least 3"), "{bounds}");
}

#[test]
fn a_services_head_service_takes_no_name() {
    let named = |name: &str| {
        refusal(|service| {
            let head = &mut service["spec"]["rayClusterConfig"]["headGroupSpec"];
            head["headService"] = json!({"metadata": {"name": name}});
        })
    };
    assert!(named("front").ends_with("remove it, and reach the head at <service>-head-svc"));
    assert_eq!(named(""), "");
}

#[test]
fn a_cluster_past_a_limit_is_refused() {
    let container = json!({"name": "ray", "args": ["a".repeat(1 << 20)]});
    let large = json!({"spec": {"containers": [container]}});
    let ports = json!({"spec": {"ports": vec![json!({"port": 1}); 101]}});
    let head = "/headGroupSpec";
    let group = "/workerGroupSpecs/0";
    for (pointer, fields, expected) in [
        (group, json!({"replicas": i32::MAX}), "asks for over 20000 pods"),
        (group, json!({"replicas": 0, "numOfHosts": i32::MAX}), "numOfHosts: must be at most"),
        (group, json!({"numOfHosts": 32, "template": large}), "templates of over 32 MiB"),
        (head, json!({"headService": ports}), "headService.spec.ports: has over 100"),
        ("", json!({"authOptions": {"secretName": "../a"}}), "secretName: must be up to 253"),
    ] {
        let refusal = refusal(|service| {
            let part = service["spec"]["rayClusterConfig"].pointer_mut(pointer).unwrap();
            part.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        });
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_bad_serve_config_is_refused_with_its_line() {
    let error = |text| serve_config::parse(text).unwrap_err().to_string();
    assert!(error("applications:\n- name: a\n  import_path: [\n").starts_with("line "));
    assert_eq!(
        error("applications:\n- import_path: a:b\n- name: b\n  import_pth: a:c"),
        "line 3: applications[1] needs an import_path; did you mean \"import_path\"?"
    );
    assert_eq!(
        error("applications:\n- import_path: a:b\n- import_path: a:c\n  name: default"),
        "line 4: applications[1].name repeats \"default\""
    );
    assert_eq!(error("# nothing"), "line 1: the config is empty; it needs applications");
}

#[test]
fn a_serve_config_reads_the_same_however_it_was_saved() {
    let clean = serve_config::parse("applications:\n- import_path: a:b\n").unwrap();
    for text in [
        "\u{feff}---\r\napplications: # all\r\n- import_path: a:b\r\n",
        r#"{"applications": [{"import_path": "a:b"}]}"#,
    ] {
        assert_eq!(serve_config::parse(text).unwrap(), clean);
    }
}
