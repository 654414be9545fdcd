//! Follows the pods for as long as this process leads, and stores their charges. Unlike a session,
//! it goes on while Postgres is away.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use slipway_reconcile::Key;
use slipway_runtime::Backoff;
use slipway_store::{Charge, ChargeBook, Checkpoint, Error, Result};
use slipway_workloads::PodEvent;
use tokio::time::sleep;

use super::{Service, now};
use crate::meter::{Batch, Books, Meter, Surroundings};

const TICK: Duration = Duration::from_millis(200);
/// Readings are gathered for this long, and stored together.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);

/// It starts again from what Postgres has when another leader has written there, or a backup has
/// been restored.
pub async fn run(service: &Service) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        match service.store.charge_book().await {
            Ok(Some((book, checkpoint))) => {
                let Err(error) = Box::pin(follow(service, book, checkpoint)).await;
                tracing::warn!(%error, "the meter starts again");
                service.pods.reset();
            }
            Ok(None) => tracing::debug!("the meter waits for the cut-over from grants"),
            Err(error) => tracing::debug!(%error, "the meter waits for Postgres"),
        }
        tokio::select! {
            () = backoff.wait() => {}
            () = service.ledger_ready.notified() => {}
        }
    }
}

async fn follow(service: &Service, book: ChargeBook, checkpoint: Checkpoint) -> Result<Infallible> {
    let open = book.open_charges().await?;
    let (meter, resume) = Meter::resume(checkpoint.clone(), &open, now());
    let meter = Mutex::new(meter);
    let cover = || meter.lock().cover(service.covered_namespaces(), now());
    cover();
    let watching = service.tracker.follow(resume, |event| {
        if let PodEvent::Gap { until } = event {
            let since = meter.lock().seen_at();
            tracing::warn!(
                "the API server no longer has the changes to pods from {since} to {until}, so \
                 pods that went in that time are charged less than they used"
            );
        }
        meter.lock().observe(&event, |pod| service.job_of(&pod.ancestry));
        service.pods.observe(event);
    });
    let ticking = async {
        loop {
            tokio::select! {
                () = sleep(TICK) => {}
                () = service.coverage_changed.notified() => cover(),
            }
            let mut meter = meter.lock();
            meter.tick(now());
            service.metrics.charges_dropped.inc_by(meter.take_skipped());
        }
    };
    let writer = Writer { service, book, books: Books::new(open), stored: checkpoint };
    tokio::select! {
        failure = writer.run(&meter) => failure,
        (_, never) = futures::future::join(watching, ticking) => never,
    }
}

struct Writer<'a> {
    service: &'a Service,
    book: ChargeBook,
    books: Books,
    stored: Checkpoint,
}

impl Writer<'_> {
    async fn run(mut self, meter: &Mutex<Meter>) -> Result<Infallible> {
        self.service.nodes.first_attempt().await;
        loop {
            let batch = meter.lock().take_batch(now());
            let charges = self.enter(&batch).await;
            if !charges.is_empty() || batch.checkpoint != self.stored {
                self.store(&charges, &batch.checkpoint).await?;
                self.stored = batch.checkpoint;
            }
            sleep(WRITE_INTERVAL).await;
        }
    }

    async fn enter(&mut self, batch: &Batch) -> Vec<Charge> {
        let service = self.service;
        let pods = batch.beginnings();
        let mut backoff = Backoff::default();
        let precedents = loop {
            match self.book.precedents(&pods).await {
                Ok(precedents) => break precedents,
                Err(error) => tracing::warn!(%error, "charges wait in memory"),
            }
            backoff.wait().await;
        };
        let around = Surroundings {
            queues: service.tracker.queues.get(&Key::default()),
            coverage: &|namespace| service.tracker.coverage(namespace),
            node_labels: &|node| service.nodes.labels(node),
        };
        self.books.enter(batch, precedents, &around)
    }

    /// A batch that Postgres refuses is bisected, and its checkpoint goes with the last part.
    async fn store(&mut self, charges: &[Charge], checkpoint: &Checkpoint) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut parts = vec![charges];
        while let Some(part) = parts.pop() {
            match (self.book.write(part, parts.is_empty().then_some(checkpoint)).await, part) {
                (Ok(()), _) => {}
                (Err(Error::Superseded), _) => return Err(Error::Superseded),
                (Err(error @ Error::Refused(_)), [alone]) => {
                    tracing::warn!(alone.job.namespace, alone.pod, %error, "a charge is dropped");
                    self.service.metrics.charges_dropped.inc();
                }
                (Err(Error::Refused(_)), [_, _, ..]) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                (Err(error), _) => {
                    tracing::warn!(%error, "charges wait in memory");
                    parts.push(part);
                    backoff.wait().await;
                }
            }
        }
        Ok(())
    }
}
