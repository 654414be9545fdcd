//! What earlier passes over a job learned from the API server's responses. It is kept only in
//! memory, since losing it costs no more than a repeated request or warning.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use slipway_frameworks::Extra;
use slipway_reconcile::slow_start::KubeletWarning;
use slipway_resources::lifecycle::Attempt;
use slipway_resources::status::CodeState;
use slipway_resources::training::trainer::TrainerStatus;

use crate::exit_logs::ExitLogs;
use crate::observe::Kill;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    pub kind: &'static str,
    pub name: String,
}

impl ObjectId {
    pub fn pod(name: String) -> Self {
        Self { kind: "Pod", name }
    }

    pub fn of(kind: &'static str, object: &Value) -> Self {
        Self { kind, name: object["metadata"]["name"].as_str().unwrap_or_default().to_owned() }
    }

    pub fn extra(extra: &Extra) -> Self {
        Self::of(extra.kind.kind, &extra.object)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// The generation of the job that the rest is about.
    pub generation: i64,
    pub refusals: BTreeMap<ObjectId, Refusal>,
    /// Up to this version, this leader has made every write to the job since its creation, and every
    /// request for it has succeeded. So the cache has each of its pods, however late the watch is.
    pub sole_writer_until: Option<u64>,
    /// The passes with a refusal since nothing was last left to create. It sets the back-off.
    pub refused_passes: u32,
    /// How often an extra pod, such as TensorBoard, has been deleted to be created again.
    pub extra_pod_restarts: u32,
    /// Shared objects known to exist, and pods that a dry run admitted.
    pub confirmed: BTreeSet<ObjectId>,
    pub pod_warning: Option<PodWarning>,
    pub output: Option<OutputCheck>,
    /// Since when no redraw has been heard, while one is listened for.
    pub listening_since: Option<Timestamp>,
    pub heard_at: Option<Timestamp>,
    /// When and why listening last broke off, if nothing has been heard since.
    pub deaf: Option<(Timestamp, String)>,
    /// The program's latest report of its progress, and when that came.
    pub progress: Option<(TrainerStatus, Timestamp)>,
    /// How the latest try at sending the code snapshot ended.
    pub code: Option<Result<CodeState, CodeFailure>>,
    pub exit_logs: ExitLogs,
    /// By pod name.
    pub kills: BTreeMap<String, KillCheck>,
    pub leases: NodeLeases,
    /// For each pod's name, the last attempt whose log was read for history.
    pub tails: BTreeMap<String, u32>,
    /// The attempts of a job that is only observed, whose status cannot hold them.
    pub observed_attempts: Vec<Attempt>,
}

/// Why the API server would not create an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub cause: RefusalKind,
    pub message: String,
    pub at: Timestamp,
    /// A factor from 0.5 to 1 on the back-off, which spreads out jobs that were refused together.
    pub jitter: f64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// The API server will never accept it.
    Invalid,
    /// The ResourceQuota of this name has no room for it.
    QuotaExceeded(String),
    /// A policy, a webhook or a missing ServiceAccount stands in the way.
    Forbidden,
    /// Someone else's object has the name.
    NameTaken,
    NotInstalled,
    /// The API server or a webhook is failing for now.
    Transient,
}

/// The latest warning that the kubelet gave about a pod which is slow to start.
#[derive(Clone, Debug, PartialEq)]
pub struct PodWarning {
    pub pod_uid: String,
    pub asked_at: Timestamp,
    pub warning: Option<KubeletWarning>,
}

/// Whether a pod's Events show that the kubelet killed its main container.
#[derive(Clone, Debug, PartialEq)]
pub struct KillCheck {
    pub pod_uid: String,
    /// The check covers every kill up to this time.
    pub up_to: Timestamp,
    pub kill: Option<Kill>,
}

/// Used where Events are not read.
pub static NO_KILLS: KillCheck =
    KillCheck { pod_uid: String::new(), up_to: Timestamp::MAX, kill: None };

/// The reads of the peers' node Leases since one crash was first seen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeLeases {
    pub since: Option<Timestamp>,
    pub nodes: BTreeMap<String, LeaseReads>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeaseReads {
    /// The first that found the Lease, if any has.
    pub first: LeaseRead,
    pub latest: LeaseRead,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeaseRead {
    pub at: Timestamp,
    pub heartbeat: Option<Heartbeat>,
}

/// A node's Lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heartbeat {
    /// By the node's clock.
    pub renewed_at: Timestamp,
    pub interval: SignedDuration,
}

impl NodeLeases {
    pub fn record(&mut self, since: Timestamp, reads: Vec<(String, LeaseRead)>) {
        if self.since.replace(since) != Some(since) {
            self.nodes.clear();
        }
        for (node, latest) in reads {
            let first =
                self.nodes.get(&node).map(|it| it.first).filter(|it| it.heartbeat.is_some());
            self.nodes.insert(node, LeaseReads { first: first.unwrap_or(latest), latest });
        }
    }
}

/// When the replicas last printed, as the last lines of their logs showed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputCheck {
    pub asked_at: Timestamp,
    pub last_output: Timestamp,
    /// The UIDs of the pods whose log was empty.
    pub blank: BTreeSet<String>,
    /// Why a log could not be read.
    pub unreadable: Option<String>,
}

/// Why a code snapshot could not be read.
#[derive(Clone, Debug, PartialEq)]
pub struct CodeFailure {
    pub at: Timestamp,
    pub why: String,
    /// The API server is failing for now.
    pub is_transient: bool,
}

impl Memory {
    pub fn record_listening(&mut self, heard: Result<Timestamp, String>, now: Timestamp) {
        self.listening_since = None;
        self.heard_at = heard.clone().ok().or(self.heard_at);
        self.deaf = heard.err().map(|why| (now, why));
    }

    /// The program's clock is used only for a report that may have come at any earlier time.
    pub fn record_progress(&mut self, report: &TrainerStatus, now: Timestamp) {
        let at = match &self.progress {
            Some((known, _)) if known == report => return,
            Some(_) => now,
            None => report.last_updated_time.as_ref().map(|it| it.0.min(now)).unwrap_or_default(),
        };
        self.progress = Some((report.clone(), at));
    }

    /// A log that has become empty may have just been rotated, and so counts as output.
    pub fn record_output(&mut self, mut new: OutputCheck) {
        let old = self.output.take().unwrap_or_default();
        let rotated = if new.blank.is_subset(&old.blank) { old.last_output } else { new.asked_at };
        new.last_output = new.last_output.max(old.last_output).max(rotated);
        self.output = Some(new);
    }
}

impl slipway_reconcile::State for Memory {
    fn is_empty(&self) -> bool {
        *self == Self { generation: self.generation, ..Self::default() }
    }
}
