//! What the pods' own story must show.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{ATTEMPT, Evidence, NAME, NAMESPACE, UID, has_ended, is_deleting, text};
use crate::load::{QUEUED, QUOTA};

/// Job names are unique in a run, so a pod's labels name its replica.
fn replica(pod: &Value) -> String {
    let labels = pod["metadata"]["labels"].as_object().into_iter().flatten();
    let ends = ["job-name", "replica-type", "replica-index"];
    let own = labels.filter(|(key, _)| ends.iter().any(|end| key.ends_with(end)));
    own.filter_map(|(_, value)| value.as_str()).collect::<Vec<_>>().join("/")
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let mut present = BTreeMap::<&str, &Value>::new();
    let mut by_replica = BTreeMap::<String, BTreeSet<&str>>::new();
    // The attempt in which each replica finished, and the pods that came after.
    let (mut finished, mut late) = (BTreeMap::<String, u32>::new(), BTreeSet::new());
    for change in &evidence.pods {
        let pod = &change.object;
        let (uid, name, replica) = (text(pod, UID), text(pod, NAME), replica(pod));
        let attempt: u32 = text(pod, ATTEMPT).parse().unwrap_or(u32::MAX);
        let rivals = by_replica.entry(replica.clone()).or_default();
        if change.is_gone {
            rivals.remove(uid);
            present.remove(uid);
        } else if present.insert(uid, pod).is_none() {
            rivals.insert(uid);
            findings.require(Guarantee::OnePodPerIndex, rivals.len() == 1, || name.to_owned());
            // A deposed leader's create may land late, but was decided before the replica ended.
            if let Some(&last) = finished.get(&replica) {
                findings.require(Guarantee::FinishedWorkStaysFinished, attempt <= last, || {
                    format!("{name} finished in attempt {last}, and got attempt {attempt}")
                });
                late.insert(uid);
            }
            let is_charged =
                |pod: &&&Value| QUEUED.contains(&text(pod, NAMESPACE)) && !has_ended(pod);
            let used = present.values().filter(is_charged).count();
            findings.require(Guarantee::QuotaHolds, used <= QUOTA * QUEUED.len(), || {
                format!("{name} made it {used} CPUs")
            });
        }
        let exit = evidence.exits.get(uid).filter(|_| has_ended(pod));
        let is_alone = |job| evidence.submitted.get(job).is_none_or(|job| !job.restarts_whole);
        if exit.is_some_and(|exit| exit.code == 0 && !exit.stopped && is_alone(&exit.job)) {
            finished.entry(replica).or_insert(attempt);
        }
    }
    for (uid, pod) in present {
        let name = || text(pod, NAME).to_owned();
        let is_free = pod["metadata"]["finalizers"].is_null() && !is_deleting(pod);
        findings.require(Guarantee::NoPodIsLeftHeld, is_free, name);
        findings.require(Guarantee::FinishedWorkStaysFinished, !late.contains(uid), || {
            format!("the late pod {} was not deleted", name())
        });
    }
    let is_idle =
        |queue: &Value| queue["status"]["admitted"] == 0 && queue["status"]["waiting"] == 0;
    let are_idle = evidence.queues.iter().filter(|queue| is_idle(queue)).count() == QUEUED.len();
    findings.require(Guarantee::NoGrantLeaks, are_idle, || {
        evidence.queues.iter().map(|queue| queue["status"].to_string()).collect()
    });
}
