//! A semaphore that is fair between namespaces: the next turn goes to the one that holds least,
//! and among equals to the one served longest ago.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub struct FairSemaphore {
    capacity: usize,
    /// The most that one namespace may hold.
    share: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    held: usize,
    turns: u64,
    tenants: HashMap<String, NamespaceState>,
}

#[derive(Default)]
struct NamespaceState {
    held: usize,
    last_turn: u64,
    waiting: VecDeque<oneshot::Sender<Permit>>,
}

pub struct Permit {
    semaphore: Arc<FairSemaphore>,
    namespace: String,
}

impl FairSemaphore {
    pub fn new(capacity: usize, share: usize) -> Arc<Self> {
        Arc::new(Self { capacity, share, state: Mutex::default() })
    }

    pub async fn acquire(self: &Arc<Self>, namespace: &str) -> Permit {
        self.line_up(namespace).await.expect("a sender is dropped only after its receiver")
    }

    pub fn try_acquire(self: &Arc<Self>, namespace: &str) -> Option<Permit> {
        self.line_up(namespace).try_recv().ok()
    }

    /// Whether another namespace is waiting for a turn.
    pub fn is_wanted_outside(&self, namespace: &str) -> bool {
        let waits =
            |tenant: &NamespaceState| tenant.waiting.iter().any(|waiter| !waiter.is_closed());
        self.state.lock().tenants.iter().any(|(name, tenant)| name != namespace && waits(tenant))
    }

    fn line_up(self: &Arc<Self>, namespace: &str) -> oneshot::Receiver<Permit> {
        let (sender, receiver) = oneshot::channel();
        self.state
            .lock()
            .tenants
            .entry(namespace.to_owned())
            .or_default()
            .waiting
            .push_back(sender);
        self.admit_next();
        receiver
    }

    fn admit_next(self: &Arc<Self>) {
        let next = self.state.lock().next(self.capacity, self.share);
        if let Some((namespace, waiter)) = next {
            // If it has just left, dropping the permit passes the turn on.
            let _ = waiter.send(Permit { semaphore: self.clone(), namespace });
        }
    }
}

impl State {
    fn next(&mut self, capacity: usize, share: usize) -> Option<(String, oneshot::Sender<Permit>)> {
        self.tenants.retain(|_, tenant| {
            while tenant.waiting.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            tenant.held > 0 || !tenant.waiting.is_empty()
        });
        let has_room = self.held < capacity;
        let (namespace, tenant) = (self.tenants.iter_mut())
            .filter(|(_, tenant)| has_room && tenant.held < share && !tenant.waiting.is_empty())
            .min_by_key(|(_, tenant)| (tenant.held, tenant.last_turn))?;
        (self.held, self.turns) = (self.held + 1, self.turns + 1);
        (tenant.held, tenant.last_turn) = (tenant.held + 1, self.turns);
        Some((namespace.clone(), tenant.waiting.pop_front()?))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.semaphore.state.lock();
        state.held -= 1;
        state.tenants.entry(self.namespace.clone()).and_modify(|tenant| tenant.held -= 1);
        drop(state);
        self.semaphore.admit_next();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latecomer_goes_before_the_backlog_of_a_busy_namespace() {
        let semaphore = FairSemaphore::new(1, 1);
        let first = semaphore.try_acquire("busy").unwrap();
        let (mut backlog, left) = (semaphore.line_up("busy"), semaphore.line_up("quiet"));
        let mut late = semaphore.line_up("quiet");
        assert!(semaphore.is_wanted_outside("busy"));
        drop((left, first));
        assert!(backlog.try_recv().is_err());
        assert!(!semaphore.is_wanted_outside("busy"));
        drop(late.try_recv().unwrap());
        drop(backlog.try_recv().unwrap());
        assert!(semaphore.state.lock().tenants.is_empty());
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
