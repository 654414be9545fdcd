//! The admission service's metrics.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use slipway_messages::internal::Verdict;
use slipway_messages::queues::Queue;
use slipway_resources::quantity::Quantity;
use slipway_runtime::Context;

type Amounts<const LABELS: usize> = Family<[(&'static str, String); LABELS], Gauge<f64, AtomicU64>>;

pub struct Metrics {
    pub decision_seconds: Histogram,
    pub invalid_claims: Gauge,
    pub ledger_refusals: Counter,
    pub charges_dropped: Counter,
    decisions: Family<[(&'static str, &'static str); 1], Counter>,
    jobs: Family<[(&'static str, String); 2], Gauge>,
    quota: Amounts<3>,
    used: Amounts<3>,
    budget: Amounts<4>,
    spent: Amounts<4>,
}

impl Metrics {
    pub fn register(context: &Context) -> Self {
        let decision_seconds = Histogram::new(exponential_buckets(0.0001, 4.0, 8));
        let name = "admission_decision_seconds";
        context.register_metric(name, "Time to decide", decision_seconds.clone());
        Self {
            decision_seconds,
            invalid_claims: context.new_metric(
                "admission_invalid_claims",
                "Jobs that ask for or hold what makes no sense",
            ),
            ledger_refusals: context.new_metric(
                "admission_ledger_refusals",
                "Grants and budget events that Postgres has refused",
            ),
            charges_dropped: context.new_metric(
                "admission_charges_dropped",
                "Charges that Postgres refused, or that had no room while it was away",
            ),
            decisions: context.new_metric("admission_decisions", "Decisions sent, with repeats"),
            jobs: context.new_metric("admission_jobs", "Jobs that wait for quota or hold it"),
            quota: context.new_metric("admission_quota", "A queue's quota"),
            used: context.new_metric("admission_quota_used", "What its jobs hold, borrowed or not"),
            budget: context.new_metric("admission_budget_hours", "A budget's resource-hours"),
            spent: context.new_metric("admission_budget_spent_hours", "Those spent in this period"),
        }
    }

    pub fn count(&self, verdict: &Verdict) {
        let verdict = match verdict {
            Verdict::Grant { .. } => "grant",
            Verdict::Revoke(_) => "revoke",
            Verdict::Wait(_) => "wait",
        };
        self.decisions.get_or_create(&[("verdict", verdict)]).inc();
    }

    pub fn observe_queues(&self, queues: &[Queue]) {
        self.jobs.clear();
        self.quota.clear();
        self.used.clear();
        self.budget.clear();
        self.spent.clear();
        for Queue { name, status, .. } in queues {
            for (state, count) in [("waiting", status.waiting), ("admitted", status.admitted)] {
                let labels = [("queue", name.clone()), ("state", state.into())];
                self.jobs.get_or_create(&labels).set(count);
            }
            // Of budgets that differ only in size, the smallest is set last, and is shown.
            let mut budgets = Vec::from_iter(&status.budgets);
            budgets.sort_by(|a, b| b.hours.total_cmp(&a.hours));
            for budget in budgets {
                let labels = [
                    ("queue", name.clone()),
                    ("resource", budget.resource.clone()),
                    ("flavor", budget.flavor.clone().unwrap_or_default()),
                    ("period", budget.period.to_string()),
                ];
                self.budget.get_or_create(&labels).set(budget.hours);
                self.spent.get_or_create(&labels).set(budget.spent_hours);
            }
            for share in &status.resources {
                let labels = [
                    ("queue", name.clone()),
                    ("resource", share.resource.clone()),
                    ("flavor", share.flavor.clone().unwrap_or_default()),
                ];
                for (family, amount) in [(&self.quota, &share.quota), (&self.used, &share.used)] {
                    let nanos = Quantity::parse(amount).map_or(0, Quantity::nanos);
                    family.get_or_create(&labels).set(nanos as f64 / 1e9);
                }
            }
        }
    }
}
