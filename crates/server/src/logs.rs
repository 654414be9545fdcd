//! `/api/v1/jobs/{uid}/logs`: the logs that history kept, and those of existing pods.

use axum::Json;
use axum::http::StatusCode;
use futures::future::join_all;
use jiff::Timestamp;
use serde::Deserialize;
use slipway_messages::replicas::Replica;
use slipway_messages::rest::{Log, Page};
use slipway_runtime::pod_log;
use slipway_store::AttemptKey;
use utoipa::IntoParams;

use crate::jobs::{JobPath, JobRequest};
use crate::log_url::LogSource;
use crate::paging::{Paging, page_of};
use crate::pods::{ContainerRun, FoundPods, JobPod};
use crate::problem::{Failure, Query, Result};

const LIVE_LOGS_PER_PAGE: u32 = 8;

/// A log's place in the list: its role, index, attempt, pod and container.
type LogKey = (String, u32, u32, String, String);

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// One role, such as `worker`, or one replica, such as `worker-1`.
    replica: Option<String>,
    /// The `number` of an attempt.
    attempt: Option<u32>,
    /// One pod. Without `container`, all of its containers that have started.
    pod: Option<String>,
    /// It may be an init container. By default, all that history kept, and of a present pod the
    /// main container, or the init container that it is at.
    container: Option<String>,
    /// The `nextPageToken` of the page before.
    page_token: Option<String>,
}

impl LogQuery {
    fn matches(&self, log: &Log) -> bool {
        given(&self.replica).is_none_or(|replica| log.is_of(replica))
            && self.attempt.is_none_or(|attempt| attempt == log.attempt)
            && given(&self.pod).is_none_or(|pod| pod == log.pod)
            && given(&self.container).is_none_or(|container| container == log.container)
    }

    /// The pod's logs that it asks for, with their text still to be read.
    fn live_logs<'a>(&self, pod: &'a JobPod) -> Vec<LiveLog<'a>> {
        let runs = match given(&self.pod).or(given(&self.container)) {
            Some(_) => Vec::from_iter(&pod.runs),
            None => Vec::from_iter(pod.current_run()),
        };
        let replica = &pod.replica;
        let unread = |run: &'a ContainerRun| {
            let log = Log {
                role: replica.role.clone(),
                index: replica.index,
                attempt: replica.attempt,
                pod: replica.pod.clone(),
                container: run.container.clone(),
                live: true,
                ..Log::default()
            };
            LiveLog { log, replica, run }
        };
        runs.into_iter().map(unread).filter(|live| self.matches(&live.log)).collect()
    }
}

fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

struct LiveLog<'a> {
    log: Log,
    replica: &'a Replica,
    run: &'a ContainerRun,
}

/// The first and last lines of what a job's containers printed, by role, index and attempt.
///
/// The first page has those that history kept. If you may list pods, each page has up to 8 that
/// are read from present pods. It needs `get` on `pods/log`.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/logs", tag = "jobs", params(JobPath, LogQuery),
    responses((status = OK, description = "A page of logs", body = Page<Log>), Failure))]
pub async fn list_job_logs(
    request: JobRequest,
    Query(query): Query<LogQuery>,
) -> Result<Json<Page<Log>>> {
    let job = request.job();
    if !request.may_read_logs().await? {
        let detail = format!("{} may not get pods/log in {}.", request.caller.name, job.namespace);
        return Err(Failure::forbidden(detail));
    }
    let after = Paging { page_token: query.page_token.clone(), page_size: None }.after()?;
    let is_first_page = after.is_none();
    let mut kept = request.server.store.logs(&job.uid).await?;
    kept.retain(|log| query.matches(log));
    let found = match request.server.pods.find(&request).await {
        Err(failure) if failure.status().is_client_error() => None,
        found => Some(found?),
    };

    let mut page = Page { items: Vec::new(), next_page_token: None };
    if let Some(found) = &found {
        let kept_keys = Vec::from_iter(kept.iter().map(key));
        // History's copy of an ended run may have first lines that the node no longer has.
        let is_new = |it: &LiveLog| it.run.is_running || !kept_keys.contains(&key(&it.log));
        let live = found.pods.iter().flat_map(|pod| query.live_logs(pod)).filter(is_new);
        let live = page_of(live, |live| key(&live.log), after, LIVE_LOGS_PER_PAGE);
        let reads = Vec::from_iter(live.items.into_iter().map(|it| it.read(&request, found)));
        let (logs, failures): (Vec<_>, Vec<_>) =
            join_all(reads).await.into_iter().partition(Result::is_ok);
        // In a list of many pods, one that has just gone or whose node is away hides no other.
        if given(&query.pod).is_some() && logs.is_empty() && kept.is_empty() {
            failures.into_iter().try_for_each(|failure| failure.map(drop))?;
        }
        page.items.extend(logs.into_iter().flatten());
        page.next_page_token = live.next_page_token;
    }
    if is_first_page {
        kept.retain(|log| page.items.iter().all(|live| key(live) != key(log)));
        add_links(&request, &mut kept).await?;
        page.items.extend(kept);
    }
    page.items.sort_by_cached_key(key);
    Ok(Json(page))
}

fn key(log: &Log) -> LogKey {
    (log.role.clone(), log.index, log.attempt, log.pod.clone(), log.container.clone())
}

impl LiveLog<'_> {
    async fn read(self, request: &JobRequest, found: &FoundPods) -> Result<Log> {
        let Self { mut log, replica, run } = self;
        let (namespace, pod, container) = (&*found.namespace, &*replica.pod, &*run.container);
        log.url = request.server.log_url.link(&LogSource {
            job: request.job(),
            namespace,
            pod,
            container,
            node: replica.node.as_deref(),
            from: run.started_at.unwrap_or(replica.created_at),
            to: Timestamp::now(),
        });
        let (client, started_at) = (&found.client, run.started_at);
        let source =
            pod_log::Source { client, namespace, pod, container, previous: false, started_at };
        source.read(log).await.map_err(|error| {
            let detail = format!("Cannot read the log of {container} in pod {pod}: {error}");
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, detail)
        })
    }
}

/// Links kept logs to the log store. One with no attempt in history gets the job's whole span.
async fn add_links(request: &JobRequest, logs: &mut [Log]) -> Result<()> {
    let (server, job) = (&request.server, request.job());
    if !server.log_url.is_set() {
        return Ok(());
    }
    for log in logs {
        let before = AttemptKey::before(&log.role, log.index, log.attempt);
        let next = server.store.attempts(&job.uid, &before, 1).await?.items.pop();
        let attempt = next.and_then(|(_, attempt)| attempt);
        let attempt = attempt.as_ref().filter(|it| it.pod == log.pod && it.number == log.attempt);
        let end = attempt.map(|it| it.finished_at).or(job.finished_at).or(job.deleted_at);
        log.url = server.log_url.link(&LogSource {
            job,
            namespace: server.pods.namespace(request),
            pod: &log.pod,
            container: &log.container,
            node: attempt.and_then(|it| it.node.as_deref()),
            from: attempt.and_then(|it| it.started_at).unwrap_or(job.created_at),
            to: end.unwrap_or_else(Timestamp::now),
        });
    }
    Ok(())
}
