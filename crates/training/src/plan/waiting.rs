//! Explains why a pod that exists is not running.

use jiff::{SignedDuration, Timestamp};
use slipway_reconcile::slow_start::{self, KubeletWarning};
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::effects::{Effects, Wait};
use super::snapshot::Snapshot;
use super::{Action, nodes};
use crate::observe::{ContainerKind, ContainerState, ContainerView, PodPhase, PodView, WaitKind};

/// A wait that usually ends by itself needs attention once it has lasted this long.
const LONG_WAIT: SignedDuration = SignedDuration::from_secs(30);

pub(super) fn explain(job: &Snapshot) -> Effects {
    let mut unfinished = job.live_pods().filter(|pod| !pod.is_terminal());
    if let Some(wait) = unfinished.find_map(|pod| nodes::unreachable_wait(job.observed, &pod)) {
        return wait.into();
    }
    let mut effects = Effects::default();
    if job.record().draining {
        return effects;
    }
    let pods = job.live_pods().filter(|pod| !pod.meta.deleting && !pod.gated);
    if let Some(wait) = pods.clone().find_map(|pod| error_wait(&pod)) {
        return wait.into();
    }
    let mut pending = pods.clone().filter(|pod| pod.phase == PodPhase::Pending);
    if let Some((pod, since)) = awaited_pod(job) {
        let warning = effects.take_from(kubelet_warning(job, pod, since));
        effects.requeue_at(since.plus(LONG_WAIT));
        if since.plus(LONG_WAIT) <= job.now {
            let why = warning.map_or(".".to_owned(), |it| format!(": {}", it.message));
            let name = &pod.meta.name;
            let message =
                format!("The other pods wait for pod {name}, which runs and is not ready{why}");
            effects.block(Reason::PodNotReady, message);
            return effects;
        }
    } else if let Some(pod) = pending.clone().find(|pod| is_being_set_up(pod))
        && let Some(warning) = effects.take_from(kubelet_warning(job, &pod, pod.created))
    {
        let message = format!("Pod {} cannot start: {}", pod.meta.name, warning.message);
        effects.block(&warning.reason, message);
        return effects;
    }
    // Pods are in the order of their roles, so a master comes before the workers that wait for it.
    for pod in pending.clone() {
        if pod.created + LONG_WAIT <= job.now {
            effects.report(long_wait(&pod));
            return effects;
        }
        effects.requeue_at(pod.created + LONG_WAIT);
    }
    if let Some(wait) = pods.clone().find_map(|pod| ordinary_wait(&pod)) {
        effects.report(wait);
    } else if pending.next().is_some() || job.record().phase == Phase::Starting {
        effects.wait(Reason::PodsStarting, "Waiting for pods to be scheduled and to start.");
    }
    effects
}

/// A running pod whose readiness delays another's start, and since when it has been running.
fn awaited_pod<'a>(job: &Snapshot<'a>) -> Option<(&'a PodView, Timestamp)> {
    let options = &job.observed.rules.options;
    let awaited = job.live_pods().find_map(|pod| {
        let ContainerState::Running { since } = pod.main?.state else { return None };
        let is_awaited = !pod.ready && job.spec.must_be_ready(pod.slot.replica(job.spec), options);
        is_awaited.then_some((pod.view, since.unwrap_or(pod.created)))
    });
    awaited.filter(|_| !job.slots().all(|slot| job.is_finished(slot) || job.is_running(slot)))
}

/// The kubelet's latest warning about a pod that has been waiting since that time. A volume that
/// cannot be mounted, or a probe that fails, shows only in Events, which are read again when due.
fn kubelet_warning<'a>(
    job: &Snapshot<'a>,
    pod: &PodView,
    since: Timestamp,
) -> (Option<&'a KubeletWarning>, Effects) {
    let last = job.observed.memory.pod_warning.as_ref().filter(|it| it.pod_uid == pod.meta.uid);
    let due = slow_start::next_look(since, last.map(|it| it.asked_at));
    let mut effects = Effects::default();
    effects.requeue_at(due);
    if due <= job.now {
        effects.actions.push(Action::ReadWarning(pod.meta.clone()));
    }
    (last.and_then(|it| it.warning.as_ref()), effects)
}

/// Whether the kubelet has failed to start the pod. One that is only slow has not.
pub(super) fn cannot_start(job: &Snapshot, pod: &PodView) -> bool {
    let last = job.observed.memory.pod_warning.as_ref().filter(|it| it.pod_uid == pod.meta.uid);
    pod.containers.iter().any(ContainerView::cannot_start)
        || (is_being_set_up(pod) && last.is_some_and(|it| it.warning.is_some()))
}

fn is_being_set_up(pod: &PodView) -> bool {
    let is_waiting = |it: &ContainerView| matches!(it.state, ContainerState::Waiting { .. });
    pod.node.is_some() && pod.containers.iter().all(is_waiting)
}

/// An error that the scheduler or the kubelet reports in the pod's status.
fn error_wait(pod: &PodView) -> Option<Wait> {
    let name = &pod.meta.name;
    if let Some(why) = pod.unschedulable.as_ref().filter(|_| pod.node.is_none()) {
        let message = format!("Pod {name} cannot be scheduled: {why}");
        return Some(Wait::blocked(Reason::Unschedulable, message));
    }
    pod.containers.iter().find_map(|container| {
        let ContainerState::Waiting { kind, message, .. } = &container.state else { return None };
        let (reason, what) = match kind {
            WaitKind::Starting | WaitKind::CrashLoop => return None,
            WaitKind::Image => (Reason::ImagePullFailed, "cannot pull the image of"),
            WaitKind::Error => (Reason::ContainerCannotStart, "cannot start"),
        };
        let message = format!("Pod {name} {what} container {}: {message}", container.name);
        Some(Wait::blocked(reason, message))
    })
}

/// A running init container, or a container that the kubelet is about to restart.
fn ordinary_wait(pod: &PodView) -> Option<Wait> {
    let pod_name = &pod.meta.name;
    pod.containers.iter().find_map(|ContainerView { name, kind, state, last_exit, .. }| match state
    {
        ContainerState::Running { since } if *kind == ContainerKind::Init => {
            let since = since.map(|time| format!(" since {time}")).unwrap_or_default();
            let message =
                format!("Pod {pod_name} has been running its init container {name}{since}.");
            Some(Wait::new(Reason::Initializing, message))
        }
        ContainerState::Waiting { kind: WaitKind::CrashLoop, .. } => {
            let after =
                last_exit.as_ref().map(|it| format!(" after exiting with code {}", it.code));
            let after = after.unwrap_or_default();
            let message =
                format!("Container {name} of pod {pod_name} is waiting to restart{after}.");
            Some(Wait::new(Reason::BackOff, message))
        }
        _ => None,
    })
}

/// What has kept the pod pending for long, though nothing has reported an error.
fn long_wait(pod: &PodView) -> Wait {
    let name = &pod.meta.name;
    let created = pod.created;
    let Some(node) = &pod.node else {
        let scheduler = pod.scheduler.as_deref().unwrap_or("default-scheduler");
        let message = format!(
            "Pod {name} has had no answer from {scheduler} since {created}. Check that this \
             scheduler runs."
        );
        return Wait::blocked(Reason::Unschedulable, message);
    };
    if let Some(wait) = ordinary_wait(pod) {
        return Wait { needs_attention: true, ..wait };
    }
    let why = match pod.containers.iter().all(|it| matches!(it.state, ContainerState::Unknown)) {
        true => "Its kubelet has said nothing of it",
        false => "Its kubelet may be pulling an image, or waiting for a sidecar to start",
    };
    let message = format!("Pod {name}, made at {created}, has yet to start on node {node}. {why}.");
    Wait::blocked(Reason::SlowStart, message)
}
