//! The Ray service's flags.

pub const DEFAULT_CLUSTER_DOMAIN: &str = "cluster.local";

#[derive(Clone, Debug, clap::Args)]
#[group(id = "ray")]
#[command(next_help_heading = "Ray")]
pub struct Settings {
    /// How to reach Ray's dashboards
    #[arg(long, env = "SLIPWAY_DASHBOARD_ROUTE", value_name = "ROUTE", default_value = "auto")]
    pub(crate) dashboard_route: Route,

    /// Do not wait for history before a RayJob deletes itself, as no status service runs
    #[arg(long, env = "SLIPWAY_WITHOUT_HISTORY")]
    pub(crate) without_history: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Route {
    /// Direct in a pod, and by proxy elsewhere
    Auto,
    /// To each head's own address
    Direct,
    /// Through the Kubernetes API server
    Proxy,
}
