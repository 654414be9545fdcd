//! One scheduling cycle over a pool's waiting jobs.
//!
//! Nominated jobs go first, then those that fit their queue's own quota, then the borrowers: one at
//! a time, from the queue with the smallest share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use jiff::Timestamp;
use slipway_resources::queue::QueueState;

use super::pool::{AdmittedJob, Assignment, CycleState, Needs, Pool, SortKey, Uid, WaitingJob};
use super::preemption::{Victim, VictimSearch};
use super::usage::Usage;
use super::waitlist::Cursor;

/// Limits a queue's searches for victims in one cycle, since each visits every admitted job.
const MAX_SEARCHES: usize = 16;

#[derive(Debug, Default)]
pub struct CycleResult {
    /// Each job with its flavor.
    pub grants: Vec<(Uid, Option<String>)>,
    /// Each victim with the job that it makes way for.
    pub preemptions: Vec<(Uid, Uid)>,
    /// By queue.
    pub cycle_states: Vec<CycleState>,
}

pub fn decide(pool: &Pool, now: Timestamp) -> CycleResult {
    let mut cycle = Cycle::new(pool, now);
    let queues = pool.queues.iter().enumerate();
    let active = queues.filter(|(_, queue)| queue.state() == QueueState::Active);
    for (queue_id, queue) in active.clone() {
        let nominated = queue.cycle_state.nominated.iter();
        for (key, waiter) in nominated.filter_map(|key| queue.waiting.get_key_value(key)) {
            let Some(action) = cycle
                .try_grant(queue_id, waiter)
                .or_else(|| cycle.try_nominate(queue_id, key, waiter))
            else {
                continue;
            };
            cycle.apply(queue_id, key, action);
            cycle.handled.insert(&key.uid);
        }
    }
    let mut cursors = Vec::from_iter(pool.queues.iter().map(|queue| queue.waiting.cursor()));
    let mut borrowers = BinaryHeap::new();
    for (queue_id, _) in active {
        borrowers.extend(cycle.scan(queue_id, &mut cursors[queue_id], false));
    }
    while let Some(Reverse((.., queue_id))) = borrowers.pop() {
        borrowers.extend(cycle.scan(queue_id, &mut cursors[queue_id], true));
    }
    cycle.result
}

/// A queue's claim to borrow next: its share, then the age of the job that would.
type BorrowKey = Reverse<(i64, Timestamp, u64, usize)>;

enum Action<'a> {
    Grant(&'a Assignment),
    /// The job will fit once these victims, and the jobs that are already stopping, are gone.
    Nominate(&'a Assignment, Vec<Victim<'a>>),
    /// The job has waited at the head for `reserveAfterSeconds`, so its quota is reserved for it.
    Reserve(&'a Assignment),
}

struct Cycle<'a> {
    pool: &'a Pool,
    now: Timestamp,
    current: Usage<'a>,
    /// `current`, plus the quota of nominated jobs and reservations.
    reserved: Usage<'a>,
    /// `reserved`, minus the jobs that are stopping.
    after_stops: Usage<'a>,
    /// The usage that waiting would not free: each queue's use of its own quota, and stuck jobs.
    long_term: Usage<'a>,
    stuck: Usage<'a>,
    stuck_jobs: Vec<Victim<'a>>,
    /// A revocation is overdue and unacknowledged. Preempting more jobs would free nothing now, and
    /// they would all stop when their reconciler comes back.
    has_unacknowledged_victim: bool,
    preempted: HashSet<&'a str>,
    handled: HashSet<&'a str>,
    progress: Vec<QueueProgress<'a>>,
    result: CycleResult,
}

#[derive(Default)]
struct QueueProgress<'a> {
    head: Option<&'a SortKey>,
    searches: usize,
    /// Requests for which no victims were found. A later job with the same request would fail too.
    failed_searches: Vec<&'a Needs>,
}

impl<'a> Cycle<'a> {
    fn new(pool: &'a Pool, now: Timestamp) -> Self {
        let current = Usage::current(pool);
        let (mut after_stops, mut stuck, mut long_term) =
            (current.clone(), Usage::empty(pool), current.clone());
        let (mut stuck_jobs, mut has_unacknowledged_victim) = (Vec::new(), false);
        let mut result = CycleResult::default();
        for (queue_id, queue) in pool.queues.iter().enumerate() {
            for job in queue.admitted.values() {
                match job.stopping {
                    Some(stopping) if stopping.overdue_at <= now => {
                        stuck.add(queue_id, &job.needs);
                        stuck_jobs.push((queue_id, job));
                        has_unacknowledged_victim |= !stopping.is_acknowledged;
                    }
                    Some(_) => after_stops.remove(queue_id, &job.needs),
                    None => {}
                }
            }
            for &dim in &queue.limited {
                let own = current.used(queue_id, dim) - current.borrowed(queue_id, dim).max(0);
                long_term.set(queue_id, dim, own.max(stuck.used(queue_id, dim)));
            }
            let mut head_since = queue.cycle_state.head_since.clone();
            head_since.retain(|key, _| queue.waiting.contains_key(key));
            result.cycle_states.push(CycleState { head_since, ..CycleState::default() });
        }
        Self {
            pool,
            now,
            reserved: current.clone(),
            current,
            after_stops,
            long_term,
            stuck,
            stuck_jobs,
            has_unacknowledged_victim,
            preempted: HashSet::new(),
            handled: HashSet::new(),
            progress: pool.queues.iter().map(|_| QueueProgress::default()).collect(),
            result,
        }
    }

    /// Schedules a queue's jobs in order until one would borrow, and returns that job's key. With
    /// `may_borrow`, the first such job is scheduled too.
    fn scan(
        &mut self,
        queue_id: usize,
        waiters: &mut Cursor<'a>,
        mut may_borrow: bool,
    ) -> Option<BorrowKey> {
        while let Some((key, waiter)) = waiters.peek() {
            if self.handled.contains(&*key.uid) {
                waiters.advance();
                continue;
            }
            let Some(action) = self.choose_action(queue_id, key, waiter) else {
                // Later jobs of the same class would get the same result.
                waiters.skip_class();
                continue;
            };
            let borrows = matches!(action, Action::Grant(assignment) | Action::Reserve(assignment)
                if !self.reserved.is_within_quota(queue_id, &assignment.needs));
            if borrows && !std::mem::take(&mut may_borrow) {
                let share = self.current.share(queue_id);
                return Some(Reverse((share, key.created, key.first_request, queue_id)));
            }
            self.apply(queue_id, key, action);
            waiters.advance();
        }
        None
    }

    fn choose_action(
        &mut self,
        queue_id: usize,
        key: &'a SortKey,
        waiter: &'a WaitingJob,
    ) -> Option<Action<'a>> {
        self.try_grant(queue_id, waiter)
            .or_else(|| self.try_nominate(queue_id, key, waiter))
            .or_else(|| {
                self.record_blocker(queue_id, key, waiter);
                self.try_reserve(queue_id, key, waiter)
            })
    }

    /// Another queue's reservation blocks borrowing, but never the use of a queue's own quota.
    fn try_grant(&self, queue_id: usize, waiter: &'a WaitingJob) -> Option<Action<'a>> {
        let mut assignments = self.pool.queues[queue_id].allowed_assignments(waiter);
        let is_own = |it: &&Assignment| {
            self.reserved.is_within_quota(queue_id, &it.needs)
                && self.current.fits(queue_id, &it.needs)
        };
        let own = assignments.clone().find(is_own);
        own.or_else(|| assignments.find(|it| self.reserved.fits(queue_id, &it.needs)))
            .map(Action::Grant)
    }

    fn try_nominate(
        &mut self,
        queue_id: usize,
        key: &'a SortKey,
        waiter: &'a WaitingJob,
    ) -> Option<Action<'a>> {
        let queue = &self.pool.queues[queue_id];
        let assignments = queue.allowed_assignments(waiter);
        if let Some(assignment) =
            assignments.clone().find(|it| self.after_stops.fits(queue_id, &it.needs))
        {
            // A borrower is not nominated for quota that is being released, and needs no victims.
            let has_claim = self.after_stops.is_within_quota(queue_id, &assignment.needs)
                || queue.cycle_state.nominated.contains(key);
            return has_claim.then_some(Action::Nominate(assignment, Vec::new()));
        }
        let progress = &mut self.progress[queue_id];
        for assignment in assignments.filter(|_| !self.has_unacknowledged_victim) {
            if progress.searches == MAX_SEARCHES
                || progress.failed_searches.contains(&&assignment.needs)
            {
                continue;
            }
            progress.searches += 1;
            let search = VictimSearch {
                pool: self.pool,
                usage: &self.after_stops,
                queue_id,
                priority: key.priority.0,
                needs: &assignment.needs,
                preempted: &self.preempted,
                now: self.now,
            };
            match search.run() {
                Some(victims) => return Some(Action::Nominate(assignment, victims)),
                None => progress.failed_searches.push(&assignment.needs),
            }
        }
        None
    }

    /// Quota is reserved only for the first job that would fit after waiting.
    fn try_reserve(
        &mut self,
        queue_id: usize,
        key: &'a SortKey,
        waiter: &'a WaitingJob,
    ) -> Option<Action<'a>> {
        if self.progress[queue_id].head.is_some_and(|head| head != key) {
            return None;
        }
        let queue = &self.pool.queues[queue_id];
        let reachable = |dim| self.long_term.free_if(queue_id, dim, self.stuck.used(queue_id, dim));
        let is_in_reach =
            |it: &&Assignment| it.whole.iter().all(|&(dim, amount)| amount <= reachable(dim));
        let assignment = queue.allowed_assignments(waiter).find(is_in_reach)?;
        self.progress[queue_id].head = Some(key);
        let since =
            self.result.cycle_states[queue_id].head_since.entry(key.clone()).or_insert(self.now);
        (self.now.duration_since(*since) >= queue.object.spec.reserve_after())
            .then_some(Action::Reserve(assignment))
    }

    fn record_blocker(&mut self, queue_id: usize, key: &SortKey, waiter: &WaitingJob) {
        if self.stuck_jobs.is_empty() || self.result.cycle_states[queue_id].blocked.is_some() {
            return;
        }
        let needs = self.pool.queues[queue_id]
            .allowed_assignments(waiter)
            .flat_map(|assignment| &assignment.needs);
        let lacking = needs.filter(|&&(dim, amount)| amount > self.current.free(queue_id, dim));
        let is_blocking = |(other_id, job): &&(usize, &AdmittedJob)| {
            lacking.clone().any(|&(dim, _)| {
                job.amount(dim) > 0
                    && (*other_id == queue_id || self.current.borrowed(*other_id, dim) > 0)
            })
        };
        let blocker = self.stuck_jobs.iter().find(is_blocking);
        self.result.cycle_states[queue_id].blocked =
            blocker.map(|(_, job)| (key.uid.clone(), job.uid.clone()));
    }

    fn apply(&mut self, queue_id: usize, key: &'a SortKey, action: Action<'a>) {
        let (Action::Grant(assignment)
        | Action::Nominate(assignment, _)
        | Action::Reserve(assignment)) = action;
        self.reserved.add(queue_id, &assignment.needs);
        self.after_stops.add(queue_id, &assignment.needs);
        match action {
            Action::Grant(_) => {
                self.current.add(queue_id, &assignment.needs);
                self.result.grants.push((key.uid.clone(), assignment.flavor.clone()));
            }
            Action::Nominate(_, victims) => {
                self.result.cycle_states[queue_id].nominated.insert(key.clone());
                for (other_id, victim) in victims {
                    self.after_stops.remove(other_id, &victim.needs);
                    self.preempted.insert(&victim.uid);
                    self.result.preemptions.push((victim.uid.clone(), key.uid.clone()));
                }
            }
            Action::Reserve(_) => {}
        }
    }
}
