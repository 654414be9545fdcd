//! Three NATS servers, and a change of release.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::ensure;
use async_nats::jetstream::{Context, consumer::pull};
use futures::StreamExt;
use slipway_messages::event::STREAM;
use slipway_runtime::bus::{INTERNAL_STREAM, PARKED_STREAM};
use slipway_tests::{Nats, Options, Private, Shape, Signal, Store, eventually, options};
use sqlx::PgPool;

use super::{jetstream, sent, streamed, streamed_ids};
use crate::services::rig::{LIFE, Rig};

async fn three_servers(nats: Nats) -> Private {
    Private::start_with(Options { nats, nats_servers: 3, ..options(Shape::ApiOnly) }).await
}

async fn all_replicas_are_current(jetstream: &Context) -> anyhow::Result<()> {
    for name in [STREAM, INTERNAL_STREAM, PARKED_STREAM] {
        let peers = jetstream.get_stream(name).await?.cached_info().cluster.clone();
        let followers = peers.iter().filter(|it| it.leader.is_some()).flat_map(|it| &it.replicas);
        ensure!(followers.filter(|it| it.current).count() == 2, "{name}: {peers:?}");
    }
    Ok(())
}

#[tokio::test]
async fn no_event_is_lost_while_leaders_change() {
    change_leaders_under_load(Nats::CURRENT).await;
}

#[tokio::test]
async fn no_event_is_lost_while_leaders_change_on_2_10() {
    change_leaders_under_load(Nats::V2_10).await;
}

async fn change_leaders_under_load(release: Nats) {
    const ROUNDS: usize = 8;
    const JOBS: usize = 10;
    const BURST: usize = 2500;
    const ADD_BURST: &str = "INSERT INTO events (cluster, id, subject, payload)
         SELECT 'default', $1 || '-' || n, 'slipway.usage.v1.' || $1,
                json_build_object('id', $1 || '-' || n)::text
         FROM generate_series(1, $2) AS n";
    let mut rig = Rig::on(three_servers(release).await).await;
    let _second = rig.cluster.serve("status", &[]).await;
    let access = rig.cluster.access.clone();
    let database = PgPool::connect(&access.database_url).await.unwrap();
    let listener = async_nats::connect(access.nats_urls()).await.unwrap();
    let (jetstream, mut stored) = (jetstream(&rig.cluster).await, Vec::new());

    for round in 0..ROUNDS {
        // Two servers elect a leader only if the one that crashed before has caught up.
        eventually("every replica", async || all_replicas_are_current(&jetstream).await).await;
        let leader = eventually("a leader", async || access.stream_leader(STREAM).await).await;
        let mut burst = listener.subscribe("slipway.usage.v1.>").await.unwrap();
        let add = sqlx::query(ADD_BURST).bind(round.to_string()).bind(BURST as i32);
        add.execute(&database).await.unwrap();
        let reports = async {
            for n in 0..JOBS {
                rig.publish(&rig.job(&format!("job-{round}-{n}"), &LIFE)).await;
            }
        };
        // The fault comes while events are on their way. A listener that reconnects may miss them.
        let under_way = tokio::time::timeout(Duration::from_secs(20), burst.next());
        if round % 4 == 1 {
            let _ = tokio::join!(reports, under_way);
            rig.cluster.sandbox.stop_nats_server(leader, Signal::KILL).await;
            rig.cluster.sandbox.start_nats_server(leader).await.unwrap();
        } else {
            let step_down = async {
                let _ = under_way.await;
                for (stream, consumer) in
                    [(STREAM, None), (INTERNAL_STREAM, None), (INTERNAL_STREAM, Some("status"))]
                {
                    eventually("a step down", async || access.step_down(stream, consumer).await)
                        .await;
                }
            };
            tokio::join!(reports, step_down);
        }
        stored = sent(&database, (round + 1) * (BURST + JOBS * LIFE.len())).await;
    }

    let streamed = streamed_ids(&rig.cluster).await;
    let held = HashSet::<_>::from_iter(&streamed);
    let lost = stored.iter().filter(|id| !held.contains(id)).count();
    assert_eq!(lost, 0, "{lost} of {} events are lost", stored.len());
    assert!(streamed == stored, "the events are out of order");
}

#[tokio::test]
async fn services_that_start_with_the_servers_make_their_streams_and_consumers() {
    for release in [Nats::CURRENT, Nats::V2_10] {
        let mut cluster = three_servers(release).await;
        for _ in 0..2 {
            cluster.sandbox.stop_store(Store::Nats).await;
            let names = ["status", "status", "status", "admission", "notifier", "server"];
            let services = names.map(|name| cluster.sandbox.serve(name, &[]).unwrap());
            cluster.sandbox.wipe_jetstream().await.unwrap();
            let jetstream = jetstream(&cluster).await;
            eventually("three replicas of each stream, and both consumers", async || {
                all_replicas_are_current(&jetstream).await?;
                let internal = jetstream.get_stream(INTERNAL_STREAM).await?;
                for name in ["status", "admission"] {
                    ensure!(internal.consumer_info(name).await?.num_waiting > 0, "{name} is idle");
                }
                Ok(())
            })
            .await;
            for service in &services {
                service.ready().await.unwrap();
            }
            futures::future::join_all(services.iter().map(|it| it.stop(Signal::TERM))).await;
        }
    }
}

/// Waits until a consumer's place is on disk. NATS 2.9 and 2.10 write it in the background, and
/// leave the file empty if they are stopped in the middle of that.
async fn written(cluster: &Private, consumer: &str, acknowledged: u8, delivered: u8) {
    let file = format!("private/nats/0/jetstream/$G/streams/{STREAM}/obs/{consumer}/o.dat");
    // After a header of two bytes, each as the consumer counts and as the stream does.
    let place = [acknowledged, acknowledged, delivered, delivered];
    eventually("the consumer's place on disk", async || {
        let state = std::fs::read(cluster.access.dir.join(&file))?;
        ensure!(state.get(2..6) == Some(&place), "{state:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn what_an_earlier_release_of_nats_has_stored_opens_whole() {
    for nats in [Nats::V2_9, Nats::V2_10] {
        let cluster = Private::start_with(Options { nats, ..options(Shape::ApiOnly) }).await;
        let mut rig = Rig::on(cluster).await;
        rig.store(&rig.job("a", &LIFE)).await;
        rig.published(3).await;
        let before = streamed(&rig.cluster).await;
        let stream = rig.jetstream().await.get_stream(STREAM).await.unwrap();
        let durable = pull::Config { durable_name: Some("mine".into()), ..Default::default() };
        let consumer = stream.create_consumer(durable).await.unwrap();
        let mut first = consumer.batch().max_messages(1).messages().await.unwrap();
        let first = first.next().await.unwrap().unwrap();
        written(&rig.cluster, "mine", 0, 1).await;
        first.double_ack().await.unwrap();
        written(&rig.cluster, "mine", 1, 1).await;
        // So that nothing mends the stream, and a report waits in the old release's files.
        rig.status.stop(Signal::TERM).await;
        rig.publish(&rig.job("b", &LIFE)).await;

        rig.cluster.sandbox.replace_nats(Nats::CURRENT).await.unwrap();
        assert_eq!(streamed(&rig.cluster).await, before);
        let stream = rig.jetstream().await.get_stream(STREAM).await.unwrap();
        let mine = stream.consumer_info("mine").await.unwrap();
        assert_eq!((mine.ack_floor.stream_sequence, mine.num_pending), (1, 2));
        let _status = rig.cluster.serve("status", &[]).await;
        let jobs = rig.published(6).await.into_iter().map(|event| event.data.name);
        assert_eq!(jobs.collect::<String>(), "aaabbb");
    }
}
