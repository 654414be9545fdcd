//! How a pod's container ended, and whether the cluster took the pod away.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodStatus};
use slipway_reconcile::{journal, pod_wait};
use slipway_resources::ray::Disruption;
use slipway_resources::reason::Reason;

const MAX_REASON_BYTES: usize = 128;
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exit {
    pub code: i32,
    /// Such as `Error` or `OOMKilled`.
    pub reason: String,
    /// The container's last lines.
    pub output: String,
}

impl Exit {
    pub fn of(exit: &ContainerStateTerminated) -> Box<Self> {
        Box::new(Self {
            code: exit.exit_code,
            reason: journal::head(exit.reason.as_deref().unwrap_or_default(), MAX_REASON_BYTES),
            output: journal::tail(exit.message.as_deref().unwrap_or_default(), MAX_MESSAGE_BYTES),
        })
    }
}

/// The container's end, or the one before its latest restart.
pub fn last_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref())
}

/// What a node, a drain or a preemption did to the pod. A plain deletion leaves no mark here.
pub fn disruption(
    pod: &str,
    created: Timestamp,
    status: &PodStatus,
    exit: Option<&ContainerStateTerminated>,
) -> Option<Box<Disruption>> {
    let condition = |name: &str| status.conditions.iter().flatten().find(|it| it.type_ == name);
    let since = |name: &str| Some(condition(name)?.last_transition_time.as_ref()?.0);
    let ended_at = exit.and_then(|exit| Some(exit.finished_at.as_ref()?.0)).or(since("Ready"));
    let mark = condition("DisruptionTarget").filter(|mark| mark.status == "True");
    let (reason, at) = match (mark, status.reason.as_deref().filter(|it| !it.is_empty())) {
        (Some(mark), _) => (mark.reason.as_deref().unwrap_or_default(), since("DisruptionTarget")),
        // With no mark, the kubelet stopped the pod for passing a limit of its own.
        (None, Some("Evicted" | "DeadlineExceeded")) => return None,
        (None, Some(reason)) => (reason, ended_at),
        (None, None) if pod_wait::node_unreachable(status).is_some() => {
            (Reason::NodeUnreachable.into(), since("Ready"))
        }
        (None, None) => {
            let is_lost = |reason: &&String| {
                **reason == Reason::ContainerLost || **reason == Reason::ContainerRemoved
            };
            (exit?.reason.as_ref().filter(is_lost)?.as_str(), ended_at)
        }
    };
    let reason = journal::head(reason, MAX_REASON_BYTES);
    let message = format!("Pod {pod} was taken away ({reason}).");
    Some(Box::new(Disruption { at: at.unwrap_or(created), reason, message }))
}
