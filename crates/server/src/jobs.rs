//! The routes under `/api/v1/jobs`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use slipway_messages::event::Event;
use slipway_messages::output::MayHoldOutput;
use slipway_messages::progress::Progress;
use slipway_messages::rest::{Job, Page, Sort};
use slipway_resources::lifecycle::Attempt;
use slipway_store::{JobKey, JobQuery, Record, RowPage};
use utoipa::IntoParams;

use crate::Server;
use crate::access::Caller;
use crate::filter::JobSelection;
use crate::paging::{Paging, page};
use crate::problem::{Failure, Query, Result};

const MAX_NAME_CHARS: usize = 253;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Needed unless you may list jobs in all namespaces.
    namespace: Option<String>,
    /// As kubectl takes it: `PyTorchJob`, `pytorchjobs.kubeflow.org` or `job.batch`.
    kind: Option<String>,
    api_version: Option<String>,
    name: Option<String>,
    /// Any part of a name, in any case. No character has a special meaning.
    #[param(max_length = 253)]
    search: Option<String>,
    /// Such as `Running`, in any case.
    phase: Option<String>,
    /// One reason, or several with commas, such as `NoSuchQueue,QueueNotAllowed`.
    reason: Option<String>,
    /// As kubectl's `-l` takes it.
    label_selector: Option<String>,
    queue: Option<String>,
    /// At this time or later.
    created_after: Option<Timestamp>,
    created_before: Option<Timestamp>,
    #[param(inline)]
    sort: Option<Sort>,
    /// The most items in the page.
    #[param(minimum = 1, maximum = 1000, default = 100)]
    page_size: Option<u32>,
    /// The `nextPageToken` of the page before.
    page_token: Option<String>,
}

/// Jobs of every kind, past and present. By default, the newest come first.
#[utoipa::path(get, path = "/api/v1/jobs", tag = "jobs", params(ListQuery),
    responses((status = OK, description = "A page of jobs", body = Page<Job>), Failure))]
pub async fn list_jobs(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Result<Json<Page<Job>>> {
    let ListQuery { namespace, kind, api_version, name, label_selector, phase, .. } = query;
    let paging = Paging { page_size: query.page_size, page_token: query.page_token };
    let phase = phase.filter(|phase| !phase.is_empty()).map(|phase| phase.parse()).transpose();
    let selection = JobSelection { namespace, kind, api_version, name, label_selector };
    let mut filter = selection.filter(&caller, "list").await?;
    filter.phase = phase.map_err(|error| Failure::bad_request(format!("phase: {error}.")))?;
    filter.queue = query.queue.filter(|queue| !queue.is_empty());
    let reasons = query.reason.iter().flat_map(|reasons| reasons.split(','));
    filter.reasons = reasons.filter(|it| !it.is_empty()).map(str::to_owned).collect();
    filter.search = query.search.filter(|text| !text.is_empty());
    if filter.search.as_ref().is_some_and(|text| text.chars().count() > MAX_NAME_CHARS) {
        let detail = format!("search is longer than a name can be, {MAX_NAME_CHARS} characters.");
        return Err(Failure::bad_request(detail));
    }
    filter.created_after = query.created_after;
    filter.created_before = query.created_before;
    let sort = query.sort.unwrap_or_default();
    let after = paging.after::<JobKey>()?;
    if after.as_ref().is_some_and(|key| key.sort() != sort) {
        return Err(Failure::bad_request("pageToken is from a list with another sort."));
    }
    let listing = JobQuery { filter: &filter, sort, after: after.as_ref(), size: paging.size()? };
    let RowPage { items, has_more } = server.store.jobs(&listing).await?;
    let items = items.into_iter().map(|job| (JobKey::of(&job, sort), Some(job))).collect();
    let mut jobs = page(RowPage { items, has_more });
    withhold_output_unless(&mut jobs.items, caller.may_read_all_logs(&filter)).await?;
    Ok(Json(jobs))
}

/// Removes containers' output from `items`, unless the caller may read logs. The access review is
/// made only if there is output.
pub async fn withhold_output_unless<T: MayHoldOutput + Clone + PartialEq>(
    items: &mut [T],
    may_read_logs: impl Future<Output = Result<bool>>,
) -> Result<()> {
    if items.iter().any(|item| item.clone().without_output() != *item) && !may_read_logs.await? {
        items.iter_mut().for_each(T::withhold_output);
    }
    Ok(())
}

#[derive(Deserialize, IntoParams)]
#[into_params(names("uid"), parameter_in = Path)]
pub struct JobPath(String);

/// A request about the job that the path names. Extracting it checks that the caller may get it.
pub struct JobRequest {
    pub server: Arc<Server>,
    pub caller: Caller,
    pub record: Record,
}

impl JobRequest {
    pub fn job(&self) -> &Job {
        &self.record.job
    }

    /// `None` unless history has all of it.
    pub async fn manifest(&self) -> Result<Option<Value>> {
        let stored = self.server.store.manifest(&self.job().uid).await?;
        Ok(stored.and_then(|stored| serde_json::from_str(&stored.body).ok()))
    }

    pub async fn may_read_logs(&self) -> Result<bool> {
        self.caller.may_read_logs(&self.record).await
    }
}

impl FromRequestParts<Arc<Server>> for JobRequest {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let caller = Caller::from_request_parts(parts, server).await?;
        let uid = Path::<JobPath>::from_request_parts(parts, server).await;
        let Path(JobPath(uid)) = uid.map_err(|error| Failure::bad_request(error.body_text()))?;
        match server.store.record(&uid).await? {
            Some(record) if caller.may_get(&record).await? => {
                Ok(Self { server: server.clone(), caller, record })
            }
            // Missing and forbidden get the same answer, which reveals nothing about other users'
            // jobs.
            _ => Err(Failure::not_found("History has no job with this uid that you may get.")),
        }
    }
}

/// One job.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}", tag = "jobs", params(JobPath),
    responses((status = OK, description = "The job", body = Job), Failure))]
pub async fn get_job(request: JobRequest) -> Result<Json<Job>> {
    let mut job = request.job().clone();
    withhold_output_unless(std::slice::from_mut(&mut job), request.may_read_logs()).await?;
    Ok(Json(job))
}

/// A job's CloudEvents, oldest first.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/events", tag = "jobs", params(JobPath, Paging),
    responses((status = OK, description = "A page of events", body = Page<Event>), Failure))]
pub async fn list_job_events(
    request: JobRequest,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Event>>> {
    let after = paging.after()?.unwrap_or_default();
    let rows = request.server.store.events(&request.job().uid, after, paging.size()?).await?;
    let mut events = page(rows);
    withhold_output_unless(&mut events.items, request.may_read_logs()).await?;
    Ok(Json(events))
}

/// The ended runs of a job's replicas, by role, index and number.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/attempts", tag = "jobs", params(JobPath, Paging),
    responses((status = OK, description = "A page of attempts", body = Page<Attempt>), Failure))]
pub async fn list_job_attempts(
    request: JobRequest,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Attempt>>> {
    let after = paging.after()?.unwrap_or_default();
    let rows = request.server.store.attempts(&request.job().uid, &after, paging.size()?).await?;
    let mut attempts = page(rows);
    withhold_output_unless(&mut attempts.items, request.may_read_logs()).await?;
    Ok(Json(attempts))
}

/// The progress and metrics that a job's program has reported, oldest first and thinned to 500.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/progress", tag = "jobs", params(JobPath),
    responses((status = OK, description = "The reports, in one page", body = Page<Progress>), Failure))]
pub async fn list_job_progress(request: JobRequest) -> Result<Json<Page<Progress>>> {
    let items = request.server.store.progress(&request.job().uid).await?;
    Ok(Json(Page { items, next_page_token: None }))
}

/// What was submitted, without its status.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/manifest", tag = "jobs", params(JobPath),
    responses(
        (status = OK, description = "The object; or as text, its beginning if it was too large",
            content((Object = "application/json"), (String = "text/plain"))),
        Failure))]
pub async fn get_job_manifest(request: JobRequest) -> Result<Response> {
    let manifest = request.server.store.manifest(&request.job().uid).await?;
    let manifest =
        manifest.ok_or_else(|| Failure::not_found("History has no manifest of this job."))?;
    let content_type = if manifest.cut { "text/plain; charset=utf-8" } else { "application/json" };
    let headers =
        [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, manifest.body).into_response())
}
