//! A job's run policy, independent of its API group.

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

/// What restarts when one replica must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartScope {
    Replica,
    Job,
}

#[derive(Clone, Debug, Default)]
pub struct RunPolicy {
    pub clean_pods: CleanPodPolicy,
    /// The manifest itself says `cleanPodPolicy: None`, so pods may outlive the job.
    pub leaves_pods_running: bool,
    pub time_to_live: Option<SignedDuration>,
    pub deadline: Option<SignedDuration>,
    pub backoff_limit: Option<u32>,
    pub suspend: bool,
    /// Another controller owns the job, and Slipway must write nothing.
    pub managed_elsewhere: bool,
    /// `None` leaves it to the framework.
    pub restart_scope: Option<RestartScope>,
    pub force_replace_after: Option<SignedDuration>,
    pub sidecar_grace: SignedDuration,
    /// How long pods may go on after the job has ended. `None` leaves it to each role.
    pub finish_grace: Option<SignedDuration>,
    pub stall_timeout: Option<SignedDuration>,
    pub restart_on_stall: bool,
    pub scheduling: Scheduling,
}

impl RunPolicy {
    /// An explicit `restart-scope: job` enables retries even under `restartPolicy: Never`.
    pub fn retries_under_never(&self) -> bool {
        self.restart_scope == Some(RestartScope::Job)
    }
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
