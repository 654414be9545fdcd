//! Each queue's status, with the position, shortfall and estimated start of every waiting job.

use jiff::{SignedDuration, Timestamp};
use slipway_messages::queues as api;
use slipway_resources::claim::Cause;
use slipway_resources::queue::{QueueStatus, ResourceStatus};

use super::QuotaCache;
use crate::schedule::{self, Need, Pool, QueueSnapshot, Uid, Usage, WaitingJob};

impl QuotaCache {
    /// The queues, sorted by name.
    pub fn views(&self, now: Timestamp) -> Vec<api::Queue> {
        let mut views =
            Vec::from_iter(self.pools.iter().flat_map(|pool| self.pool_views(pool, now)));
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    fn pool_views(&self, pool: &Pool, now: Timestamp) -> Vec<api::Queue> {
        let usage = Usage::current(pool);
        let starts = schedule::forecast(pool, now, |uid| self.time_left(uid, now));
        let view = |(queue_id, queue): (usize, &QueueSnapshot)| {
            let leftovers = match queue.admitted.values().any(|job| job.is_finished) {
                true => "; pods that finished jobs left running hold some (see cleanPodPolicy)",
                false => "",
            };
            let waiters = (1..).zip(queue.waiting.iter()).map(|(position, (key, waiter))| {
                let message = || shortfall(pool, &usage, queue_id, waiter) + leftovers;
                let Cause { reason, message } = self.wait_cause(queue, key, message, str::to_owned);
                let job = self.jobs[&key.uid].identity.clone();
                let start = starts.get(&key.uid).map(|start| start.as_second());
                api::Waiter {
                    position,
                    uid: job.uid,
                    namespace: job.namespace,
                    namespace_uid: job.namespace_uid,
                    name: job.name,
                    api_version: job.api_version,
                    kind: job.kind,
                    priority: key.priority.0,
                    reason,
                    message,
                    estimated_start: start.and_then(|second| Timestamp::from_second(second).ok()),
                }
            });
            api::Queue {
                name: queue.name().to_owned(),
                pool: queue.object.spec.pool.clone(),
                status: self.status(pool, &usage, queue_id, now),
                waiters: waiters.collect(),
                coverage: Some(queue.object.spec.coverage()),
                ..api::Queue::default()
            }
        };
        pool.queues.iter().enumerate().map(view).collect()
    }

    fn status(&self, pool: &Pool, usage: &Usage, queue_id: usize, now: Timestamp) -> QueueStatus {
        let queue = &pool.queues[queue_id];
        let resources = queue.limited.iter().map(|&dim| ResourceStatus {
            resource: pool.dimensions[dim].resource.clone(),
            flavor: pool.dimensions[dim].flavor.clone(),
            quota: queue.limits[dim].quota.to_string(),
            used: queue.amount(dim, usage.used(queue_id, dim)).to_string(),
            borrowed: queue.amount(dim, usage.borrowed(queue_id, dim).max(0)).to_string(),
            lent: Some(-usage.borrowed(queue_id, dim) - usage.free(queue_id, dim))
                .filter(|lent| *lent > 0)
                .map(|lent| queue.amount(dim, lent).to_string()),
        });
        let budgets = queue.object.spec.budgets.iter();
        QueueStatus {
            state: queue.state(),
            message: queue.refusal().unwrap_or_default(),
            admitted: queue.admitted.len() as i64,
            waiting: queue.waiting.len() as i64,
            resources: resources.collect(),
            budgets: budgets.map(|budget| self.budget_status(queue, budget, now)).collect(),
        }
    }

    /// Estimated from similar jobs' run times, or from the job's deadline if that is sooner. Of one
    /// that serves, or has outrun the others, only its deadline says anything.
    fn time_left(&self, uid: &Uid, now: Timestamp) -> Option<SignedDuration> {
        let job = self.jobs.get(uid).filter(|job| job.finished_at.is_none())?;
        let (age, demand) = match (job.open_entries().next(), &job.waiting_in) {
            (Some(entry), _) => (now.duration_since(entry.started_at), &entry.resources),
            (None, Some((queue_ref, key))) => {
                (SignedDuration::ZERO, &self.queue(*queue_ref).waiting[key].demand)
            }
            (None, None) => return None,
        };
        let usual = self.run_times.expected(job.claim.queue()?, &job.identity.namespace, demand);
        let usual = usual.filter(|usual| *usual >= age && !job.claim.terms.is_protected);
        let usual = usual.map(|usual| usual - age);
        let deadline = job.claim.terms.deadline_seconds.map(SignedDuration::from_secs);
        let deadline = deadline.map(|it| it.saturating_sub(age).max(SignedDuration::ZERO));
        usual.into_iter().chain(deadline).min()
    }
}

/// Such as "needs 4 nvidia.com/gpu; 2 free".
fn shortfall(pool: &Pool, usage: &Usage, queue_id: usize, waiter: &WaitingJob) -> String {
    let queue = &pool.queues[queue_id];
    let mut shortfalls = Vec::new();
    let allowed = queue.allowed_assignments(waiter);
    let has_uniform = allowed.clone().any(|it| !it.tier.is_mixed);
    for assignment in allowed.filter(|it| !(has_uniform && it.tier.is_mixed)) {
        let lacking = assignment.needs.iter().filter(|it| it.amount > usage.free(queue_id, it.dim));
        let shortfall = Vec::from_iter(lacking.map(|&Need { dim, amount }| {
            let amount = queue.amount(dim, amount);
            let free = queue.amount(dim, usage.free(queue_id, dim));
            format!("needs {amount} {}; {free} free", pool.dimensions[dim])
        }));
        if shortfall.is_empty() {
            return "what is free is kept for a job ahead".to_owned();
        }
        shortfalls.push(shortfall.join(", and "));
    }
    shortfalls.dedup();
    shortfalls.join(", or ")
}
