//! The operator's settings that shape a job's objects.

use crate::network::Network;

const WAIT_IMAGE: &str = "alpine:3.10";
const WAIT_TRIES: u32 = 1800;

/// The default images are upstream's, so that those already mirrored into a cluster keep working.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The image of the init container in which PyTorch workers and some MPI launchers wait for DNS
    #[arg(long, env = "SLIPWAY_WAIT_IMAGE", default_value = WAIT_IMAGE)]
    pub wait_image: String,

    /// How many lookups it makes, a second apart, before it fails; 0 leaves the container out
    #[arg(long, env = "SLIPWAY_WAIT_TRIES", default_value_t = WAIT_TRIES)]
    pub wait_tries: u32,

    /// The image that copies kubectl into an MPI launcher [default: upstream's, for each group]
    #[arg(long, env = "SLIPWAY_KUBECTL_DELIVERY_IMAGE")]
    pub kubectl_delivery_image: Option<String>,

    /// Make PodGroups for this scheduler: volcano, or one built on scheduler-plugins
    #[arg(long = "gang-scheduler-name", env = "SLIPWAY_GANG_SCHEDULER_NAME")]
    pub gang_scheduler: Option<String>,

    /// The network of a job that has no annotation slipway.dev/network
    #[arg(long, env = "SLIPWAY_NETWORK", value_enum, default_value_t)]
    pub network: Network,

    /// Ends long host names and a shared network's search path, such as cluster.local
    #[arg(long, env = "SLIPWAY_CLUSTER_DOMAIN")]
    pub cluster_domain: Option<String>,

    /// Keep Istio's sidecar off job pods, unless their templates ask for it
    #[arg(long, env = "SLIPWAY_DISABLE_ISTIO_SIDECAR")]
    pub disable_istio_sidecar: bool,

    /// The webhook's address as pods reach it. With it, TrainJobs can report their progress
    #[arg(long, env = "SLIPWAY_PROGRESS_URL", value_name = "URL", value_parser = https_root)]
    pub progress_url: Option<String>,

    /// The ValidatingWebhookConfiguration whose caBundle those pods get
    #[arg(long, env = "SLIPWAY_PROGRESS_CA_FROM", value_name = "NAME", requires = "progress_url")]
    pub progress_ca_from: Option<String>,
}

/// Pods send a token there, so it must have TLS.
fn https_root(text: &str) -> Result<String, &'static str> {
    let url = text.trim_end_matches('/');
    let host = url.strip_prefix("https://").filter(|host| !host.contains([' ', '?', '#']));
    host.map(|_| url.to_owned()).ok_or("expected a URL such as https://slipway-webhook.slipway.svc")
}

impl Default for Options {
    fn default() -> Self {
        Self {
            wait_image: WAIT_IMAGE.to_owned(),
            wait_tries: WAIT_TRIES,
            kubectl_delivery_image: None,
            gang_scheduler: None,
            network: Network::default(),
            cluster_domain: None,
            disable_istio_sidecar: false,
            progress_url: None,
            progress_ca_from: None,
        }
    }
}
