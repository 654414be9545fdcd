//! The life cycle of training jobs.

mod clients;
mod code;
mod deletion;
mod disruption;
mod endings;
mod extras;
mod isolation;
mod logs;
mod manners;
mod outages;
mod starting;
mod train_jobs;

use anyhow::ensure;
use slipway_client::{Event, JobRecord, Outcome};
use slipway_tests::{Cluster, LiveJob, Private, Service, Shape, eventually};

const FOREVER: &str = "sleep 100000";
/// A killed leader's successor waits this long for its Lease.
const QUICK_LEASE: &str = "--lease-seconds=5";

/// A sandbox in which tests play the kubelet, with only the training service.
async fn without_node(flags: &[&str]) -> (Private, Service) {
    let cluster = Private::start(Shape::ApiOnly).await;
    let training = cluster.serve("training", flags).await;
    (cluster, training)
}

fn outcomes(record: &JobRecord) -> Vec<Outcome> {
    record.attempts.iter().map(|attempt| attempt.outcome).collect()
}

/// Waits until the job's events in history end with `last`, and returns their names. Waits
/// are left out, since whether one lasts long enough to be traced depends on the machine.
async fn events_through(cluster: &Cluster, job: &LiveJob, last: &str) -> Vec<String> {
    let events = eventually(&format!("the event {last}"), async || {
        let events = cluster.server().job_events(&job.uid).await?;
        ensure!(events.last().map(Event::name) == Some(last), "{events:#?}");
        Ok(events)
    })
    .await;
    for (event, sequence) in events.iter().zip(1..) {
        assert_eq!((event.data.sequence, event.data.missed_transitions), (sequence, None));
    }
    events.iter().map(Event::name).filter(|name| *name != "waiting").map(Into::into).collect()
}
