//! The report to history of a service, or of a cluster that no service owns.

use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_messages::rest::PodCounts;
use slipway_resources::changes::REDACTED;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{self, RayStatus};

use crate::observe::{RayObject, RayView};
use crate::render::ParsedCluster;

/// An object whose spec is not valid is reported too, so its resources need bounds.
const MAX_RESOURCE_NAME: usize = 317;
const MAX_RESOURCES: usize = 64;

pub fn of<S: RayStatus>(view: &RayView<S>) -> Option<Report> {
    let record = view.record()?;
    let spec = view.object.manifest().pointer_mut(S::CLUSTER_SPEC).map(Value::take);
    let cluster = RayObject { spec: spec.unwrap_or_default(), ..view.object.clone() };
    let requests = ParsedCluster::read(&cluster).map(|it| it.requests()).unwrap_or_default();
    let (desired, active) = view.status.pod_counts();
    let failure = record.transitions.last().filter(|_| record.phase == Phase::Failed);
    let requests = requests.into_iter().filter(|(name, _)| name.len() <= MAX_RESOURCE_NAME);
    let resources = requests.take(MAX_RESOURCES).map(|(name, amount)| (name, amount.to_string()));
    Some(Report {
        phase: record.phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        labels: view.object.labels.clone(),
        resources: resources.collect(),
        pods: PodCounts { desired, active, ..PodCounts::default() },
        created_at: view.object.created,
        started_at: record.started_at,
        finished_at: failure.map(|step| step.time),
        transitions: record.transitions.clone(),
        ..Report::default()
    })
}

/// The manifest without Redis passwords.
pub fn redacted<S: RayStatus>(view: &RayView<S>) -> Value {
    let mut manifest = view.object.manifest();
    if let Some(cluster) = manifest.pointer_mut(S::CLUSTER_SPEC) {
        for pointer in ray::password_pointers(cluster) {
            // A value that starts with `$` only names a variable.
            let is_literal = |it: &&mut Value| it.as_str().is_some_and(|it| !it.starts_with('$'));
            if let Some(password) = cluster.pointer_mut(&pointer).filter(is_literal) {
                *password = REDACTED.into();
            }
        }
    }
    manifest
}
