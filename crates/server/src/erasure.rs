//! `/api/v1/jobs/{uid}/record`: erases a job from history.

use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use kube::Api;
use kube::api::DynamicObject;
use slipway_kinds::{Kind, external};
use slipway_messages::rest::Job;
use tokio::time::{Instant, sleep};

use crate::caller_client::CallerClient;
use crate::jobs::{JobPath, JobRequest};
use crate::problem::{Failure, Result};

/// How long to wait for the last event of a job that has just been deleted to be published.
const DELETION_TIMEOUT: Duration = Duration::from_secs(10);

/// Erases a job that is gone from history: its events, attempts, manifest and logs.
///
/// Usage and totals stay. It needs `delete` on `history` in the API group `slipway.dev`.
#[utoipa::path(delete, path = "/api/v1/jobs/{uid}/record", tag = "jobs", params(JobPath),
    responses((status = NO_CONTENT, description = "History no longer has the job"), Failure))]
pub async fn erase_job(request: JobRequest) -> Result<StatusCode> {
    let JobRequest { server, caller, record } = request;
    let client = caller.client_for_changes()?;
    let job @ Job { uid, namespace, name, .. } = &record.job;
    if !caller.may_erase(&record).await? {
        let detail = format!("{} may not delete history.slipway.dev in {namespace}.", caller.name);
        return Err(Failure::forbidden(detail));
    }
    // While the job exists, its pods still hold the logs and its reconciler would report it again.
    if exists(&client, job).await? {
        let detail = "The job is still in the cluster. Delete it, and then erase its record.";
        return Err(Failure::conflict(detail));
    }
    // History never learns of a deletion in a namespace that is no longer served.
    let served = server.context.namespaces();
    let is_unserved = !served.is_empty() && !served.contains(namespace);
    let deadline = Instant::now() + DELETION_TIMEOUT;
    loop {
        let is_late = Instant::now() >= deadline;
        let stored = server.store.record(uid).await?;
        let has_ended = is_unserved || stored.is_none_or(|it| it.job.deleted_at.is_some());
        if has_ended && server.store.erase(uid, &caller.name).await? {
            tracing::info!(uid, namespace, name, by = caller.name, "erased a job's record");
            return Ok(StatusCode::NO_CONTENT);
        }
        if is_late {
            let detail = "The job's end has yet to reach history and the stream; try again.";
            return Err(Failure::conflict(detail));
        }
        sleep(DELETION_TIMEOUT / 100).await;
    }
}

async fn exists(client: &CallerClient, job: &Job) -> Result<bool> {
    let kind = Kind::of(job);
    let api =
        Api::<DynamicObject>::namespaced_with(client.0.clone(), &job.namespace, &kind.resource());
    let uid = match kind {
        Kind::Workload => {
            let found = api.get(&external::subject(job).workload_name()).await;
            found.map(|it| Some(kind.details(&it, Timestamp::now()).job.uid))
        }
        _ => api.get_metadata(&job.name).await.map(|it| it.metadata.uid),
    };
    match uid {
        Ok(uid) => Ok(uid.as_ref() == Some(&job.uid)),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
        Err(error) => Err(Failure::unavailable(format!("Cannot tell if the job is gone: {error}"))),
    }
}
