//! Kubernetes Events. They are best effort: written in the background, and dropped under pressure.

use std::hash::{DefaultHasher, Hash, Hasher};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::ApiResource;
use kube::runtime::events::{self, Event, EventType};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc;

use crate::api::TIMEOUT;
use crate::journal;
use crate::metrics::Metrics;
use crate::object::{Key, Meta};

const BACKLOG: usize = 1000;
/// Few, so that Events take little of the API server's capacity from other writes.
const WRITERS: usize = 2;
/// kube's recorder keeps each Event for six minutes and scans them all on every write, so it is
/// replaced after this many.
const EVENTS_PER_RECORDER: usize = 256;
/// The limit of `events.k8s.io`.
const MAX_MESSAGE_BYTES: usize = 1024;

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
    sender: mpsc::Sender<(Event, ObjectReference)>,
    dropped: Counter,
}

impl Recorder {
    /// Spawns the task that writes Events. It ends when the recorder is dropped.
    pub fn start(client: kube::Client, service: &str, metrics: &Metrics) -> Self {
        let (sender, mut receiver) = mpsc::channel(BACKLOG);
        let source = events::Reporter::from(format!("slipway-{service}"));
        let dropped = metrics.dropped_events.clone();
        tokio::spawn(async move {
            while !receiver.is_closed() {
                let recorder = &events::Recorder::new(client.clone(), source.clone());
                let dropped = &dropped;
                let write = |(event, object)| async move {
                    let write = tokio::time::timeout(TIMEOUT, recorder.publish(&event, &object));
                    let outcome = write.await;
                    if !matches!(outcome, Ok(Ok(()))) {
                        dropped.inc();
                        tracing::debug!(?outcome, "an Event was not written");
                    }
                };
                let backlog = futures::stream::poll_fn(|context| receiver.poll_recv(context));
                backlog.take(EVENTS_PER_RECORDER).for_each_concurrent(WRITERS, write).await;
            }
        });
        Self { sender, dropped: metrics.dropped_events.clone() }
    }

    pub fn record(&self, resource: &ApiResource, key: &Key, about: &Meta, event: KubeEvent) {
        let object = ObjectReference {
            api_version: Some(resource.api_version.clone()),
            kind: Some(resource.kind.clone()),
            namespace: Some(key.namespace.clone()).filter(|it| !it.is_empty()),
            name: Some(key.name.clone()),
            uid: Some(about.uid.clone()),
            ..ObjectReference::default()
        };
        // kube merges Events of the same reason and action, and keeps only the first message.
        let mut digest = DefaultHasher::new();
        event.message.hash(&mut digest);
        let event = Event {
            type_: if event.warning { EventType::Warning } else { EventType::Normal },
            action: format!("Reconcile-{:x}", digest.finish()),
            note: Some(journal::head(&event.message, MAX_MESSAGE_BYTES)),
            reason: event.reason,
            secondary: None,
        };
        if self.sender.try_send((event, object)).is_err() {
            self.dropped.inc();
        }
    }
}
