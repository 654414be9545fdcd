//! What quota and bills need to know of any pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use slipway_reconcile::{ClaimRef, Key, Meta, RawObject, View, pod_wait};
use slipway_resources::bento::{self, origin};
use slipway_resources::demand::{self, Resources};
use slipway_resources::json::items;
use slipway_resources::placement::Constraints;
use slipway_resources::quantity::Quantity;
use slipway_resources::schedulers::PLACEHOLDER_SCHEDULER;
use slipway_resources::text::head;
use slipway_resources::workload::{GATE, HELD_LABEL, POD_GROUP_LABEL, Subject};

use crate::ancestry::Link;

const KUEUE_GATE: &str = "kueue.x-k8s.io/admission";
pub(crate) const GROUP_SIZE: &str = "kueue.x-k8s.io/pod-group-total-count";
const GROUP_FAST_ADMISSION: &str = "kueue.x-k8s.io/pod-group-fast-admission";
const GROUP_SERVING: &str = "kueue.x-k8s.io/pod-group-serving";
const MAX_MESSAGE_BYTES: usize = 512;

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub meta: Meta,
    pub namespace: String,
    pub created_at: Timestamp,
    /// What its containers request. [`crate::TrackedPod::requests`] has its devices too.
    pub requests: Resources,
    pub node: Option<String>,
    /// When it was bound to its node, in whole seconds, rounded down.
    pub scheduled_at: Option<Timestamp>,
    /// When its deletion was asked for, in whole seconds, rounded down.
    pub deleted_at: Option<Timestamp>,
    /// When a condition last lapsed or a container ended, in whole seconds, rounded down. A kubelet
    /// changes the conditions as it reports a pod's end, unless they never held.
    pub written_at: Option<Timestamp>,
    /// When the API server last stored a change to it, in whole seconds, rounded down.
    pub modified_at: Option<Timestamp>,
    pub ending: Option<Ending>,
    /// It has Slipway's scheduling gate.
    pub is_gated: bool,
    pub is_gated_by_kueue: bool,
    /// It names a scheduler that does not exist, and has no node, so it will never run.
    pub(crate) is_placeholder: bool,
    /// The fields of its spec that bear on its quota and its placement.
    pub spec: Value,
    /// Only while it is gated.
    pub(crate) constraints: Option<Box<Constraints>>,
    pub claims: Vec<ClaimRef>,
    pub(crate) link: Link,
    /// What its annotations say. See [`crate::Tracker::build_request`].
    pub(crate) build_request: Option<Box<(String, Subject)>>,
    pub(crate) group: Option<Group>,
    /// Some container has run.
    pub has_started: bool,
    /// Completes "Pod NAME ...", if something keeps it from running.
    pub(crate) trouble: Option<String>,
}

/// How a pod came to the phase `Succeeded` or `Failed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// It exited with 0, and nobody had told it to stop.
    pub is_success: bool,
    /// When its last container ended, in whole seconds, rounded down. `None` if none ran.
    pub at: Option<Timestamp>,
}

/// What a member says of its pod group.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Group {
    /// `None` if it is missing or no positive number.
    pub size: Option<u32>,
    /// Quota for the whole group is requested before every member exists.
    pub is_fast: bool,
    pub is_serving: bool,
}

/// The rest of a spec is passed over, since every pod of the cluster is read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: Value,
    overhead: Value,
    resource_claims: Value,
    runtime_class_name: Value,
    node_name: Option<String>,
    #[serde(skip_serializing)]
    scheduler_name: Value,
    node_selector: Value,
    affinity: Value,
    tolerations: Value,
    priority: Value,
    scheduling_gates: Value,
    priority_class_name: Value,
    restart_policy: Value,
    termination_grace_period_seconds: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    resources: Value,
    restart_policy: Value,
}

impl View for PodView {
    type Spec = PodSpec;
    type Status = PodStatus;

    fn read(mut raw: RawObject<PodSpec, PodStatus>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let has_gate =
            |name: &str| items(&raw.spec.scheduling_gates).iter().any(|it| it["name"] == name);
        let (is_gated, is_gated_by_kueue) = (has_gate(GATE), has_gate(KUEUE_GATE));
        apply_allocations(&mut raw.spec, &raw.status);
        let mut spec = json!(raw.spec);
        let requests = requests_of(&spec);
        let constraints =
            is_gated.then(|| Constraints::new(&spec, |key| raw.annotation(key)).into());
        trim(&mut spec, is_gated);

        let status = &raw.status;
        let grace = raw.metadata.deletion_grace_period_seconds.unwrap_or(0);
        let deleted_at = (raw.metadata.deletion_timestamp.as_ref())
            .and_then(|it| it.0.checked_sub(jiff::SignedDuration::from_secs(grace)).ok());
        let conditions = status.conditions.iter().flatten();
        let bound = conditions.clone().find(|it| it.type_ == "PodScheduled" && it.status == "True");
        // The condition outlasts the gate until the scheduler has looked at the pod.
        let awaits_scheduler =
            conditions.clone().any(|it| it.reason.as_deref() == Some("SchedulingGated"));
        let bound_at = bound.and_then(|it| Some(it.last_transition_time.as_ref()?.0));
        let containers =
            status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let states = containers.flat_map(|it| it.state.iter().chain(&it.last_state));
        let ends = states.clone().filter_map(|it| it.terminated.as_ref()?.finished_at.as_ref());
        let ended_at = ends.map(|time| time.0).filter(|time| *time >= raw.created()).max();
        let was_stopped = status.reason.is_some()
            || deleted_at.is_some_and(|at| ended_at.is_none_or(|end| at <= end))
            || conditions.clone().any(|it| it.type_ == "DisruptionTarget" && it.status == "True");
        let phase = status.phase.as_deref().unwrap_or_default();
        let is_finished = ["Succeeded", "Failed"].contains(&phase);
        // Conditions that still hold tell of its start.
        let lapsed = conditions.clone().filter(|it| it.status == "False");
        let changes = lapsed.filter_map(|it| Some(it.last_transition_time.as_ref()?.0));
        let written_at = changes.chain(ended_at).max();
        let is_true = |key| raw.annotation(key) == Some("true");
        let subject = Subject {
            api_version: "v1".into(),
            kind: "Pod".into(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
        };
        let pod = Self {
            namespace: raw.metadata.namespace.clone().unwrap_or_default(),
            created_at: raw.created(),
            requests,
            node: raw.spec.node_name.clone(),
            // A pod that names its node has no such condition until its kubelet takes it up.
            scheduled_at: raw.spec.node_name.as_ref().map(|_| bound_at.unwrap_or(raw.created())),
            deleted_at,
            written_at,
            modified_at: raw.modified_at,
            ending: is_finished.then_some(Ending {
                is_success: phase == "Succeeded" && !was_stopped,
                at: ended_at,
            }),
            is_gated,
            is_gated_by_kueue,
            is_placeholder: raw.spec.scheduler_name == PLACEHOLDER_SCHEDULER
                && raw.spec.node_name.is_none(),
            claims: ClaimRef::of_pod(&spec, Some(status)),
            spec,
            constraints,
            group: raw.label(POD_GROUP_LABEL).filter(|name| !name.is_empty()).map(|_| Group {
                size: raw.annotation(GROUP_SIZE).and_then(|it| it.parse().ok()).filter(|n| *n > 0),
                is_fast: is_true(GROUP_FAST_ADMISSION),
                is_serving: is_true(GROUP_SERVING),
            }),
            has_started: phase == "Running"
                || states.clone().any(|it| it.running.is_some() || it.terminated.is_some()),
            trouble: pod_wait::blocked(status)
                .filter(|_| !awaits_scheduler)
                .map(|why| head(&why, MAX_MESSAGE_BYTES)),
            build_request: build_request(&raw),
            link: Link::new(subject, &raw.metadata),
            meta,
        };
        Some((Key::new(&pod.namespace, &pod.meta.name), pod))
    }

    slipway_reconcile::meta_field!();
}

impl PodView {
    /// It has a node, or nothing of ours or Kueue's keeps it from getting one.
    pub fn uses_quota(&self) -> bool {
        self.ending.is_none() && !self.is_gated && !self.is_gated_by_kueue
    }

    /// A finished pod is forgotten, unless its outcome is that of its work.
    pub(crate) fn is_followed(&self) -> bool {
        self.ending.is_none() || self.link.owner.is_none() || self.group.is_some()
    }

    /// It was written no earlier than this.
    pub(crate) fn latest_stamp(&self) -> Timestamp {
        let stamps = [self.scheduled_at, self.deleted_at, self.written_at, self.modified_at];
        stamps.into_iter().flatten().fold(self.created_at, Timestamp::max)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.is_gated && self.ending.is_none() && !self.meta.deleting
    }

    /// It has our gate, or has had it.
    pub(crate) fn was_held(&self) -> bool {
        self.is_gated || self.link.label(HELD_LABEL).is_some()
    }
}

fn requests_of(spec: &Value) -> Resources {
    let mut requests = demand::of_pod(spec).requests;
    requests.retain(|_, amount| *amount > Quantity::ZERO);
    requests
}

/// While a container is resized it takes the larger of what it asks for and what it has, as the
/// scheduler counts it. If the resize is infeasible, it takes only what it has.
fn apply_allocations(spec: &mut PodSpec, status: &PodStatus) {
    let mut conditions = status.conditions.iter().flatten();
    let is_infeasible = status.resize.as_deref() == Some("Infeasible")
        || conditions
            .any(|it| it.type_ == "PodResizePending" && it.reason.as_deref() == Some("Infeasible"));
    let statuses = status.init_container_statuses.iter().chain(&status.container_statuses);
    for container in spec.containers.iter_mut().chain(&mut spec.init_containers) {
        let own = statuses.clone().flatten().find(|it| it.name == container.name);
        for (name, allocated) in own.into_iter().flat_map(|it| &it.allocated_resources).flatten() {
            let asked = Quantity::from_json(&container.resources["requests"][name]).ok();
            if asked.is_some() && (is_infeasible || Quantity::parse(&allocated.0).ok() > asked) {
                container.resources["requests"][name] = json!(allocated.0);
            }
        }
    }
}

/// Drops what has been summed up. Affinity and tolerations are needed only to add a grant's to them.
fn trim(spec: &mut Value, is_gated: bool) {
    let Some(fields) = spec.as_object_mut() else { return };
    fields.retain(|name, value| match name.as_str() {
        "containers" | "initContainers" | "resources" | "overhead" | "nodeName" => false,
        "affinity" | "tolerations" | "schedulingGates" if !is_gated => false,
        _ => !value.is_null(),
    });
}

fn build_request(raw: &RawObject<PodSpec, PodStatus>) -> Option<Box<(String, Subject)>> {
    let (namespace, name) = raw.annotation(origin::REQUEST_ANNOTATION)?.split_once('/')?;
    let request = Subject {
        api_version: bento::API_VERSION.to_owned(),
        kind: "BentoRequest".to_owned(),
        name: name.to_owned(),
        uid: raw.annotation(origin::UID_ANNOTATION)?.to_owned(),
    };
    slipway_resources::ray::is_object_name(namespace)
        .then(|| (namespace.to_owned(), request).into())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn read(pod: Value) -> PodView {
        PodView::read(serde_json::from_value(pod).unwrap()).unwrap().1
    }

    #[test]
    fn a_pod_that_is_resized_takes_what_the_scheduler_would_count() {
        let infeasible =
            json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]);
        for (asked, allocated, conditions, expected) in
            [("4", "1", json!([]), "4"), ("1", "4", json!([]), "4"), ("900", "1", infeasible, "1")]
        {
            let container = json!({"name": "c", "resources": {"requests": {"cpu": asked}}});
            let status = json!({"name": "c", "allocatedResources": {"cpu": allocated}});
            let pod = read(json!({
                "spec": {"containers": [container]},
                "status": {"containerStatuses": [status], "conditions": conditions},
            }));
            assert_eq!(pod.requests["cpu"].to_string(), expected);
        }
    }

    #[test]
    fn exit_code_0_is_success_only_if_nobody_stopped_the_pod() {
        let at = |second: u32| format!("2030-01-01T00:00:{second}Z");
        let deleted =
            |until| json!({"deletionTimestamp": at(until), "deletionGracePeriodSeconds": 30});
        let evicted = json!([{"type": "DisruptionTarget", "status": "True"}]);
        for (metadata, conditions, expected) in [
            (json!({}), json!([]), true),
            (deleted(55), json!([]), true),
            (deleted(45), json!([]), false),
            (json!({}), evicted, false),
        ] {
            let state = json!({"terminated": {"exitCode": 0, "finishedAt": at(20)}});
            let status = json!({"phase": "Succeeded", "conditions": conditions, "containerStatuses": [{"state": state}]});
            let ending = read(json!({"metadata": metadata, "status": status})).ending.unwrap();
            assert_eq!(ending.is_success, expected, "{metadata}");
        }
    }
}
