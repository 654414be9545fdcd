//! Upstream's conditions, kept in step with the phase. The last one is the job's `State` column.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_reconcile::KubeEvent;
use slipway_resources::kinds::{Framework, Group};
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::{Condition, JobStatus};

use super::status::{NextStatus, Wait};

const CREATED: &str = "Created";
const QUEUING: &str = "Queuing";
const RUNNING: &str = "Running";
const RESTARTING: &str = "Restarting";
const SUSPENDED: &str = "Suspended";
const SUCCEEDED: &str = "Succeeded";
const FAILED: &str = "Failed";
/// Ours. It never stands last, so the `State` column keeps to upstream's words.
const WAITING: &str = "Waiting";

pub(super) const QUOTA_REASON: &str = "QuotaExceeded";

/// The phase that the conditions give, with the condition that gives it.
pub(super) fn phase_shown(status: &JobStatus) -> Option<(Phase, &Condition)> {
    let shown = |(name, phase)| Some((phase, find(status, name).filter(|c| c.status == "True")?));
    let by_precedence = [
        (SUCCEEDED, Phase::Succeeded),
        (FAILED, Phase::Failed),
        (SUSPENDED, Phase::Suspended),
        (RESTARTING, Phase::Restarting),
        (RUNNING, Phase::Running),
    ];
    by_precedence.into_iter().find_map(shown)
}

pub(super) fn follow_phase(draft: &mut NextStatus) {
    if !is_true(draft, CREATED) {
        draft.status.conditions.retain(|condition| condition.type_ != CREATED);
        set(draft, CREATED, "True", CREATED, "The job was accepted.");
        draft.status.conditions.rotate_right(1);
        // A job that KubeDL began may lack it, and gets it long after the fact.
        if let Some(first) = draft.record.transitions.first() {
            draft.status.conditions[0].last_transition_time = Some(Time(first.time));
        }
    }
    let (phase, message) = (draft.record.phase, draft.record.message.clone());
    if phase != Phase::Suspended && is_true(draft, SUSPENDED) {
        set(draft, SUSPENDED, "False", "Resumed", "The job was resumed.");
    }
    let (name, excluded) = match phase {
        Phase::Running => (RUNNING, RESTARTING),
        Phase::Restarting => (RESTARTING, RUNNING),
        Phase::Suspended => (SUSPENDED, RESTARTING),
        Phase::Succeeded => (SUCCEEDED, FAILED),
        Phase::Failed => (FAILED, SUCCEEDED),
        Phase::Queued => {
            let is_over = |it: &Condition| [RUNNING, RESTARTING].contains(&&*it.type_);
            return draft.status.conditions.retain(|condition| !is_over(condition));
        }
        _ => return,
    };
    draft.status.conditions.retain(|condition| condition.type_ != excluded);
    if !matches!(phase, Phase::Running | Phase::Restarting) {
        stop_running(draft, phase == Phase::Suspended);
    }
    set(draft, name, "True", name, &message);
    // When KubeDL restarts, it adds these two after the `Running` of a job that it began.
    let is_early = |it: &Condition| [CREATED, QUEUING].contains(&&*it.type_);
    if draft.status.conditions.last().is_some_and(is_early) {
        draft.status.conditions.sort_by_key(|it| !is_early(it));
    }
}

pub(super) fn follow_wait(draft: &mut NextStatus, trouble: Option<&Wait>) {
    if draft.kind.group == Group::KubeDl && !draft.is_finished() {
        follow_quota(draft, trouble.filter(|wait| wait.reason == QUOTA_REASON));
    }
    let old = find(&draft.status, WAITING).cloned();
    draft.status.conditions.retain(|condition| condition.type_ != WAITING);
    let Some(Wait { reason, message, is_trouble }) = trouble else { return };
    if old.as_ref().is_none_or(|old| old.reason != *reason) {
        draft.emit(KubeEvent { warning: *is_trouble, ..KubeEvent::normal(reason, message) });
    }
    let since = old.as_ref().and_then(|old| old.last_transition_time.clone());
    let same = old.filter(|old| old.reason == *reason && old.message == *message);
    let condition = same.unwrap_or_else(|| Condition {
        last_transition_time: since.or(Some(draft.time())),
        ..new(draft, WAITING, "True", reason, message)
    });
    let conditions = &mut draft.status.conditions;
    conditions.insert(conditions.len().saturating_sub(1), condition);
}

/// KubeDL shows a job that waits in a queue, or a new one that waits for a ResourceQuota, as queuing.
fn follow_quota(draft: &mut NextStatus, wait: Option<&Wait>) {
    if draft.record.phase == Phase::Queued {
        return set(draft, QUEUING, "True", "Enqueued", "The job waits in its queue.");
    }
    if !matches!(draft.record.phase, Phase::Pending | Phase::Starting) {
        return;
    }
    match wait {
        Some(wait) => set(draft, QUEUING, "True", "Enqueued", &wait.message),
        None if is_true(draft, QUEUING) => set(draft, QUEUING, "True", "Dequeued", "The job fits."),
        None => {}
    }
}

/// Turns `Running` and `Restarting` false where they stand.
fn stop_running(draft: &mut NextStatus, suspended: bool) {
    let (now, reason) = (draft.time(), upstream_reason(draft, SUSPENDED));
    for condition in &mut draft.status.conditions {
        if [RUNNING, RESTARTING].contains(&&*condition.type_) && condition.status == "True" {
            condition.status = "False".to_owned();
            condition.last_update_time = Some(now.clone());
            condition.last_transition_time = Some(now.clone());
            if suspended {
                condition.reason = reason.clone();
            }
        }
    }
}

/// A change of status or reason moves the condition to the end, and is worth an Event.
fn set(draft: &mut NextStatus, name: &str, status: &str, word: &str, message: &str) {
    let reason = upstream_reason(draft, word);
    let old = find(&draft.status, name).filter(|old| old.status == status);
    // A terminal condition that someone else wrote keeps their reason.
    if old.is_some_and(|old| old.reason == reason || [SUCCEEDED, FAILED].contains(&name)) {
        return;
    }
    let since = old.and_then(|old| old.last_transition_time.clone());
    let mut condition = new(draft, name, status, &reason, message);
    condition.last_transition_time = since.or(condition.last_transition_time);
    draft.status.conditions.retain(|condition| condition.type_ != name);
    draft.status.conditions.push(condition);
    let warning = [FAILED, RESTARTING].contains(&name);
    draft.emit(KubeEvent { warning, reason, message: message.to_owned() });
}

fn new(draft: &NextStatus, name: &str, status: &str, reason: &str, message: &str) -> Condition {
    Condition {
        type_: name.to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: message.to_owned(),
        last_update_time: Some(draft.time()),
        last_transition_time: Some(draft.time()),
    }
}

fn upstream_reason(draft: &NextStatus, word: &str) -> String {
    let kind = draft.kind;
    let by_replica =
        word == RESTARTING || (word == FAILED && draft.record.reason == "ReplicaFailed");
    let names_kind =
        kind.group == Group::Kubeflow || (kind.framework == Framework::Mars && by_replica);
    format!("{}{word}", if names_kind { kind.kind() } else { "Job" })
}

pub(super) fn find<'a>(status: &'a JobStatus, name: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.type_ == name)
}

fn is_true(draft: &NextStatus, name: &str) -> bool {
    find(&draft.status, name).is_some_and(|condition| condition.status == "True")
}
