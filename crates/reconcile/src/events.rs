//! Kubernetes Events. They are a courtesy: written in the background, and dropped under pressure.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Event;
use kube::core::ApiResource;
use prometheus_client::metrics::counter::Counter;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::mpsc;

use crate::api::{Kube, encode};
use crate::journal;
use crate::metrics::Metrics;
use crate::object::{Key, Meta};

const BACKLOG: usize = 1000;
/// Few, so that Events never take much from the writes that matter.
const WRITERS: usize = 2;
const MAX_MESSAGE_BYTES: usize = 4096;

/// What an Event says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeEvent {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

impl KubeEvent {
    pub fn normal(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { warning: false, reason: reason.into(), message: message.into() }
    }

    pub fn warning(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }
}

pub struct Recorder {
    pub(crate) kube: Kube,
    component: String,
    /// Each Event's namespace and text. As a tree, a full backlog would take megabytes.
    sender: mpsc::Sender<(String, Vec<u8>)>,
    dropped: Counter,
}

impl Recorder {
    /// Returns the recorder, and the task that writes what it is given.
    pub fn new(
        kube: Kube,
        service: &str,
        metrics: &Metrics,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (sender, mut receiver) = mpsc::channel::<(String, Vec<u8>)>(BACKLOG);
        let dropped = metrics.dropped_events.clone();
        let component = format!("slipway-{service}");
        let recorder = Self { kube: kube.clone(), component, sender, dropped: dropped.clone() };
        let writer = async move {
            let (kube, dropped, resource) = (&kube, &dropped, &ApiResource::erase::<Event>(&()));
            let events = futures::stream::poll_fn(|context| receiver.poll_recv(context));
            let write = |(namespace, event): (String, Vec<u8>)| async move {
                if let Err(error) =
                    kube.objects(resource, &namespace).create_from::<IgnoredAny>(event).await
                {
                    dropped.inc();
                    tracing::debug!(%error, "an Event was not written");
                }
            };
            events.for_each_concurrent(WRITERS, write).await;
        };
        (recorder, writer)
    }

    pub fn record(&self, resource: &ApiResource, key: &Key, about: &Meta, event: KubeEvent) {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": format!("{}-", key.name)},
            "involvedObject": {
                "apiVersion": resource.api_version,
                "kind": resource.kind,
                "namespace": key.namespace,
                "name": key.name,
                "uid": about.uid,
            },
            "type": if event.warning { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": journal::head(&event.message, MAX_MESSAGE_BYTES),
            "source": {"component": self.component},
            "reportingComponent": self.component,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        // Kubernetes keeps the Events of cluster-wide objects in the default namespace.
        let namespace = if key.namespace.is_empty() { "default" } else { &key.namespace };
        if self.sender.try_send((namespace.to_owned(), encode(&event))).is_err() {
            self.dropped.inc();
        }
    }
}
