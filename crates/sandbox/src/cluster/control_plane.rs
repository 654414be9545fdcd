//! etcd, the API server, the controller manager and the scheduler.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::{SandboxContext, pki};
use crate::host::network::CONTROL_PLANE_IP;
use crate::{Kubernetes, Process, wait};

pub const NODE_KUBECONFIG: &str = "node-kubeconfig";

/// A minimal client of the API server, for readiness checks and node patches.
pub struct Api {
    client: reqwest::Client,
    url: String,
    token: String,
}

impl Api {
    pub fn new(ctx: &SandboxContext) -> Result<Self> {
        let authority = reqwest::Certificate::from_pem(&std::fs::read(ctx.path("ca.crt"))?)?;
        let client = crate::http_client().tls_certs_only([authority]).timeout(wait::PROBE_TIMEOUT);
        let url = url(ctx, "127.0.0.1");
        let token = ctx.access.token.clone();
        Ok(Self { client: client.build()?, url, token })
    }

    /// Applies a merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        let request = self.client.patch(format!("{}{path}", self.url)).bearer_auth(&self.token);
        let request = request.header(CONTENT_TYPE, "application/merge-patch+json");
        request.body(patch.to_string()).send().await?.error_for_status()?;
        Ok(())
    }

    async fn get(&self, path: &str) -> Result<reqwest::Response> {
        let request = self.client.get(format!("{}{path}", self.url)).bearer_auth(&self.token);
        Ok(request.send().await?.error_for_status()?)
    }

    async fn wait_for(&self, what: &str, needed: &[&Process], path: &str) -> Result<()> {
        wait::until(what, needed, || async { self.get(path).await.map(drop) }).await
    }

    /// Waits until the object at `path` passes `check`.
    pub async fn wait_for_object(
        &self,
        what: &str,
        needed: &[&Process],
        path: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        wait::until(what, needed, || async {
            let object: Value = self.get(path).await?.json().await?;
            ensure!(check(&object), "its status is {}", object["status"]);
            Ok(())
        })
        .await
    }
}

pub fn has_condition(object: &Value, kind: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// Starts etcd and the API server, and writes the kubeconfig.
pub async fn start(ctx: &SandboxContext) -> Result<Api> {
    let keys = pki::generate(&[
        "127.0.0.1",
        CONTROL_PLANE_IP,
        "10.96.0.1",
        "localhost",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ])?;
    let token = &ctx.access.token;
    let config_for = |host| format!("{:#}", kubeconfig(&url(ctx, host), &keys.authority, token));
    crate::host::write_file(&ctx.access.kubeconfig, 0o600, config_for("127.0.0.1"))?;
    ctx.write(NODE_KUBECONFIG, config_for(CONTROL_PLANE_IP))?;
    ctx.write("ca.crt", &keys.authority)?;
    ctx.write("api.crt", &keys.certificate)?;
    ctx.write("api.key", &keys.key)?;
    ctx.write("tokens.csv", format!("{token},admin,admin,system:masters\n"))?;
    ctx.write("tokens.pub", &keys.token_checking_key)?;
    ctx.write("tokens.key", &keys.token_signing_key)?;

    let etcd = start_etcd(ctx).await?;
    let server = start_api_server(ctx, ctx.ports.api)?;
    let api = Api::new(ctx)?;
    for path in ["/readyz", "/api/v1/namespaces/default"] {
        api.wait_for("the API server", &[&etcd, &server], path).await?;
    }
    Ok(api)
}

fn url(ctx: &SandboxContext, host: &str) -> String {
    format!("https://{host}:{}", ctx.ports.api)
}

fn kubeconfig(url: &str, authority: &str, token: &str) -> Value {
    let authority = BASE64_STANDARD.encode(authority);
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{
            "name": "sandbox",
            "cluster": {"server": url, "certificate-authority-data": authority},
        }],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "admin"}}],
        "current-context": "sandbox",
    })
}

async fn start_etcd(ctx: &SandboxContext) -> Result<Process> {
    let [clients, peers] = ctx.ports.etcd.map(|port| format!("http://127.0.0.1:{port}"));
    let data = format!("--data-dir={}", ctx.path("etcd").display());
    let cluster = format!("--initial-cluster=default={peers}");
    let mut args = vec![&*data, &cluster];
    args.extend(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    args.extend(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);

    let mut probe = tokio::process::Command::new(ctx.tools.path("etcd"));
    if probe.args(["--unsafe-no-fsync", "--version"]).output().await?.status.success() {
        args.push("--unsafe-no-fsync");
    }
    ctx.spawn("etcd", &args)
}

pub fn start_api_server(ctx: &SandboxContext, port: u16) -> Result<Process> {
    let files = [
        ("--tls-cert-file", "api.crt"),
        ("--tls-private-key-file", "api.key"),
        ("--token-auth-file", "tokens.csv"),
        ("--service-account-key-file", "tokens.pub"),
        ("--service-account-signing-key-file", "tokens.key"),
    ]
    .map(|(flag, file)| (flag, ctx.path(file).display().to_string()));
    let port = port.to_string();
    let etcd = format!("http://127.0.0.1:{}", ctx.ports.etcd[0]);
    let mut args = vec![
        "--etcd-servers",
        &etcd,
        "--secure-port",
        &port,
        "--authorization-mode=RBAC",
        "--allow-privileged=false",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--kubelet-preferred-address-types=InternalIP",
    ];
    args.extend(files.iter().flat_map(|(flag, path)| [*flag, path]));
    if ctx.has_node() {
        args.extend(["--advertise-address", CONTROL_PLANE_IP]);
        // With a policy that lowers requests, a small node runs pods that ask for whole CPUs.
        if ctx.access.kubernetes == Kubernetes::NEWEST.version {
            args.push("--feature-gates=MutatingAdmissionPolicy=true");
            args.push("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
        }
    } else {
        args.extend([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            // Without a controller manager, namespaces have no default ServiceAccount.
            "--disable-admission-plugins=ServiceAccount",
        ]);
    }
    ctx.spawn("kube-apiserver", &args)
}

const SINGLE_INSTANCE_FLAGS: [&str; 2] = ["--leader-elect=false", "--secure-port=0"];

pub fn start_controller_manager(ctx: &SandboxContext, flags: &[&str]) -> Result<Process> {
    let own = [
        &*ctx.kubeconfig_flag(),
        &format!("--root-ca-file={}", ctx.path("ca.crt").display()),
        &format!("--service-account-private-key-file={}", ctx.path("tokens.key").display()),
        &format!("--flex-volume-plugin-dir={}", ctx.path("volume-plugins").display()),
    ];
    ctx.spawn("kube-controller-manager", &[&SINGLE_INSTANCE_FLAGS[..], &own, flags].concat())
}

/// Starts the controller manager and, with a node, the scheduler.
pub async fn start_controllers(ctx: &SandboxContext, api: &Api) -> Result<()> {
    let rate = ["--kube-api-qps=500", "--kube-api-burst=1000"];
    let mut needed = vec![start_controller_manager(ctx, &rate)?];
    if ctx.has_node() {
        let kubeconfig = ctx.kubeconfig_flag();
        let flags = [&SINGLE_INSTANCE_FLAGS[..], &rate, &[&kubeconfig]].concat();
        needed.push(ctx.spawn("kube-scheduler", &flags)?);
    }
    let needed: Vec<_> = needed.iter().collect();
    for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
        let path = format!("/api/v1/namespaces/default/{object}");
        api.wait_for("the controller manager", &needed, &path).await?;
    }
    Ok(())
}
