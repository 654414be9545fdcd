//! How long a plain pod is held when quota is free.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use kube::api::PostParams;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::json;
use slipway_tests::{Cluster, Pod, Private, Shape, eventually, options};

/// Each pod's start is timed alone, after what the one before set off has ended.
const PAUSE: Duration = Duration::from_millis(100);
const WARM_UP: usize = 20;

/// From the request that creates a pod until a watch shows that a scheduler may bind it.
#[derive(Default)]
pub struct Starts {
    /// In a namespace that a queue covers.
    pub held: Vec<Duration>,
    pub plain: Vec<Duration>,
}

/// Runs every service on its defaults. The two sides take turns.
pub async fn starts(rounds: usize) -> Result<Starts> {
    let covered =
        Private::start_with(slipway_sandbox::Options { serve: true, ..options(Shape::ApiOnly) })
            .await;
    let uncovered = Cluster::join(covered.access.clone()).await;
    let spec = json!({"namespaces": [covered.namespace], "quota": {"nvidia.com/gpu": "100000"}});
    let queue = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "pods"}, "spec": spec});
    covered.apply(&queue.to_string()).await;
    eventually("the webhook", async || {
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        anyhow::ensure!(
            is_gated(&covered.pods().create(&dry_run, &pod("probe")?).await?),
            "it has no gate"
        );
        Ok(())
    })
    .await;

    let pods = Api::<Pod>::all(covered.client.clone());
    let mut events = watcher(pods, watcher::Config::default()).applied_objects().boxed();
    let mut starts = Starts::default();
    for round in 0..WARM_UP + rounds {
        for (side, cluster, times) in
            [("held", &*covered, &mut starts.held), ("plain", &uncovered, &mut starts.plain)]
        {
            let name = format!("{side}-{round}");
            let started = Instant::now();
            let created = cluster.pods().create(&PostParams::default(), &pod(&name)?).await?;
            anyhow::ensure!(
                is_gated(&created) == (side == "held"),
                "pod {name} is wrongly gated or not"
            );
            let is_free = |pod: &Pod| pod.name_any() == name && !is_gated(pod);
            while !is_free(&events.try_next().await?.context("the watch has ended")?) {}
            times.extend((round >= WARM_UP).then(|| started.elapsed()));
            tokio::time::sleep(PAUSE).await;
        }
    }
    Ok(starts)
}

fn pod(name: &str) -> Result<Pod> {
    let container =
        json!({"name": "c", "image": "busybox", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    Ok(serde_json::from_value(
        json!({"metadata": {"name": name}, "spec": {"containers": [container]}}),
    )?)
}

fn is_gated(pod: &Pod) -> bool {
    pod.spec.iter().flat_map(|spec| &spec.scheduling_gates).any(|gates| !gates.is_empty())
}
