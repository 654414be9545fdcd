//! `slipway code`.

use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use flate2::read::GzDecoder;
use serde_json::json;
use slipway_client::{Job, launch};
use slipway_messages::lineage::CODE;
use slipway_resources::code;

use crate::connection::{Connection, explain_server};
use crate::target::Target;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME: the latest job that has had it, whether or not it is gone
    #[arg(required_unless_present = "uid")]
    job: Option<Target>,
    /// The job's UID, in place of its name
    #[arg(long, conflicts_with = "job")]
    uid: Option<String>,
    /// The folder to make, which must not exist [default: NAME-code]
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (name, archive) = fetch(args).await?;
    let name = name.replace('/', "-");
    let folder = args.to.clone().unwrap_or_else(|| format!("{name}-code").into());
    let shown = folder.display();
    std::fs::create_dir(&folder).with_context(|| format!("cannot make the folder {shown}"))?;
    let tar = GzDecoder::new(&archive[..]).take(code::MAX_UNPACKED_BYTES);
    if let Err(error) = tar::Archive::new(tar).unpack(&folder) {
        let _ = std::fs::remove_dir_all(&folder);
        return Err(error).context(format!("cannot unpack the code of {name}"));
    }
    terminal::print_status(&format!("{} unpacked in {shown}", code::digest(&archive)));
    Ok(())
}

/// The job's name and its snapshot, from the cluster if that still has it.
async fn fetch(args: &Args) -> anyhow::Result<(String, Vec<u8>)> {
    let connection = &args.connection;
    let job = if let Some(target) = &args.job {
        let cluster = connection.cluster().await?;
        if let Some(job) = target.find(&cluster).await? {
            let object = json!(job.object.object);
            ensure!(code::digest_of(&object).is_some(), no_snapshot(&target.name));
            match launch::live_code(&cluster.client, &cluster.namespace, &object).await {
                Ok(Some(archive)) => return Ok((target.name.clone(), archive)),
                Err(error) if connection.url.is_none() => return Err(cluster.explain(error)),
                _ => job.details().job,
            }
        } else {
            target.find_in_history(&cluster).await?.job
        }
    } else {
        Job { uid: args.uid.clone().unwrap_or_default(), ..Job::default() }
    };
    let (server, _) = connection.server().await?;
    let job = server.job(&job.uid).await.map_err(explain_server)?;
    let job = job.context("history has no job with this UID that you may get")?;
    let digest = job.details.get(CODE).with_context(|| no_snapshot(&job.name))?;
    let archive = server.code(&job.uid).await.map_err(explain_server)?;
    ensure!(code::digest(&archive) == *digest, "the server sent other code than {digest}");
    Ok((job.name, archive))
}

fn no_snapshot(name: &str) -> String {
    format!("{name} has no snapshot of its code; only a job from `slipway run` has one")
}
