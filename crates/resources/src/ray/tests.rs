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

fn job_problems(patch: &Value) -> Vec<String> {
    let template = json!({"spec": {"containers": [{"name": "ray", "image": "ray"}]}});
    let cluster = json!({"headGroupSpec": {"template": template}});
    let mut spec = json!({"entrypoint": "python a.py", "rayClusterSpec": cluster});
    for (field, value) in patch.as_object().unwrap() {
        match (&mut spec[field], value) {
            (Value::Object(fields), Value::Object(more)) => fields.extend(more.clone()),
            (whole, _) => *whole = value.clone(),
        }
    }
    crate::json::drop_nulls(&mut spec);
    let problems = check_job(&json!({"metadata": {"name": "a"}, "spec": spec}));
    problems.iter().map(|problem| format!("{:?} {problem}", problem.severity)).collect()
}

#[test]
fn each_field_of_a_job_works_or_is_named() {
    assert_eq!(job_problems(&json!({"suspend": true, "runtimeEnvYAML": "# none"})), [""; 0]);
    let selector = json!({"ray.io/cluster": "c"});
    let rule = |policy: &str, seconds: i32| json!({"policy": policy, "condition": {"jobStatus": "FAILED", "ttlSeconds": seconds}});
    let rules = |rules: Value| json!({"deletionStrategy": {"deletionRules": rules}});
    let submitter = |pod: Value| json!({"submitterPodTemplate": {"spec": pod}});
    let none = json!({"policy": "DeleteNone"});
    for (patch, expected) in [
        (json!({"entrypoint": " "}), "Error spec.entrypoint: is required"),
        (json!({"entrypoint": "a".repeat(70_000)}), "may have 64 KiB together"),
        (json!({"submissionMode": "HttpMode"}), r#"did you mean "HTTPMode"?"#),
        (json!({"submissionMode": "InteractiveMode"}), "Warning spec.entrypoint: has no effect"),
        (json!({"jobId": "a b"}), "Error spec.jobId: must be up to 128"),
        (json!({"runtimeEnvYAML": "a: [b"}), "Error spec.runtimeEnvYAML: "),
        (json!({"entrypointResources": "{'a': 1}"}), "must be a JSON object of numbers"),
        (json!({"activeDeadlineSeconds": 0}), "activeDeadlineSeconds: must be at least 1"),
        (json!({"rayClusterSpec": null}), "Error spec.rayClusterSpec: is required"),
        (json!({"rayClusterSpec": {"suspend": true}}), "use spec.suspend"),
        (json!({"rayClusterSpec": {"tlsOptions": {}}}), "tlsOptions: is not supported"),
        (json!({"clusterSelector": selector}), "Warning spec.rayClusterSpec: has no effect"),
        (
            json!({"clusterSelector": selector, "rayClusterSpec": null, "backoffLimit": 1}),
            "must be 0 with",
        ),
        (
            json!({"submissionMode": "SidecarMode", "submitterConfig": {}}),
            "Error spec.submitterConfig",
        ),
        (
            json!({"submissionMode": "HTTPMode", "submitterConfig": {}}),
            "Warning spec.submitterConfig",
        ),
        (submitter(json!({"containers": []})), "needs a container to submit from"),
        (
            submitter(json!({"containers": [{"name": "a", "command": ["a"]}]})),
            "has its own command",
        ),
        (json!({"ttlSecondsAfterFinished": 1}), "needs shutdownAfterJobFinishes"),
        (json!({"deletionStrategy": {"onSuccess": none}}), "needs both onSuccess and onFailure"),
        (rules(json!([rule("DeleteAll", 0)])), "policy: must be one of DeleteNone"),
        (rules(json!([rule("DeleteSelf", 1), rule("DeleteSelf", 2)])), "[1].condition: repeats"),
        (
            rules(json!([rule("DeleteSelf", 1), rule("DeleteWorkers", 2)])),
            "[0].condition.ttlSeconds: must be at least 2",
        ),
        (rules(json!([{"policy": "DeleteSelf", "condition": {}}])), "needs either jobStatus or"),
    ] {
        let found = job_problems(&patch);
        assert!(matches!(&found[..], [only] if only.contains(expected)), "{expected}: {found:?}");
    }
}

#[test]
fn an_entrypoint_that_the_submitters_shell_would_split_is_refused() {
    let is_refused = |entrypoint: &str, mode: &str| {
        !job_problems(&json!({"entrypoint": entrypoint, "submissionMode": mode})).is_empty()
    };
    for list in ["a && b", "a; b", "a\nb", "a 'b' || c"] {
        assert!(is_refused(list, "K8sJobMode") && !is_refused(list, "HTTPMode"), "{list}");
    }
    for one in ["bash -c 'a && b'", "a \"b\\\";\nc\"", "a \\\n b", "a 2>&1 | tee b;\n"] {
        assert!(!is_refused(one, "K8sJobMode"), "{one}");
    }
}
