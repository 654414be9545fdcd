//! Watches the cluster and NATS independently of the services, and reads the stream, history, usage
//! and logs at the end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::{self, consumer::pull::OrderedConfig};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use slipway_tests::{Process, Signal};
use sqlx::{Connection, PgConnection};

use crate::evidence::{Change, Evidence, FinalState, Message, ServiceExit, UID, Work, items, text};
use crate::load::jobs::KINDS;
use crate::load::{QUEUED, QUEUES, builds, extreme_tenant, ray};
use crate::system::System;

/// How often a condition on the evidence is polled.
pub const TICK: Duration = Duration::from_millis(100);
/// The public stream holds usage too.
const JOB_EVENTS: &str = "slipway.events.";

/// The evidence so far.
#[derive(Clone, Default)]
pub struct SharedEvidence(Arc<Mutex<Evidence>>);

impl SharedEvidence {
    pub fn edit<T>(&self, change: impl FnOnce(&mut Evidence) -> T) -> T {
        change(&mut self.0.lock())
    }

    pub async fn until(&self, holds: impl Fn(&Evidence) -> bool) {
        while !self.edit(|all| holds(all)) {
            tokio::time::sleep(TICK).await;
        }
    }
}

pub struct Observer {
    pub evidence_log: SharedEvidence,
    last_change: Arc<Mutex<Instant>>,
    nats: async_nats::Client,
    internal: Arc<Mutex<Vec<async_nats::Message>>>,
    watches: Vec<tokio::task::JoinHandle<()>>,
}

impl Observer {
    pub async fn start(system: &System, evidence_log: SharedEvidence) -> Self {
        let options = async_nats::ConnectOptions::new().max_reconnects(None);
        let options = options.reconnect_delay_callback(|_| Duration::from_millis(200));
        let mut observer = Self {
            evidence_log,
            last_change: Arc::new(Mutex::new(Instant::now())),
            nats: options.connect(system.access.nats_urls()).await.expect("NATS is up"),
            internal: Arc::default(),
            watches: Vec::new(),
        };
        observer
            .watch(system, &extreme_tenant::excluded_from("/api/v1/pods"), |all, pod| {
                all.pods.push(pod)
            })
            .await;
        let jobs = KINDS.iter().map(|kind| extreme_tenant::excluded_from(&kind.path(None)));
        let ray_kinds = ["rayservices", "rayjobs"].map(|plural| ray::path(system, plural));
        for path in jobs.chain([builds::path("bentorequests")]).chain(ray_kinds) {
            let store = |all: &mut Evidence, job: Change| {
                all.changes.entry(text(&job.object, UID).to_owned()).or_default().push(job);
            };
            observer.watch(system, &path, store).await;
        }
        let services = format!("/api/v1/namespaces/{}/services", system.ray_namespace);
        for path in [ray::path(system, "rayclusters"), services] {
            observer.watch(system, &path, |all, child| all.ray_children.push(child)).await;
        }
        observer.listen().await;
        observer
    }

    pub fn last_change(&self) -> Instant {
        *self.last_change.lock()
    }

    async fn watch(&mut self, system: &System, path: &str, store: fn(&mut Evidence, Change)) {
        let mut changes = system.api.watch(path).await;
        let evidence_log = self.evidence_log.clone();
        let last_change = self.last_change.clone();
        self.watches.push(tokio::spawn(async move {
            while let Some(mut event) = changes.recv().await {
                event.object["metadata"]["managedFields"].take();
                *last_change.lock() = event.at;
                let at = Timestamp::now();
                let object = event.object.into();
                evidence_log.edit(|all| store(all, Change { at, is_gone: event.is_gone, object }));
            }
        }));
    }

    async fn listen(&self) {
        let mut messages = self.nats.subscribe("slipway.>").await.expect("a subscription");
        let evidence_log = self.evidence_log.clone();
        let internal = self.internal.clone();
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let size = (message.subject.to_string(), message.payload.len());
                evidence_log.edit(|all| all.traffic.push(size));
                if message.subject.starts_with(JOB_EVENTS) {
                    evidence_log.edit(|all| all.published_events.push(public_event(&message)));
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

    /// Stops the service, and records whether the signal ended it or it had already exited.
    pub async fn stop(&self, service: &Process, signal: Signal) {
        let exit = match exit_of(service) {
            Some(exit) => exit,
            None => {
                let status = service.stop(signal).await.to_string();
                ServiceExit {
                    service: service.name().to_owned(),
                    status,
                    signal: Some(signal.as_raw()),
                }
            }
        };
        self.evidence_log.edit(|all| all.exits.push(exit));
    }

    /// Anything that cannot be read now is left out, and the checker reports it as lost.
    pub async fn gather(&self, system: &System) -> Evidence {
        assert!(self.watches.iter().all(|it| !it.is_finished()), "the observer has lost a watch");
        let mut evidence = self.evidence_log.edit(|all| all.clone());
        let mut end = FinalState { entrypoints: system.ray.runs(), ..FinalState::default() };
        for service in &system.services {
            let service = service.lock().await;
            evidence.exits.extend(exit_of(&service));
            let log = std::fs::read(service.log()).expect("a service has a log");
            end.logs.insert(service.name().to_owned(), String::from_utf8_lossy(&log).into_owned());
        }
        end.stream = self.read_stream().await.unwrap_or_default();
        end.stream.retain(|message| message.subject.starts_with(JOB_EVENTS));
        for name in QUEUED {
            end.queues.extend(system.api.get(&format!("{QUEUES}/{name}")).await);
        }
        end.usage = read_usage(system).await.unwrap_or_default().into_iter().collect();
        end.usage_read_at = Timestamp::now();
        let bentos = system.api.get(&builds::path("bentoes")).await.unwrap_or_default();
        end.bentos = items(&bentos["items"]).to_vec();
        let http = slipway_tests::http();
        for (uid, job) in &evidence.submitted {
            let request = http.get(format!("{}/api/v1/jobs/{uid}/events", system.access.url));
            let page =
                async { request.bearer_auth(&system.access.token).send().await?.json().await };
            let page: Value = page.await.unwrap_or_default();
            end.history
                .insert(uid.clone(), items(&page["items"]).iter().cloned().map(Arc::new).collect());

            let latest = evidence.changes_of(uid).last().filter(|_| matches!(job.work, Work::Ray));
            if let Some(service) = latest.filter(|it| it.record()["phase"] == "Running") {
                let cluster = text(&service.object, "/status/activeServiceStatus/rayClusterName");
                end.applications
                    .extend(system.ray.received(cluster).pop().map(|it| (cluster.into(), it)));
            }
        }
        Evidence { end, ..evidence }
    }

    async fn read_stream(&self) -> anyhow::Result<Vec<Message>> {
        let stream = jetstream::new(self.nats.clone()).get_stream("SLIPWAY_EVENTS").await?;
        let count = usize::try_from(stream.cached_info().state.messages)?;
        let messages = stream.create_consumer(OrderedConfig::default()).await?.messages().await?;
        let messages = messages.take(count).map_ok(|message| public_event(&message)).try_collect();
        Ok(tokio::time::timeout(Duration::from_secs(30), messages).await??)
    }
}

async fn read_usage(system: &System) -> sqlx::Result<Vec<(String, f64)>> {
    let mut database = PgConnection::connect(&system.access.database_url).await?;
    let by_pod = "SELECT pod_uid, sum(seconds) FROM slipway_usage GROUP BY pod_uid";
    sqlx::query_as(by_pod).fetch_all(&mut database).await
}

fn exit_of(service: &Process) -> Option<ServiceExit> {
    let status = service.status()?.to_string();
    Some(ServiceExit { service: service.name().to_owned(), status, signal: None })
}

fn public_event(message: &async_nats::Message) -> Message {
    let id = message.headers.as_ref().and_then(|headers| headers.get("Nats-Msg-Id"));
    Message {
        subject: message.subject.to_string(),
        id: id.map(ToString::to_string).unwrap_or_default(),
        body: Arc::new(serde_json::from_slice(&message.payload).unwrap_or_default()),
    }
}
