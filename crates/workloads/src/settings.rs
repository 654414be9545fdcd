//! The flags for work that Slipway does not run.

#[derive(Clone, Debug, clap::Args)]
#[group(id = "workloads")]
#[command(next_help_heading = "Admission")]
pub struct Settings {
    /// The ValidatingWebhookConfiguration that calls this service. The webhook that holds pods and
    /// Jobs in covered namespaces is registered at the same address
    #[arg(long, env = "SLIPWAY_WEBHOOK_CONFIGURATION", value_name = "NAME")]
    #[arg(default_value = "slipway")]
    pub(crate) webhook_configuration: String,

    /// What becomes of a pod that needs quota while the webhook is down
    #[arg(long, env = "SLIPWAY_UNHELD_WORK", value_name = "POLICY", default_value = "start")]
    pub(crate) unheld_work: UnheldWork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum UnheldWork {
    /// It starts, and counts against its queue
    Start,
    /// The API server refuses it
    Refuse,
}
