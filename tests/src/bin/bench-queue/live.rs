//! Runs the simulated reconcilers against admission, or the baseline, over NATS.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures::{FutureExt, StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde_json::json;
use slipway_messages::internal::{Decision, Report};
use slipway_runtime::{Bus, NatsSettings};
use slipway_tests::{Cluster, eventually};
use tokio::sync::mpsc;

use crate::load::{self, Load};
use crate::reconcilers::Reconcilers;

const REPORTS_IN_FLIGHT: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(600);
/// Long enough that no job ends while the rate is measured.
const ENDLESS: i32 = 100_000;

pub struct Replay {
    pub took: Duration,
    pub preemptions: usize,
    pub quota_use: f64,
}

pub async fn apply_queues(cluster: &Cluster, set: &str, quota: i64) {
    let items = Vec::from_iter(load::queues(set, quota));
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await;
}

pub async fn connect(cluster: &Cluster) -> Result<Bus> {
    #[derive(clap::Parser)]
    struct Flags {
        #[command(flatten)]
        nats: NatsSettings,
    }
    let flags = ["bench", "--nats-url", &cluster.access.nats_url];
    let Flags { nats } = clap::Parser::parse_from(flags);
    let bus = Bus::connect("bench", &nats, Default::default()).await?;
    eventually("the streams", async || Ok(bus.check()?)).await;
    Ok(bus)
}

/// Grants a second, when every job is submitted at once and all fit.
pub async fn admission_rate(cluster: &Cluster, set: &str, load: &Load) -> Result<f64> {
    let bus = connect(cluster).await?;
    let load = load.at_once(ENDLESS);
    let all_admitted = |jobs: &Reconcilers| jobs.admissions == jobs.jobs.len();
    let first = Load { jobs: load.jobs[..1].to_vec() };
    drive(&bus, &format!("{set}-first"), set, &first, all_admitted).await?;
    let started = Instant::now();
    drive(&bus, set, set, &load, all_admitted).await?;
    Ok(load.jobs.len() as f64 / started.elapsed().as_secs_f64())
}

pub async fn replay(cluster: &Cluster, set: &str, load: &Load) -> Result<Replay> {
    let bus = connect(cluster).await?;
    // Its end shows that admission has read the reports of earlier runs.
    let first = Load { jobs: load.jobs[..1].to_vec() };
    drive(&bus, &format!("{set}-first"), set, &first, |jobs| jobs.unfinished == 0).await?;
    let started = Instant::now();
    let jobs = drive(&bus, set, set, load, |jobs| jobs.unfinished == 0).await?;
    Ok(Replay {
        took: started.elapsed(),
        preemptions: jobs.preemptions,
        quota_use: jobs.quota_use(),
    })
}

async fn drive(
    bus: &Bus,
    run: &str,
    set: &str,
    load: &Load,
    is_done: impl Fn(&Reconcilers) -> bool,
) -> Result<Reconcilers> {
    let mut decisions = bus.subscribe::<Decision>().await?;
    let (outbox, mut outgoing) = mpsc::unbounded_channel::<Report>();
    let reports = futures::stream::poll_fn(|context| outgoing.poll_recv(context)).map(Ok);
    let publish = reports.try_for_each_concurrent(REPORTS_IN_FLIGHT, |report| async move {
        anyhow::Ok(bus.publish(&report).await?)
    });
    let reconcile = async move {
        let mut jobs = Reconcilers::new(run, set, load, Timestamp::now());
        while !is_done(&jobs) {
            let delay = jobs.next_timer().map(|time| time.duration_since(Timestamp::now()));
            let delay = delay.map_or(TIMEOUT, |delay| delay.try_into().unwrap_or_default());
            let mut received = tokio::time::timeout(delay, decisions.next()).await.ok().flatten();
            while let Some(decision) = received {
                jobs.on_decision(decision, Timestamp::now());
                received = decisions.next().now_or_never().flatten();
            }
            jobs.advance(Timestamp::now());
            let sent =
                jobs.reports.drain(..).try_for_each(|report| outbox.send(report).map_err(drop));
            sent.map_err(|()| anyhow!("the publisher has stopped"))?;
        }
        Ok(jobs)
    };
    let both = tokio::time::timeout(TIMEOUT, async { tokio::try_join!(reconcile, publish) });
    Ok(both.await.context("the jobs were not all admitted")??.0)
}
