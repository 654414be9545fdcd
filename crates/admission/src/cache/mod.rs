//! The leader's in-memory state of all queues and jobs. Nothing here does I/O or reads a clock.
//!
//! Its inputs are reconcilers' reports, lists of jobs, pods and nodes. Its outputs are changes to the
//! ledger and, once those are stored, the decisions that depend on them.

mod budgets;
mod decisions;
mod ingest;
mod job;
mod nodes;
mod pods;
mod run_times;
pub(crate) mod sanitize;
mod seats;
#[cfg(test)]
mod tests;
mod views;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use slipway_kinds::Kind;
use slipway_messages::internal::Identity;
use slipway_reconcile::{Coverage, QueueView};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::demand::Resources;
use slipway_store::{LedgerEntry, MeanRunTime, Revocation, trim_labels};

use self::budgets::Accounts;
pub use self::budgets::accounts;
pub use self::ingest::JobList;
use self::ingest::KnownJob;
use self::job::{Job, Rejection};
pub use self::nodes::LackingPods;
pub use self::pods::ActivePod;
use self::pods::{CountedPod, WATCH_LAG};
use self::run_times::RunTimes;
use self::seats::Seating;
use crate::placement::queue_for;
use crate::schedule::{
    self, Admission, Pool, Preemption, QueueSnapshot, QuotaRequest, SortKey, Space, Uid, WaitingJob,
};

type Labels = BTreeMap<String, String>;

/// A queue's index in [`QuotaCache::pools`] and in that pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueRef {
    pool_id: usize,
    queue_id: usize,
}

#[derive(Default)]
pub struct QuotaCache {
    queues: Vec<Arc<QueueView>>,
    namespaces: HashMap<String, Labels>,
    pools: Vec<Pool>,
    queue_refs: HashMap<String, QueueRef>,
    /// The jobs that request or hold quota, or have active pods. Boxed, since each change takes
    /// one out and puts it back.
    jobs: BTreeMap<Uid, Box<Job>>,
    /// Every job that exists, or was deleted since the last list.
    known: HashMap<Uid, KnownJob>,
    /// The `resourceVersion` of each kind's last list.
    list_versions: HashMap<Kind, u64>,
    /// By the pod's UID.
    pods: HashMap<String, CountedPod>,
    has_listed_pods: bool,
    space: Space,
    seating: Seating,
    /// Each job's `releasing_until`, in order.
    releases: BTreeSet<(Timestamp, Uid)>,
    accounts: Accounts,
    run_times: RunTimes,
    unsaved: BTreeMap<(Uid, u64), LedgerEntry>,
    /// The pools to schedule again, and the jobs whose decision may have changed.
    dirty_pools: BTreeSet<usize>,
    dirty_jobs: BTreeSet<Uid>,
}

impl QuotaCache {
    /// Starts from the ledger's open grants.
    pub fn new(held: Vec<LedgerEntry>, run_times: &[MeanRunTime]) -> Self {
        let mut cache = Self { run_times: RunTimes::new(run_times), ..Self::default() };
        for mut entry in held {
            // The ledger accepts an open grant with amounts that its totals cannot hold.
            entry.resources = sanitize::chargeable(entry.resources);
            trim_labels(&mut entry.labels);
            let job = cache.jobs.entry(entry.job.uid.as_str().into());
            let job = job.or_insert_with(|| Job::new(entry.job.clone()).into());
            job.entries.insert(entry.number, entry.into());
        }
        cache
    }

    /// Sets the Queues and the namespaces' labels, and rebuilds the pools if they changed.
    pub fn configure(&mut self, queues: Vec<Arc<QueueView>>, namespaces: HashMap<String, Labels>) {
        let selects = queues.iter().any(|queue| queue.spec.namespace_selector.is_some());
        let is_same = QueueView::are_alike(&queues, &self.queues)
            && (!selects || namespaces == self.namespaces);
        self.queues = queues;
        self.namespaces = namespaces;
        if is_same {
            return;
        }
        let old = std::mem::take(&mut self.pools).into_iter().flat_map(|pool| pool.queues);
        let mut cycle_states: HashMap<_, _> =
            old.map(|it| (it.name().to_owned(), it.cycle_state)).collect();
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for queue in &self.queues {
            let pool = queue.spec.pool.as_ref().ok_or(&queue.meta.name);
            pools.entry(pool).or_default().push(queue.clone());
        }
        self.pools = pools.into_values().map(Pool::new).collect();
        self.queue_refs.clear();
        for (pool_id, pool) in self.pools.iter_mut().enumerate() {
            for (queue_id, queue) in pool.queues.iter_mut().enumerate() {
                queue.cycle_state = cycle_states.remove(queue.name()).unwrap_or_default();
                self.queue_refs.insert(queue.name().to_owned(), QueueRef { pool_id, queue_id });
            }
        }
        self.dirty_pools.clear();
        let exists = |(queue, _): &(String, SortKey)| self.queue_refs.contains_key(queue);
        self.space.retain_holds(|_, hold| hold.place.as_ref().is_none_or(exists));
        for (uid, job) in std::mem::take(&mut self.jobs) {
            self.insert_job(uid, job);
        }
    }

    /// Marks every pool and job dirty, since budgets, timeouts and resends depend on the time.
    pub fn mark_all_dirty(&mut self) {
        self.dirty_pools.extend(0..self.pools.len());
        self.dirty_jobs.extend(self.jobs.keys().cloned());
        self.seating.is_due = true;
    }

    /// Runs a scheduling cycle for each dirty pool. Does nothing until the jobs and the pods have
    /// been listed, and every budget's account has been read.
    pub fn decide(&mut self, now: Timestamp) {
        if !self.is_synced() || self.lacks_an_account(now) {
            return;
        }
        self.expire_releases(now);
        self.review_seats(now);
        for pool_id in self.take_dirty_pools() {
            self.enforce_budgets(pool_id, now);
            let result = schedule::decide(&self.pools[pool_id], &mut self.space, now);
            for (queue, state) in self.pools[pool_id].queues.iter_mut().zip(result.cycle_states) {
                queue.cycle_state = state;
            }
            for Preemption { victim, preemptor } in &result.preemptions {
                self.revoke(victim, self.preemption_cause(victim, preemptor), now);
            }
            for Admission { uid, flavors, roles } in result.admissions {
                self.update_job(&uid, |job| job.grant(flavors, roles, now).into_iter().collect());
            }
            // A cycle's preemptions are limited in number, so a pool that had any stays dirty.
            if result.preemptions.is_empty() {
                self.dirty_pools.remove(&pool_id);
            }
        }
    }

    /// Pools share the nodes, so the one whose head has waited longest goes first.
    fn take_dirty_pools(&mut self) -> Vec<usize> {
        if std::mem::take(&mut self.space.has_changed) {
            let pools = self.pools.iter().enumerate();
            self.dirty_pools
                .extend(pools.filter(|(_, it)| nodes::lacks_room(it)).map(|(id, _)| id));
        }
        let mut pools = Vec::from_iter(std::mem::take(&mut self.dirty_pools));
        pools.sort_by_cached_key(|pool_id| {
            let heads =
                self.pools[*pool_id].queues.iter().filter_map(|it| it.waiting.keys().next());
            heads.map(|key| (key.is_growth, key.created, key.first_request)).min()
        });
        pools
    }

    /// The entries to write to the ledger before [`Self::take_decisions`] is called.
    pub fn take_unsaved(&mut self) -> Vec<LedgerEntry> {
        std::mem::take(&mut self.unsaved).into_values().collect()
    }

    /// Handles an entry that the ledger refused. If the job has not yet accepted the grant, the
    /// grant is withdrawn and the job waits.
    pub fn reject_grant(&mut self, entry: &LedgerEntry, message: String) {
        self.update_job(&entry.job.uid.as_str().into(), |job| {
            if job.request().is_some_and(|request| request.number == entry.number) {
                job.entries.remove(&entry.number);
                job.rejection = Some(Rejection { number: entry.number, message });
            }
            Vec::new()
        });
    }

    /// How many jobs have an invalid request or grant.
    pub fn invalid_claims(&self) -> usize {
        let has_invalid_grant =
            |job: &Job| job.claim.grant.iter().any(|it| sanitize::pods_error(&it.pods).is_some());
        self.jobs.values().filter(|job| job.rejection().is_some() || has_invalid_grant(job)).count()
    }

    fn preemption_cause(&self, victim: &Uid, preemptor: &Uid) -> Cause {
        let victim = &self.jobs[victim];
        let preemptor = &self.jobs[preemptor];
        let queue = preemptor.claim.queue().unwrap_or_default();
        if victim.claim.queue() == Some(queue) {
            let name = preemptor.name_shown_to(victim);
            let message = format!("Preempted for {name}, which has a higher priority.");
            return Cause::new(QueueReason::Preempted, message);
        }
        let message = format!("Queue {queue} took back the quota that it had lent.");
        Cause::new(QueueReason::Reclaimed, message)
    }

    fn revoke(&mut self, uid: &Uid, cause: Cause, at: Timestamp) {
        self.update_job(uid, |job| {
            let revocation = Revocation { at, cause };
            job.entries.values_mut().for_each(|entry| entry.revocation = Some(revocation.clone()));
            job.open_entries().cloned().collect()
        });
    }

    /// `edit` returns the entries that it has changed.
    fn update_job(&mut self, uid: &Uid, edit: impl FnOnce(&mut Job) -> Vec<LedgerEntry>) {
        let Some(mut job) = self.remove_job(uid) else { return };
        for entry in edit(&mut job) {
            if entry.ended_at.is_some() {
                self.run_times.learn(&entry);
            }
            self.unsaved.insert((uid.clone(), entry.number), entry);
        }
        self.insert_job(uid.clone(), job);
    }

    /// Like [`Self::update_job`], for an edit that may end the job's last grant. Pods that still
    /// count then are expected to go, so that no other job is preempted in their place.
    fn release(
        &mut self,
        uid: &Uid,
        now: Timestamp,
        edit: impl FnOnce(&mut Job) -> Vec<LedgerEntry>,
    ) {
        let mut until = None;
        self.update_job(uid, |job| {
            let changed = edit(job);
            // A watch that lags may not have shown the pods yet.
            let may_have_pods = job.has_pods() || job.request().is_some();
            if job.entries.is_empty() && !changed.is_empty() && may_have_pods {
                until = Some(now + WATCH_LAG);
                job.releasing_until = until;
            }
            changed
        });
        self.releases.extend(until.map(|until| (until, uid.clone())));
    }

    fn remove_job(&mut self, uid: &Uid) -> Option<Box<Job>> {
        let job = self.jobs.remove(uid)?;
        if let Some((QueueRef { pool_id, queue_id }, key)) = &job.waiting_in {
            self.pools[*pool_id].queues[*queue_id].waiting.remove(key);
            self.dirty_pools.insert(*pool_id);
        }
        for QueueRef { pool_id, queue_id } in &job.admitted_in {
            self.pools[*pool_id].queues[*queue_id].admitted.remove(uid);
            self.dirty_pools.insert(*pool_id);
        }
        Some(job)
    }

    /// Adds the job to the queues that it is admitted to or waits in. Drops a job that is in none.
    fn insert_job(&mut self, uid: Uid, mut job: Box<Job>) {
        self.seating.stale.insert(uid.clone());
        if !job.has_claim() && !job.has_pods() {
            return;
        }
        let queue_refs = job.open_entries().filter_map(|entry| self.queue_of(entry));
        job.admitted_in = queue_refs.collect();
        let mut excess = job.excess();
        if job.admitted_in.is_empty() && job.has_pods() {
            let claimed = job.claim.queue().and_then(|queue| self.queue_refs.get(queue).copied());
            let queue = claimed.or_else(|| self.chosen_queue(&job.identity, &job.labels));
            job.admitted_in.extend(queue);
        }
        // What its pods already take without a grant need not be found again for its request.
        let taken = if job.may_have_stale_pods() { Resources::new() } else { excess.clone() };
        for &queue_ref @ QueueRef { pool_id, queue_id } in &job.admitted_in {
            let entries =
                job.open_entries().filter(|entry| self.queue_of(entry) == Some(queue_ref));
            let excess = std::mem::take(&mut excess);
            let admitted = job.as_admitted(&uid, &self.pools[pool_id], queue_id, entries, &excess);
            self.pools[pool_id].queues[queue_id].admitted.insert(uid.clone(), admitted);
            self.dirty_pools.insert(pool_id);
        }
        job.waiting_in = job.pending_request().and_then(|request| {
            let queue_ref @ QueueRef { pool_id, queue_id } =
                *self.queue_refs.get(&request.queue)?;
            let is_counted_here = job.admitted_in.first() == Some(&queue_ref);
            let taken = if is_counted_here { taken } else { Resources::new() };
            let is_leaving = job.releasing_until.is_some() && !job.pods.bound.is_empty();
            let pending = QuotaRequest { claim: &job.claim, request, taken, is_leaving };
            let pool = &mut self.pools[pool_id];
            let key = SortKey {
                is_growth: job.claim.terms.is_elastic && job.claim.grant.is_some(),
                priority: Reverse(pool.queues[queue_id].capped_priority(job.claim.terms.priority)),
                created: job.created,
                first_request: job.claim.first,
                uid: uid.clone(),
            };
            let waiter = match job.rejection() {
                Some(_) => WaitingJob::default(),
                None => WaitingJob::new(pool, queue_id, &pending, &mut self.space.fleet),
            };
            pool.queues[queue_id].waiting.insert(key.clone(), waiter);
            self.dirty_pools.insert(pool_id);
            Some((queue_ref, key))
        });
        self.dirty_jobs.insert(uid.clone());
        self.jobs.insert(uid, job);
    }

    /// A job that started before any queue covered it counts against its queue at once, even before
    /// its reconciler records that queue in the claim.
    fn queue_of(&self, entry: &LedgerEntry) -> Option<QueueRef> {
        if let Some(queue) = &entry.queue {
            return self.queue_refs.get(queue).copied();
        }
        self.chosen_queue(&entry.job, &entry.labels)
    }

    fn chosen_queue(&self, job: &Identity, job_labels: &Labels) -> Option<QueueRef> {
        let namespace = &job.namespace;
        let labels = self.namespaces.get(namespace).unwrap_or(const { &Labels::new() });
        let coverage = Coverage::new(&self.queues, namespace, labels);
        self.queue_refs.get(&queue_for(&coverage, job_labels)?.meta.name).copied()
    }

    fn queue(&self, QueueRef { pool_id, queue_id }: QueueRef) -> &QueueSnapshot {
        &self.pools[pool_id].queues[queue_id]
    }
}
