use std::net::SocketAddr;

use crate::SecretUrl;

/// The settings that every service shares.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "runtime")]
pub struct Settings {
    /// NATS servers with JetStream, separated by commas; may hold `user:password@` or `token@`
    #[arg(long, env = "SLIPWAY_NATS_URL", hide_env_values = true, value_name = "URL")]
    #[arg(default_value = "nats://127.0.0.1:4222")]
    pub nats_url: SecretUrl,

    /// Address for health, metrics and the REST API
    #[arg(long, env = "SLIPWAY_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,

    /// Name of this cluster in events and history
    #[arg(long, env = "SLIPWAY_CLUSTER_NAME", value_name = "NAME", default_value = "default")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub cluster_name: String,

    /// Namespace of the Leases [default: the pod's own, or the kubeconfig's]
    #[arg(long, env = "SLIPWAY_LEASE_NAMESPACE", value_name = "NAMESPACE")]
    pub lease_namespace: Option<String>,

    /// How long a silent leader keeps its Lease
    #[arg(long, env = "SLIPWAY_LEASE_SECONDS", value_name = "SECONDS", default_value_t = 15)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=3600))]
    pub lease_seconds: u16,

    /// Form of the logs, which go to standard error
    #[arg(long, env = "SLIPWAY_LOG_FORMAT", value_name = "FORMAT", default_value = "auto")]
    pub log_format: LogFormat,

    /// Least level logged, with optional targets: `info,slipway_status=debug`
    #[arg(long, env = "SLIPWAY_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: String,

    /// OTLP/gRPC collector that receives traces, such as `http://collector:4317`
    #[arg(long, env = "SLIPWAY_OTLP_ENDPOINT", hide_env_values = true, value_name = "URL")]
    pub otlp_endpoint: Option<SecretUrl>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// Text on a terminal, JSON elsewhere
    Auto,
    Json,
    Text,
}
