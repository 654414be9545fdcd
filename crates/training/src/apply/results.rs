//! What came of a plan's actions: a few Events, and what the next plan must know.

use jiff::Timestamp;
use slipway_frameworks::ExtraKind;
use slipway_reconcile::{ApiError, KubeEvent};

use crate::memory::{Heartbeat, KillCheck, Memory, ObjectId, PodWarning, Refusal, RefusalKind};
use crate::plan::Target;

/// Past this many objects, one Event gives their number.
const MAX_NAMED: usize = 5;

#[derive(Debug)]
pub(super) enum ActionResult {
    Nothing,
    Created(ObjectId),
    Updated(ObjectId),
    /// It exists, or a dry run admitted it.
    Confirmed(ObjectId),
    /// It exists and is the job's, but the watch had not shown it.
    AlreadyExists(ObjectId),
    Refused(ObjectId, RefusalKind, String),
    Deleted(Target, String),
    WarningRead(PodWarning),
    KillsRead(Vec<(String, KillCheck)>),
    /// For the crash that was first seen then: each node, when it was read, and its Lease.
    HeartbeatsRead(Timestamp, Vec<(String, Timestamp, Option<Heartbeat>)>),
}

#[derive(Default)]
pub(super) struct ActionResults {
    done: Vec<ActionResult>,
    first_error: Option<ApiError>,
}

impl Extend<Result<ActionResult, ApiError>> for ActionResults {
    fn extend<I: IntoIterator<Item = Result<ActionResult, ApiError>>>(&mut self, results: I) {
        for result in results {
            match result {
                Ok(done) => self.done.push(done),
                Err(error) => drop(self.first_error.get_or_insert(error)),
            }
        }
    }
}

impl ActionResults {
    pub fn events(&self) -> Vec<KubeEvent> {
        let mut groups = std::collections::BTreeMap::<_, Vec<&str>>::new();
        for done in &self.done {
            let (group, name) = match done {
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

    /// Fails if any action went unanswered, after keeping what the others found.
    pub fn remember(self, memory: &mut Memory) -> Result<(), ApiError> {
        let mut refusals = Vec::new();
        for done in self.done {
            match done {
                ActionResult::Created(id) | ActionResult::Updated(id) => {
                    drop(memory.refusals.remove(&id))
                }
                ActionResult::Confirmed(id) => {
                    memory.refusals.remove(&id);
                    memory.confirmed.insert(id);
                }
                ActionResult::AlreadyExists(id) => {
                    refusals.push((
                        id,
                        RefusalKind::Transient,
                        "it exists, but the watch has not shown it".to_owned(),
                    ));
                }
                ActionResult::Refused(id, cause, message) => refusals.push((id, cause, message)),
                ActionResult::WarningRead(pod_warning) => memory.pod_warning = Some(pod_warning),
                ActionResult::KillsRead(checks) => memory.kills.extend(checks),
                ActionResult::HeartbeatsRead(since, reads) => {
                    for (node, read_at, heartbeat) in reads {
                        memory.leases.note(since, node, read_at, heartbeat);
                    }
                }
                ActionResult::Deleted(Target::Extra(ExtraKind::POD), _) => {
                    memory.extra_pod_restarts += 1
                }
                ActionResult::Nothing | ActionResult::Deleted(..) => {}
            }
        }
        memory.refused_passes += u32::from(!refusals.is_empty());
        let (at, jitter) = (Timestamp::now(), 0.5 + fastrand::f64() / 2.0);
        for (id, cause, message) in refusals {
            memory.refusals.insert(id, Refusal { cause, message, at, jitter });
        }
        self.first_error.map_or(Ok(()), Err)
    }
}
