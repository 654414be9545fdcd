//! When a job runs, when it has succeeded, and what a failed pod means for it.

use slipway_frameworks::{Job, OnFailure, Progress, RoleProgress};

use crate::sample::sample;

/// The replicas in `named`, such as `Master-0 Worker-1`, are active or else have succeeded.
fn progress<'a>(job: &'a Job, named: &str, active: bool) -> Progress<'a> {
    let roles = job.roles.iter().map(|role| {
        let is_named =
            |index| named.split(' ').any(|name| name == format!("{}-{index}", role.name));
        let count = (0..role.replicas).filter(|index| is_named(*index)).count() as u32;
        let none = RoleProgress { replicas: role.replicas, ..RoleProgress::default() };
        let ended = RoleProgress { succeeded: count, first_succeeded: is_named(0), ..none };
        (&*role.name, if active { RoleProgress { active: count, ..none } } else { ended })
    });
    Progress(roles.collect())
}

#[test]
fn each_kind_has_its_own_rule_for_success() {
    const ALL: &str = "successPolicy: AllWorkers";
    // The last two are replicas that are enough, and replicas that are not.
    #[rustfmt::skip]
    let cases = [
        ("kubedl/PyTorchJob", "Master Worker", "", "Master-0 Worker-0", "Master-0"),
        ("kubeflow/PyTorchJob", "Master Worker", "", "Master-0", "Worker-0"),
        ("kubeflow/PyTorchJob", "Worker=2", "", "Worker-0 Worker-1", "Worker-0"),
        ("kubeflow/PyTorchJob", "Worker=2", "elasticPolicy: {}", "Worker-1", ""),
        ("kubedl/TFJob", "PS Chief Worker", "", "Chief-0", "PS-0 Worker-0"),
        ("kubedl/TFJob", "PS Master Worker", ALL, "Master-0 Worker-0", "Master-0"),
        ("kubedl/TFJob", "PS Worker=2", "", "Worker-0", "PS-0 Worker-1"),
        ("kubeflow/TFJob", "Chief Worker", ALL, "Chief-0", "Worker-0"),
        ("kubeflow/TFJob", "PS Worker=2", "", "Worker-0", "Worker-1"),
        ("kubeflow/TFJob", "PS Worker=2", ALL, "Worker-0 Worker-1", "Worker-0"),
        ("kubedl/MPIJob", "Launcher Worker", "", "Launcher-0", "Worker-0"),
        ("kubeflow/MPIJob", "Launcher Worker=1", "", "Launcher-0", "Worker-0"),
        ("kubedl/XGBoostJob", "Master Worker", "", "Master-0", "Worker-0"),
        ("kubeflow/XGBoostJob", "Master Worker", "", "Master-0", "Worker-0"),
        ("kubeflow/JAXJob", "Worker=2", "", "Worker-0 Worker-1", "Worker-0"),
        ("kubeflow/PaddleJob", "Master=2 Worker", "", "Master-0 Master-1", "Master-0 Worker-0"),
        ("kubeflow/PaddleJob", "Worker=2", "", "Worker-0 Worker-1", "Worker-0"),
        ("kubedl/XDLJob", "PS Worker ExtendRole", "", "Worker-0 ExtendRole-0", "PS-0 Worker-0"),
        ("kubedl/XDLJob", "Worker=3", "minFinishWorkRate: 34, minFinishWorkNum: 1", "Worker-1 Worker-2", "Worker-0"),
        ("kubedl/XDLJob", "PS Worker=3", "minFinishWorkNum: 1", "Worker-2", "PS-0"),
        ("kubedl/MarsJob", "Scheduler=2 Worker", "", "Scheduler-0 Scheduler-1", "Scheduler-0 Worker-0"),
        ("kubedl/ElasticDLJob", "Master", "", "Master-0", ""),
    ];
    for (kind, roles, spec, enough, too_few) in cases {
        let job = sample(kind, roles).spec(spec).job();
        let verdicts =
            [enough, too_few].map(|named| job.has_succeeded(&progress(&job, named, false)));
        assert_eq!(verdicts, [true, false], "{kind} {roles} {spec}");
    }
}

#[test]
fn xdl_needs_nine_workers_in_ten_by_default() {
    let job = sample("kubedl/XDLJob", "Worker=10").job();
    let first = |count| String::from_iter((0..count).map(|index| format!("Worker-{index} ")));
    assert_eq!([9, 8].map(|n| job.has_succeeded(&progress(&job, &first(n), false))), [true, false]);
}

#[test]
fn a_job_runs_once_its_leading_role_does() {
    for (kind, roles, enough, too_few) in [
        ("kubedl/PyTorchJob", "Master Worker", "Master-0", "Worker-0"),
        ("kubeflow/PyTorchJob", "Master Worker", "Master-0", "Worker-0"),
        ("kubeflow/PyTorchJob", "Worker=2", "Worker-1", ""),
        ("kubedl/TFJob", "PS Worker=2", "Worker-1", "PS-0"),
        ("kubeflow/TFJob", "Chief Worker", "Chief-0", "Worker-0"),
        ("kubedl/MPIJob", "Launcher Worker", "Launcher-0 Worker-0", "Worker-0"),
        ("kubeflow/MPIJob", "Launcher Worker=1", "Launcher-0", "Worker-0"),
        ("kubedl/XGBoostJob", "Master Worker", "Master-0", "Worker-0"),
        ("kubeflow/JAXJob", "Worker=2", "Worker-1", ""),
        ("kubeflow/PaddleJob", "Master=2 Worker", "Master-1", "Worker-0"),
        ("kubedl/XDLJob", "PS Worker", "PS-0", ""),
        ("kubedl/MarsJob", "Scheduler Worker=2", "Worker-1", "Scheduler-0"),
        ("kubedl/ElasticDLJob", "Master", "Master-0", ""),
    ] {
        let job = sample(kind, roles).job();
        let verdicts = [enough, too_few].map(|named| job.is_running(&progress(&job, named, true)));
        assert_eq!(verdicts, [true, false], "{kind} {roles}");
    }
}

#[test]
fn some_roles_may_fail_without_their_job() {
    use OnFailure::{Fail, RetryOrContinue, RetryOrFail};
    let dynamic = || sample("kubeflow/TFJob", "PS Worker").spec("enableDynamicWorker: true");
    for (sample, role, expected) in [
        (sample("kubeflow/TFJob", "PS Worker"), "Worker", RetryOrFail),
        (dynamic(), "Worker", RetryOrContinue),
        (dynamic(), "PS", RetryOrFail),
        (dynamic().role("Worker", "restartPolicy: ExitCode"), "Worker", RetryOrFail),
        (sample("kubedl/MPIJob", "Launcher Worker"), "Worker", RetryOrContinue),
        (sample("kubeflow/MPIJob", "Launcher Worker=1"), "Worker", RetryOrFail),
        (sample("kubedl/MarsJob", "Scheduler Worker"), "Worker", RetryOrContinue),
        (sample("kubedl/MarsJob", "Scheduler Worker"), "Scheduler", Fail),
    ] {
        let job = sample.job();
        assert_eq!(job.on_failure(job.role(role).unwrap()), expected, "{} {role}", job.kind);
    }
}

#[test]
fn each_group_retries_its_own_exit_codes() {
    let [kubedl, kubeflow] =
        ["kubedl/TFJob", "kubeflow/TFJob"].map(|kind| sample(kind, "Worker").job());
    let retried =
        |job: &Job| Vec::from_iter((1..=255).filter(|n| job.is_retryable(Some(*n), "Error")));
    assert_eq!(retried(&kubedl), [130, 137, 138, 143]);
    assert_eq!(retried(&kubeflow), Vec::from_iter(128..=255));
    assert!(kubedl.is_retryable(Some(1), "OOMKilled") && kubeflow.is_retryable(None, ""));
}

#[test]
fn jobs_whose_ranks_share_a_process_group_restart_whole() {
    let cases = [
        (sample("kubeflow/PyTorchJob", "Master Worker"), true),
        (sample("kubedl/PyTorchJob", "Master Worker"), true),
        (sample("kubeflow/PyTorchJob", "Worker").spec("elasticPolicy: {}"), false),
        (sample("kubeflow/JAXJob", "Worker"), true),
        (sample("kubeflow/XGBoostJob", "Master Worker"), true),
        (sample("kubeflow/MPIJob", "Launcher Worker=1"), true),
        (sample("kubeflow/PaddleJob", "Worker"), true),
        (sample("kubeflow/PaddleJob", "Master Worker"), false),
        (sample("kubeflow/TFJob", "Chief Worker"), true),
        (sample("kubeflow/TFJob", "PS Worker"), false),
        (sample("kubeflow/TFJob", "Worker").spec("enableDynamicWorker: true"), false),
        (sample("kubedl/XDLJob", "Scheduler Worker"), false),
        (sample("kubedl/MarsJob", "Scheduler Worker"), false),
    ];
    for (sample, is_collective) in cases {
        assert_eq!(sample.job().restarts_whole(), is_collective, "{}", sample.object);
        for (scope, is_whole) in [("job", true), ("replica", false)] {
            let job = sample.clone().annotate("slipway.dev/restart-scope", scope).job();
            assert_eq!(job.restarts_whole(), is_whole);
        }
    }
}
