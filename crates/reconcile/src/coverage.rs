//! What both reconcilers and admission read for quota: Queues, and pods that still use resources.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::problem::suggestion;
use slipway_resources::queue::{self, QueueSpec, QueueStatus};

use crate::{ApiError, Cache, Key, Kube, Meta, RawObject, View};

pub(crate) type Labels = BTreeMap<String, String>;

/// Every Queue is cached under the default key.
#[derive(Clone, Debug, Default)]
pub struct QueueView {
    pub meta: Meta,
    pub spec: Arc<QueueSpec>,
    /// Why the Queue is invalid.
    pub refusal: Option<String>,
    pub status: Option<QueueStatus>,
}

impl QueueView {
    pub fn cache() -> Cache<Self> {
        Cache::new(queue::api_resource())
    }

    /// Whether two listings differ in nothing but status.
    pub fn are_alike(these: &[Arc<Self>], those: &[Arc<Self>]) -> bool {
        let is_alike = |(a, b): (&Arc<Self>, &Arc<Self>)| {
            (&a.meta.name, &a.spec, &a.refusal) == (&b.meta.name, &b.spec, &b.refusal)
        };
        these.len() == those.len() && these.iter().zip(those).all(is_alike)
    }
}

impl View for QueueView {
    type Spec = Value;
    type Status = Value;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<Value, Value>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let (spec, problems) =
            queue::read(&json!({"metadata": {"name": meta.name}, "spec": raw.spec}));
        let refusal = problems.has_errors().then(|| problems.refusal());
        let status = serde_json::from_value(raw.status).ok();
        Some((Key::default(), Self { meta, spec: spec.into(), refusal, status }))
    }

    crate::meta_field!();
}

/// The queues, split by whether they cover one namespace.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// Its default queue comes first.
    pub covering: Vec<Arc<QueueView>>,
    others: Vec<Arc<QueueView>>,
    namespace: String,
}

impl Coverage {
    /// `queues` come in the order of their names, which settles ties.
    pub fn new(queues: &[Arc<QueueView>], namespace: &str, labels: &Labels) -> Self {
        let (mut covering, others): (Vec<_>, _) =
            queues.iter().cloned().partition(|queue| queue.spec.covers(namespace, labels));
        covering.sort_by_key(|queue| {
            let spec = &queue.spec;
            (!spec.has_alias(namespace, "default"), !spec.default, !spec.lists(namespace))
        });
        Self { covering, others, namespace: namespace.to_owned() }
    }

    /// The queue of that name, if it covers the namespace.
    pub fn get(&self, name: &str) -> Option<&QueueView> {
        self.covering.iter().find(|queue| queue.meta.name == name).map(|queue| &**queue)
    }

    /// What is wrong with the queue of that name, if that may be why it does not cover the namespace.
    pub fn invalid_reason(&self, name: &str) -> Option<&str> {
        self.others.iter().find(|queue| queue.meta.name == name)?.refusal.as_deref()
    }

    pub fn default_queue(&self) -> Option<&QueueView> {
        self.covering.first().map(|queue| &**queue)
    }

    /// The queue that a name in Kueue's label stands for here. An alias comes before a queue's name.
    pub(crate) fn resolve(&self, name: &str) -> Option<&str> {
        let mut all = self.covering.iter().chain(&self.others);
        let aliased = all.clone().find(|queue| queue.spec.has_alias(&self.namespace, name));
        Some(&aliased.or_else(|| all.find(|queue| queue.meta.name == name))?.meta.name)
    }

    /// The queue of a job with these labels and this `schedulingPolicy.queue`.
    pub fn choose(
        &self,
        labels: &Labels,
        policy: Option<&str>,
    ) -> Result<Option<&QueueView>, Cause> {
        let exists = |name: &&str| {
            self.covering.iter().chain(&self.others).any(|queue| queue.meta.name == *name)
        };
        let label = |key| labels.get(key).map(String::as_str).filter(|name| !name.is_empty());
        let of_kueue = || self.resolve(label(queue::KUEUE_LABEL)?);
        let foreign = || of_kueue().or(policy.filter(exists));
        let Some(name) = label(queue::LABEL).or_else(foreign) else {
            return Ok(self.default_queue());
        };
        self.get(name).map(Some).ok_or_else(|| {
            let hint = suggestion(name, self.covering.iter().map(|queue| &*queue.meta.name));
            let (reason, fault) = match exists(&name) {
                true => (QueueReason::QueueNotAllowed, "does not cover this namespace"),
                false => (QueueReason::NoSuchQueue, "does not exist"),
            };
            let end = if hint.is_empty() { "." } else { &hint };
            Cause::new(reason, format!("The job names the queue {name:?}, which {fault}{end}"))
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
}

/// The pods that match a label selector and have not finished, from an uncached list.
pub async fn unfinished_pods(
    kube: &Kube,
    namespace: &str,
    selector: &str,
) -> Result<Vec<Meta>, ApiError> {
    let resource = ApiResource::erase::<Pod>(&());
    let query = ListParams::default().labels(selector);
    let pods: ObjectList<RawObject<IgnoredAny, PodStatus>> =
        kube.objects(&resource, namespace).list(&query).await?;
    let unfinished =
        pods.iter().filter(|pod| !["Succeeded", "Failed"].contains(&&*pod.status.phase));
    Ok(unfinished.map(RawObject::meta).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_the_queue_that_it_names_or_else_the_default() {
        let alias = |namespace, name| json!({"namespace": namespace, "name": name});
        let everyones = [alias("a", "second"), alias("a", "listed"), alias("b", "default")];
        let others = [alias("a", "barred"), alias("b", "main")];
        let queues = [
            ("everyone", json!({"namespaceSelector": {}, "aliases": everyones})),
            ("listed", json!({"namespaces": ["a"], "aliases": [alias("a", "main")]})),
            ("other", json!({"namespaces": ["b"], "aliases": others})),
        ];
        let queues = queues.map(|(name, spec)| {
            let raw = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
            Arc::new(QueueView::read(raw.unwrap()).unwrap().1)
        });
        let coverage = Coverage::new(&queues, "a", &Labels::new());
        let (ours, kueue) = (queue::LABEL, queue::KUEUE_LABEL);
        for (labels, policy, expected) in [
            (json!({}), None, "listed"),
            (json!({ours: "everyone", kueue: "listed"}), Some("listed"), "everyone"),
            (json!({kueue: "everyone"}), Some("listed"), "everyone"),
            (json!({kueue: "theirs"}), Some("everyone"), "everyone"),
            (json!({kueue: "theirs"}), Some("volcano"), "listed"),
            (json!({ours: "theirs"}), None, "NoSuchQueue"),
            (json!({ours: "other"}), None, "QueueNotAllowed"),
            (json!({kueue: "other"}), None, "QueueNotAllowed"),
            (json!({kueue: "main"}), Some("everyone"), "listed"),
            (json!({kueue: "second"}), None, "everyone"),
            (json!({kueue: "listed"}), None, "everyone"),
            (json!({kueue: "barred"}), None, "QueueNotAllowed"),
        ] {
            let chosen = coverage.choose(&serde_json::from_value(labels).unwrap(), policy);
            let chosen = chosen.map_or_else(|it| it.reason, |it| it.unwrap().meta.name.clone());
            assert_eq!(chosen, expected);
        }
        let elsewhere = Coverage::new(&queues, "b", &Labels::new());
        assert_eq!(elsewhere.resolve("main"), Some("other"));
        assert_eq!(elsewhere.default_queue().unwrap().meta.name, "everyone");
    }
}
