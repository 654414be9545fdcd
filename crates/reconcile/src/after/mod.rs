//! Holds work until its predecessor has succeeded: `slipway.dev/after`.
//!
//! Kubernetes is asked first, through a watch of each kind that starts when work first names it.
//! History is asked only about work that is not in the cluster.

mod gate;
mod view;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use kube::core::ApiResource;
use parking_lot::Mutex;
use slipway_messages::internal::{Identity, OutcomeAnswer, OutcomeQuery};
use slipway_resources::after::{After, KINDS, Predecessor};
use slipway_runtime::bus::Bus;
use tokio::sync::Notify;

use self::gate::{Evidence, Seen};
pub use self::gate::{Gate, GateState};
use self::view::WorkView;
use self::waiters::{Waiters, Wake};
use crate::{ApiError, Cache, Change, Key, Kube, View, WatchState};

/// The longest cycle that is found.
const MAX_CHAIN: usize = 100;
const TICK: Duration = Duration::from_secs(1);
/// A cycle may be closed by work that no waiter here names, so each is planned again this often.
const TICKS_PER_RECHECK: u32 = 30;

/// What work that has not started asks.
pub struct Question<'a> {
    /// The annotation's value.
    pub after: &'a str,
    /// The predecessor in its record.
    pub bound: Option<&'a Predecessor>,
}

pub(crate) struct Predecessors {
    kinds: Vec<WatchedKind>,
    waiters: Mutex<Waiters>,
}

struct WatchedKind {
    cache: Cache<WorkView>,
    wanted: Notify,
}

impl Default for Predecessors {
    fn default() -> Self {
        let kind =
            |it: &ApiResource| WatchedKind { cache: Cache::new(it.clone()), wanted: Notify::new() };
        Self { kinds: KINDS.iter().map(kind).collect(), waiters: Mutex::default() }
    }
}

impl WatchedKind {
    fn seen(&self, view: &WorkView) -> Seen {
        let ApiResource { api_version, kind, .. } = self.cache.resource();
        let work = Predecessor {
            api_version: api_version.clone(),
            kind: kind.clone(),
            name: view.meta.name.clone(),
            uid: view.meta.uid.clone(),
        };
        Seen { work, ending: view.ending.clone(), is_deleting: view.meta.deleting }
    }
}

impl Predecessors {
    /// Never returns.
    pub async fn run(&self, kube: &Kube, bus: &Bus) {
        let watches = self.kinds.iter().map(async |kind| {
            kind.wanted.notified().await;
            let notify = |Change { key, object, gone }: Change<WorkView>| {
                self.waiters.lock().on_change(&key, &kind.seen(&object), gone);
            };
            kind.cache.watch(kube, "", notify).await;
        });
        let answers = async {
            let Ok(mut answers) = bus.subscribe::<OutcomeAnswer>().await else { return };
            while let Some(answer) = answers.next().await {
                self.waiters.lock().on_answer(answer);
            }
        };
        tokio::join!(join_all(watches), answers, self.keep_asking(bus));
    }

    async fn keep_asking(&self, bus: &Bus) {
        for tick in (0..TICKS_PER_RECHECK).cycle() {
            tokio::time::sleep(TICK).await;
            let queries = self.waiters.lock().due_queries();
            for query in queries {
                if bus.send(&query).await.is_err() {
                    break;
                }
            }
            if tick == 0 {
                self.waiters.lock().wake_all();
            }
        }
    }

    pub fn forget(&self, uid: &str) {
        self.waiters.lock().remove(uid);
    }

    /// Calls `wake` whenever the answer may have changed, until the asker is forgotten.
    pub async fn gate(
        &self,
        kube: &Kube,
        asker: Identity,
        question: Question<'_>,
        wake: Wake,
    ) -> Result<Gate, ApiError> {
        let mut after = match question.after.parse::<After>() {
            Ok(after) => after,
            Err(error) => return Ok(Gate::waiting(None, error)),
        };
        // Not even an earlier object of its own kind and name is its predecessor.
        if after.name == asker.name {
            after.kinds.retain(|it| it.api_version != asker.api_version || it.kind != asker.kind);
        }
        let bound = question.bound.filter(|it| after.names(it));
        let query = OutcomeQuery {
            asker: asker.clone(),
            name: after.name.clone(),
            kinds: after.kinds.iter().map(|it| (it.api_version.clone(), it.kind.clone())).collect(),
            uid: bound.map(|it| it.uid.clone()),
        };
        // Before the caches are read, so that no change is missed.
        self.waiters.lock().add(query, wake);
        let found = match self.find(&asker.namespace, &after).await {
            Ok(found) => found,
            Err(why) => return Ok(Gate::waiting(bound, format!("Waiting for {after}. {why}"))),
        };
        let cached = Vec::from_iter(found.iter().map(|(kind, view)| kind.seen(view)));
        let mut gate = self.decide(&asker, &after, bound, cached);

        // A cache may still have an earlier object of the name, or lack a new one.
        if let (None, Some(new)) = (bound, &gate.predecessor) {
            let holders = found.iter().filter(|(_, view)| view.meta.uid == new.uid);
            let mut kinds = Vec::from_iter(holders.map(|(kind, _)| *kind));
            if kinds.is_empty() {
                kinds.extend(
                    self.kinds_of(&after).filter(|it| it.cache.state() == WatchState::Synced),
                );
            }
            let latest = kinds.into_iter().map(async |kind| {
                let object =
                    kube.objects(kind.cache.resource(), &asker.namespace).get(&after.name).await?;
                Ok::<_, ApiError>(object.and_then(WorkView::read).map(|(_, view)| kind.seen(&view)))
            });
            let latest = try_join_all(latest).await?;
            gate = self.decide(&asker, &after, bound, latest.into_iter().flatten().collect());
        }
        if let (GateState::Waiting(_), Some(predecessor)) = (&gate.state, &gate.predecessor)
            && let Some((_, view)) = found.iter().find(|(_, it)| it.meta.uid == predecessor.uid)
            && let Some(members) = self.cycle(&asker, predecessor, view.clone()).await
        {
            return Ok(Gate::cycle(members));
        }
        Ok(gate)
    }

    fn decide(
        &self,
        asker: &Identity,
        after: &After,
        bound: Option<&Predecessor>,
        mut live: Vec<Seen>,
    ) -> Gate {
        live.retain(|it| it.work.uid != asker.uid);
        keep_one_of_each(&mut live, |it| &it.work.uid);
        let mut waiters = self.waiters.lock();
        let Some(waiter) = waiters.get(&asker.uid) else {
            return Gate::waiting(bound, "It is being deleted.".to_owned());
        };
        let evidence = Evidence {
            after,
            bound,
            is_own_name: after.name == asker.name,
            live: &live,
            gone: waiter.gone.as_ref(),
            history: waiter.answer.as_ref().map(|(found, first)| (&found[..], first.elapsed())),
        };
        let (gate, needs_history) = (evidence.decide(), evidence.by_cluster().is_none());
        waiter.set_needs_history(needs_history);
        gate
    }

    fn kinds_of(&self, after: &After) -> impl Iterator<Item = &WatchedKind> + Clone {
        self.kinds.iter().filter(|kind| after.kinds.contains(&kind.cache.resource()))
    }

    /// The cached work that has the name, or why that is not known.
    async fn find(
        &self,
        namespace: &str,
        after: &After,
    ) -> Result<Vec<(&WatchedKind, Arc<WorkView>)>, String> {
        let kinds = self.kinds_of(after);
        kinds.clone().for_each(|kind| kind.wanted.notify_one());
        let key = Key::new(namespace, &after.name);
        let mut found = Vec::new();
        for kind in kinds {
            if let WatchState::Failing { message, .. } = kind.cache.first_attempt().await {
                return Err(format!(
                    "Slipway cannot list {}: {message}",
                    kind.cache.resource().plural
                ));
            }
            found.extend(kind.cache.get(&key).pop().map(|view| (kind, view)));
        }
        Ok(found)
    }

    /// The members of the cycle that the asker is in, from itself on.
    async fn cycle(
        &self,
        asker: &Identity,
        first: &Predecessor,
        mut view: Arc<WorkView>,
    ) -> Option<Vec<String>> {
        let mut members = vec![format!("{} {}", asker.kind, asker.name), first.to_string()];
        while members.len() <= MAX_CHAIN {
            let after = view.waits_for.as_ref()?.parse().ok()?;
            let mut found = self.find(&asker.namespace, &after).await.ok()?;
            found.retain(|(_, it)| it.meta.uid != view.meta.uid);
            keep_one_of_each(&mut found, |(_, it)| &it.meta.uid);
            let [(kind, next)] = <[_; 1]>::try_from(found).ok()?;
            if next.meta.uid == asker.uid {
                return Some(members);
            }
            members.push(kind.seen(&next).work.to_string());
            view = next;
        }
        None
    }
}

/// Both versions of MPIJob serve every job of either.
fn keep_one_of_each<T>(items: &mut Vec<T>, uid: impl Fn(&T) -> &String) {
    items.sort_by(|one, other| uid(one).cmp(uid(other)));
    items.dedup_by(|one, other| uid(one) == uid(other));
}
