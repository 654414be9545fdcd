//! Watches the cluster and the bus for itself, and reads the stream and history at the end.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_nats::jetstream::{self, consumer::pull::OrderedConfig};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use slipway_tests::Process;

use crate::evidence::{Change, Evidence, Message, UID, text};
use crate::load::{KINDS, QUEUES};
use crate::rig::Rig;

/// The public stream holds usage too.
const JOB_EVENTS: &str = "slipway.events.";

/// The evidence so far.
#[derive(Clone, Default)]
pub struct Record(Arc<Mutex<Evidence>>);

impl Record {
    pub fn edit<T>(&self, change: impl FnOnce(&mut Evidence) -> T) -> T {
        change(&mut self.0.lock().expect("nothing panics while it holds the evidence"))
    }
}

pub struct Witness {
    record: Record,
    last_change: Arc<Mutex<Instant>>,
    nats: async_nats::Client,
    internal: Arc<Mutex<Vec<async_nats::Message>>>,
}

impl Witness {
    pub async fn start(rig: &Rig) -> Self {
        let options = async_nats::ConnectOptions::new().max_reconnects(None);
        let options = options.reconnect_delay_callback(|_| Duration::from_millis(100));
        let witness = Self {
            record: Record::default(),
            last_change: Arc::new(Mutex::new(Instant::now())),
            nats: options.connect(&rig.access.nats_url).await.expect("NATS is up"),
            internal: Arc::default(),
        };
        witness.watch(rig, "/api/v1/pods", |all, pod| all.pods.push(pod)).await;
        for kind in &KINDS {
            let file = |all: &mut Evidence, job: Change| {
                all.jobs.entry(text(&job.object, UID).to_owned()).or_default().push(job);
            };
            witness.watch(rig, &kind.path(None), file).await;
        }
        witness.listen().await;
        witness
    }

    pub fn record(&self) -> Record {
        self.record.clone()
    }

    pub fn last_change(&self) -> Instant {
        *self.last_change.lock().expect("it holds only a time")
    }

    async fn watch(&self, rig: &Rig, path: &str, file: fn(&mut Evidence, Change)) {
        let mut changes = rig.api.watch(path).await;
        let (record, last_change) = (self.record(), self.last_change.clone());
        tokio::spawn(async move {
            while let Some(mut seen) = changes.recv().await {
                seen.object["metadata"]["managedFields"].take();
                *last_change.lock().expect("it holds only a time") = seen.at;
                record.edit(|all| file(all, Change { is_gone: seen.is_gone, object: seen.object }));
            }
            record.edit(|all| all.crashes.push("the witness lost its watch".to_owned()));
        });
    }

    async fn listen(&self) {
        let mut messages = self.nats.subscribe("slipway.>").await.expect("a subscription");
        let (record, internal) = (self.record(), self.internal.clone());
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                record.edit(|all| all.largest_message = all.largest_message.max(message.length));
                if message.subject.starts_with(JOB_EVENTS) {
                    record.edit(|all| all.heard.push(public(&message)));
                } else if message.subject.starts_with("slipway.internal.") {
                    internal.lock().expect("it holds only messages").push(message);
                }
            }
        });
    }

    pub async fn replay(&self, random: &mut Rng) -> Option<()> {
        let mut old = random.choose_multiple(self.internal.lock().ok()?.iter().cloned(), 40);
        random.shuffle(&mut old);
        self.nats.publish(old.first()?.subject.clone(), "{ not JSON".into()).await.ok()?;
        for message in old {
            self.nats.publish(message.subject, message.payload).await.ok()?;
        }
        Some(())
    }

    pub fn note_if_crashed(&self, service: &Process) {
        if let Some(status) = service.status() {
            let line = format!("{} ended with {status}\n{}", service.name(), service.log_tail());
            self.record.edit(|all| all.crashes.push(line));
        }
    }

    /// What cannot be read now is left out, which the checker takes for a loss.
    pub async fn gather(&self, rig: &Rig) -> Evidence {
        for service in &rig.services {
            self.note_if_crashed(&*service.lock().await);
        }
        let mut evidence = self.record.edit(|all| all.clone());
        evidence.crashes.dedup();
        evidence.stream = self.read_stream().await.unwrap_or_default();
        evidence.stream.retain(|message| message.subject.starts_with(JOB_EVENTS));
        let queues = rig.api.get(QUEUES).await.unwrap_or_default();
        evidence.queues = queues["items"].as_array().cloned().unwrap_or_default();
        let http = slipway_tests::http();
        for uid in evidence.submitted.keys() {
            let request = http.get(format!("{}/api/v1/jobs/{uid}/events", rig.access.url));
            let page = async { request.bearer_auth(&rig.access.token).send().await?.json().await };
            let page: Value = page.await.unwrap_or_default();
            let events = page["items"].as_array().cloned().unwrap_or_default();
            evidence.history.insert(uid.clone(), events);
        }
        evidence
    }

    async fn read_stream(&self) -> anyhow::Result<Vec<Message>> {
        let stream = jetstream::new(self.nats.clone()).get_stream("SLIPWAY_EVENTS").await?;
        let count = usize::try_from(stream.cached_info().state.messages)?;
        let messages = stream.create_consumer(OrderedConfig::default()).await?.messages().await?;
        let messages = messages.take(count).map_ok(|message| public(&message)).try_collect();
        Ok(tokio::time::timeout(Duration::from_secs(30), messages).await??)
    }
}

fn public(message: &async_nats::Message) -> Message {
    let id = message.headers.as_ref().and_then(|headers| headers.get("Nats-Msg-Id"));
    Message {
        subject: message.subject.to_string(),
        id: id.map(ToString::to_string).unwrap_or_default(),
        body: serde_json::from_slice(&message.payload).unwrap_or_default(),
    }
}
