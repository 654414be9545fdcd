//! Publishes the queues' state to Postgres and to each Queue's status, and records budget and usage
//! events. None of this blocks a decision, and failures are retried.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::json;
use slipway_messages::queues::{BudgetAlert, Queue};
use slipway_reconcile::{Key, KubeEvent, QueueView};
use slipway_resources::queue::{BudgetStatus, Period, QueueStatus};
use slipway_store::{Error, Result};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::session::{Inbox, Input};
use super::{Service, now};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(15);
/// The interval is this multiple of the time that publishing took, which bounds its cost.
const INTERVAL_FACTOR: u32 = 10;
/// How often a Queue's status is written when only its budgets' spent hours have changed.
const SPENDING_INTERVAL: Duration = Duration::from_secs(30);
const BILLING_INTERVAL: Duration = Duration::from_secs(2);
const ALERT_PERCENTS: [u32; 2] = [80, 100];

#[derive(Default)]
struct Publisher {
    views: Option<HashMap<String, Queue>>,
    stored_at: Option<Instant>,
    alerts: HashSet<String>,
    spending_at: Option<Instant>,
}

pub async fn publish_queues(service: &Service, inbox: &Inbox) {
    let mut publisher = Publisher::default();
    loop {
        let started = Instant::now();
        let (sender, views) = oneshot::channel();
        let _ = inbox.send(Input::GetViews(sender)).await;
        if let Ok(views) = views.await {
            service.metrics.observe_queues(&views);
            publisher.write_statuses(service, &views).await;
            if let Err(error) = publisher.store(service, views).await {
                tracing::warn!(%error, "cannot store how the queues stand");
                publisher.views = None;
            }
        }
        sleep((started.elapsed() * INTERVAL_FACTOR).clamp(MIN_INTERVAL, MAX_INTERVAL)).await;
    }
}

pub async fn record_usage(service: &Service) {
    loop {
        match service.store.bill(Period::Day.around(now()).start).await {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => tracing::warn!(%error, "cannot record usage events"),
        }
        sleep(BILLING_INTERVAL).await;
    }
}

impl Publisher {
    async fn store(&mut self, service: &Service, views: Vec<Queue>) -> Result<()> {
        let old = self.views.as_ref();
        let is_new = |view: &&Queue| old.is_none_or(|old| old.get(&view.name) != Some(view));
        let changed = Vec::from_iter(views.iter().filter(is_new));
        let is_due = self.stored_at.is_none_or(|at| at.elapsed() >= MAX_INTERVAL);
        if is_due || !changed.is_empty() || old.is_none_or(|old| old.len() != views.len()) {
            self.stored_at = Some(Instant::now());
            let names = Vec::from_iter(views.iter().map(|view| view.name.as_str()));
            service.store.put_queues(&changed, &names).await?;
        }
        for view in changed {
            for budget in &view.status.budgets {
                self.alert(service, &view.name, budget).await?;
            }
        }
        self.views = Some(views.into_iter().map(|view| (view.name.clone(), view)).collect());
        Ok(())
    }

    async fn alert(&mut self, service: &Service, queue: &str, budget: &BudgetStatus) -> Result<()> {
        let BudgetStatus { hours, spent_hours, .. } = budget;
        let is_reached = |percent: &u32| *spent_hours >= hours * (f64::from(*percent) / 100.0);
        for percent in ALERT_PERCENTS.into_iter().filter(is_reached) {
            let alert = BudgetAlert { queue: queue.to_owned(), percent, budget: budget.clone() };
            let event = alert.event(service.context.cluster_name(), now());
            if self.alerts.contains(&event.id) {
                continue;
            }
            let is_new = match service.store.add_bulletin(&event).await {
                Err(error @ Error::Refused(_)) => {
                    tracing::warn!(queue, %error, "a budget's event is set aside");
                    service.metrics.ledger_refusals.inc();
                    true
                }
                is_new => is_new?,
            };
            self.alerts.insert(event.id);
            let queues = service.tracker.queues.get(&Key::default());
            if let Some(about) = queues.iter().find(|it| is_new && it.meta.name == queue) {
                let reason = if percent < 100 { "BudgetWarning" } else { "BudgetSpent" };
                let key = Key::new("", queue);
                let event = KubeEvent::warning(reason, event.data.message());
                service.recorder.record(
                    service.tracker.queues.resource(),
                    &key,
                    &about.meta,
                    event,
                );
            }
        }
        Ok(())
    }

    async fn write_statuses(&mut self, service: &Service, views: &[Queue]) {
        let with_spending = self.spending_at.is_none_or(|at| at.elapsed() >= SPENDING_INTERVAL);
        if with_spending {
            self.spending_at = Some(Instant::now());
        }
        let objects = &service.kube.objects(service.tracker.queues.resource(), "");
        let write = async |queue: &QueueView| {
            let Ok(at) = views.binary_search_by(|view| view.name.cmp(&queue.meta.name)) else {
                return;
            };
            let new = &views[at].status;
            let is_same = |old| match with_spending {
                true => old == new,
                false => without_spending(old) == without_spending(new),
            };
            if queue.status.as_ref().is_some_and(is_same) {
                return;
            }
            match objects.write_status::<IgnoredAny>(&queue.meta, json!(new)).await {
                Err(error) if !error.is_conflict() && !error.is_not_found() => {
                    tracing::warn!(queue = queue.meta.name, %error, "cannot write a Queue's status");
                }
                _ => {}
            }
        };
        let queues = service.tracker.queues.get(&Key::default());
        futures::future::join_all(queues.iter().map(|queue| write(queue))).await;
    }
}

/// The status, with each budget's spent hours reduced to whether the budget is exhausted.
fn without_spending(status: &QueueStatus) -> QueueStatus {
    let mut status = status.clone();
    for budget in &mut status.budgets {
        budget.spent_hours = if budget.spent_hours < budget.hours { 0.0 } else { budget.hours };
    }
    status
}
