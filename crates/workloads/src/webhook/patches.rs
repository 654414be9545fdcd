//! The JSON patches by which work is held. The API server may call a webhook again with its own
//! result, which must then change no further.

use serde_json::{Value, json};
use slipway_resources::json::{items, push};
use slipway_resources::queue::KUEUE_LABEL;
use slipway_resources::workload::{GATE, HELD_LABEL, SUSPENDED_ANNOTATION};

use crate::PodView;
use crate::job::JobView;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const SUSPEND_FIELDS: [&str; 3] =
    ["/spec/suspend", "/spec/runPolicy/suspend", "/spec/rayClusterConfig/suspend"];

fn set(path: &str, value: impl Into<Value>) -> Value {
    json!({"op": "add", "path": path, "value": value.into()})
}

/// Sets one of the object's labels or annotations.
fn mark(object: &Value, part: &str, key: &str) -> Value {
    let mut all = object["metadata"][part].as_object().cloned().unwrap_or_default();
    all.insert(key.to_owned(), "true".into());
    set(&format!("/metadata/{part}"), all)
}

pub fn hold_pod(object: &Value, pod: &PodView) -> Vec<Value> {
    let mut patch = vec![mark(object, "labels", HELD_LABEL)];
    if !pod.is_gated {
        let mut gates = items(&object["spec"]["schedulingGates"]).to_vec();
        gates.push(json!({"name": GATE}));
        patch.push(set("/spec/schedulingGates", gates));
    }
    // A pod that names its node can have no gate, so it asks for the node as a DaemonSet's pod does.
    if let Some(node) = &pod.node {
        let affinity = &object["spec"]["affinity"];
        let mut terms = items(&affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]).to_vec();
        terms.resize(terms.len().max(1), json!({}));
        let is_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
        for term in terms.iter_mut().filter(|term| term.is_object()) {
            push(&mut term["matchFields"], is_node.clone());
        }
        let with = |object: &Value, key: &str, value: Value| {
            let mut fields = object.as_object().cloned().unwrap_or_default();
            fields.insert(key.to_owned(), value);
            Value::Object(fields)
        };
        let of_node =
            with(&affinity["nodeAffinity"], REQUIRED, json!({"nodeSelectorTerms": terms}));
        patch.push(set("/spec/affinity", with(affinity, "nodeAffinity", of_node)));
        patch.push(json!({"op": "remove", "path": "/spec/nodeName"}));
    }
    patch
}

/// A Job that is created suspended stays so, unless that is for Kueue's sake.
pub fn hold_job(object: &Value, job: &JobView) -> Vec<Value> {
    let mut patch = vec![mark(object, "labels", HELD_LABEL)];
    if !job.is_suspended || job.link.label(KUEUE_LABEL).is_some() {
        patch.extend([
            mark(object, "annotations", SUSPENDED_ANNOTATION),
            set("/spec/suspend", true),
        ]);
    }
    patch
}

/// Keeps `kubectl apply` of an unchanged `suspend: true`, written for Kueue, from suspending work
/// that has been admitted. Only updates by that command are sent here.
pub fn keep_running(old: &Value, new: &Value) -> Vec<Value> {
    let applied = old["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
    let applied: Value = serde_json::from_str(applied).unwrap_or_default();
    let is_repeat = |path: &&str| {
        let is_set = |object: &Value| object.pointer(path).is_some_and(|it| it == true);
        applied["metadata"]["labels"][KUEUE_LABEL].is_string()
            && is_set(&applied)
            && !is_set(old)
            && is_set(new)
    };
    SUSPEND_FIELDS.into_iter().filter(is_repeat).map(|path| set(path, false)).collect()
}
