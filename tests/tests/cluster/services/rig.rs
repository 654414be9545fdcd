//! A sandbox with the status service and the server, and the means to talk to them.

use anyhow::ensure;
use async_nats::jetstream;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use slipway_messages::event::{Event, STREAM};
use slipway_messages::internal::{Identity, Inventory, Report, Scope, Stored};
use slipway_messages::rest::{Job, Page};
use slipway_resources::lifecycle::{EventName, Transition};
use slipway_runtime::{Bus, Context, Settings};
use slipway_store::Store;
pub use slipway_tests::http;
use slipway_tests::{Cluster, Private, Service, Shape, eventually};
use sqlx::PgPool;

pub const LIFE: [EventName; 3] = [EventName::Created, EventName::Running, EventName::Succeeded];

pub struct Rig {
    pub cluster: Private,
    pub status: Service,
    pub server: Service,
    pub bus: Bus,
    /// What the jobs in the rig's namespace have in common.
    object: Identity,
}

impl Rig {
    pub async fn start() -> Self {
        Self::on(Private::start(Shape::ApiOnly).await).await
    }

    pub async fn on(cluster: Private) -> Self {
        // At the same time, so that they race to migrate.
        let (status, server) =
            tokio::join!(cluster.serve("status", &[]), cluster.serve("server", &[]));
        let bus = context(&cluster, &[]).await.bus().clone();
        let object = object_in(&cluster).await;
        Self { cluster, status, server, bus, object }
    }

    /// The report of a new job that has taken these steps.
    pub fn job(&self, name: &str, steps: &[EventName]) -> Report {
        new_job(&self.object, name, steps)
    }

    pub async fn publish(&self, message: &impl slipway_messages::Message) {
        eventually("NATS to take a message", async || Ok(self.bus.publish(message).await?)).await;
    }

    /// Publishes a report, and waits until history has it.
    pub async fn store(&self, report: &Report) -> Stored {
        let mut answers = self.bus.subscribe::<Stored>().await.unwrap();
        self.publish(report).await;
        eventually("history to confirm", async || {
            let stored = answers.next().await.unwrap();
            ensure!(stored.uid == report.object.uid && stored.version.is_some());
            Ok(stored)
        })
        .await
    }

    pub fn request(&self, token: &str, path: &str) -> reqwest::RequestBuilder {
        http().get(format!("{}/api/v1/{path}", self.server.url)).bearer_auth(token)
    }

    /// The status and the body of the reply to a caller.
    pub async fn ask(&self, token: &str, path: &str) -> (u16, Value) {
        let reply = self.request(token, path).send().await.unwrap();
        let status = reply.status().as_u16();
        let wanted = if status == 200 { "application/json" } else { "application/problem+json" };
        assert_eq!(reply.headers()["content-type"], wanted);
        (status, reply.json().await.unwrap())
    }

    /// Reads as an administrator.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> T {
        let (status, body) = self.ask(&self.cluster.access.token, path).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_value(body).unwrap()
    }

    pub async fn job_names(&self, query: &str) -> Vec<String> {
        let page: Page<Job> = self.get(&format!("jobs?{query}")).await;
        page.items.into_iter().map(|job| job.name).collect()
    }

    pub async fn history(&self, report: &Report) -> Vec<Event> {
        self.get::<Page<Event>>(&format!("jobs/{}/events", report.object.uid)).await.items
    }

    /// History as its services see it, and its tables.
    pub async fn database(&self) -> (Store, PgPool) {
        let url = &self.cluster.access.database_url;
        let settings = slipway_store::Settings { database_url: url.parse().unwrap() };
        (Store::open(&settings, "default").unwrap(), PgPool::connect(url).await.unwrap())
    }

    /// Waits until every event is published, since no job can be pruned or erased before.
    pub async fn drain_outbox(&self, database: &PgPool) {
        let sql = "SELECT count(*) = (SELECT count(*) FROM events)
                   FROM events JOIN outbox USING (cluster) WHERE cursor <= published";
        eventually("the outbox to drain", async || {
            ensure!(sqlx::query_scalar::<_, bool>(sql).fetch_one(database).await?);
            Ok(())
        })
        .await;
    }

    pub async fn jetstream(&self) -> jetstream::Context {
        jetstream::new(async_nats::connect(self.cluster.access.nats_urls()).await.unwrap())
    }

    /// Waits for the public stream to hold `count` events, and returns all that it holds.
    pub async fn published(&self, count: u64) -> Vec<Event> {
        let jetstream = self.jetstream().await;
        let stream = eventually("the events to be published", async || {
            let stream = jetstream.get_stream(STREAM).await?;
            let held = stream.cached_info().state.messages;
            ensure!(held >= count, "the stream holds {held}");
            Ok(stream)
        })
        .await;
        let mut events = Vec::new();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            let message = stream.get_raw_message(sequence).await.unwrap();
            let event: Event = serde_json::from_slice(&message.payload).unwrap();
            assert_eq!(message.headers.get("Nats-Msg-Id").unwrap().as_str(), event.id);
            assert_eq!(message.subject.as_str(), slipway_messages::Message::subject(&event));
            events.push(event);
        }
        events
    }
}

/// A service's context inside the test's own process.
pub async fn context(cluster: &Cluster, flags: &[&str]) -> Context {
    #[derive(clap::Parser)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }
    let replicas = format!("--nats-replicas={}", cluster.access.nats_urls().len());
    let words = [&["test", "--nats-url", &cluster.access.nats_url, &replicas], flags].concat();
    Context::new("test", <Flags as clap::Parser>::parse_from(words).settings).await.unwrap()
}

pub async fn object_in(cluster: &Cluster) -> Identity {
    let namespace = cluster.get(&format!("namespace/{}", cluster.namespace)).await.unwrap();
    Identity {
        cluster: "default".into(),
        namespace: cluster.namespace.clone(),
        namespace_uid: namespace["metadata"]["uid"].as_str().unwrap().into(),
        api_version: "kubeflow.org/v1".into(),
        kind: "PyTorchJob".into(),
        ..Identity::default()
    }
}

pub fn new_job(like: &Identity, name: &str, steps: &[EventName]) -> Report {
    let uid = uuid::Uuid::new_v4().to_string();
    let object = Identity { uid, name: name.into(), ..like.clone() };
    then(&Report { object, created_at: jiff::Timestamp::now(), ..Report::default() }, steps)
}

/// The report that follows `report`, after some more steps.
pub fn then(report: &Report, steps: &[EventName]) -> Report {
    let mut next = report.clone();
    for &event in steps {
        next.version += 1;
        next.phase = event.as_str().parse().unwrap_or_default();
        next.transitions.push(Transition {
            number: next.transitions.len() as u32 + 1,
            event,
            phase: next.phase,
            reason: String::new(),
            message: String::new(),
            time: jiff::Timestamp::now(),
        });
    }
    next
}

/// Says that no PyTorchJob existed at this version.
pub fn empty_inventory(version: u64) -> Inventory {
    Inventory {
        cluster: "default".into(),
        api_version: "kubeflow.org/v1".into(),
        kind: "PyTorchJob".into(),
        scope: Some(Scope::Cluster),
        version,
        time: jiff::Timestamp::now(),
        after: None,
        through: None,
        uids: Vec::new(),
    }
}

pub fn names(events: &[Event]) -> Vec<&str> {
    events.iter().map(Event::name).collect()
}

/// The status and the text of one of a process's own routes.
pub async fn probe(service: &Service, path: &str) -> anyhow::Result<(u16, String)> {
    let reply = http().get(format!("{}{path}", service.url)).send().await?;
    Ok((reply.status().as_u16(), reply.text().await?))
}
