//! All that the leader knows, and what it decides. Nothing here does I/O or reads a clock.
//!
//! Reports and listings go in. Out come changes to the ledger and then, once those are stored, the
//! decisions that rest on them.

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
pub use self::ingest::Listing;
use self::ingest::Seen;
use self::job::Job;
use self::run_times::RunTimes;
use crate::schedule::{self, Decided, Line, Pool, Turn, Uid, Waiter};

type Labels = BTreeMap<String, String>;
/// A queue's pool, and its line there.
type Place = (usize, usize);

#[derive(Default)]
pub struct Book {
    queues: Vec<Arc<QueueView>>,
    namespaces: HashMap<String, Labels>,
    pools: Vec<Pool>,
    places: HashMap<String, Place>,
    /// The jobs that ask for quota or hold some.
    jobs: BTreeMap<Uid, Job>,
    /// Every job that exists, or has gone since the last listing.
    seen: HashMap<Uid, Seen>,
    /// The version of each kind's last listing.
    listed: HashMap<Kind, u64>,
    accounts: Accounts,
    run_times: RunTimes,
    unsaved: BTreeMap<(Uid, u64), LedgerEntry>,
    /// Pools and jobs that have changed since they were last looked at.
    stirred_pools: BTreeSet<usize>,
    stirred_jobs: BTreeSet<Uid>,
}

impl Book {
    /// Starts from the ledger's open grants.
    pub fn new(held: Vec<LedgerEntry>, run_times: &[MeanRunTime]) -> Self {
        let mut book = Self { run_times: RunTimes::new(run_times), ..Self::default() };
        for mut entry in held {
            // The ledger takes an open grant whose end its totals could not hold.
            entry.resources = sanitize::chargeable(entry.resources);
            trim_labels(&mut entry.labels);
            let job = book.jobs.entry(entry.job.uid.as_str().into());
            let job = job.or_insert_with(|| Job::new(entry.job.clone()));
            job.entries.insert(entry.number, entry.into());
        }
        book
    }

    /// Takes in the Queues, and the labels of the namespaces.
    pub fn configure(&mut self, queues: Vec<Arc<QueueView>>, namespaces: HashMap<String, Labels>) {
        let selects = queues.iter().any(|queue| queue.spec.namespace_selector.is_some());
        let is_same = QueueView::are_alike(&queues, &self.queues)
            && (!selects || namespaces == self.namespaces);
        (self.queues, self.namespaces) = (queues, namespaces);
        if is_same {
            return;
        }
        let old = std::mem::take(&mut self.pools).into_iter().flat_map(|pool| pool.lines);
        let mut standings: HashMap<_, _> =
            old.map(|it| (it.name().to_owned(), it.standing)).collect();
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for queue in &self.queues {
            let pool = queue.spec.pool.as_ref().ok_or(&queue.meta.name);
            pools.entry(pool).or_default().push(queue.clone());
        }
        self.pools = pools.into_values().map(Pool::new).collect();
        self.places.clear();
        for (at, pool) in self.pools.iter_mut().enumerate() {
            for (line, queue) in pool.lines.iter_mut().enumerate() {
                queue.standing = standings.remove(queue.name()).unwrap_or_default();
                self.places.insert(queue.name().to_owned(), (at, line));
            }
        }
        self.stirred_pools.clear();
        for (uid, job) in std::mem::take(&mut self.jobs) {
            self.put(uid, job);
        }
    }

    /// Has everything looked at again, for what only the passing of time changes.
    pub fn stir(&mut self) {
        self.stirred_pools.extend(0..self.pools.len());
        self.stirred_jobs.extend(self.jobs.keys().cloned());
    }

    /// Grants and revokes. It does nothing until the jobs have been listed, and until the ledger has
    /// been asked for every one of [`Self::missing_accounts`].
    pub fn decide(&mut self, now: Timestamp) {
        if !self.is_listed() || !self.missing_accounts(now).is_empty() {
            return;
        }
        for at in std::mem::take(&mut self.stirred_pools) {
            self.enforce_budgets(at, now);
            let Decided { grants, preemptions, standings } = schedule::decide(&self.pools[at], now);
            for (queue, standing) in self.pools[at].lines.iter_mut().zip(standings) {
                queue.standing = standing;
            }
            for (victim, winner) in &preemptions {
                self.revoke(victim, self.preemption(victim, winner), now);
            }
            for (uid, flavor) in grants {
                self.change(&uid, |job| job.grant(flavor, now).into_iter().collect());
            }
            // Only a preemption can leave more to do: the number of them in a pass is bounded.
            if preemptions.is_empty() {
                self.stirred_pools.remove(&at);
            }
        }
    }

    /// What must be in the ledger before [`Self::answers`] is called.
    pub fn take_unsaved(&mut self) -> Vec<LedgerEntry> {
        std::mem::take(&mut self.unsaved).into_values().collect()
    }

    /// The ledger will not take this entry. If it is a grant that the job has yet to hear of, that
    /// is taken back, and the job waits.
    pub fn refused(&mut self, entry: &LedgerEntry, cause: String) {
        self.change(&entry.job.uid.as_str().into(), |job| {
            if job.request().is_some_and(|request| request.number == entry.number) {
                job.entries.remove(&entry.number);
                job.objection = Some((entry.number, cause));
            }
            Vec::new()
        });
    }

    /// How many jobs ask for or hold something that makes no sense.
    pub fn faulty_claims(&self) -> usize {
        let holds_nonsense =
            |job: &Job| job.claim.grant.iter().any(|it| sanitize::fault(&it.pods).is_some());
        self.jobs.values().filter(|job| job.objection().is_some() || holds_nonsense(job)).count()
    }

    fn preemption(&self, victim: &Uid, winner: &Uid) -> Cause {
        let (victim, winner) = (&self.jobs[victim], &self.jobs[winner]);
        let queue = winner.claim.queue().unwrap_or_default();
        if victim.claim.queue() == Some(queue) {
            let winner = winner.title_for(victim);
            return Cause::new(
                QueueReason::Preempted,
                format!("Preempted for {winner}, which has a higher priority."),
            );
        }
        Cause::new(
            QueueReason::Reclaimed,
            format!("Queue {queue} took back the quota that it had lent."),
        )
    }

    fn revoke(&mut self, uid: &Uid, cause: Cause, at: Timestamp) {
        self.change(uid, |job| {
            let revocation = Revocation { at, cause };
            job.entries.values_mut().for_each(|entry| entry.revocation = Some(revocation.clone()));
            job.open_entries().cloned().collect()
        });
    }

    /// `edit` returns the entries that it has changed.
    fn change(&mut self, uid: &Uid, edit: impl FnOnce(&mut Job) -> Vec<LedgerEntry>) {
        let Some(mut job) = self.take(uid) else { return };
        for entry in edit(&mut job) {
            if entry.ended_at.is_some() {
                self.run_times.learn(&entry);
                self.accounts.charge(&entry, job.gone.is_some());
            }
            self.unsaved.insert((uid.clone(), entry.number), entry);
        }
        self.put(uid.clone(), job);
    }

    fn take(&mut self, uid: &Uid) -> Option<Job> {
        let job = self.jobs.remove(uid)?;
        if let Some(((pool, line), turn)) = &job.waits_in {
            self.pools[*pool].lines[*line].waiting.remove(turn);
            self.stirred_pools.insert(*pool);
        }
        for (pool, line) in &job.holds_in {
            self.pools[*pool].lines[*line].holding.remove(uid);
            self.stirred_pools.insert(*pool);
        }
        Some(job)
    }

    /// Files the job in the queues that it holds quota of or waits in, or else forgets it.
    fn put(&mut self, uid: Uid, mut job: Job) {
        if job.entries.is_empty() && job.request().is_none() {
            return;
        }
        let places = job.open_entries().filter_map(|entry| self.place_of(entry));
        job.holds_in = places.collect();
        for &place @ (pool, line) in &job.holds_in {
            let entries = job.open_entries().filter(|entry| self.place_of(entry) == Some(place));
            let holder = job.holder(&uid, &self.pools[pool], line, entries);
            self.pools[pool].lines[line].holding.insert(uid.clone(), holder);
            self.stirred_pools.insert(pool);
        }
        job.waits_in = job.ask().and_then(|(queue, ask)| {
            let place @ (at, line) = *self.places.get(queue)?;
            let pool = &mut self.pools[at];
            let turn = Turn {
                priority: Reverse(pool.lines[line].capped(job.claim.terms.priority)),
                created: job.created,
                first_request: job.claim.first,
                uid: uid.clone(),
            };
            let waiter = match job.objection() {
                Some(_) => Waiter::default(),
                None => pool.waiter(line, ask),
            };
            pool.lines[line].waiting.insert(turn.clone(), waiter);
            self.stirred_pools.insert(at);
            Some((place, turn))
        });
        self.stirred_jobs.insert(uid.clone());
        self.jobs.insert(uid, job);
    }

    /// A job that ran before a queue came to cover it counts at once, ahead of its adoption.
    fn place_of(&self, entry: &LedgerEntry) -> Option<Place> {
        if let Some(queue) = &entry.queue {
            return self.places.get(queue).copied();
        }
        let (namespace, none) = (&entry.job.namespace, Labels::new());
        let labels = self.namespaces.get(namespace).unwrap_or(&none);
        let coverage = Coverage::new(&self.queues, namespace, labels);
        let chosen = coverage.choose(&entry.labels, None).ok().flatten();
        self.places.get(&chosen.or(coverage.default_queue())?.meta.name).copied()
    }

    fn line(&self, (pool, line): Place) -> &Line {
        &self.pools[pool].lines[line]
    }
}
