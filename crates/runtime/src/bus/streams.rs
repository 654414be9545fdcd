//! The streams, and the task that makes them again when they are missing.

use std::{sync::atomic::Ordering, time::Duration};

use async_nats::jetstream::{context::CreateStreamError, stream::Config};
use slipway_messages::Message;
use slipway_messages::event::{self, Event};
use slipway_messages::internal::{LogTail, Manifest, Report, RollCall};
use slipway_messages::queues::{BUDGET_SUBJECTS, USAGE_SUBJECTS};

use super::{Bus, Shared, parking::PARKED_PREFIX};

/// Holds reports, manifests, log tails and roll calls.
pub const INTERNAL_STREAM: &str = "SLIPWAY_INTERNAL";
/// Holds the messages that could not be read, for an operator to look at.
pub const PARKED_STREAM: &str = "SLIPWAY_PARKED";
/// How long a new stream of public events keeps them.
pub const EVENT_RETENTION: Duration = Duration::from_hours(7 * 24);

const MIB: i64 = 1 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A burst of failed calls causes no more checks than this.
const CHECK_PAUSE: Duration = Duration::from_millis(250);

fn wanted() -> [Config; 3] {
    let stream = |name: &str, subjects: &[&str], max_age, max_bytes| Config {
        name: name.to_owned(),
        subjects: subjects.iter().map(|&subject| subject.to_owned()).collect(),
        max_age,
        max_bytes,
        ..Config::default()
    };
    // No cap per subject: the attempts of a large job come in several reports of one version.
    let internal = [Report::SUBJECTS, Manifest::SUBJECTS, LogTail::SUBJECTS, RollCall::SUBJECTS];
    let public = [Event::SUBJECTS, BUDGET_SUBJECTS, USAGE_SUBJECTS];
    [
        stream(INTERNAL_STREAM, &internal, Duration::from_hours(24), 1024 * MIB),
        stream(event::STREAM, &public, EVENT_RETENTION, 1024 * MIB),
        stream(PARKED_STREAM, &[&format!("{PARKED_PREFIX}.*")], EVENT_RETENTION, 64 * MIB),
    ]
}

/// Makes the streams that are missing, and returns when each was made. The limits of an existing
/// stream are left as its operator set them.
async fn ensure(shared: &Shared) -> Result<Vec<i128>, CreateStreamError> {
    let mut births = Vec::new();
    for mut config in wanted() {
        config.num_replicas = shared.replicas;
        let jetstream = &shared.account(&config.subjects[0]).jetstream;
        let stream = jetstream.get_or_create_stream(&config).await?;
        let info = stream.cached_info();
        births.push(info.created.unix_timestamp_nanos());
        let mut present = info.config.clone();
        present.subjects.extend(
            config.subjects.into_iter().filter(|subject| !info.config.subjects.contains(subject)),
        );
        if present != info.config {
            jetstream.update_stream(present).await?;
        }
    }
    Ok(births)
}

/// NATS tells of a deletion before it has removed the files. What is made again meanwhile loses its
/// own files with them, and then stores nothing.
pub(super) async fn let_deletion_end() {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(750..1500))).await;
}

pub(super) async fn keep(bus: Bus) {
    let shared = &*bus.0;
    let link = &shared.link;
    // Another process may be the one that makes a stream anew; its time of birth tells us.
    let mut known_births = Vec::new();
    loop {
        let _ = tokio::time::timeout(CHECK_EVERY, link.wake.notified()).await;
        if !shared.is_connected() {
            continue;
        }
        let reconnected = link.reconnected.swap(false, Ordering::SeqCst);
        if !reconnected && link.trouble().is_none() {
            let_deletion_end().await;
        }
        match ensure(shared).await {
            Ok(births) => {
                if link.mark_up() || reconnected || births != known_births {
                    tracing::info!(url = %shared.url, "NATS and its streams are ready");
                    known_births = births;
                    shared.restored.send_replace(());
                }
            }
            Err(error) => {
                link.mark_down(&shared.url, format!("cannot make the streams: {error}"));
                link.wake.notify_one();
            }
        }
        tokio::time::sleep(CHECK_PAUSE).await;
    }
}
