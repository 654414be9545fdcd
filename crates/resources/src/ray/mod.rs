//! RayService and RayCluster, of `ray.io/v1`.

mod check;
mod crd;
pub mod serve_config;
mod spec;
mod status;

use kube::core::ApiResource;

pub use check::{MAX_GROUPS, check, check_cluster, check_service, initializing_timeout};
pub(crate) use crd::crds;
pub use spec::*;
pub use status::*;

pub const API_VERSION: &str = "ray.io/v1";

pub fn service_resource() -> ApiResource {
    ApiResource::erase::<RayService>(&())
}

pub fn cluster_resource() -> ApiResource {
    ApiResource::erase::<RayCluster>(&())
}

/// How many characters follow `<service>-` in the name of a service's cluster.
pub const CLUSTER_SUFFIX_LENGTH: usize = 5;

/// Whether the service could have named the cluster.
pub fn is_cluster_of(service: &str, cluster: &str) -> bool {
    cluster
        .rsplit_once('-')
        .is_some_and(|(stem, suffix)| stem == service && suffix.len() == CLUSTER_SUFFIX_LENGTH)
}

/// Labels on what Ray's reconcilers make. Ray's autoscaler and users' selectors rely on them.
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
    /// The value of [`GROUP`] on the head.
    pub const HEAD_GROUP: &str = "headgroup";
}

/// Annotations that users set.
pub mod annotation {
    pub const INITIALIZING_TIMEOUT: &str = "ray.io/initializing-timeout";
    pub const OVERWRITE_COMMAND: &str = "ray.io/overwrite-container-cmd";
    /// The older way to ask for GCS fault tolerance.
    pub const FAULT_TOLERANT: &str = "ray.io/ft-enabled";
    pub const STORAGE_NAMESPACE: &str = "ray.io/external-storage-namespace";
}

#[cfg(test)]
mod tests;
