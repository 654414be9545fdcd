//! From request to Bento, against `buildah build --layers` and `buildah push` of the same bento.
//!
//! buildah runs in a pod like a build pod, but one that stays, so its cache is on its own disk.
//! Both sides get the same archive. buildah's is already on its node, where Slipway downloads it.

mod bento;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use kube::Api;
use kube::api::{DynamicObject, PostParams};
use serde_json::{Value, json};
use slipway_tests::bench::{Flags, Scorecard, is_quick, percentile};
use slipway_tests::bento::{FileServer, TIMEOUT, request};
use slipway_tests::processes::peak_mebibytes;
use slipway_tests::{Cluster, Private, Shape, run_within};

use self::bento::Bento;

const MB: usize = 1_000_000;

#[tokio::main]
async fn main() -> Result<ExitCode> {
    Flags::parse();
    let (model, huge_model, rounds) =
        if is_quick() { (4 * MB, 50 * MB, 1) } else { (200 * MB, 2000 * MB, 3) };
    let cluster = Private::start(Shape::Node).await;
    let (_status, builder) =
        tokio::join!(cluster.serve("status", &[]), cluster.serve("builder", &[]));
    let file_server = FileServer::start(&cluster);
    let mut bento = Bento::make(&cluster, &file_server, model).await?;
    start_buildah(&cluster, &file_server).await;
    let mut card = Scorecard::default();
    let compare = async |bento: &Bento, format: &str, reason: &str| {
        let spec = bento.export(format).await?;
        let theirs = buildah(&cluster, bento, format).await?;
        anyhow::Ok((slipway(&cluster, &bento.version(), spec, reason).await?, theirs))
    };

    let (ours, theirs) = compare(&bento, "xz", "NewEnvironment").await?;
    card.note(format!(
        "first build from xz, with a {} MB model: Slipway {ours:.1?}, buildah {theirs:.1?}",
        model / MB
    ));
    card.at_most("first build, times buildah's", ours.div_duration_f64(theirs), 1.3);

    for format in ["xz", "tar"] {
        let [mut ours, mut theirs, mut decoding]: [Vec<Duration>; 3] = Default::default();
        for _ in 0..rounds {
            bento.change_code()?;
            let times = compare(&bento, format, "FastPath").await?;
            ours.push(times.0);
            theirs.push(times.1);
            if format == "xz" {
                decoding.push(bento.decoding_time().await?);
            }
        }
        card.note(format!("code change from {format}: Slipway {ours:.2?}, buildah {theirs:.2?}"));
        let ours = percentile(&ours, 50);
        let speed_up = percentile(&theirs, 50).div_duration_f64(ours);
        if format == "xz" {
            card.note(format!("{speed_up:.2} times faster; xz -d alone takes {decoding:.2?}"));
            let ratio = ours.div_duration_f64(percentile(&decoding, 50));
            card.at_most("code change from xz, times xz -d", ratio, 1.15);
        } else {
            card.at_least("code change from tar, times faster", speed_up, 10.0);
        }
    }

    bento.change_code()?;
    let mut spec = bento.export("tar").await?;
    spec["models"] = json!([bento.sparse_model(huge_model)?]);
    let taken = slipway(&cluster, "huge", spec, "FastPath").await?;
    card.note(format!("a further {} MB model: {taken:.1?}", huge_model / MB));
    card.at_most("the builder's peak memory, MiB", peak_mebibytes(builder.id()), 100.0);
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

async fn start_buildah(cluster: &Cluster, file_server: &FileServer) {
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
        "volumeMounts": [{"name": "work", "mountPath": "/work"}, {"name": "files", "mountPath": "/files"}],
    });
    let volumes = json!([{"name": "work", "emptyDir": {}}, {"name": "files", "hostPath": {"path": file_server.path("")}}]);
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
async fn buildah(cluster: &Cluster, bento: &Bento<'_>, format: &str) -> Result<Duration> {
    let script = format!(
        "image=$REGISTRY/buildah/iris:{}; rm -rf /work/bento; mkdir /work/bento; start=$(date +%s%N)
         tar -xf /files/{format} -C /work/bento
         buildah build --layers --tag $image --file /work/bento/env/docker/Dockerfile /work/bento >&2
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
