//! Watches the cluster and the bus for itself, and reads the stream, history and logs at the end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::{self, consumer::pull::OrderedConfig};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use slipway_tests::{Process, Signal};

use crate::evidence::{Change, End, Evidence, Exit, Message, UID, Work, items, text};
use crate::load::jobs::KINDS;
use crate::load::{QUEUED, QUEUES, builds, ray, stranger};
use crate::rig::Rig;

/// How often a condition on the evidence is looked at.
pub const TICK: Duration = Duration::from_millis(100);
/// The public stream holds usage too.
const JOB_EVENTS: &str = "slipway.events.";

/// The evidence so far.
#[derive(Clone, Default)]
pub struct Record(Arc<Mutex<Evidence>>);

impl Record {
    pub fn edit<T>(&self, change: impl FnOnce(&mut Evidence) -> T) -> T {
        change(&mut self.0.lock())
    }

    pub async fn until(&self, holds: impl Fn(&Evidence) -> bool) {
        while !self.edit(|all| holds(all)) {
            tokio::time::sleep(TICK).await;
        }
    }
}

pub struct Witness {
    pub record: Record,
    last_change: Arc<Mutex<Instant>>,
    nats: async_nats::Client,
    internal: Arc<Mutex<Vec<async_nats::Message>>>,
    watches: Vec<tokio::task::JoinHandle<()>>,
}

impl Witness {
    pub async fn start(rig: &Rig, record: Record) -> Self {
        let options = async_nats::ConnectOptions::new().max_reconnects(None);
        let options = options.reconnect_delay_callback(|_| Duration::from_millis(200));
        let mut witness = Self {
            record,
            last_change: Arc::new(Mutex::new(Instant::now())),
            nats: options.connect(rig.access.nats_urls()).await.expect("NATS is up"),
            internal: Arc::default(),
            watches: Vec::new(),
        };
        witness
            .watch(rig, &stranger::left_out_of("/api/v1/pods"), |all, pod| all.pods.push(pod))
            .await;
        let jobs = KINDS.iter().map(|kind| stranger::left_out_of(&kind.path(None)));
        for path in jobs.chain([builds::path("bentorequests"), ray::path(rig, "rayservices")]) {
            let file = |all: &mut Evidence, job: Change| {
                all.changes.entry(text(&job.object, UID).to_owned()).or_default().push(job);
            };
            witness.watch(rig, &path, file).await;
        }
        let services = format!("/api/v1/namespaces/{}/services", rig.ray_namespace);
        for path in [ray::path(rig, "rayclusters"), services] {
            witness.watch(rig, &path, |all, child| all.ray_children.push(child)).await;
        }
        witness.listen().await;
        witness
    }

    pub fn last_change(&self) -> Instant {
        *self.last_change.lock()
    }

    async fn watch(&mut self, rig: &Rig, path: &str, file: fn(&mut Evidence, Change)) {
        let mut changes = rig.api.watch(path).await;
        let (record, last_change) = (self.record.clone(), self.last_change.clone());
        self.watches.push(tokio::spawn(async move {
            while let Some(mut seen) = changes.recv().await {
                seen.object["metadata"]["managedFields"].take();
                *last_change.lock() = seen.at;
                let (at, object) = (Timestamp::now(), seen.object.into());
                record.edit(|all| file(all, Change { at, is_gone: seen.is_gone, object }));
            }
        }));
    }

    async fn listen(&self) {
        let mut messages = self.nats.subscribe("slipway.>").await.expect("a subscription");
        let (record, internal) = (self.record.clone(), self.internal.clone());
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let size = (message.subject.to_string(), message.payload.len());
                record.edit(|all| all.traffic.push(size));
                if message.subject.starts_with(JOB_EVENTS) {
                    record.edit(|all| all.heard.push(public(&message)));
                } else if message.subject.starts_with("slipway.internal.") {
                    internal.lock().push(message);
                }
            }
        });
    }

    pub async fn replay(&self, random: &mut Rng) -> Option<()> {
        let mut old = random.choose_multiple(self.internal.lock().iter().cloned(), 40);
        random.shuffle(&mut old);
        self.nats.publish(old.first()?.subject.clone(), "{ not JSON".into()).await.ok()?;
        for message in old {
            self.nats.publish(message.subject, message.payload).await.ok()?;
        }
        Some(())
    }

    /// Stops the service, and notes how it ended: by that signal, or by itself before.
    pub async fn stop(&self, service: &Process, signal: Signal) {
        let exit = match exit_of(service) {
            Some(exit) => exit,
            None => {
                let status = service.stop(signal).await.to_string();
                Exit { service: service.name().to_owned(), status, signal: Some(signal.as_raw()) }
            }
        };
        self.record.edit(|all| all.exits.push(exit));
    }

    /// What cannot be read now is left out, which the checker takes for a loss.
    pub async fn gather(&self, rig: &Rig) -> Evidence {
        assert!(self.watches.iter().all(|it| !it.is_finished()), "the witness has lost a watch");
        let (mut evidence, mut end) = (self.record.edit(|all| all.clone()), End::default());
        for service in &rig.services {
            let service = service.lock().await;
            evidence.exits.extend(exit_of(&service));
            let log = std::fs::read(service.log()).expect("a service has a log");
            end.logs.insert(service.name().to_owned(), String::from_utf8_lossy(&log).into_owned());
        }
        end.stream = self.read_stream().await.unwrap_or_default();
        end.stream.retain(|message| message.subject.starts_with(JOB_EVENTS));
        for name in QUEUED {
            end.queues.extend(rig.api.get(&format!("{QUEUES}/{name}")).await);
        }
        let bentos = rig.api.get(&builds::path("bentoes")).await.unwrap_or_default();
        end.bentos = items(&bentos["items"]).to_vec();
        let http = slipway_tests::http();
        for (uid, job) in &evidence.submitted {
            let request = http.get(format!("{}/api/v1/jobs/{uid}/events", rig.access.url));
            let page = async { request.bearer_auth(&rig.access.token).send().await?.json().await };
            let page: Value = page.await.unwrap_or_default();
            end.history
                .insert(uid.clone(), items(&page["items"]).iter().cloned().map(Arc::new).collect());

            let latest = evidence.changes_of(uid).last().filter(|_| matches!(job.work, Work::Ray));
            if let Some(service) = latest.filter(|it| it.record()["phase"] == "Running") {
                let cluster = text(&service.object, "/status/activeServiceStatus/rayClusterName");
                end.applications
                    .extend(rig.ray.received(cluster).pop().map(|it| (cluster.into(), it)));
            }
        }
        Evidence { end, ..evidence }
    }

    async fn read_stream(&self) -> anyhow::Result<Vec<Message>> {
        let stream = jetstream::new(self.nats.clone()).get_stream("SLIPWAY_EVENTS").await?;
        let count = usize::try_from(stream.cached_info().state.messages)?;
        let messages = stream.create_consumer(OrderedConfig::default()).await?.messages().await?;
        let messages = messages.take(count).map_ok(|message| public(&message)).try_collect();
        Ok(tokio::time::timeout(Duration::from_secs(30), messages).await??)
    }
}

fn exit_of(service: &Process) -> Option<Exit> {
    let status = service.status()?.to_string();
    Some(Exit { service: service.name().to_owned(), status, signal: None })
}

fn public(message: &async_nats::Message) -> Message {
    let id = message.headers.as_ref().and_then(|headers| headers.get("Nats-Msg-Id"));
    Message {
        subject: message.subject.to_string(),
        id: id.map(ToString::to_string).unwrap_or_default(),
        body: Arc::new(serde_json::from_slice(&message.payload).unwrap_or_default()),
    }
}
