//! etcd, the API server, the controller manager and the scheduler.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Site, pki};
use crate::host::namespaces::NODE_IP;
use crate::{Process, wait};

/// A client for the few questions that starting up asks of the API server.
pub struct Api {
    client: reqwest::Client,
    url: String,
    token: String,
}

impl Api {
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
pub async fn start(site: &Site) -> Result<Api> {
    let keys = pki::generate(&[
        "127.0.0.1",
        NODE_IP,
        "10.96.0.1",
        "localhost",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ])?;
    let url = format!("https://127.0.0.1:{}", site.ports.api);
    let token = site.access.token.clone();
    let kubeconfig = kubeconfig(&url, &keys.authority, &token);
    crate::host::write_file(&site.access.kubeconfig, 0o600, format!("{kubeconfig:#}"))?;
    site.write("ca.crt", &keys.authority)?;

    let (etcd, etcd_url) = start_etcd(site).await?;
    let server = start_api_server(site, &keys, &etcd_url)?;
    let authority = reqwest::Certificate::from_pem(keys.authority.as_bytes())?;
    let client = crate::http_client().tls_certs_only([authority]).timeout(wait::PROBE_TIMEOUT);
    let api = Api { client: client.build()?, url, token };
    for path in ["/readyz", "/api/v1/namespaces/default"] {
        api.wait_for("the API server", &[&etcd, &server], path).await?;
    }
    Ok(api)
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

async fn start_etcd(site: &Site) -> Result<(Process, String)> {
    // With a node these stay inside, since whoever can write to etcd can run pods as root.
    let (clients, peers) = match site.has_node() {
        true => (2379, 2380),
        false => (site.launcher.port()?, site.launcher.port()?),
    };
    let [clients, peers] = [clients, peers].map(|port| format!("http://127.0.0.1:{port}"));
    let data = format!("--data-dir={}", site.path("etcd").display());
    let cluster = format!("--initial-cluster=default={peers}");
    let mut args = vec![&*data, &cluster];
    args.extend(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    args.extend(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);

    let mut trial = tokio::process::Command::new(site.tools.path("etcd"));
    if trial.args(["--unsafe-no-fsync", "--version"]).output().await?.status.success() {
        args.push("--unsafe-no-fsync");
    }
    Ok((site.spawn("etcd", &args)?, clients))
}

fn start_api_server(site: &Site, keys: &pki::Keys, etcd: &str) -> Result<Process> {
    let tokens = format!("{},admin,admin,system:masters\n", site.access.token);
    let files = [
        ("--tls-cert-file", site.write("api.crt", &keys.certificate)?),
        ("--tls-private-key-file", site.write("api.key", &keys.key)?),
        ("--token-auth-file", site.write("tokens.csv", tokens)?),
        ("--service-account-key-file", site.write("tokens.pub", &keys.token_checking_key)?),
        ("--service-account-signing-key-file", site.write("tokens.key", &keys.token_signing_key)?),
    ];
    let port = site.ports.api.to_string();
    let mut args = vec![
        "--etcd-servers",
        etcd,
        "--secure-port",
        &port,
        "--authorization-mode=RBAC",
        "--allow-privileged=false",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--kubelet-preferred-address-types=InternalIP",
    ];
    args.extend(files.iter().flat_map(|(flag, path)| [*flag, path]));
    if site.has_node() {
        args.extend(["--advertise-address", NODE_IP]);
        // With a policy that lowers requests, a small node runs pods that ask for whole CPUs.
        args.push("--feature-gates=MutatingAdmissionPolicy=true");
        args.push("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
    } else {
        args.extend([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            // Nothing may be there to give namespaces their default account.
            "--disable-admission-plugins=ServiceAccount",
        ]);
    }
    site.spawn("kube-apiserver", &args)
}

/// Starts the controller manager and, with a node, the scheduler.
pub async fn start_controllers(site: &Site, api: &Api) -> Result<()> {
    let kubeconfig = site.kubeconfig_flag();
    let common = ["--leader-elect=false", "--secure-port=0"];
    let rate = ["--kube-api-qps=500", "--kube-api-burst=1000"];
    let own = [
        &*kubeconfig,
        &format!("--root-ca-file={}", site.path("ca.crt").display()),
        &format!("--service-account-private-key-file={}", site.path("tokens.key").display()),
        &format!("--flex-volume-plugin-dir={}", site.path("volume-plugins").display()),
    ];
    let manager = site.spawn("kube-controller-manager", &[&common[..], &rate, &own].concat())?;
    let mut needed = vec![manager];
    if site.has_node() {
        needed.push(site.spawn("kube-scheduler", &[&common[..], &rate, &[&kubeconfig]].concat())?);
    }
    let needed: Vec<_> = needed.iter().collect();
    for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
        let path = format!("/api/v1/namespaces/default/{object}");
        api.wait_for("the controller manager", &needed, &path).await?;
    }
    Ok(())
}
