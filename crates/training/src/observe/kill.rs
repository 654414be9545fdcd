//! A kubelet's kill of a container, as its Events report it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use slipway_reconcile::journal;

const MESSAGE_BYTES: usize = 400;

#[derive(Clone, Debug, PartialEq)]
pub struct Kill {
    /// By the node's clock.
    pub at: Timestamp,
    pub cause: KillCause,
    pub message: String,
}

/// The kubelet has no code for the cause, so it is classified here from the kubelet's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillCause {
    /// The container failed its own probe or hook.
    Probe,
    /// The pod exceeded its own storage limit.
    Limit,
    /// The whole pod was stopped, for no fault of its own.
    Stop,
}

impl Kill {
    /// An `Evicted` Event says why, and comes just before the `Killing` Event.
    pub fn from_events(killing: Option<&Event>, evicted: Option<&Event>) -> Option<Self> {
        let event = evicted.or(killing)?;
        let message = journal::head(event.message.as_deref().unwrap_or_default(), MESSAGE_BYTES);
        let cause = match evicted {
            Some(_) => KillCause::of_eviction(&message),
            None if message.contains(" probe") || message == "FailedPostStartHook" => {
                KillCause::Probe
            }
            None => KillCause::Stop,
        };
        Some(Self { at: event.last_timestamp.as_ref()?.0, cause, message })
    }
}

impl KillCause {
    pub(super) fn of_eviction(message: &str) -> Self {
        let is_for_limit = message.contains("limit") && !message.contains("The node ");
        if is_for_limit { Self::Limit } else { Self::Stop }
    }
}
