//! The leader's in-memory state of all queues and jobs. Nothing here does I/O or reads a clock.
//!
//! Its inputs are reconcilers' reports and lists of jobs. Its outputs are changes to the ledger
//! and, once those are stored, the decisions that depend on them.

mod budgets;
mod decisions;
mod ingest;
mod job;
mod run_times;
mod sanitize;
#[cfg(test)]
mod tests;
mod views;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use slipway_kinds::Kind;
use slipway_reconcile::{Coverage, QueueView};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_store::{LedgerEntry, MeanRunTime, Revocation, trim_labels};

pub use self::budgets::Account;
use self::budgets::Accounts;
pub use self::ingest::JobList;
use self::ingest::KnownJob;
use self::job::{Job, Rejection};
use self::run_times::RunTimes;
use crate::schedule::{self, Admission, Pool, Preemption, QueueSnapshot, SortKey, Uid, WaitingJob};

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
    /// The jobs that request or hold quota.
    jobs: BTreeMap<Uid, Job>,
    /// Every job that exists, or was deleted since the last list.
    known: HashMap<Uid, KnownJob>,
    /// The `resourceVersion` of each kind's last list.
    list_versions: HashMap<Kind, u64>,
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
            let job = job.or_insert_with(|| Job::new(entry.job.clone()));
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
        for (uid, job) in std::mem::take(&mut self.jobs) {
            self.insert_job(uid, job);
        }
    }

    /// Marks every pool and job dirty, since budgets, timeouts and resends depend on the time.
    pub fn mark_all_dirty(&mut self) {
        self.dirty_pools.extend(0..self.pools.len());
        self.dirty_jobs.extend(self.jobs.keys().cloned());
    }

    /// Runs a scheduling cycle for each dirty pool. Does nothing until the jobs have been listed
    /// and all of [`Self::missing_accounts`] have been opened.
    pub fn decide(&mut self, now: Timestamp) {
        if !self.is_synced() || !self.missing_accounts(now).is_empty() {
            return;
        }
        for pool_id in std::mem::take(&mut self.dirty_pools) {
            self.enforce_budgets(pool_id, now);
            let result = schedule::decide(&self.pools[pool_id], now);
            for (queue, state) in self.pools[pool_id].queues.iter_mut().zip(result.cycle_states) {
                queue.cycle_state = state;
            }
            for Preemption { victim, preemptor } in &result.preemptions {
                self.revoke(victim, self.preemption_cause(victim, preemptor), now);
            }
            for Admission { uid, flavor } in result.admissions {
                self.update_job(&uid, |job| job.grant(flavor, now).into_iter().collect());
            }
            // A cycle's preemptions are limited in number, so a pool that had any stays dirty.
            if result.preemptions.is_empty() {
                self.dirty_pools.remove(&pool_id);
            }
        }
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
                self.accounts.charge(&entry, job.gone.is_some());
            }
            self.unsaved.insert((uid.clone(), entry.number), entry);
        }
        self.insert_job(uid.clone(), job);
    }

    fn remove_job(&mut self, uid: &Uid) -> Option<Job> {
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
    fn insert_job(&mut self, uid: Uid, mut job: Job) {
        if job.entries.is_empty() && job.request().is_none() {
            return;
        }
        let queue_refs = job.open_entries().filter_map(|entry| self.queue_of(entry));
        job.admitted_in = queue_refs.collect();
        for &queue_ref @ QueueRef { pool_id, queue_id } in &job.admitted_in {
            let entries =
                job.open_entries().filter(|entry| self.queue_of(entry) == Some(queue_ref));
            let admitted_job = job.as_admitted(&uid, &self.pools[pool_id], queue_id, entries);
            self.pools[pool_id].queues[queue_id].admitted.insert(uid.clone(), admitted_job);
            self.dirty_pools.insert(pool_id);
        }
        job.waiting_in = job.pending_request().and_then(|(queue, pending)| {
            let queue_ref @ QueueRef { pool_id, queue_id } = *self.queue_refs.get(queue)?;
            let pool = &mut self.pools[pool_id];
            let key = SortKey {
                priority: Reverse(pool.queues[queue_id].capped_priority(job.claim.terms.priority)),
                created: job.created,
                first_request: job.claim.first,
                uid: uid.clone(),
            };
            let waiter = match job.rejection() {
                Some(_) => WaitingJob::default(),
                None => pool.waiter(queue_id, pending),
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
        let namespace = &entry.job.namespace;
        let labels = self.namespaces.get(namespace).unwrap_or(const { &Labels::new() });
        let coverage = Coverage::new(&self.queues, namespace, labels);
        let chosen = coverage.choose(&entry.labels, None).ok().flatten();
        self.queue_refs.get(&chosen.or(coverage.default_queue())?.meta.name).copied()
    }

    fn queue(&self, QueueRef { pool_id, queue_id }: QueueRef) -> &QueueSnapshot {
        &self.pools[pool_id].queues[queue_id]
    }
}
