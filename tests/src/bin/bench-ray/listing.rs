//! Lists services with their events. The baseline lists only the services, and has no events.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use slipway_tests::bench::{Scorecard, percentile};
use slipway_tests::ray::{LiveService, config};
use slipway_tests::{Cluster, Private, Shape, WHOLE_TEST, eventually};

use crate::WRITERS;

const EVENTS: [&str; 5] = [
    "CreatedRayCluster",
    "UpdatedServeApplications",
    "UpdatedHeadPodServeLabel",
    "CreatedService",
    "Running",
];
const ROUNDS: usize = 15;
/// One in this many services changes before each list, so that the list is not served wholly from a
/// cache.
const CHANGED_ONE_IN: usize = 20;
/// A gRPC frame that holds an empty message.
const EMPTY_REQUEST: &[u8] = &[0; 5];

pub async fn measure(scorecard: &mut Scorecard, count: usize) -> Result<()> {
    let cluster = Private::start(Shape::ApiOnly).await;
    let _server = cluster.serve("server", &[]).await;
    let url = &cluster.access.url;
    let token = &cluster.access.token;
    let namespace = &cluster.namespace;
    let builder = || reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(WHOLE_TEST);
    let http1 = builder().build()?;
    let http2 = builder().http2_prior_knowledge().build()?;
    let post = |kind: &str, body: Value| {
        fetch(
            http1
                .post(format!("{url}/apis/v1/namespaces/{namespace}/{kind}"))
                .bearer_auth(token)
                .json(&body),
        )
    };
    post(
        "compute_templates",
        json!({"name": "small", "namespace": namespace, "cpu": 1, "memory": 2}),
    )
    .await?;
    let make = async |number| {
        post("services", service(namespace, number)).await?;
        set_status(&cluster, number, 0).await?;
        add_events(&cluster, number).await
    };
    stream::iter(0..count).map(make).buffer_unordered(WRITERS).try_collect::<()>().await?;

    let rest = || fetch(http1.get(format!("{url}/apis/v1/services")).bearer_auth(token));
    let grpc = || {
        let call = http2.post(format!("{url}/proto.RayServeService/ListAllRayServices"));
        fetch(
            call.bearer_auth(token).header("content-type", "application/grpc").body(EMPTY_REQUEST),
        )
    };
    let raw = async || {
        let request = axum::http::Request::get("/apis/ray.io/v1/rayservices").body(Vec::new())?;
        anyhow::Ok(cluster.client.request_text(request).await?.into_bytes())
    };
    let (first, _) = timed(rest()).await?;
    eventually("every event to be listed", async || {
        let list: Value = serde_json::from_slice(&rest().await?)?;
        let services = list["services"].as_array().into_iter().flatten();
        let events =
            services.filter_map(|it| it["rayServiceStatus"]["rayServiceEvents"].as_array());
        ensure!(list["totalSize"] == count && events.flatten().count() == count * EVENTS.len());
        Ok(())
    })
    .await;

    let mut samples = [Vec::new(), Vec::new(), Vec::new()];
    let mut sizes = [0; 3];
    for round in 0..3 * ROUNDS {
        let changes = stream::iter((round % CHANGED_ONE_IN..count).step_by(CHANGED_ONE_IN));
        changes
            .map(|number| set_status(&cluster, number, round + 1))
            .buffer_unordered(WRITERS)
            .try_collect::<()>()
            .await?;
        let (time, body) = match round % 3 {
            0 => timed(raw()).await?,
            1 => timed(rest()).await?,
            _ => timed(grpc()).await?,
        };
        ensure!(
            String::from_utf8_lossy(&body).matches("import_path").count() == count,
            "a list is incomplete"
        );
        samples[round % 3].push(time);
        sizes[round % 3] = body.len() >> 10;
    }
    let [raw, rest, grpc] = samples.map(|samples| percentile(&samples, 50));
    scorecard.note(format!(
        "{count} services with {} events each, median of {ROUNDS} lists:",
        EVENTS.len()
    ));
    scorecard
        .note(format!("Kubernetes {raw:.1?}, REST {rest:.1?}, gRPC {grpc:.1?}; in KiB {sizes:?}"));
    scorecard.note(format!("the first REST list, with every service new to it: {first:.1?}"));
    scorecard.at_most("REST list / raw Kubernetes list", rest.div_duration_f64(raw), 1.0);
    scorecard.at_most("gRPC list / raw Kubernetes list", grpc.div_duration_f64(raw), 1.0);
    Ok(())
}

async fn fetch(request: RequestBuilder) -> Result<Vec<u8>> {
    Ok(request.send().await?.error_for_status()?.bytes().await?.into())
}

async fn timed(list: impl Future<Output = Result<Vec<u8>>>) -> Result<(Duration, Vec<u8>)> {
    let started = Instant::now();
    let body = list.await?;
    Ok((started.elapsed(), body))
}

fn name(number: usize) -> String {
    format!("service-{number}")
}

fn service(namespace: &str, number: usize) -> Value {
    json!({
        "name": name(number), "namespace": namespace, "user": "bench", "version": "2.61.0", "serveConfigV2": config("app"),
        "clusterSpec": {
            "headGroupSpec": {"computeTemplate": "small", "rayStartParams": {"num-cpus": "0"}},
            "workerGroupSpec": [{"groupName": "small", "computeTemplate": "small", "replicas": 1, "maxReplicas": 5}],
        },
    })
}

async fn set_status(cluster: &Cluster, number: usize, round: usize) -> Result<()> {
    let deployments = json!({"Model": {"status": "HEALTHY", "message": round.to_string()}});
    let status = json!({"status": {"activeServiceStatus": {
        "rayClusterName": format!("{}-bcdfg", name(number)),
        "rayClusterStatus": {"state": "ready", "endpoints": {"serve": "8000", "dashboard": "8265"}},
        "applicationStatuses": {"app": {"status": "RUNNING", "serveDeploymentStatuses": deployments}},
    }}});
    let LiveService { api, name, .. } = LiveService::named(cluster, &name(number));
    api.patch_status(&name, &PatchParams::default(), &Patch::Merge(status)).await?;
    Ok(())
}

async fn add_events(cluster: &Cluster, number: usize) -> Result<()> {
    let service = LiveService::named(cluster, &name(number));
    let about = json!({"apiVersion": "ray.io/v1", "kind": "RayService", "namespace": cluster.namespace, "name": service.name, "uid": service.uid().await});
    for reason in EVENTS {
        let now = jiff::Timestamp::now();
        let event: Event = serde_json::from_value(json!({
            "metadata": {"generateName": format!("{}-", service.name)}, "involvedObject": about,
            "type": "Normal", "reason": reason, "message": format!("{reason} for {}", service.name),
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        }))?;
        Api::default_namespaced(cluster.client.clone())
            .create(&PostParams::default(), &event)
            .await?;
    }
    Ok(())
}
