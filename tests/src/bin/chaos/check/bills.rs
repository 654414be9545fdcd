//! Each pod is charged for the time that it was on a node, and for no other.
//!
//! An API server that restarts forgets the changes that a watch has yet to get. A pod that goes in
//! such a gap, or loses its owner, may be charged less, but only if `admission` has logged the gap.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Findings, Guarantee};
use crate::evidence::{Evidence, NAME, TimeRange, UID, has_ended, text};

const TOLERANCE_SECONDS: f64 = 1.0;

/// When the observer first saw a pod on a node, and first saw it finished or gone.
#[derive(Default)]
struct Stay<'a> {
    name: &'a str,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    /// When it was first seen deleted by force, which a finalizer may outlast.
    forced_at: Option<Timestamp>,
    gone_at: Option<Timestamp>,
    had_owner: bool,
    orphaned_at: Option<Timestamp>,
    /// The end that its first container records.
    finished_at: Option<Timestamp>,
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let mut stays = BTreeMap::<&str, Stay>::new();
    for change in &evidence.pods {
        let pod = &*change.object;
        let stay = stays.entry(text(pod, UID)).or_default();
        stay.name = text(pod, NAME);
        if pod["spec"]["nodeName"].is_string() {
            stay.since.get_or_insert(change.at);
        }
        if pod["metadata"]["deletionGracePeriodSeconds"] == 0 {
            stay.forced_at.get_or_insert(change.at);
        }
        if pod["metadata"]["ownerReferences"][0].is_object() {
            stay.had_owner = true;
        } else if stay.had_owner {
            stay.orphaned_at.get_or_insert(change.at);
        }
        let finished_at = "/status/containerStatuses/0/state/terminated/finishedAt";
        stay.finished_at = text(pod, finished_at).parse().ok();
        stay.gone_at = change.is_gone.then_some(change.at);
        if change.is_gone || has_ended(pod) {
            stay.until.get_or_insert(change.at);
        }
    }
    let gaps = gaps(evidence);
    for (uid, stay) in stays {
        let Stay { name, since, until, forced_at, gone_at, orphaned_at, finished_at, .. } = stay;
        let went_in = |gap: &&TimeRange| {
            gone_at.iter().chain(&orphaned_at).any(|at| (gap.since..=gap.until).contains(at))
        };
        let last_seen = gaps.iter().filter(went_in).map(|gap| gap.since);
        let end = until.unwrap_or(evidence.end.usage_read_at);
        // Each change was made after it was sent and before it was seen, however slow the API server.
        let stayed = since.map(|since| {
            let earliest_start = evidence.bindings_sent.get(uid).map_or(since, |it| since.min(*it));
            // Ray's stand-in ends its submitters itself, and stamps each as it sends the end.
            let end_sent = evidence.ends_sent.get(uid).copied().or(finished_at);
            let earlier = end_sent.into_iter().chain(forced_at);
            let earliest_end = earlier.chain(last_seen).fold(end, Timestamp::min);
            [earliest_end.duration_since(since), end.duration_since(earliest_start)]
                .map(|it| it.as_secs_f64())
        });
        let charged = evidence.end.usage.get(uid);
        let holds = match stayed {
            Some([least, most]) => (least - TOLERANCE_SECONDS..=most + TOLERANCE_SECONDS)
                .contains(charged.unwrap_or(&0.0)),
            None => charged.is_none(),
        };
        findings.eventually(Guarantee::BillsAreTrue, holds, || {
            format!(
                "{name} ({uid}) is charged for {charged:.3?} s, and was on a node for \
                 {stayed:.3?} s, from {since:.3?} to {until:.3?}"
            )
        });
    }
}

/// The logged gaps that a restart of the API server accounts for. Each ends as late as the
/// observer may see a change.
fn gaps(evidence: &Evidence) -> Vec<TimeRange> {
    let logged = evidence.end.logs.values().flat_map(|log| log.lines()).filter_map(|line| {
        let (since, rest) = line.split_once("the changes to pods from ")?.1.split_once(" to ")?;
        let [since, until] = [since, rest.split_once(',')?.0].map(str::parse::<Timestamp>);
        let slack = std::time::Duration::from_secs_f64(TOLERANCE_SECONDS);
        Some(TimeRange { since: since.ok()?, until: until.ok()? + slack })
    });
    let restarts = evidence.faults.iter().filter(|fault| fault.kind == "RestartApiServer");
    let has_restart = |gap: &TimeRange| {
        restarts.clone().any(|it| it.span.since <= gap.until && gap.since <= it.span.until)
    };
    logged.filter(has_restart).collect()
}
