//! `/api/v1/jobs/{uid}/rights`.

use axum::Json;
use slipway_kinds::Kind;
use slipway_messages::lineage::CODE;
use slipway_messages::rest::Rights;

use crate::jobs::{JobPath, JobRequest};
use crate::problem::{Failure, Result};

/// What your rights and the job's kind let you do with it, whatever its phase.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/rights", tag = "access", params(JobPath),
    responses((status = OK, description = "The caller's rights", body = Rights), Failure))]
pub async fn get_job_rights(request: JobRequest) -> Result<Json<Rights>> {
    let JobRequest { caller, record, .. } = &request;
    let kind = Kind::of(&record.job);
    let may = async |verb| Ok(kind != Kind::Workload && caller.may_change(verb, record).await?);
    let may_copy_code = async {
        Ok(!record.job.details.contains_key(CODE)
            || (caller.may_read_code(record).await?
                && caller.may_on_config_maps("create", record).await?))
    };
    let (patch, delete, create, copy_code, logs) = tokio::try_join!(
        may("patch"),
        may("delete"),
        may("create"),
        may_copy_code,
        request.may_read_logs()
    )?;
    let suspend = patch && kind.can_suspend();
    Ok(Json(Rights { suspend, delete, rerun: create && copy_code, logs }))
}
