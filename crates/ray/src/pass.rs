//! One pass over a service or a cluster: observe, plan, apply.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use slipway_reconcile::{ApiError, Key, Meta, slow_start};
use slipway_resources::ray;
use slipway_resources::status::SET_ASIDE;
use slipway_runtime::job_span;
use tracing::Instrument;

use crate::apply::Apply;
use crate::engine::Engine;
use crate::observe::{RayObject, ServiceView};
use crate::render::ParsedCluster;
use crate::service::OwnedCluster;
use crate::{cluster, report, service, unwatched};

/// The watch normally wakes the object before this.
const CACHE_LAG: Option<Duration> = Some(Duration::from_secs(1));

type Next = anyhow::Result<Option<Duration>>;

pub async fn cluster(engine: Arc<Engine>, key: Key) -> Next {
    let Some(view) = engine.clusters.get(&key).pop().filter(|_| !engine.only_observes()) else {
        return Ok(None);
    };
    let object = &view.object;
    let refusal = engine.refusals.of(object);
    unwatched::recover(&engine, &view).await?;
    let observed = cluster::Observed {
        view: &view,
        pods: &engine.pods_of(object),
        children: &engine.children_of(object),
        refusal: refusal.as_ref(),
        shares_storage: object.meta.deleting && shares_storage(&engine, object),
        domain: &engine.domain,
        now: Timestamp::now(),
    };
    if set_aside(&engine, object, observed.unreadable(), &view.status.conditions).await? {
        return Ok(None);
    }
    let plan = engine.memories.lend(object, |memory| cluster::plan(&observed, memory));
    let apply = Apply { engine: &engine, cache: &engine.clusters, object };
    let Some(current) = apply.confirm(&view, &view.status, &plan).await? else {
        return Ok(CACHE_LAG);
    };
    if current.object.meta.version != object.meta.version {
        engine.wake_service_of(&current);
    }
    // A CRD that prunes the record must not keep the cluster from its pods.
    let is_pruned = current.status.slipway.is_none() && plan.status.slipway.is_some();
    let next = apply.act(plan).await?;
    ensure!(!is_pruned, "the RayCluster CRD has no status.slipway: apply `slipway crds`");
    Ok(next)
}

/// Whether an orphaned head, or another cluster of the namespace, has the same keys in Redis.
fn shares_storage(engine: &Engine, cluster: &RayObject) -> bool {
    let storage = |of: &RayObject| ParsedCluster::read(of)?.storage();
    let Some(own) = storage(cluster) else { return false };
    let has_head = |of: &RayObject| engine.pods.get(&of.key).iter().any(|pod| pod.is_head);
    let all = engine.clusters.starting_with(&Key::new(&cluster.key.namespace, ""));
    let mut users = all.iter().map(|it| &it.object).filter(|it| !it.meta.deleting || has_head(it));
    users.any(|user| storage(user).as_ref() == Some(&own))
}

/// Looks up the kubelet's warnings about the pod that the cluster waits for.
pub async fn look_up_warning(engine: Arc<Engine>, key: Key) -> Next {
    let cluster = engine.clusters.get(&key).pop();
    let Some(asked) = cluster.and_then(|it| engine.memories.last_warning(&it.object)) else {
        return Ok(None);
    };
    let warning = slow_start::last_warning(&engine.kube, &key.namespace, &asked.pod).await;
    if let Some(cluster) = engine.clusters.get(&key).pop() {
        engine.memories.edit(&cluster.object, |memory| {
            let last_warning = memory
                .last_warning
                .iter_mut()
                .find(|last_warning| last_warning.pod.uid == asked.pod.uid);
            last_warning
                .into_iter()
                .for_each(|last_warning| last_warning.warning.clone_from(&warning));
        });
        engine.wake_cluster(key);
    }
    Ok(None)
}

/// Says whether the pass must end here. A deletion goes on in any case.
async fn set_aside(
    engine: &Engine,
    object: &RayObject,
    unreadable: Option<Box<str>>,
    conditions: &[Condition],
) -> Result<bool, ApiError> {
    if object.meta.deleting {
        return Ok(false);
    }
    let meta = Meta { unreadable, ..object.meta.clone() };
    let is_marked = conditions.iter().any(|condition| condition.type_ == SET_ASIDE);
    engine.recorder.set_aside(engine.resource_of(object), &object.key, &meta, is_marked).await
}

pub async fn service(engine: Arc<Engine>, key: Key) -> Next {
    let Some(view) = engine.services.get(&key).pop() else { return Ok(None) };
    // Asked first, so that nothing can fail between a write and its report.
    let namespace_uid = engine.namespaces.uid(&engine.kube, &key.namespace).await?;
    if engine.only_observes() {
        if view.object.meta.unreadable.is_none() {
            report::announce(&engine, &view, &engine.onlooker.record(&view), &namespace_uid);
        }
        return Ok(None);
    }
    let span = job_span(&view.object.meta.uid, "reconcile");
    reconcile(&engine, &view, &namespace_uid).instrument(span).await
}

async fn reconcile(engine: &Engine, view: &Arc<ServiceView>, namespace_uid: &str) -> Next {
    let object = &view.object;
    let refusal = engine.refusals.of(object);
    let observed = service::Observed {
        view,
        clusters: &owned_clusters(engine, view).await?,
        children: &engine.children_of(object),
        refusal: refusal.as_ref(),
        now: Timestamp::now(),
    };
    if set_aside(engine, object, observed.unreadable(), &view.status.conditions).await? {
        return Ok(None);
    }
    let plan =
        engine.memories.lend(object, |memory| service::plan(&observed, &mut memory.backoffs));
    let apply = Apply { engine, cache: &engine.services, object };
    let Some(current) = apply.confirm(view, &view.status, &plan).await? else {
        return Ok(CACHE_LAG);
    };
    ensure!(
        current.status.slipway.is_some() || plan.status.slipway.is_none(),
        "the RayService CRD has no status.slipway: apply `slipway crds`"
    );
    if let Some(record) = current.record().filter(|_| object.meta.unreadable.is_none()) {
        report::announce(engine, &current, record, namespace_uid);
    }
    apply.act(plan).await
}

async fn owned_clusters(
    engine: &Engine,
    view: &ServiceView,
) -> Result<Vec<OwnedCluster>, ApiError> {
    let (Key { namespace, name }, cache) = (&view.object.key, &engine.clusters);
    // "Not in the cache" does not prove that a cluster which the status names is gone.
    for slot in [&view.status.active_service_status, &view.status.pending_service_status] {
        let name = &slot.ray_cluster_name;
        if ray::is_object_name(name) && cache.get(&Key::new(namespace, name)).is_empty() {
            let found = engine.kube.objects(cache.resource(), namespace).get(name).await?;
            found.and_then(|found| cache.insert(found)).iter().for_each(|it| engine.on_cluster(it));
        }
    }
    let mut clusters = cache.starting_with(&Key::new(namespace, &format!("{name}-")));
    clusters.retain(|cluster| cluster.object.meta.is_owned_by(&view.object.meta.uid));
    let cluster = |view: Arc<crate::observe::ClusterView>| OwnedCluster {
        pods: engine.pods_of(&view.object),
        observation: engine.dashboards.observation(&view.object.key),
        view,
    };
    Ok(clusters.into_iter().map(cluster).collect())
}
