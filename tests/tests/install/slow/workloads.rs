//! An image build, an MPI job, a TrainJob and a Ray service, through the installed services.

use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::bento::{FileServer, Root, Sample, request};
use slipway_tests::ray::LiveService;
use slipway_tests::{Cluster, JobManifest, eventually, example};

use crate::history::assert_published;

/// The values with which the builder uses the sandbox's registry.
pub fn builder_values(cluster: &Cluster) -> String {
    let registry = cluster.registry().replace("127.0.0.1", "http://10.200.0.2");
    format!(
        "builder.registry={registry},builder.settings.registry-mirror=docker.io={registry},addressGuard.allowHosts={{10.200.0.2}}"
    )
}

pub async fn build(cluster: &Cluster, consumer: &async_nats::Client) {
    cluster.provide_root(&Root::BUILDAH).await;
    let file_server = FileServer::start(cluster);
    cluster.apply(&request("iris", file_server.offer(&Sample::new("v1"))).to_string()).await;
    let pods = eventually("the build pod", async || {
        let pods = cluster
            .kubectl(&["get", "pods", "-l=yatai.ai/is-bento-image-builder", "-o=json"])
            .await
            .ok()?;
        anyhow::ensure!(pods.contains("iris"));
        Ok(pods)
    })
    .await;
    assert!(pods.contains(r#""sidecar.istio.io/inject": "false""#), "{pods}");
    let ended = cluster.ended_build("iris").await;
    assert_eq!(ended["status"]["slipway"]["phase"], "Succeeded", "{ended:#}");
    let life = ["created", "running", "queued", "admitted", "succeeded"];
    assert_published(consumer, ended["metadata"]["uid"].as_str().unwrap(), &life).await;
    let bento = cluster.get("bento/iris").await.unwrap();
    let image = format!("--image={}", bento["spec"]["image"].as_str().unwrap());
    cluster.kubectl(&["run", "iris", "--restart=Never", &image]).await.success();
    assert_eq!(cluster.log_of_succeeded("iris").await.trim(), "1034 numpy code weights");
}

/// Its launcher enters its worker with the Role that `training` gave it.
pub async fn mpi_job(cluster: &Cluster) {
    // The kubectl that it is given needs a C library, which busybox lacks.
    cluster.provide("python").await;
    let job = JobManifest::new(Group::Kubeflow, Framework::Mpi, "ring")
        .role("Launcher", 1, "Never", "/etc/mpi/kubexec.sh ring-worker-0 hostname | grep worker-0")
        .pod("Launcher", |pod| pod["containers"][0]["image"] = "python:3.13".into())
        .role("Worker", 1, "Never", "sleep 3600");
    job.policy("cleanPodPolicy", "All").create(cluster).await.reaches(Phase::Succeeded).await;
    let warnings = "--field-selector=type=Warning,involvedObject.name=ring";
    assert_eq!(cluster.kubectl(&["get", "events", warnings]).await.success(), "");
}

/// Its pod reaches the webhook's Service, and trusts it by the CAs that `training` handed out.
pub async fn train_job_reports(cluster: &Cluster) {
    cluster.provide("pytorch").await;
    cluster.apply(&example("train-job.yaml")).await;
    let log = cluster.log_of_succeeded("line-fit-node-0-0").await;
    let status = cluster.get("trainjob/line-fit").await.unwrap()["status"].take();
    assert_eq!(status["trainerStatus"]["progressPercentage"], 100, "{log}");
    cluster.kubectl(&["delete", "trainjob/line-fit", "--cascade=foreground"]).await.success();
}

pub async fn ray_service(cluster: &Cluster, consumer: &async_nats::Client) {
    cluster.provide("ray").await;
    cluster.apply(&example("ray-service.yaml")).await;
    let service = LiveService::named(cluster, "greeter");
    service.serves().await;
    let ask = "until wget -qO- greeter-serve-svc:8000; do sleep 1; done";
    cluster
        .kubectl(&["run", "ask", "--restart=Never", "--image=busybox", "--", "sh", "-c", ask])
        .await
        .success();
    assert!(cluster.log_of_succeeded("ask").await.contains("Hello from release 1"));
    let uid = service.uid().await;
    cluster.kubectl(&["delete", "rayservice/greeter"]).await.success();
    eventually("its clusters to go", async || {
        anyhow::ensure!(cluster.kubectl(&["get", "rayclusters", "-o=name"]).await.ok()?.is_empty());
        Ok(())
    })
    .await;
    assert_published(consumer, &uid, &["created", "queued", "admitted", "running", "deleted"])
        .await;
}

/// Creates a Job in the queue `team`, once the webhook would suspend it.
pub async fn batch_job(cluster: &Cluster, name: &str, pods: u32) {
    let container = serde_json::json!({"name": "c", "image": "busybox", "command": ["true"]});
    let job = serde_json::json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"name": name, "labels": {"slipway.dev/queue": "team"}},
        "spec": {"parallelism": pods, "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}},
    })
    .to_string();
    eventually("the webhook to hold Jobs", async || {
        let dry_run = ["create", "--dry-run=server", "-o=jsonpath={.spec.suspend}", "-f", "-"];
        let suspend =
            slipway_tests::run(cluster.command(cluster.access.kubectl(), &dry_run), &job).await;
        anyhow::ensure!(suspend.ok()? == "true");
        Ok(())
    })
    .await;
    cluster.apply(&job).await;
}
