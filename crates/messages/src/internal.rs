//! Messages between services. Each holds a whole state and never a change, so one that is late,
//! repeated or lost does no harm.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_resources::after::Predecessor;
use slipway_resources::bento::BuildRun;
use slipway_resources::claim::{Cause, Claim};
use slipway_resources::code;
use slipway_resources::failure::TransitionFailure;
use slipway_resources::lifecycle::{Attempt, Phase, Transition};
use slipway_resources::placement::RolePlacement;
use slipway_resources::queue::Placement;

use crate::compression::{compress, decompress};
use crate::progress::Progress;
use crate::rest::{Log, PodCounts};
use crate::{Message, token};

/// Which object a report is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub cluster: String,
    pub namespace: String,
    /// Access to history goes by this UID, not by the namespace's name.
    /// Empty if the namespace was already gone.
    pub namespace_uid: String,
    pub name: String,
    pub uid: String,
    pub api_version: String,
    pub kind: String,
}

/// An object's whole present state, from its reconciler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub object: Identity,
    /// The object's `resourceVersion`. The report with the highest one is current.
    pub version: u64,
    pub phase: Phase,
    pub reason: String,
    pub message: String,
    pub labels: BTreeMap<String, String>,
    pub queue: Option<String>,
    /// `None` for work that is neither queued nor metered.
    #[serde(default)]
    pub claim: Option<Claim>,
    /// The object is being deleted, so its reconciler no longer acts on it.
    #[serde(default)]
    pub deleting: bool,
    /// What all of its pods request together, as Kubernetes quantities.
    pub resources: BTreeMap<String, String>,
    /// Facts that only history keeps, such as KubeDL's tenancy.
    #[serde(default)]
    pub details: BTreeMap<String, String>,
    pub pods: PodCounts,
    pub retries: u32,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// Set once the object is gone, and counts whatever the version. Deletion has no transition.
    pub deleted_at: Option<Timestamp>,
    /// The latest transitions, oldest first.
    pub transitions: Vec<Transition>,
    /// What led to those of them that restarted or failed a training job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<TransitionFailure>,
    /// Ended attempts. If they do not fit in one report, they are spread over several reports of
    /// one version.
    pub attempts: Vec<Attempt>,
    /// The work that it waits for, or came after.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Predecessor>,
    /// A build's latest ended runs, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<BuildRun>,
    /// What the program last reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// How long before a `stalled` transition the job fell silent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall_timeout_seconds: Option<f64>,
}

impl Message for Report {
    const SUBJECTS: &'static str = "slipway.internal.report.*";

    fn subject(&self) -> String {
        format!("slipway.internal.report.{}", token(&self.object.uid))
    }
}

/// Admission's answer to one request. It is sent again until the job's report shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub object: Identity,
    /// The number of the request, or of the grant that is revoked.
    pub number: u64,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    /// The grant is in admission's ledger, which charges usage from `since`.
    Grant {
        flavor: Option<Placement>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        roles: BTreeMap<String, RolePlacement>,
        since: Timestamp,
    },
    Revoke(Cause),
    Wait(Cause),
}

impl Message for Decision {
    const SUBJECTS: &'static str = "slipway.internal.decision.*";

    fn subject(&self) -> String {
        format!("slipway.internal.decision.{}", token(&self.object.uid))
    }
}

/// Asks the leader of one kind whether it has a pass under way over this object, or over one that it
/// owns. The reply is a boolean, and no stream keeps either.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PassQuery {
    pub cluster: String,
    pub api_version: String,
    pub kind: String,
    pub uid: String,
}

impl PassQuery {
    pub fn subject_of(cluster: &str, api_version: &str, kind: &str) -> String {
        let tokens = [cluster, api_version, kind].map(token);
        format!("slipway.internal.pass-query.{}", tokens.join("."))
    }
}

impl Message for PassQuery {
    const SUBJECTS: &'static str = "slipway.internal.pass-query.>";

    fn subject(&self) -> String {
        Self::subject_of(&self.cluster, &self.api_version, &self.kind)
    }
}

/// What was submitted, without status or known credentials. It may arrive before any report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub cluster: String,
    pub uid: String,
    /// The object's `metadata.generation`. History keeps the highest.
    pub generation: i64,
    /// The object as JSON, compressed. Read it with [`Manifest::text`].
    pub body: String,
    /// The text was too large for a message, and its end is missing.
    pub cut: bool,
}

impl Manifest {
    /// Slipway never compresses a longer text, so a body that decompresses to more is refused.
    const MAX_TEXT_BYTES: usize = 4 * 1024 * 1024;

    pub fn new(cluster: &str, uid: &str, generation: i64, json: &str) -> Self {
        let max_bytes = crate::MAX_MESSAGE_BYTES - 4096;
        let mut text = &json[..json.floor_char_boundary(Self::MAX_TEXT_BYTES)];
        let mut body = compress(text);
        while body.len() > max_bytes {
            text = &text[..text.floor_char_boundary(text.len() / 4 * 3)];
            body = compress(text);
        }
        let cut = text.len() < json.len();
        Self { cluster: cluster.to_owned(), uid: uid.to_owned(), generation, body, cut }
    }

    pub fn text(&self) -> std::io::Result<String> {
        decompress(&self.body, Self::MAX_TEXT_BYTES)
    }
}

impl Message for Manifest {
    const SUBJECTS: &'static str = "slipway.internal.manifest.*";

    fn subject(&self) -> String {
        format!("slipway.internal.manifest.{}", token(&self.uid))
    }
}

/// The end of what one container printed. It may arrive before any report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogTail {
    pub cluster: String,
    pub uid: String,
    /// The replica is its job's leader, whose logs have a separate size limit in history.
    pub leader: bool,
    /// The attempt did not fail. Such logs have a limit of their own too, so that they never push
    /// out a failure's.
    #[serde(default)]
    pub succeeded: bool,
    /// Its text and its head are compressed.
    log: Log,
}

impl LogTail {
    pub fn new(cluster: &str, uid: &str, leader: bool, log: Log) -> Self {
        let head = if log.head.is_empty() { log.head } else { compress(&log.head) };
        let log = Log { text: compress(&log.text), head, ..log };
        Self { cluster: cluster.to_owned(), uid: uid.to_owned(), leader, succeeded: false, log }
    }

    pub fn log(&self) -> std::io::Result<Log> {
        let text = decompress(&self.log.text, Log::MAX_BYTES)?;
        let head = match self.log.head.as_str() {
            "" => String::new(),
            head => decompress(head, Log::MAX_HEAD_BYTES)?,
        };
        Ok(Log { text, head, ..self.log.clone() })
    }

    /// Identifies the log within its job.
    pub fn key(&self) -> String {
        let Log { role, index, attempt, container, .. } = &self.log;
        format!("{role}/{index}/{attempt}/{container}")
    }
}

impl Message for LogTail {
    const SUBJECTS: &'static str = "slipway.internal.log.>";

    fn subject(&self) -> String {
        // NATS closes a connection that sends a subject of some kilobytes.
        format!("slipway.internal.log.{}.{:.200}", token(&self.uid), token(&self.key()))
    }
}

/// One part of a job's code snapshot. It may arrive before any report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodePart {
    pub cluster: String,
    pub uid: String,
    /// Counts from 0.
    pub index: u32,
    pub count: u32,
    /// In base64, as its ConfigMap has it.
    pub data: String,
}

impl CodePart {
    /// Identifies the part in [`Stored::logs`].
    pub fn key(&self) -> String {
        format!("code-{}", self.index)
    }

    /// The error says why it cannot be a part of a snapshot within [`code::MAX_BYTES`].
    pub fn check(&self) -> Result<(), String> {
        let Self { index, count, .. } = self;
        let most = code::MAX_PARTS;
        if index >= count || *count as usize > most {
            return Err(format!("it is part {index} of {count}, and a snapshot has 1 to {most}"));
        }
        let data = BASE64_STANDARD.decode(&self.data);
        let bytes = data.map_err(|error| format!("its data is not base64: {error}"))?.len();
        let room = code::PART_BYTES.min(code::MAX_BYTES - *index as usize * code::PART_BYTES);
        if bytes > room {
            return Err(format!("its data has {bytes} bytes, and there is room for {room}"));
        }
        Ok(())
    }
}

impl Message for CodePart {
    const SUBJECTS: &'static str = "slipway.internal.code.>";

    fn subject(&self) -> String {
        format!("slipway.internal.code.{}.{}", token(&self.uid), self.index)
    }
}

/// Asks history what became of work that is no longer in the cluster. No stream keeps it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OutcomeQuery {
    /// The work that waits for the answer.
    pub asker: Identity,
    pub name: String,
    /// The kinds that it may be of, each as its API version and its kind.
    pub kinds: Vec<(String, String)>,
    /// Without it, the question is about the latest work of that name, other than the asker.
    pub uid: Option<String>,
}

impl Message for OutcomeQuery {
    const SUBJECTS: &'static str = "slipway.internal.outcome-query.*";

    fn subject(&self) -> String {
        format!("slipway.internal.outcome-query.{}", token(&self.asker.uid))
    }
}

/// History's answer to an [`OutcomeQuery`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OutcomeAnswer {
    pub query: OutcomeQuery,
    /// The latest work that matches, for each kind that has any in the asker's namespace.
    pub found: Vec<PastWork>,
}

/// Work as history last heard of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastWork {
    pub work: Predecessor,
    pub phase: Phase,
    pub reason: String,
    /// It holds no container's output.
    pub message: String,
    /// History knows that it is gone, so its phase is final.
    pub deleted: bool,
}

impl Message for OutcomeAnswer {
    const SUBJECTS: &'static str = "slipway.internal.outcome.*";

    fn subject(&self) -> String {
        format!("slipway.internal.outcome.{}", token(&self.query.asker.uid))
    }
}

/// A list of the objects of one kind that exist, so that history learns of deletions that no watch
/// saw.
///
/// An object is gone if it is of this cluster, kind and scope, its UID lies in the range, its last
/// report is no newer than `version`, and it is not listed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inventory {
    pub cluster: String,
    pub api_version: String,
    pub kind: String,
    /// `None` from an earlier release. Its list may have covered any namespaces, so it is ignored.
    #[serde(default)]
    pub scope: Option<Scope>,
    /// The `resourceVersion` of the list.
    pub version: u64,
    pub time: Timestamp,
    /// The range holds the UIDs above this one, compared as bytes. `None` leaves it open.
    pub after: Option<String>,
    /// The range ends with this UID. `None` leaves it open.
    pub through: Option<String>,
    /// Not serialized as `uids`, so that the first release, which would ignore `scope`, cannot
    /// parse the message and parks it.
    #[serde(rename = "present", alias = "uids")]
    pub uids: Vec<String>,
}

/// The namespaces that an inventory lists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Cluster,
    Namespace(String),
}

impl Message for Inventory {
    // Released with this spelling.
    const SUBJECTS: &'static str = "slipway.internal.rollcall.*";

    fn subject(&self) -> String {
        format!("slipway.internal.rollcall.{}", token(&self.kind))
    }
}

/// What history holds of an object, sent after each report, manifest or log tail that it handles.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    pub uid: String,
    /// The highest version of any report stored.
    pub version: Option<u64>,
    pub manifest_generation: Option<i64>,
    /// History knows that the object is gone.
    pub deleted: bool,
    /// The keys of the log tails and code parts that history has just stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logs: Vec<String>,
}

impl Message for Stored {
    const SUBJECTS: &'static str = "slipway.internal.stored.*";

    fn subject(&self) -> String {
        format!("slipway.internal.stored.{}", token(&self.uid))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_manifest_that_compresses_arrives_whole() {
        let json = format!("{:?}", "é".repeat(500_000));
        let manifest = Manifest::new("c", "u", 1, &json);
        assert_eq!((manifest.text().unwrap(), manifest.cut), (json, false));
    }

    #[test]
    fn a_manifest_that_does_not_compress_is_cut_and_marked() {
        let mut random = fastrand::Rng::with_seed(1);
        let json: String = std::iter::repeat_with(|| random.alphanumeric()).take(1 << 20).collect();
        let manifest = Manifest::new("c", "u", 1, &json);
        assert!(manifest.cut && json.starts_with(&manifest.text().unwrap()));
        assert!(serde_json::to_vec(&manifest).unwrap().len() <= crate::MAX_MESSAGE_BYTES);
    }

    #[test]
    fn a_log_arrives_with_or_without_its_head() {
        for head in ["", "first\n"] {
            let log = Log { head: head.into(), text: "last\n".into(), ..Log::default() };
            assert_eq!(LogTail::new("c", "u", false, log.clone()).log().unwrap(), log);
        }
    }

    #[test]
    fn the_parts_of_a_snapshot_cannot_add_up_to_more_than_its_limit() {
        let part = |index, count, bytes| CodePart {
            cluster: "c".into(),
            uid: "u".into(),
            index,
            count,
            data: BASE64_STANDARD.encode(vec![0; bytes]),
        };
        let most = code::MAX_PARTS as u32;
        let (full, last) = (code::PART_BYTES, code::MAX_BYTES % code::PART_BYTES);
        assert_eq!(
            (part(0, 1, full).check(), part(most - 1, most, last).check()),
            (Ok(()), Ok(()))
        );
        let garbled = CodePart { data: "?".into(), ..part(0, 1, 0) };
        for bad in [
            part(0, 1, full + 1),
            part(most - 1, most, last + 1),
            part(1, 1, 1),
            part(0, most + 1, 1),
            garbled,
        ] {
            assert!(bad.check().is_err(), "{} of {}", bad.index, bad.count);
        }
    }

    #[test]
    fn a_message_that_fits_the_bus_cannot_swell_or_nest_without_bound() {
        slipway_fuzz::capped(|| {
            let mut deflater = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
            deflater.write_all(&[b' '; 1 << 20]).unwrap();
            deflater.flush().unwrap();
            // A flushed block can be repeated: this is 300 MiB of text.
            let body = BASE64_STANDARD.encode(deflater.get_ref().repeat(300));
            assert!(body.len() < crate::MAX_MESSAGE_BYTES);
            let oversized = Manifest { body, ..Manifest::new("c", "u", 1, "") };
            assert!(oversized.text().unwrap_err().to_string().contains("more than 4194304 bytes"));

            let deep = format!("{{\"later\": {}", "[".repeat(crate::MAX_MESSAGE_BYTES));
            assert!(serde_json::from_str::<Report>(&deep).is_err());
        });
    }
}
