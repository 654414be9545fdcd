//! A rate-limited work queue, like client-go's. A key is never handled twice at once, and
//! enqueueing it many times before it is handled costs one pass.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use slipway_runtime::Backoff;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::metrics::QueueMetrics;

/// Timers past this are cut short, which only costs an idle pass.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
/// A key's passes may act this many times in quick succession, and then once in each `PACE`. That
/// bounds the cost of a fight with a mutating webhook or another controller.
const BURST: u32 = 200;
const PACE: Duration = Duration::from_millis(500);
/// An API server's refusal may quote much of the object.
const LOGGED_BYTES: usize = 300;

pub struct WorkQueue<K> {
    /// `None` while nobody runs the queue, so that a standby gathers nothing.
    state: Mutex<Option<Schedule<K>>>,
    changed: Notify,
    metrics: QueueMetrics,
}

#[derive(Default)]
struct Schedule<K> {
    entries: HashMap<K, KeyState>,
    /// Keys that are due, and keys that wait for a timer, each by the time it is due.
    ready: BTreeSet<(Instant, K)>,
    timers: BTreeSet<(Instant, K)>,
    /// When each key's token bucket is full again.
    refilled_at: HashMap<K, Instant>,
}

#[derive(Default)]
struct KeyState {
    due: Option<Instant>,
    running: bool,
    backoff: Option<Backoff>,
}

impl<K: Clone + Default + Ord + Hash + Display + Send + 'static> WorkQueue<K> {
    pub fn new(metrics: QueueMetrics) -> Self {
        Self { state: Mutex::new(None), changed: Notify::new(), metrics }
    }

    pub fn enqueue(&self, key: K) {
        if let Some(state) = self.state.lock().as_mut() {
            state.schedule(key, Instant::now());
            self.changed.notify_one();
        }
    }

    /// Handles `first` and every key enqueued from now on, until dropped, which aborts the passes
    /// under way. A pass returns how soon to run again, which is zero if it has acted. One that
    /// fails is retried with backoff.
    pub async fn run<F>(
        &self,
        concurrency: usize,
        first: impl FnOnce() -> Vec<K>,
        handle: impl Fn(K) -> F,
    ) where
        F: Future<Output = anyhow::Result<Option<Duration>>> + Send + 'static,
    {
        *self.state.lock() = Some(Schedule::default());
        let _running = Running(self);
        first().into_iter().for_each(|key| self.enqueue(key));
        let mut passes = JoinSet::new();
        loop {
            let (keys, next_timer) = self.take(concurrency - passes.len());
            for key in keys {
                let pass = AssertUnwindSafe(handle(key.clone()));
                let started = Instant::now();
                passes.spawn(pass.catch_unwind().map(move |result| (key, started, result)));
            }
            tokio::select! {
                Some(Ok((key, started, result))) = passes.join_next() => {
                    self.metrics.seconds.observe(started.elapsed().as_secs_f64());
                    self.finish(key, result.unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked"))));
                }
                () = self.changed.notified() => {}
                () = tokio::time::sleep_until(next_timer) => {}
            }
        }
    }

    fn take(&self, free_workers: usize) -> (Vec<K>, Instant) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let state = state.get_or_insert_default();
        let keys = state.take(free_workers, now);
        let oldest = state.ready.first().map(|(due, _)| now - *due);
        self.metrics.depth.set(state.ready.len() as i64);
        self.metrics.age.set(oldest.unwrap_or_default().as_secs_f64());
        // While keys wait for a worker, their age is kept current.
        let refresh = now + if oldest.is_some() { Duration::from_secs(1) } else { LONGEST_WAIT };
        (keys, state.timers.first().map_or(refresh, |(due, _)| refresh.min(*due)))
    }

    fn finish(&self, key: K, result: anyhow::Result<Option<Duration>>) {
        if let Err(error) = &result {
            self.metrics.errors.inc();
            let error = crate::journal::head(&format!("{error:#}"), LOGGED_BYTES);
            tracing::warn!(%key, error, "a pass failed and will be retried");
        }
        if let Some(state) = self.state.lock().as_mut() {
            state.finish(key, result.map_err(drop), Instant::now());
        }
    }
}

impl<K: Clone + Ord + Hash> Schedule<K> {
    fn schedule(&mut self, key: K, at: Instant) {
        let allowed =
            self.refilled_at.get(&key).and_then(|refilled| refilled.checked_sub(PACE * BURST));
        let at = allowed.map_or(at, |allowed| at.max(allowed));
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.due.is_some_and(|due| due <= at) {
            return;
        }
        if let Some(later) = entry.due.replace(at) {
            self.timers.remove(&(later, key.clone()));
        }
        if !entry.running {
            self.timers.insert((at, key));
        }
    }

    fn take(&mut self, free_workers: usize, now: Instant) -> Vec<K> {
        while self.timers.first().is_some_and(|(due, _)| *due <= now) {
            self.ready.extend(self.timers.pop_first());
        }
        let ready = std::iter::from_fn(|| self.ready.pop_first());
        let keys: Vec<K> = ready.take(free_workers).map(|(_, key)| key).collect();
        for key in &keys {
            if let Some(entry) = self.entries.get_mut(key) {
                entry.due = None;
                entry.running = true;
            }
        }
        keys
    }

    fn finish(&mut self, key: K, outcome: Result<Option<Duration>, ()>, now: Instant) {
        let Some(KeyState { due: requeued, backoff, .. }) = self.entries.remove(&key) else {
            return;
        };
        if outcome == Ok(Some(Duration::ZERO)) {
            self.charge(&key, now);
        }
        let fresh = || Backoff::new(Duration::from_millis(50), Duration::from_secs(30));
        let mut backoff = outcome.is_err().then(|| backoff.unwrap_or_else(fresh));
        let wait = outcome.ok().flatten().or(backoff.as_mut().map(Backoff::next_delay));
        // A key enqueued during its pass goes behind those that waited meanwhile.
        let due = requeued.map(|_| now).or(wait.map(|wait| now + wait.min(LONGEST_WAIT)));
        if let Some(due) = due {
            self.entries.insert(key.clone(), KeyState { backoff, ..KeyState::default() });
            self.schedule(key, due);
        }
    }

    fn charge(&mut self, key: &K, now: Instant) {
        // Only when the map would have to grow, so that the cost of a pass stays constant.
        if self.refilled_at.len() == self.refilled_at.capacity() {
            self.refilled_at.retain(|_, refilled| *refilled > now);
            self.refilled_at.reserve(self.refilled_at.len());
        }
        let refilled = self.refilled_at.entry(key.clone()).or_insert(now);
        *refilled = now.max(*refilled) + PACE;
    }
}

/// Empties the queue when dropped.
struct Running<'a, K>(&'a WorkQueue<K>);

impl<K> Drop for Running<'_, K> {
    fn drop(&mut self) {
        *self.0.state.lock() = None;
        self.0.metrics.depth.set(0);
        self.0.metrics.age.set(0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_key_enqueued_during_its_pass_runs_once_more_and_after_the_others() {
        let (mut state, now) = (Schedule::default(), Instant::now());
        state.schedule("big", now);
        assert_eq!(state.take(8, now), ["big"]);
        state.schedule("big", now);
        state.schedule("big", now);
        assert!(state.take(8, now).is_empty());
        state.schedule("small", now + SECOND);
        state.finish("big", Ok(None), now + 2 * SECOND);
        assert_eq!(state.take(8, now + 2 * SECOND), ["small", "big"]);
        state.finish("big", Ok(None), now);
        state.finish("small", Ok(None), now);
        assert!(state.entries.is_empty());
    }

    #[test]
    fn enqueueing_a_key_cuts_its_timer_short() {
        let (mut state, now) = (Schedule::default(), Instant::now());
        state.schedule("job", now + 60 * SECOND);
        assert!(state.take(1, now).is_empty());
        state.schedule("job", now);
        assert_eq!(state.take(1, now), ["job"]);
        assert!(state.timers.is_empty());
    }

    #[test]
    fn a_key_that_never_stops_acting_is_slowed_and_no_other_is() {
        let (mut state, start) = (Schedule::default(), Instant::now());
        let mut passes = 0;
        for tick in 0..10_000 {
            let now = start + tick * SECOND / 1000;
            state.schedule("fighting", now);
            state.schedule("idle", now);
            let keys = state.take(8, now);
            assert!(keys.contains(&"idle"));
            for key in keys {
                passes += u32::from(key == "fighting");
                state.finish(key, Ok((key == "fighting").then_some(Duration::ZERO)), now);
            }
        }
        assert_eq!(passes, BURST + 20);
    }

    #[test]
    fn failures_back_off_further_each_time() {
        let (mut state, mut now) = (Schedule::default(), Instant::now());
        state.schedule("job", now);
        let waits: Vec<Duration> = (0..8)
            .map(|_| {
                assert_eq!(state.take(1, now), ["job"]);
                state.finish("job", Err(()), now);
                let due = state.timers.first().unwrap().0;
                due - std::mem::replace(&mut now, due)
            })
            .collect();
        assert!(waits.is_sorted() && waits[7] >= 3 * SECOND, "{waits:?}");
    }
}
