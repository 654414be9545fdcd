//! The results of a plan's actions: a few Events, and what the next plan must know.

use std::collections::BTreeMap;

use jiff::Timestamp;
use slipway_frameworks::ExtraKind;
use slipway_reconcile::{ApiError, KubeEvent};

use crate::memory::{KillCheck, LeaseRead, Memory, ObjectId, PodWarning, Refusal, RefusalKind};
use crate::plan::Target;

/// For more objects than this, an Event gives their number and not their names.
const MAX_NAMED: usize = 5;

#[derive(Debug)]
pub(super) enum ActionResult {
    Nothing,
    Created(ObjectId),
    Updated(ObjectId),
    /// It exists, or a dry run admitted it.
    Confirmed(ObjectId),
    /// It exists and is the job's, but the watch had not shown it.
    NotInCache(ObjectId),
    Refused(ObjectId, RefusalKind, String),
    Deleted(Target, String),
    WarningRead(PodWarning),
    KillsRead(Vec<(String, KillCheck)>),
    /// For the crash that was first seen at this time, by node name.
    HeartbeatsRead(Timestamp, Vec<(String, LeaseRead)>),
}

/// An error means that the action got no response, or one that no plan can act on.
pub(super) type Answer = Result<ActionResult, ApiError>;

/// One Event for each kind of object that was created or deleted.
pub(super) fn events(answers: &[Answer]) -> Vec<KubeEvent> {
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for result in answers.iter().flatten() {
        let (group, name) = match result {
            ActionResult::Created(id) => (("Create", id.kind), &id.name),
            ActionResult::Deleted(Target::Pod | Target::PodByForce, name) => {
                (("Delete", "Pod"), name)
            }
            ActionResult::Deleted(Target::Service, name) => (("Delete", "Service"), name),
            _ => continue,
        };
        groups.entry(group).or_default().push(name);
    }
    let events = groups.into_iter().map(|((verb, kind), mut names)| {
        names.sort_unstable();
        let noun = kind.to_ascii_lowercase();
        let message = match names.len() {
            1 => format!("{verb}d {noun}: {}", names[0]),
            2..=MAX_NAMED => format!("{verb}d {noun}s: {}", names.join(", ")),
            count => format!("{verb}d {count} {noun}s"),
        };
        KubeEvent::normal(format!("Successful{verb}{kind}"), message)
    });
    events.collect()
}

/// Stores all results, and then returns the first error.
pub(super) fn remember(answers: Vec<Answer>, memory: &mut Memory) -> Result<(), ApiError> {
    let mut outcome = Ok(());
    let mut refusals = Vec::new();
    for answer in answers {
        match answer {
            Err(error) => outcome = outcome.and(Err(error)),
            Ok(ActionResult::Created(id) | ActionResult::Updated(id)) => {
                memory.refusals.remove(&id);
            }
            Ok(ActionResult::Confirmed(id)) => {
                memory.refusals.remove(&id);
                memory.confirmed.insert(id);
            }
            Ok(ActionResult::NotInCache(id)) => {
                let message = "it exists, but the watch has not shown it".to_owned();
                refusals.push((id, RefusalKind::Transient, message));
            }
            Ok(ActionResult::Refused(id, cause, message)) => refusals.push((id, cause, message)),
            Ok(ActionResult::WarningRead(warning)) => memory.pod_warning = Some(warning),
            Ok(ActionResult::KillsRead(checks)) => memory.kills.extend(checks),
            Ok(ActionResult::HeartbeatsRead(since, reads)) => memory.leases.record(since, reads),
            Ok(ActionResult::Deleted(target, _)) => {
                memory.extra_pod_restarts += u32::from(target == Target::Extra(ExtraKind::POD));
            }
            Ok(ActionResult::Nothing) => {}
        }
    }
    memory.refused_passes += u32::from(!refusals.is_empty());
    let at = Timestamp::now();
    let jitter = 0.5 + fastrand::f64() / 2.0;
    for (id, cause, message) in refusals {
        memory.refusals.insert(id, Refusal { cause, message, at, jitter });
    }
    outcome
}
