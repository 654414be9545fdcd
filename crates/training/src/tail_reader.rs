//! Reads one container's log for history. One that cannot be read is left out: it must not delay
//! the job.

use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use slipway_messages::internal::LogTail;
use slipway_reconcile::Key;
use slipway_resources::kinds::Group;
use slipway_runtime::pod_log::{self, Opened, Output, Source};
use tokio::time::sleep;

use crate::engine::Engine;
use crate::heads::HeadWatch;
use crate::tails::{Run, TailRequest, last_lines, last_time};

/// A pod that is not being deleted this long after its log was opened is taken to run on.
const DELETION_LAG: Duration = Duration::from_secs(10);
const LONGEST_FAREWELL: SignedDuration = SignedDuration::from_hours(1);

pub struct TailReader {
    engine: Arc<Engine>,
    client: kube::Client,
    key: Key,
    job_uid: String,
    request: TailRequest,
    head: Option<HeadWatch>,
}

impl TailReader {
    pub fn new(engine: &Arc<Engine>, key: &Key, job_uid: &str, request: TailRequest) -> Self {
        Self {
            engine: engine.clone(),
            client: engine.driver.kube.client(),
            key: key.clone(),
            job_uid: job_uid.to_owned(),
            head: engine.heads.take(&request),
            request,
        }
    }

    /// Reads what has been printed so far.
    pub async fn read(self) -> Option<LogTail> {
        let mut previous = self.request.run == Run::Previous;
        let mut end = self.source(previous).end().await;
        if self.has_become_previous().await {
            previous = true;
            end = self.source(previous).end().await;
        }
        self.into_tail(end, previous).await
    }

    /// Opens the log of a container that is about to be stopped, for [`Self::follow`].
    pub async fn open(&self) -> Option<Opened> {
        self.source(false).follow().await.inspect_err(|error| self.note(error)).ok()
    }

    /// Reads on until the container has exited, or should have.
    pub async fn follow(self, opened: Opened, group: Group) -> Option<LogTail> {
        let grace = self.request.grace.unwrap_or_default().min(LONGEST_FAREWELL);
        let stop = async {
            sleep(DELETION_LAG).await;
            let pods = self.engine.replicas[&group].pods.get(&self.key);
            if !pods.iter().any(|pod| pod.meta.uid == self.request.pod_uid && !pod.meta.deleting) {
                sleep(grace.unsigned_abs()).await;
            }
        };
        let end = opened.finish(stop).await;
        self.into_tail(end, false).await
    }

    /// Whether a restart has replaced the run by now, which may have been before it was read.
    async fn has_become_previous(&self) -> bool {
        let TailRequest { run: Run::Restarting(earlier_end), log, .. } = &self.request else {
            return false;
        };
        let mut params = last_lines(&log.container, 1);
        params.previous = true;
        let previous = pod_log::read(&self.client, &self.key.namespace, &log.pod, &params).await;
        // Kubernetes rounds the end down to a second.
        let is_later = |text: &str, end| last_time(text) > Some(end + SignedDuration::from_secs(1));
        previous.is_ok_and(|text| earlier_end.is_none_or(|end| is_later(&text, end)))
    }

    async fn into_tail(mut self, end: anyhow::Result<Output>, previous: bool) -> Option<LogTail> {
        let end = end.inspect_err(|error| self.note(error)).ok()?;
        let early = match self.head.take() {
            Some(watch) => watch.finish().await,
            None => None,
        };
        let TailRequest { log, leader, succeeded, .. } = &self.request;
        let log = self.source(previous).complete(log.clone(), &end, early).await;
        let cluster = self.engine.driver.context.cluster_name();
        let mut tail = LogTail::new(cluster, &self.job_uid, *leader, log);
        tail.succeeded = *succeeded;
        Some(tail)
    }

    fn source(&self, previous: bool) -> Source<'_> {
        let TailRequest { log, started_at, .. } = &self.request;
        Source {
            client: &self.client,
            namespace: &self.key.namespace,
            pod: &log.pod,
            container: &log.container,
            previous,
            started_at: *started_at,
        }
    }

    fn note(&self, error: &anyhow::Error) {
        let log = &self.request.log;
        tracing::info!(pod = log.pod, log.attempt, %error, "cannot keep a log's tail");
    }
}
