//! `slipway erase`.

use anyhow::{Context, bail};
use slipway_client::Job;

use crate::connection::{Connection, explain_server};
use crate::target::Target;
use crate::{output, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME, if only one job in history has had it
    #[arg(required_unless_present = "uid")]
    job: Option<Target>,
    /// The job's UID, in place of its name
    #[arg(long, conflicts_with = "job")]
    uid: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (server, namespace) = args.connection.server().await?;
    let job = if let Some(target) = &args.job {
        let mut jobs = target.list_in_history(&server, &namespace, 10).await?;
        // An erasure cannot be undone, so it never guesses.
        if jobs.len() > 1 {
            let row = |Job { uid, created_at, kind, phase, .. }: &Job| {
                format!("\n  {uid}  {}  {kind} {phase}", output::time(*created_at))
            };
            let rows: String = jobs.iter().map(row).collect();
            bail!("several jobs have had that name; choose one with --uid:{rows}");
        }
        jobs.pop().with_context(|| format!("{} in history", target.not_found(&namespace)))?
    } else {
        let job = server.job(args.uid.as_deref().unwrap_or_default()).await;
        job.map_err(explain_server)?.context("history has no job with this UID that you may get")?
    };
    server.erase(&job.uid).await.map_err(explain_server)?;
    let kind = slipway_kinds::qualified_kind(&job).to_lowercase();
    terminal::print_status(&format!("{kind}/{} erased", job.name));
    Ok(())
}
