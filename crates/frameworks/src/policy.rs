//! How a job is run, whichever group spelled it.

use jiff::SignedDuration;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartPolicy {
    Always,
    OnFailure,
    Never,
    /// Runs the replica again if the exit code says that it was killed.
    ExitCode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CleanPodPolicy {
    All,
    Running,
    #[default]
    None,
}

#[derive(Clone, Debug, Default)]
pub struct RunPolicy {
    pub clean_pods: CleanPodPolicy,
    pub time_to_live: Option<SignedDuration>,
    pub deadline: Option<SignedDuration>,
    pub backoff_limit: Option<u32>,
    pub suspend: bool,
    /// Another controller owns the job, and Slipway must write nothing.
    pub managed_elsewhere: bool,
    /// One replica's failure restarts them all.
    pub restart_whole: bool,
    pub force_replace_after: Option<SignedDuration>,
    pub sidecar_grace: SignedDuration,
    pub stall_timeout: Option<SignedDuration>,
    pub restart_on_stall: bool,
    pub scheduling: Scheduling,
}

#[derive(Clone, Debug, Default)]
pub struct Scheduling {
    pub queue: Option<String>,
    pub priority: Option<i32>,
    pub priority_class: Option<String>,
    pub min_available: Option<u32>,
    pub min_resources: Option<Value>,
    pub timeout_seconds: Option<u32>,
}
