//! Exponential back-off before a pod or a cluster is created again.
//!
//! Each instance inherits a failure count from the one that it replaces. A crash loop therefore
//! slows down, while a large group that now and then loses an old worker is not delayed.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use slipway_resources::time;

const FIRST_DELAY: SignedDuration = SignedDuration::from_secs(10);
const MAX_DELAY: SignedDuration = SignedDuration::from_mins(5);
/// An instance that lives this long resets the failure count.
const STABLE_AFTER: SignedDuration = SignedDuration::from_mins(10);

/// A pod or a cluster that exists, and is not being deleted.
pub struct Instance<'a> {
    pub uid: &'a str,
    pub name: &'a str,
    /// A new instance replaces a deleted one of the same group.
    pub group: &'a str,
    pub created: Timestamp,
    pub has_ended: bool,
    pub problem: Option<&'a str>,
}

/// The instances of one owner, by UID. A deleted one is kept until it is replaced.
#[derive(Clone, Debug, Default)]
pub struct Backoffs(BTreeMap<String, Tracked>);

#[derive(Clone, Debug)]
struct Tracked {
    name: String,
    group: String,
    created: Timestamp,
    /// How many of its predecessors in a row ended before [`STABLE_AFTER`].
    early_ends: u32,
    backoff: Option<Backoff>,
    is_gone: bool,
}

#[derive(Clone, Debug)]
pub struct Backoff {
    pub until: Timestamp,
    pub message: String,
}

impl Backoffs {
    /// Starts a back-off for each instance that has ended or gone, and gives each new instance the
    /// failure count of the one that it replaces.
    pub fn observe(&mut self, instances: &[Instance], now: Timestamp) {
        let present = HashSet::<&str>::from_iter(instances.iter().map(|instance| instance.uid));
        for (_, tracked) in self.0.iter_mut().filter(|(uid, _)| !present.contains(uid.as_str())) {
            tracked.is_gone = true;
            tracked.end(None, now);
        }
        let is_recent = |backoff: &Backoff| now < backoff.until + STABLE_AFTER;
        self.0.retain(|_, it| !it.is_gone || it.backoff.as_ref().is_some_and(is_recent));
        let gone = self.0.iter().filter(|(_, it)| it.is_gone && it.backoff_at(now).is_none());
        let mut replaceable = Vec::from_iter(gone.map(|(uid, it)| (uid.clone(), it.group.clone())));
        for instance in instances {
            if !self.0.contains_key(instance.uid) {
                let position = replaceable.iter().position(|(_, group)| group == instance.group);
                let replaced = position
                    .and_then(|position| self.0.remove(&replaceable.swap_remove(position).0));
                let early_ends = replaced.map_or(0, |it| it.early_ends.saturating_add(1));
                self.0.insert(instance.uid.to_owned(), Tracked::new(instance, early_ends));
            }
            if let Some(tracked) = self.0.get_mut(instance.uid).filter(|_| instance.has_ended) {
                tracked.end(instance.problem, now);
            }
        }
    }

    /// Stops tracking an instance that is deleted on purpose, so that no back-off follows it.
    pub fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    pub fn is_backing_off(&self, uid: &str, now: Timestamp) -> bool {
        self.0.get(uid).and_then(|it| it.backoff_at(now)).is_some()
    }

    /// How many instances of the group are gone, and must not be replaced yet.
    pub fn count_delayed(&self, group: &str, now: Timestamp) -> usize {
        let gone = self.0.values().filter(|it| it.is_gone && it.group == group);
        gone.filter_map(|it| it.backoff_at(now)).count()
    }

    /// The back-off that ends first.
    pub fn next(&self, now: Timestamp) -> Option<&Backoff> {
        self.0.values().filter_map(|it| it.backoff_at(now)).min_by_key(|backoff| backoff.until)
    }
}

impl Tracked {
    fn new(instance: &Instance, early_ends: u32) -> Self {
        let name = instance.name.to_owned();
        let group = instance.group.to_owned();
        Self { name, group, created: instance.created, early_ends, backoff: None, is_gone: false }
    }

    fn backoff_at(&self, now: Timestamp) -> Option<&Backoff> {
        self.backoff.as_ref().filter(|backoff| now < backoff.until)
    }

    fn end(&mut self, problem: Option<&str>, now: Timestamp) {
        if self.backoff.is_some() {
            return;
        }
        if now >= self.created + STABLE_AFTER {
            self.early_ends = 0;
        }
        let until = match self.early_ends {
            0 => now,
            failures => now + time::backoff(FIRST_DELAY, MAX_DELAY, failures),
        };
        let what = if self.is_gone { "was deleted" } else { "has ended" };
        let why = problem.map_or_else(|| format!("{} {what}.", self.name), str::to_owned);
        let count = self.early_ends.saturating_add(1);
        let message =
            format!("{count} in a row did not last, so the next waits until {until:.0}. {why}");
        self.backoff = Some(Backoff { until, message });
    }
}
