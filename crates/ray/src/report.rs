//! The report to history of a service, a bare cluster or a job.

use std::collections::BTreeMap;

use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_messages::lineage;
use slipway_messages::rest::PodCounts;
use slipway_resources::changes::REDACTED;
use slipway_resources::claim::Claim;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{self, RayJobStatus, RayStatus};

use crate::observe::{JobView, RayObject, RayView};
use crate::render::ParsedCluster;

/// An object whose spec is not valid is reported too, so its resources need bounds.
const MAX_RESOURCE_NAME: usize = 317;
const MAX_RESOURCES: usize = 64;

pub fn of<S: RayStatus>(view: &RayView<S>) -> Option<Report> {
    let record = view.record()?;
    let (desired, active) = view.status.pod_counts();
    let failure = record.transitions.last().filter(|_| record.phase == Phase::Failed);
    Some(Report {
        phase: record.phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        labels: view.object.labels.clone(),
        queue: record.claim.as_ref().and_then(Claim::queue).map(str::to_owned),
        claim: record.claim.clone(),
        deleting: view.object.meta.deleting,
        resources: requests(&view.object, S::CLUSTER_SPEC),
        pods: PodCounts { desired, active, ..PodCounts::default() },
        created_at: view.object.created,
        started_at: record.started_at,
        finished_at: failure.map(|step| step.time),
        transitions: record.transitions.clone(),
        details: record.image.iter().map(|it| (lineage::IMAGE.to_owned(), it.clone())).collect(),
        after: record.after.clone(),
        ..Report::default()
    })
}

pub fn of_job(view: &JobView) -> Option<Report> {
    let (record, status, job) = (view.record()?, &view.status, &view.object);
    let (desired, active) = status.pod_counts();
    let has_own_cluster = job.spec["clusterSelector"].as_object().is_none_or(|it| it.is_empty());
    let resources = has_own_cluster.then(|| requests(job, RayJobStatus::CLUSTER_SPEC));
    Some(Report {
        phase: record.phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        labels: job.labels.clone(),
        queue: record.claim.as_ref().and_then(Claim::queue).map(str::to_owned),
        claim: record.claim.clone(),
        deleting: job.meta.deleting,
        resources: resources.unwrap_or_default(),
        pods: PodCounts { desired, active, ..PodCounts::default() },
        retries: record.retries,
        created_at: job.created,
        started_at: status.start_time.as_ref().map(|time| time.0),
        finished_at: status.end_time.as_ref().filter(|_| record.phase.is_finished()).map(|it| it.0),
        transitions: record.transitions.clone(),
        attempts: record.attempts.clone(),
        after: record.after.clone(),
        ..Report::default()
    })
}

/// What the pods request of the cluster whose spec is at that JSON pointer in the manifest.
fn requests(object: &RayObject, cluster_spec: &str) -> BTreeMap<String, String> {
    let spec = object.manifest().pointer_mut(cluster_spec).map(Value::take);
    let cluster = RayObject { spec: spec.unwrap_or_default(), ..object.clone() };
    let requests = ParsedCluster::read(&cluster).map(|it| it.requests()).unwrap_or_default();
    let requests = requests.into_iter().filter(|(name, _)| name.len() <= MAX_RESOURCE_NAME);
    requests.take(MAX_RESOURCES).map(|(name, amount)| (name, amount.to_string())).collect()
}

pub fn redacted<S: RayStatus>(view: &RayView<S>) -> Value {
    without_passwords(&view.object, S::CLUSTER_SPEC)
}

/// The manifest without Redis passwords.
pub fn without_passwords(object: &RayObject, cluster_spec: &str) -> Value {
    let mut manifest = object.manifest();
    if let Some(cluster) = manifest.pointer_mut(cluster_spec) {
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
