//! Spot replicas: a role's highest indexes run at another priority.

use serde_json::json;
use slipway_resources::problem::Problems;

use crate::job::Replica;
use crate::pod::Pod;
use crate::read::Field;

#[derive(Debug)]
pub(crate) struct Spot {
    first_index: u32,
    priority_class: Option<String>,
    labels: Vec<(String, String)>,
}

pub(crate) fn read(spec: &Field, replicas: u32, problems: &mut Problems) -> Option<Spot> {
    let field = spec.get("spotReplicaNumber");
    let count = field.count(problems)?;
    if count > replicas {
        field.warn(problems, format!("is more than the role's {replicas} replicas"));
    }
    let labels = spec.get("labels");
    let label =
        |(key, value): (&str, Field)| Some((key.to_owned(), value.value.as_str()?.to_owned()));
    Some(Spot {
        first_index: replicas.saturating_sub(count),
        priority_class: spec.get("priorityClassName").string(),
        labels: labels.entries().filter_map(label).collect(),
    })
}

pub(super) fn configure(pod: &mut Pod, replica: Replica) {
    let Some(spot) = replica.role.spot.as_ref().filter(|s| replica.index >= s.first_index) else {
        return;
    };
    if let Some(class) = &spot.priority_class {
        pod.spec()["priorityClassName"] = json!(class);
    }
    for (key, value) in &spot.labels {
        pod.label(key, value);
    }
}
