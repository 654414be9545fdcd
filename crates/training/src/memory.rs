//! What one pass over a job learned from the API server's answers, for the next to plan with.
//! Losing it costs a repeated request or a needless warning, and nothing more.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::Attempt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    pub kind: &'static str,
    pub name: String,
}

impl ObjectId {
    pub fn pod(name: String) -> Self {
        Self { kind: "Pod", name }
    }

    pub fn service(name: String) -> Self {
        Self { kind: "Service", name }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// The job's UID and generation. Nothing learned about one holds for another.
    pub about: (String, i64),
    pub refusals: BTreeMap<ObjectId, Refusal>,
    /// Passes that met a refusal since the last time that nothing was left to create.
    pub setbacks: u32,
    /// Shared objects known to exist, and pods that a dry run admitted.
    pub confirmed: BTreeSet<ObjectId>,
    pub clue: Option<Clue>,
    pub heard: Option<Heard>,
    /// For each pod's name, the last attempt whose log was read for history.
    pub tails: BTreeMap<String, u32>,
    /// The attempts of a job that is only observed, whose status cannot hold them.
    pub witnessed: Vec<Attempt>,
    /// We made the job's first pods, and have yet to write its first status.
    pub has_head_start: bool,
}

/// Why the API server would not create an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub cause: Cause,
    pub message: String,
    pub at: Timestamp,
    /// From 0.5 to 1. It spreads out jobs that were refused together.
    pub jitter: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It never will.
    Invalid,
    /// A quota, a policy or a missing account stands in the way.
    Forbidden,
    /// Someone else's object has the name.
    Taken,
    NotInstalled,
    /// The API server, or a webhook, is in trouble.
    Passing,
}

/// The latest warning that the kubelet gave about a pod which is slow to start.
#[derive(Clone, Debug, PartialEq)]
pub struct Clue {
    pub pod_uid: String,
    pub asked_at: Timestamp,
    /// Its reason and message.
    pub warning: Option<(String, String)>,
}

/// What the ends of the replicas' logs showed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heard {
    pub asked_at: Timestamp,
    pub last_output: Timestamp,
    /// The UIDs of the pods whose log was empty.
    pub blank: BTreeSet<String>,
    /// Why a log could not be read.
    pub unreadable: Option<String>,
}

impl Memory {
    /// A log that has become empty may have just been rotated, and so counts as output.
    pub fn hear(&mut self, mut new: Heard) {
        let old = self.heard.take().unwrap_or_default();
        let rotated = if new.blank.is_subset(&old.blank) { old.last_output } else { new.asked_at };
        new.last_output = new.last_output.max(old.last_output).max(rotated);
        self.heard = Some(new);
    }

    pub fn is_empty(&self) -> bool {
        self.refusals.is_empty()
            && self.confirmed.is_empty()
            && self.clue.is_none()
            && self.heard.is_none()
            && self.tails.is_empty()
            && self.witnessed.is_empty()
            && self.setbacks == 0
            && !self.has_head_start
    }

    pub fn retry_at(&self, refusal: &Refusal, longest: SignedDuration) -> Timestamp {
        let pause = SignedDuration::from_millis(500 << self.setbacks.min(20)).min(longest);
        refusal.at + pause.mul_f64(refusal.jitter)
    }
}
