//! `slipway erase`.

use std::process::ExitCode;

use anyhow::{Context, bail};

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

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (server, namespace) = args.connection.server().await?;
    let job = if let Some(target) = &args.job {
        let mut jobs = target.list_in_history(&server, &namespace, 10).await?;
        // An erasure cannot be undone, so it never guesses.
        if jobs.len() > 1 {
            let rows = jobs.iter().map(|job| {
                format!(
                    "\n  {}  {}  {} {}",
                    job.uid,
                    output::time(job.created_at),
                    job.kind,
                    job.phase
                )
            });
            bail!(
                "several jobs have had that name; choose one with --uid:{}",
                String::from_iter(rows)
            );
        }
        jobs.pop().with_context(|| format!("{} in history", target.not_found(&namespace)))?
    } else {
        let job = server.job(args.uid.as_deref().unwrap_or_default()).await;
        job.map_err(explain_server)?.context("history has no job with this UID that you may get")?
    };
    server.erase(&job.uid).await.map_err(explain_server)?;
    let kind = output::qualified_kind(&job).to_lowercase();
    terminal::announce(&format!("{kind}/{} erased", job.name));
    Ok(ExitCode::SUCCESS)
}
