//! Whose a pod is, from its chain of controlling owners.

use kube::core::ObjectMeta;
use slipway_kinds::Kind;
use slipway_reconcile::Coverage;
use slipway_reconcile::claim::is_preemptible;
use slipway_resources::demand::Resources;
use slipway_resources::queue;
use slipway_resources::workload::{self, HELD_LABEL, POD_GROUP_LABEL, Subject};

use crate::Labels;

const KUEUE_PREFIX: &str = "kueue.x-k8s.io/";

/// One object in a chain of owners.
#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub subject: Subject,
    /// `None` for an object that is known only from a reference to it.
    pub labels: Option<Labels>,
    pub is_preemptible: bool,
    pub is_deleting: bool,
    pub owner: Option<Subject>,
    /// The UID in the reference to it, if the subject has another.
    pub claimed_uid: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ancestry {
    /// The top owner's.
    pub namespace: String,
    /// Set for a pod that counts, unless its namespace has gone.
    pub namespace_uid: String,
    /// The top owner. A pod with no owner is its own, and a pod group is its members'.
    pub top: Subject,
    /// The top owner's labels, with those for queues from below it where it has none.
    pub labels: Labels,
    /// The top owner is of a kind that Slipway runs.
    pub is_ours: bool,
    /// The outermost Job or JobSet, which is held as a whole.
    pub(crate) job: Option<Subject>,
    pub(crate) is_preemptible: bool,
    /// Something in the chain has [`HELD_LABEL`].
    pub(crate) is_held: bool,
    /// The top owner's [`Link::claimed_uid`].
    pub(crate) claimed_uid: Option<String>,
}

impl Link {
    pub fn new(subject: Subject, metadata: &ObjectMeta) -> Self {
        let mut owners = metadata.owner_references.iter().flatten();
        // A static pod's mirror is owned by its node.
        let owner = owners.find(|it| it.controller == Some(true) && it.kind != "Node");
        Self {
            subject,
            labels: Some(metadata.labels.clone().unwrap_or_default()),
            is_preemptible: metadata.annotations.as_ref().is_some_and(is_preemptible),
            claimed_uid: None,
            is_deleting: metadata.deletion_timestamp.is_some(),
            owner: owner.map(|it| Subject {
                api_version: it.api_version.clone(),
                kind: it.kind.clone(),
                name: it.name.clone(),
                uid: it.uid.clone(),
            }),
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }
}

/// The kind of work that Slipway runs, if the subject is of one.
pub(crate) fn own_kind(subject: &Subject) -> Option<Kind> {
    Kind::find(&subject.api_version, &subject.kind).filter(|kind| kind.name() != workload::KIND)
}

pub(crate) fn is_job(subject: &Subject) -> bool {
    let group = subject.api_version.split('/').next().unwrap_or_default();
    matches!((group, &*subject.kind), ("batch", "Job") | ("jobset.x-k8s.io", "JobSet"))
}

impl Ancestry {
    /// `chain` starts with a pod or a Job, and each link is the owner of the one before.
    pub(crate) fn of(namespace: &str, chain: &[Link]) -> Self {
        Self::as_if(namespace, chain, chain[0].label(HELD_LABEL).is_some())
    }

    pub(crate) fn as_if(namespace: &str, chain: &[Link], is_gated: bool) -> Self {
        let ours = chain.iter().position(|link| own_kind(&link.subject).is_some());
        // A pod that was gated under one of our jobs is none that the job's own grant covers. It
        // goes by the owner below, which is left to its operator and never suspended.
        let is_apart = ours.is_some() && is_gated;
        let chain = ours.filter(|_| is_apart).map_or(chain, |ours| &chain[..ours]);
        let is_ours = ours.is_some() && !is_apart;

        let mut labelled = chain.iter().rev().filter_map(|link| link.labels.as_ref());
        let mut labels = labelled.next().cloned().unwrap_or_default();
        let is_for_queues = |key: &str| key == queue::LABEL || key.starts_with(KUEUE_PREFIX);
        for (key, value) in labelled.flatten().filter(|(key, _)| !is_ours && is_for_queues(key)) {
            labels.entry(key.clone()).or_insert_with(|| value.clone());
        }
        labels.retain(|key, _| key != HELD_LABEL && key != workload::OWNER_UID_LABEL);

        let mut subjects = chain.iter().rev().map(|link| &link.subject);
        let group =
            chain[0].label(POD_GROUP_LABEL).filter(|_| !is_ours && chain[0].subject.is_pod());
        let top = subjects.clone().next().cloned().unwrap_or_default();
        Self {
            namespace: namespace.to_owned(),
            namespace_uid: String::new(),
            top: group.map_or(top, Subject::pod_group),
            labels,
            is_ours,
            job: subjects.find(|it| is_job(it) && ours.is_none() && group.is_none()).cloned(),
            claimed_uid: chain.last().and_then(|link| link.claimed_uid.clone()),
            is_preemptible: chain.iter().any(|link| link.is_preemptible),
            is_held: chain.iter().any(|link| link.label(HELD_LABEL).is_some()),
        }
    }

    /// Whether work that Slipway does not run comes under a queue of its namespace: it names one,
    /// or asks for an accelerator that its default queue limits.
    pub(crate) fn needs_quota(&self, requests: &Resources, coverage: &Coverage) -> bool {
        let Some(queue) = coverage.default_queue() else { return false };
        let names = |key: &str| self.labels.get(key).is_some_and(|name| !name.is_empty());
        let is_limited = |resource: &String| queue.spec.limited_resources().contains(resource);
        self.is_held
            || names(queue::LABEL)
            || names(queue::KUEUE_LABEL)
            // Only extended resources have a domain.
            || requests.keys().any(|resource| resource.contains('/') && is_limited(resource))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};
    use slipway_reconcile::QueueView;

    use super::*;

    fn ancestry(chain: &[(&str, Value)]) -> Ancestry {
        let link = |(kind, labels): &(&str, Value)| {
            let (api_version, kind) = kind.split_once(' ').unwrap();
            let subject = Subject {
                api_version: api_version.into(),
                kind: kind.into(),
                ..Subject::default()
            };
            Link {
                subject,
                labels: serde_json::from_value(labels.clone()).unwrap(),
                ..Link::default()
            }
        };
        Ancestry::of("a", &Vec::from_iter(chain.iter().map(link)))
    }

    #[test]
    fn a_pod_goes_by_its_top_owner_and_is_held_with_its_outermost_job() {
        let (pod, held) = (("v1 Pod", json!({})), ("v1 Pod", json!({HELD_LABEL: "true"})));
        let of = |kind| (kind, json!({}));
        let (job, set) = (of("batch/v1 Job"), of("jobset.x-k8s.io/v1alpha2 JobSet"));
        let ours = of("training.kubedl.io/v1alpha1 ElasticDLJob");
        let member = ("v1 Pod", json!({POD_GROUP_LABEL: "g"}));
        for (chain, top, unit, is_ours) in [
            (vec![pod.clone()], "Pod", None, false),
            (vec![pod.clone(), job.clone(), of("batch/v1 CronJob")], "CronJob", Some("Job"), false),
            (vec![pod.clone(), job.clone(), set], "JobSet", Some("JobSet"), false),
            (vec![member, job.clone()], "PodGroup", None, false),
            (vec![pod.clone(), pod, ours.clone()], "ElasticDLJob", None, true),
            (vec![held, job, ours], "Job", None, false),
        ] {
            let found = ancestry(&chain);
            let job = found.job.as_ref().map(|job| &*job.kind);
            assert_eq!((&*found.top.kind, job, found.is_ours), (top, unit, is_ours));
        }
    }

    #[test]
    fn work_needs_quota_if_it_names_a_queue_or_asks_for_a_limited_accelerator() {
        let spec = json!({"namespaces": ["a"], "quota": {"cpu": "1", "nvidia.com/gpu": "1"}});
        let spec = Arc::new(serde_json::from_value(spec).unwrap());
        let queues = [Arc::new(QueueView { spec, ..QueueView::default() })];
        for (namespace, labels, resource, expected) in [
            ("a", json!({}), "cpu", false),
            ("a", json!({}), "example.com/nic", false),
            ("a", json!({}), "nvidia.com/gpu", true),
            ("a", json!({queue::KUEUE_LABEL: "q"}), "cpu", true),
            ("b", json!({queue::LABEL: "q"}), "nvidia.com/gpu", false),
        ] {
            let chain =
                [("v1 Pod", json!({})), ("apps/v1 StatefulSet", labels), ("x/v1 Y", json!(null))];
            let requests = serde_json::from_value(json!({resource: "1"})).unwrap();
            let coverage = Coverage::new(&queues, namespace, &Labels::new());
            assert_eq!(ancestry(&chain).needs_quota(&requests, &coverage), expected, "{chain:?}");
        }
    }
}
