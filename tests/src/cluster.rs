//! A test's own namespace in a sandbox.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use slipway_sandbox::{Access, Environment, log_tail};
use tempfile::NamedTempFile;

use crate::private::wanted_kubernetes;
use crate::{Output, eventually, run, slipway_binary, unique_name};

/// A fresh namespace, which is the default one of the client and of every command. Dropping it
/// deletes the namespace, after printing its state and the services' logs if the test panicked.
pub struct Cluster {
    pub access: Access,
    pub namespace: String,
    /// A cluster administrator.
    pub client: kube::Client,
    kubeconfig: NamedTempFile,
}

impl Cluster {
    /// Joins the sandbox that the tests were started in, which has a node and all services.
    pub async fn shared() -> Self {
        let name = std::env::var("SLIPWAY_SANDBOX").expect(
            "this test needs a sandbox: run `cargo xtask test`, or `slipway sandbox up` and then \
             `slipway sandbox exec -- cargo nextest run --workspace`",
        );
        let access = Access::find(&name).expect("the shared sandbox is up");
        assert!(access.registry.is_some(), "the shared sandbox needs a node, so no --api-only");
        if let Some(wanted) = wanted_kubernetes() {
            assert_eq!(access.kubernetes, wanted.version, "the shared sandbox's Kubernetes");
        }
        Self::join(access).await
    }

    /// Makes a namespace in any sandbox.
    pub async fn join(access: Access) -> Self {
        slipway_runtime::install_crypto();
        let namespace = unique_name();
        let (kubeconfig, client) =
            connect(&access, &namespace).await.expect("the kubeconfig works");
        let cluster = Self { access, namespace, client, kubeconfig };
        cluster.kubectl(&["create", "namespace", &cluster.namespace]).await.success();
        if cluster.access.registry.is_some() {
            // Pods are refused until then.
            eventually("the default account", async || cluster.get("serviceaccount/default").await)
                .await;
        }
        cluster
    }

    /// A command with the sandbox's variables, for tests that need more than its output.
    pub fn command(&self, program: impl Into<OsString>, args: &[&str]) -> Command {
        let mut command = self.access.command(program);
        command.args(args).env("KUBECONFIG", self.kubeconfig.path());
        command
    }

    /// A kubeconfig like the cluster's own, for another user.
    pub fn kubeconfig_of(&self, change: impl FnOnce(&mut Value)) -> tempfile::NamedTempFile {
        let config = std::fs::read(&self.access.kubeconfig).expect("the sandbox has one");
        let mut config: Value = serde_json::from_slice(&config).expect("it is JSON");
        config["contexts"][0]["context"]["namespace"] = self.namespace.as_str().into();
        change(&mut config["users"][0]["user"]);
        let file = tempfile::NamedTempFile::new().expect("a file can be made");
        std::fs::write(&file, config.to_string()).expect("it can be written");
        file
    }

    pub async fn kubectl(&self, args: &[&str]) -> Output {
        run(self.command(self.access.kubectl(), args), "").await
    }

    pub async fn slipway(&self, args: &[&str]) -> Output {
        self.slipway_with_input(args, "").await
    }

    pub async fn slipway_with_input(&self, args: &[&str], input: &str) -> Output {
        run(self.command(slipway_binary(), args), input).await
    }

    /// Applies YAML or JSON documents with kubectl.
    pub async fn apply(&self, manifest: &str) {
        run(self.command(self.access.kubectl(), &["apply", "-f", "-"]), manifest).await.success();
    }

    /// An object such as `pod/a`, or a list such as `pods`.
    pub async fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", what, "-o", "json"]).await.ok()?)?)
    }

    /// Waits until the pod has succeeded, and returns its log. Panics at once if it fails.
    pub async fn log_of_succeeded(&self, pod: &str) -> String {
        let phase = eventually(&format!("pod {pod} to end"), async || {
            let status = self.get(&format!("pod/{pod}")).await?["status"].take();
            ensure!(status["phase"] == "Succeeded" || status["phase"] == "Failed", "{status}");
            Ok(status["phase"].clone())
        })
        .await;
        let log = self.kubectl(&["logs", pod]).await.success();
        assert_eq!(phase, "Succeeded", "pod {pod} printed:\n{log}");
        log
    }

    /// Lets pods use a Python framework's image.
    pub async fn provide(&self, framework: &str) {
        let registry = self.access.registry.as_ref().expect("the sandbox has a node");
        let environment = Environment::named(framework).expect("the framework is known");
        environment.provide(registry).await.expect("the framework can be installed");
    }

    fn print_state(&self) {
        // `logs` needs a selector, and this one matches every pod.
        let logs = ["logs", "--selector=!none", "--tail=20", "--prefix", "--ignore-errors"];
        for listing in [&["get", "pods,services", "-o", "wide"][..], &["events"], &logs] {
            let _ =
                self.command(self.access.kubectl(), listing).arg("--request-timeout=5s").status();
        }
        for log in std::fs::read_dir(self.access.logs()).into_iter().flatten().flatten() {
            let name = log.file_name().to_string_lossy().into_owned();
            if name.starts_with("slipway-") || name.starts_with("nats-server") {
                eprintln!("{}", log_tail(&log.path(), 60));
            }
        }
    }
}

async fn connect(access: &Access, namespace: &str) -> Result<(NamedTempFile, kube::Client)> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(&access.kubeconfig)?)?;
    config["contexts"][0]["context"]["namespace"] = namespace.into();
    let file = NamedTempFile::new()?;
    std::fs::write(file.path(), config.to_string())?;
    let config = Kubeconfig::read_from(file.path())?;
    let mut config =
        kube::Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    Ok((file, crate::clients::kubernetes(config)?))
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_state();
        }
        let delete =
            ["delete", "namespace", &self.namespace, "--wait=false", "--request-timeout=5s"];
        let _ = self.command(self.access.kubectl(), &delete).output();
    }
}
