//! Jobs that run a snapshot of a script's folder: `/api/v1/runs` and `/api/v1/jobs/{uid}/code`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;
use slipway_client::launch;
use slipway_kinds::run::{Manifests, Run};
use slipway_messages::lineage::CODE;
use slipway_messages::rest::Submitted;
use slipway_resources::ray::is_object_name;
use tokio::sync::Semaphore;
use utoipa::{IntoParams, ToSchema};

use crate::Server;
use crate::access::Caller;
use crate::caller_client::{KubeResponse, check_namespace};
use crate::changes::record_submission;
use crate::jobs::{JobPath, JobRequest};
use crate::problem::{Failure, Query, Result};

/// Checking an archive unpacks it, which takes a core for a moment.
static ARCHIVE_CHECKS: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunQuery {
    /// Check the run and give its manifests, and create nothing.
    #[param(default = false)]
    dry_run: Option<bool>,
}

/// Runs a script under `torchrun`: creates a PyTorchJob, and the ConfigMaps that hold its code.
#[utoipa::path(post, path = "/api/v1/runs", tag = "jobs", params(RunQuery), request_body = Run,
    responses(
        (status = CREATED, description = "The new job", body = Submitted),
        (status = OK, description = "What a dry run would have created", body = Manifests),
        Failure))]
pub async fn submit_run(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<RunQuery>,
    body: std::result::Result<Json<Run>, JsonRejection>,
) -> Result<Response> {
    let Json(run) = body.map_err(|error| Failure::new(error.status(), error.body_text()))?;
    let namespace = run.namespace.clone();
    check_namespace(&namespace)?;
    let permit = ARCHIVE_CHECKS.acquire().await.map_err(Failure::unavailable)?;
    let render = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        run.manifests(fastrand::u64(..))
    });
    let rendered = render.await.map_err(Failure::unavailable)?;
    let mut manifests = rendered.map_err(Failure::bad_request)?;

    let dry_run = query.dry_run.unwrap_or(false);
    let mut created = create(&caller, &namespace, manifests.clone(), dry_run).await?;
    // The webhook repeats Slipway's own warnings.
    created.warnings.retain(|warning| !manifests.warnings.contains(warning));
    manifests.warnings.append(&mut created.warnings);
    if dry_run {
        return Ok(Json(manifests).into_response());
    }
    created.warnings = manifests.warnings;
    Ok(record_submission(&server, &caller, created, false).await.into_response())
}

/// Creates the job and its ConfigMaps with the caller's token, or none of them.
pub async fn create(
    caller: &Caller,
    namespace: &str,
    manifests: Manifests,
    dry_run: bool,
) -> Result<KubeResponse> {
    let (client, namespace) = (caller.client_for_changes()?, namespace.to_owned());
    // In a task of its own, so that it cleans up even if the caller has hung up.
    let task =
        tokio::spawn(
            async move { launch::create(&client.0, &namespace, &manifests, dry_run).await },
        );
    let launch::Created { object, warnings } = task.await.map_err(Failure::unavailable)??;
    Ok(KubeResponse { object, warnings })
}

/// A gzipped tar.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Archive(Vec<u8>);

/// The snapshot of the folder that a job from `slipway run` ran.
///
/// It needs `get` on `configmaps`.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/code", tag = "lineage", params(JobPath),
    responses(
        (status = OK, description = "The snapshot", content((inline(Archive) = "application/gzip"))),
        Failure))]
pub async fn get_code(request: JobRequest) -> Result<Response> {
    let job = request.job();
    if !job.details.contains_key(CODE) {
        return Err(Failure::not_found("This job has no snapshot of its code."));
    }
    let manifest = request.manifest().await?.unwrap_or_default();
    let archive = snapshot(&request, &manifest).await?.map(Archive);
    let archive = archive.ok_or_else(|| Failure::not_found(LOST))?;
    let name = if is_object_name(&job.name) { &job.name } else { "code" };
    let headers = [
        (header::CONTENT_TYPE, "application/gzip"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_DISPOSITION, &format!("attachment; filename=\"{name}.tar.gz\"")),
    ];
    Ok((headers, archive.0).into_response())
}

pub const LOST: &str = "Neither history nor the cluster has all of this job's code.";

/// The job's snapshot, from history, or from its ConfigMaps until history has it.
pub async fn snapshot(request: &JobRequest, manifest: &Value) -> Result<Option<Vec<u8>>> {
    let JobRequest { server, caller, record } = request;
    let namespace = &record.job.namespace;
    if !caller.may_read_code(record).await? {
        let detail = format!("{} may not get configmaps in {namespace}.", caller.name);
        return Err(Failure::forbidden(detail));
    }
    match (server.store.code(&record.job.uid).await?, caller.client()?) {
        (None, Some(client)) => Ok(launch::live_code(&client.0, namespace, manifest).await?),
        (stored, _) => Ok(stored),
    }
}
