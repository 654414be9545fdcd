//! NATS and Postgres as teams run them, and what is stored in them that cannot be used.

mod nats;
mod postgres;
mod set_aside;

use anyhow::ensure;
use async_nats::jetstream::{self, consumer::pull::OrderedConfig};
use futures::StreamExt;
use slipway_messages::event::STREAM;
use slipway_tests::{Cluster, Service, eventually, soon};
use sqlx::PgPool;

use super::rig::probe;

/// Waits until the outbox holds `count` events and has sent them all. Returns their ids in order.
async fn sent(database: &PgPool, count: usize) -> Vec<String> {
    eventually("the outbox to be sent", async || {
        let sql = "SELECT numbered, published FROM outbox";
        let outbox: (i64, i64) = sqlx::query_as(sql).fetch_one(database).await?;
        ensure!(outbox == (count as i64, count as i64), "{outbox:?} of {count}");
        Ok(())
    })
    .await;
    sqlx::query_scalar("SELECT id FROM events ORDER BY cursor").fetch_all(database).await.unwrap()
}

async fn jetstream(cluster: &Cluster) -> jetstream::Context {
    let urls = cluster.access.nats_urls();
    jetstream::new(eventually("NATS", async || Ok(async_nats::connect(&urls).await?)).await)
}

/// All that the public stream holds. Each has its id as a header too.
async fn streamed(cluster: &Cluster) -> Vec<serde_json::Value> {
    let jetstream = jetstream(cluster).await;
    let consumer = eventually("the public stream", async || {
        Ok(jetstream.get_stream(STREAM).await?.create_consumer(OrderedConfig::default()).await?)
    })
    .await;
    let (mut messages, mut events) = (consumer.messages().await.unwrap(), Vec::new());
    loop {
        let Ok(message) = soon("the next event", messages.next()).await.unwrap() else { continue };
        let event: serde_json::Value = serde_json::from_slice(&message.payload).unwrap();
        let header = |name| message.headers.as_ref().unwrap().get(name).map(ToString::to_string);
        assert_eq!(header("Nats-Msg-Id").as_deref(), event["id"].as_str());
        events.push(event);
        if message.info().unwrap().pending == 0 {
            return events;
        }
    }
}

/// The ids of [`streamed`], as a consumer that drops repeats sees them.
async fn streamed_ids(cluster: &Cluster) -> Vec<String> {
    let (events, mut seen) = (streamed(cluster).await, std::collections::HashSet::new());
    let ids = events.iter().map(|event| event["id"].as_str().unwrap().to_owned());
    ids.filter(|id| seen.insert(id.clone())).collect()
}

/// Waits until one of a process's own routes has this status, and this text in its body.
async fn answers(service: &Service, path: &str, status: u16, text: &str) {
    eventually(&format!("{path} to say {text:?}"), async || {
        let answer = probe(service, path).await?;
        ensure!(answer.0 == status && answer.1.contains(text), "{answer:?}");
        Ok(())
    })
    .await;
}

async fn logs(service: &Service, text: &str) {
    eventually(&format!("{} to log {text:?}", service.name()), async || {
        ensure!(std::fs::read_to_string(service.log())?.contains(text), "{}", service.log_tail());
        Ok(())
    })
    .await;
}

async fn execute(database: &PgPool, sql: &'static str) {
    sqlx::raw_sql(sql).execute(database).await.unwrap();
}
