//! Starts the reconcilers, and says which jobs each change to a child enqueues.

use std::sync::Arc;

use slipway_reconcile::{Change, Driver, Key, Manager};
use slipway_resources::kinds::Group;
use slipway_runtime::Context;

use crate::engine::{Engine, Replicas};
use crate::observe::{self, JobView, NodeView, PodView};
use crate::reconciler::JobReconciler;
use crate::settings::Settings;
use crate::share::MAX_IN_FLIGHT;

/// Runs the chosen kinds until shutdown. It needs neither NATS nor Postgres to be up.
pub async fn run(context: Context, settings: Settings) -> anyhow::Result<()> {
    let engine = &Engine::new(Driver::new(&context, "training", MAX_IN_FLIGHT).await?, &settings);
    let reconciler = |(kind, jobs)| {
        Arc::new(JobReconciler {
            engine: engine.clone(),
            kind,
            jobs,
            orphans: Default::default(),
            unlabeled: Default::default(),
            log_reads: Default::default(),
        })
    };
    let reconcilers =
        &Vec::from_iter(settings.kinds().zip(engine.controllers.clone()).map(reconciler));

    let mut manager = Manager::new(&engine.driver);
    for reconciler in reconcilers {
        let lease = format!("slipway-{}", reconciler.kind.unique_name());
        manager.reconcile(&lease, &reconciler.jobs, reconciler.clone());
    }
    for (&group, Replicas { pods, services }) in &engine.replicas {
        let selector = observe::selector(group);
        manager.watch(pods, &selector, move |it| on_pod(engine, reconcilers, group, &it));
        manager.watch(services, selector, |change| engine.enqueue_owner(&change));
    }
    manager.watch(&engine.quotas, "", |change| on_quota(engine, &change.key.namespace));
    // Jobs run, and their pods are released, even while Nodes cannot be listed.
    engine.driver.require(&engine.nodes);
    manager.spawn(engine.nodes.watch(&engine.driver.kube, "", |it| on_node(engine, &it.object)));
    if let Some(JobReconciler { jobs, .. }) =
        reconcilers.iter().map(|it| &**it).find(|it| it.kind.group == Group::Trainer)
        && !context.only_observes()
    {
        let kube = &engine.driver.kube;
        let waits = |job: &JobView| {
            job.record().is_none_or(|it| it.runtime.is_none()) && !job.is_finished()
        };
        manager.spawn(engine.cluster_runtimes.watch(kube, "", move |_| jobs.enqueue_all(waits)));
        manager.spawn(
            engine.runtimes.watch(kube, "", move |it| jobs.enqueue_in(&it.key.namespace, waits)),
        );
        if let Some(name) = &engine.rules.options.progress_ca_from {
            engine.driver.require(&engine.webhook);
            manager.spawn(async move {
                let rotate = |_| jobs.enqueue_all(|job| !job.is_finished());
                engine
                    .webhook
                    .watch_selected(kube, "", &format!("metadata.name={name}"), rotate)
                    .await;
            });
        }
    }
    let is_active = |job: &JobView| !job.is_finished() || job.grant().is_some();
    engine.queueing.start(&mut manager, &engine.controllers, is_active);
    manager.run().await
}

fn on_pod(
    engine: &Engine,
    reconcilers: &[Arc<JobReconciler>],
    group: Group,
    Change { key, object: pod, gone }: &Change<PodView>,
) {
    // A pod with no owner has no kind, so any leader of its group removes its finalizer.
    let is_responsible = |reconciler: &&Arc<JobReconciler>| match &pod.meta.owner {
        Some(_) => reconciler.jobs.owns(&pod.meta),
        None => reconciler.kind.group == group,
    };
    // A pod that leaves the watch without having been deleted has lost our labels.
    let is_deleted = pod.deletion.is_some_and(|deletion| deletion.grace.is_zero());
    let is_unlabeled = *gone && !is_deleted && (pod.has_finalizer || !pod.is_terminal());
    for reconciler in reconcilers.iter().filter(is_responsible) {
        if is_unlabeled {
            reconciler.unlabeled.note(key, &pod.meta);
        }
        reconciler.jobs.enqueue(key.clone());
    }
    if *gone {
        engine.heads.forget(pod);
        engine.enqueue_all_named(key);
    }
}

/// Enqueues the namespace's jobs that may be waiting for a ResourceQuota.
fn on_quota(engine: &Engine, namespace: &str) {
    let may_wait =
        |job: &JobView| job.record().is_none_or(|it| !it.launched && !it.phase.is_finished());
    engine.controllers.iter().for_each(|jobs| jobs.enqueue_in(namespace, may_wait));
}

/// Enqueues the jobs that have a pod on a node which is out, or has just come back.
fn on_node(engine: &Engine, node: &NodeView) {
    if node.outage.is_none() && !node.was_out {
        return;
    }
    for Replicas { pods, .. } in engine.replicas.values() {
        let is_on_node =
            |key: &&Key| pods.get(key).iter().any(|pod| pod.node.as_ref() == Some(&node.meta.name));
        pods.keys().iter().filter(is_on_node).for_each(|key| engine.enqueue_all_named(key));
    }
}
