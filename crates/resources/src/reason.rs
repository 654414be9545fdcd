//! The reasons in a training job's status, Events and attempts. They are public, and are stored as text.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
pub enum Reason {
    // Why the job is in its phase.
    Created,
    Running,
    Succeeded,
    Suspended,
    Resumed,
    Observed,
    Disrupted,
    /// An attempt has this reason too.
    HardwareFault,
    Stalled,
    ReplicaFailed,
    BackoffLimitExceeded,
    /// The kubelet gives a pod this reason too.
    DeadlineExceeded,
    InvalidSpec,
    PredecessorFailed,
    DependencyCycle,

    // What the job waits for.
    BackOff,
    ConfirmingOutcome,
    ContainerCannotStart,
    CreateRefused,
    Draining,
    GangPending,
    ImagePullFailed,
    Inherited,
    Initializing,
    LogsUnreadable,
    NameTaken,
    NodeUnreachable,
    NotInstalled,
    OutcomeUnknown,
    PodNotReady,
    PodRejected,
    PodStopping,
    PodStuck,
    PodUnreadable,
    PodsFinishing,
    PodsLeftRunning,
    PodsStarting,
    QuotaExceeded,
    RuntimeNotFound,
    SidecarsFinishing,
    SlowStart,
    StartOrder,
    Unschedulable,
    WaitingForHistory,
    WaitingForPredecessor,

    // Why an attempt ended.
    JobDeleted,
    JobEnded,
    JobRestarted,
    PeerDisrupted,
    PodDeleted,
    Requeued,
    ScaledDown,
    Unhealthy,

    // Only in Events.
    AvoidanceEnded,
    CodeNotKept,
    ExitedWithCode,
    ManifestWarning,
    RunSkipped,
    StatusRebuilt,

    // Given by the kubelet or the container runtime.
    Evicted,
    #[strum(serialize = "OOMKilled")]
    OomKilled,
    TerminationByKubelet,
    /// The runtime found the container gone after a reboot.
    #[strum(serialize = "Unknown")]
    ContainerLost,
    /// The runtime no longer has the container.
    #[strum(serialize = "ContainerStatusUnknown")]
    ContainerRemoved,
}

/// What a person can do about a wait with this reason, which is ours or the kubelet's.
pub fn advice(reason: &str) -> Option<&'static str> {
    Some(match reason {
        "Unschedulable" => {
            "Compare its requests, node selector and tolerations with the nodes, or add a node."
        }
        _ if reason.contains("Image") => {
            "Check the image's name and tag, and the pod's imagePullSecrets."
        }
        "ContainerCannotStart"
        | "CreateContainerConfigError"
        | "CreateContainerError"
        | "RunContainerError" => {
            "Check its command and security context, and the Secrets and ConfigMaps that it names."
        }
        "FailedMount" | "FailedAttachVolume" => {
            "Check that its volumes' claims, Secrets and ConfigMaps exist, and are free to mount."
        }
        "FailedCreatePodSandBox" => "Ask an administrator to check the node's network and runtime.",
        "CreateRefused" => "Change the manifest, or ask whoever runs the policy that refuses it.",
        "QuotaExceeded" => "Ask for less, wait for other work to end, or have the quota raised.",
        "NameTaken" => "Delete the object that has the name, or give the job another.",
        "NotInstalled" => "Ask an administrator to install that kind.",
        "Initializing" | "PodNotReady" | "CrashLoopBackOff" => "Its log may say why.",
        "SlowStart" => "Its Events may say why.",
        "PodRejected" => "Check that node, or keep the job off it.",
        "LogsUnreadable" => {
            "Check the node's kubelet, and that Slipway can reach its pods' output."
        }
        _ => return None,
    })
}

impl From<Reason> for String {
    fn from(reason: Reason) -> Self {
        <&str>::from(reason).to_owned()
    }
}

impl PartialEq<Reason> for String {
    fn eq(&self, reason: &Reason) -> bool {
        self == <&str>::from(reason)
    }
}
