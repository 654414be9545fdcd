use std::{
    collections::HashMap,
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::problem::Result;

const MAX_ENTRIES: usize = 20_000;

/// Remembers answers, but not failures, for a fixed time. Callers that ask at once share one answer.
pub struct Cache<K, V> {
    lifetime: Duration,
    entries: Mutex<HashMap<K, Entry<V>>>,
}

struct Entry<V> {
    asked: Instant,
    answer: Arc<OnceCell<V>>,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::default() }
    }

    pub async fn get_or(&self, key: K, ask: impl Future<Output = Result<V>>) -> Result<V> {
        self.slot(key, Instant::now()).get_or_try_init(|| ask).await.cloned()
    }

    fn slot(&self, key: K, now: Instant) -> Arc<OnceCell<V>> {
        let mut entries = self.entries.lock();
        if entries.len() >= MAX_ENTRIES {
            // Entries last only seconds, so forgetting the fresh ones too costs little.
            entries.clear();
        }
        let fresh = || Entry { asked: now, answer: Arc::default() };
        let entry = entries.entry(key).or_insert_with(fresh);
        if now.duration_since(entry.asked) >= self.lifetime {
            *entry = fresh();
        }
        entry.answer.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_lasts_for_its_lifetime_and_no_longer() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let cache = Cache::new(5 * second);
        cache.slot("key", start).set(true).unwrap();
        assert_eq!(cache.slot("key", start + 4 * second).get(), Some(&true));
        assert_eq!(cache.slot("other", start).get(), None);
        assert_eq!(cache.slot("key", start + 5 * second).get(), None);
    }
}
