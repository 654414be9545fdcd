//! One pass over a pool's waiting jobs.
//!
//! Jobs that were promised quota go first, then those that fit their queue's own quota, then the
//! borrowers: one at a time, from the queue with the smallest share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use jiff::Timestamp;
use slipway_resources::queue::QueueState;

use super::pool::{Choice, Holder, Needs, Pool, Standing, Turn, Uid, Waiter};
use super::preemption::{Search, Victim};
use super::usage::Room;
use super::waitlist::Walk;

/// Each search for victims looks at every running job, so a queue gets only so many in one pass.
const MAX_SEARCHES: usize = 16;

#[derive(Debug, Default)]
pub struct Decided {
    /// Each job with its flavor.
    pub grants: Vec<(Uid, Option<String>)>,
    /// Each victim with the job that it makes way for.
    pub preemptions: Vec<(Uid, Uid)>,
    /// By line.
    pub standings: Vec<Standing>,
}

pub fn decide(pool: &Pool, now: Timestamp) -> Decided {
    let mut pass = Pass::new(pool, now);
    let lines = pool.lines.iter().enumerate();
    let active = lines.filter(|(_, queue)| queue.state() == QueueState::Active);
    for (line, queue) in active.clone() {
        let promised = queue.standing.promised.iter();
        for (turn, waiter) in promised.filter_map(|turn| queue.waiting.get_key_value(turn)) {
            let Some(step) = pass.grant(line, waiter).or_else(|| pass.promise(line, turn, waiter))
            else {
                continue;
            };
            pass.take(line, turn, step);
            pass.served.insert(&turn.uid);
        }
    }
    let mut walks = Vec::from_iter(pool.lines.iter().map(|queue| queue.waiting.walk()));
    let mut borrowers = BinaryHeap::new();
    for (line, _) in active {
        borrowers.extend(pass.walk(line, &mut walks[line], false));
    }
    while let Some(Reverse((.., line))) = borrowers.pop() {
        borrowers.extend(pass.walk(line, &mut walks[line], true));
    }
    pass.decided
}

/// A queue's claim to borrow next: its share, then the age of the job that would.
type Bid = Reverse<(i64, Timestamp, u64, usize)>;

enum Step<'a> {
    Grant(&'a Choice),
    /// It fits once these, and the jobs that are already stopping, have gone.
    Promise(&'a Choice, Vec<Victim<'a>>),
    /// It has been passed for long enough, so nobody else gets what it needs.
    Keep(&'a Choice),
}

struct Pass<'a> {
    pool: &'a Pool,
    now: Timestamp,
    held: Room<'a>,
    /// With what is promised and kept too.
    claimed: Room<'a>,
    /// The same, without the jobs that are stopping.
    settled: Room<'a>,
    /// What waiting would not free: each queue's use of its own quota, and what is stuck.
    lasting: Room<'a>,
    stuck: Room<'a>,
    stuck_jobs: Vec<Victim<'a>>,
    /// A reconciler does not answer. More victims would only be told in vain, and all stop later.
    has_silent_victim: bool,
    preempted: HashSet<&'a str>,
    served: HashSet<&'a str>,
    progress: Vec<Progress<'a>>,
    decided: Decided,
}

#[derive(Default)]
struct Progress<'a> {
    front: Option<&'a Turn>,
    searches: usize,
    /// No victims were found for these, and later waiters have no more to choose from.
    hopeless: Vec<&'a Needs>,
}

impl<'a> Pass<'a> {
    fn new(pool: &'a Pool, now: Timestamp) -> Self {
        let held = Room::held(pool);
        let (mut settled, mut stuck, mut lasting) = (held.clone(), Room::empty(pool), held.clone());
        let (mut stuck_jobs, mut has_silent_victim) = (Vec::new(), false);
        let mut decided = Decided::default();
        for (line, queue) in pool.lines.iter().enumerate() {
            for holder in queue.holding.values() {
                match holder.leaving {
                    Some(leaving) if leaving.overdue_at <= now => {
                        stuck.add(line, &holder.needs);
                        stuck_jobs.push((line, holder));
                        has_silent_victim |= !leaving.is_heard;
                    }
                    Some(_) => settled.remove(line, &holder.needs),
                    None => {}
                }
            }
            for &at in &queue.limited {
                let own = held.used(line, at) - held.borrowed(line, at).max(0);
                lasting.set(line, at, own.max(stuck.used(line, at)));
            }
            let mut front_since = queue.standing.front_since.clone();
            front_since.retain(|turn, _| queue.waiting.contains_key(turn));
            decided.standings.push(Standing { front_since, ..Standing::default() });
        }
        Self {
            pool,
            now,
            claimed: held.clone(),
            held,
            settled,
            lasting,
            stuck,
            stuck_jobs,
            has_silent_victim,
            preempted: HashSet::new(),
            served: HashSet::new(),
            progress: pool.lines.iter().map(|_| Progress::default()).collect(),
            decided,
        }
    }

    /// Goes down the queue until a job would borrow. If it is the queue's turn, one may.
    fn walk(&mut self, line: usize, waiters: &mut Walk<'a>, mut may_borrow: bool) -> Option<Bid> {
        while let Some((turn, waiter)) = waiters.peek() {
            if self.served.contains(&*turn.uid) {
                waiters.advance();
                continue;
            }
            let Some(step) = self.consider(line, turn, waiter) else {
                // Those behind it have no better claim to the same quota.
                waiters.skip_size();
                continue;
            };
            let borrows = matches!(step, Step::Grant(choice) | Step::Keep(choice)
                if !self.claimed.is_within_quota(line, &choice.needs));
            if borrows && !std::mem::take(&mut may_borrow) {
                let share = self.held.share(line);
                return Some(Reverse((share, turn.created, turn.first_request, line)));
            }
            self.take(line, turn, step);
            waiters.advance();
        }
        None
    }

    fn consider(&mut self, line: usize, turn: &'a Turn, waiter: &'a Waiter) -> Option<Step<'a>> {
        self.grant(line, waiter).or_else(|| self.promise(line, turn, waiter)).or_else(|| {
            self.name_blocker(line, turn, waiter);
            self.keep(line, turn, waiter)
        })
    }

    /// What is kept for another queue holds back borrowers, but never an owner.
    fn grant(&self, line: usize, waiter: &'a Waiter) -> Option<Step<'a>> {
        let mut choices = self.pool.lines[line].open_choices(waiter);
        let is_own = |it: &&Choice| {
            self.claimed.is_within_quota(line, &it.needs) && self.held.fits(line, &it.needs)
        };
        let own = choices.clone().find(is_own);
        own.or_else(|| choices.find(|it| self.claimed.fits(line, &it.needs))).map(Step::Grant)
    }

    fn promise(&mut self, line: usize, turn: &'a Turn, waiter: &'a Waiter) -> Option<Step<'a>> {
        let queue = &self.pool.lines[line];
        let choices = queue.open_choices(waiter);
        if let Some(choice) = choices.clone().find(|it| self.settled.fits(line, &it.needs)) {
            // A mere borrower has no claim on what others leave, and no need for victims either.
            let has_claim = self.settled.is_within_quota(line, &choice.needs)
                || queue.standing.promised.contains(turn);
            return has_claim.then_some(Step::Promise(choice, Vec::new()));
        }
        let progress = &mut self.progress[line];
        for choice in choices.filter(|_| !self.has_silent_victim) {
            if progress.searches == MAX_SEARCHES || progress.hopeless.contains(&&choice.needs) {
                continue;
            }
            progress.searches += 1;
            let search = Search {
                pool: self.pool,
                room: &self.settled,
                line,
                priority: turn.priority.0,
                needs: &choice.needs,
                taken: &self.preempted,
                now: self.now,
            };
            match search.run() {
                Some(victims) => return Some(Step::Promise(choice, victims)),
                None => progress.hopeless.push(&choice.needs),
            }
        }
        None
    }

    /// Quota is kept only for the first job that waiting would help.
    fn keep(&mut self, line: usize, turn: &'a Turn, waiter: &'a Waiter) -> Option<Step<'a>> {
        if self.progress[line].front.is_some_and(|front| front != turn) {
            return None;
        }
        let queue = &self.pool.lines[line];
        let reach = |at| self.lasting.free_if(line, at, self.stuck.used(line, at));
        let is_in_reach = |it: &&Choice| it.whole.iter().all(|&(at, amount)| amount <= reach(at));
        let choice = queue.open_choices(waiter).find(is_in_reach)?;
        self.progress[line].front = Some(turn);
        let since =
            self.decided.standings[line].front_since.entry(turn.clone()).or_insert(self.now);
        (self.now.duration_since(*since) >= queue.queue.spec.reserve_after())
            .then_some(Step::Keep(choice))
    }

    fn name_blocker(&mut self, line: usize, turn: &Turn, waiter: &Waiter) {
        if self.stuck_jobs.is_empty() || self.decided.standings[line].blocked.is_some() {
            return;
        }
        let needs = self.pool.lines[line].open_choices(waiter).flat_map(|choice| &choice.needs);
        let lacking = needs.filter(|&&(at, amount)| amount > self.held.free(line, at));
        let is_in_the_way = |(theirs, holder): &&(usize, &Holder)| {
            lacking.clone().any(|&(at, _)| {
                holder.amount(at) > 0 && (*theirs == line || self.held.borrowed(*theirs, at) > 0)
            })
        };
        let blocker = self.stuck_jobs.iter().find(is_in_the_way);
        self.decided.standings[line].blocked =
            blocker.map(|(_, holder)| (turn.uid.clone(), holder.uid.clone()));
    }

    fn take(&mut self, line: usize, turn: &'a Turn, step: Step<'a>) {
        let (Step::Grant(choice) | Step::Promise(choice, _) | Step::Keep(choice)) = step;
        self.claimed.add(line, &choice.needs);
        self.settled.add(line, &choice.needs);
        match step {
            Step::Grant(_) => {
                self.held.add(line, &choice.needs);
                self.decided.grants.push((turn.uid.clone(), choice.flavor.clone()));
            }
            Step::Promise(_, victims) => {
                self.decided.standings[line].promised.insert(turn.clone());
                for (theirs, victim) in victims {
                    self.settled.remove(theirs, &victim.needs);
                    self.preempted.insert(&victim.uid);
                    self.decided.preemptions.push((victim.uid.clone(), turn.uid.clone()));
                }
            }
            Step::Keep(_) => {}
        }
    }
}
