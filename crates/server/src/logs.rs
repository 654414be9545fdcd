//! `/api/v1/jobs/{uid}/logs`: the log tails in history, and those of existing pods.

use axum::Json;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, ListParams};
use kube::core::{ObjectList, Request};
use kube::{Api, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::value::RawValue;
use slipway_kinds::{Kind, ReplicaId, external};
use slipway_messages::rest::{Job, Log, Page};
use slipway_resources::kinds::annotation;
use slipway_runtime::pod_log;
use utoipa::IntoParams;

use crate::caller_client::CallerClient;
use crate::jobs::{JobPath, JobRequest};
use crate::problem::{Failure, Query, Result};

const MAX_LIVE_PODS: usize = 8;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// One role, such as `worker`, or one replica, such as `worker-1`.
    replica: Option<String>,
    /// The `number` of an attempt.
    attempt: Option<u32>,
    /// By default, the main container of a present pod, and all that history kept.
    container: Option<String>,
}

impl LogQuery {
    fn matches(&self, log: &Log) -> bool {
        self.replica.as_deref().is_none_or(|replica| replica.is_empty() || log.is_of(replica))
            && self.attempt.is_none_or(|attempt| attempt == log.attempt)
            && self.container().is_none_or(|container| container == log.container)
    }

    fn container(&self) -> Option<&str> {
        self.container.as_deref().filter(|name| !name.is_empty())
    }
}

/// The end of what a job's containers printed, by role, index and attempt.
///
/// History keeps the tails of failed containers and of the leader. Those of up to 8 present pods
/// are added, if you may list pods. It needs `get` on `pods/log`.
#[utoipa::path(get, path = "/api/v1/jobs/{uid}/logs", tag = "jobs", params(JobPath, LogQuery),
    responses((status = OK, description = "The tails, in one page", body = Page<Log>), Failure))]
pub async fn list_job_logs(
    request: JobRequest,
    Query(query): Query<LogQuery>,
) -> Result<Json<Page<Log>>> {
    let job = request.job();
    if !request.may_read_logs().await? {
        let detail = format!("{} may not get pods/log in {}.", request.caller.name, job.namespace);
        return Err(Failure::forbidden(detail));
    }
    let mut items = request.server.store.logs(&job.uid).await?;
    items.retain(|log| query.matches(log));
    if let Some(client) = request.caller.client()?.filter(|_| job.deleted_at.is_none()) {
        let mut of_pods = empty_logs_of_pods(&request, &client, &query).await?;
        of_pods.retain(|log| {
            query.matches(log) && items.iter().all(|kept| sort_key(kept) != sort_key(log))
        });
        of_pods.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
        let read = async |log: Log| {
            let params = pod_log::tail_of(&log.container);
            // A pod that has not started, or has just gone, has nothing to show.
            let output = pod_log::read(&client.0, &job.namespace, &log.pod, &params).await.ok()?;
            Some(log.ending_with(&output))
        };
        let live = join_all(of_pods.into_iter().take(MAX_LIVE_PODS).map(read)).await;
        items.extend(live.into_iter().flatten());
    }
    items.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
    Ok(Json(Page { items, next_page_token: None }))
}

fn sort_key(log: &Log) -> (&str, u32, u32, &str) {
    (&log.role, log.index, log.attempt, &log.container)
}

/// One log for each of the job's pods, with its text still to be read.
async fn empty_logs_of_pods(
    request: &JobRequest,
    client: &CallerClient,
    query: &LogQuery,
) -> Result<Vec<Log>> {
    let job = request.job();
    let kind = Kind::of(job);
    let replicas = match kind {
        Kind::Workload => external_pods(job, client).await,
        _ if kind.properties().has_live_logs => own_pods(kind, job, client).await,
        _ => return Ok(Vec::new()),
    };
    let replicas = match replicas {
        Ok(replicas) => replicas,
        Err(kube::Error::Api(status)) if status.code < 500 => Vec::new(),
        Err(error) => return Err(Failure::unavailable(format!("Cannot list the pods: {error}"))),
    };
    let manifest = request.manifest().await?.unwrap_or_default();
    let log = |(ReplicaId { role, index }, pod): (ReplicaId, Pod)| {
        let first = &pod.spec.as_ref()?.containers.first()?.name;
        let main = pod.annotations().get(annotation::MAIN_CONTAINER).unwrap_or(first);
        let status = pod.status.as_ref()?;
        let mains = status.container_statuses.iter().flatten().filter(|it| it.name == *main);
        let restarts = status.init_container_statuses.iter().flatten().chain(mains);
        let started_with = pod.annotations().get(annotation::ATTEMPT).and_then(|n| n.parse().ok());
        Some(Log {
            role: kind.role_in_manifest(&manifest, &role).unwrap_or(role),
            index,
            attempt: restarts.fold(started_with.unwrap_or(1), |attempt: u32, container| {
                attempt.saturating_add_signed(container.restart_count)
            }),
            pod: pod.name_any(),
            container: query.container().unwrap_or(main).to_owned(),
            live: true,
            ..Log::default()
        })
    };
    Ok(replicas.into_iter().filter_map(log).collect())
}

async fn own_pods(
    kind: Kind,
    job: &Job,
    client: &CallerClient,
) -> kube::Result<Vec<(ReplicaId, Pod)>> {
    let selector = ListParams::default().labels(&kind.pod_selector(&job.name));
    let list = Request::new(Pod::url_path(&(), Some(&job.namespace))).list(&selector);
    let list = list.map_err(kube::Error::BuildRequest)?;
    let pods = client.0.request::<ObjectList<Box<RawValue>>>(list).await?;
    // One at a time, so that a pod that cannot be read hides no other.
    let pods = pods.iter().filter_map(|pod| serde_json::from_str::<Pod>(pod.get()).ok());
    let pods = pods.filter(|pod| kind.owns_pod(&job.name, &job.uid, pod));
    Ok(pods.filter_map(|pod| Some((kind.replica(&pod)?, pod))).collect())
}

/// The pods that its Workload names. They have no roles, so they are numbered by age.
async fn external_pods(job: &Job, client: &CallerClient) -> kube::Result<Vec<(ReplicaId, Pod)>> {
    let workloads =
        Api::namespaced_with(client.0.clone(), &job.namespace, &Kind::Workload.resource());
    let workload: DynamicObject = workloads.get(&external::subject(job).workload_name()).await?;
    let api = Api::<Pod>::namespaced(client.0.clone(), &job.namespace);
    let names = external::pod_names(&workload);
    let pods = join_all(names.iter().map(|name| api.get(name))).await;
    let replica = |index| ReplicaId { role: "pod".to_owned(), index };
    Ok((0..).zip(pods).filter_map(|(index, pod)| Some((replica(index), pod.ok()?))).collect())
}
