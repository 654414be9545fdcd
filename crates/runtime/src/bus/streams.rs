//! The streams, and the task that recreates them when they are missing.

use std::{sync::atomic::Ordering, time::Duration};

use async_nats::jetstream::{context::CreateStreamError, stream::Config};
use slipway_messages::Message;
use slipway_messages::event::{self, Event};
use slipway_messages::internal::{CodePart, Inventory, LogTail, Manifest, Report};
use slipway_messages::nodes::NODE_SUBJECTS;
use slipway_messages::queues::{BUDGET_SUBJECTS, USAGE_SUBJECTS};

use super::{Bus, Shared, dead_letter::PARKED_PREFIX};

/// Holds reports, manifests, log tails, code parts and inventories.
pub const INTERNAL_STREAM: &str = "SLIPWAY_INTERNAL";
/// Holds the messages that could not be read, for an operator to look at.
pub const PARKED_STREAM: &str = "SLIPWAY_PARKED";
/// How long a new stream of public events keeps them.
pub const EVENT_RETENTION: Duration = Duration::from_hours(7 * 24);

const MIB: i64 = 1 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Limits how often a burst of failed calls can trigger a check.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(250);

fn desired() -> [Config; 3] {
    let stream = |name: &str, subjects: &[&str], max_age, max_bytes| Config {
        name: name.to_owned(),
        subjects: subjects.iter().map(|&subject| subject.to_owned()).collect(),
        max_age,
        max_bytes,
        ..Config::default()
    };
    // No cap per subject: the attempts of a large job come in several reports of one version.
    let internal = [
        Report::SUBJECTS,
        Manifest::SUBJECTS,
        LogTail::SUBJECTS,
        Inventory::SUBJECTS,
        CodePart::SUBJECTS,
    ];
    let public = [Event::SUBJECTS, BUDGET_SUBJECTS, USAGE_SUBJECTS, NODE_SUBJECTS];
    [
        stream(INTERNAL_STREAM, &internal, Duration::from_hours(24), 1024 * MIB),
        stream(event::STREAM, &public, EVENT_RETENTION, 1024 * MIB),
        stream(PARKED_STREAM, &[&format!("{PARKED_PREFIX}.*")], EVENT_RETENTION, 64 * MIB),
    ]
}

/// Creates the missing streams, and returns each stream's creation time. An existing stream keeps
/// the limits that its operator set.
async fn ensure(shared: &Shared) -> Result<Vec<i128>, CreateStreamError> {
    let mut created = Vec::new();
    for mut config in desired() {
        config.num_replicas = shared.replicas;
        let jetstream = &shared.account(&config.subjects[0]).jetstream;
        let stream = jetstream.get_or_create_stream(&config).await?;
        let info = stream.cached_info();
        created.push(info.created.unix_timestamp_nanos());
        let mut present = info.config.clone();
        present.subjects.extend(
            config.subjects.into_iter().filter(|subject| !info.config.subjects.contains(subject)),
        );
        if present != info.config {
            jetstream.update_stream(present).await?;
        }
    }
    Ok(created)
}

/// NATS reports a deletion before it has removed the files. A stream or consumer that is recreated
/// meanwhile loses its files too, and then stores nothing.
pub(super) async fn wait_for_deletion() {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(750..1500))).await;
}

pub(super) async fn maintain(bus: Bus) {
    let shared = &*bus.0;
    let state = &shared.state;
    // A changed creation time shows that a stream was recreated, perhaps by another process.
    let mut known_created = Vec::new();
    loop {
        let _ = tokio::time::timeout(CHECK_INTERVAL, state.check_streams.notified()).await;
        if !shared.is_connected() {
            continue;
        }
        let reconnected = state.reconnected.swap(false, Ordering::SeqCst);
        if !reconnected && state.outage().is_none() {
            wait_for_deletion().await;
        }
        match ensure(shared).await {
            Ok(created) => {
                if state.mark_up() || reconnected || created != known_created {
                    tracing::info!(url = %shared.url, "NATS and its streams are ready");
                    known_created = created;
                    shared.restored.send_replace(());
                }
            }
            Err(error) => {
                state.mark_down(&shared.url, format!("cannot make the streams: {error}"));
                state.check_streams.notify_one();
            }
        }
        tokio::time::sleep(MIN_CHECK_INTERVAL).await;
    }
}
