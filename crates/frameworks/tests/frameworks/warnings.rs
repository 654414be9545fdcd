//! Valid jobs that would not start, or would not do what they seem to say.

use crate::sample::{Sample, sample};

fn pytorch(roles: &str) -> Sample {
    sample("kubeflow/PyTorchJob", roles)
}

fn warnings(sample: &Sample) -> Vec<String> {
    sample.job();
    sample.check().problems.warnings().map(ToString::to_string).collect()
}

#[test]
fn each_mistake_gets_one_warning_that_names_the_field() {
    let never = || pytorch("Master").role("Master", "restartPolicy: Never");
    #[rustfmt::skip]
    let cases = [
        (never().spec("runPolicy: {backoffLimit: 3}"), "runPolicy.backoffLimit: has no effect"),
        (sample("kubedl/XGBoostJob", "Master").spec("backoffLimit: 1"), "spec.backoffLimit: has no effect"),
        (pytorch("Master").container("Master", "env: [{name: A, value: b}, {name: WORLD_SIZE, value: '8'}]"), "env[1]: WORLD_SIZE is replaced"),
        (pytorch("Master").container("Master", "env: [{name: MASTER_PORT, value: '2057'}]"), "name a containerPort pytorchjob-port"),
        (pytorch("Master").pod_spec("Master", "securityContext: {runAsNonRoot: true}").container("Master", "securityContext: {runAsUser: 0}"), "containers[0]: has runAsNonRoot with runAsUser 0"),
        (pytorch("Worker=2").spec("elasticPolicy: {minReplicas: 3}"), "minReplicas: is more than the job's 2 replicas"),
        (pytorch("Worker=2").pod_spec("Worker", "nodeName: a").container("Worker", "ports: [{containerPort: 1, hostPort: 1}]"), "nodeName: puts every replica on one node"),
    ];
    for (sample, words) in cases {
        let warnings = warnings(&sample);
        assert!(matches!(&warnings[..], [one] if one.contains(words)), "{warnings:?}: {words}");
    }
}

#[test]
fn similar_correct_manifests_get_no_warning() {
    let never = || pytorch("Master").role("Master", "restartPolicy: Never");
    #[rustfmt::skip]
    let cases = [
        never().spec("runPolicy: {backoffLimit: 0}"),
        never().spec("runPolicy: {backoffLimit: 3}").annotate("slipway.dev/restart-scope", "job"),
        pytorch("Master").spec("runPolicy: {backoffLimit: 3}"),
        pytorch("Master").container("Master", "env: [{name: MASTER_PORT, value: '23456'}]"),
        pytorch("Master").pod_spec("Master", "securityContext: {runAsNonRoot: true, runAsUser: 0}").container("Master", "securityContext: {runAsUser: 1}"),
    ];
    for sample in cases {
        assert_eq!(warnings(&sample), [""; 0], "{}", sample.object);
    }
}

#[test]
fn our_init_containers_get_a_user_only_where_root_would_be_refused() {
    let cases = [
        ("securityContext: {runAsNonRoot: true}", "", Some(65534)),
        ("", "securityContext: {runAsNonRoot: true}", Some(65534)),
        ("securityContext: {runAsNonRoot: true, runAsUser: 7}", "", None),
        ("", "", None),
    ];
    let jobs = [
        (pytorch("Master Worker"), "Worker", "j-worker-0"),
        (sample("kubeflow/MPIJob", "Launcher"), "Launcher", "j-launcher"),
        (
            sample("kubedl/TFJob", "Worker").configure("kubedl.io/git-sync-config", "source: s"),
            "Worker",
            "j-worker-0",
        ),
    ];
    for (job, role, name) in jobs {
        for (pod, container, user) in cases {
            let objects = job.clone().pod_spec(role, pod).container(role, container).render();
            let init = &objects.pod_spec(name)["initContainers"][0];
            assert!(init.is_object());
            assert_eq!(init["securityContext"]["runAsUser"].as_u64(), user, "{name}: {pod}");
        }
    }
}
