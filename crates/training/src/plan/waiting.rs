//! Says in plain words why a pod that exists is not running.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;

use super::{Action, Pass};
use crate::observe::{ContainerState, Part, PodPhase, PodView};

/// A volume that cannot be mounted shows only in the kubelet's Events. They are looked up for one
/// pod that is this slow to start, and again each time that its age has doubled.
const SLOW_START: SignedDuration = SignedDuration::from_secs(5);
const LONGEST_INQUIRY_PAUSE: SignedDuration = SignedDuration::from_mins(5);

impl Pass<'_> {
    pub(super) fn explain_pods(&mut self) {
        if !self.may_launch() || self.draft.record.draining {
            return;
        }
        let pods = self.live_pods().into_iter().map(|(_, pod)| pod);
        let pods: Vec<&PodView> = pods.filter(|pod| !pod.meta.deleting && !pod.gated).collect();
        if let Some((reason, message)) = pods.iter().find_map(|pod| trouble(pod)) {
            return self.draft.trouble(reason, message);
        }
        let mut pending = pods.iter().filter(|pod| pod.phase == PodPhase::Pending);
        if let Some(pod) = pending.clone().find(|pod| is_being_set_up(pod)) {
            self.inquire(pod);
        }
        if let Some((reason, message)) = pods.iter().find_map(|pod| delay(pod)) {
            self.draft.wait(reason, message);
        } else if pending.next().is_some() || self.draft.record.phase == Phase::Starting {
            self.draft.wait("PodsStarting", "Waiting for pods to be scheduled and to start.");
        }
    }

    fn inquire(&mut self, pod: &PodView) {
        let clue = self.seen.memory.clue.as_ref().filter(|clue| clue.pod_uid == pod.meta.uid);
        if let Some((reason, message)) = clue.and_then(|clue| clue.warning.as_ref()) {
            self.draft.trouble(reason, format!("Pod {} cannot start: {message}", pod.meta.name));
        }
        let due = clue.map_or(pod.created + SLOW_START, |clue| {
            clue.asked_at
                + clue.asked_at.duration_since(pod.created).clamp(SLOW_START, LONGEST_INQUIRY_PAUSE)
        });
        if self.draft.has_come(due) {
            self.draft.act(Action::Inquire(pod.meta.clone()));
        }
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
    if let (Some(since), Some(node)) = (pod.unreachable_since, &pod.node) {
        return Some((
            "NodeUnreachable",
            format!("Node {node}, which runs pod {name}, has been silent since {since}."),
        ));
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
            ContainerState::Running { .. } if container.part == Part::Init => {
                Some(("Initializing", format!("Pod {pod} is running its init container {name}.")))
            }
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => {
                Some(("BackOff", format!("Container {name} of pod {pod} is waiting to restart.")))
            }
            _ => None,
        }
    })
}
