//! What is refused, what draws a warning, and the limits.

use slipway_frameworks::check_update;

use crate::sample::{KINDS, Sample, sample};

fn pytorch(roles: &str) -> Sample {
    sample("kubeflow/PyTorchJob", roles)
}

fn kubedl(roles: &str) -> Sample {
    sample("kubedl/PyTorchJob", roles)
}

#[test]
fn a_refusal_names_the_field_and_the_cause() {
    #[rustfmt::skip]
    let cases = [
        (kubedl("Master AIMaster"), "AIMaster: AIMaster is not supported"),
        (kubedl("Master").annotate("kubedl.io/enable-elastic-training", "true"), "OpenKruise in-place resizing is not supported"),
        (kubedl("Worker"), "pytorchReplicaSpecs: needs a Master"),
        (kubedl("Master master"), "declares the role Master a second time"),
        (kubedl("Master").spec("runPolicy: {backoffLimit: 1}"), "spec.runPolicy: unknown field"),
        (kubedl("Master").configure("kubedl.io/git-sync-config", "branch: b"), "needs a \"source\""),
        (kubedl("Master").spec("cacheBackend: {name: c}"), "cacheBackend.mountPath: is required"),
        (kubedl("Master").annotate("slipway.dev/sidecar-grace", "soon"), "\"soon\" is not a time"),
        (pytorch("Worker").annotate("slipway.dev/code", "sha256:AB"), "must be sha256: and the 64"),
        (pytorch("Worker").annotate("slipway.dev/code-parts", "a,../b"), "ConfigMaps, with commas"),
        (pytorch("Master=2"), "Master.replicas: a job has one Master, not 2"),
        (pytorch("master"), "master: is not a role of PyTorchJob (Master, Worker); did you mean \"Master\"?"),
        (pytorch("Worker").container("Worker", "resources: {requests: {memory: '-1'}}"), "requests.memory: must not be negative"),
        (pytorch("Worker").container("Worker", "resources: {limits: {cpu: '1e25'}}"), "limits.cpu: must be less than 8Ei"),
        (pytorch("Worker").container("Worker", &format!("resources: {{limits: {{? {} : 1}}}}", "a".repeat(4000))), "is not a resource's name"),
        (pytorch("Worker").container("Worker", &format!("resources: {{limits: {{{}}}}}", String::from_iter((0..60).map(|n| format!("{}/r{n:060}: 1, ", "d".repeat(250)))))), "the limit is 16 KiB"),
        (pytorch("Worker").annotate("a", &"a".repeat(1_400_000)), "leaves room for the job's status"),
        (pytorch("Worker=0"), "needs at least one replica"),
        (pytorch("Worker=-1"), "Worker.replicas: must not be negative"),
        (pytorch("Worker").named("1st"), "metadata.name: \"1st\" becomes a host name"),
        (pytorch("Worker").spec("backoffLimit: 1"), "did you mean to put it under \"runPolicy\"?"),
        (pytorch("Worker").spec("runPolicy: {managedBy: other}"), "managedBy: \"other\" is not one of"),
        (pytorch("Master").spec("elasticPolicy: {}"), "elasticPolicy: needs a Worker"),
        (pytorch("Worker").spec("elasticPolicy: {minReplicas: 3, maxReplicas: 2}"), "minReplicas: is more than"),
        (pytorch("Worker").spec("nprocPerNode: '2', elasticPolicy: {nProcPerNode: 2}"), "nProcPerNode: cannot be set beside"),
        (sample("kubeflow/TFJob", "Chief Master"), "a Chief or a Master, not both"),
        (sample("kubeflow/XGBoostJob", "Worker"), "needs a Master"),
        (sample("kubeflow/MPIJob", "Worker=1"), "needs a Launcher"),
        (sample("kubedl/XGBoostJob", "Master").container("Master", "name: xgboost"), "needs a container named \"xgboostjob\""),
        (sample("kubedl/XDLJob", "Worker").spec("minFinishWorkRate: 101"), "cannot pass 100"),
        (sample("kubedl/ElasticDLJob", "master"), "needs a Master"),
    ];
    for (sample, words) in cases {
        sample.assert_refused(words);
    }
}

#[test]
fn all_errors_come_at_once_with_their_near_misses() {
    let job = pytorch("Master Worker Wroker")
        .spec("runPolicy: {cleanPodPolicy: all, backofLimit: 1}")
        .role("Master", "restartPolicy: OnFaliure")
        .container("Master", "name: pytroch")
        .container("Worker", "image: null, env: [{name: A, value: 1}]");
    let expected = [
        "spec.runPolicy.backofLimit: unknown field; did you mean \"backoffLimit\"?",
        "spec.runPolicy.cleanPodPolicy: \"all\" is not one of All, Running, None; did you mean \"All\"?",
        "did you mean \"OnFailure\"?",
        "did you mean \"pytorch\" in place of \"pytroch\"?",
        "did you mean \"Worker\"?",
        "spec.pytorchReplicaSpecs.Worker.template.spec.containers[0].image: is required",
        "containers[0].env[0].value: must be a string, not the number 1; put it in quotes",
    ];
    expected.iter().for_each(|words| job.assert_refused(words));
    assert_eq!(job.check().problems.errors().count(), expected.len());
}

#[test]
fn what_upstream_runs_is_accepted_with_at_most_a_warning() {
    #[rustfmt::skip]
    let cases = [
        (kubedl("MASTER worker"), "", "j-master-0 j-worker-0"),
        (kubedl("Master Worker").container("Worker", "name: any"), "", "j-master-0 j-worker-0"),
        (kubedl("Master Wroker"), "and gets no pods; did you mean \"Worker\"?", "j-master-0"),
        (kubedl("Master").annotate("kubedl.io/network-mod", "host"), "did you mean \"kubedl.io/network-mode\"?", "j-master-0"),
        (pytorch("Master").annotate("kubedl.io/network-mode", "host"), "no effect on a kubeflow.org job", "j-master-0"),
        (pytorch("Master").container("Master", "comand: [a]"), "did you mean \"command\"?", "j-master-0"),
        (pytorch("Master").pod_spec("Master", "restartPolicy: Never"), "restartPolicy: is ignored", "j-master-0"),
        (sample("kubeflow/TFJob", "Worker Reader"), "though it gets its pods", "j-reader-0 j-worker-0"),
        (sample("kubeflow/TFJob", "PS=0 Worker"), "", "j-worker-0"),
        (sample("kubeflow/PaddleJob", "Worker").spec("elasticPolicy: {}"), "has no effect", "j-worker-0"),
        (sample("kubedl/ElasticDLJob", "Master").container("Master", "name: any"), "", "elasticdl-j-master"),
    ];
    for (sample, warning, pods) in cases {
        assert_eq!(sample.render().names("Pod"), pods);
        let warnings = String::from_iter(sample.check().problems.iter().map(ToString::to_string));
        assert!(
            warnings.contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{warnings:?}"
        );
    }
}

#[test]
fn the_manager_and_the_queue_cannot_change() {
    let old = pytorch("Worker");
    let refusal =
        |fields| check_update(old.kind, &old.object, &old.clone().spec(fields).object).refusal();
    assert_eq!(refusal("runPolicy: {suspend: true, managedBy: ''}"), "");
    assert!(
        refusal("runPolicy: {managedBy: kueue.x-k8s.io/multikueue}")
            .contains("managedBy: cannot be changed")
    );
    assert!(
        refusal("runPolicy: {schedulingPolicy: {queue: q}}").contains("queue: cannot be changed")
    );
}

/// The refusal of one more character must say what `longest` is.
#[track_caller]
fn assert_longest_name(job: &Sample, longest: usize) {
    job.clone().named(&"a".repeat(longest)).job();
    let too_long = job.clone().named(&"a".repeat(longest + 1));
    too_long.assert_refused("would have 64 characters");
    too_long.assert_refused(&format!("this job's name may have at most {longest}"));
}

#[test]
fn a_derived_name_may_have_63_characters_and_not_64() {
    for (kind, _, roles) in KINDS {
        let job = sample(kind, roles);
        let longest_pod = job.render().names("Pod").split(' ').map(str::len).max().unwrap();
        assert_longest_name(&job, 63 - (longest_pod - "j".len()));
    }
    for (job, suffix) in [
        (pytorch("Worker=10"), "-worker-9"),
        (pytorch("Worker=11"), "-worker-10"),
        (pytorch("Worker").spec("elasticPolicy: {maxReplicas: 101}"), "-worker-100"),
        (kubedl("Master").spec("cronPolicy: {schedule: '@daily'}"), "-1893456000-master-0"),
        (
            sample("kubedl/TFJob", "Worker")
                .configure("kubedl.io/tensorboard-config", "logDir: /l"),
            "-tensorboard-0",
        ),
    ] {
        assert_longest_name(&job, 63 - suffix.len());
    }
}

#[test]
fn a_job_may_have_ten_thousand_replicas() {
    assert_eq!(pytorch("Master Worker=9999").job().total_replicas(), 10_000);
    pytorch("Master Worker=10000").assert_refused("has 10001 replicas; the limit is 10000");
    sample("kubedl/XDLJob", "PS=2147483647 Worker=2147483647 Scheduler=2")
        .assert_refused("the limit is 10000");
}

#[test]
fn a_spec_may_have_one_mebibyte() {
    let padded =
        |bytes| pytorch("Worker").container("Worker", &format!("args: ['{}']", "a".repeat(bytes)));
    let room = (1 << 20) - padded(0).object["spec"].to_string().len();
    padded(room).job();
    padded(room + 1).assert_refused("spec: is 1048577 bytes as JSON; the limit is 1 MiB");
}

#[test]
fn a_variable_may_have_128_kibibytes() {
    let with = |bytes| {
        pytorch("Worker")
            .container("Worker", &format!("env: [{{name: A, value: {}}}]", "a".repeat(bytes)))
    };
    let room = (128 << 10) - "A=\0".len();
    with(room).job();
    with(room + 1)
        .assert_refused("the variable \"A\" would be 131073 bytes, and the limit is 128 KiB");
    sample("kubeflow/TFJob", "Worker=4000").job();
    sample("kubeflow/TFJob", "Worker=5000").assert_refused("the variable \"TF_CONFIG\" would be");
}
