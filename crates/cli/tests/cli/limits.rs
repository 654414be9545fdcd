//! Large and malicious manifests, under a cap on memory and processor time.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::JOB;

/// 512 MiB of data and a minute of processor time, which even a debug build is far below.
const CAPPED: &str = r#"ulimit -d 524288 && ulimit -t 60 && exec "$0" validate -f "$1""#;

/// The exit code, which a signal would leave out, and all that was printed.
fn validate(text: &str) -> (Option<i32>, String) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", CAPPED, env!("CARGO_BIN_EXE_slipway")]).arg(file.path());
    let output = command.env_clear().env("TOKIO_WORKER_THREADS", "1").output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says(text: impl ToString, code: i32, words: &str) {
    let (actual, said) = validate(&text.to_string());
    assert!(actual == Some(code) && said.contains(words), "{actual:?}: {said:.2000}");
}

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn object(api_version: &str, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}, "spec": spec})
}

fn role(replicas: u32, containers: Value) -> Value {
    json!({"replicas": replicas, "template": {"spec": {"containers": containers}}})
}

fn tensorflow(roles: Value) -> Value {
    object("kubeflow.org/v1", "TFJob", json!({"tfReplicaSpecs": roles}))
}

fn ray(head: Value, groups: Value) -> Value {
    let template = json!({"spec": {"containers": [head]}});
    let cluster = json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": groups});
    let config = "applications: [{import_path: 'a:b'}]";
    object("ray.io/v1", "RayService", json!({"serveConfigV2": config, "rayClusterConfig": cluster}))
}

#[test]
fn many_times_the_usual_size_is_valid() {
    let jobs = Vec::from_iter((0..1000).map(|n| JOB.replace("sum", &format!("sum{n}"))));
    assert_says(jobs.join("---\n"), 0, "sum999 is valid");
    let env = many(10_000, |n| json!({"name": format!("V{n}"), "value": "x".repeat(40)}));
    let container = json!([{"name": "tensorflow", "image": "i", "env": env}]);
    assert_says(tensorflow(json!({"Worker": role(1000, container)})), 0, "is valid");
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let doubling = (1..60).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    assert_says(format!("a0: &a0 [1]\n{}", String::from_iter(doubling)), 1, "over 200000 values");
    assert_says(format!("a: {}", "[".repeat(1 << 20)), 1, "recursion limit");
    assert_says(" ".repeat(20 << 20), 1, "larger than 16 MiB");
}

#[test]
fn a_job_cannot_multiply_its_own_size() {
    let containers = |count| {
        let name = |n| if n == 0 { "xgboost".to_owned() } else { format!("c{n}") };
        many(count, |n| json!({"name": name(n), "image": "i"}))
    };
    for (count, words) in [(100, "the limit is 128 KiB"), (30_000, "more than 100 containers")] {
        let roles =
            json!({"Master": role(1, containers(1)), "Worker": role(9999, containers(count))});
        assert_says(
            object("kubeflow.org/v1", "XGBoostJob", json!({"xgbReplicaSpecs": roles})),
            1,
            words,
        );
    }
    let broken = json!([{"name": "tensorflow", "image": "i", "env": many(100_000, |_| json!({}))}]);
    assert_says(tensorflow(json!({"r".repeat(1000): role(1, broken)})), 1, "the first 500");
    let roles = (0..33).map(|n| (format!("r{n}"), role(1, containers(1))));
    assert_says(tensorflow(roles.collect()), 1, "more than 32 roles");
}

#[test]
fn repeated_keys_under_long_ones_are_listed_only_so_far() {
    let (opening, closing) = (format!("{{\"{}\": ", "k".repeat(1000)).repeat(90), "}".repeat(90));
    let repeats = String::from_iter((0..50_000).map(|n| format!("\"k{n}\": 1, \"k{n}\": 2, ")));
    let text = format!("{JOB}status: {opening}{{{repeats}\"z\": 0}}{closing}\n");
    let (code, said) = validate(&text);
    assert!(code.is_some() && said.contains("the first 500"), "{code:?}: {said:.2000}");
}

#[test]
fn other_kinds_keep_to_their_limits() {
    let ports = many(20_000, |n| json!({"name": format!("serve-{n}"), "containerPort": 1}));
    let mut service = ray(json!({"name": "ray", "image": "i", "ports": ports}), json!([]));
    service["spec"]["serveService"] =
        json!({"spec": {"ports": many(20_000, |_| json!({"port": 1}))}});
    assert_says(service.clone(), 1, "over 100 ports");
    assert_says(service, 1, "the first 500");

    let head = json!({"name": "ray", "image": "i"});
    let group = |n: usize, replicas: u32| json!({"groupName": format!("g{n}"), "replicas": replicas, "template": {"spec": {"containers": [head]}}});
    assert_says(ray(head.clone(), many(501, |n| group(n, 1))), 1, "over 500 groups");
    assert_says(ray(head.clone(), json!([group(0, 1 << 30)])), 1, "over 20000 pods");
    let mut service = ray(head.clone(), json!([]));
    service["spec"]["serveConfigV2"] = "#".repeat(1 << 20).into();
    assert_says(service, 1, "larger than 100 KiB");

    let models =
        json!({"bentoTag": "a:1", "models": many(101, |n| json!({"tag": format!("m:{n}")}))});
    assert_says(object("resources.yatai.ai/v1alpha1", "BentoRequest", models), 1, "at most 100");
    let quota = json!({"namespaces": ["a"], "quota": {"cpu": "1".repeat(1 << 20)}});
    assert_says(object("slipway.dev/v1alpha1", "Queue", quota), 1, "spec.quota.cpu");
}
