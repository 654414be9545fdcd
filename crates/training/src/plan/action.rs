//! The requests that a plan can ask for.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use slipway_frameworks::{Extra, ExtraKind, Job, Launch, Replica};
use slipway_reconcile::Meta;

use crate::redraws::Speaker;

/// Identifies one replica of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    /// The position of its role in [`Job::roles`].
    pub role: usize,
    pub index: u32,
}

impl Slot {
    pub fn replica(self, job: &Job) -> Replica<'_> {
        job.roles[self.role].replica(self.index)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    CreatePod {
        slot: Slot,
        launch: Launch,
        retries: u32,
        gated: bool,
    },
    /// Ask whether the pod would be admitted.
    DryRunPod(Slot),
    CreateService(Slot),
    CreateExtra(Extra),
    UpdateExtra(Extra),
    CreateRun(Value),
    Edit(Meta, Edit),
    /// Look up the kubelet's latest warning about a pod.
    ReadWarning(Meta),
    /// Find out when these containers of these pods last printed.
    ReadLastOutput(Vec<(Meta, String)>),
    /// Find out when one of these next prints, unless the first has logged a line that recently.
    Listen {
        speakers: Vec<Speaker>,
        recent: SignedDuration,
    },
    /// Copy the job's code snapshot to history.
    SendCode,
    /// Find out whether the kubelet had killed these containers of these pods by that time.
    ReadKills {
        up_to: Timestamp,
        containers: Vec<(Meta, String)>,
    },
    /// Read these nodes' Leases, for the crash that was first seen at `since`.
    ReadHeartbeats {
        since: Timestamp,
        nodes: Vec<String>,
    },
    /// Put back labels that someone has changed.
    Relabel(Meta, Value),
    Delete(Target, Meta),
}

impl Action {
    /// Whether it is safe even if planned from a stale job. Removing a finalizer is, because an
    /// outcome that is in the status stays there.
    pub fn is_harmless(&self) -> bool {
        matches!(
            self,
            Self::Edit(_, Edit::RemoveFinalizer)
                | Self::ReadWarning(_)
                | Self::ReadLastOutput(_)
                | Self::Listen { .. }
                | Self::SendCode
                | Self::ReadKills { .. }
                | Self::ReadHeartbeats { .. }
        )
    }
}

/// A change to a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    AddFinalizer,
    RemoveFinalizer,
    /// Remove our scheduling gate.
    Ungate,
    /// Have the kubelet stop it, and keep the pod for its logs.
    Halt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Pod,
    /// A pod, without waiting for its kubelet.
    PodByForce,
    Service,
    Extra(ExtraKind),
    /// Another operator's Job or JobSet, which stays until its pods are gone.
    Runner(ExtraKind),
    /// The job itself, or one of its scheduled runs.
    Job,
}
