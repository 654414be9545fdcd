//! The usage of each queue in a pool, and the free quota that follows from it.

use super::pool::{AdmittedJob, Need, Needs, Pool};

/// Shares are compared in billionths of what the pool lends.
const SHARE_SCALE: f64 = 1e9;

#[derive(Clone)]
pub struct Usage<'a> {
    pool: &'a Pool,
    /// By queue, then by dimension.
    used: Vec<i128>,
    /// By dimension: the total usage beyond the queues' guaranteed quota.
    shared_used: Vec<i128>,
}

impl<'a> Usage<'a> {
    pub fn empty(pool: &'a Pool) -> Self {
        let width = pool.dimensions.len();
        Self { pool, used: vec![0; width * pool.queues.len()], shared_used: vec![0; width] }
    }

    /// The usage of all admitted jobs.
    pub fn current(pool: &'a Pool) -> Self {
        let mut usage = Self::empty(pool);
        for (queue_id, queue) in pool.queues.iter().enumerate() {
            queue.admitted.values().for_each(|job| usage.add(queue_id, &job.needs));
        }
        usage
    }

    pub fn used(&self, queue_id: usize, dim: usize) -> i128 {
        self.used[queue_id * self.shared_used.len() + dim]
    }

    pub fn set(&mut self, queue_id: usize, dim: usize, used: i128) {
        self.shared_used[dim] = self.shared_used_if(queue_id, dim, used);
        self.used[queue_id * self.shared_used.len() + dim] = used;
    }

    pub fn add(&mut self, queue_id: usize, needs: &Needs) {
        for need in needs {
            self.set(queue_id, need.dim, self.used(queue_id, need.dim) + need.amount);
        }
    }

    pub fn remove(&mut self, queue_id: usize, needs: &Needs) {
        for need in needs {
            self.set(queue_id, need.dim, self.used(queue_id, need.dim) - need.amount);
        }
    }

    fn shared_used_if(&self, queue_id: usize, dim: usize, used: i128) -> i128 {
        let guaranteed = self.pool.queues[queue_id].limits[dim].guaranteed;
        self.shared_used[dim] - (self.used(queue_id, dim) - guaranteed).max(0)
            + (used - guaranteed).max(0)
    }

    /// What the queue could take, from its own quota and the pool's.
    pub fn free(&self, queue_id: usize, dim: usize) -> i128 {
        self.free_if(queue_id, dim, self.used(queue_id, dim))
    }

    /// Like [`Self::free`], if the queue's own usage were `used`.
    pub fn free_if(&self, queue_id: usize, dim: usize, used: i128) -> i128 {
        let limit = &self.pool.queues[queue_id].limits[dim];
        let in_pool = (self.pool.lendable[dim] - self.shared_used_if(queue_id, dim, used)).max(0);
        ((limit.guaranteed - used).max(0) + in_pool).min(limit.ceiling - used).max(0)
    }

    /// Usage beyond the queue's quota. Negative while some of the quota is idle.
    pub fn borrowed(&self, queue_id: usize, dim: usize) -> i128 {
        self.used(queue_id, dim) - self.pool.queues[queue_id].limits[dim].quota.nanos()
    }

    /// Whether stopping `job` would free some of the dimension for a queue. A job of another queue
    /// does so only while that queue borrows.
    pub fn frees_for(&self, job: &AdmittedJob, queue_id: usize, dim: usize) -> bool {
        job.amount(dim) > 0 && (job.queue_id == queue_id || self.borrowed(job.queue_id, dim) > 0)
    }

    pub fn fits(&self, queue_id: usize, needs: &Needs) -> bool {
        needs.iter().all(|&Need { dim, amount }| amount <= self.free(queue_id, dim))
    }

    pub fn is_within_quota(&self, queue_id: usize, needs: &Needs) -> bool {
        needs.iter().all(|&Need { dim, amount }| self.borrowed(queue_id, dim) + amount <= 0)
    }

    /// The dominant resource share: the largest fraction of the pool's lendable quota that the
    /// queue has borrowed in any dimension, divided by the queue's weight.
    pub fn share(&self, queue_id: usize) -> i64 {
        let queue = &self.pool.queues[queue_id];
        let part = |&dim: &usize| {
            self.borrowed(queue_id, dim) as f64 / self.pool.lendable[dim].max(1) as f64
        };
        let dominant = queue.limited.iter().map(part).fold(0.0, f64::max);
        (dominant * SHARE_SCALE / f64::from(queue.object.spec.weight.unwrap_or(1))) as i64
    }
}
