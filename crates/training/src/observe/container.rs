//! A pod's containers: the state of each, and how it ended.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodStatus};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_reconcile::journal;

/// Messages are cut to this length.
const MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct ContainerView {
    pub name: String,
    pub kind: ContainerKind,
    pub restarts: u32,
    pub state: ContainerState,
    pub last_exit: Option<Box<Exit>>,
    /// It has a probe or a hook. If that fails, only an Event shows that the kubelet killed it.
    pub is_probed: bool,
    pub has_tty: bool,
    /// Its exit was reported before the kubelet knew of any deletion.
    pub exited_before_deletion: bool,
    /// It exited by itself: its exit was also reported while the pod's sandbox was up. A kubelet
    /// that stops a pod reports no exit until it has taken the sandbox down.
    pub exited_by_itself: bool,
    /// Its last exit, before a restart in place, was seen to come with the loss of the sandbox.
    pub lost_sandbox: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ContainerKind {
    #[default]
    Ordinary,
    Init,
    NativeSidecar,
}

#[derive(Clone, Debug, Default)]
pub enum ContainerState {
    /// The kubelet has not reported on it.
    #[default]
    Unknown,
    Waiting {
        kind: WaitKind,
        reason: String,
        message: String,
    },
    Running {
        since: Option<Timestamp>,
    },
    Ended(Box<Exit>),
}

/// The class of a waiting container's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    Starting,
    CrashLoop,
    /// `ErrImagePull`, `ImagePullBackOff`, `InvalidImageName` and the like.
    Image,
    Error,
}

#[derive(Clone, Debug, Default)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// When it printed its last lines, if its log was read and they came shortly before the exit.
    pub reported_at: Option<Timestamp>,
    /// What failure rules see in place of the message, if its log was read: the recent lines that
    /// they match, and the program's own termination message.
    pub excerpt: Option<String>,
}

impl ContainerView {
    pub fn exit(&self) -> Option<&Exit> {
        match &self.state {
            ContainerState::Ended(exit) => Some(exit),
            _ => None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, ContainerState::Running { .. })
    }

    pub fn has_started(&self) -> bool {
        self.is_running() || self.exit().is_some() || self.last_exit.is_some()
    }

    /// The kubelet has tried to pull its image or to create it, and has failed.
    pub fn cannot_start(&self) -> bool {
        matches!(
            self.state,
            ContainerState::Waiting { kind: WaitKind::Image | WaitKind::Error, .. }
        )
    }

    /// When its present run started, whether or not that has ended.
    pub fn started_at(&self) -> Option<Timestamp> {
        match self.state {
            ContainerState::Running { since } => since,
            _ => self.exit()?.started_at,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerSpec {
    name: String,
    restart_policy: Option<String>,
    liveness_probe: Option<IgnoredAny>,
    startup_probe: Option<IgnoredAny>,
    tty: Option<bool>,
    lifecycle: Value,
    resources: Value,
}

impl ContainerSpec {
    /// The fields that a pod's requests depend on.
    pub fn demand(&self) -> Value {
        json!({"resources": self.resources, "restartPolicy": self.restart_policy})
    }
}

pub(super) fn containers(
    init: &[ContainerSpec],
    ordinary: &[ContainerSpec],
    status: &PodStatus,
) -> Vec<ContainerView> {
    let statuses =
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let init = init.iter().map(|container| {
        let is_sidecar = container.restart_policy.as_deref() == Some("Always");
        (container, if is_sidecar { ContainerKind::NativeSidecar } else { ContainerKind::Init })
    });
    let declared =
        init.chain(ordinary.iter().map(|container| (container, ContainerKind::Ordinary)));
    let view = |(container, kind): (&ContainerSpec, ContainerKind)| {
        let status = statuses.clone().find(|status| status.name == container.name);
        ContainerView {
            name: container.name.clone(),
            kind,
            restarts: status.map_or(0, |status| status.restart_count.try_into().unwrap_or(0)),
            state: status.and_then(state).unwrap_or_default(),
            last_exit: status.and_then(|s| s.last_state.as_ref()?.terminated.as_ref()).map(exit),
            is_probed: container.liveness_probe.or(container.startup_probe).is_some()
                || !container.lifecycle["postStart"].is_null(),
            has_tty: container.tty == Some(true),
            ..ContainerView::default()
        }
    };
    declared.map(view).collect()
}

fn state(status: &ContainerStatus) -> Option<ContainerState> {
    let state = status.state.as_ref()?;
    Some(match (&state.terminated, &state.running) {
        (Some(ended), _) => ContainerState::Ended(exit(ended)),
        (_, Some(running)) => {
            ContainerState::Running { since: running.started_at.as_ref().map(|t| t.0) }
        }
        _ => {
            let waiting = state.waiting.as_ref()?;
            let reason = shortened(&waiting.reason);
            let kind = match reason.as_str() {
                "" | "ContainerCreating" | "PodInitializing" => WaitKind::Starting,
                "CrashLoopBackOff" => WaitKind::CrashLoop,
                reason if reason.contains("Image") => WaitKind::Image,
                _ => WaitKind::Error,
            };
            ContainerState::Waiting { kind, reason, message: shortened(&waiting.message) }
        }
    })
}

fn exit(ended: &ContainerStateTerminated) -> Box<Exit> {
    // A container that never started has the epoch for its times.
    let known = |time: Timestamp| Some(time).filter(|time| time.as_second() > 0);
    Box::new(Exit {
        code: ended.exit_code,
        reason: shortened(&ended.reason),
        message: journal::tail(ended.message.as_deref().unwrap_or_default(), MESSAGE_BYTES),
        started_at: ended.started_at.as_ref().and_then(|time| known(time.0)),
        finished_at: ended.finished_at.as_ref().and_then(|time| known(time.0)),
        reported_at: None,
        excerpt: None,
    })
}

pub(super) fn shortened(text: &Option<String>) -> String {
    journal::head(text.as_deref().unwrap_or_default(), MESSAGE_BYTES)
}
