//! The growing pause before a pod or a cluster is made again.
//!
//! Each one inherits a count from the one that it replaces, so a loop slows down, and a large group
//! that loses an old worker now and then does not.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
/// One that lasts this long starts the count again.
const STEADY: SignedDuration = SignedDuration::from_mins(10);

/// A pod or a cluster that exists, and is not being deleted.
pub struct Member<'a> {
    pub uid: &'a str,
    pub name: &'a str,
    /// Members of one group replace each other.
    pub group: &'a str,
    pub created: Timestamp,
    pub has_ended: bool,
    pub trouble: Option<&'a str>,
}

/// By UID.
#[derive(Clone, Debug, Default)]
pub struct Pauses(BTreeMap<String, Life>);

#[derive(Clone, Debug)]
struct Life {
    name: String,
    group: String,
    created: Timestamp,
    /// How many before it ended early, one after another.
    streak: u32,
    pause: Option<Pause>,
    is_gone: bool,
}

#[derive(Clone, Debug)]
pub struct Pause {
    pub until: Timestamp,
    pub message: String,
}

impl Pauses {
    pub fn follow(&mut self, members: &[Member], now: Timestamp) {
        let present = HashSet::<&str>::from_iter(members.iter().map(|member| member.uid));
        for (_, life) in self.0.iter_mut().filter(|(uid, _)| !present.contains(uid.as_str())) {
            life.is_gone = true;
            life.end(None, now);
        }
        let is_needed = |life: &Life| life.pause.as_ref().is_some_and(|it| now < it.until + STEADY);
        self.0.retain(|_, life| !life.is_gone || is_needed(life));
        let vacant = self.0.iter().filter(|(_, life)| life.is_gone && life.pause_at(now).is_none());
        let mut vacant = Vec::from_iter(vacant.map(|(uid, it)| (uid.clone(), it.group.clone())));
        for member in members {
            if !self.0.contains_key(member.uid) {
                let place = vacant.iter().position(|(_, group)| group == member.group);
                let replaced = place.and_then(|place| self.0.remove(&vacant.swap_remove(place).0));
                let streak = replaced.map_or(0, |life| life.streak.saturating_add(1));
                self.0.insert(member.uid.to_owned(), Life::new(member, streak));
            }
            if let Some(life) = self.0.get_mut(member.uid).filter(|_| member.has_ended) {
                life.end(member.trouble, now);
            }
        }
    }

    /// It is deleted on purpose, so no pause follows it.
    pub fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    pub fn holds_back(&self, uid: &str, now: Timestamp) -> bool {
        self.0.get(uid).and_then(|life| life.pause_at(now)).is_some()
    }

    /// How many of a group are gone, and must not be replaced yet.
    pub fn held_back(&self, group: &str, now: Timestamp) -> usize {
        let gone = self.0.values().filter(|life| life.is_gone && life.group == group);
        gone.filter_map(|life| life.pause_at(now)).count()
    }

    /// The pause that ends first.
    pub fn next(&self, now: Timestamp) -> Option<&Pause> {
        self.0.values().filter_map(|life| life.pause_at(now)).min_by_key(|pause| pause.until)
    }
}

impl Life {
    fn new(member: &Member, streak: u32) -> Self {
        let (name, group) = (member.name.to_owned(), member.group.to_owned());
        Self { name, group, created: member.created, streak, pause: None, is_gone: false }
    }

    fn pause_at(&self, now: Timestamp) -> Option<&Pause> {
        self.pause.as_ref().filter(|pause| now < pause.until)
    }

    fn end(&mut self, trouble: Option<&str>, now: Timestamp) {
        if self.pause.is_some() {
            return;
        }
        if now >= self.created + STEADY {
            self.streak = 0;
        }
        let doubled = |times: u32| (FIRST_PAUSE * (1 << times.min(10))).min(LONGEST_PAUSE);
        let until = now + self.streak.checked_sub(1).map(doubled).unwrap_or_default();
        let what = if self.is_gone { "was deleted" } else { "has ended" };
        let why = trouble.map_or_else(|| format!("{} {what}.", self.name), str::to_owned);
        let count = self.streak.saturating_add(1);
        let message =
            format!("{count} in a row did not last, so the next waits until {until:.0}. {why}");
        self.pause = Some(Pause { until, message });
    }
}
