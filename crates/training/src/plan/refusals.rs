//! Objects that the API server has refused to create: what the status says, and when to retry.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::time::backoff;

use super::Action;
use super::effects::Effects;
use super::snapshot::Snapshot;
use crate::memory::{ObjectId, Refusal, RefusalKind};

const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(1);
/// For an object that the job needs.
const MAX_BACKOFF: SignedDuration = SignedDuration::from_secs(20);
/// For an object that the job can do without.
const MAX_OPTIONAL_BACKOFF: SignedDuration = SignedDuration::from_hours(1);

/// Takes `action` for an object that the job needs, unless a refusal of it is too recent.
pub(super) fn create(job: &Snapshot, id: &ObjectId, action: Action) -> Effects {
    let mut effects = explain(job, id);
    effects.actions.extend(may_create(job, id).then_some(action));
    effects
}

pub(super) fn may_create(job: &Snapshot, id: &ObjectId) -> bool {
    let refusal = job.observed.memory.refusals.get(id);
    refusal.is_none_or(|it| !is_fatal(job, it) && retry_at(job, it, MAX_BACKOFF) <= job.now)
}

/// If the object was refused, fails the job or says why it waits.
pub(super) fn explain(job: &Snapshot, id: &ObjectId) -> Effects {
    let mut effects = Effects::default();
    let Some(refusal) = job.observed.memory.refusals.get(id) else { return effects };
    let message = format!("{} {} cannot be created: {}", id.kind, id.name, refusal.message);
    if is_fatal(job, refusal) {
        effects.invalid = Some(message);
        return effects;
    }
    let reason = match refusal.cause {
        RefusalKind::QuotaExceeded(_) => Reason::QuotaExceeded,
        RefusalKind::NameTaken => Reason::NameTaken,
        RefusalKind::NotInstalled => Reason::NotInstalled,
        _ => Reason::CreateRefused,
    };
    effects.block(reason, message);
    effects.requeue_at(retry_at(job, refusal, MAX_BACKOFF));
    effects
}

/// Like [`create`], for an object that the job can do without. A refusal is only a warning.
pub(super) fn create_optional(job: &Snapshot, id: &ObjectId, action: Action) -> Effects {
    let mut effects = Effects::default();
    let prefix = format!("{} {} was not created: ", id.kind, id.name);
    let refusal = job.observed.memory.refusals.get(id);
    effects.warnings.extend(match refusal {
        Some(refusal) => Some(format!("{prefix}{}", refusal.message)),
        // After the reconciler restarts, the stored warning stays until the retry has its answer.
        // Warnings are stored as text, so the prefix is their only key.
        None => job.record().warnings.iter().find(|it| it.starts_with(&prefix)).cloned(),
    });
    let due = refusal.map_or(job.now, |it| retry_at(job, it, MAX_OPTIONAL_BACKOFF));
    effects.requeue_at(due);
    effects.actions.extend((due <= job.now).then_some(action));
    effects
}

/// An invalid object fails only a job that has never run, so that a bad edit kills nothing.
fn is_fatal(job: &Snapshot, refusal: &Refusal) -> bool {
    let record = job.record();
    let has_run = record.launched || record.transitions.iter().any(|it| it.phase == Phase::Running);
    refusal.cause == RefusalKind::Invalid && !has_run
}

fn retry_at(job: &Snapshot, refusal: &Refusal, cap: SignedDuration) -> Timestamp {
    let delay = backoff(FIRST_BACKOFF, cap, job.observed.memory.refused_passes);
    refusal.at + delay.mul_f64(refusal.jitter)
}
