//! One large job, and many small ones.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures::StreamExt;
use serde_json::{Value, json};
use sqlx::PgPool;

use crate::cluster::{Contender, TestCluster, Variant, created, each, next};
use crate::queue;
use crate::report::Samples;

/// From submitting a job until its pods, and any Service for each, exist.
pub async fn launch(
    target: &TestCluster,
    replicas: usize,
    variant: Variant,
    samples: &mut Samples,
) {
    let namespace = target.namespace().await;
    let mut pods = target.watch(&namespace, "pods").await;
    let mut services = target.watch(&namespace, "services").await;
    let work = async {
        let began = target.submit(&namespace, "large", replicas, variant).await;
        let mut last = created(&mut pods, replicas).await;
        if variant != Variant::SharedNetwork {
            last = last.max(created(&mut services, replicas).await);
        }
        last - began
    };
    samples.take(target, work).await;
}

/// From submitting jobs of two replicas until all have succeeded, in Slipway's history too. Each pod
/// is bound and ends as soon as it is seen. A queue has quota for a tenth of the jobs at once.
pub async fn complete(target: &TestCluster, jobs: usize, variant: Variant, samples: &mut Samples) {
    let namespace = &target.namespace().await;
    if variant == Variant::Queued {
        queue::add_queue(target, namespace, 2 * jobs.div_ceil(10)).await;
        target.wait_until_idle().await;
    }
    let mut changes = target.api.watch(&target.jobs_path(namespace)).await;
    let kubelet = fake_kubelet(target, namespace, 2 * jobs, "Succeeded").await;
    let submit = async |n| target.submit(namespace, &format!("job{n}"), 2, variant).await;
    let finish = async {
        let mut done = HashSet::new();
        while done.len() < jobs {
            let job = next(&mut changes).await.object;
            let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
            if conditions.any(|it| it["type"] == "Succeeded" || it["type"] == "Complete") {
                done.insert(job["metadata"]["name"].to_string());
            }
        }
        if target.contender == Contender::Slipway {
            wait_for_history(target, namespace, jobs).await;
        }
        Instant::now()
    };
    let work = async {
        let (sent, (), last) = tokio::join!(each(jobs, submit), kubelet, finish);
        last - sent[0]
    };
    samples.take(target, work).await;
}

async fn wait_for_history(target: &TestCluster, namespace: &str, jobs: usize) {
    let url = &target.access.as_ref().expect("it is a sandbox").database_url;
    let database = PgPool::connect(url).await.expect("Postgres is up");
    let count = "SELECT count(*) FROM slipway_jobs WHERE namespace = $1 AND phase = 'Succeeded'";
    let stored = || sqlx::query_scalar::<_, i64>(count).bind(namespace).fetch_one(&database);
    let poll = async {
        while stored().await.expect("history can be read") < jobs as i64 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    slipway_tests::soon("history to have every success", poll).await;
}

/// Starts a watch, and returns a future that binds `count` new pods and sets them to `phase`.
pub async fn fake_kubelet<'a>(
    target: &'a TestCluster,
    namespace: &'a str,
    count: usize,
    phase: &'a str,
) -> impl Future<Output = ()> + 'a {
    let mut pods = target.watch(namespace, "pods").await;
    let changes = futures::stream::poll_fn(move |context| pods.poll_recv(context));
    let new = changes.filter(|change| std::future::ready(change.is_new)).take(count);
    new.enumerate().for_each_concurrent(16, move |(number, pod)| async move {
        let name = &pod.object["metadata"]["name"];
        let binding =
            json!({"metadata": {"name": name}, "target": {"name": queue::node_of(number)}});
        target.create(&format!("{}/binding", path_of(&pod.object)), &binding).await;
        set_phase(target, &pod.object, phase).await;
    })
}

pub async fn set_phase(target: &TestCluster, pod: &Value, phase: &str) {
    let path = format!("{}/status", path_of(pod));
    let status = json!({"status": {"phase": phase}});
    target.api.send("PATCH", &path, &status).await.expect("the pod's status can be set");
}

fn path_of(pod: &Value) -> String {
    let [namespace, name] =
        ["namespace", "name"].map(|field| pod["metadata"][field].as_str().unwrap_or_default());
    format!("/api/v1/namespaces/{namespace}/pods/{name}")
}
