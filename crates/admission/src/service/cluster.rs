//! Uncached lists of jobs and pods, against which the cache is checked.

use kube::api::ListParams;
use kube::core::ObjectList;
use serde::Deserialize;
use serde_json::Value;
use slipway_kinds::Kind;
use slipway_messages::internal::{Identity, PassQuery, Report};
use slipway_reconcile::{ApiError, RawObject, unfinished_pods};
use slipway_resources::workload::{Subject, WorkloadSpec};
use slipway_store::trim_labels;

use super::{Service, leftovers};
use crate::cache::JobList;

const PAGE_SIZE: u32 = 250;

/// A job whose status cannot be read is listed without a claim, and so keeps what it holds.
type Listed = RawObject<Value, Value>;

pub async fn list_jobs(service: &Service) -> Result<Vec<JobList>, ApiError> {
    let kinds = Kind::all().filter(|kind| kind.properties().can_queue);
    futures::future::try_join_all(kinds.map(|kind| list_kind(service, kind))).await
}

/// If namespaces are listed one by one, the result has the oldest of their versions.
async fn list_kind(service: &Service, kind: Kind) -> Result<JobList, ApiError> {
    let resource = kind.resource();
    let mut list = JobList { kind, version: u64::MAX, jobs: Vec::new() };
    for scope in service.kube.scopes() {
        let objects = service.kube.objects(&resource, scope);
        let mut query = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page: ObjectList<Listed> = match objects.list(&query).await {
                // Its CRD is not installed.
                Err(error) if error.is_not_found() => return Ok(JobList { version: 0, ..list }),
                page => page?,
            };
            let own = page.items.into_iter().filter(|job| kind.as_created(&job.spec) == kind);
            list.jobs.extend(own.map(|job| report(service, kind, job)));
            let version = page.metadata.resource_version.and_then(|it| it.parse().ok());
            list.version = list.version.min(version.unwrap_or(0));
            query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if query.continue_token.is_none() {
                break;
            }
        }
    }
    Ok(list)
}

/// Builds the fields of a report that admission reads.
fn report(service: &Service, kind: Kind, job: Listed) -> Report {
    let meta = job.meta();
    let RawObject { metadata, spec, status, .. } = job;
    let Subject { api_version, kind, name, uid } = match kind {
        Kind::Workload => WorkloadSpec::deserialize(&spec).unwrap_or_default().subject(&meta.uid),
        _ => Subject {
            api_version: kind.api_version().into(),
            kind: kind.name().into(),
            name: meta.name,
            uid: meta.uid,
        },
    };
    let namespace = metadata.namespace.unwrap_or_default();
    let mut labels = metadata.labels.unwrap_or_default();
    trim_labels(&mut labels);
    Report {
        object: Identity {
            cluster: service.context.cluster_name().to_owned(),
            namespace_uid: service.tracker.namespaces.cached_uid(&namespace),
            namespace,
            name,
            uid,
            api_version,
            kind,
        },
        version: meta.version,
        deleting: meta.deleting,
        labels,
        claim: Deserialize::deserialize(&status["slipway"]["claim"]).ok(),
        created_at: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
        finished_at: [
            &status["completionTime"],
            &status["endTime"],
            &status["slipway"]["finishedAt"],
        ]
        .into_iter()
        .find_map(|time| Deserialize::deserialize(time).ok()),
        ..Report::default()
    }
}

/// Whether a deleted job has unfinished pods, including those that its deletion orphaned and those
/// that are still being created.
pub async fn has_pods(service: &Service, job: &Identity) -> Result<bool, ApiError> {
    let Some(kind) = Kind::find(&job.api_version, &job.kind) else { return Ok(false) };
    // Ask before listing: a pass that begins later finds the job gone, and creates nothing.
    let has_clusters = matches!(kind, Kind::RayJob | Kind::RayService);
    for creator in std::iter::once(kind).chain(has_clusters.then_some(Kind::RayCluster)) {
        if has_pass_under_way(service, creator, job).await {
            return Ok(true);
        }
    }
    match (kind, &service.tracker.build_namespace) {
        (Kind::RayJob | Kind::RayService | Kind::RayCluster, _) => {
            return leftovers::of_ray(&service.kube, kind, job).await;
        }
        (Kind::BentoRequest, Some(namespace)) => {
            return leftovers::of_build(&service.kube, namespace, job).await;
        }
        _ => {}
    }
    let by_uid = kind.uid_label().map(|label| format!("{label}={}", job.uid));
    let selector = by_uid.clone().unwrap_or_else(|| kind.quota_pod_selector(&job.name));
    let pods = unfinished_pods(&service.kube, &job.namespace, &selector).await?;
    Ok(pods.iter().any(|pod| by_uid.is_some() || pod.owner.is_none() || pod.is_owned_by(&job.uid)))
}

/// No reply counts as no, so that a reconciler which is away holds nobody's quota.
async fn has_pass_under_way(service: &Service, kind: Kind, job: &Identity) -> bool {
    let query = PassQuery {
        cluster: service.context.cluster_name().to_owned(),
        api_version: kind.api_version().to_owned(),
        kind: kind.name().to_owned(),
        uid: job.uid.clone(),
    };
    service.context.bus().ask(&query).await.unwrap_or(false)
}
