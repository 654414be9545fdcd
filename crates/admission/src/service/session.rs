//! The time from reading the ledger until the first write to it that fails.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::StreamExt;
use slipway_messages::internal::{Identity, Report, Verdict};
use slipway_messages::queues::Queue;
use slipway_reconcile::Key;
use slipway_runtime::bus::{self, Delivery};
use slipway_runtime::{Backoff, job_span};
use slipway_store::{Error, Ledger, LedgerEntry, Result};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{MissedTickBehavior, sleep, timeout};

use super::{Service, cluster, now, status};
use crate::cache::{Book, Listing};

/// How often what depends on the time alone is looked at.
const TICK: Duration = Duration::from_secs(1);
/// The jobs are listed again this often, in case a report was lost.
const AUDIT_EVERY: Duration = Duration::from_mins(5);
/// With no message for this long, none is waiting.
const QUIET: Duration = Duration::from_millis(500);
const INBOX_SIZE: usize = 16;
const MAX_LOOKS: usize = 1024;
const CONCURRENT_LOOKS: usize = 8;
const ENTRIES_PER_WRITE: usize = 2000;

pub enum Input {
    Reports(Vec<Report>, Vec<Delivery>),
    Listed(Vec<Listing>),
    Looked { uid: String, has_pods: bool },
    Show(oneshot::Sender<Vec<Queue>>),
}

struct Session<'a> {
    service: &'a Service,
    ledger: Ledger,
    book: Book,
    looks: mpsc::Sender<Identity>,
}

pub async fn run(service: &Service) -> Result<Infallible> {
    let mut ledger = service.store.ledger().await?;
    let book = Book::new(ledger.open_grants().await?, &ledger.run_times().await?);
    let (inbox, inputs) = mpsc::channel(INBOX_SIZE);
    let (looks, due_looks) = mpsc::channel(MAX_LOOKS);
    let caught_up = Notify::new();
    let helpers = async {
        tokio::join!(
            read_reports(service, &inbox, &caught_up),
            audit(service, &inbox, &caught_up),
            look_for_pods(service, &inbox, due_looks),
            status::show(service, &inbox),
            status::bill(service),
        );
        std::future::pending().await
    };
    tokio::select! {
        failure = (Session { service, ledger, book, looks }).run(inputs) => failure,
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
                _ = ticks.tick() => self.tick(),
            }
            self.step(batch).await?;
        }
    }

    fn configure(&mut self) {
        let Service { queues, namespaces, .. } = self.service;
        let labels = namespaces.names().into_iter().filter_map(|name| {
            let labels = namespaces.cached_labels(&name)?;
            Some((name, labels))
        });
        self.book.configure(queues.get(&Key::default()), labels.collect());
    }

    fn tick(&mut self) {
        self.book.stir();
        for job in self.book.due_looks(now()) {
            // One that finds no room is due again soon.
            let _ = self.looks.try_send(job);
        }
    }

    async fn step(&mut self, batch: Vec<Input>) -> Result<()> {
        let (time, mut deliveries, mut viewer) = (now(), Vec::new(), None);
        for input in batch {
            match input {
                Input::Reports(reports, delivered) => {
                    reports.into_iter().for_each(|report| self.book.hear(report, time));
                    deliveries.extend(delivered);
                }
                Input::Listed(listings) => self.book.audit(listings, time),
                Input::Looked { uid, has_pods } => self.book.looked(&uid, has_pods, time),
                Input::Show(sender) => viewer = Some(sender),
            }
        }
        for account in self.book.missing_accounts(time) {
            self.save().await?;
            let hours =
                self.ledger.spent_hours(&account.queue, &account.budget, account.from).await?;
            self.book.open_account(account, hours);
        }
        // A grant that cannot be sent would be charged all the same.
        if self.service.context.bus().check().is_ok() {
            let started = Instant::now();
            self.book.decide(time);
            self.service.metrics.decision_seconds.observe(started.elapsed().as_secs_f64());
        }
        self.save().await?;
        if let Err(error) = self.publish(&deliveries).await {
            tracing::debug!(%error, "decisions and reports will be sent again");
        }
        if self.book.is_listed() {
            self.service.trouble.send_replace(None);
        }
        if let Some(viewer) = viewer.filter(|_| self.book.is_listed()) {
            self.service.metrics.faulty_claims.set(self.book.faulty_claims() as i64);
            let _ = viewer.send(self.book.views(time));
        }
        Ok(())
    }

    /// Ends go first, so that the ledger never shows quota as held twice. A write that Postgres
    /// refuses is halved until the entry at fault stands alone.
    async fn save(&mut self) -> Result<()> {
        let mut entries = self.book.take_unsaved();
        entries.sort_by_key(|entry| entry.ended_at.is_none());
        let mut parts = Vec::from_iter(entries.chunks(ENTRIES_PER_WRITE).rev());
        while let Some(part) = parts.pop() {
            match (self.ledger.write(part).await, part) {
                (Err(error @ Error::Refused(_)), [alone]) => self.set_aside(alone, error).await?,
                (Err(Error::Refused(_)), _) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                (outcome, _) => outcome?,
            }
        }
        Ok(())
    }

    async fn set_aside(&mut self, entry: &LedgerEntry, error: Error) -> Result<()> {
        let Identity { namespace, name, .. } = &entry.job;
        tracing::warn!(namespace, name, %error, "the ledger does not take a grant");
        self.service.metrics.ledger_refusals.inc();
        if entry.ended_at.is_none() {
            self.book.refused(entry, format!("{:.500}", error.to_string()));
            return Ok(());
        }
        // Left open, it would be charged for ever. Better that it is charged for nothing.
        match self.ledger.write(&[LedgerEntry { resources: [].into(), ..entry.clone() }]).await {
            Err(Error::Refused(_)) => Ok(()),
            outcome => outcome,
        }
    }

    async fn publish(&mut self, deliveries: &[Delivery]) -> Result<(), bus::Error> {
        for decision in self.book.answers(now()) {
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

/// What is not a report, or cannot be read, is for the status service to store or to park.
async fn read_reports(service: &Service, inbox: &mpsc::Sender<Input>, caught_up: &Notify) {
    let (context, mut consumer) = (&service.context, service.context.bus().consumer("admission"));
    loop {
        let mut next = std::pin::pin!(consumer.next_batch());
        let deliveries = match timeout(QUIET, &mut next).await {
            Ok(deliveries) => deliveries,
            Err(_) => {
                caught_up.notify_one();
                next.await
            }
        };
        let reports = deliveries.iter().filter_map(|delivery| delivery.read::<Report>()?.ok());
        let reports = reports.filter(|it| it.object.cluster == context.cluster_name()).collect();
        let is_last = deliveries.last().is_some_and(|last| last.backlog() == 0);
        let _ = inbox.send(Input::Reports(reports, deliveries)).await;
        if is_last {
            caught_up.notify_one();
        }
    }
}

/// Lists only after the reports that were waiting, since those say when each grant ended.
async fn audit(service: &Service, inbox: &mpsc::Sender<Input>, caught_up: &Notify) {
    caught_up.notified().await;
    let mut backoff = Backoff::default();
    loop {
        match cluster::list_jobs(service).await {
            Ok(listings) => {
                let _ = inbox.send(Input::Listed(listings)).await;
                backoff.reset();
                sleep(AUDIT_EVERY).await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot list the jobs; trying again");
                // Only the first listing holds up the work.
                service.trouble.send_modify(|trouble| {
                    trouble
                        .iter_mut()
                        .for_each(|it| *it = format!("cannot list the jobs: {error}"));
                });
                backoff.wait().await;
            }
        }
    }
}

async fn look_for_pods(
    service: &Service,
    inbox: &mpsc::Sender<Input>,
    mut due: mpsc::Receiver<Identity>,
) {
    let look = |job: Identity| async move {
        match cluster::has_pods(service, &job).await {
            Ok(has_pods) => drop(inbox.send(Input::Looked { uid: job.uid, has_pods }).await),
            Err(error) => tracing::warn!(%error, job.name, "cannot list a deleted job's pods"),
        }
    };
    let jobs = futures::stream::poll_fn(|context| due.poll_recv(context));
    jobs.for_each_concurrent(CONCURRENT_LOOKS, look).await;
}
