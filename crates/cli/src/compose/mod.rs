//! `slipway helper compose`: what lets `docker compose up` work from the user's own kubeconfig.

mod kubeconfig;
mod setup;
mod tunnel;

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The volume that all containers share
    #[arg(long, default_value = "/etc/slipway")]
    volume: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check the cluster, apply the CRDs, and write the services' kubeconfig
    Setup(setup::Args),
    /// On the containers' network: pass connections on to the tunnel's socket
    Tunnel,
    /// On the host's network: pass the socket's connections on to the API server
    TunnelHost,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match args.command {
        Command::Setup(setup) => setup::run(&setup, &args.volume).await,
        Command::Tunnel => tunnel::container_end(&args.volume).await,
        Command::TunnelHost => tunnel::host_end(&args.volume).await,
    }
}
