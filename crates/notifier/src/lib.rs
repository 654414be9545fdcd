//! The notifier: posts jobs' events to the endpoints that Notifications name.
//!
//! Each Notification has a task of its own, a `Courier`, which reads history by cursor and moves
//! that cursor on only after the endpoint has accepted an event, or has refused it for good.
//! NATS only says when to look.

mod courier;
mod endpoint;
mod message;
mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use slipway_messages::event::Event;
use slipway_reconcile::{Cache, Kube};
use slipway_resources::notification;
use slipway_runtime::Context;
use slipway_runtime::guard::{Guard, GuardedClients};
use slipway_store::Store;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::courier::Courier;
use crate::view::NotificationView;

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

/// What every courier shares.
struct Notifier {
    kube: kube::Client,
    store: Store,
    http: GuardedClients,
    /// For each namespace with a Notification, changes when it has a new event.
    bells: Mutex<HashMap<String, watch::Sender<()>>>,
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
        bells: Mutex::default(),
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
            ended = notifier.ring_bells(&context) => ended,
            () = notifier.keep_couriers(context.namespaces().is_empty()) => Ok(()),
        }
    };
    let kube = Kube::for_service(&context, MAX_REQUESTS_IN_FLIGHT).await?;
    tokio::select! {
        ended = context.lead("slipway-notifier", work) => ended,
        () = notifier.notifications.watch(&kube, "", |_| notifier.changed.notify_one()) => Ok(()),
    }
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
    async fn keep_couriers(self: &Arc<Self>, sees_all: bool) {
        let cache = &self.notifications;
        let present = || Vec::from_iter(cache.keys().iter().flat_map(|key| cache.get(key)));
        // Otherwise each namespace is served as soon as it is listed, since another may never be.
        if sees_all {
            cache.synced().await;
            let uids = Vec::from_iter(present().iter().map(|view| view.meta.uid.clone()));
            // The next leader does it, if this one cannot.
            let _ = self.store.retain_deliveries(&uids).await;
        }
        // By UID and generation. A set aborts its task when it is dropped.
        let mut couriers = HashMap::<(String, i64), JoinSet<()>>::new();
        loop {
            let mut earlier = std::mem::take(&mut couriers);
            for view in present() {
                let about = (view.meta.uid.clone(), view.generation);
                let task = earlier.remove(&about).unwrap_or_else(|| {
                    JoinSet::from_iter([Courier::new(self.clone(), view).run()])
                });
                couriers.insert(about, task);
            }
            drop(earlier);
            self.changed.notified().await;
        }
    }
}
