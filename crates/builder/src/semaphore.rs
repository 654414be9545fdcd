//! A semaphore that is fair between namespaces. The next permit goes to the namespace that holds
//! the fewest, and among those to the one that was served longest ago.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub struct FairSemaphore {
    capacity: usize,
    max_per_namespace: usize,
    state: Mutex<SemaphoreState>,
}

#[derive(Default)]
struct SemaphoreState {
    /// How many permits have been granted so far.
    grants: u64,
    namespaces: HashMap<String, NamespaceState>,
}

#[derive(Default)]
struct NamespaceState {
    held: usize,
    /// The value of `grants` when the namespace last got a permit.
    last_grant: u64,
    waiting: VecDeque<oneshot::Sender<Permit>>,
}

pub struct Permit {
    semaphore: Arc<FairSemaphore>,
    namespace: String,
}

impl FairSemaphore {
    pub fn new(capacity: usize, max_per_namespace: usize) -> Arc<Self> {
        Arc::new(Self { capacity, max_per_namespace, state: Mutex::default() })
    }

    pub async fn acquire(self: &Arc<Self>, namespace: &str) -> Permit {
        self.enqueue(namespace).await.expect("a sender is dropped only after its receiver")
    }

    pub fn try_acquire(self: &Arc<Self>, namespace: &str) -> Option<Permit> {
        self.enqueue(namespace).try_recv().ok()
    }

    pub fn has_waiters(&self) -> bool {
        self.has_waiters_outside("")
    }

    /// Whether any other namespace is waiting for a permit.
    pub fn has_waiters_outside(&self, namespace: &str) -> bool {
        let waits = |state: &NamespaceState| state.waiting.iter().any(|waiter| !waiter.is_closed());
        self.state.lock().namespaces.iter().any(|(name, state)| name != namespace && waits(state))
    }

    fn enqueue(self: &Arc<Self>, namespace: &str) -> oneshot::Receiver<Permit> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        state.namespaces.entry(namespace.to_owned()).or_default().waiting.push_back(sender);
        drop(state);
        self.grant_next();
        receiver
    }

    fn grant_next(self: &Arc<Self>) {
        let next = self.state.lock().next(self);
        if let Some((namespace, waiter)) = next {
            // If the waiter has just been cancelled, dropping the permit passes it on.
            let _ = waiter.send(Permit { semaphore: self.clone(), namespace });
        }
    }
}

impl SemaphoreState {
    fn next(&mut self, limits: &FairSemaphore) -> Option<(String, oneshot::Sender<Permit>)> {
        self.namespaces.retain(|_, state| {
            while state.waiting.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            state.held > 0 || !state.waiting.is_empty()
        });
        if self.namespaces.values().map(|it| it.held).sum::<usize>() >= limits.capacity {
            return None;
        }
        let waiting = self.namespaces.iter_mut().filter(|(_, it)| !it.waiting.is_empty());
        let eligible = waiting.filter(|(_, it)| it.held < limits.max_per_namespace);
        let (namespace, state) = eligible.min_by_key(|(_, it)| (it.held, it.last_grant))?;
        self.grants += 1;
        state.held += 1;
        state.last_grant = self.grants;
        Some((namespace.clone(), state.waiting.pop_front()?))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.semaphore.state.lock();
        state.namespaces.entry(self.namespace.clone()).and_modify(|it| it.held -= 1);
        drop(state);
        self.semaphore.grant_next();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latecomer_goes_before_the_backlog_of_a_busy_namespace() {
        let semaphore = FairSemaphore::new(1, 1);
        let first = semaphore.try_acquire("busy").unwrap();
        let mut backlog = semaphore.enqueue("busy");
        let cancelled = semaphore.enqueue("quiet");
        let mut late = semaphore.enqueue("quiet");
        assert!(semaphore.has_waiters_outside("busy"));
        drop((cancelled, first));
        assert!(backlog.try_recv().is_err());
        assert!(!semaphore.has_waiters_outside("busy"));
        drop(late.try_recv().unwrap());
        drop(backlog.try_recv().unwrap());
        assert!(semaphore.state.lock().namespaces.is_empty());
    }

    #[test]
    fn one_namespace_cannot_take_more_than_its_share() {
        let semaphore = FairSemaphore::new(2, 1);
        let held = [
            semaphore.try_acquire("a"),
            semaphore.try_acquire("a"),
            semaphore.try_acquire("b"),
            semaphore.try_acquire("c"),
        ];
        assert_eq!(held.each_ref().map(Option::is_some), [true, false, true, false]);
    }
}
