//! Upstream's conditions, kept in step with the phase. The last one is the job's `State` column.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;
use slipway_reconcile::KubeEvent;
use slipway_resources::kinds::{Framework, Group, JobKind};
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::status::{Condition, JobRecord};

use super::effects::Wait;

const CREATED: &str = "Created";
const QUEUING: &str = "Queuing";
pub(super) const RUNNING: &str = "Running";
const RESTARTING: &str = "Restarting";
pub(super) const SUSPENDED: &str = "Suspended";
const SUCCEEDED: &str = "Succeeded";
/// A TrainJob's word for `Succeeded`.
const COMPLETE: &str = "Complete";
const FAILED: &str = "Failed";
/// Slipway's own. It is never last, so that the `State` column shows only upstream's types.
const WAITING: &str = "Waiting";

/// The phase that the conditions show, with the condition that shows it.
pub(super) fn phase_shown(list: &[Condition]) -> Option<(Phase, &Condition)> {
    let by_precedence = [
        (SUCCEEDED, Phase::Succeeded),
        (COMPLETE, Phase::Succeeded),
        (FAILED, Phase::Failed),
        (SUSPENDED, Phase::Suspended),
        (RESTARTING, Phase::Restarting),
        (RUNNING, Phase::Running),
    ];
    by_precedence.into_iter().find_map(|(name, phase)| Some((phase, find(list, name, "True")?)))
}

pub(super) fn find<'a>(list: &'a [Condition], name: &str, status: &str) -> Option<&'a Condition> {
    list.iter().find(|it| it.type_ == name).filter(|it| it.status == status)
}

/// Edits a job's conditions, and adds an Event for each change.
pub(super) struct Conditions<'a> {
    pub kind: &'static JobKind,
    pub record: &'a JobRecord,
    pub list: &'a mut Vec<Condition>,
    pub events: &'a mut Vec<KubeEvent>,
    pub now: Time,
}

impl Conditions<'_> {
    pub fn sync_with_phase(&mut self) {
        if self.kind.group == Group::Trainer {
            return self.sync_train_job();
        }
        let JobRecord { phase, message, transitions, .. } = self.record;
        if !self.is_true(CREATED) {
            self.set(CREATED, "True", CREATED, "The job was accepted.");
            self.list.rotate_right(1);
            // A job that KubeDL started may lack it, and so get it long after its creation.
            if let Some(first) = transitions.first() {
                self.list[0].last_transition_time = Some(Time(first.time));
            }
        }
        if *phase != Phase::Suspended && self.is_true(SUSPENDED) {
            self.set(SUSPENDED, "False", "Resumed", "The job was resumed.");
        }
        let (name, excluded) = match phase {
            Phase::Running => (RUNNING, RESTARTING),
            Phase::Restarting => (RESTARTING, RUNNING),
            Phase::Suspended => (SUSPENDED, RESTARTING),
            Phase::Succeeded => (SUCCEEDED, FAILED),
            Phase::Failed => (FAILED, SUCCEEDED),
            Phase::Queued => return self.remove(&[RUNNING, RESTARTING]),
            _ => return,
        };
        self.remove(&[excluded]);
        if !matches!(phase, Phase::Running | Phase::Restarting) {
            self.clear_running();
        }
        self.set(name, "True", name, message);
        // When KubeDL restarts, it appends these two after the `Running` of a job that it started.
        let is_early = |it: &Condition| [CREATED, QUEUING].contains(&&*it.type_);
        if self.list.last().is_some_and(is_early) {
            self.list.sort_by_key(|it| !is_early(it));
        }
    }

    /// Kubeflow's SDK takes a TrainJob for running only while it has no condition at all.
    fn sync_train_job(&mut self) {
        let JobRecord { phase, reason, message, runtime, .. } = self.record;
        if *phase != Phase::Suspended && self.is_true(SUSPENDED) {
            self.events.push(KubeEvent::normal(Reason::Resumed, "The job was resumed."));
        }
        self.list.retain(|it| it.type_ != SUSPENDED || *phase == Phase::Suspended);
        let restarts = || {
            let runtime: Value = serde_json::from_str(runtime.as_ref()?).ok()?;
            runtime["template"]["spec"]["failurePolicy"]["maxRestarts"].as_u64()
        };
        let (name, reason) = match (phase, reason.parse()) {
            (Phase::Suspended, _) => (SUSPENDED, SUSPENDED),
            (Phase::Succeeded, _) => (COMPLETE, "AllJobsCompleted"),
            (Phase::Failed, Ok(Reason::BackoffLimitExceeded)) if restarts() > Some(0) => {
                (FAILED, "ReachedMaxRestarts")
            }
            (Phase::Failed, Ok(Reason::BackoffLimitExceeded | Reason::ReplicaFailed)) => {
                (FAILED, "FailedJobs")
            }
            (Phase::Failed, _) => (FAILED, &**reason),
            _ => return,
        };
        self.set(name, "True", reason, message);
    }

    pub fn show_wait(&mut self, wait: Option<&Wait>) {
        if self.kind.group == Group::Trainer {
            let new = wait.filter(|wait| wait.reason != self.record.reason);
            return self.events.extend(new.map(Wait::event));
        }
        if self.kind.group == Group::KubeDl {
            self.sync_queuing(wait.filter(|wait| wait.reason == Reason::QuotaExceeded));
        }
        let old = self.list.iter().find(|it| it.type_ == WAITING).cloned();
        self.remove(&[WAITING]);
        let Some(wait @ Wait { reason, message, .. }) = wait else { return };
        if old.as_ref().is_none_or(|old| old.reason != *reason) {
            self.events.push(wait.event());
        }
        let condition = match old {
            Some(old) if old.reason == *reason && old.message == *message => old,
            old => self.updated(old.as_ref(), WAITING, "True", reason, message),
        };
        self.list.insert(self.list.len().saturating_sub(1), condition);
    }

    /// KubeDL shows `Queuing` for a queued job, and for a new one that waits for a ResourceQuota.
    fn sync_queuing(&mut self, quota_wait: Option<&Wait>) {
        let is_new = matches!(self.record.phase, Phase::Pending | Phase::Starting);
        match quota_wait {
            _ if self.record.phase == Phase::Queued => {
                self.set(QUEUING, "True", "Enqueued", "The job waits in its queue.");
            }
            Some(wait) if is_new => self.set(QUEUING, "True", "Enqueued", &wait.message),
            None if is_new && self.is_true(QUEUING) => {
                self.set(QUEUING, "True", "Dequeued", "The job fits.");
            }
            _ => {}
        }
    }

    /// Sets `Running` and `Restarting` to false, without moving them.
    fn clear_running(&mut self) {
        let reason = self.upstream_reason(SUSPENDED);
        for condition in self.list.iter_mut() {
            if [RUNNING, RESTARTING].contains(&&*condition.type_) && condition.status == "True" {
                condition.status = "False".to_owned();
                condition.last_update_time = Some(self.now.clone());
                condition.last_transition_time = Some(self.now.clone());
                if self.record.phase == Phase::Suspended {
                    condition.reason = reason.clone();
                }
            }
        }
    }

    /// A change of status or reason moves the condition to the end, and adds an Event.
    fn set(&mut self, name: &str, status: &str, reason_suffix: &str, message: &str) {
        let reason = self.upstream_reason(reason_suffix);
        let old = find(self.list, name, status);
        // A terminal condition that another client wrote keeps that client's reason.
        if old.is_some_and(|old| {
            old.reason == reason || [SUCCEEDED, COMPLETE, FAILED].contains(&name)
        }) {
            return;
        }
        let condition = self.updated(old, name, status, &reason, message);
        self.remove(&[name]);
        self.list.push(condition);
        let warning = [FAILED, RESTARTING].contains(&name);
        self.events.push(KubeEvent { warning, reason, message: message.to_owned() });
    }

    /// A condition that keeps the transition time of `old`.
    fn updated(
        &self,
        old: Option<&Condition>,
        name: &str,
        status: &str,
        reason: &str,
        message: &str,
    ) -> Condition {
        let since = old.and_then(|old| old.last_transition_time.clone());
        Condition {
            type_: name.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            last_update_time: Some(self.now.clone()),
            last_transition_time: since.or(Some(self.now.clone())),
        }
    }

    /// Upstream's reasons start with the kind or with `Job`, as in `TFJobRunning` and `JobRunning`.
    fn upstream_reason(&self, suffix: &str) -> String {
        let by_replica = suffix == RESTARTING
            || (suffix == FAILED && self.record.reason == Reason::ReplicaFailed);
        let prefix = match self.kind.group {
            Group::Trainer => "",
            Group::KubeDl if !(self.kind.framework == Framework::Mars && by_replica) => "Job",
            _ => self.kind.kind(),
        };
        format!("{prefix}{suffix}")
    }

    fn remove(&mut self, names: &[&str]) {
        self.list.retain(|condition| !names.contains(&&*condition.type_));
    }

    fn is_true(&self, name: &str) -> bool {
        find(self.list, name, "True").is_some()
    }
}
