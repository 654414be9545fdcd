//! The routes that change jobs. Each calls Kubernetes with the caller's own token.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::{Method, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_kinds::Kind;
use slipway_kinds::external::{self, Change};
use slipway_kinds::run::Manifests;
use slipway_messages::rest::{Job, Submitted};
use slipway_resources::code::digest_of;
use slipway_store::{Submission, key_text};
use utoipa::IntoParams;

use crate::access::Caller;
use crate::caller_client::{CallerClient, KubeResponse};
use crate::jobs::{JobPath, JobRequest};
use crate::problem::{Failure, Query, Result};
use crate::{Server, code};

/// How long a create waits for history to have the job, so that the caller can use its routes at
/// once.
const HISTORY_LAG: Duration = Duration::from_secs(5);
/// Leaves room for the random suffix, and for the suffix of a pod's name.
const MAX_NAME_PREFIX: usize = 36;

type Created = (StatusCode, Json<Submitted>);

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SubmitQuery {
    /// Needed unless the manifest names one.
    namespace: Option<String>,
    /// Check the job, and create nothing.
    #[param(default = false)]
    dry_run: Option<bool>,
}

/// Creates a job.
#[utoipa::path(post, path = "/api/v1/jobs", tag = "jobs", params(SubmitQuery),
    request_body(content = ref("#/components/schemas/JobManifest"), content_type = "application/json"),
    responses((status = CREATED, description = "The new job", body = Submitted), Failure))]
pub async fn submit_job(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<SubmitQuery>,
    body: std::result::Result<Json<Value>, JsonRejection>,
) -> Result<Created> {
    let Json(manifest) = body.map_err(|error| Failure::new(error.status(), error.body_text()))?;
    let named = manifest["metadata"]["namespace"].as_str();
    let namespace = query.namespace.as_deref().filter(|name| !name.is_empty()).or(named);
    let namespace =
        namespace.ok_or_else(|| Failure::bad_request("Give namespace, or metadata.namespace."))?;
    let dry_run = query.dry_run.unwrap_or(false);
    let created = create(&caller, namespace, &manifest, dry_run).await?;
    Ok(record_submission(&server, &caller, created, dry_run).await)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RerunQuery {
    /// By default the job's own name, with a random ending if that is taken.
    name: Option<String>,
}

/// Creates a job from the manifest and the code of another, which may be gone.
#[utoipa::path(post, path = "/api/v1/jobs/{uid}/rerun", tag = "jobs", params(JobPath, RerunQuery),
    responses((status = CREATED, description = "The new job", body = Submitted), Failure))]
pub async fn rerun_job(request: JobRequest, Query(query): Query<RerunQuery>) -> Result<Created> {
    let job @ Job { uid, namespace, name, labels, .. } = request.job();
    let kind = kind_to_change(job, Change::Rerun)?;
    let past = request.manifest().await?;
    let mut past =
        past.ok_or_else(|| Failure::conflict("History lacks this job's whole manifest."))?;
    // A change of labels stores no new manifest. So the row's labels are newer, unless truncated.
    if !labels.contains_key(slipway_messages::bounds::TRUNCATED) {
        past["metadata"]["labels"] = json!(labels);
    }
    let manifest = kind.rerun_manifest(&past, uid).map_err(Failure::conflict)?;
    let mut manifests = if digest_of(&manifest).is_some() {
        let archive = code::snapshot(&request, &manifest).await?;
        let archive = archive.ok_or_else(|| Failure::conflict(code::LOST))?;
        Manifests::with_code(manifest, &archive, fastrand::u64(..)).map_err(Failure::conflict)?
    } else {
        Manifests { job: manifest, parts: Vec::new(), warnings: Vec::new() }
    };
    let caller = &request.caller;
    let submit = async |manifests: Manifests| match manifests.parts.is_empty() {
        true => create(caller, namespace, &manifests.job, false).await,
        false => code::create(caller, namespace, manifests, false).await,
    };
    let chosen = query.name.filter(|name| !name.is_empty());
    manifests.job["metadata"]["name"] = chosen.as_deref().unwrap_or(name).into();
    let created = match submit(manifests.clone()).await {
        Err(failure) if failure.status() == StatusCode::CONFLICT && chosen.is_none() => {
            let prefix =
                name[..name.floor_char_boundary(MAX_NAME_PREFIX)].trim_end_matches(['-', '.']);
            manifests.job["metadata"]["name"] = Value::Null;
            manifests.job["metadata"]["generateName"] = format!("{prefix}-").into();
            submit(manifests).await?
        }
        outcome => outcome?,
    };
    Ok(record_submission(&request.server, caller, created, false).await)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

async fn create(
    caller: &Caller,
    namespace: &str,
    manifest: &Value,
    dry_run: bool,
) -> Result<KubeResponse> {
    let kind = Kind::find(&text(&manifest["apiVersion"]), &text(&manifest["kind"]))
        .ok_or_else(|| Failure::bad_request("apiVersion and kind are not those of a job."))?;
    if kind == Kind::Workload {
        return Err(Failure::bad_request(format!("{}.", external::NOT_SUBMITTED)));
    }
    let dry = if dry_run { "&dryRun=All" } else { "" };
    let query = format!("?fieldManager=slipway-api&fieldValidation=Strict{dry}");
    let client = caller.client_for_changes()?;
    client.send(Method::POST, &kind.resource(), namespace, &query, manifest).await
}

/// Stores who submitted a new job, and waits a little for history to have it.
pub async fn record_submission(
    server: &Server,
    caller: &Caller,
    KubeResponse { object, warnings }: KubeResponse,
    dry_run: bool,
) -> Created {
    let submitted = Submitted {
        uid: text(&object["metadata"]["uid"]),
        namespace: text(&object["metadata"]["namespace"]),
        name: text(&object["metadata"]["name"]),
        api_version: text(&object["apiVersion"]),
        kind: text(&object["kind"]),
        warnings,
    };
    // Where there is no webhook, this is the only word on who submitted the job.
    let (uid, username) = (submitted.uid.clone(), key_text(&caller.name));
    let submission = [Submission { uid, username, at: Timestamp::now() }];
    let recorded = async {
        if !dry_run && let Err(error) = server.store.add_submissions(&submission).await {
            tracing::warn!(%error, "cannot store who submitted a job");
        }
        while !dry_run && matches!(server.store.record(&submitted.uid).await, Ok(None)) {
            tokio::time::sleep(HISTORY_LAG / 50).await;
        }
    };
    let _ = tokio::time::timeout(HISTORY_LAG, recorded).await;
    (StatusCode::CREATED, Json(submitted))
}

/// Deletes a job's pods, and makes no more until it is resumed.
#[utoipa::path(post, path = "/api/v1/jobs/{uid}/suspend", tag = "jobs", params(JobPath),
    responses((status = NO_CONTENT, description = "Kubernetes has the change"), Failure))]
pub async fn suspend_job(request: JobRequest) -> Result<StatusCode> {
    set_suspended(&request.caller.client_for_changes()?, request.job(), true).await
}

/// Starts a suspended job again.
#[utoipa::path(post, path = "/api/v1/jobs/{uid}/resume", tag = "jobs", params(JobPath),
    responses((status = NO_CONTENT, description = "Kubernetes has the change"), Failure))]
pub async fn resume_job(request: JobRequest) -> Result<StatusCode> {
    set_suspended(&request.caller.client_for_changes()?, request.job(), false).await
}

async fn set_suspended(client: &CallerClient, job: &Job, suspend: bool) -> Result<StatusCode> {
    let kind = kind_to_change(job, Change::Suspend(suspend))?;
    let mut patch = kind
        .suspend_patch(suspend)
        .ok_or_else(|| Failure::conflict(format!("A {} cannot be suspended.", job.kind)))?;
    if job.phase.is_finished() {
        return Err(Failure::conflict(format!("The job has ended as {}.", job.phase)));
    }
    // The UID cannot change, so the patch fails on a later job of the same name.
    patch["metadata"]["uid"] = job.uid.as_str().into();
    change(client, Method::PATCH, kind, job, &patch).await
}

/// Deletes a job and its pods. History keeps its record.
#[utoipa::path(delete, path = "/api/v1/jobs/{uid}", tag = "jobs", params(JobPath),
    responses((status = NO_CONTENT, description = "Kubernetes has the change"), Failure))]
pub async fn delete_job(request: JobRequest) -> Result<StatusCode> {
    let job = request.job();
    let kind = kind_to_change(job, Change::Delete)?;
    let options = json!({"preconditions": {"uid": job.uid}, "propagationPolicy": "Background"});
    change(&request.caller.client_for_changes()?, Method::DELETE, kind, job, &options).await
}

async fn change(
    client: &CallerClient,
    method: Method,
    kind: Kind,
    job: &Job,
    body: &Value,
) -> Result<StatusCode> {
    let gone = || Failure::conflict("The job is no longer in the cluster.");
    if job.deleted_at.is_some() {
        return Err(gone());
    }
    let kind = kind.resource();
    match client.send(method, &kind, &job.namespace, &format!("/{}", job.name), body).await {
        Ok(_) => Ok(StatusCode::NO_CONTENT),
        Err(failure) if failure.status() == StatusCode::NOT_FOUND => Err(gone()),
        Err(failure) => Err(failure),
    }
}

fn kind_to_change(job: &Job, change: Change) -> Result<Kind> {
    match Kind::of(job) {
        Kind::Workload => Err(Failure::conflict(external::refusal(job, change))),
        kind => Ok(kind),
    }
}
