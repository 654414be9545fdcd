//! What each budget has spent: the ledger's sum for grants that have ended, plus the open ones.

use std::collections::HashMap;

use jiff::Timestamp;
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::queue::{Budget, BudgetStatus};
use slipway_store::LedgerEntry;

use super::{QueueRef, QuotaCache};
use crate::schedule::QueueSnapshot;

const NANOS_PER_UNIT: f64 = 1e9;

/// One budget in one period.
#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub queue: String,
    pub budget: Budget,
    pub from: Timestamp,
}

/// By queue: each account, with the hours used by grants that have ended.
#[derive(Default)]
pub struct Accounts(HashMap<String, Vec<(Account, f64)>>);

impl Account {
    /// The hours that an entry adds, if it ends no later than `now`.
    pub fn hours_of(&self, entry: &LedgerEntry, now: Timestamp) -> f64 {
        let share = self.budget.share_of(&entry.resources, entry.flavor.as_deref());
        let share = share.filter(|_| entry.queue.as_ref() == Some(&self.queue)).unwrap_or_default();
        let held = entry.ended_at.unwrap_or(now).duration_since(entry.started_at.max(self.from));
        share.nanos() as f64 / NANOS_PER_UNIT * held.as_secs_f64().max(0.0) / 3600.0
    }
}

impl Accounts {
    /// Adds an ended grant's hours. If the ledger may already include them, the queue's accounts
    /// are dropped instead, to be read from the ledger again.
    pub fn charge(&mut self, entry: &LedgerEntry, may_be_repeat: bool) {
        let Some(accounts) = entry.queue.as_ref().and_then(|it| self.0.get_mut(it)) else { return };
        if may_be_repeat {
            accounts.clear();
        }
        for (account, hours) in accounts {
            *hours += account.hours_of(entry, entry.started_at);
        }
    }

    fn get(&self, queue: &str, budget: &Budget, now: Timestamp) -> Option<&(Account, f64)> {
        let from = budget.period.around(now).start;
        self.0.get(queue)?.iter().find(|(it, _)| it.budget == *budget && it.from == from)
    }
}

impl QuotaCache {
    /// The accounts to read from the ledger, after [`Self::take_unsaved`] has been written to it.
    pub fn missing_accounts(&self, now: Timestamp) -> Vec<Account> {
        let mut missing = Vec::new();
        // Until the first list, old reports may still repeat grants that the ledger has.
        for queue in self.queues.iter().filter(|_| self.is_synced()) {
            let name = &queue.meta.name;
            let budgets = queue.spec.budgets.iter();
            for budget in budgets.filter(|it| self.accounts.get(name, it, now).is_none()) {
                let from = budget.period.around(now).start;
                missing.push(Account { queue: name.clone(), budget: budget.clone(), from });
            }
        }
        missing
    }

    pub fn open_account(&mut self, account: Account, ended_hours: f64) {
        let accounts = self.accounts.0.entry(account.queue.clone()).or_default();
        accounts
            .retain(|(it, _)| it.budget.period != account.budget.period || it.from == account.from);
        accounts.push((account, ended_hours));
    }

    pub(super) fn budget_status(
        &self,
        queue: &QueueSnapshot,
        budget: &Budget,
        now: Timestamp,
    ) -> BudgetStatus {
        let open = queue.admitted.keys().flat_map(|uid| self.jobs[uid].open_entries());
        let spent = self.accounts.get(queue.name(), budget, now).map_or(0.0, |(account, ended)| {
            ended + open.map(|entry| account.hours_of(entry, now)).sum::<f64>()
        });
        BudgetStatus {
            resource: budget.resource.clone(),
            flavor: budget.flavor.clone(),
            period: budget.period,
            hours: budget.hours,
            spent_hours: (spent * 1e6).round() / 1e6,
            renews_at: budget.period.around(now).end,
        }
    }

    pub(super) fn enforce_budgets(&mut self, pool_id: usize, now: Timestamp) {
        for queue_id in 0..self.pools[pool_id].queues.len() {
            let queue = self.queue(QueueRef { pool_id, queue_id });
            let is_spent =
                |it: &&Budget| self.budget_status(queue, it, now).spent_hours >= it.hours;
            let spent = Vec::from_iter(queue.object.spec.budgets.iter().filter(is_spent).cloned());
            let mut stops = Vec::new();
            for budget in spent.iter().filter(|budget| budget.suspend_running) {
                let counts = |it: &LedgerEntry| {
                    budget.share_of(&it.resources, it.flavor.as_deref()).is_some()
                };
                let running =
                    queue.admitted.values().filter(|it| !it.is_protected && it.stopping.is_none());
                let spending = running.filter(|it| self.jobs[&it.uid].open_entries().any(counts));
                stops
                    .extend(spending.map(|it| (it.uid.clone(), budget_spent_cause(queue, budget))));
            }
            self.pools[pool_id].queues[queue_id].exhausted_budgets = spent;
            stops.into_iter().for_each(|(uid, cause)| self.revoke(&uid, cause, now));
        }
    }
}

pub fn budget_spent_cause(queue: &QueueSnapshot, budget: &Budget) -> Cause {
    let queue = queue.name();
    let Budget { resource, hours, period, .. } = budget;
    let flavor = budget.flavor.as_ref().map(|it| format!(" of flavor {it}")).unwrap_or_default();
    let message = format!(
        "Queue {queue} has spent its budget of {hours} hours of {resource}{flavor} for this {period}."
    );
    Cause::new(QueueReason::BudgetSpent, message)
}
