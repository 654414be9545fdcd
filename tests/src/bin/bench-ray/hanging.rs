//! Gives every healthy service a new Serve config, and times how long they take to run it. In
//! every other round, further services' dashboards take calls and answer none.

use std::collections::HashSet;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use slipway_tests::bench::{Scorecard, percentile};
use slipway_tests::ray::{Behaviour, LiveService, StandIn, TIMEOUT, config, manifest};
use slipway_tests::{Private, Shape, eventually};

use crate::WRITERS;

const ROUNDS: usize = 5;
/// Rounds of either sort differ among themselves by about this much.
const MAX_RATIO: f64 = 1.25;

pub async fn measure(scorecard: &mut Scorecard, healthy: usize, hung: usize) -> Result<()> {
    let cluster = Private::start(Shape::ApiOnly).await;
    let _ray = cluster.serve("ray", &[StandIn::ROUTE]).await;
    let ray = StandIn::start(&cluster);
    let started = Instant::now();
    let create = |number| {
        LiveService::create(&cluster, manifest(&format!("service-{number}"), Behaviour::Healthy))
    };
    let services: Vec<_> =
        stream::iter(0..healthy + hung).map(create).buffered(WRITERS).collect().await;
    let mut clusters = Vec::new();
    for service in &services {
        clusters.push(service.serves().await);
    }
    scorecard.note(format!(
        "{} services went from created to serving in {:.1?}",
        services.len(),
        started.elapsed()
    ));
    let timed = &services[..healthy];
    let others = &services[healthy..];
    let their_clusters = &clusters[healthy..];

    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        let hangs = round % 2 == 1;
        let application = format!("turn-{round}");
        if hangs {
            their_clusters.iter().for_each(|it| ray.set(it, Behaviour::Hung));
            edit(others, &application).await;
            eventually("calls to hang", async || {
                ensure!(their_clusters.iter().all(|it| ray.is_called(it)));
                Ok(())
            })
            .await;
        }
        samples[usize::from(hangs)].push(time_change(timed, &application).await?);
        their_clusters.iter().for_each(|it| ray.set(it, Behaviour::Healthy));
        for service in others {
            service.serves().await;
        }
    }
    scorecard.note(format!("{healthy} services ran a new config in {:.2?}", samples[0]));
    scorecard.note(format!("and while {hung} dashboards hung, in {:.2?}", samples[1]));
    let [normal, hanging] = samples.map(|samples| percentile(&samples, 50));
    scorecard.at_most(
        "time with hung dashboards / time without",
        hanging.div_duration_f64(normal),
        MAX_RATIO,
    );
    Ok(())
}

async fn edit(services: &[LiveService<'_>], application: &str) {
    let change = [("serveConfigV2", config(application).into())];
    stream::iter(services).for_each_concurrent(WRITERS, |service| service.set(&change)).await;
}

async fn time_change(services: &[LiveService<'_>], application: &str) -> Result<Duration> {
    let mut events =
        pin!(watcher(services[0].api.clone(), watcher::Config::default()).default_backoff());
    while !matches!(events.next().await, Some(Ok(watcher::Event::InitDone))) {}
    let mut versions = pin!(events.applied_objects());
    let mut waiting: HashSet<_> = services.iter().map(|service| service.name.clone()).collect();
    let started = Instant::now();
    let finish = async {
        while !waiting.is_empty() {
            let Some(Ok(service)) = versions.next().await else { continue };
            let status = &service.data["status"];
            let runs = status["activeServiceStatus"]["applicationStatuses"][application]["status"]
                == "RUNNING";
            if runs && status["slipway"]["reason"] == "Serving" {
                waiting.remove(&service.name_any());
            }
        }
    };
    let (_, finished) =
        tokio::join!(edit(services, application), tokio::time::timeout(TIMEOUT, finish));
    finished.context("some services never ran the config")?;
    Ok(started.elapsed())
}
