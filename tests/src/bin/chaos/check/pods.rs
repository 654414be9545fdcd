//! Checks the set of pods that exists at each moment.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{
    Evidence, NAME, NAMESPACE, UID, attempt, has_ended, is_deleting, present, text,
};
use crate::load::{QUEUED, QUOTA};

/// Job names are unique in a run, so a pod's labels name its replica.
fn replica(pod: &Value) -> String {
    let labels = pod["metadata"]["labels"].as_object().into_iter().flatten();
    let ends = [
        "job-name",
        "jobset-name",
        "job-role",
        "replica-type",
        "replica-index",
        "completion-index",
    ];
    let own = labels.filter(|(key, _)| ends.iter().any(|end| key.ends_with(end)));
    own.filter_map(|(_, value)| value.as_str()).collect::<Vec<_>>().join("/")
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let mut replicas = BTreeMap::<&str, String>::new();
    let mut charged = BTreeSet::new();
    for change in evidence.pods.iter().filter(|pod| attempt(&pod.object) > 0) {
        let pod = &*change.object;
        let uid = text(pod, UID);
        let name = text(pod, NAME);
        if change.is_gone {
            replicas.remove(uid);
        } else if !replicas.contains_key(uid) {
            let replica = replica(pod);
            let is_alone = replicas.values().all(|other| *other != replica);
            findings.always(Guarantee::OnePodPerIndex, is_alone, || name.to_owned());
            replicas.insert(uid, replica);
        }
        if change.is_gone || has_ended(pod) {
            charged.remove(uid);
        } else if QUEUED.contains(&text(pod, NAMESPACE)) && charged.insert(uid) {
            findings.always(Guarantee::QuotaHolds, charged.len() <= QUOTA * QUEUED.len(), || {
                format!("{name} made it {} CPUs at {}", charged.len(), change.at)
            });
        }
    }
    for pod in present(&evidence.pods) {
        let is_free = pod["metadata"]["finalizers"].is_null() && !is_deleting(pod);
        findings.eventually(Guarantee::NoPodIsLeftHeld, is_free, || text(pod, NAME).to_owned());
    }
    let queues = &evidence.end.queues;
    let is_idle =
        |queue: &&Value| queue["status"]["admitted"] == 0 && queue["status"]["waiting"] == 0;
    let are_idle = queues.iter().filter(is_idle).count() == QUEUED.len();
    findings.eventually(Guarantee::NoGrantLeaks, are_idle, || {
        queues.iter().map(|queue| queue["status"].to_string()).collect()
    });
}
