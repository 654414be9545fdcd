//! The one driver of every reconciler.
//!
//! A service makes one [`Driver`], a [`Controller`] and a [`Reconciler`] for each of its kinds,
//! and hands them to a [`Manager`]. The manager runs the watches and holds the Leases. For each
//! key in a controller's work queue it runs [`reconcile`].

mod controller;
mod manager;
mod pass;
mod plan;
mod reconciler;
mod runner;
mod suspension;
mod under_way;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use slipway_runtime::Context;

pub use self::controller::Controller;
pub use self::manager::Manager;
pub use self::pass::{Backend, reconcile};
pub use self::plan::Plan;
pub use self::reconciler::{Pass, Reconciler, State, Work};
pub use self::suspension::Suspension;
use crate::after::Predecessors;
use crate::health::WatchHealth;
use crate::ownership::OwnershipChecks;
use crate::{Cache, Kube, KueueWatch, Metrics, Namespaces, QueueView, Recorder, Reporter, View};

/// What all controllers of one service share.
pub struct Driver {
    pub context: Context,
    pub kube: Kube,
    pub kueue: KueueWatch,
    pub metrics: Metrics,
    pub namespaces: Namespaces,
    pub recorder: Recorder,
    pub reporter: Arc<Reporter>,
    /// Set if the service queues its work.
    pub(crate) queues: OnceLock<Arc<Cache<QueueView>>>,
    predecessors: Predecessors,
    service: &'static str,
    ownership: Arc<OwnershipChecks>,
    /// The watches that `/readyz` depends on.
    required: Arc<Mutex<Vec<Arc<WatchHealth>>>>,
}

impl Driver {
    /// `service` names the metrics, the readiness check and the source of Events.
    pub async fn new(
        context: &Context,
        service: &'static str,
        max_requests_in_flight: usize,
    ) -> anyhow::Result<Arc<Self>> {
        context.ready_when(service, || std::future::ready(Err("starting".to_owned())));
        let kube = Kube::for_service(context, max_requests_in_flight).await?;
        let metrics = Metrics::register(context, service);
        let ownership = OwnershipChecks::start(context, &kube, service);
        Ok(Arc::new(Self {
            context: context.clone(),
            namespaces: Namespaces::default(),
            recorder: Recorder::start(kube.client(), service, &metrics),
            reporter: Arc::new(Reporter::new(context.bus().clone(), kube.clone(), &metrics)),
            kueue: KueueWatch::start(context, &kube, ownership.rivals.clone()),
            ownership,
            queues: OnceLock::new(),
            predecessors: Predecessors::default(),
            required: Arc::default(),
            kube,
            metrics,
            service,
        }))
    }

    /// Makes the service unready while the cache's watch does not work.
    pub fn require<T: View>(&self, cache: &Cache<T>) {
        self.required.lock().push(cache.health.clone());
    }
}
