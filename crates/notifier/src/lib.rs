//! The notifier: posts jobs' events to the endpoints that Notifications name.
//!
//! Each Notification has a task of its own, a `Courier`, which reads history by cursor and moves
//! that cursor on only after the endpoint has accepted an event. NATS only says when to look.

mod courier;
mod endpoint;
mod message;

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use kube::api::DynamicObject;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use slipway_messages::event::Event;
use slipway_resources::notification;
use slipway_runtime::Context;
use slipway_runtime::guard::{Guard, Guarded};
use slipway_store::Store;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::courier::Courier;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// The settings that only the notifier has.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "notifier")]
pub struct Settings {
    /// An HTTP proxy for notifications, such as http://proxy:3128
    #[arg(long, env = "SLIPWAY_NOTIFIER_PROXY", hide_env_values = true, value_name = "URL")]
    notifier_proxy: Option<reqwest::Url>,
}

/// What every courier shares.
struct Notifier {
    kube: kube::Client,
    store: Store,
    http: Guarded,
    /// For each namespace with a Notification, changes when it has a new event.
    bells: Mutex<HashMap<String, watch::Sender<()>>>,
    delivered: Counter,
    failed: Counter,
}

pub async fn run(
    context: Context,
    database: slipway_store::Settings,
    settings: Settings,
    guard: Guard,
) -> anyhow::Result<()> {
    let agent = concat!("slipway/", env!("CARGO_PKG_VERSION"));
    let proxy = settings.notifier_proxy.clone().map(reqwest::Proxy::all).transpose()?;
    let builder = move || {
        let builder = reqwest::Client::builder().timeout(REQUEST_TIMEOUT).user_agent(agent);
        proxy.clone().into_iter().fold(builder.no_proxy(), reqwest::ClientBuilder::proxy)
    };
    let kube = context.kube().await?;
    let notifier = Arc::new(Notifier {
        store: Store::for_service(&context, &database)?,
        http: Guarded::new(builder, &guard, settings.notifier_proxy.as_ref(), kube.clone()),
        kube,
        bells: Mutex::default(),
        delivered: Counter::default(),
        failed: Counter::default(),
    });
    let (delivered, failed) = (notifier.delivered.clone(), notifier.failed.clone());
    context.register_metric("notifications_delivered", "Events that endpoints accepted", delivered);
    context.register_metric("notification_failures", "Deliveries that will be tried again", failed);
    match context.shutdown().run_until_cancelled(notifier.store.migrate_when_up()).await {
        Some(migrated) => migrated?,
        None => return Ok(()),
    }
    let scopes = match context.namespaces() {
        [] => vec![None],
        names => names.iter().map(|name| Some(name.as_str())).collect(),
    };
    let work = async |_| {
        let watches = try_join_all(scopes.iter().map(|scope| notifier.keep_couriers(*scope)));
        tokio::select! {
            ended = notifier.ring_bells(&context) => ended,
            ended = watches => ended.map(drop),
        }
    };
    context.lead("slipway-notifier", work).await
}

impl Notifier {
    async fn ring_bells(&self, context: &Context) -> anyhow::Result<()> {
        let mut events = context.bus().subscribe::<Event>().await?;
        while let Some(event) = events.next().await {
            self.bells.lock().get(&event.data.namespace).map(|bell| bell.send(()));
        }
        anyhow::bail!("the connection to NATS was closed")
    }

    fn bell(&self, namespace: &str) -> watch::Receiver<()> {
        let mut bells = self.bells.lock();
        bells.retain(|_, bell| bell.receiver_count() > 0);
        bells.entry(namespace.to_owned()).or_default().subscribe()
    }

    /// Keeps one courier for the present spec of each Notification. Dropping this stops them all.
    async fn keep_couriers(self: &Arc<Self>, namespace: Option<&str>) -> anyhow::Result<()> {
        let (kube, resource) = (self.kube.clone(), notification::api_resource());
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(kube, namespace, &resource),
            None => Api::all_with(kube, &resource),
        };
        let mut changes = pin!(watcher(api, watcher::Config::default()).default_backoff());
        // By UID. A set aborts its task when it is dropped.
        let mut couriers = HashMap::<String, (Option<i64>, JoinSet<()>)>::new();
        let (mut listed, mut last_error) = (HashSet::new(), String::new());
        while let Some(change) = changes.next().await {
            match change {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(object) | watcher::Event::Apply(object)) => {
                    let (uid, generation) =
                        (object.uid().unwrap_or_default(), object.metadata.generation);
                    listed.insert(uid.clone());
                    if couriers.get(&uid).is_none_or(|(running, _)| *running != generation) {
                        let mut task = JoinSet::new();
                        task.spawn(Courier::new(self.clone(), object).run());
                        couriers.insert(uid, (generation, task));
                    }
                }
                Ok(watcher::Event::Delete(object)) => {
                    let uid = object.uid().unwrap_or_default();
                    listed.remove(&uid);
                    couriers.remove(&uid);
                }
                Ok(watcher::Event::InitDone) => {
                    couriers.retain(|uid, _| listed.contains(uid));
                    if namespace.is_none() {
                        let present = Vec::from_iter(listed.iter().cloned());
                        // The next list does it, if this one cannot.
                        let _ = self.store.forget_deliveries_but(&present).await;
                    }
                }
                Err(error) if error.to_string() != last_error => {
                    last_error = error.to_string();
                    tracing::warn!(%error, "cannot watch Notifications; trying again");
                }
                Err(_) => {}
            }
        }
        anyhow::bail!("the watch on Notifications ended")
    }
}
