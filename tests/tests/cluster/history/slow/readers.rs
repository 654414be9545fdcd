//! Readers of the live stream that do not read.

use anyhow::ensure;
use futures::future::join_all;
use slipway_messages::event::Event;
use slipway_tests::processes::peak_mebibytes;
use slipway_tests::{eventually, soon};
use sqlx::PgPool;

use crate::services::rig::{LIFE, Rig, probe};

const READERS: usize = 40;
const EVENTS: usize = 45;
const EVENT_BYTES: usize = 400_000;

/// Checks that every event comes whole, once and in order.
async fn read_all(reply: reqwest::Response) {
    let text = soon("the whole stream", reply.text()).await.unwrap();
    let frames =
        text.split("\n\n").filter_map(|frame| frame.strip_prefix("id: ")?.split_once("\ndata: "));
    let cursors = frames.map(|(cursor, data)| {
        assert_eq!(serde_json::from_str::<Event>(data).unwrap().data.message.len(), EVENT_BYTES);
        cursor.parse::<usize>().unwrap()
    });
    assert_eq!(Vec::from_iter(cursors), Vec::from_iter(1..=EVENTS));
}

#[tokio::test]
async fn they_cost_bounded_memory_hold_up_no_other_and_lose_nothing() {
    let rig = Rig::start().await;
    join_all((0..EVENTS / 3).map(async |_| rig.publish(&rig.job("a", &LIFE)).await)).await;
    rig.published(EVENTS as u64).await;
    // As large as an earlier release made them.
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    let swell = "UPDATE events
                 SET payload = jsonb_set(payload::jsonb, '{data,message}', to_jsonb(repeat('x', $1)))";
    sqlx::query(swell).bind(EVENT_BYTES as i32).execute(&database).await.unwrap();

    let open = async || {
        let request = rig.request(&rig.cluster.access.token, "events?cursor=0&follow=false");
        request.send().await.unwrap().error_for_status().unwrap()
    };
    read_all(open().await).await;
    let before = peak_mebibytes(rig.server.id());
    let mut stalled = Vec::new();
    for _ in 0..READERS {
        stalled.push(open().await);
    }
    read_all(open().await).await;
    read_all(stalled.remove(0)).await;
    let grown = peak_mebibytes(rig.server.id()) - before;
    println!("{READERS} stalled readers: {before:.0} MiB and {grown:.0} more");
    assert!(grown < 128.0, "the server has grown by {grown:.0} MiB");

    drop(stalled);
    eventually("the streams to be let go", async || {
        let (_, metrics) = probe(&rig.server, "/metrics").await?;
        ensure!(metrics.contains("slipway_event_streams 0\n"));
        Ok(())
    })
    .await;
}
