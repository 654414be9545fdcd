//! Sends each object's latest report until the status service says that history has it.
//!
//! Nothing here makes a reconciler wait: while NATS or Postgres is down, reports stay in memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use slipway_messages::bounds::{ATTEMPTS_BYTES, json_size};
use slipway_messages::internal::{CodePart, Identity, LogTail, Manifest, Report, Stored};
use slipway_resources::lifecycle::Attempt;
use slipway_runtime::{Backoff, Bus, bus};
use tokio::sync::{broadcast, watch};

use crate::metrics::Metrics;
use crate::work_queue::WorkQueue;
use crate::{Kube, Namespaces};

const SENDERS: usize = 32;
/// Every object is reported again this often, in case history was restored from a backup.
const RESYNC_PERIOD: Duration = Duration::from_secs(15 * 60);
/// Bounds memory in a long outage. Past it, the oldest attempts are lost.
const MAX_BUFFERED_ATTEMPTS: usize = 20_000;
/// As many log tails as history keeps of a job.
const MAX_BUFFERED_LOGS: usize = 40;
/// While this many objects wait for history, no more log tails are buffered.
const MAX_UNSTORED_WITH_LOGS: i64 = 5000;
/// Past this many, deleted objects are left for the next inventory.
const MAX_UNSTORED: i64 = 100_000;

pub struct Reporter {
    bus: Bus,
    kube: Kube,
    entries: Mutex<HashMap<String, Tracked>>,
    queue: WorkQueue<String>,
    /// Changes when every object should be reported again.
    pub(crate) resyncs: watch::Sender<()>,
    unstored: Gauge,
    /// The answers that name log tails or code parts.
    receipts: broadcast::Sender<Stored>,
}

#[derive(Default)]
struct Tracked {
    namespace_uid: String,
    /// The version submitted since the last resync.
    submitted: Option<u64>,
    generation: i64,
    stored_version: Option<u64>,
    stored_generation: Option<i64>,
    unstored: Option<Box<Unstored>>,
    /// Log tails that history has not confirmed.
    logs: Vec<Arc<LogTail>>,
}

#[derive(Clone)]
struct Unstored {
    report: Report,
    manifest: Option<Arc<Manifest>>,
    /// Attempts that the report itself lacks.
    overflow: Vec<Attempt>,
    backoff: Backoff,
}

impl Reporter {
    pub fn new(bus: Bus, kube: Kube, metrics: &Metrics) -> Self {
        Self {
            bus,
            kube,
            entries: Mutex::default(),
            queue: WorkQueue::new(metrics.queue("reports")),
            resyncs: watch::Sender::new(()),
            unstored: metrics.unstored.clone(),
            receipts: broadcast::Sender::new(1024),
        }
    }

    /// Whether history has this version of the object, with its manifest and its log tails.
    pub fn is_stored(&self, uid: &str, version: u64) -> bool {
        self.entries.lock().get(uid).is_some_and(|entry| {
            entry.stored_version >= Some(version)
                && entry.stored_generation >= Some(entry.generation)
                && entry.logs.is_empty()
        })
    }

    /// Log tails to go with the object's next report, which should follow at once.
    pub fn attach_logs(&self, uid: &str, logs: Vec<LogTail>) {
        if logs.is_empty() || self.unstored.get() >= MAX_UNSTORED_WITH_LOGS {
            return;
        }
        let mut entries = self.entries.lock();
        let entry = entries.entry(uid.to_owned()).or_default();
        entry.logs.extend(logs.into_iter().map(Arc::new));
        // Keep the first and the latest.
        while entry.logs.len() > MAX_BUFFERED_LOGS {
            entry.logs.remove(MAX_BUFFERED_LOGS / 2);
        }
        entry.submitted = None;
    }

    /// Sends one job's snapshot until history has all of it. For a job that is gone, it is enough
    /// that NATS has. The caller bounds how many are in memory.
    pub async fn deliver_code(&self, mut parts: Vec<CodePart>, is_gone: impl Fn() -> bool) {
        let mut receipts = self.receipts.subscribe();
        // NATS keeps what it has accepted, so more copies would only crowd out reports.
        let mut resend = Backoff::new(Duration::from_secs(30), Duration::from_mins(30));
        loop {
            for part in &parts {
                let mut retry = Backoff::default();
                while self.bus.publish(part).await.is_err() {
                    retry.wait().await;
                }
            }
            let collect = async {
                while !parts.is_empty() {
                    if let Ok(stored) = receipts.recv().await {
                        parts.retain(|it| it.uid != stored.uid || !stored.logs.contains(&it.key()));
                    }
                }
            };
            if tokio::time::timeout(resend.next_delay(), collect).await.is_ok() || is_gone() {
                return;
            }
        }
    }

    /// Whether this version of the object has been submitted since the last resync.
    pub(crate) fn is_submitted(&self, uid: &str, version: u64) -> bool {
        self.entries.lock().get(uid).is_some_and(|entry| entry.submitted >= Some(version))
    }

    /// `ended` has the attempts that ended in this pass, of which the report may have only some.
    pub(crate) fn submit(
        &self,
        report: Report,
        ended: &[Attempt],
        generation: i64,
        manifest: impl FnOnce() -> Manifest,
    ) {
        let uid = report.object.uid.clone();
        let report = report.bounded();
        let stored_generation = self.entries.lock().get(&uid).and_then(|it| it.stored_generation);
        let manifest = (stored_generation < Some(generation)).then(|| Arc::new(manifest()));

        let mut entries = self.entries.lock();
        let entry = entries.entry(uid.clone()).or_default();
        if entry.unstored.is_none() {
            if report.deleted_at.is_some() && self.unstored.get() >= MAX_UNSTORED {
                entries.remove(&uid);
                return;
            }
            self.unstored.inc();
        }
        entry.submitted = Some(report.version);
        entry.generation = generation;
        entry.replace_unstored(report, ended, manifest);
        drop(entries);
        self.queue.enqueue(uid);
    }

    /// Sends and listens forever. `notify` is called when history has stored a finished object,
    /// or lacks an object's manifest.
    pub async fn run(self: &Arc<Self>, notify: impl Fn(&Identity)) -> anyhow::Result<()> {
        let mut answers = self.bus.subscribe::<Stored>().await?;
        let listen = async {
            while let Some(stored) = answers.next().await {
                self.on_stored(&stored).iter().for_each(&notify);
                if !stored.logs.is_empty() {
                    // It fails only if no snapshot is on its way.
                    let _ = self.receipts.send(stored);
                }
            }
        };
        let send = self.queue.run(SENDERS, || self.unstored_uids(), |uid| self.clone().send(uid));
        tokio::select! {
            () = listen => anyhow::bail!("the subscription to history's answers ended"),
            () = send => Ok(()),
            () = self.start_resyncs() => Ok(()),
        }
    }

    async fn start_resyncs(&self) {
        let mut restored = self.bus.restored();
        while !matches!(tokio::time::timeout(RESYNC_PERIOD, restored.changed()).await, Ok(Err(_))) {
            self.entries.lock().values_mut().for_each(|entry| entry.submitted = None);
            self.unstored_uids().into_iter().for_each(|uid| self.queue.enqueue(uid));
            self.resyncs.send_replace(());
        }
    }

    fn unstored_uids(&self) -> Vec<String> {
        let entries = self.entries.lock();
        entries.iter().filter(|(_, e)| e.unstored.is_some()).map(|(uid, _)| uid.clone()).collect()
    }

    async fn send(self: Arc<Self>, uid: String) -> anyhow::Result<Option<Duration>> {
        let held = self.entries.lock().get_mut(&uid).and_then(|entry| {
            let unstored = entry.unstored.as_mut()?;
            Some((unstored.backoff.next_delay(), unstored.clone(), entry.logs.clone()))
        });
        let Some((wait, mut unstored, logs)) = held else { return Ok(None) };
        // A deletion can be seen before its namespace is cached. Without this UID, the job would
        // be hidden from its own tenant.
        let Report { object, created_at, .. } = &mut unstored.report;
        if object.namespace_uid.is_empty() {
            object.namespace_uid =
                Namespaces::uid_at(&self.kube, &object.namespace, *created_at).await?;
        }
        // The bus logs its own outages, and starts a resync when it is back.
        if let Err(error) = unstored.publish(&self.bus, &logs).await {
            tracing::debug!(uid, %error, "a report was not sent");
        }
        Ok(Some(wait))
    }

    fn on_stored(&self, stored: &Stored) -> Option<Identity> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(&stored.uid)?;
        entry.stored_version = stored.version;
        entry.stored_generation = stored.manifest_generation;
        let has_manifest = entry.stored_generation >= Some(entry.generation);
        entry.logs.retain(|log| !stored.logs.contains(&log.key()));
        let done = entry.unstored.take_if(|unstored| {
            entry.logs.is_empty()
                && stored.version >= Some(unstored.report.version)
                && (has_manifest || unstored.manifest.is_none())
                && (stored.deleted || unstored.report.deleted_at.is_none())
        })?;
        self.unstored.dec();
        if !has_manifest {
            entry.submitted = None;
        }
        if done.report.deleted_at.is_some() {
            entries.remove(&stored.uid);
            return None;
        }
        (!has_manifest || done.report.phase.is_finished()).then_some(done.report.object)
    }
}

impl Tracked {
    fn replace_unstored(
        &mut self,
        mut report: Report,
        ended: &[Attempt],
        manifest: Option<Arc<Manifest>>,
    ) {
        // The last report of an object may come after its namespace has gone.
        if self.namespace_uid.is_empty() {
            self.namespace_uid = report.object.namespace_uid.clone();
        }
        report.object.namespace_uid = self.namespace_uid.clone();

        let mut overflow = Vec::new();
        if let Some(earlier) = self.unstored.take() {
            // A pass that was under way when the object was deleted must not undo the deletion.
            report.deleted_at = report.deleted_at.or(earlier.report.deleted_at);
            overflow = earlier.overflow;
            overflow.extend(earlier.report.attempts);
        }
        overflow.extend_from_slice(ended);
        overflow.retain(|attempt| !report.attempts.contains(attempt));
        overflow.drain(..overflow.len().saturating_sub(MAX_BUFFERED_ATTEMPTS));

        let backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(120));
        self.unstored = Some(Box::new(Unstored { report, manifest, overflow, backoff }));
    }
}

impl Unstored {
    async fn publish(&self, bus: &Bus, logs: &[Arc<LogTail>]) -> Result<(), bus::Error> {
        for log in logs {
            bus.publish(&**log).await?;
        }
        if let Some(manifest) = &self.manifest {
            bus.publish(&**manifest).await?;
        }
        let largest = self.overflow.iter().map(json_size).max().unwrap_or(1);
        for attempts in self.overflow.chunks((ATTEMPTS_BYTES / largest).max(1)) {
            let report = Report { attempts: attempts.to_vec(), ..self.report.clone() };
            bus.publish(&report.bounded()).await?;
        }
        bus.publish(&self.report).await
    }
}
