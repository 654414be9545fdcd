//! Lists services with their events, through Slipway's server and through KubeRay's.

use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use slipway_sandbox::Access;
use slipway_tests::bench::{Scorecard, percentile};
use slipway_tests::ray::{LiveService, config};
use slipway_tests::{Cluster, Private, Shape, WHOLE_TEST, eventually, slipway_binary};

use crate::WRITERS;

const EVENTS: [&str; 5] = [
    "CreatedRayCluster",
    "UpdatedServeApplications",
    "UpdatedHeadPodServeLabel",
    "CreatedService",
    "Running",
];
const ROUNDS: usize = 15;
/// KubeRay asks Kubernetes for each service's events in turn, so a whole list takes it minutes.
const PAGE_SIZE: usize = 50;
const PAGE_ROUNDS: usize = 3;
/// One in this many services changes before each list, so that the list is not served wholly from a
/// cache.
const CHANGED_ONE_IN: usize = 20;
/// A gRPC frame that holds an empty message.
const EMPTY_REQUEST: &[u8] = &[0; 5];

pub async fn measure(
    scorecard: &mut Scorecard,
    count: usize,
    sandbox: Option<&str>,
    peers: &[String],
) -> Result<()> {
    let (own, joined);
    let cluster: &Cluster = match sandbox {
        Some(name) => {
            joined = Cluster::join(Access::find(name)?).await;
            &joined
        }
        None => {
            own = Private::start(Shape::ApiOnly).await;
            &own
        }
    };
    let token = &cluster.access.token;
    let builder = || reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(WHOLE_TEST);
    let http1 = builder().build()?;
    let http2 = builder().http2_prior_knowledge().build()?;
    let rest = |url: &str, query: &str| {
        fetch(http1.get(format!("{url}/apis/v1/services{query}")).bearer_auth(token))
    };
    make_services(cluster, &http1, count).await?;

    let started = Instant::now();
    let (_server, url) = &start_server(cluster)?;
    eventually("every event to be listed", async || check(&rest(url, "").await?, count)).await;
    scorecard.note(format!(
        "{count} services with {} events each; from the server's start to its first whole list: {:.1?}",
        EVENTS.len(),
        started.elapsed()
    ));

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
    let mut samples = [Vec::new(), Vec::new(), Vec::new()];
    for round in 0..3 * ROUNDS {
        change_some(cluster, count, round).await?;
        let (time, body) = match round % 3 {
            0 => timed(raw()).await?,
            1 => timed(rest(url, "")).await?,
            _ => timed(grpc()).await?,
        };
        ensure!(
            String::from_utf8_lossy(&body).matches("import_path").count() == count,
            "a list is incomplete"
        );
        samples[round % 3].push(time);
    }
    let [raw, whole, grpc] = samples.map(|samples| percentile(&samples, 50));
    scorecard.note(format!("all of them: REST {whole:.1?}, gRPC {grpc:.1?}"));
    scorecard.note(format!("Kubernetes' uncached list of them, with no events: {raw:.1?}"));

    let servers = Vec::from_iter([url].into_iter().chain(peers));
    let mut samples = vec![Vec::new(); servers.len()];
    for round in 0..PAGE_ROUNDS {
        for (server, samples) in servers.iter().zip(&mut samples) {
            change_some(cluster, count, 3 * ROUNDS + round).await?;
            let (time, body) = timed(rest(server, &format!("?pageSize={PAGE_SIZE}"))).await?;
            check(&body, PAGE_SIZE)?;
            samples.push(time);
        }
    }
    let ours = percentile(&samples[0], 50);
    scorecard.note(format!("a page of {PAGE_SIZE}: {ours:.1?}"));
    for (peer, samples) in peers.iter().zip(&samples[1..]) {
        let theirs = percentile(samples, 50);
        let what = format!("a page, times that of {peer} ({theirs:.1?})");
        scorecard.at_most(&what, ours.div_duration_f64(theirs), 1.0);
    }
    Ok(())
}

/// It runs until the handle is dropped. Also returns its URL.
fn start_server(cluster: &Cluster) -> Result<(tokio::process::Child, String)> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let arguments = ["serve", "server", "--log-level=warn", &format!("--listen={address}")];
    let mut command = tokio::process::Command::from(cluster.command(slipway_binary(), &arguments));
    Ok((command.kill_on_drop(true).spawn()?, format!("http://{address}")))
}

async fn make_services(cluster: &Cluster, http: &reqwest::Client, count: usize) -> Result<()> {
    let (_server, url) = start_server(cluster)?;
    eventually("the server", async || fetch(http.get(format!("{url}/readyz"))).await).await;
    let namespace = &cluster.namespace;
    let post = |kind: &str, body: Value| {
        let request = http.post(format!("{url}/apis/v1/namespaces/{namespace}/{kind}"));
        fetch(request.bearer_auth(&cluster.access.token).json(&body))
    };
    let template = json!({"name": "small", "namespace": namespace, "cpu": 1, "memory": 2});
    post("compute_templates", template).await?;
    let make = async |number| {
        post("services", service(namespace, number)).await?;
        set_status(cluster, number, 0).await?;
        add_events(cluster, number).await
    };
    stream::iter(0..count).map(make).buffer_unordered(WRITERS).try_collect().await
}

async fn change_some(cluster: &Cluster, count: usize, round: usize) -> Result<()> {
    let numbers = stream::iter((round % CHANGED_ONE_IN..count).step_by(CHANGED_ONE_IN));
    let changes = numbers.map(|number| set_status(cluster, number, round + 1));
    changes.buffer_unordered(WRITERS).try_collect().await
}

/// Fails unless the list has so many services, each with all of its events.
fn check(list: &[u8], count: usize) -> Result<()> {
    let list: Value = serde_json::from_slice(list)?;
    let services = list["services"].as_array().into_iter().flatten();
    let events = services.filter_map(|it| it["rayServiceStatus"]["rayServiceEvents"].as_array());
    let whole = events.filter(|events| events.len() == EVENTS.len()).count();
    ensure!(whole == count, "only {whole} of {count} services are listed with their events");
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
