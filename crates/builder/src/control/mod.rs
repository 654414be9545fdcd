//! The controller: watches, one pass for each request that is woken, and the runs that it starts.

mod bentos;
mod observe;
mod orphans;
mod pass;
mod plan;
mod report;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use slipway_reconcile::{
    Cache, Change, Key, Kube, Metrics, Namespaces, Ownership, OwnershipChecks, Recorder, Reporter,
    WorkQueue,
};
use slipway_resources::bento;
use slipway_runtime::Context;
use slipway_runtime::guard::Guard;

use self::observe::{BentoView, RequestView};
use self::pass::BuildTask;
use self::report::Subject;
use crate::build::BuilderContext;
use crate::network::Network;

use crate::settings::Settings;
use crate::source::yatai;

const MAX_REQUESTS_IN_FLIGHT: usize = 32;
const CONCURRENT_PASSES: usize = 16;

struct Controller {
    context: Context,
    ownership: Ownership,
    builder: BuilderContext,
    requests: Cache<RequestView>,
    bentos: Cache<BentoView>,
    namespaces: Namespaces,
    queue: WorkQueue<Key>,
    builds: Mutex<HashMap<Key, BuildTask>>,
    reporter: Arc<Reporter>,
    recorder: Recorder,
    outcomes: Family<[(&'static str, String); 1], Counter>,
}

/// Builds images until shutdown. It needs neither NATS nor Postgres to be up.
pub async fn run(context: Context, mut settings: Settings, guard: Guard) -> anyhow::Result<()> {
    crate::registry::find_hub_account(&mut settings).await;
    let kube = Kube::for_service(&context, MAX_REQUESTS_IN_FLIGHT).await?;
    let network = Network::new(&settings, &guard, kube.client())?;
    let ownership =
        OwnershipChecks::start(&context, &kube, "builder").of(bento::request_resource());
    let metrics = Metrics::register(&context, "builder");
    let (recorder, write_events) = Recorder::new(kube.clone(), "builder", &metrics);
    let controller = Arc::new(Controller {
        builder: BuilderContext::new(settings, network, kube, context.cluster_name())?,
        requests: Cache::new(bento::request_resource()),
        bentos: Cache::new(bento::bento_resource()),
        namespaces: Namespaces::default(),
        queue: WorkQueue::new(metrics.queue("bentorequests")),
        builds: Mutex::default(),
        reporter: Arc::new(Reporter::new(context.bus().clone(), &metrics)),
        outcomes: Family::default(),
        context: context.clone(),
        ownership,
        recorder,
    });
    controller.builder.scratch.remove_abandoned_files();
    context.register_metric(
        "builder_builds",
        "Finished builds, by reason",
        controller.outcomes.clone(),
    );
    let watched = Arc::downgrade(&controller);
    context.ready_when("builder", move || {
        std::future::ready(watched.upgrade().map_or(Ok(()), |it| {
            it.requests.readiness().and(it.namespaces.readiness())?;
            it.bentos.readiness().and(it.builder.pods.cache.readiness())
        }))
    });
    let reports = controller
        .reporter
        .run(|object| controller.queue.enqueue(Key::new(&object.namespace, &object.name)));
    // Only the leader's part returns on shutdown, once its Lease is released.
    tokio::select! {
        result = controller.lead() => result,
        result = reports => result,
        () = controller.watch() => Ok(()),
        () = write_events => Ok(()),
    }
}

impl Controller {
    fn bento(&self, key: &Key) -> Option<Arc<BentoView>> {
        self.bentos.get(key).pop()
    }

    /// Runs on a standby too, so that it can take over at once.
    async fn watch(&self) {
        let (kube, wake) = (&self.builder.kube, |key| self.queue.enqueue(key));
        let on_request = |Change { key, object, gone }: Change<RequestView>| {
            if gone {
                self.announce(
                    &key,
                    &self.namespaces.cached_uid(&key.namespace),
                    &object,
                    Some(Timestamp::now()),
                );
            }
            wake(key);
        };
        tokio::join!(
            self.namespaces.watch(kube),
            self.requests.watch(kube, "", on_request),
            self.bentos.watch(kube, "", |change| wake(change.key)),
            self.builder.pods.watch(wake),
        );
    }

    async fn lead(self: &Arc<Self>) -> anyhow::Result<()> {
        let Self { context, builder, requests, bentos, .. } = &**self;
        let synced = async {
            tokio::join!(
                requests.synced(),
                bentos.synced(),
                builder.pods.cache.synced(),
                self.ownership.decided()
            )
        };
        if context.shutdown().run_until_cancelled(synced).await.is_none() {
            return Ok(());
        }
        let own_namespace = builder.kube.client().default_namespace().to_owned();
        let work = |term: slipway_runtime::Term| async {
            let term = term;
            self.builds.lock().clear();
            // The last leader may have shared the directory.
            builder.scratch.remove_abandoned_files();

            let first = || [requests.keys(), bentos.keys(), builder.pods.request_keys()].concat();
            let wake_all = || requests.keys().into_iter().for_each(|key| self.queue.enqueue(key));
            tokio::join!(
                self.queue
                    .run(CONCURRENT_PASSES, first, |key| self.clone().pass(key, term.clone())),
                self.ownership
                    .follow(|| first().into_iter().for_each(|key| self.queue.enqueue(key))),
                self.reporter.keep_roll(context, &builder.kube, requests.resource(), wake_all),
                yatai::register(
                    &builder.settings,
                    &builder.network,
                    &builder.cluster,
                    &own_namespace,
                    || self.ownership.observe_only().is_none()
                ),
            );
            Ok(())
        };
        context.lead("slipway-builder", work).await
    }

    fn announce(
        &self,
        key: &Key,
        namespace_uid: &str,
        request: &RequestView,
        deleted_at: Option<Timestamp>,
    ) {
        let watched =
            self.ownership.observe_only().map(|why| request.with_observed_record(&why.to_string()));
        let request = watched.as_ref().unwrap_or(request);
        let subject = Subject { cluster: self.context.cluster_name(), key, namespace_uid, request };
        report::announce(&self.reporter, &subject, deleted_at);
    }
}
