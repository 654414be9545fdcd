//! The one life cycle that every kind of work shares: phases, the numbered transitions between
//! them, and the attempts that replicas make.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::Diagnosis;

/// Declares an enum of names, spelled the same in JSON, `Display` and `FromStr`.
macro_rules! names {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize, ToSchema, strum::Display)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $text)] #[strum(to_string = $text)] $variant,)*
        }

        impl $name {
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|name| name.as_str().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| {
                    format!("{text:?} is not one of {}", [$($text,)*].join(", "))
                })
            }
        }
    };
}

names! {
    /// Where a piece of work stands.
    #[derive(Default)]
    Phase {
        #[default]
        Pending = "Pending",
        Queued = "Queued",
        Starting = "Starting",
        Running = "Running",
        Restarting = "Restarting",
        /// A Ray service is making a new cluster ready, while the old one serves.
        Upgrading = "Upgrading",
        /// A Ray service that has served is not serving all that it should.
        Degraded = "Degraded",
        Suspended = "Suspended",
        Succeeded = "Succeeded",
        Failed = "Failed",
        /// Deleted before it finished. Only history has this phase.
        Deleted = "Deleted",
    }
}

impl Phase {
    pub const fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Deleted)
    }

    /// Whether the job may run no pod until it is resumed or admitted.
    pub const fn is_held(self) -> bool {
        matches!(self, Self::Suspended | Self::Queued)
    }
}

names! {
    /// What happened in a transition. The name ends the public event's type and subject.
    EventName {
        Created = "created",
        Queued = "queued",
        Admitted = "admitted",
        Running = "running",
        Restarting = "restarting",
        Upgrading = "upgrading",
        Degraded = "degraded",
        Suspended = "suspended",
        Resumed = "resumed",
        Preempted = "preempted",
        Stalled = "stalled",
        /// It has begun to wait for something that may need a person. The phase stays as it was.
        Waiting = "waiting",
        Succeeded = "succeeded",
        Failed = "failed",
        Deleted = "deleted",
        /// The job exists after all, so its last `deleted` was wrong. Only history has this step.
        Found = "found",
    }
}

names! {
    /// How an attempt ended.
    Outcome {
        Succeeded = "Succeeded",
        /// The program failed, or passed its own limits.
        Failed = "Failed",
        /// The cluster or its hardware took the pod away, or it fell with a peer. Uses no retry.
        Disrupted = "Disrupted",
        /// Slipway stopped it: the job ended, was suspended, shrank or restarted whole.
        Stopped = "Stopped",
    }
}

/// One step in an object's life. Each becomes one public event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Transition {
    /// Counts from 1. It starts again only if the status was erased and had to be rebuilt.
    pub number: u32,
    pub event: EventName,
    /// The phase that the step led to.
    pub phase: Phase,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    pub time: Timestamp,
}

/// The latest transition that is more than the note of a wait.
pub fn last_step(transitions: &[Transition]) -> Option<&Transition> {
    transitions.iter().rfind(|it| it.event != EventName::Waiting)
}

/// One ended run of a replica. `role`, `index` and `number` identify it within its job.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub role: String,
    pub index: u32,
    /// Counts from 1 for each replica. A container restarted in place counts too.
    pub number: u32,
    pub pod: String,
    pub container: Option<String>,
    pub node: Option<String>,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    /// Kubernetes' word for it, such as `Error`, `OOMKilled` or `EvictionByEvictionAPI`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The container's last lines, for those who may read `pods/log`; or what Kubernetes said.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Timestamp,
    /// Absent unless it failed and matched a failure rule.
    pub diagnosis: Option<Diagnosis>,
}
