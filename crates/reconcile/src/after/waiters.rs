//! The work that waits in this process, and what has been heard for each.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use slipway_messages::internal::{OutcomeAnswer, OutcomeQuery, PastWork};

use super::gate::{APPEARANCE_GRACE, Seen};
use crate::Key;

/// The pause between two questions to history grows with the wait, up to this.
const MAX_QUERY_INTERVAL: Duration = Duration::from_secs(30);

pub(super) type Wake = Box<dyn Fn() + Send + Sync>;

pub(super) struct Waiter {
    query: OutcomeQuery,
    wake: Wake,
    pub gone: Option<Seen>,
    /// History's latest answer, and when it first answered.
    pub answer: Option<(Vec<PastWork>, Instant)>,
    /// Since when only history can tell, and when to ask it next.
    asking: Option<(Instant, Instant)>,
}

impl Waiter {
    pub fn set_needs_history(&mut self, needs: bool) {
        let now = Instant::now();
        let grace = if self.query.uid.is_some() { Duration::ZERO } else { APPEARANCE_GRACE };
        self.asking = needs.then(|| self.asking.unwrap_or((now, now + grace)));
        self.answer.take_if(|_| !needs);
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    /// By the waiter's UID.
    all: HashMap<String, Waiter>,
    /// Their UIDs, by the name that they wait for.
    by_name: HashMap<Key, HashSet<String>>,
}

fn awaited(query: &OutcomeQuery) -> Key {
    Key::new(&query.asker.namespace, &query.name)
}

impl Waiters {
    /// What was heard for another question of the same waiter is dropped.
    pub fn add(&mut self, query: OutcomeQuery, wake: Wake) {
        let uid = query.asker.uid.clone();
        if self.all.get(&uid).is_none_or(|waiter| waiter.query != query) {
            // The work may have gone between the pass that found it and this one.
            let gone = self.remove(&uid).and_then(|waiter| waiter.gone);
            self.by_name.entry(awaited(&query)).or_default().insert(uid.clone());
            self.all.insert(uid, Waiter { query, wake, gone, answer: None, asking: None });
        }
    }

    pub fn get(&mut self, uid: &str) -> Option<&mut Waiter> {
        self.all.get_mut(uid)
    }

    pub fn remove(&mut self, uid: &str) -> Option<Waiter> {
        let waiter = self.all.remove(uid)?;
        let key = awaited(&waiter.query);
        let others = self.by_name.entry(key.clone()).or_default();
        others.remove(uid);
        if others.is_empty() {
            self.by_name.remove(&key);
        }
        Some(waiter)
    }

    pub fn on_change(&mut self, key: &Key, seen: &Seen, is_gone: bool) {
        for uid in self.by_name.get(key).into_iter().flatten() {
            let Some(waiter) = self.all.get_mut(uid) else { continue };
            let bound = waiter.query.uid.as_ref();
            if is_gone && seen.ending.is_some() && bound.is_none_or(|it| *it == seen.work.uid) {
                waiter.gone = Some(Seen { is_deleting: true, ..seen.clone() });
            }
            if is_gone || seen.ending.is_some() || bound.is_none() {
                (waiter.wake)();
            }
        }
    }

    pub fn on_answer(&mut self, OutcomeAnswer { query, found }: OutcomeAnswer) {
        let waiter = self.get(&query.asker.uid);
        if let Some(waiter) = waiter.filter(|it| it.query == query && it.asking.is_some()) {
            let first = waiter.answer.take().map_or_else(Instant::now, |(_, first)| first);
            waiter.answer = Some((found, first));
            (waiter.wake)();
        }
    }

    pub fn due_queries(&mut self) -> Vec<OutcomeQuery> {
        let now = Instant::now();
        let take = |waiter: &mut Waiter| {
            let (since, next) = waiter.asking.as_mut().filter(|(_, next)| *next <= now)?;
            *next = now + ((now - *since) / 4).min(MAX_QUERY_INTERVAL);
            Some(waiter.query.clone())
        };
        self.all.values_mut().filter_map(take).collect()
    }

    pub fn wake_all(&self) {
        self.all.values().for_each(|waiter| (waiter.wake)());
    }
}
