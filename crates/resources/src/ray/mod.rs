//! RayService, RayCluster and RayJob, of `ray.io/v1`.

mod check;
mod common;
mod crd;
mod job;
mod job_check;
mod job_status;
pub mod serve_config;
mod spec;
mod status;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ApiResource;
use serde_json::Value;

pub use check::{MAX_GROUPS, check_cluster, check_service, initializing_timeout};
pub use common::RayStatus;
pub use crd::{cluster_crd, job_crd, openapi_schema, service_crd};
pub use job::*;
pub use job_check::{check_job, is_submission_id};
pub use job_status::*;
pub use spec::*;
pub use status::*;

pub const API_VERSION: &str = "ray.io/v1";
pub const AUTOSCALER_CONTAINER: &str = "autoscaler";
pub const SUBMITTER_CONTAINER: &str = "ray-job-submitter";
/// The role of a RayJob's submitter pods.
pub const SUBMITTER_ROLE: &str = "submitter";
/// The role of a RayJob's attempts, and of the logs of its entrypoint.
pub const DRIVER_ROLE: &str = "driver";

/// On a cluster or a job that Slipway runs: the format version of its other annotations.
pub const FORMAT_ANNOTATION: &str = "slipway.dev/format";
/// On a cluster that Slipway runs: how its nodes authenticate, unless its spec says.
pub const AUTH_ANNOTATION: &str = "slipway.dev/auth";
/// On a cluster that Slipway runs: the name of its latest head pod.
pub const HEAD_ANNOTATION: &str = "slipway.dev/head";
/// Keeps a deleted cluster until its keys are removed from Redis. KubeRay uses the same name.
pub const REDIS_FINALIZER: &str = "ray.io/gcs-ft-redis-cleanup-finalizer";
/// Keeps a deleted job until Ray has stopped it. KubeRay uses the same name.
pub const JOB_FINALIZER: &str = "ray.io/rayjob-finalizer";

pub fn service_resource() -> ApiResource {
    ApiResource::erase::<RayService>(&())
}

pub fn cluster_resource() -> ApiResource {
    ApiResource::erase::<RayCluster>(&())
}

pub fn job_resource() -> ApiResource {
    ApiResource::erase::<RayJob>(&())
}

/// How many characters follow `<owner>-` in the name of a service's or a job's cluster.
pub const CLUSTER_SUFFIX_LENGTH: usize = 5;

/// Whether `cluster` has the form of the names that the service gives its clusters.
pub fn is_cluster_of(service: &str, cluster: &str) -> bool {
    cluster
        .rsplit_once('-')
        .is_some_and(|(stem, suffix)| stem == service && suffix.len() == CLUSTER_SUFFIX_LENGTH)
}

/// The RayService or RayJob that a cluster with these owners is a part of.
pub fn controlling_work(owners: &[OwnerReference]) -> Option<&OwnerReference> {
    let owner = owners.iter().find(|owner| owner.controller == Some(true))?;
    let is_work = [RayServiceStatus::KIND, RayJobStatus::KIND].contains(&&*owner.kind);
    (is_work && owner.api_version.starts_with("ray.io/")).then_some(owner)
}

/// Whether this is a valid name for a pod, a Secret or a cluster, and so is safe in a URL's path.
pub fn is_object_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 253
        && name.starts_with(is_plain)
        && name.chars().all(|c| is_plain(c) || "-.".contains(c))
}

/// The JSON pointers, within a cluster's spec, of the fields that may hold a Redis password.
pub fn password_pointers(cluster_spec: &Value) -> impl Iterator<Item = String> + use<> {
    let groups = 0..cluster_spec["workerGroupSpecs"].as_array().map_or(0, Vec::len);
    (groups.map(|index| format!("workerGroupSpecs/{index}")))
        .chain(["headGroupSpec".to_owned()])
        .map(|group| format!("/{group}/rayStartParams/redis-password"))
        .chain(["/gcsFaultToleranceOptions/redisPassword/value".to_owned()])
}

/// The major and minor number of a version of Ray, such as `2.61.0-py312`.
pub fn version(text: &str) -> Option<(u32, u32)> {
    let mut parts = text.split('.').map(str::parse);
    parts.next()?.ok().zip(parts.next()?.ok())
}

/// Labels on the objects that the Ray reconcilers create. Ray's autoscaler and users' selectors
/// rely on them.
pub mod label {
    pub const CLUSTER: &str = "ray.io/cluster";
    pub const NODE_TYPE: &str = "ray.io/node-type";
    pub const GROUP: &str = "ray.io/group";
    pub const IS_NODE: &str = "ray.io/is-ray-node";
    pub const IDENTIFIER: &str = "ray.io/identifier";
    /// On a pod, `true` puts it behind the serve Service.
    pub const SERVE: &str = "ray.io/serve";
    pub const REPLICA_INDEX: &str = "ray.io/worker-group-replica-index";
    pub const REPLICA_NAME: &str = "ray.io/worker-group-replica-name";
    pub const HOST_INDEX: &str = "ray.io/replica-host-index";
    pub const ORIGIN_NAME: &str = "ray.io/originated-from-cr-name";
    pub const ORIGIN_KIND: &str = "ray.io/originated-from-crd";
    pub const SUBMISSION_MODE: &str = "ray.io/job-submission-mode";
    /// On every pod of a RayJob, whichever object owns the pod.
    pub const JOB_UID: &str = "slipway.dev/ray-job-uid";
    /// On a RayJob's submitter pods.
    pub const SUBMITTER: &str = "slipway.dev/ray-submitter";
    /// The value of [`GROUP`] on the head.
    pub const HEAD_GROUP: &str = "headgroup";
    /// The value of [`NODE_TYPE`] on the pod that removes a cluster's keys from Redis.
    pub const CLEANUP: &str = "redis-cleanup";
}

/// Annotations that users set.
pub mod annotation {
    pub const INITIALIZING_TIMEOUT: &str = "ray.io/initializing-timeout";
    pub const OVERWRITE_COMMAND: &str = "ray.io/overwrite-container-cmd";
    /// `"true"` gives a cluster a Service for Serve's ports.
    pub const SERVE_SERVICE: &str = "ray.io/enable-serve-service";
    /// The older way to ask for GCS fault tolerance.
    pub const FAULT_TOLERANT: &str = "ray.io/ft-enabled";
    pub const STORAGE_NAMESPACE: &str = "ray.io/external-storage-namespace";
    /// `"true"` leaves a deleted cluster's keys in Redis.
    pub const KEEP_REDIS_KEYS: &str = "slipway.dev/keep-redis-keys";
}

#[cfg(test)]
mod tests;
