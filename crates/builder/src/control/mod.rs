//! The reconciler of BentoRequests, and the build tasks that it starts.

mod after;
mod bentos;
mod observe;
mod orphans;
mod plan;
mod queue;
mod reconciler;
mod report;
mod task;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use prometheus_client::metrics::family::Family;
use slipway_reconcile::claim::QueueWatches;
use slipway_reconcile::{Cache, Controller, Driver, Manager};
use slipway_resources::bento;
use slipway_runtime::Context;
use slipway_runtime::guard::Guard;

use self::observe::RequestView;
use self::reconciler::BuildReconciler;
use crate::build::BuilderContext;
use crate::network::Network;
use crate::settings::Settings;

const MAX_REQUESTS_IN_FLIGHT: usize = 32;

/// Builds images until shutdown. It needs neither NATS nor Postgres to be up.
pub async fn run(context: Context, mut settings: Settings, guard: Guard) -> anyhow::Result<()> {
    crate::registry::find_hub_account(&mut settings).await;
    let driver = Driver::new(&context, "builder", MAX_REQUESTS_IN_FLIGHT).await?;
    let kube = driver.kube.clone();
    let network = Network::new(&settings, &guard, kube.client())?;
    let builder = Arc::new(BuilderContext::new(settings, network, kube, context.cluster_name())?);
    builder.scratch.remove_abandoned_files();
    let outcomes = Family::default();
    context.register_metric("builder_builds", "Finished builds, by reason", outcomes.clone());
    let requests = &Controller::new(&driver, bento::request_resource(), "bentorequests");
    let reconciler = Arc::new(BuildReconciler {
        builder: builder.clone(),
        requests: requests.clone(),
        bentos: Cache::new(bento::bento_resource()),
        queues: QueueWatches::default(),
        term: Default::default(),
        outcomes,
    });

    let mut manager = Manager::new(&driver);
    manager.reconcile("slipway-builder", requests, reconciler.clone());
    manager.watch(&reconciler.bentos, "", |change| requests.enqueue(change.key));
    if !context.only_observes() {
        let may_hold_quota = |request: &RequestView| {
            request.record().is_some_and(|record| {
                record.pod.is_some() || record.claim.as_ref().is_some_and(|it| it.grant.is_some())
            })
        };
        reconciler.queues.start(&mut manager, std::slice::from_ref(requests), may_hold_quota);
    }
    manager.wait_for(&builder.pods.cache);
    manager.spawn(builder.pods.watch(|key| requests.enqueue(key)));
    manager.run().await
}
