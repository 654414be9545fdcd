//! Kubernetes Events. They are best effort: written in the background, and dropped under pressure.

use std::hash::{DefaultHasher, Hash, Hasher};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Event as CoreEvent, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Api, ObjectMeta, PostParams};
use kube::core::ApiResource;
use kube::runtime::events::{self, Event, EventType};
use prometheus_client::metrics::counter::Counter;
use slipway_resources::kinds::Group;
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
                let (dropped, client, source) = (&dropped, &client, &source.controller);
                let write = |(event, object): (Event, ObjectReference)| async move {
                    let write = async {
                        match object.api_version.as_deref() == Some(Group::Trainer.api_version()) {
                            true => publish_core(client, source, event, object).await,
                            false => recorder.publish(&event, &object).await,
                        }
                    };
                    let outcome = tokio::time::timeout(TIMEOUT, write).await;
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

/// Kubeflow's SDK skips an Event that has no `firstTimestamp`, which only the core API can set.
async fn publish_core(
    client: &kube::Client,
    source: &str,
    event: Event,
    object: ObjectReference,
) -> kube::Result<()> {
    let api = Api::namespaced(client.clone(), object.namespace.as_deref().unwrap_or_default());
    let generate_name = object.name.as_ref().map(|name| format!("{name}-"));
    let now = Some(Time(jiff::Timestamp::now()));
    let event = CoreEvent {
        metadata: ObjectMeta { generate_name, ..ObjectMeta::default() },
        involved_object: object,
        type_: Some(format!("{:?}", event.type_)),
        reason: Some(event.reason),
        message: event.note,
        source: Some(EventSource { component: Some(source.to_owned()), host: None }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..CoreEvent::default()
    };
    api.create(&PostParams::default(), &event).await.map(drop)
}
