//! The flags that say where the cluster and the server are, and errors that say what to do.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use kube::api::DynamicObject;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Config};
use slipway_client::{Credentials, Error, Server};
use slipway_kinds::Kind;
use slipway_resources::json::Lenient;

use crate::target;

pub const WEBHOOK: &str = "validate.slipway.dev";
pub const INSTALL_CRDS: &str = "install them with `slipway crds | kubectl apply -f -`";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The namespace [default: the context's]
    #[arg(short, long, value_parser = target::parse_name)]
    pub namespace: Option<String>,
    /// The kubeconfig file [default: $KUBECONFIG, or else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The Slipway server, which has history and events
    #[arg(long, env = "SLIPWAY_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// A bearer token for the Slipway server [default: the kubeconfig's]
    #[arg(long, env = "SLIPWAY_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
}

impl Connection {
    pub async fn cluster(&self) -> anyhow::Result<Cluster> {
        let mut config = self.config().await?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        // As in kubectl, the environment's proxy is not for loopback.
        let from_environment =
            ["HTTPS_PROXY", "https_proxy"].iter().any(|name| std::env::var_os(name).is_some());
        if from_environment
            && matches!(config.cluster_url.host(), Some("127.0.0.1" | "localhost" | "[::1]"))
        {
            config.proxy_url = None;
        }
        let url = config.cluster_url.to_string();
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let client = config.try_into().context("cannot connect as the kubeconfig says")?;
        Ok(Cluster { client, namespace, connection: self.clone(), url })
    }

    /// The server, and the namespace to ask it about. A kubeconfig is optional; it supplies the
    /// default token and namespace.
    pub async fn server(&self) -> anyhow::Result<(Server, String)> {
        let Some(url) = &self.url else {
            bail!(
                "history and events come from the Slipway server; give its address with --url or \
                 SLIPWAY_URL (`kubectl port-forward` reaches one that has no Ingress)"
            );
        };
        let config = match self.config().await {
            Err(error) if self.kubeconfig.is_some() || self.context.is_some() => return Err(error),
            config => config.ok(),
        };
        let credentials = match (self.token.as_deref().filter(|it| !it.is_empty()), &config) {
            (Some(token), _) => Credentials::token(token)?,
            (None, Some(config)) => Credentials::from_kubeconfig(config)?,
            (None, None) => Credentials::default(),
        };
        let namespace = self.namespace.clone().or(config.map(|config| config.default_namespace));
        Ok((Server::new(url, credentials)?, namespace.unwrap_or_else(|| "default".to_owned())))
    }

    async fn config(&self) -> anyhow::Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let loaded = match self.kubeconfig.as_ref().map(Kubeconfig::read_from) {
            Some(Ok(kubeconfig)) => Config::from_custom_kubeconfig(kubeconfig, &options).await,
            Some(Err(error)) => Err(error),
            None if self.context.is_some() => Config::from_kubeconfig(&options).await,
            None => Config::from_kubeconfig(&options)
                .await
                .or_else(|error| Config::incluster().or(Err(error))),
        };
        loaded.map_err(|error| {
            anyhow!(
                "cannot load a kubeconfig: {error}\nName one with --kubeconfig or KUBECONFIG, or \
                 start a throwaway cluster with `slipway sandbox up`."
            )
        })
    }
}

pub struct Cluster {
    pub client: kube::Client,
    pub namespace: String,
    /// The flags that chose this cluster, which also say where its history is.
    pub connection: Connection,
    url: String,
}

impl Cluster {
    pub fn api(&self, kind: Kind, namespace: &str) -> Api<Lenient<DynamicObject>> {
        Api::namespaced_with(self.client.clone(), namespace, &kind.resource())
    }

    pub fn explain(&self, error: kube::Error) -> anyhow::Error {
        let url = &self.url;
        match &error {
            kube::Error::Api(status) if status.code == 401 => anyhow!(
                "Kubernetes at {url} does not accept your credentials; log in again, or choose \
                 another --context"
            ),
            kube::Error::Api(status) => anyhow!("{}", status.message.trim_end()),
            kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_) => {
                anyhow!(
                    "cannot reach Kubernetes at {url}: {}\nCheck that the cluster is up and that \
                     this is the context you mean (--context, --kubeconfig).",
                    anyhow!(error).root_cause()
                )
            }
            _ => anyhow!("a request to Kubernetes at {url} failed: {error}"),
        }
    }
}

/// Adds advice on which flags to check to an error from the server.
pub fn explain_server(error: Error) -> anyhow::Error {
    let advice = match &error {
        Error::NoToken => "Pass the token with --token or SLIPWAY_TOKEN.",
        Error::Unreachable { .. } => {
            "Check --url or SLIPWAY_URL, and that `slipway serve server` runs there."
        }
        Error::Unreadable(_) => "Check --url or SLIPWAY_URL.",
        _ => return error.into(),
    };
    anyhow!("{:#}\n{advice}", anyhow!(error))
}

/// The API server has no reason or cause for this, and names the webhook only in its message.
pub fn is_denied_by_webhook(error: &kube::Error) -> bool {
    error.to_string().contains(&format!("\"{WEBHOOK}\" denied"))
}

/// The HTTP status of an error from the API server.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Moves connection flags from before the command's name to after it, since kubectl takes
/// `-n team get pods`. They are not global flags because `serve` and `sandbox` have no use for them.
pub fn command_first(mut args: Vec<OsString>) -> Vec<OsString> {
    const FLAGS: [&str; 6] = ["-n", "--namespace", "--kubeconfig", "--context", "--url", "--token"];
    let mut command = 1;
    while let Some(arg) = args.get(command).and_then(|arg| arg.to_str()) {
        match arg.split_once('=') {
            None if FLAGS.contains(&arg) => command += 2,
            Some((flag, _)) if FLAGS.contains(&flag) => command += 1,
            _ => break,
        }
    }
    if let Some(leading) = args.get_mut(1..=command) {
        leading.rotate_right(1);
    }
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_flags_may_precede_the_command() {
        for (typed, parsed) in [
            ("slipway -n a --context=b logs -f c", "slipway logs -n a --context=b -f c"),
            ("slipway list -n a", "slipway list -n a"),
            ("slipway -n", "slipway -n"),
            ("slipway", "slipway"),
        ] {
            let args = command_first(typed.split(' ').map(OsString::from).collect());
            assert_eq!(args.join(" ".as_ref()), parsed);
        }
    }
}
