//! How each queue stands, with the position, want and estimated start of every waiting job.

use jiff::{SignedDuration, Timestamp};
use slipway_messages::queues as shown;
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::queue::{QueueStatus, ResourceStatus};

use super::Book;
use crate::schedule::{self, Line, Pool, Room, Uid, Waiter};

/// A job that has outrun its like is given this fraction of its age again.
const OVERRUN_DIVISOR: i32 = 10;

impl Book {
    /// In the order of their names.
    pub fn views(&self, now: Timestamp) -> Vec<shown::Queue> {
        let mut views =
            Vec::from_iter(self.pools.iter().flat_map(|pool| self.pool_views(pool, now)));
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    fn pool_views(&self, pool: &Pool, now: Timestamp) -> Vec<shown::Queue> {
        let room = Room::held(pool);
        let starts = schedule::forecast(pool, now, |uid| self.time_left(uid, now));
        let view = |(line, queue): (usize, &Line)| {
            let leftovers = match queue.holding.values().any(|holder| holder.is_finished) {
                true => "; pods that finished jobs left running hold some (see cleanPodPolicy)",
                false => "",
            };
            let waiters = (1..).zip(queue.waiting.iter()).map(|(position, (turn, waiter))| {
                let Cause { reason, mut message } = self.why(queue, turn);
                if reason.parse() == Ok(QueueReason::WaitingForQuota) {
                    message = want(pool, &room, line, waiter) + leftovers;
                }
                let job = self.jobs[&turn.uid].identity.clone();
                let start = starts.get(&turn.uid).map(|start| start.as_second());
                shown::Waiter {
                    position,
                    uid: job.uid,
                    namespace: job.namespace,
                    namespace_uid: job.namespace_uid,
                    name: job.name,
                    api_version: job.api_version,
                    kind: job.kind,
                    priority: turn.priority.0,
                    reason,
                    message,
                    estimated_start: start.and_then(|second| Timestamp::from_second(second).ok()),
                }
            });
            shown::Queue {
                name: queue.name().to_owned(),
                pool: queue.queue.spec.pool.clone(),
                status: self.status(pool, &room, line, now),
                waiters: waiters.collect(),
                ..shown::Queue::default()
            }
        };
        pool.lines.iter().enumerate().map(view).collect()
    }

    fn status(&self, pool: &Pool, room: &Room, line: usize, now: Timestamp) -> QueueStatus {
        let queue = &pool.lines[line];
        let resources = queue.limited.iter().map(|&at| ResourceStatus {
            resource: pool.dimensions[at].resource.clone(),
            flavor: pool.dimensions[at].flavor.clone(),
            quota: queue.bounds[at].quota.to_string(),
            used: queue.amount(at, room.used(line, at)).to_string(),
            borrowed: queue.amount(at, room.borrowed(line, at).max(0)).to_string(),
        });
        let budgets = queue.queue.spec.budgets.iter();
        QueueStatus {
            state: queue.state(),
            message: queue.refusal().unwrap_or_default(),
            admitted: queue.holding.len() as i64,
            waiting: queue.waiting.len() as i64,
            resources: resources.collect(),
            budgets: budgets.map(|budget| self.budget_status(queue, budget, now)).collect(),
        }
    }

    /// By the run times of jobs like it, or by its deadline if that is sooner.
    fn time_left(&self, uid: &Uid, now: Timestamp) -> Option<SignedDuration> {
        let job = self.jobs.get(uid).filter(|job| job.finished_at.is_none())?;
        let (age, demand) = match (job.open_entries().next(), &job.waits_in) {
            (Some(entry), _) => (now.duration_since(entry.started_at), &entry.resources),
            (None, Some((place, turn))) => {
                (SignedDuration::ZERO, &self.line(*place).waiting[turn].demand)
            }
            (None, None) => return None,
        };
        let usual = self.run_times.expected(job.claim.queue()?, &job.identity.namespace, demand);
        let usual = usual.map(|usual| (usual - age).max(age / OVERRUN_DIVISOR));
        let deadline = job.claim.terms.deadline_seconds.map(SignedDuration::from_secs);
        let deadline = deadline.map(|it| it.saturating_sub(age).max(SignedDuration::ZERO));
        usual.into_iter().chain(deadline).min()
    }
}

/// Such as "needs 4 nvidia.com/gpu; 2 free".
fn want(pool: &Pool, room: &Room, line: usize, waiter: &Waiter) -> String {
    let (queue, mut wants) = (&pool.lines[line], Vec::new());
    for choice in queue.open_choices(waiter) {
        let lacking = choice.needs.iter().filter(|&&(at, amount)| amount > room.free(line, at));
        let want = Vec::from_iter(lacking.map(|&(at, amount)| {
            let (amount, free) = (queue.amount(at, amount), queue.amount(at, room.free(line, at)));
            format!("needs {amount} {}; {free} free", pool.dimensions[at])
        }));
        if want.is_empty() {
            return "what is free is kept for a job ahead".to_owned();
        }
        wants.push(want.join(", and "));
    }
    wants.dedup();
    wants.join(", or ")
}
