//! Checks the set of pods that exists at each moment.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{
    Evidence, NAME, NAMESPACE, UID, attempt, has_ended, is_deleting, is_gated, present, text,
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
    }
    check_quota(evidence, findings);
    for pod in present(&evidence.pods) {
        let is_free =
            pod["metadata"]["finalizers"].is_null() && !is_deleting(pod) && !is_gated(pod);
        findings.eventually(Guarantee::NoPodIsLeftHeld, is_free, || text(pod, NAME).to_owned());
    }
    for name in &evidence.external {
        findings.eventually(Guarantee::NoPodIsLeftHeld, evidence.was_admitted(name), || {
            format!("{name} was never admitted")
        });
    }
    let queues = &evidence.end.queues;
    let is_idle =
        |queue: &&Value| queue["status"]["admitted"] == 0 && queue["status"]["waiting"] == 0;
    let are_idle = queues.iter().filter(is_idle).count() == QUEUED.len();
    findings.eventually(Guarantee::NoGrantLeaks, are_idle, || {
        queues.iter().map(|queue| queue["status"].to_string()).collect()
    });
}

/// Every pod requests one CPU, whoever runs it.
fn check_quota(evidence: &Evidence, findings: &mut Findings) {
    let mut counted = BTreeSet::new();
    for change in evidence.pods.iter().filter(|it| QUEUED.contains(&text(&it.object, NAMESPACE))) {
        let pod = &*change.object;
        let uid = text(pod, UID);
        if change.is_gone || has_ended(pod) {
            counted.remove(uid);
        } else if !is_gated(pod) && counted.insert(uid) {
            findings.always(Guarantee::QuotaHolds, counted.len() <= QUOTA * QUEUED.len(), || {
                format!("{} made it {} CPUs at {}", text(pod, NAME), counted.len(), change.at)
            });
        }
    }
}
