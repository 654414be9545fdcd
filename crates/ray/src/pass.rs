//! One pass over a service or a cluster: observe, plan, apply.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use slipway_reconcile::{ApiError, Key};
use slipway_runtime::job_span;
use tracing::Instrument;

use crate::apply::Apply;
use crate::engine::Engine;
use crate::observe::ServiceView;
use crate::service::Site;
use crate::{cluster, report, service};

/// The watch normally wakes the object before this.
const CACHE_LAG: Option<Duration> = Some(Duration::from_secs(1));

type Next = anyhow::Result<Option<Duration>>;

pub async fn cluster(engine: Arc<Engine>, key: Key) -> Next {
    let Some(view) = engine.clusters.get(&key).pop().filter(|_| !engine.only_observes()) else {
        return Ok(None);
    };
    let object = &view.object;
    let refusal = engine.refusals.of(object);
    let mut memory = engine.memories.take(object);
    let seen = cluster::Observed {
        view: &view,
        pods: &engine.pods_of(object),
        children: &engine.children_of(object),
        refusal: refusal.as_deref(),
        domain: &engine.domain,
        now: Timestamp::now(),
    };
    let plan = cluster::plan(&seen, &mut memory);
    engine.memories.edit(object, |kept| *kept = memory);
    let apply = Apply { engine: &engine, cache: &engine.clusters, object };
    let Some(current) = apply.confirm(&view, &view.status, &plan).await? else {
        return Ok(CACHE_LAG);
    };
    if current.object.meta.version != object.meta.version {
        engine.wake_service_of(&current);
    }
    apply.act(plan).await
}

pub async fn service(engine: Arc<Engine>, key: Key) -> Next {
    let Some(view) = engine.services.get(&key).pop() else { return Ok(None) };
    // Asked first, so that nothing can fail between a write and its report.
    let namespace_uid = engine.namespaces.uid(&engine.kube, &key.namespace).await?;
    if engine.only_observes() {
        report::announce(&engine, &view, &engine.onlooker.record(&view), &namespace_uid);
        return Ok(None);
    }
    let span = job_span(&view.object.meta.uid, "reconcile");
    reconcile(&engine, &view, &namespace_uid).instrument(span).await
}

async fn reconcile(engine: &Engine, view: &Arc<ServiceView>, namespace_uid: &str) -> Next {
    let object = &view.object;
    let refusal = engine.refusals.of(object);
    let seen = service::Observed {
        view,
        clusters: &sites(engine, view).await?,
        children: &engine.children_of(object),
        refusal: refusal.as_deref(),
        now: Timestamp::now(),
    };
    let mut memory = engine.memories.take(object);
    let plan = service::plan(&seen, &mut memory.pauses);
    engine.memories.edit(object, |kept| *kept = memory);
    let apply = Apply { engine, cache: &engine.services, object };
    let Some(current) = apply.confirm(view, &view.status, &plan).await? else {
        return Ok(CACHE_LAG);
    };
    ensure!(
        current.status.slipway.is_some() || plan.status.slipway.is_none(),
        "the RayService CRD has no status.slipway: apply `slipway crds`"
    );
    if let Some(record) = current.record() {
        report::announce(engine, &current, record, namespace_uid);
    }
    apply.act(plan).await
}

async fn sites(engine: &Engine, view: &ServiceView) -> Result<Vec<Site>, ApiError> {
    let (Key { namespace, name }, cache) = (&view.object.key, &engine.clusters);
    // "Not in the cache" does not prove that a cluster which the status names is gone.
    for slot in [&view.status.active_service_status, &view.status.pending_service_status] {
        let name = &slot.ray_cluster_name;
        if !name.is_empty() && cache.get(&Key::new(namespace, name)).is_empty() {
            let found = engine.kube.objects(cache.resource(), namespace).get(name).await?;
            found.and_then(|found| cache.absorb(found)).iter().for_each(|it| engine.on_cluster(it));
        }
    }
    let mut clusters = cache.starting_with(&Key::new(namespace, &format!("{name}-")));
    clusters.retain(|cluster| cluster.object.meta.is_owned_by(&view.object.meta.uid));
    let site = |view: Arc<crate::observe::ClusterView>| Site {
        pods: engine.pods_of(&view.object),
        sighting: engine.dashboards.sighting(&view.object.key),
        view,
    };
    Ok(clusters.into_iter().map(site).collect())
}
