//! Starts the reconcilers of services and clusters, which share one Lease.

mod cluster;
mod service;

use std::sync::Arc;

use slipway_reconcile::{Change, Driver, Manager};
use slipway_runtime::Context;

use self::cluster::ClusterReconciler;
use self::service::ServiceReconciler;
use crate::dashboard::{Dashboards, Transport};
use crate::engine::Engine;
use crate::observe::{CHILD_LABEL, ChildKind, POD_SELECTOR};
use crate::settings::{DEFAULT_CLUSTER_DOMAIN, Settings};

const LEASE: &str = "slipway-ray";
const MAX_REQUESTS_IN_FLIGHT: usize = 64;

/// Runs until shutdown. It needs neither NATS nor Postgres to be up.
pub async fn run(
    context: Context,
    settings: Settings,
    cluster_domain: Option<String>,
) -> anyhow::Result<()> {
    let driver = Driver::new(&context, "ray", MAX_REQUESTS_IN_FLIGHT).await?;
    let engine = &Arc::new(Engine::new(&driver));
    let dashboards = Arc::new(Dashboards::new(Transport::new(settings.dashboard_route).await?));
    let domain = cluster_domain.filter(|it| !it.is_empty());
    let clusters = ClusterReconciler {
        engine: engine.clone(),
        dashboards: dashboards.clone(),
        domain: domain.unwrap_or_else(|| DEFAULT_CLUSTER_DOMAIN.to_owned()),
    };
    let services = ServiceReconciler { engine: engine.clone(), dashboards };

    let mut manager = Manager::new(&driver);
    // Clusters first: their `lead` drops an earlier term's dashboard polls before a service plans.
    manager.reconcile(LEASE, &engine.clusters, Arc::new(clusters));
    manager.reconcile(LEASE, &engine.services, Arc::new(services));
    if !context.only_observes() {
        manager.watch(&engine.pods, POD_SELECTOR, |Change { object: pod, gone, .. }| {
            if gone && !pod.meta.deleting {
                engine.add_unwatched_pod(&pod);
            }
            engine.on_pod(&pod);
        });
        for kind in ChildKind::ALL {
            manager.watch(engine.children(kind), CHILD_LABEL, |change| {
                engine.services.enqueue(change.key.clone());
                engine.clusters.enqueue(change.key);
            });
        }
    }
    manager.run().await
}
