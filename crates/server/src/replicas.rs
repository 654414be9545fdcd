//! `/api/v1/jobs/{uid}/replicas`: a job's pods as they are now.

use axum::Json;
use jiff::Timestamp;
use slipway_messages::replicas::{Replica, ReplicaState};
use slipway_messages::rest::Page;

use crate::jobs::{JobPath, JobRequest};
use crate::log_url::LogSource;
use crate::paging::{Paging, page_of};
use crate::pods::JobPod;
use crate::problem::{Failure, Query, Result};

/// A job's pods, read from Kubernetes: those in trouble first, and then by role and index.
///
/// It needs `list` on `pods`. A pod whose state changes between two pages may be on both or neither.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/replicas", tag = "jobs", params(JobPath, Paging),
    responses((status = OK, description = "A page of replicas", body = Page<Replica>), Failure))]
pub async fn list_job_replicas(
    request: JobRequest,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Replica>>> {
    let (after, size) = (paging.after()?, paging.size()?);
    let found = request.server.pods.find(&request).await?;
    let key = |JobPod { replica, .. }: &&JobPod| {
        (urgency(replica), replica.role.clone(), replica.index, replica.pod.clone())
    };
    let Page { items, next_page_token } = page_of(found.pods.iter(), key, after, size);
    let with_link = |JobPod { replica, .. }: &JobPod| {
        let log_url = request.server.log_url.link(&LogSource {
            job: request.job(),
            namespace: &found.namespace,
            pod: &replica.pod,
            container: replica.containers.first().map_or("", String::as_str),
            node: replica.node.as_deref(),
            from: replica.created_at,
            to: Timestamp::now(),
        });
        Replica { log_url, ..replica.clone() }
    };
    Ok(Json(Page { items: items.into_iter().map(with_link).collect(), next_page_token }))
}

/// Lower comes first.
fn urgency(replica: &Replica) -> u8 {
    match replica.state {
        ReplicaState::Failed => 0,
        _ if replica.advice.is_some() => 1,
        ReplicaState::Running => 3,
        ReplicaState::Succeeded | ReplicaState::Stopped => 4,
        _ => 2,
    }
}
