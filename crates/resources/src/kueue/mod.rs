//! Kueue's names, as manifests that were written for it use them.

pub mod import;

pub const GROUP: &str = "kueue.x-k8s.io";

/// The `managedBy` of work that runs in another cluster.
pub const MULTIKUEUE: &str = "kueue.x-k8s.io/multikueue";
/// Slipway's mark on work whose suspension it lifts once a queue covers it and no Kueue runs.
pub const RESUME_ANNOTATION: &str = "slipway.dev/resume-when-queued";

pub mod label {
    pub const QUEUE: &str = crate::queue::KUEUE_LABEL;
    pub const PRIORITY_CLASS: &str = "kueue.x-k8s.io/priority-class";
    pub const MAX_EXEC_TIME: &str = "kueue.x-k8s.io/max-exec-time-seconds";
    pub const MANAGED: &str = "kueue.x-k8s.io/managed";
    pub const POD_SET: &str = "kueue.x-k8s.io/podset";
}
