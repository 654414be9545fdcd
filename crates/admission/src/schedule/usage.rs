//! The arithmetic of quota: what a queue has free, given what each queue in its pool uses.

use super::pool::{Needs, Pool};

/// Shares are compared in billionths of what the pool lends.
const SHARE_SCALE: f64 = 1e9;

#[derive(Clone)]
pub struct Room<'a> {
    pool: &'a Pool,
    /// By line, then by dimension.
    used: Vec<i128>,
    /// By dimension: the use that goes beyond the queues' private quota.
    drawn: Vec<i128>,
}

impl<'a> Room<'a> {
    pub fn empty(pool: &'a Pool) -> Self {
        let width = pool.dimensions.len();
        Self { pool, used: vec![0; width * pool.lines.len()], drawn: vec![0; width] }
    }

    /// With everything that is held.
    pub fn held(pool: &'a Pool) -> Self {
        let mut room = Self::empty(pool);
        for (line, queue) in pool.lines.iter().enumerate() {
            queue.holding.values().for_each(|holder| room.add(line, &holder.needs));
        }
        room
    }

    pub fn used(&self, line: usize, at: usize) -> i128 {
        self.used[line * self.drawn.len() + at]
    }

    pub fn set(&mut self, line: usize, at: usize, used: i128) {
        self.drawn[at] = self.drawn_if(line, at, used);
        self.used[line * self.drawn.len() + at] = used;
    }

    pub fn add(&mut self, line: usize, needs: &Needs) {
        needs.iter().for_each(|&(at, amount)| self.set(line, at, self.used(line, at) + amount));
    }

    pub fn remove(&mut self, line: usize, needs: &Needs) {
        needs.iter().for_each(|&(at, amount)| self.set(line, at, self.used(line, at) - amount));
    }

    fn drawn_if(&self, line: usize, at: usize, used: i128) -> i128 {
        let private = self.pool.lines[line].bounds[at].private;
        self.drawn[at] - (self.used(line, at) - private).max(0) + (used - private).max(0)
    }

    /// What the queue could take, from its own quota and the pool's.
    pub fn free(&self, line: usize, at: usize) -> i128 {
        self.free_if(line, at, self.used(line, at))
    }

    /// The same, if the queue itself used `used`.
    pub fn free_if(&self, line: usize, at: usize, used: i128) -> i128 {
        let bound = &self.pool.lines[line].bounds[at];
        let in_pool = (self.pool.lent[at] - self.drawn_if(line, at, used)).max(0);
        ((bound.private - used).max(0) + in_pool).min(bound.ceiling - used).max(0)
    }

    /// Use beyond the quota. Negative while some of that is idle.
    pub fn borrowed(&self, line: usize, at: usize) -> i128 {
        self.used(line, at) - self.pool.lines[line].bounds[at].quota.nanos()
    }

    pub fn fits(&self, line: usize, needs: &Needs) -> bool {
        needs.iter().all(|&(at, amount)| amount <= self.free(line, at))
    }

    pub fn is_within_quota(&self, line: usize, needs: &Needs) -> bool {
        needs.iter().all(|&(at, amount)| self.borrowed(line, at) + amount <= 0)
    }

    /// The largest part that the queue has borrowed of anything that the pool lends, by its weight.
    pub fn share(&self, line: usize) -> i64 {
        let queue = &self.pool.lines[line];
        let part = |&at: &usize| self.borrowed(line, at) as f64 / self.pool.lent[at].max(1) as f64;
        let dominant = queue.limited.iter().map(part).fold(0.0, f64::max);
        (dominant * SHARE_SCALE / f64::from(queue.queue.spec.weight.unwrap_or(1))) as i64
    }
}
