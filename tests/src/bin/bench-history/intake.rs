//! How fast the status service works off a backlog of reports.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use slipway_messages::internal::{Identity, Report};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_runtime::{Context, Settings};
use slipway_tests::{Private, eventually, eventually_within};
use sqlx::PgPool;

use crate::NAMESPACES;

const TRANSITIONS: [(EventName, Phase); 3] = [
    (EventName::Created, Phase::Pending),
    (EventName::Running, Phase::Running),
    (EventName::Succeeded, Phase::Succeeded),
];

/// From the service's start until the event of every report is on the public stream. A job's
/// reports are far apart, so that none shares a write with another.
pub async fn reports_per_second(cluster: &Private, database: &PgPool, jobs: usize) -> Result<f64> {
    #[derive(clap::Parser)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }
    let flags =
        <Flags as clap::Parser>::parse_from(["bench", "--nats-url", &cluster.access.nats_url]);
    let context = Context::new("bench", flags.settings).await?;
    let bus = context.bus();
    eventually("the streams", async || Ok(bus.check()?)).await;

    let now = Timestamp::now();
    for steps in 1..=TRANSITIONS.len() {
        let publish = async |number| bus.publish(&report(number, steps, now)).await;
        stream::iter(0..jobs).map(publish).buffer_unordered(64).try_collect::<()>().await?;
    }
    let published = async || {
        sqlx::query_scalar::<_, i64>("SELECT published FROM outbox").fetch_one(database).await
    };
    let reports = jobs * TRANSITIONS.len();
    let before = published().await?;
    let started = Instant::now();
    let _status = cluster.sandbox.serve("status", &[])?;
    eventually_within(Duration::from_mins(10), "every event", async || {
        let done = published().await? - before;
        ensure!(done == reports as i64, "{done} of {reports}");
        Ok(())
    })
    .await;
    Ok(reports as f64 / started.elapsed().as_secs_f64())
}

fn report(number: usize, steps: usize, time: Timestamp) -> Report {
    let team = number % NAMESPACES as usize;
    let mut random = fastrand::Rng::with_seed(number as u64);
    let step = |(number, &(event, phase)): (u32, &(EventName, Phase))| {
        let reason = phase.to_string();
        let message = format!("The job is {phase}.");
        Transition { number, event, phase, reason, message, time }
    };
    let labels =
        [("app", format!("app-{}", number % 10)), ("sweep", format!("new-{}", number / 200))];
    Report {
        object: Identity {
            cluster: "default".into(),
            namespace: format!("team-{team}"),
            namespace_uid: format!("team-{team}"),
            name: format!("new-{number}"),
            uid: format!("{:032x}", random.u128(..)),
            api_version: "kubeflow.org/v1".into(),
            kind: "PyTorchJob".into(),
        },
        version: steps as u64,
        phase: TRANSITIONS[steps - 1].1,
        labels: labels.map(|(key, value)| (key.to_owned(), value)).into(),
        queue: Some(format!("queue-{}", team % 4)),
        resources: [("cpu".into(), "8".into()), ("memory".into(), "32Gi".into())].into(),
        created_at: time,
        started_at: (steps > 1).then_some(time),
        finished_at: (steps > 2).then_some(time),
        transitions: (1..).zip(&TRANSITIONS[..steps]).map(step).collect(),
        ..Report::default()
    }
}
