//! One large job, and many small ones.

use std::collections::HashSet;
use std::time::Instant;

use futures::StreamExt;
use serde_json::{Value, json};

use crate::cluster::{Network, TestCluster, created, each, next};
use crate::report::Samples;

/// From submitting a job until its pods, and any Service for each, exist.
pub async fn launch(
    target: &TestCluster,
    replicas: usize,
    network: Network,
    samples: &mut Samples,
) {
    let namespace = target.namespace().await;
    let mut pods = target.watch(&namespace, "pods").await;
    let mut services = target.watch(&namespace, "services").await;
    let work = async {
        let began = target.submit(&namespace, "large", replicas, network).await;
        let mut last = created(&mut pods, replicas).await;
        if network == Network::PerReplica {
            last = last.max(created(&mut services, replicas).await);
        }
        (last - began, 1)
    };
    samples.take(target, work).await;
}

/// From submitting jobs of two replicas until all have succeeded. Each pod ends when it is seen.
pub async fn complete(target: &TestCluster, jobs: usize, samples: &mut Samples) {
    let namespace = &target.namespace().await;
    let mut changes = target.api.watch(&target.jobs_path(namespace)).await;
    let kubelet = fake_kubelet(target, namespace, 2 * jobs, "Succeeded").await;
    let submit = async |n| target.submit(namespace, &format!("job{n}"), 2, Network::Shared).await;
    let finish = async {
        let mut done = HashSet::new();
        let mut last = Instant::now();
        while done.len() < jobs {
            let change = next(&mut changes).await;
            if change.object["status"]["completionTime"].is_string() {
                done.insert(change.object["metadata"]["name"].to_string());
                last = change.at;
            }
        }
        last
    };
    let work = async {
        let (sent, (), last) = tokio::join!(each(jobs, submit), kubelet, finish);
        (last - sent[0], 3 * jobs)
    };
    samples.take(target, work).await;
}

/// Starts a watch, and returns a future that sets `count` new pods to `phase`.
pub async fn fake_kubelet<'a>(
    target: &'a TestCluster,
    namespace: &'a str,
    count: usize,
    phase: &'a str,
) -> impl Future<Output = ()> + 'a {
    let mut pods = target.watch(namespace, "pods").await;
    let changes = futures::stream::poll_fn(move |context| pods.poll_recv(context));
    let new = changes.filter(|change| std::future::ready(change.is_new)).take(count);
    new.for_each_concurrent(
        16,
        move |pod| async move { set_phase(target, &pod.object, phase).await },
    )
}

pub async fn set_phase(target: &TestCluster, pod: &Value, phase: &str) {
    let [namespace, name] = ["namespace", "name"].map(|field| pod["metadata"][field].as_str());
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}/status",
        namespace.unwrap_or_default(),
        name.unwrap_or_default()
    );
    let status = json!({"status": {"phase": phase}});
    target.api.send("PATCH", &path, &status).await.expect("the pod's status can be set");
}
