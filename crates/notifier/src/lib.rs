//! The notifier: posts jobs' and budgets' events to the endpoints that Notifications name.
//!
//! Each Notification has a worker task, which reads history by cursor. It advances the cursor only
//! after the endpoint has accepted an event or has rejected it permanently. NATS only signals new
//! events.

mod endpoint;
mod message;
mod view;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use slipway_messages::event::Event;
use slipway_messages::queues::{BudgetAlert, CloudEvent};
use slipway_reconcile::{Cache, Kube};
use slipway_resources::notification;
use slipway_runtime::Context;
use slipway_runtime::guard::{Guard, GuardedClients};
use slipway_store::Store;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::view::NotificationView;
use crate::worker::Worker;

const MAX_REQUESTS_IN_FLIGHT: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// The settings that only the notifier has.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "notifier")]
pub struct Settings {
    /// An HTTP proxy for notifications, such as http://proxy:3128
    #[arg(long, env = "SLIPWAY_NOTIFIER_PROXY", hide_env_values = true, value_name = "URL")]
    notifier_proxy: Option<reqwest::Url>,
}

/// The state that all workers share.
struct Notifier {
    kube: kube::Client,
    store: Store,
    http: GuardedClients,
    /// By namespace: signals that the namespace has a new event.
    event_signals: Mutex<HashMap<String, watch::Sender<()>>>,
    delivered: Counter,
    failed: Counter,
    set_aside: Counter,
    notifications: Cache<NotificationView>,
    changed: Notify,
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
        http: GuardedClients::new(builder, &guard, settings.notifier_proxy.as_ref(), kube.clone()),
        kube,
        event_signals: Mutex::default(),
        delivered: context.new_metric("notifications_delivered", "Events that endpoints accepted"),
        failed: context.new_metric("notification_failures", "Deliveries that will be tried again"),
        set_aside: context.new_metric("notifications_set_aside", "Events refused for good"),
        notifications: Cache::new(notification::api_resource()),
        changed: Notify::new(),
    });
    let watched = Arc::downgrade(&notifier);
    context.ready_when("notifications", move || {
        std::future::ready(watched.upgrade().map_or(Ok(()), |it| it.notifications.readiness()))
    });
    match context.shutdown().run_until_cancelled(notifier.store.migrate_when_up()).await {
        Some(migrated) => migrated?,
        None => return Ok(()),
    }
    let work = async |_| {
        tokio::select! {
            ended = notifier.notify_workers(&context) => ended,
            () = notifier.run_workers(context.namespaces().is_empty()) => Ok(()),
        }
    };
    let kube = Kube::for_service(&context, MAX_REQUESTS_IN_FLIGHT).await?;
    tokio::select! {
        ended = context.lead("slipway-notifier", work) => ended,
        () = notifier.notifications.watch(&kube, "", |_| notifier.changed.notify_one()) => Ok(()),
    }
}

impl Notifier {
    async fn notify_workers(&self, context: &Context) -> anyhow::Result<()> {
        let mut events = context.bus().subscribe::<Event>().await?;
        let mut alerts = context.bus().subscribe::<CloudEvent<BudgetAlert>>().await?;
        loop {
            // A queue may cover any namespace.
            let namespace = tokio::select! {
                Some(event) = events.next() => Some(event.data.namespace),
                Some(_) = alerts.next() => None,
                else => break,
            };
            let signals = self.event_signals.lock();
            let wake = |signal: &watch::Sender<()>| signal.send_replace(());
            match namespace {
                Some(name) => signals.get(&name).into_iter().for_each(wake),
                None => signals.values().for_each(wake),
            }
        }
        anyhow::bail!("the connection to NATS was closed")
    }

    fn new_events(&self, namespace: &str) -> watch::Receiver<()> {
        let mut signals = self.event_signals.lock();
        signals.retain(|_, signal| signal.receiver_count() > 0);
        signals.entry(namespace.to_owned()).or_default().subscribe()
    }

    /// Runs one worker for the current spec of each Notification. Dropping this stops them all.
    async fn run_workers(self: &Arc<Self>, is_cluster_wide: bool) {
        let cache = &self.notifications;
        let cached = || Vec::from_iter(cache.keys().iter().flat_map(|key| cache.get(key)));
        // A process confined to some namespaces does not wait: one of them may never sync.
        if is_cluster_wide {
            cache.synced().await;
            let uids = Vec::from_iter(cached().iter().map(|view| view.meta.uid.clone()));
            // If this cleanup fails, the next leader repeats it.
            let _ = self.store.retain_deliveries(&uids).await;
        }
        // By UID and generation. A `JoinSet` aborts its task when it is dropped.
        let mut workers = HashMap::<(String, i64), JoinSet<()>>::new();
        loop {
            let mut previous = std::mem::take(&mut workers);
            for view in cached() {
                let key = (view.meta.uid.clone(), view.generation);
                let task = previous
                    .remove(&key)
                    .unwrap_or_else(|| JoinSet::from_iter([Worker::new(self.clone(), view).run()]));
                workers.insert(key, task);
            }
            drop(previous);
            self.changed.notified().await;
        }
    }
}
