//! What may still use the quota of deleted work that does not own its pods itself.

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use serde::Deserialize;
use serde::de::IgnoredAny;
use slipway_kinds::Kind;
use slipway_messages::internal::Identity;
use slipway_reconcile::{ApiError, Kube, Meta, RawObject};
use slipway_resources::bento::origin;
use slipway_resources::ray;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
}

type Listed = RawObject<IgnoredAny, Status>;

/// Whether a build has an unfinished pod in the build namespace.
pub async fn of_build(kube: &Kube, namespace: &str, build: &Identity) -> Result<bool, ApiError> {
    let selector = format!("{}={}", origin::NAMESPACE_LABEL, build.namespace);
    let pods = unfinished_pods(kube, namespace, &selector).await?;
    Ok(pods.iter().any(|pod| pod.annotation(origin::UID_ANNOTATION) == Some(&build.uid)))
}

/// Whether a Ray job, service or cluster has an unfinished pod, or a cluster that has yet to run
/// the pod which removes its keys from Redis.
pub async fn of_ray(kube: &Kube, kind: Kind, work: &Identity) -> Result<bool, ApiError> {
    // Clusters first, so that no pod of one that is then seen to be gone can be missed.
    let clusters = match list(kube, &ray::cluster_resource(), &work.namespace, "").await {
        Err(error) if error.is_not_found() => Vec::new(),
        listed => listed?,
    };
    let is_its = |meta: Meta| meta.uid == work.uid || meta.is_owned_by(&work.uid);
    let (own, others): (Vec<_>, Vec<_>) = clusters.iter().partition(|it| is_its(it.meta()));
    if own.into_iter().any(has_keys_to_remove) {
        return Ok(true);
    }
    let by_uid = kind.uid_label().map(|label| format!("{label}={}", work.uid));
    let selector = by_uid.unwrap_or_else(|| kind.pod_selector(&work.name));
    let pods = unfinished_pods(kube, &work.namespace, &selector).await?;
    Ok(pods.into_iter().any(|pod| {
        let meta = pod.meta();
        // A cluster that was orphaned, or that a later service of this name made, has its own grant.
        let is_anothers = others.iter().any(|cluster| meta.is_owned_by(&cluster.meta().uid));
        let is_orphan = meta.owner.is_none() && kind == Kind::RayCluster;
        let pod = Pod { metadata: pod.metadata, ..Pod::default() };
        !is_anothers && (is_orphan || kind.owns_pod(&work.name, &work.uid, &pod))
    }))
}

fn has_keys_to_remove(cluster: &Listed) -> bool {
    cluster.metadata.finalizers.iter().flatten().any(|it| it == ray::REDIS_FINALIZER)
}

async fn unfinished_pods(
    kube: &Kube,
    namespace: &str,
    selector: &str,
) -> Result<Vec<Listed>, ApiError> {
    let mut pods = list(kube, &ApiResource::erase::<Pod>(&()), namespace, selector).await?;
    pods.retain(|pod| !matches!(&*pod.status.phase, "Succeeded" | "Failed"));
    Ok(pods)
}

async fn list(
    kube: &Kube,
    resource: &ApiResource,
    namespace: &str,
    selector: &str,
) -> Result<Vec<Listed>, ApiError> {
    let query = ListParams::default().labels(selector);
    let listed: ObjectList<Listed> = kube.objects(resource, namespace).list(&query).await?;
    Ok(listed.items)
}
