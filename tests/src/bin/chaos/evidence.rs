//! All that was done and seen in one run.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Default, Serialize)]
pub struct Evidence {
    /// By UID, as are the other maps.
    pub submitted: BTreeMap<String, Submitted>,
    pub faults: Vec<String>,
    /// Every change to a pod, in the API server's order.
    pub pods: Vec<Change>,
    /// Every change to each job.
    pub jobs: BTreeMap<String, Vec<Change>>,
    /// How each pod's program really ended.
    pub exits: BTreeMap<String, Exit>,
    /// The public events as they were published, repeats included.
    pub heard: Vec<Message>,
    /// The public stream, at the end.
    pub stream: Vec<Message>,
    /// Each job's events in history, at the end.
    pub history: BTreeMap<String, Vec<Value>>,
    pub queues: Vec<Value>,
    pub largest_message: usize,
    /// What did not go on as it should while NATS and Postgres were down.
    pub stalled: Vec<String>,
    /// Services that ended without being told to.
    pub crashes: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct Submitted {
    pub name: String,
    pub path: String,
    pub fate: Fate,
    /// A rank that has finished runs again with the rest.
    pub restarts_whole: bool,
    /// It has a time to live of 0.
    pub expires: bool,
    /// A fault deleted it.
    pub deleted: bool,
}

/// What a job's program does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Fate {
    /// It fails so many times in all, which is just what its backoff limit allows.
    SucceedsAfter(u64),
    /// It always fails, and may retry so many times.
    FailsAfter(u64),
    /// It runs until its deadline.
    Hangs,
}

#[derive(Clone, Serialize)]
pub struct Change {
    pub is_gone: bool,
    pub object: Value,
}

#[derive(Clone, Serialize)]
pub struct Exit {
    pub job: String,
    pub code: i32,
    /// It had been told to stop.
    pub stopped: bool,
}

#[derive(Clone, Serialize)]
pub struct Message {
    pub subject: String,
    pub id: String,
    pub body: Value,
}

impl Fate {
    pub fn backoff_limit(self) -> u64 {
        match self {
            Self::SucceedsAfter(retries) | Self::FailsAfter(retries) => retries,
            Self::Hangs => 0,
        }
    }
}

impl Evidence {
    pub fn summary(&self) -> String {
        let pods: BTreeSet<_> = self.pods.iter().map(|pod| text(&pod.object, UID)).collect();
        let (jobs, faults, events) = (self.submitted.len(), self.faults.len(), self.stream.len());
        format!("{jobs} jobs, {} pods, {faults} faults, {events} events", pods.len())
    }
}

pub const UID: &str = "/metadata/uid";
pub const NAME: &str = "/metadata/name";
pub const NAMESPACE: &str = "/metadata/namespace";
pub const OWNER: &str = "/metadata/ownerReferences/0/uid";
pub const ATTEMPT: &str = "/metadata/annotations/slipway.dev~1attempt";

/// The text at a JSON pointer, which is empty if there is none.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub fn has_ended(pod: &Value) -> bool {
    matches!(text(pod, "/status/phase"), "Succeeded" | "Failed")
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

pub fn pod_path(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", text(pod, NAMESPACE), text(pod, NAME))
}
