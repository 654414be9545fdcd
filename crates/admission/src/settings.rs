//! The admission service's flags.

use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "admission")]
#[command(next_help_heading = "Admission")]
pub struct Settings {
    /// Directory with the webhook's tls.crt and tls.key; without it the webhook is off
    #[arg(long, env = "SLIPWAY_WEBHOOK_CERT_DIR", value_name = "DIR")]
    pub(crate) webhook_cert_dir: Option<PathBuf>,

    /// Address of the webhook, which is served over TLS at /validate
    #[arg(long, env = "SLIPWAY_WEBHOOK_LISTEN", value_name = "IP:PORT")]
    #[arg(default_value = "127.0.0.1:9443")]
    pub(crate) webhook_listen: SocketAddr,
}
