//! A session: the leader's loop, from reading the ledger until a write to it fails.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::StreamExt;
use slipway_messages::internal::{Identity, Inventory, Report, Verdict};
use slipway_messages::queues::Queue;
use slipway_reconcile::Key;
use slipway_runtime::bus::{self, Delivery};
use slipway_runtime::{Backoff, job_span};
use slipway_store::{Account, Error, Ledger, LedgerEntry, Result};
use slipway_workloads::Tracker;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{MissedTickBehavior, sleep, timeout};

use super::{Service, cluster, now, status};
use crate::cache::{self, JobList, QuotaCache};

/// How often budgets, timeouts and resends are evaluated.
const TICK: Duration = Duration::from_secs(1);
/// The jobs are listed again this often in case a report was lost, and when an inventory lacks one.
const RESYNC_INTERVAL: Duration = Duration::from_mins(5);
/// With no report for this long, the backlog is taken to be empty.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(500);
/// Budgets are read again after a tick, or after this multiple of the time that reading them took.
const SPENDING_INTERVAL_FACTOR: u32 = 10;
const INBOX_SIZE: usize = 16;
const MAX_PENDING_POD_CHECKS: usize = 1024;
const CONCURRENT_POD_CHECKS: usize = 8;
const ENTRIES_PER_WRITE: usize = 2000;

pub type Inbox = mpsc::Sender<Input>;

pub enum Input {
    Reports(Vec<Report>, Vec<Inventory>, Vec<Delivery>),
    Listed(Vec<JobList>),
    PodsChecked { uid: String, has_pods: bool },
    Spent(Vec<(Account, f64)>),
    GetViews(oneshot::Sender<Vec<Queue>>),
}

struct Session<'a> {
    service: &'a Service,
    ledger: Ledger,
    cache: QuotaCache,
    pod_checks: mpsc::Sender<Identity>,
    list_again: &'a Notify,
    seen_node_changes: u64,
}

pub async fn run(service: &Service) -> Result<Infallible> {
    let mut ledger = service.store.ledger().await?;
    service.ledger_ready.notify_one();
    let cache = QuotaCache::new(ledger.open_grants().await?, &ledger.run_times().await?);
    let (inbox, inputs) = mpsc::channel(INBOX_SIZE);
    let (pod_checks, due_checks) = mpsc::channel(MAX_PENDING_POD_CHECKS);
    let (caught_up, list_again) = (Notify::new(), &Notify::new());
    let helpers = async {
        tokio::join!(
            read_reports(service, &inbox, &caught_up),
            resync_jobs(service, &inbox, &caught_up, list_again),
            check_pods(service, &inbox, due_checks),
            follow_spending(service, &inbox),
            crate::submitters::prune(&service.store),
            status::publish_queues(service, &inbox),
            status::record_usage(service),
        );
        std::future::pending().await
    };
    let session = Session { service, ledger, cache, pod_checks, list_again, seen_node_changes: 0 };
    tokio::select! {
        failure = session.run(inputs) => failure,
        never = helpers => never,
    }
}

impl Session<'_> {
    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) -> Result<Infallible> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.configure();
        loop {
            let mut batch = Vec::new();
            tokio::select! {
                _ = inputs.recv_many(&mut batch, INBOX_SIZE) => {}
                () = self.service.reconfigured.notified() => self.configure(),
                () = self.service.pods.changed.notified() => {}
                _ = ticks.tick() => self.tick(),
            }
            self.step(batch).await?;
        }
    }

    fn configure(&mut self) {
        let Tracker { queues, namespaces, .. } = &*self.service.tracker;
        let with_labels = |name: String| namespaces.cached_labels(&name).map(|it| (name, it));
        let labels = namespaces.names().into_iter().filter_map(with_labels);
        self.cache.configure(queues.get(&Key::default()), labels.collect());
    }

    fn tick(&mut self) {
        if self.cache.is_synced() {
            self.service.lacking_pods.send_replace(Some(self.cache.lacking_pods(now())));
        }
        self.cache.set_claimable(self.service.tracker.devices.snapshot("").extended_resources());
        self.cache.mark_all_dirty();
        for job in self.cache.take_due_pod_checks(now()) {
            // If the channel is full, the job is soon due again.
            let _ = self.pod_checks.try_send(job);
        }
    }

    async fn step(&mut self, batch: Vec<Input>) -> Result<()> {
        let time = now();
        let mut deliveries = Vec::new();
        let mut views_request = None;
        if let Some(nodes) = self.service.nodes.changed_since(&mut self.seen_node_changes) {
            self.cache.set_nodes(nodes);
        }
        self.service.pods.send(self.service, &mut self.cache);
        for input in batch {
            match input {
                Input::Reports(reports, inventories, delivered) => {
                    reports.into_iter().for_each(|report| self.cache.ingest(report, time));
                    if inventories.iter().any(|it| self.cache.has_claim_missing_from(it)) {
                        self.list_again.notify_one();
                    }
                    deliveries.extend(delivered);
                }
                Input::Listed(lists) => self.cache.resync(lists, time),
                Input::PodsChecked { uid, has_pods } => {
                    self.cache.record_pod_check(&uid, has_pods, time)
                }
                Input::Spent(spent) => self.cache.set_spending(spent),
                Input::GetViews(sender) => views_request = Some(sender),
            }
        }
        // Grants that ended during the upgrade get their true ends first.
        if self.ledger.needs_cut_over() && self.cache.has_caught_up() {
            self.save().await?;
            self.ledger.cut_over(now()).await?;
            self.service.ledger_ready.notify_one();
        }
        if self.cache.is_synced() && self.cache.lacks_an_account(time) {
            self.cache.set_spending(read_spending(self.service).await?);
        }
        // Grant nothing while NATS is down: a job would hold quota that it cannot use.
        if self.service.context.bus().check().is_ok() {
            let started = Instant::now();
            self.cache.decide(time);
            self.service.metrics.decision_seconds.observe(started.elapsed().as_secs_f64());
        }
        self.save().await?;
        if let Err(error) = self.publish(&deliveries).await {
            tracing::debug!(%error, "decisions and reports will be sent again");
        }
        if self.cache.is_synced() {
            self.service.not_ready_reason.send_replace(None);
        }
        if let Some(views_request) = views_request.filter(|_| self.cache.is_synced()) {
            self.service.metrics.invalid_claims.set(self.cache.invalid_claims() as i64);
            let _ = views_request.send(self.cache.views(time));
        }
        Ok(())
    }

    /// Writes ended grants first, so that the ledger never shows quota as held twice. A batch that
    /// Postgres refuses is bisected to find the invalid entry.
    async fn save(&mut self) -> Result<()> {
        let mut entries = self.cache.take_unsaved();
        entries.sort_by_key(|entry| entry.ended_at.is_none());
        let mut parts = Vec::from_iter(entries.chunks(ENTRIES_PER_WRITE).rev());
        while let Some(part) = parts.pop() {
            match (self.ledger.write(part).await, part) {
                (Err(error @ Error::Refused(_)), [alone]) => {
                    self.handle_refused(alone, error).await?
                }
                (Err(Error::Refused(_)), _) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                (outcome, _) => outcome?,
            }
        }
        Ok(())
    }

    async fn handle_refused(&mut self, entry: &LedgerEntry, error: Error) -> Result<()> {
        let Identity { namespace, name, .. } = &entry.job;
        tracing::warn!(namespace, name, %error, "the ledger does not take a grant");
        self.service.metrics.ledger_refusals.inc();
        if entry.ended_at.is_none() {
            self.cache.reject_grant(entry, format!("{:.500}", error.to_string()));
            return Ok(());
        }
        // An open grant would be held for ever, so end it with no resources.
        match self.ledger.write(&[LedgerEntry { resources: [].into(), ..entry.clone() }]).await {
            Err(Error::Refused(_)) => Ok(()),
            outcome => outcome,
        }
    }

    async fn publish(&mut self, deliveries: &[Delivery]) -> Result<(), bus::Error> {
        for decision in self.cache.take_decisions(now()) {
            self.service.metrics.count(&decision.verdict);
            let Identity { uid, namespace, name, .. } = &decision.object;
            match &decision.verdict {
                Verdict::Grant { .. } => job_span(uid, "grant")
                    .in_scope(|| tracing::debug!(namespace, name, "granting quota")),
                Verdict::Revoke(cause) => job_span(uid, "revoke")
                    .in_scope(|| tracing::info!(namespace, name, cause.reason, "revoking a grant")),
                Verdict::Wait(_) => {}
            }
            match self.service.context.bus().send(&decision).await {
                Err(error @ bus::Error::TooLarge(_)) => {
                    tracing::warn!(namespace, name, %error, "cannot send a job its decision");
                }
                sent => sent?,
            }
        }
        for delivery in deliveries {
            delivery.ack().await?;
        }
        Ok(())
    }
}

/// Ignores other and unreadable messages, which the status service stores or parks.
async fn read_reports(service: &Service, inbox: &Inbox, caught_up: &Notify) {
    let context = &service.context;
    let mut consumer = service.context.bus().consumer("admission");
    loop {
        let mut next = std::pin::pin!(consumer.next_batch());
        let deliveries = match timeout(CATCH_UP_TIMEOUT, &mut next).await {
            Ok(deliveries) => deliveries,
            Err(_) => {
                caught_up.notify_one();
                next.await
            }
        };
        let reports = deliveries.iter().filter_map(|delivery| delivery.read::<Report>()?.ok());
        let reports = reports.filter(|it| it.object.cluster == context.cluster_name()).collect();
        let inventories = deliveries.iter().filter_map(|it| it.read::<Inventory>()?.ok());
        let inventories = inventories.filter(|it| it.cluster == context.cluster_name()).collect();
        let is_last = deliveries.last().is_some_and(|last| last.backlog() == 0);
        let _ = inbox.send(Input::Reports(reports, inventories, deliveries)).await;
        if is_last {
            caught_up.notify_one();
        }
    }
}

/// The first list waits for the backlog of reports, because those say when each grant ended.
async fn resync_jobs(service: &Service, inbox: &Inbox, caught_up: &Notify, list_again: &Notify) {
    caught_up.notified().await;
    let mut backoff = Backoff::default();
    loop {
        match cluster::list_jobs(service).await {
            Ok(lists) => {
                let _ = inbox.send(Input::Listed(lists)).await;
                backoff.reset();
                let _ = timeout(RESYNC_INTERVAL, list_again.notified()).await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot list the jobs; trying again");
                // Only a failure of the first list makes the service unready.
                let reason = format!("cannot list the jobs: {error}");
                service.not_ready_reason.send_modify(|it| *it = it.take().and(Some(reason)));
                backoff.wait().await;
            }
        }
    }
}

async fn read_spending(service: &Service) -> Result<Vec<(Account, f64)>> {
    let accounts = cache::accounts(&service.tracker.queues.get(&Key::default()), now());
    let hours = service.store.spent_hours(&accounts).await?;
    Ok(accounts.into_iter().zip(hours).collect())
}

async fn follow_spending(service: &Service, inbox: &Inbox) {
    loop {
        let started = Instant::now();
        let spent = read_spending(service).await;
        let interval = (started.elapsed() * SPENDING_INTERVAL_FACTOR).clamp(TICK, 15 * TICK);
        match spent {
            Ok(spent) => drop(inbox.send(Input::Spent(spent)).await),
            Err(error) => tracing::warn!(%error, "cannot read what the budgets have spent"),
        }
        sleep(interval).await;
    }
}

async fn check_pods(service: &Service, inbox: &Inbox, mut due: mpsc::Receiver<Identity>) {
    let check = |job: Identity| async move {
        match cluster::has_pods(service, &job).await {
            Ok(has_pods) => drop(inbox.send(Input::PodsChecked { uid: job.uid, has_pods }).await),
            Err(error) => tracing::warn!(%error, job.name, "cannot list a deleted job's pods"),
        }
    };
    let jobs = futures::stream::poll_fn(|context| due.poll_recv(context));
    jobs.for_each_concurrent(CONCURRENT_POD_CHECKS, check).await;
}
