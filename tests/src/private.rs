//! A sandbox for one test alone.

use std::ops::Deref;

use serde_json::{Value, json};
use slipway_sandbox::{Environment, Kubernetes, NodeAction, Options, Sandbox, Service, Shape};

use crate::{Cluster, eventually, slipway_binary};

/// A name for a namespace or a sandbox that no other test has.
pub fn unique_name() -> String {
    // The UUID is random from the kernel. `fastrand` seeds itself from the clock, which two tests
    // can read at once.
    format!("test-{}", &uuid::Uuid::new_v4().simple().to_string()[..12])
}

/// The version that `SLIPWAY_TEST_KUBERNETES` asks for.
pub(crate) fn wanted_kubernetes() -> Option<&'static Kubernetes> {
    let version = std::env::var(Kubernetes::VARIABLE).ok()?;
    Some(Kubernetes::named(&version).unwrap_or_else(|error| panic!("{error}")))
}

/// A sandbox with no Slipway service.
pub fn options(shape: Shape) -> Options {
    let plain = Options::new(unique_name(), shape, slipway_binary());
    Options { kubernetes: wanted_kubernetes(), ..plain }
}

/// A sandbox with all of Slipway's services, and nodes whose pods can use these frameworks.
pub fn fleet(nodes: u8, frameworks: &[&str]) -> Options {
    let named = |name: &&str| Environment::named(name).expect("the framework is known");
    let environments = frameworks.iter().map(named).collect();
    Options { nodes, environments, serve: true, ..options(Shape::Node) }
}

/// A [`Cluster`] whose services the test starts and stops. It ends with the test's process.
pub struct Private {
    cluster: Cluster,
    /// Stops, starts and wipes NATS and Postgres; starts services without waiting for them.
    pub sandbox: Sandbox,
}

impl Private {
    pub async fn start(shape: Shape) -> Self {
        Self::start_with(options(shape)).await
    }

    /// Takes what [`options`] or [`fleet`] returns, as in `Options { gpus: 8, ..fleet(3, &[]) }`.
    pub async fn start_with(options: Options) -> Self {
        let sandbox = Sandbox::start(options).await.expect("the sandbox starts");
        Self { cluster: Cluster::join(sandbox.access().clone()).await, sandbox }
    }

    /// Runs `slipway serve NAME FLAGS…` and waits until it is ready.
    pub async fn serve(&self, name: &str, flags: &[&str]) -> Service {
        let service = self.sandbox.serve(name, flags).expect("the service starts");
        service.ready().await.expect("the service becomes ready");
        service
    }

    /// Runs a service that has only these RBAC rules, which must let it list JAXJobs. It may never
    /// be ready.
    pub async fn serve_with_rights(&self, name: &str, flags: &[&str], rules: Value) -> impl Sized {
        let (api_version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "narrow"}));
        let role = json!({"apiVersion": api_version, "kind": "ClusterRole", "metadata": metadata, "rules": rules});
        self.apply(&role.to_string()).await;
        let bind =
            ["create", "clusterrolebinding", "narrow", "--clusterrole=narrow", "--user=narrow"];
        self.kubectl(&bind).await.success();
        let list = ["get", "jaxjobs", "--as=narrow"];
        eventually("the rights to hold", async || self.kubectl(&list).await.ok()).await;
        let file = self.kubeconfig_of(|user| user["as"] = "narrow".into());
        let args = [&["serve", name, "--listen=127.0.0.1:0"], flags].concat();
        let mut serve = self.command(slipway_binary(), &args);
        let process =
            self.sandbox.spawn(&format!("slipway-{name}"), serve.env("KUBECONFIG", file.path()));
        (process.expect("the service starts"), file)
    }

    /// Kills the node's kubelet, runtime and pods at once, without closing their connections.
    pub async fn power_off(&self, node: &str) {
        self.act_on(node, NodeAction::PowerOff).await;
    }

    /// Cuts the node's network, while everything on it runs on.
    pub async fn cut_off(&self, node: &str) {
        self.act_on(node, NodeAction::CutOff).await;
    }

    /// Has the node's kubelet evict its pods for `PIDPressure`, until the node is restored.
    /// Returns once the node is tainted for it, by when evictions may have begun.
    pub async fn put_under_pressure(&self, node: &str) {
        self.act_on(node, NodeAction::Pressure).await;
    }

    /// Kills only the kubelet, which restarts after a back-off.
    pub async fn kill_kubelet(&self, node: &str) {
        self.act_on(node, NodeAction::KillKubelet).await;
    }

    /// Ends the node's faults, booting it if it is off, and waits until it is Ready.
    pub async fn restore(&self, node: &str) {
        self.act_on(node, NodeAction::Restore).await;
    }

    async fn act_on(&self, node: &str, action: NodeAction) {
        let done = self.access.act_on_node(node, action).await;
        done.unwrap_or_else(|error| panic!("{action:?} of {node} failed: {error:#}"));
    }
}

impl Deref for Private {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
