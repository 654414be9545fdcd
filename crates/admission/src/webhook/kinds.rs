//! Which rules apply to which kind.

use serde_json::Value;
use slipway_frameworks::{Options, check_update, check_with};
use slipway_resources::bento;
use slipway_resources::kinds::JobKind;
use slipway_resources::problem::Problems;
use slipway_resources::queue;
use slipway_resources::ray;

/// An object that is being created, or changed from `old`.
pub struct Change<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub old: Option<&'a Value>,
    pub new: &'a Value,
    pub options: &'a Options,
}

/// Each gives `None` for a kind that is not its own.
const CHECKS: &[fn(&Change) -> Option<Problems>] =
    &[training_job, bento_or_request, ray_service_or_cluster, queue, notification];

/// A kind with no rules has no problems.
pub fn check(change: &Change) -> Problems {
    CHECKS.iter().find_map(|check| check(change)).unwrap_or_default()
}

fn ray_service_or_cluster(change: &Change) -> Option<Problems> {
    ray::check(change.api_version, change.kind, change.new)
}

fn training_job(change: &Change) -> Option<Problems> {
    let kind = JobKind::find(change.api_version, change.kind)?;
    let mut problems = check_with(kind, change.new, change.options).problems;
    if let Some(old) = change.old {
        problems.merge(check_update(kind, old, change.new));
    }
    Some(problems)
}

fn bento_or_request(change: &Change) -> Option<Problems> {
    bento::check(change.api_version, change.kind, change.new)
}

fn queue(change: &Change) -> Option<Problems> {
    let is_queue = (change.api_version, change.kind) == (queue::API_VERSION, queue::KIND);
    is_queue.then(|| queue::check(change.new))
}

fn notification(change: &Change) -> Option<Problems> {
    slipway_resources::notification::check(change.api_version, change.kind, change.new)
}
