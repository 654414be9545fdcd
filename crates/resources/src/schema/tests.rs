use serde_json::{Value, json};

use super::check;
use crate::kinds::JobKind;
use crate::problem::Problems;

const WORKER: &str = "spec.pytorchReplicaSpecs.Worker.";

fn check_spec(spec: Value) -> Problems {
    let kind = JobKind::find("kubeflow.org/v1", "PyTorchJob").unwrap();
    check(kind, &json!({"metadata": {"name": "a"}, "spec": spec, "status": {"any": "thing"}}))
}

fn check_worker(worker: Value) -> Problems {
    check_spec(json!({"pytorchReplicaSpecs": {"Worker": worker}}))
}

fn lines(problems: &Problems) -> Vec<String> {
    let line = |problem: &crate::problem::Problem| format!("{:?} {problem}", problem.severity);
    let mut lines: Vec<_> = problems.iter().map(|each| line(each).replace(WORKER, "")).collect();
    lines.sort();
    lines
}

#[test]
fn nulls_are_absent_and_numbers_are_quantities() {
    let container = json!({
        "name": "pytorch",
        "env": null,
        "resources": {"limits": {"cpu": 0.5, "memory": "1Gi", "nvidia.com/gpu": null}},
        "readinessProbe": {"tcpSocket": {"port": "named"}},
    });
    let template =
        json!({"metadata": {"creationTimestamp": null}, "spec": {"containers": [container]}});
    assert_eq!(check_worker(json!({"replicas": null, "template": template})), Problems::default());
}

#[test]
fn every_problem_in_our_own_fields_is_an_error() {
    let problems = check_spec(json!({
        "pytorchReplicaSpec": {},
        "backoffLimit": 1,
        "nprocPerNode": 2,
        "runPolicy": {"suspend": "yes", "ttlSecondsAfterFinished": 1_u64 << 31},
    }));
    assert_eq!(
        lines(&problems),
        [
            r#"Error spec.backoffLimit: unknown field; did you mean to put it under "runPolicy"?"#,
            "Error spec.nprocPerNode: must be a string, not the number 2; put it in quotes",
            r#"Error spec.pytorchReplicaSpec: unknown field; did you mean "pytorchReplicaSpecs"?"#,
            "Error spec.pytorchReplicaSpecs: is required",
            r#"Error spec.runPolicy.suspend: must be true or false, not the string "yes""#,
            "Error spec.runPolicy.ttlSecondsAfterFinished: must be from -2147483648 to 2147483647",
        ]
    );
}

#[test]
fn an_unknown_field_inside_a_pod_is_only_a_warning() {
    let container = json!({"imagee": "x", "args": "y", "resources": {"limits": {"cpu": "two"}}});
    let template = json!({"apiVersion": "v1", "spec": {"containers": [container]}});
    let problems = lines(&check_worker(json!({"template": template})));
    let expected = [
        "Error template.apiVersion: unknown field",
        "Error template.spec.containers[0].args: must be a list",
        "Error template.spec.containers[0].name: is required",
        r#"Error template.spec.containers[0].resources.limits.cpu: the string "two" is not a"#,
        r#"Warning template.spec.containers[0].imagee: unknown field; did you mean "image"?"#,
    ];
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, start) in problems.iter().zip(expected) {
        assert!(problem.starts_with(start), "{problem}");
    }
}

#[test]
fn a_flood_of_warnings_is_cut_and_hides_no_error() {
    let mut spec: serde_json::Map<_, _> = (0..2000).map(|n| (format!("a{n}"), json!(1))).collect();
    spec.insert("containers".into(), json!(1));
    let problems = check_worker(json!({"template": {"spec": spec}}));
    assert_eq!((problems.warnings().count(), problems.errors().count()), (501, 1));
}
