//! What a workload requests from a queue, counted as the API server and the scheduler count it.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde_json::Value;
use slipway_resources::claim::{Shape, Terms};
use slipway_resources::demand::{self, Resources};
use slipway_resources::quantity::Quantity;
use slipway_resources::queue::PREEMPTIBLE_ANNOTATION;

use super::QueueSnapshot;
use crate::DEFAULT_GRACE_SECONDS;

pub struct Demand<'a> {
    /// The pods that need quota. Counting them may mean rendering them, so it is done on demand.
    pub pods: Box<dyn Fn() -> Shape + 'a>,
    /// The spec of each pod template, for its node selector, grace period and priority class.
    pub pod_specs: Vec<&'a Value>,
    /// The queue that the spec names. A queue label takes precedence.
    pub queue: Option<&'a str>,
    pub priority_class: Option<&'a str>,
    pub priority: Option<i32>,
    pub deadline: Option<SignedDuration>,
    /// It is never preempted, as work that serves is not unless it [asks to be](is_preemptible).
    pub is_protected: bool,
}

impl Demand<'_> {
    /// The node selectors of all templates, sorted.
    pub(super) fn node_selector(&self) -> Vec<(String, String)> {
        let labels =
            self.pod_specs.iter().filter_map(|it| it["nodeSelector"].as_object()).flatten();
        let labels = labels.filter_map(|(key, it)| Some((key.clone(), it.as_str()?.to_owned())));
        let mut labels = Vec::from_iter(labels);
        labels.sort();
        labels.dedup();
        labels
    }

    /// The priority is the workload's class or number, or else its pods' highest class, or else
    /// the default class.
    pub(super) fn terms(&self, queues: &QueueSnapshot) -> Terms {
        let specs = || self.pod_specs.iter();
        let own = self.priority_class.and_then(|name| queues.priority(name)).or(self.priority);
        let of_pods = specs().filter_map(|it| queues.priority(it["priorityClassName"].as_str()?));
        let defaults = queues.priority_classes.iter().filter(|class| class.is_default);
        let default = defaults.map(|class| class.priority).min();
        let graces = specs().map(|it| it["terminationGracePeriodSeconds"].as_i64());
        Terms {
            priority: own.or(of_pods.max()).or(default).unwrap_or_default(),
            deadline_seconds: self.deadline.map(|deadline| deadline.as_secs()),
            grace_seconds: graces.map(|it| it.unwrap_or(DEFAULT_GRACE_SECONDS)).max().unwrap_or(0),
            is_protected: self.is_protected,
        }
    }
}

/// Whether work with these annotations may be preempted although it serves.
pub fn is_preemptible(annotations: &BTreeMap<String, String>) -> bool {
    annotations.get(PREEMPTIBLE_ANNOTATION).is_some_and(|value| value == "true")
}

/// What a pod with this spec requests, once LimitRanges and its RuntimeClass have been applied.
pub fn pod_requests(mut spec: Value, queues: &QueueSnapshot) -> Resources {
    demand::fill_requests(&mut spec, &queues.default_requests);
    let class = queues.runtime_classes.iter().find(|it| spec["runtimeClassName"] == *it.meta.name);
    if let Some(class) = class.filter(|class| !class.overhead.is_null()) {
        spec["overhead"] = class.overhead.clone();
    }
    let mut requests = demand::of_pod(&spec).requests;
    requests.retain(|_, amount| *amount > Quantity::ZERO);
    requests
}
