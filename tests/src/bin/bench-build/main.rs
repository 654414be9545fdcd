//! From request to Bento, against `buildah build --layers` and `buildah push` of the same bento.
//!
//! buildah runs in a pod like a build pod, but one that stays, so its cache is on its own disk. It
//! reads the bento from a directory, where Slipway downloads and unpacks an archive.

mod bento;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kube::Api;
use kube::api::{DynamicObject, PostParams};
use serde_json::{Value, json};
use slipway_tests::bench::{Scorecard, is_quick, percentile};
use slipway_tests::bento::{FileServer, TIMEOUT, request};
use slipway_tests::{Cluster, Private, Shape, run_within};

use self::bento::Bento;

const MB: usize = 1_000_000;

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let (model, huge_model, rounds) =
        if is_quick() { (4 * MB, 50 * MB, 1) } else { (200 * MB, 2000 * MB, 3) };
    let cluster = Private::start(Shape::Node).await;
    let (_status, builder) =
        tokio::join!(cluster.serve("status", &[]), cluster.serve("builder", &[]));
    let file_server = FileServer::start(&cluster);
    let mut bento = Bento::make(&cluster, &file_server, model).await?;
    start_buildah(&cluster, &bento).await;
    let mut card = Scorecard::default();
    let compare = async |bento: &Bento, format: &str, reason: &str| {
        let spec = bento.export(format).await?;
        slipway(&cluster, &format!("{}-{format}", bento.version()), spec, reason).await
    };

    let theirs = buildah(&cluster, &bento).await?;
    let ours = compare(&bento, "tar", "NewEnvironment").await?;
    card.note(format!(
        "first build with a {} MB model: buildah {theirs:.1?}, Slipway {ours:.1?}",
        model / MB
    ));
    card.at_most("first build, times buildah's", ours.div_duration_f64(theirs), 1.3);

    let mut theirs = Vec::new();
    let mut ours = Vec::new();
    for _ in 0..rounds {
        bento.change_code()?;
        theirs.push(buildah(&cluster, &bento).await?);
        ours.push(compare(&bento, "tar", "FastPath").await?);
    }
    card.note(format!("code change, buildah: {theirs:.2?}"));
    card.note(format!("code change, Slipway from tar: {ours:.2?}"));
    let theirs = percentile(&theirs, 50);
    card.at_least(
        "code change, times faster",
        theirs.div_duration_f64(percentile(&ours, 50)),
        10.0,
    );
    for format in ["gzip", "xz"] {
        bento.change_code()?;
        let ours = compare(&bento, format, "FastPath").await?;
        card.note(format!(
            "code change, Slipway from {format}: {ours:.2?}, {:.1} times faster",
            theirs.div_duration_f64(ours)
        ));
    }

    bento.change_code()?;
    let mut spec = bento.export("tar").await?;
    spec["models"] = json!([bento.sparse_model(huge_model)?]);
    let taken = slipway(&cluster, "huge", spec, "FastPath").await?;
    card.note(format!("a further {} MB model: {taken:.1?}", huge_model / MB));
    card.at_most("the builder's peak memory, MiB", peak_mebibytes(builder.id())?, 100.0);
    Ok(card.finish())
}

/// From the request's creation until its Bento exists.
async fn slipway(cluster: &Cluster, name: &str, spec: Value, reason: &str) -> Result<Duration> {
    let api =
        |resource| Api::<DynamicObject>::default_namespaced_with(cluster.client.clone(), &resource);
    let requests = api(slipway_resources::bento::request_resource());
    let bentos = api(slipway_resources::bento::bento_resource());
    let started = Instant::now();
    requests.create(&PostParams::default(), &serde_json::from_value(request(name, spec))?).await?;
    while bentos.get_opt(name).await?.is_none() {
        if started.elapsed() > Duration::from_secs(5) {
            let record = requests.get(name).await?.data["status"]["slipway"].take();
            ensure!(record["phase"] != "Failed" && started.elapsed() < TIMEOUT, "{record}");
        }
        tokio::time::sleep((started.elapsed() / 50).max(Duration::from_millis(10))).await;
    }
    let taken = started.elapsed();
    cluster.built(name, reason).await;
    Ok(taken)
}

async fn start_buildah(cluster: &Cluster, bento: &Bento<'_>) {
    let registry = cluster.registry().replace("127.0.0.1", "10.200.0.2");
    let setup = format!(
        "printf '[storage]\\ndriver=\"overlay\"\\ngraphroot=\"/work/root\"\\nrunroot=\"/work/run\"' >/etc/containers/storage.conf
         printf 'unqualified-search-registries=[\"docker.io\"]\\n[[registry]]\\nprefix=\"docker.io\"\\nlocation=\"{registry}\"\\ninsecure=true' >/etc/containers/registries.conf
         exec sleep infinity"
    );
    let container = json!({
        "name": "buildah",
        "image": "quay.io/buildah/stable:v1.41",
        "command": ["sh", "-ec", setup],
        "env": [{"name": "BUILDAH_ISOLATION", "value": "chroot"}, {"name": "TMPDIR", "value": "/work"}, {"name": "REGISTRY", "value": registry}],
        "volumeMounts": [{"name": "work", "mountPath": "/work"}, {"name": "bento", "mountPath": "/bento"}],
    });
    let volumes = json!([{"name": "work", "emptyDir": {}}, {"name": "bento", "hostPath": {"path": bento.directory}}]);
    let spec = json!({"containers": [container], "volumes": volumes});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "buildah"}, "spec": spec});
    cluster.apply(&pod.to_string()).await;
    cluster
        .kubectl(&["wait", "pod/buildah", "--for=condition=Ready", "--timeout=5m"])
        .await
        .success();
}

/// Timed inside the pod, so that `kubectl exec` does not count.
async fn buildah(cluster: &Cluster, bento: &Bento<'_>) -> Result<Duration> {
    let script = format!(
        "image=$REGISTRY/buildah/iris:{}; start=$(date +%s%N)
         buildah build --layers --tag $image --file /bento/env/docker/Dockerfile /bento >&2
         buildah push --tls-verify=false $image >&2
         echo $(($(date +%s%N) - start))",
        bento.version()
    );
    let exec =
        cluster.command(cluster.access.kubectl(), &["exec", "buildah", "--", "sh", "-ec", &script]);
    let output = run_within(TIMEOUT, exec, "").await;
    let is_warm = output.stderr.contains("Using cache");
    let taken = Duration::from_nanos(output.ok()?.trim().parse()?);
    ensure!(is_warm == (bento.version() != "v1"), "only buildah's first build may be cold");
    Ok(taken)
}

fn peak_mebibytes(process: u32) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak.context("the builder has ended")?.parse::<f64>()? / 1024.0)
}
