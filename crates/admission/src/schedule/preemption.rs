//! Chooses the admitted jobs to preempt for a waiting one.

use std::cmp::Reverse;
use std::collections::HashSet;

use jiff::Timestamp;

use super::pool::{AdmittedJob, Needs, Pool};
use super::usage::Usage;

/// A job, with its line.
pub type Victim<'a> = (usize, &'a AdmittedJob);

pub struct VictimSearch<'a, 'cycle> {
    pub pool: &'a Pool,
    pub usage: &'cycle Usage<'a>,
    pub queue_id: usize,
    pub priority: i32,
    pub needs: &'a Needs,
    /// Victims of earlier searches, whose quota `usage` already counts as free.
    pub preempted: &'cycle HashSet<&'a str>,
    pub now: Timestamp,
}

/// Who goes first: what ended jobs left running, then borrowers by their queue's share, then the
/// lowest priority. A job of a later rank never goes to spare several of an earlier one.
type Rank = (bool, bool, Reverse<i64>, i32);

#[derive(Clone, Copy)]
struct Candidate<'a> {
    victim: Victim<'a>,
    rank: Rank,
    /// How much of the shortfall it would cover.
    cover: f64,
    /// The work that would be lost: its size times how long it has run.
    loss: f64,
}

impl<'a> VictimSearch<'a, '_> {
    /// A minimal set of victims that lets the job start, or `None` if there is no such set.
    pub fn run(&self) -> Option<Vec<Victim<'a>>> {
        let policy = &self.pool.queues[self.queue_id].object.spec.preemption;
        let may_reclaim = policy.reclaim != Some(false) && self.pool.queues.len() > 1;
        let ways = [may_reclaim.then_some(true), policy.within_queue.then_some(false)];
        let sets = ways.into_iter().flatten().flat_map(|reclaims| self.sets(reclaims));
        let cost = |set: &Vec<Candidate>| {
            let own = set.iter().any(|it| it.victim.0 == self.queue_id);
            (own, set.len(), set.iter().map(|it| it.loss).sum::<f64>())
        };
        let best = sets.reduce(|best, set| if cost(&set) < cost(&best) { set } else { best })?;
        Some(best.into_iter().map(|candidate| candidate.victim).collect())
    }

    /// The set that takes the cheapest jobs first, and the one that takes the largest first.
    fn sets(&self, reclaims: bool) -> Vec<Vec<Candidate<'a>>> {
        let mut candidates = self.candidates(reclaims);
        candidates.sort_by(|a, b| a.rank.cmp(&b.rank).then(a.loss.total_cmp(&b.loss)));
        let Some(cheapest) = self.minimal_set(&candidates, reclaims) else { return Vec::new() };
        let worst = cheapest.iter().map(|candidate| candidate.rank).max();
        candidates.retain(|candidate| Some(candidate.rank) <= worst);
        candidates.sort_by(|a, b| b.cover.total_cmp(&a.cover));
        let fewest = self.minimal_set(&candidates, reclaims);
        [cheapest].into_iter().chain(fewest).collect()
    }

    /// How much is still missing. To reclaim, the job must also fit within its queue's own quota.
    fn shortfall(&self, usage: &Usage, (dim, amount): (usize, i128), reclaims: bool) -> i128 {
        let past_quota = if reclaims { usage.borrowed(self.queue_id, dim) + amount } else { 0 };
        (amount - usage.free(self.queue_id, dim)).max(past_quota).max(0)
    }

    fn is_enough(&self, usage: &Usage, reclaims: bool) -> bool {
        self.needs.iter().all(|need| self.shortfall(usage, *need, reclaims) == 0)
    }

    /// A job of another queue helps only as far as that queue has borrowed.
    fn helps(&self, usage: &Usage, (queue_id, job): Victim, reclaims: bool) -> bool {
        self.needs.iter().any(|&(dim, amount)| {
            job.amount(dim) > 0
                && self.shortfall(usage, (dim, amount), reclaims) > 0
                && (queue_id == self.queue_id || usage.borrowed(queue_id, dim) > 0)
        })
    }

    fn candidates(&self, reclaims: bool) -> Vec<Candidate<'a>> {
        let within_queue = self.pool.queues[self.queue_id].object.spec.preemption.within_queue;
        let mut candidates = Vec::new();
        for (queue_id, queue) in self.pool.queues.iter().enumerate() {
            let is_own = queue_id == self.queue_id;
            let borrows =
                || self.needs.iter().any(|(dim, _)| self.usage.borrowed(queue_id, *dim) > 0);
            if !(if is_own { within_queue } else { reclaims && borrows() }) {
                continue;
            }
            let share = Reverse(self.usage.share(queue_id));
            for job in queue.admitted.values() {
                let is_exempt = job.is_protected
                    || job.stopping.is_some()
                    || (is_own && !job.is_finished && job.priority >= self.priority)
                    || self.preempted.contains(&*job.uid);
                if !is_exempt && self.helps(self.usage, (queue_id, job), reclaims) {
                    let rank = (!job.is_finished, is_own, share, job.priority);
                    candidates.push(self.score((queue_id, job), rank, reclaims));
                }
            }
        }
        candidates
    }

    fn score(&self, victim @ (_, job): Victim<'a>, rank: Rank, reclaims: bool) -> Candidate<'a> {
        let (mut cover, mut size) = (0.0, 0.0);
        for &(dim, amount) in self.needs {
            let (short, held) =
                (self.shortfall(self.usage, (dim, amount), reclaims), job.amount(dim));
            cover += held.min(short) as f64 / short.max(1) as f64;
            size += held as f64 / amount as f64;
        }
        let seconds = self.now.duration_since(job.since).as_secs_f64().max(1.0);
        Candidate { victim, rank, cover, loss: size * seconds }
    }

    /// Takes candidates in order until the job fits, then drops those that are not needed.
    fn minimal_set(
        &self,
        candidates: &[Candidate<'a>],
        reclaims: bool,
    ) -> Option<Vec<Candidate<'a>>> {
        let (mut usage, mut chosen) = (self.usage.clone(), Vec::new());
        for candidate @ Candidate { victim: (queue_id, job), .. } in candidates {
            if self.helps(&usage, candidate.victim, reclaims) {
                usage.remove(*queue_id, &job.needs);
                chosen.push(*candidate);
            }
        }
        if !self.is_enough(&usage, reclaims) {
            return None;
        }
        chosen.reverse();
        chosen.retain(|Candidate { victim: (queue_id, job), .. }| {
            usage.add(*queue_id, &job.needs);
            let is_needed = !self.is_enough(&usage, reclaims);
            if is_needed {
                usage.remove(*queue_id, &job.needs);
            }
            is_needed
        });
        Some(chosen)
    }
}
