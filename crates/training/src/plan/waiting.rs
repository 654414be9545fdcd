//! Says in plain words why a pod that exists is not running.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::Phase;
use slipway_resources::time::Saturating;

use super::nodes::NODE_UNREACHABLE;
use super::{Action, Pass, Slot};
use crate::observe::{ContainerKind, ContainerState, PodPhase, PodView};

/// A volume that cannot be mounted, or a probe that fails, shows only in the kubelet's Events. They
/// are looked up for one pod that is this slow, and again each time that its age has doubled.
const SLOW_START: SignedDuration = SignedDuration::from_secs(5);
const LONGEST_INQUIRY_PAUSE: SignedDuration = SignedDuration::from_mins(5);
/// A wait that usually ends by itself may need someone's help once it has lasted this long.
const LASTING: SignedDuration = SignedDuration::from_secs(30);

impl<'a> Pass<'a> {
    pub(super) fn explain_pods(&mut self) {
        if !self.may_launch() {
            return;
        }
        let live = self.live_pods();
        let mut busy = live.iter().filter(|(_, pod)| !pod.is_terminal());
        if let Some(message) = busy.find_map(|(_, pod)| self.seen.node_trouble(pod)) {
            return self.draft.trouble(NODE_UNREACHABLE, message);
        }
        if self.draft.record.draining {
            return;
        }
        let pods = live.iter().map(|(_, pod)| *pod);
        let pods: Vec<&PodView> = pods.filter(|pod| !pod.meta.deleting && !pod.gated).collect();
        if let Some((reason, message)) = pods.iter().find_map(|pod| trouble(pod)) {
            return self.draft.trouble(reason, message);
        }
        let pending = pods.iter().filter(|pod| pod.phase == PodPhase::Pending);
        if let Some((pod, since)) = self.awaited_pod(&live) {
            let warning = self.inquire(pod, since);
            if self.draft.has_come(since.plus(LASTING)) {
                let why = warning.map_or(".".to_owned(), |(_, message)| format!(": {message}"));
                let message = format!(
                    "The other pods wait for pod {}, which runs and is not ready{why}",
                    pod.meta.name
                );
                return self.draft.trouble("PodNotReady", message);
            }
        } else if let Some(pod) = pending.clone().find(|pod| is_being_set_up(pod))
            && let Some((reason, message)) = self.inquire(pod, pod.created)
        {
            return self
                .draft
                .trouble(reason, format!("Pod {} cannot start: {message}", pod.meta.name));
        }
        // In the order of the roles, so a master comes before the workers that wait for it.
        if let Some(pod) = pending.clone().find(|pod| self.draft.has_come(pod.created + LASTING)) {
            let (reason, message) = lasting_delay(pod);
            self.draft.trouble(reason, message);
        } else if let Some((reason, message)) = pods.iter().find_map(|pod| delay(pod)) {
            self.draft.wait(reason, message);
        } else if pending.count() > 0 || self.draft.record.phase == Phase::Starting {
            self.draft.wait("PodsStarting", "Waiting for pods to be scheduled and to start.");
        }
    }

    /// A pod that has run since that time, and whose readiness holds up another's start.
    fn awaited_pod(&self, live: &[(Slot, &'a PodView)]) -> Option<(&'a PodView, Timestamp)> {
        let awaited = live.iter().find_map(|&(slot, pod)| {
            let ContainerState::Running { since } = self.main_container(slot, pod)?.state else {
                return None;
            };
            (!pod.ready && self.job.must_be_ready(self.replica(slot), &self.seen.rules.options))
                .then_some((pod, since.unwrap_or(pod.created)))
        });
        awaited
            .filter(|_| !self.slots().all(|slot| self.is_finished(slot) || self.is_working(slot)))
    }

    /// The kubelet's latest warning about a pod that has been slow since that time.
    fn inquire(&mut self, pod: &PodView, since: Timestamp) -> Option<&'a (String, String)> {
        let pod_warning = self
            .seen
            .memory
            .pod_warning
            .as_ref()
            .filter(|pod_warning| pod_warning.pod_uid == pod.meta.uid);
        let due = pod_warning.map_or(since.plus(SLOW_START), |pod_warning| {
            pod_warning.asked_at
                + pod_warning
                    .asked_at
                    .duration_since(since)
                    .clamp(SLOW_START, LONGEST_INQUIRY_PAUSE)
        });
        if self.draft.has_come(due) {
            self.draft.act(Action::ReadWarning(pod.meta.clone()));
        }
        pod_warning?.warning.as_ref()
    }
}

fn is_being_set_up(pod: &PodView) -> bool {
    pod.node.is_some()
        && pod.containers.iter().all(|c| matches!(c.state, ContainerState::Waiting { .. }))
}

/// What may keep the pod from running until someone acts.
fn trouble(pod: &PodView) -> Option<(&'static str, String)> {
    let name = &pod.meta.name;
    if let Some(why) = pod.unschedulable.as_ref().filter(|_| pod.node.is_none()) {
        return Some(("Unschedulable", format!("Pod {name} cannot be scheduled: {why}")));
    }
    pod.containers.iter().find_map(|container| {
        let ContainerState::Waiting { reason, message } = &container.state else { return None };
        let (reason, what) = match reason.as_str() {
            "" | "ContainerCreating" | "PodInitializing" | "CrashLoopBackOff" => return None,
            reason if reason.contains("Image") => ("ImagePullFailed", "cannot pull the image of"),
            _ => ("ContainerCannotStart", "cannot start"),
        };
        Some((reason, format!("Pod {name} {what} container {}: {message}", container.name)))
    })
}

/// What keeps the pod from running for now.
fn delay(pod: &PodView) -> Option<(&'static str, String)> {
    pod.containers.iter().find_map(|container| {
        let (pod, name) = (&pod.meta.name, &container.name);
        match &container.state {
            ContainerState::Running { since } if container.kind == ContainerKind::Init => {
                let since = since.map(|time| format!(" since {time}")).unwrap_or_default();
                Some((
                    "Initializing",
                    format!("Pod {pod} has been running its init container {name}{since}."),
                ))
            }
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => {
                let exit = container.last_exit.as_ref();
                let after = exit
                    .map(|it| format!(" after exiting with code {}", it.code))
                    .unwrap_or_default();
                Some((
                    "BackOff",
                    format!("Container {name} of pod {pod} is waiting to restart{after}."),
                ))
            }
            _ => None,
        }
    })
}

/// What has kept the pod pending for long, though nothing has reported an error.
fn lasting_delay(pod: &PodView) -> (&'static str, String) {
    let (name, created) = (&pod.meta.name, pod.created);
    let Some(node) = &pod.node else {
        let scheduler = pod.scheduler.as_deref().unwrap_or("default-scheduler");
        let message = format!(
            "Pod {name} has had no answer from {scheduler} since {created}. Check that this scheduler runs."
        );
        return ("Unschedulable", message);
    };
    delay(pod).unwrap_or_else(|| {
        let is_unreported =
            pod.containers.iter().all(|it| matches!(it.state, ContainerState::Unknown));
        let why = if is_unreported {
            "Its kubelet has said nothing of it"
        } else {
            "Its kubelet may be pulling an image, or waiting for a sidecar to start"
        };
        (
            "SlowStart",
            format!("Pod {name}, made at {created}, has yet to start on node {node}. {why}."),
        )
    })
}
