//! One scheduling cycle over a pool's waiting jobs.
//!
//! Nominated jobs go first, then those that fit their queue's own quota, then the borrowers: one at
//! a time, from the queue with the smallest share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use jiff::Timestamp;
use slipway_resources::queue::QueueState;

use super::pool::{
    AdmittedJob, Assignment, Blocked, CycleState, Needs, Pool, SortKey, Uid, WaitingJob,
};
use super::preemption::VictimSearch;
use super::usage::Usage;
use super::waitlist::Cursor;

/// Limits a queue's searches for victims in one cycle, since each visits every admitted job.
const MAX_SEARCHES: usize = 16;

#[derive(Debug, Default)]
pub struct CycleResult {
    pub admissions: Vec<Admission>,
    pub preemptions: Vec<Preemption>,
    /// By queue.
    pub cycle_states: Vec<CycleState>,
}

#[derive(Debug)]
pub struct Admission {
    pub uid: Uid,
    pub flavor: Option<String>,
}

#[derive(Debug)]
pub struct Preemption {
    pub victim: Uid,
    pub preemptor: Uid,
}

pub fn decide(pool: &Pool, now: Timestamp) -> CycleResult {
    let mut cycle = Cycle::new(pool, now);
    let queues = pool.queues.iter().enumerate();
    let active = queues.filter(|(_, queue)| queue.state() == QueueState::Active);
    for (queue_id, queue) in active.clone() {
        let nominated = queue.cycle_state.nominated.iter();
        for (key, waiter) in nominated.filter_map(|key| queue.waiting.get_key_value(key)) {
            let head = Head { queue_id, key, waiter };
            if let Some(action) = cycle.try_grant(head).or_else(|| cycle.try_nominate(head)) {
                cycle.apply(head, action);
                cycle.handled.insert(&key.uid);
            }
        }
    }
    let mut borrowers = BinaryHeap::new();
    for (queue_id, _) in active {
        borrowers.extend(cycle.scan(queue_id, false).map(Reverse));
    }
    while let Some(Reverse(next)) = borrowers.pop() {
        borrowers.extend(cycle.scan(next.queue_id, true).map(Reverse));
    }
    cycle.result
}

/// The order in which queues borrow: by share, then by the age of the job that would borrow.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Borrower {
    share: i64,
    created: Timestamp,
    first_request: u64,
    queue_id: usize,
}

/// The waiting job that is being scheduled.
#[derive(Clone, Copy)]
struct Head<'a> {
    queue_id: usize,
    key: &'a SortKey,
    waiter: &'a WaitingJob,
}

enum Action<'a> {
    Grant(&'a Assignment),
    /// The job will fit once these victims, and the jobs that are already stopping, are gone.
    Nominate(&'a Assignment, Vec<&'a AdmittedJob>),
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
    stuck_jobs: Vec<&'a AdmittedJob>,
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
    cursor: Cursor<'a>,
    /// The one job for which quota may be reserved.
    first_blocked: Option<&'a SortKey>,
    searches: usize,
    /// Requests for which no victims were found. A later job with the same request would fail too.
    failed_searches: Vec<&'a Needs>,
}

impl<'a> Cycle<'a> {
    fn new(pool: &'a Pool, now: Timestamp) -> Self {
        let current = Usage::current(pool);
        let mut cycle = Self {
            pool,
            now,
            current: current.clone(),
            reserved: current.clone(),
            after_stops: current.clone(),
            long_term: current.clone(),
            stuck: Usage::empty(pool),
            stuck_jobs: Vec::new(),
            has_unacknowledged_victim: false,
            preempted: HashSet::new(),
            handled: HashSet::new(),
            progress: Vec::new(),
            result: CycleResult::default(),
        };
        for (queue_id, queue) in pool.queues.iter().enumerate() {
            for job in queue.admitted.values() {
                match job.stopping {
                    Some(stopping) if stopping.overdue_at <= now => {
                        cycle.stuck.add(queue_id, &job.needs);
                        cycle.stuck_jobs.push(job);
                        cycle.has_unacknowledged_victim |= !stopping.is_acknowledged;
                    }
                    Some(_) => cycle.after_stops.remove(queue_id, &job.needs),
                    None => {}
                }
            }
            for &dim in &queue.limited {
                let own = current.used(queue_id, dim) - current.borrowed(queue_id, dim).max(0);
                cycle.long_term.set(queue_id, dim, own.max(cycle.stuck.used(queue_id, dim)));
            }
            let mut head_since = queue.cycle_state.head_since.clone();
            head_since.retain(|key, _| queue.waiting.contains_key(key));
            cycle.result.cycle_states.push(CycleState { head_since, ..CycleState::default() });
            let cursor = queue.waiting.cursor();
            cycle.progress.push(QueueProgress { cursor, ..QueueProgress::default() });
        }
        cycle
    }

    /// Schedules a queue's jobs in order, and stops at one that would borrow. With `may_borrow`,
    /// it stops at the second such job.
    fn scan(&mut self, queue_id: usize, mut may_borrow: bool) -> Option<Borrower> {
        while let Some((key, waiter)) = self.progress[queue_id].cursor.peek() {
            let head = Head { queue_id, key, waiter };
            if !self.handled.contains(&*key.uid) {
                let Some(action) = self.choose_action(head) else {
                    self.progress[queue_id].cursor.skip_class();
                    continue;
                };
                let borrows = matches!(action, Action::Grant(it) | Action::Reserve(it)
                    if !self.reserved.is_within_quota(queue_id, &it.needs));
                if borrows && !std::mem::take(&mut may_borrow) {
                    let SortKey { created, first_request, .. } = *key;
                    let share = self.current.share(queue_id);
                    return Some(Borrower { share, created, first_request, queue_id });
                }
                self.apply(head, action);
            }
            self.progress[queue_id].cursor.advance();
        }
        None
    }

    fn choose_action(&mut self, head: Head<'a>) -> Option<Action<'a>> {
        self.try_grant(head).or_else(|| self.try_nominate(head)).or_else(|| {
            self.record_blocker(head);
            self.try_reserve(head)
        })
    }

    /// Another queue's reservation blocks borrowing, but never the use of a queue's own quota.
    fn try_grant(&self, Head { queue_id, waiter, .. }: Head<'a>) -> Option<Action<'a>> {
        let mut allowed = self.pool.queues[queue_id].allowed_assignments(waiter);
        let own = allowed.clone().find(|Assignment { needs, .. }| {
            self.reserved.is_within_quota(queue_id, needs) && self.current.fits(queue_id, needs)
        });
        own.or_else(|| allowed.find(|it| self.reserved.fits(queue_id, &it.needs)))
            .map(Action::Grant)
    }

    fn try_nominate(&mut self, Head { queue_id, key, waiter }: Head<'a>) -> Option<Action<'a>> {
        let queue = &self.pool.queues[queue_id];
        let allowed = queue.allowed_assignments(waiter);
        if let Some(fit) = allowed.clone().find(|it| self.after_stops.fits(queue_id, &it.needs)) {
            // A borrower is not nominated for quota that is being released, and needs no victims.
            let is_entitled = self.after_stops.is_within_quota(queue_id, &fit.needs)
                || queue.cycle_state.nominated.contains(key);
            return is_entitled.then_some(Action::Nominate(fit, Vec::new()));
        }
        let progress = &mut self.progress[queue_id];
        for assignment in allowed.filter(|_| !self.has_unacknowledged_victim) {
            let needs = &assignment.needs;
            if progress.searches == MAX_SEARCHES || progress.failed_searches.contains(&needs) {
                continue;
            }
            progress.searches += 1;
            let search = VictimSearch {
                pool: self.pool,
                usage: &self.after_stops,
                queue_id,
                priority: key.priority.0,
                needs,
                preempted: &self.preempted,
                now: self.now,
            };
            match search.run() {
                Some(victims) => return Some(Action::Nominate(assignment, victims)),
                None => progress.failed_searches.push(needs),
            }
        }
        None
    }

    /// Quota is reserved only for the first job that would fit after waiting.
    fn try_reserve(&mut self, Head { queue_id, key, waiter }: Head<'a>) -> Option<Action<'a>> {
        if self.progress[queue_id].first_blocked.is_some_and(|first| first != key) {
            return None;
        }
        let queue = &self.pool.queues[queue_id];
        let reachable = |dim| self.long_term.free_if(queue_id, dim, self.stuck.used(queue_id, dim));
        let could_fit = |it: &&Assignment| it.whole.iter().all(|it| it.amount <= reachable(it.dim));
        let assignment = queue.allowed_assignments(waiter).find(could_fit)?;
        self.progress[queue_id].first_blocked = Some(key);
        let since = self.result.cycle_states[queue_id].head_since.entry(key.clone());
        let waited = self.now.duration_since(*since.or_insert(self.now));
        (waited >= queue.object.spec.reserve_after()).then_some(Action::Reserve(assignment))
    }

    fn record_blocker(&mut self, Head { queue_id, key, waiter }: Head) {
        let blocked = &mut self.result.cycle_states[queue_id].blocked;
        if self.stuck_jobs.is_empty() || blocked.is_some() {
            return;
        }
        let needs = self.pool.queues[queue_id].allowed_assignments(waiter).flat_map(|it| &it.needs);
        let lacking = needs.filter(|need| need.amount > self.current.free(queue_id, need.dim));
        let blocker = self.stuck_jobs.iter().find(|job| {
            lacking.clone().any(|need| self.current.frees_for(job, queue_id, need.dim))
        });
        *blocked = blocker.map(|it| Blocked { waiter: key.uid.clone(), stuck_job: it.uid.clone() });
    }

    fn apply(&mut self, Head { queue_id, key, .. }: Head<'a>, action: Action<'a>) {
        let (Action::Grant(chosen) | Action::Nominate(chosen, _) | Action::Reserve(chosen)) =
            action;
        self.reserved.add(queue_id, &chosen.needs);
        self.after_stops.add(queue_id, &chosen.needs);
        match action {
            Action::Grant(_) => {
                self.current.add(queue_id, &chosen.needs);
                let flavor = chosen.flavor.clone();
                self.result.admissions.push(Admission { uid: key.uid.clone(), flavor });
            }
            Action::Nominate(_, victims) => {
                self.result.cycle_states[queue_id].nominated.insert(key.clone());
                for job in victims {
                    self.after_stops.remove(job.queue_id, &job.needs);
                    self.preempted.insert(&job.uid);
                    let victim = job.uid.clone();
                    self.result.preemptions.push(Preemption { victim, preemptor: key.uid.clone() });
                }
            }
            Action::Reserve(_) => {}
        }
    }
}
