//! When each waiting job will start, found by playing the pool forward. Jobs that have yet to be
//! submitted, and preemptions that have yet to be decided, play no part.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};
use slipway_resources::queue::QueueState;

use super::pool::{Choice, Line, Needs, Pool, Turn, Uid};
use super::usage::Room;

/// Jobs of one size start in order, so each step looks only at the first of each. Past this many
/// sizes in a queue, the rest are taken to start in order too.
const MAX_SIZES: usize = 16;

/// `time_left` says for how much longer a job that holds quota will, or for how long a waiting one
/// would. A job with no answer never ends, and jobs that depend on its end get no estimate.
pub fn forecast(
    pool: &Pool,
    now: Timestamp,
    time_left: impl Fn(&Uid) -> Option<SignedDuration>,
) -> HashMap<Uid, Timestamp> {
    let (mut starts, mut time) = (HashMap::new(), now);
    if pool.lines.iter().all(|queue| queue.waiting.is_empty()) {
        return starts;
    }
    let end = |uid, from: Timestamp| from.checked_add(time_left(uid)?).ok();
    let mut room = Room::held(pool);
    let mut ends = BinaryHeap::<Reverse<(Timestamp, usize, &Needs)>>::new();
    for (line, queue) in pool.lines.iter().enumerate() {
        for holder in queue.holding.values() {
            let end = match holder.leaving {
                Some(leaving) => Some(leaving.overdue_at).filter(|at| *at > now),
                None => end(&holder.uid, now),
            };
            ends.extend(end.map(|end| Reverse((end, line, &holder.needs))));
        }
    }
    let mut queues = Vec::from_iter(pool.lines.iter().map(|queue| Waiting::new(queue, now)));
    let renewals = queues.iter().flat_map(|queue| queue.sizes.iter().flatten());
    let renewals = renewals.map(|job| job.not_before).filter(|time| *time > now);
    let nothing = Needs::new();
    ends.extend(renewals.map(|time| Reverse((time, 0, &nothing))));
    loop {
        while let Some((line, (size, choice))) = (queues.iter_mut().enumerate())
            .filter_map(|(line, queue)| Some((line, queue.next(&room, line, time)?)))
            .min_by_key(|(line, (_, it))| {
                (!room.is_within_quota(*line, &it.needs), room.share(*line))
            })
        {
            let Some(Job { turn, .. }) = queues[line].sizes[size].pop_front() else { break };
            room.add(line, &choice.needs);
            ends.extend(end(&turn.uid, time).map(|end| Reverse((end, line, &choice.needs))));
            starts.insert(turn.uid.clone(), time);
        }
        let Some(Reverse((end, line, needs))) = ends.pop() else { return starts };
        room.remove(line, needs);
        time = end;
    }
}

struct Waiting<'a> {
    queue: &'a Line,
    sizes: Vec<VecDeque<Job<'a>>>,
    front: Option<(usize, Timestamp)>,
}

struct Job<'a> {
    position: usize,
    turn: &'a Turn,
    choices: Vec<&'a Choice>,
    /// When the budget that holds it renews.
    not_before: Timestamp,
}

impl<'a> Waiting<'a> {
    fn new(queue: &'a Line, now: Timestamp) -> Self {
        let mut sizes: Vec<VecDeque<Job>> = Vec::new();
        let waiters = queue.waiting.iter().filter(|_| queue.state() == QueueState::Active);
        for (position, (turn, waiter)) in waiters.enumerate() {
            let (mut choices, mut not_before) = (Vec::from_iter(queue.open_choices(waiter)), now);
            if choices.is_empty() {
                let Some(first) = waiter.choices.first() else { continue };
                let renewing = queue.barrier(waiter, first).filter(|budget| budget.hours > 0.0);
                let Some(budget) = renewing else { continue };
                (choices, not_before) = (vec![first], budget.period.around(now).1);
            }
            let is_alike = |job: &Job| (&job.choices, job.not_before) == (&choices, not_before);
            let size = sizes.iter().position(|size| size.front().is_some_and(is_alike));
            let size = size.unwrap_or(sizes.len().min(MAX_SIZES));
            sizes.resize_with(sizes.len().max(size + 1), VecDeque::new);
            sizes[size].push_back(Job { position, turn, choices, not_before });
        }
        Self { queue, sizes, front: None }
    }

    /// The first job that could start, by its size.
    fn next(&mut self, room: &Room, line: usize, time: Timestamp) -> Option<(usize, &'a Choice)> {
        let firsts =
            self.sizes.iter().enumerate().filter_map(|(size, jobs)| Some((size, jobs.front()?)));
        let firsts = firsts.filter(|(_, job)| job.not_before <= time);
        let (_, front) = firsts.clone().min_by_key(|(_, job)| job.position)?;
        let known = self.front.filter(|(position, _)| *position == front.position);
        let actual = || self.queue.standing.front_since.get(front.turn).copied();
        let since = known.map(|(_, since)| since).or_else(actual).unwrap_or(time);
        self.front = Some((front.position, since));
        let may_pass = time.duration_since(since) < self.queue.queue.spec.reserve_after();
        let allowed = firsts.filter(|(_, job)| may_pass || job.position == front.position);
        let fitting = allowed.filter_map(|(size, job)| {
            let choice = job.choices.iter().find(|choice| room.fits(line, &choice.needs))?;
            Some((job.position, size, *choice))
        });
        fitting.min_by_key(|(position, ..)| *position).map(|(_, size, choice)| (size, choice))
    }
}
