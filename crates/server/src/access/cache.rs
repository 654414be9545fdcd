//! A cache whose entries expire.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::problem::Result;

const MAX_ENTRIES: usize = 20_000;

/// Caches values, but not errors, for a fixed time. Concurrent callers for one key share one load.
pub struct TtlCache<K, V> {
    ttl: Duration,
    entries: Mutex<HashMap<K, CacheEntry<V>>>,
}

struct CacheEntry<V> {
    created_at: Instant,
    value: Arc<OnceCell<V>>,
}

impl<K: Hash + Eq, V: Clone> TtlCache<K, V> {
    pub fn new(ttl: Duration) -> Self {
        Self { ttl, entries: Mutex::default() }
    }

    pub async fn get_or(&self, key: K, load: impl Future<Output = Result<V>>) -> Result<V> {
        self.slot(key, Instant::now()).get_or_try_init(|| load).await.cloned()
    }

    fn slot(&self, key: K, now: Instant) -> Arc<OnceCell<V>> {
        let mut entries = self.entries.lock();
        if entries.len() >= MAX_ENTRIES {
            // Entries last only seconds, so forgetting the fresh ones too costs little.
            entries.clear();
        }
        let fresh = || CacheEntry { created_at: now, value: Arc::default() };
        let entry = entries.entry(key).or_insert_with(fresh);
        if now.duration_since(entry.created_at) >= self.ttl {
            *entry = fresh();
        }
        entry.value.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_lasts_for_its_lifetime_and_no_longer() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let cache = TtlCache::new(5 * second);
        cache.slot("key", start).set(true).unwrap();
        assert_eq!(cache.slot("key", start + 4 * second).get(), Some(&true));
        assert_eq!(cache.slot("other", start).get(), None);
        assert_eq!(cache.slot("key", start + 5 * second).get(), None);
    }
}
