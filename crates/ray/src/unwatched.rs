//! Finds a cluster's pods that are missing from the cache, because the watch lags or their labels
//! were edited.

use std::sync::Arc;

use serde_json::json;
use slipway_reconcile::{ApiError, RawObject, View};
use slipway_resources::ray::{self, label};

use crate::engine::Engine;
use crate::observe::{ClusterView, PodView, RayObject, own_annotation};

type Pod = RawObject<<PodView as View>::Spec, <PodView as View>::Status>;

/// Adds those pods to the cache, so that the plan does not create them a second time.
pub async fn recover(engine: &Engine, view: &ClusterView) -> Result<(), ApiError> {
    let cluster = &view.object;
    for pod in engine.pod_facts.get(cluster).unwatched_pods {
        fetch(engine, cluster, &pod.meta.name, &pod).await?;
        let is_other = |it: &Arc<PodView>| it.meta.uid != pod.meta.uid;
        engine.pod_facts.edit(cluster, |facts| facts.unwatched_pods.retain(is_other));
    }
    let mut heads = engine.pods_of(cluster);
    heads.retain(|pod| pod.is_head);
    if heads.is_empty() {
        let last = cluster.annotation(own_annotation::HEAD).unwrap_or(&view.status.head.pod_name);
        fetch(engine, cluster, last, &PodView::head_of(cluster)).await?;
    }
    // A deletion with `--cascade=orphan` may just have removed the head's owner reference.
    for head in heads.iter().filter(|head| cluster.meta.deleting && !head.meta.deleting) {
        fetch(engine, cluster, &head.meta.name, head).await?;
    }
    Ok(())
}

/// Reads a pod from the API server into the cache, and returns whether the cluster owns it. An
/// owned pod that the watch does not select gets the identity labels of `like`.
pub async fn fetch(
    engine: &Engine,
    cluster: &RayObject,
    name: &str,
    like: &PodView,
) -> Result<bool, ApiError> {
    if !ray::is_object_name(name) {
        return Ok(false);
    }
    let pods = engine.kube.objects(engine.pods.resource(), &cluster.key.namespace);
    let Some(mut pod) = pods.get::<Pod>(name).await? else { return Ok(false) };
    let meta = pod.meta();
    let is_owned = meta.is_owned_by(&cluster.meta.uid);
    let is_watched = pod.label(label::CLUSTER).is_some()
        && matches!(pod.label(label::NODE_TYPE), Some("head" | "worker" | label::CLEANUP));
    if !is_watched && !is_owned {
        return Ok(false);
    } else if !is_watched {
        pod = pods.merge(&meta, json!({"metadata": {"labels": like.identity_labels()}})).await?;
    }
    engine.pods.insert(pod).iter().for_each(|pod| engine.enqueue_users_of_pod(pod));
    Ok(is_owned)
}
