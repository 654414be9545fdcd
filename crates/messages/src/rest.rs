//! The bodies of the REST API. Attempts and events are served in their own types.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_resources::after::Predecessor;
use slipway_resources::lifecycle::Phase;
use utoipa::ToSchema;

use crate::cause::{Cause, replica_name};
use crate::screen;
use crate::time_split::TimeSplit;

/// One page of a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `pageToken` to get the next page. Absent on the last one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_page_token: Option<String>,
}

/// A job of any kind, past or present, as history holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub uid: String,
    pub cluster: String,
    pub namespace: String,
    pub name: String,
    pub api_version: String,
    pub kind: String,
    pub phase: Phase,
    pub reason: String,
    pub message: String,
    pub labels: BTreeMap<String, String>,
    pub queue: Option<String>,
    /// What all of its pods request together, as Kubernetes quantities.
    pub resources: BTreeMap<String, String>,
    /// Facts that only some kinds have, such as KubeDL's tenancy.
    pub details: BTreeMap<String, String>,
    pub pods: PodCounts,
    pub retries: u32,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub deleted_at: Option<Timestamp>,
    /// How long its work has run so far, without the time that it spent queued, starting,
    /// suspended or restarting. Absent until it has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_seconds: Option<f64>,
    /// Absent if the job has succeeded, or nothing has gone wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// The Kubernetes user who created it. Absent if that was not recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitter: Option<String>,
    /// Where the time went in which it held its resources. Absent if that was not recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<TimeSplit>,
    /// The work that it waits for, or came after, by `slipway.dev/after`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Predecessor>,
}

/// The order of a list of jobs. `finished` puts the latest to succeed or fail first, and leaves
/// out the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Sort {
    #[default]
    Newest,
    Oldest,
    Name,
    Finished,
}

/// The two ends of what one container printed in one attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Log {
    pub role: String,
    pub index: u32,
    /// The `number` of the attempt.
    pub attempt: u32,
    pub pod: String,
    pub container: String,
    pub text: String,
    /// The first lines, if `text` does not reach back to them. Lines between the two may be missing.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub head: String,
    /// Where the operator's log store has the whole log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// `text` does not start at the beginning.
    pub cut: bool,
    /// It was read from the pod just now, and may still grow.
    pub live: bool,
}

impl Log {
    pub const MAX_LINES: usize = 1000;
    pub const MAX_BYTES: usize = 32 * 1024;
    pub const MAX_HEAD_LINES: usize = 200;
    pub const MAX_HEAD_BYTES: usize = 16 * 1024;

    /// Sets the text to the end of `output` as a terminal shows it, from the start of a line if one
    /// fits.
    #[must_use]
    pub fn ending_with(self, output: &str) -> Self {
        let output = screen::render(output);
        let fits = output.ceil_char_boundary(output.len().saturating_sub(Self::MAX_BYTES));
        let breaks = output.trim_end_matches('\n').rmatch_indices('\n').map(|(at, _)| at + 1);
        let starts = breaks.chain([0]).take(Self::MAX_LINES).take_while(|&start| start >= fits);
        let start = starts.last().unwrap_or(fits);
        Self { text: output[start..].to_owned(), cut: self.cut || start > 0, ..self }
    }

    /// Like [`Self::ending_with`], for output that is known to start with the first line.
    #[must_use]
    pub fn with_both_ends(self, output: &str) -> Self {
        let output = screen::render(output);
        let log = self.ending_with(&output);
        let before = output.strip_suffix(&log.text).unwrap_or_default();
        Self { head: Self::first_lines(before).to_owned(), ..log }
    }

    /// As much of the start of `output` as `head` may hold, to the end of a line if one fits.
    pub fn first_lines(output: &str) -> &str {
        let fits = output.floor_char_boundary(Self::MAX_HEAD_BYTES);
        let ends = output.match_indices('\n').map(|(at, _)| at + 1).chain([output.len()]);
        let ends = ends.take(Self::MAX_HEAD_LINES).take_while(|&end| end <= fits);
        &output[..ends.last().unwrap_or(fits)]
    }

    /// Whether the log belongs to a role such as `worker`, or to a replica such as `worker-1`.
    pub fn is_of(&self, replica: &str) -> bool {
        [&self.role, &replica_name(&self.role, self.index)]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(replica))
    }
}

/// A job that Kubernetes has accepted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Submitted {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub api_version: String,
    pub kind: String,
    /// What in the manifest has no effect, or may not do what its author meant.
    pub warnings: Vec<String>,
}

/// The caller, and where it may look.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Viewer {
    /// Empty when authentication is off.
    pub name: String,
    pub cluster: String,
    /// It may list jobs without naming a namespace.
    pub all_namespaces: bool,
    /// The namespaces with jobs that it may list, of the 200 most active lately.
    pub namespaces: Vec<String>,
    /// Every kind that Slipway runs, and the external ones lately seen in those namespaces.
    pub kinds: Vec<KindName>,
}

/// What the caller may do with one job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rights {
    /// Suspend it and resume it.
    pub suspend: bool,
    pub delete: bool,
    pub rerun: bool,
    pub logs: bool,
}

/// A kind of work, and what can be done with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KindName {
    pub api_version: String,
    pub kind: String,
    #[serde(default)]
    pub category: KindCategory,
    #[serde(default)]
    pub can_suspend: bool,
    #[serde(default)]
    pub can_queue: bool,
    /// Slipway only queues it, and no route changes it.
    #[serde(default)]
    pub external: bool,
}

/// What sort of work a kind is. The dashboard has a page for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum KindCategory {
    #[default]
    Job,
    Build,
    Service,
    Cluster,
}

/// A job's replicas, over all of its roles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodCounts {
    pub desired: u32,
    pub active: u32,
    pub succeeded: u32,
    pub failed: u32,
}

/// An error, as `application/problem+json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub status: u16,
    pub title: String,
    /// What went wrong, and what to do about it.
    pub detail: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_end_within_both_limits() {
        let end = |output: &str| Log::default().ending_with(output);
        assert_eq!((end("a\nb\n").text.as_str(), end("a\nb\n").cut), ("a\nb\n", false));
        let many = end(&String::from_iter((0..1500).map(|line| format!("{line}\n"))));
        assert!(many.cut && many.text.starts_with("500\n") && many.text.ends_with("1499\n"));
        assert_eq!(end(&format!("{}\nlast", "x".repeat(40_000))).text, "last");
        let wide = end(&format!("{}!", "é".repeat(40_000)));
        assert!(wide.cut && wide.text.len() == Log::MAX_BYTES - 1 && wide.text.ends_with('!'));
    }

    #[test]
    fn a_log_keeps_its_start_within_both_limits_and_spends_nothing_on_redraws() {
        let ends = |output: &str| Log::default().with_both_ends(output);
        let bar = ends(&format!("start\n{}\r100%\n", "\r 50%".repeat(50_000)));
        assert_eq!((&*bar.head, &*bar.text, bar.cut), ("", "start\n100%\n", false));
        let long = ends(&format!("{}\n", "x".repeat(999)).repeat(500));
        assert_eq!((long.head.len(), long.text.len()), (16_000, 32_000));
        assert_eq!(ends(&"é".repeat(200_000)).head.len(), Log::MAX_HEAD_BYTES);
    }
}
