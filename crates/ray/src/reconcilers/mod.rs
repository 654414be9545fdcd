//! Starts the reconcilers of services and clusters, which share one Lease, and that of jobs.

mod cluster;
mod job;
mod service;

use std::sync::Arc;

use slipway_reconcile::claim::QueueWatches;
use slipway_reconcile::{Change, Driver, Manager};
use slipway_resources::ray::label;
use slipway_runtime::Context;

use self::cluster::ClusterReconciler;
use self::job::JobReconciler;
use self::service::ServiceReconciler;
use crate::dashboard::{Dashboards, JobPolls, Transport};
use crate::engine::Engine;
use crate::job::Rules;
use crate::observe::{CHILD_LABEL, ChildKind, JobView, POD_SELECTOR};
use crate::settings::{DEFAULT_CLUSTER_DOMAIN, Settings};

const LEASE: &str = "slipway-ray";
/// Their own, so that services run whether or not the RayJob CRD is installed.
const JOBS_LEASE: &str = "slipway-ray-jobs";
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
    let domain = domain.unwrap_or_else(|| DEFAULT_CLUSTER_DOMAIN.to_owned());
    // Each passes on changes and decisions for one kind.
    let [queues, cluster_queues, service_queues] = &<[Arc<QueueWatches>; 3]>::default();
    let jobs = JobReconciler {
        engine: engine.clone(),
        polls: Arc::new(JobPolls::new(dashboards.clone())),
        queues: queues.clone(),
        rules: Rules {
            domain: domain.clone(),
            keeps_history: !settings.without_history,
            up_since: jiff::Timestamp::now(),
        },
    };
    let clusters = ClusterReconciler {
        engine: engine.clone(),
        dashboards: dashboards.clone(),
        queues: cluster_queues.clone(),
        domain,
    };
    let services =
        ServiceReconciler { engine: engine.clone(), dashboards, queues: service_queues.clone() };

    let mut manager = Manager::new(&driver);
    // Clusters first: their `lead` drops an earlier term's dashboard polls before a service plans.
    manager.reconcile(LEASE, &engine.clusters, Arc::new(clusters));
    manager.reconcile(LEASE, &engine.services, Arc::new(services));
    manager.reconcile(JOBS_LEASE, &engine.jobs, Arc::new(jobs));
    if !context.only_observes() {
        manager.wait_for(&engine.clusters.cache);
        let may_hold_quota = |job: &JobView| {
            job.record().is_none_or(|record| record.run.is_some() || !record.phase.is_finished())
        };
        queues.start(&mut manager, std::slice::from_ref(&engine.jobs), may_hold_quota);
        cluster_queues.start(&mut manager, std::slice::from_ref(&engine.clusters), |_| true);
        service_queues.start(&mut manager, std::slice::from_ref(&engine.services), |_| true);
        // The manager keeps only the last such callback.
        manager.on_namespace_change(move |namespace| {
            engine.jobs.enqueue_in(namespace, may_hold_quota);
            engine.clusters.enqueue_in(namespace, |_| true);
            engine.services.enqueue_in(namespace, |_| true);
        });
        manager.watch(&engine.submitters, label::SUBMITTER, |it| engine.jobs.enqueue(it.key));
        manager.watch(&engine.pods, POD_SELECTOR, |Change { object: pod, gone, .. }| {
            if gone && !pod.meta.deleting {
                engine.add_unwatched_pod(&pod);
            }
            engine.on_pod(&pod);
        });
        for kind in ChildKind::ALL {
            manager.watch(engine.children(kind), CHILD_LABEL, |change| {
                engine.services.enqueue(change.key.clone());
                engine.jobs.enqueue(change.key.clone());
                engine.clusters.enqueue(change.key);
            });
        }
    }
    manager.run().await
}
