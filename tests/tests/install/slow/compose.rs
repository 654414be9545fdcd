//! `docker compose up`, on a real engine, from the committed Dockerfile and compose file.

use std::os::unix::fs::chown;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_sandbox::Docker;
use slipway_tests::{JobManifest, Output, Private, Shape, run, run_within, slipway_binary};
use tempfile::TempDir;

use super::{bases, images};
use crate::history::{QUEUED_LIFE, add_queue, assert_published, assert_recorded};
use crate::tools::{SERVICES, items, repository};

/// The first `up` compiles Slipway.
const BUILD_PATIENCE: Duration = Duration::from_secs(25 * 60);
const TUNNEL: [&str; 2] = ["tunnel", "tunnel-host"];

/// Someone who has Docker, a checkout and a kubeconfig, and has set nothing.
struct User {
    docker: Docker,
    home: TempDir,
}

impl User {
    fn new(docker: Docker, kubeconfig: &Path) -> Self {
        let home = TempDir::new().unwrap();
        let file = home.path().join(".kube/config");
        std::fs::create_dir(home.path().join(".kube")).unwrap();
        // Keeps the mode 0600.
        std::fs::copy(kubeconfig, &file).unwrap();
        chown(file, Some(1234), Some(1234)).unwrap();
        Self { docker, home }
    }

    async fn compose(&self, line: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = self.docker.command(&["compose"]);
        command.args(line.split(' ')).current_dir(repository(""));
        command.env("HOME", self.home.path()).envs(variables.iter().copied());
        run_within(BUILD_PATIENCE, command, "").await
    }

    async fn up(&self, variables: &[(&str, &str)]) {
        if let Err(error) = self.compose("up --wait", variables).await.ok() {
            panic!("{error}\n{}", self.compose("logs --tail=40", variables).await.stdout);
        }
    }

    /// What `setup` says when it refuses.
    async fn refusal(&self, variables: &[(&str, &str)]) -> String {
        assert_ne!(self.compose("up --wait", variables).await.code, Some(0));
        let running = self.compose("ps --services", variables).await.success();
        assert!(!running.lines().any(|name| SERVICES.contains(&name)), "{running}");
        self.compose("logs setup", variables).await.success()
    }
}

#[tokio::test]
async fn one_command_serves_the_cluster_and_history_outlasts_down() {
    let cluster = Private::start(Shape::Node).await;
    cluster.kubectl(&["delete", "crds", "--all"]).await.success();
    cluster.apply(&anothers_crd()).await;
    let user = User::new(cluster.sandbox.start_docker().await.unwrap(), &cluster.access.kubeconfig);
    images::provide_stores(&cluster).await;
    bases::provide(&cluster, &user.docker).await;
    nothing_is_published_beyond_loopback(&user).await;

    // On ports that the sandbox forwards to this process.
    let nats_port = cluster.sandbox.port().unwrap().to_string();
    let server_port = cluster.access.url.rsplit(':').next().unwrap();
    user.up(&[("SLIPWAY_SERVER_PORT", server_port), ("SLIPWAY_NATS_PORT", &nats_port)]).await;
    let kept = cluster.get("crd/tfjobs.kubeflow.org").await.unwrap();
    assert_eq!(kept["spec"]["versions"][0]["name"], "v9");

    add_queue(&cluster, 2).await;
    let job = JobManifest::workers("a", 2, "Never", "true").create(&cluster).await;
    job.reaches(Phase::Succeeded).await;
    assert_recorded(&cluster, &job.uid, &QUEUED_LIFE).await;
    let consumer = async_nats::ConnectOptions::new()
        .user_and_password("consumer".into(), "consumer".into())
        .connect(format!("127.0.0.1:{nats_port}"));
    assert_published(&consumer.await.unwrap(), &job.uid, &QUEUED_LIFE).await;

    user.compose("down", &[]).await.success();
    // So that history cannot be rebuilt from the cluster.
    cluster.kubectl(&["delete", "jaxjob/a"]).await.success();
    user.up(&[]).await;
    let mut history = cluster.access.command_inside(slipway_binary());
    history.args(["history", "-A", "-o=json", "--url=http://127.0.0.1:8080"]);
    let history = run(history, "").await.success();
    assert!(history.contains(&job.uid) && history.contains("Succeeded"), "{history}");
    user.compose("down", &[]).await.success();

    refuses_another_cluster(&user, &cluster).await;
    only_observes_beside_a_helm_install(&user, &cluster).await;
}

fn anothers_crd() -> String {
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let spec = json!({
        "group": "kubeflow.org", "scope": "Namespaced", "names": {"kind": "TFJob", "plural": "tfjobs"},
        "versions": [{"name": "v9", "served": true, "storage": true, "schema": schema}],
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "tfjobs.kubeflow.org"}, "spec": spec,
    })
    .to_string()
}

async fn nothing_is_published_beyond_loopback(user: &User) {
    let config = user.compose("--profile=monitoring config --format=json", &[]).await.success();
    let config: Value = serde_json::from_str(&config).unwrap();
    for (name, service) in config["services"].as_object().unwrap() {
        let on_loopback = |port: &Value| port["host_ip"] == "127.0.0.1";
        assert!(items(&service["ports"]).iter().all(on_loopback), "{name}");
        let is_helper = name == "setup" || TUNNEL.contains(&&**name);
        assert!(is_helper || service["healthcheck"]["test"].is_array(), "{name}");
    }
}

async fn refuses_another_cluster(user: &User, cluster: &Private) {
    // A second control plane, on the first one's loopback.
    let name = format!("--sandbox={}", slipway_tests::unique_name());
    let sandbox = |verb: &[&str]| {
        let mut command = cluster.access.command_inside(slipway_binary());
        command.arg("sandbox").arg(verb[0]).arg(&name).args(&verb[1..]);
        command
    };
    run(sandbox(&["up", "--api-only", "--no-serve"]), "").await.success();
    let kubeconfig = run(sandbox(&["exec", "--", "printenv", "KUBECONFIG"]), "").await.success();
    let said = user.refusal(&[("KUBECONFIG", kubeconfig.trim())]).await;
    run(sandbox(&["down"]), "").await.success();
    assert!(said.contains("this is not the cluster whose history"), "{said}");
}

async fn only_observes_beside_a_helm_install(user: &User, cluster: &Private) {
    let chart = crate::tools::render("observe=false").await;
    let mut deployment = chart.into_iter().find(|it| it["kind"] == "Deployment").unwrap();
    deployment["metadata"]["namespace"] = cluster.namespace.clone().into();
    cluster.apply(&deployment.to_string()).await;
    let said = user.refusal(&[]).await;
    assert!(said.contains(&format!("in the namespace {}", cluster.namespace)), "{said}");

    cluster.kubectl(&["delete", "crds", "--all"]).await.success();
    user.up(&[("SLIPWAY_OBSERVE", "true")]).await;
    let crds = cluster.kubectl(&["get", "crds", "-o=name"]).await.success();
    assert!(crds.lines().all(|name| name.ends_with(".slipway.dev")), "{crds}");
}
