//! Which running jobs should make way for a waiting one.

use std::cmp::Reverse;
use std::collections::HashSet;

use jiff::Timestamp;

use super::pool::{Holder, Needs, Pool};
use super::usage::Room;

/// A job, with its line.
pub type Victim<'a> = (usize, &'a Holder);

pub struct Search<'a, 'pass> {
    pub pool: &'a Pool,
    pub room: &'pass Room<'a>,
    pub line: usize,
    pub priority: i32,
    pub needs: &'a Needs,
    /// Victims of earlier searches, whose quota `room` has already freed.
    pub taken: &'pass HashSet<&'a str>,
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

impl<'a> Search<'a, '_> {
    /// `None` unless stopping them lets the job start. None of them could be spared.
    pub fn run(&self) -> Option<Vec<Victim<'a>>> {
        let policy = &self.pool.lines[self.line].queue.spec.preemption;
        let may_reclaim = policy.reclaim != Some(false) && self.pool.lines.len() > 1;
        let ways = [may_reclaim.then_some(true), policy.within_queue.then_some(false)];
        let sets = ways.into_iter().flatten().flat_map(|reclaims| self.sets(reclaims));
        let cost = |set: &Vec<Candidate>| {
            let own = set.iter().any(|it| it.victim.0 == self.line);
            (own, set.len(), set.iter().map(|it| it.loss).sum::<f64>())
        };
        let best = sets.reduce(|best, set| if cost(&set) < cost(&best) { set } else { best })?;
        Some(best.into_iter().map(|candidate| candidate.victim).collect())
    }

    /// The set that takes the cheapest jobs first, and the one that takes the largest first.
    fn sets(&self, reclaims: bool) -> Vec<Vec<Candidate<'a>>> {
        let mut candidates = self.candidates(reclaims);
        candidates.sort_by(|a, b| a.rank.cmp(&b.rank).then(a.loss.total_cmp(&b.loss)));
        let Some(cheapest) = self.gather(&candidates, reclaims) else { return Vec::new() };
        let worst = cheapest.iter().map(|candidate| candidate.rank).max();
        candidates.retain(|candidate| Some(candidate.rank) <= worst);
        candidates.sort_by(|a, b| b.cover.total_cmp(&a.cover));
        let fewest = self.gather(&candidates, reclaims);
        [cheapest].into_iter().chain(fewest).collect()
    }

    /// To take from other queues, the job must end up within its queue's own quota.
    fn shortfall(&self, room: &Room, (at, amount): (usize, i128), reclaims: bool) -> i128 {
        let past_quota = if reclaims { room.borrowed(self.line, at) + amount } else { 0 };
        (amount - room.free(self.line, at)).max(past_quota).max(0)
    }

    fn is_enough(&self, room: &Room, reclaims: bool) -> bool {
        self.needs.iter().all(|need| self.shortfall(room, *need, reclaims) == 0)
    }

    /// A job of another queue helps only as far as that queue has borrowed.
    fn helps(&self, room: &Room, (line, holder): Victim, reclaims: bool) -> bool {
        self.needs.iter().any(|&(at, amount)| {
            holder.amount(at) > 0
                && self.shortfall(room, (at, amount), reclaims) > 0
                && (line == self.line || room.borrowed(line, at) > 0)
        })
    }

    fn candidates(&self, reclaims: bool) -> Vec<Candidate<'a>> {
        let within_queue = self.pool.lines[self.line].queue.spec.preemption.within_queue;
        let mut candidates = Vec::new();
        for (line, queue) in self.pool.lines.iter().enumerate() {
            let is_own = line == self.line;
            let borrows = || self.needs.iter().any(|(at, _)| self.room.borrowed(line, *at) > 0);
            if !(if is_own { within_queue } else { reclaims && borrows() }) {
                continue;
            }
            let share = Reverse(self.room.share(line));
            for holder in queue.holding.values() {
                let is_spared = holder.is_protected
                    || holder.leaving.is_some()
                    || (is_own && !holder.is_finished && holder.priority >= self.priority)
                    || self.taken.contains(&*holder.uid);
                if !is_spared && self.helps(self.room, (line, holder), reclaims) {
                    let rank = (!holder.is_finished, is_own, share, holder.priority);
                    candidates.push(self.weigh((line, holder), rank, reclaims));
                }
            }
        }
        candidates
    }

    fn weigh(&self, victim @ (_, holder): Victim<'a>, rank: Rank, reclaims: bool) -> Candidate<'a> {
        let (mut cover, mut size) = (0.0, 0.0);
        for &(at, amount) in self.needs {
            let (short, held) =
                (self.shortfall(self.room, (at, amount), reclaims), holder.amount(at));
            cover += held.min(short) as f64 / short.max(1) as f64;
            size += held as f64 / amount as f64;
        }
        let seconds = self.now.duration_since(holder.since).as_secs_f64().max(1.0);
        Candidate { victim, rank, cover, loss: size * seconds }
    }

    /// Takes candidates in order until the job fits, then gives back all that it can do without.
    fn gather(&self, candidates: &[Candidate<'a>], reclaims: bool) -> Option<Vec<Candidate<'a>>> {
        let (mut room, mut chosen) = (self.room.clone(), Vec::new());
        for candidate @ Candidate { victim: (line, holder), .. } in candidates {
            if self.helps(&room, candidate.victim, reclaims) {
                room.remove(*line, &holder.needs);
                chosen.push(*candidate);
            }
        }
        if !self.is_enough(&room, reclaims) {
            return None;
        }
        chosen.reverse();
        chosen.retain(|Candidate { victim: (line, holder), .. }| {
            room.add(*line, &holder.needs);
            let is_needed = !self.is_enough(&room, reclaims);
            if is_needed {
                room.remove(*line, &holder.needs);
            }
            is_needed
        });
        Some(chosen)
    }
}
