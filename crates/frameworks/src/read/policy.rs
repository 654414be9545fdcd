//! The run policy, from wherever the job's group keeps it, and from Slipway's annotations.

use jiff::SignedDuration;
use slipway_resources::kinds::{Framework, Group, annotation};
use slipway_resources::problem::{Problems, suggestion};
use slipway_resources::training::trainer;

use super::{Field, JobReader};
use crate::options::Options;
use crate::policy::{CleanPodPolicy, RestartScope, RunPolicy, Scheduling};

const DEFAULT_SIDECAR_GRACE: SignedDuration = SignedDuration::from_secs(30);
const MIN_STALL_TIMEOUT: SignedDuration = SignedDuration::from_secs(5);
const MAX_DURATION: SignedDuration = SignedDuration::from_hours(24 * 365);

pub(super) fn read(reader: &mut JobReader, options: &Options) -> RunPolicy {
    let flat = reader.spec.clone();
    let nested = reader.spec.run_policy();
    let (first, second) = match (reader.kind.group, reader.kind.framework) {
        (Group::Kubeflow, Framework::Mpi) => (nested, Some(flat)),
        (Group::Kubeflow | Group::MpiOperator, _) => (nested, None),
        (Group::KubeDl, Framework::Mpi | Framework::XgBoost) => (flat, Some(nested)),
        (Group::KubeDl | Group::Trainer, _) => (flat, None),
    };
    let field = |name: &str| {
        let fallback = || second.as_ref().and_then(|block| block.get(name).if_set());
        first.get(name).if_set().or_else(fallback).unwrap_or_else(|| first.get(name))
    };
    let seconds = |count: u32| SignedDuration::from_secs(count.into());
    let profile = reader.profile;
    let kubedl = reader.is_kubedl();
    let annotations = &reader.annotations;
    let problems = &mut reader.problems;
    warn_of_unknown(annotations, problems);

    let clean = [
        ("All", CleanPodPolicy::All),
        ("Running", CleanPodPolicy::Running),
        ("None", CleanPodPolicy::None),
    ];
    let upstream = match reader.kind.group {
        Group::Kubeflow | Group::KubeDl => "kubeflow.org/training-operator",
        Group::MpiOperator => "kubeflow.org/mpi-operator",
        Group::Trainer => trainer::MANAGERS[0],
    };
    let managers = [(upstream, false), ("kueue.x-k8s.io/multikueue", true)];
    let scopes = [("replica", RestartScope::Replica), ("job", RestartScope::Job)];
    let clean_pods = field("cleanPodPolicy").choice(&clean, problems);
    let time_to_live = field("ttlSecondsAfterFinished").count(problems);
    let suspended = boolean(&annotations.get(annotation::SUSPEND), problems);
    let scope = annotations.get(annotation::RESTART_SCOPE);
    let (stall_timeout, restart_on_stall) = stall(annotations, problems);
    RunPolicy {
        stall_timeout,
        restart_on_stall,
        clean_pods: clean_pods.unwrap_or(profile.clean_pods),
        leaves_pods_running: clean_pods == Some(CleanPodPolicy::None),
        time_to_live: time_to_live.or(profile.time_to_live_seconds).map(seconds),
        deadline: field("activeDeadlineSeconds").count(problems).map(seconds),
        backoff_limit: field("backoffLimit").count(problems).or(profile.backoff_limit),
        suspend: field("suspend").flag() == Some(true) || suspended == Some(true),
        managed_elsewhere: field("managedBy").choice(&managers, problems).unwrap_or(false),
        restart_scope: scope.choice(&scopes, problems),
        force_replace_after: duration(&annotations.get(annotation::FORCE_REPLACE_AFTER), problems),
        sidecar_grace: duration(&annotations.get(annotation::SIDECAR_GRACE), problems)
            .unwrap_or(DEFAULT_SIDECAR_GRACE),
        finish_grace: duration(&annotations.get(annotation::FINISH_GRACE), problems),
        scheduling: scheduling(&field("schedulingPolicy"), kubedl, options, problems),
    }
}

/// The timeout, and whether to restart after it.
fn stall(annotations: &Field, problems: &mut Problems) -> (Option<SignedDuration>, bool) {
    let limit = annotations.get(annotation::STALL_TIMEOUT);
    let action = annotations.get(annotation::ON_STALL);
    let timeout = duration(&limit, problems);
    match timeout {
        Some(timeout) if timeout < MIN_STALL_TIMEOUT => {
            limit.refuse(problems, "must be at least 5s")
        }
        Some(_) => {}
        None => action.warn_if_set(problems, "has no effect without slipway.dev/stall-timeout"),
    }
    let restarts = action.choice(&[("report", false), ("restart", true)], problems);
    (timeout, restarts.unwrap_or(false))
}

fn scheduling(
    policy: &Field,
    kubedl: bool,
    options: &Options,
    problems: &mut Problems,
) -> Scheduling {
    if kubedl {
        let message = "has no effect: each role of a KubeDL job is scheduled as a whole";
        policy.get("minAvailable").warn_if_set(problems, message);
    } else if options.gang_scheduler.is_none() {
        for name in ["minAvailable", "minResources", "scheduleTimeoutSeconds"] {
            let message = "has no effect unless Slipway runs with --gang-scheduler-name";
            policy.get(name).warn_if_set(problems, message);
        }
    }
    let class = if kubedl { "priorityClassName" } else { "priorityClass" };
    Scheduling {
        queue: policy.get("queue").string(),
        priority: policy.get("priority").value.as_i64().and_then(|number| number.try_into().ok()),
        priority_class: policy.get(class).string(),
        min_available: policy.get("minAvailable").count(problems),
        min_resources: policy.get("minResources").if_set().map(|field| field.value.clone()),
        timeout_seconds: policy.get("scheduleTimeoutSeconds").count(problems),
    }
}

/// An annotation that is `"true"` or `"false"`.
pub(crate) fn boolean(field: &Field, problems: &mut Problems) -> Option<bool> {
    field.choice(&[("true", true), ("false", false)], problems)
}

/// An annotation such as `90`, `90s` or `1h30m`.
fn duration(field: &Field, problems: &mut Problems) -> Option<SignedDuration> {
    let text = field.text()?;
    let parsed = text.parse().map(SignedDuration::from_secs).ok().or_else(|| text.parse().ok());
    let valid = parsed.filter(|time| (SignedDuration::ZERO..=MAX_DURATION).contains(time));
    if valid.is_none() {
        field.refuse(problems, format!("{text:?} is not a time such as 90s or 5m, up to a year"));
    }
    valid
}

fn warn_of_unknown(annotations: &Field, problems: &mut Problems) {
    for (key, field) in annotations.entries() {
        if key.starts_with("slipway.dev/") && !annotation::FOR_JOBS.contains(&key) {
            let hint = suggestion(key, annotation::FOR_JOBS.iter().copied());
            field.warn(problems, format!("is not an annotation that Slipway knows{hint}"));
        }
    }
}
