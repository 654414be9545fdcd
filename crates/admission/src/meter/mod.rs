//! The meter: each pod is charged for what it requests, from when it is bound to a node until it
//! has finished or is gone. Nothing here does I/O or reads a clock.
//!
//! The [`Meter`] turns pods' events into [`Reading`]s, and needs nothing from Postgres to do so.
//! The [`Books`] turn those into charges, once the ledger can say under which grants the pods ran.

mod books;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use slipway_messages::internal::Identity;
use slipway_resources::demand::Resources;
use slipway_store::{Charge, Checkpoint};
use slipway_workloads::{PodEvent, Resume, TrackedPod};

pub use self::books::{Books, Surroundings};
use crate::cache::sanitize;

/// While Postgres is away, no span begins once this many readings wait.
const MAX_READINGS: usize = 50_000;
/// Pods' own times are rounded down to this.
const PRECISION: SignedDuration = SignedDuration::from_secs(1);
/// A longer gap between calls of [`Meter::tick`] means that the process was paused.
const LONGEST_GAP: SignedDuration = SignedDuration::from_secs(1);
/// How long the events that have piled up during a pause, an outage or a restart take to arrive.
const CATCH_UP: SignedDuration = SignedDuration::from_secs(2);
/// For at least this long, a replay of a finished pod's earlier states is passed over.
const FINISHED_MEMORY: SignedDuration = SignedDuration::from_mins(1);

pub enum Reading {
    Begin { pod: Arc<TrackedPod>, job: Identity, at: Timestamp },
    End { pod_uid: String, at: Timestamp },
}

/// Readings in order, and where the meter stood after the last of them.
pub struct Batch {
    pub readings: Vec<Reading>,
    pub checkpoint: Checkpoint,
    /// When it was taken, unless the meter was catching up then.
    pub current_at: Option<Timestamp>,
}

/// A pod with an open span, as it was last seen.
struct Open {
    requests: Resources,
    written_at: Option<Timestamp>,
    /// `None` until this meter has seen it.
    version: Option<u64>,
}

impl Open {
    fn new(requests: Resources) -> Self {
        Self { requests, written_at: None, version: None }
    }
}

pub struct Meter {
    /// By the pod's UID.
    running: HashMap<String, Open>,
    /// The pods that have finished since `forgot_at`, and in the period before.
    finished: [HashSet<String>; 2],
    forgot_at: Timestamp,
    readings: Vec<Reading>,
    checkpoint: Checkpoint,
    /// When the watch last made progress, which proves nothing while it catches up.
    progress_at: Option<Timestamp>,
    /// The latest time that its progress has vouched for.
    progress_as_of: Option<Timestamp>,
    /// Up to when every change has been seen, unless the watch lags.
    watched_until: Option<Timestamp>,
    awake_at: Timestamp,
    /// `None` until the pods have been listed.
    caught_up_at: Option<Timestamp>,
    skipped: u64,
}

impl Meter {
    /// Goes on from what Postgres has. Returns where the watch of pods must resume, too.
    pub fn resume(checkpoint: Checkpoint, open: &[Charge], now: Timestamp) -> (Self, Resume) {
        let resume = Resume {
            versions: checkpoint.position.clone(),
            seen_at: checkpoint.seen_at,
            pods: open.iter().map(|it| (it.pod_uid.clone(), it.job.namespace.clone())).collect(),
            ..Resume::default()
        };
        let reopen = |it: &Charge| Open::new(it.resources.clone());
        let meter = Self {
            running: open.iter().map(|it| (it.pod_uid.clone(), reopen(it))).collect(),
            finished: Default::default(),
            forgot_at: now,
            readings: Vec::new(),
            watched_until: checkpoint.seen_at,
            checkpoint,
            progress_at: None,
            progress_as_of: None,
            awake_at: now,
            caught_up_at: None,
            skipped: 0,
        };
        (meter, resume)
    }

    /// Must be called several times a second.
    pub fn tick(&mut self, now: Timestamp) {
        if now.duration_since(self.awake_at) > LONGEST_GAP {
            self.catch_up(now);
        }
        self.awake_at = self.awake_at.max(now);
        if now.duration_since(self.forgot_at) > FINISHED_MEMORY {
            self.finished[1] = std::mem::take(&mut self.finished[0]);
            self.forgot_at = now;
        }
        if self.is_current(now) {
            self.checkpoint.seen_at = self.checkpoint.seen_at.max(self.progress_as_of);
            self.watched_until = self.watched_until.max(self.progress_at);
        }
    }

    /// Sets the namespaces that a queue covers.
    pub fn cover(&mut self, namespaces: Vec<String>, now: Timestamp) {
        let old = &self.checkpoint.covered;
        let since = |name: String| {
            let since = old.get(&name).copied().unwrap_or(now);
            (name, since)
        };
        self.checkpoint.covered = BTreeMap::from_iter(namespaces.into_iter().map(since)).into();
    }

    pub fn observe(&mut self, event: &PodEvent, job_of: impl Fn(&TrackedPod) -> Identity) {
        match event {
            PodEvent::Changed { pod, seen_at } | PodEvent::Gone { pod, seen_at } => {
                let seen_at = in_milliseconds(*seen_at);
                self.tick(seen_at);
                if self.finished.iter().any(|pods| pods.contains(&pod.meta.uid)) {
                    return;
                }
                self.finished[0].extend(pod.ending.map(|_| pod.meta.uid.clone()));
                let has_ended = pod.ending.is_some() || matches!(event, PodEvent::Gone { .. });
                // First, since it asks whether the pod had a span before this event.
                let ended_at = has_ended.then(|| self.end_of(pod, seen_at));
                self.observe_pod(pod, seen_at, job_of);
                if let Some(ended_at) = ended_at {
                    self.end(&pod.meta.uid, ended_at);
                } else if let Some(open) = self.running.get_mut(&pod.meta.uid) {
                    open.written_at = pod.written_at;
                    open.version = Some(pod.meta.version);
                }
            }
            PodEvent::Missing { uid } => self.end(uid, self.seen_at()),
            PodEvent::Gap { .. } | PodEvent::NodeUsage { .. } => {}
            PodEvent::Listed => self.caught_up_at = Some(self.awake_at + CATCH_UP),
            PodEvent::Resumed { seen_at } => self.catch_up(*seen_at),
            PodEvent::Progress { scope, version, seen_at, as_of } => {
                let seen_at = in_milliseconds(*seen_at);
                self.checkpoint.position.insert(scope.clone(), *version);
                self.progress_at = Some(seen_at);
                self.progress_as_of = self.progress_as_of.max(Some(in_milliseconds(*as_of)));
                // With no earlier time, there is nothing that a late event could contradict.
                self.checkpoint.seen_at.get_or_insert(seen_at);
                self.watched_until.get_or_insert(seen_at);
                self.tick(seen_at);
            }
        }
    }

    pub fn take_batch(&mut self, now: Timestamp) -> Batch {
        self.tick(now);
        Batch {
            readings: std::mem::take(&mut self.readings),
            checkpoint: self.checkpoint.clone(),
            current_at: self.is_current(now).then_some(now),
        }
    }

    /// Up to when every change to a pod is known to have been seen.
    pub fn seen_at(&self) -> Timestamp {
        self.checkpoint.seen_at.unwrap_or_default()
    }

    /// How many spans have not begun since the last call, for lack of room.
    pub fn take_skipped(&mut self) -> u64 {
        std::mem::take(&mut self.skipped)
    }

    fn catch_up(&mut self, now: Timestamp) {
        self.caught_up_at = self.caught_up_at.map(|_| now + CATCH_UP);
    }

    fn is_current(&self, now: Timestamp) -> bool {
        self.caught_up_at.is_some_and(|at| at <= now)
    }

    fn observe_pod(
        &mut self,
        pod: &Arc<TrackedPod>,
        seen_at: Timestamp,
        job_of: impl Fn(&TrackedPod) -> Identity,
    ) {
        let Some(scheduled_at) = pod.scheduled_at else { return };
        let requests = sanitize::of_pod(pod.requests.clone());
        let at = match self.running.get(&pod.meta.uid) {
            None => self.start_of(pod, scheduled_at, seen_at),
            // What cannot be read, or is being taken apart, says nothing about the pod's size.
            Some(_)
                if pod.ending.is_some() || pod.meta.deleting || pod.meta.unreadable.is_some() =>
            {
                return;
            }
            Some(held) if held.requests == requests => return,
            Some(held) => {
                // A shared device may pass to a pod that has not been written for long.
                let was_written = held.version.is_some_and(|before| before < pod.meta.version);
                let at = match pod.modified_at.filter(|_| was_written) {
                    Some(stamp) => when(stamp, seen_at).max(self.seen_at()),
                    None => seen_at.max(self.watched_until.unwrap_or_default()),
                };
                self.end(&pod.meta.uid, at);
                at
            }
        };
        if self.readings.len() >= MAX_READINGS {
            self.skipped += 1;
            return;
        }
        self.running.insert(pod.meta.uid.clone(), Open::new(requests));
        self.readings.push(Reading::Begin { pod: pod.clone(), job: job_of(pod), at });
    }

    fn end(&mut self, pod_uid: &str, at: Timestamp) {
        if let Some((pod_uid, _)) = self.running.remove_entry(pod_uid) {
            self.readings.push(Reading::End { pod_uid, at });
        }
    }

    fn start_of(&self, pod: &TrackedPod, scheduled_at: Timestamp, seen_at: Timestamp) -> Timestamp {
        let Checkpoint { since, covered, .. } = &self.checkpoint;
        let bound_at = when(scheduled_at, seen_at).max(since.unwrap_or_default());
        if pod.ancestry.is_ours {
            return bound_at;
        }
        // The watch has passed over this pod before, so it has only now come under a queue.
        let watched_until = self.watched_until.unwrap_or(seen_at);
        if pod.has_started && watched_until.duration_since(scheduled_at) > CATCH_UP + PRECISION {
            return seen_at;
        }
        bound_at.max(covered.get(&pod.namespace).copied().unwrap_or(seen_at))
    }

    fn end_of(&self, pod: &TrackedPod, seen_at: Timestamp) -> Timestamp {
        // A watch can be late with no sign of it, so the pod's own time goes before ours. A pod
        // that is removed unfinished has one too: that of the deletion that forced it.
        let stamp = if pod.ending.is_some() { pod.written_at } else { pod.deleted_at };
        // If no container ever ran, its end may change no condition, and so leave no stamp.
        let never_ran = pod.ending.is_some_and(|ending| ending.at.is_none());
        let open = self.running.get(&pod.meta.uid).filter(|_| never_ran);
        let is_current = self.is_current(seen_at);
        let end = match stamp.filter(|_| open.is_none_or(|before| before.written_at != stamp)) {
            Some(stamp) if open.is_some() && !is_current => {
                when(stamp, seen_at).max(self.seen_at())
            }
            Some(stamp) => when(stamp, seen_at),
            None if is_current => seen_at,
            None => self.watched_until.unwrap_or_default(),
        };
        // Its last write may be long after its end, but never before.
        pod.modified_at.filter(|_| never_ran).map_or(end, |stamp| when(stamp, end))
    }
}

/// The latest that something can have happened within the second after `stamp`. Both ends of a
/// charge err the same way, by under a second, so its length is right to a second however the
/// watch lags. A prompt watch cannot be told from one that lags by less than that.
fn when(stamp: Timestamp, seen_at: Timestamp) -> Timestamp {
    // A user can write a stamp that nothing can be added to.
    seen_at.min(stamp.min(seen_at) + PRECISION)
}

/// The ledger, a job's status and an event's id all hold whole milliseconds exactly.
pub fn in_milliseconds(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}
