//! Which logs history keeps: those of failed containers, of the job's leading replica, and of its
//! first workers that succeed.
//!
//! What to read follows from the job's record and its pods, so after a failover the next reconciler
//! reads what the last one did not.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;
use slipway_frameworks::Job;
use slipway_messages::rest::Log;
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_resources::reason::Reason;

use crate::observe::{ContainerState, ContainerView, PodView};
use crate::plan::{Action, Target};

/// When hundreds of replicas fail together, the first few show the cause.
const MAX_PODS_PER_PASS: usize = 12;
const MAX_CONTAINERS_PER_POD: usize = 4;
/// How many replicas besides the leader have their logs kept when nothing has gone wrong.
const KEPT_WORKERS: usize = 8;

#[derive(Debug, PartialEq)]
pub struct TailRequest {
    /// With no text yet.
    pub log: Log,
    pub leader: bool,
    /// It is of a worker that succeeded.
    pub succeeded: bool,
    pub run: Run,
    pub pod_uid: String,
    pub started_at: Option<Timestamp>,
    /// It is the leader's, which is being stopped and has this long to print its last words.
    pub grace: Option<SignedDuration>,
}

/// Which run of a container to read. The kubelet keeps the last two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Run {
    Latest,
    Previous,
    /// The latest, which a restart may replace at any moment, with the end time of the run before.
    Restarting(Option<Timestamp>),
}

/// The tails to read now. `taken` has the last attempt that was read or skipped, by pod name.
pub fn wanted(
    job: &Job,
    recorded: &[Attempt],
    actions: &[Action],
    ended: &[Attempt],
    pods: &[Arc<PodView>],
    taken: &mut BTreeMap<String, u32>,
) -> Vec<TailRequest> {
    let deleted = actions.iter().filter_map(|action| match action {
        Action::Delete(Target::Pod | Target::Job, object) => Some(&object.uid),
        _ => None,
    });
    let deleted: HashSet<&String> = deleted.collect();
    let is_deleted = |pod: &PodView| deleted.contains(&pod.meta.uid) || deleted.contains(&job.uid);
    let readable = pods.iter().filter(|pod| {
        let is_ours = pod.meta.is_owned_by(&job.uid) && (pod.has_finalizer || is_deleted(pod));
        is_ours && pod.node.is_some() && pod.unreachable_since.is_none()
    });
    let readable: HashMap<&String, &PodView> =
        readable.map(|pod| (&pod.meta.name, &**pod)).collect();
    let leader = job.leader().map(|replica| job.pod_name(replica));

    let kept = kept_pods(job);

    // Sorted in the order of reading: the leader, then OOM kills, then by time, and successes last.
    let mut ends = BTreeMap::new();
    for attempt in recorded.iter().chain(ended) {
        let leads = leader.as_ref() == Some(&attempt.pod);
        let succeeded = attempt.outcome == Outcome::Succeeded;
        let went_wrong = matches!(attempt.outcome, Outcome::Failed | Outcome::Disrupted);
        if leads || went_wrong || (succeeded && kept.contains(&attempt.pod)) {
            let is_oom = attempt.reason == Reason::OomKilled;
            let order = (!leads, succeeded, !is_oom, attempt.finished_at);
            ends.insert((order, &attempt.pod, attempt.number), Some(attempt));
        }
    }
    // The kubelet drops a deleted pod's log as soon as it has stopped.
    let runs = |pod| main_container(job, pod).is_some_and(ContainerView::is_running);
    if let Some(&pod) = leader.as_ref().and_then(|name| readable.get(name))
        && (is_deleted(pod) || (pod.meta.deleting && runs(pod)))
    {
        let name = &pod.meta.name;
        let number = present_attempt(job, pod);
        if !ends.keys().any(|(_, pod, ended)| (*pod, *ended) == (name, number)) {
            ends.insert(((false, true, true, Timestamp::MAX), name, number), None);
        }
    }
    let fresh = ends.into_iter().filter_map(|((_, name, number), attempt)| {
        let pod = readable.get(name).filter(|pod| pod.first_attempt() <= number)?;
        (taken.get(name) < Some(&number)).then_some((*pod, number, attempt))
    });
    let fresh = Vec::from_iter(fresh);
    for (pod, number, _) in &fresh {
        let last = taken.entry(pod.meta.name.clone()).or_default();
        *last = (*last).max(*number);
    }
    let tails = fresh.into_iter().take(MAX_PODS_PER_PASS).flat_map(|(pod, number, attempt)| {
        let leads = leader.as_ref() == Some(&pod.meta.name);
        of_pod(job, pod, number, attempt, leads, is_deleted(pod) || pod.meta.deleting)
    });
    tails.collect()
}

/// The tails of the attempts that a job's deletion ends, the leader's first.
pub fn of_deleted(job: &Job, interrupted: &[(&PodView, Attempt)]) -> Vec<TailRequest> {
    let leader = job.leader().map(|replica| job.pod_name(replica));
    let leads = |pod: &PodView| leader.as_ref() == Some(&pod.meta.name);
    let readable = interrupted.iter().filter(|(pod, _)| pod.unreachable_since.is_none());
    let mut readable = Vec::from_iter(readable);
    readable.sort_by_key(|(pod, attempt)| (!leads(pod), attempt.exit_code.is_none(), pod.index));
    let tails = readable.into_iter().take(MAX_PODS_PER_PASS);
    // A pod that has been orphaned runs on.
    let stops = |pod: &PodView| pod.meta.owner.is_some();
    tails
        .flat_map(|(pod, it)| of_pod(job, pod, it.number, Some(it), leads(pod), stops(pod)))
        .collect()
}

/// The names of the leader's pod and then of the first others.
pub fn kept_pods(job: &Job) -> Vec<String> {
    let leader = job.leader().map(|replica| job.pod_name(replica));
    let others = job.replicas().map(|it| job.pod_name(it)).filter(|it| Some(it) != leader.as_ref());
    leader.iter().cloned().chain(others.take(KEPT_WORKERS)).collect()
}

pub fn main_container<'a>(job: &Job, pod: &'a PodView) -> Option<&'a ContainerView> {
    pod.main(&pod.role_in(job)?.main_container)
}

pub fn present_attempt(job: &Job, pod: &PodView) -> u32 {
    let restarts =
        pod.init_containers().chain(main_container(job, pod)).map(|container| container.restarts);
    restarts.fold(pod.first_attempt(), u32::saturating_add)
}

fn of_pod(
    job: &Job,
    pod: &PodView,
    number: u32,
    attempt: Option<&Attempt>,
    leader: bool,
    is_stopping: bool,
) -> Vec<TailRequest> {
    let Some(role) = pod.role_in(job) else { return Vec::new() };
    let named = attempt.and_then(|attempt| attempt.container.as_ref());
    let ended = pod.containers.iter().find(|container| Some(&container.name) == named);
    let ended = ended.or(main_container(job, pod));
    let restarts_since = present_attempt(job, pod).saturating_sub(number);
    let has_failed = restarts_since == 0 && attempt.is_some_and(|it| it.outcome == Outcome::Failed);
    let others = pod.containers.iter().filter(|container| {
        let is_ended = ended.is_some_and(|it| it.name == container.name);
        has_failed && !is_ended && container.exit().is_some_and(|exit| exit.code != 0)
    });
    let tail = |container: &ContainerView| {
        let run = match (&container.state, restarts_since) {
            (ContainerState::Waiting { .. }, 0) if container.last_exit.is_none() => return None,
            (ContainerState::Ended(_), 0) if pod.restarts_on_failure && !pod.is_terminal() => {
                Run::Restarting(container.last_exit.as_ref().and_then(|exit| exit.finished_at))
            }
            (_, 0) => Run::Latest,
            (ContainerState::Running { .. } | ContainerState::Ended(_), 1) => Run::Previous,
            _ => return None,
        };
        let log = Log {
            role: role.name.clone(),
            index: pod.index,
            attempt: number,
            pod: pod.meta.name.clone(),
            container: container.name.clone(),
            ..Log::default()
        };
        let earlier_start = container.last_exit.as_ref().and_then(|exit| exit.started_at);
        let is_earlier =
            run == Run::Previous || !container.is_running() && container.exit().is_none();
        let is_followed = leader && is_stopping && container.is_running() && run == Run::Latest;
        Some(TailRequest {
            log,
            leader,
            succeeded: !leader && attempt.is_some_and(|it| it.outcome == Outcome::Succeeded),
            run,
            pod_uid: pod.meta.uid.clone(),
            started_at: if is_earlier { earlier_start } else { container.started_at() },
            grace: is_followed.then(|| pod.deletion.map_or(pod.termination_grace, |it| it.grace)),
        })
    };
    ended.into_iter().chain(others).take(MAX_CONTAINERS_PER_POD).filter_map(tail).collect()
}

/// Asks for a container's last lines, with timestamps.
pub fn last_lines(container: &str, lines: i64) -> LogParams {
    let container = Some(container.to_owned());
    LogParams { container, tail_lines: Some(lines), timestamps: true, ..LogParams::default() }
}

/// The time of the last line of a log that was read with timestamps.
pub fn last_time(output: &str) -> Option<Timestamp> {
    output.lines().rev().find_map(|line| line.split(' ').next()?.parse().ok())
}
