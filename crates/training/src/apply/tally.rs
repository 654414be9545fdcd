//! What came of a plan's actions: a few Events, and what the next plan must know.

use jiff::Timestamp;
use slipway_frameworks::ExtraKind;
use slipway_reconcile::{ApiError, KubeEvent};

use crate::memory::{Cause, Clue, Heartbeat, KillCheck, Memory, ObjectId, Refusal};
use crate::plan::Target;

/// Past this many objects, one Event gives their number.
const MAX_NAMED: usize = 5;

#[derive(Debug)]
pub(super) enum Done {
    Nothing,
    Created(ObjectId),
    Updated(ObjectId),
    /// It exists, or a dry run admitted it.
    Confirmed(ObjectId),
    /// It exists and is the job's, but the watch had not shown it.
    Unseen(ObjectId),
    Refused(ObjectId, Cause, String),
    Deleted(Target, String),
    Inquired(Clue),
    KillsRead(Vec<(String, KillCheck)>),
    /// For the crash that was first seen then: each node, when it was read, and its Lease.
    HeartbeatsRead(Timestamp, Vec<(String, Timestamp, Option<Heartbeat>)>),
}

#[derive(Default)]
pub(super) struct Tally {
    done: Vec<Done>,
    first_error: Option<ApiError>,
}

impl Extend<Result<Done, ApiError>> for Tally {
    fn extend<I: IntoIterator<Item = Result<Done, ApiError>>>(&mut self, results: I) {
        for result in results {
            match result {
                Ok(done) => self.done.push(done),
                Err(error) => drop(self.first_error.get_or_insert(error)),
            }
        }
    }
}

impl Tally {
    pub fn events(&self) -> Vec<KubeEvent> {
        let mut groups = std::collections::BTreeMap::<_, Vec<&str>>::new();
        for done in &self.done {
            let (group, name) = match done {
                Done::Created(id) => (("Create", id.kind), &id.name),
                Done::Deleted(Target::Pod | Target::PodByForce, name) => (("Delete", "Pod"), name),
                Done::Deleted(Target::Service, name) => (("Delete", "Service"), name),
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
                Done::Created(id) | Done::Updated(id) => drop(memory.refusals.remove(&id)),
                Done::Confirmed(id) => {
                    memory.refusals.remove(&id);
                    memory.confirmed.insert(id);
                }
                Done::Unseen(id) => {
                    refusals.push((
                        id,
                        Cause::Passing,
                        "it exists, but the watch has not shown it".to_owned(),
                    ));
                }
                Done::Refused(id, cause, message) => refusals.push((id, cause, message)),
                Done::Inquired(clue) => memory.clue = Some(clue),
                Done::KillsRead(checks) => memory.kills.extend(checks),
                Done::HeartbeatsRead(since, reads) => {
                    for (node, read_at, heartbeat) in reads {
                        memory.pulses.note(since, node, read_at, heartbeat);
                    }
                }
                Done::Deleted(Target::Extra(ExtraKind::POD), _) => memory.revivals += 1,
                Done::Nothing | Done::Deleted(..) => {}
            }
        }
        memory.setbacks += u32::from(!refusals.is_empty());
        let (at, jitter) = (Timestamp::now(), 0.5 + fastrand::f64() / 2.0);
        for (id, cause, message) in refusals {
            memory.refusals.insert(id, Refusal { cause, message, at, jitter });
        }
        self.first_error.map_or(Ok(()), Err)
    }
}
