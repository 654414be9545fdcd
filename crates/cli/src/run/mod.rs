//! `slipway run`.

mod files;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail};
use slipway_client::launch::{self, Created};
use slipway_kinds::Kind;
use slipway_kinds::run::{ClaimMount, DEFAULT_IMAGE, Manifests, Run};
use slipway_resources::json::Lenient;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::snapshot::Snapshot;
use crate::connection::{Cluster, Connection, INSTALL_CRDS};
use crate::jobs::wait::{self, JobWaiter};
use crate::output::Encoding;
use crate::target::{self, LiveJob};
use crate::terminal;

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Args {
    /// A Python file, or a program. Its folder is the snapshot, but for what .gitignore and .slipwayignore name
    script: PathBuf,
    /// The job's name [default: the script's, with a random ending]
    #[arg(long, value_parser = target::parse_name)]
    name: Option<String>,
    /// How many pods run it
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: u32,
    /// GPUs for each worker. It runs one process for each, or one if it has none
    #[arg(long, value_name = "N", default_value_t = 0)]
    gpus: u32,
    /// The CPUs that each worker requests, such as 4
    #[arg(long, value_name = "QUANTITY")]
    cpu: Option<String>,
    /// The memory that each worker requests and is limited to, such as 32Gi
    #[arg(long, value_name = "QUANTITY")]
    memory: Option<String>,
    /// An image that has python3 and torchrun
    #[arg(long, default_value = DEFAULT_IMAGE)]
    image: String,
    /// Set a variable. Whoever may read the job can read it
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Mount a PersistentVolumeClaim in every worker
    #[arg(long = "volume", value_name = "CLAIM:PATH", value_parser = parse_volume)]
    volumes: Vec<ClaimMount>,
    /// The queue to wait in [default: the namespace's]
    #[arg(long)]
    queue: Option<String>,
    /// Label the job, for -l of the other commands
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = parse_pair)]
    labels: Vec<(String, String)>,
    /// Start only when this NAME or KIND/NAME has succeeded
    #[arg(long, value_name = "JOB")]
    after: Option<String>,
    /// Show progress until the job ends, and fail if it does not succeed
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long, such as 90s or 2h [default: never]
    #[arg(long, requires = "wait", value_parser = wait::parse_timeout)]
    timeout: Option<Duration>,
    /// Print the manifests, with no cluster
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// The script's arguments
    #[arg(last = true)]
    args: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn parse_volume(text: &str) -> Result<ClaimMount, &'static str> {
    let (claim, path) = text.split_once(':').ok_or("write it as CLAIM:PATH, such as data:/data")?;
    Ok(ClaimMount { claim: claim.to_owned(), path: path.to_owned() })
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let manifests = manifests(args)?;
    if args.dry_run {
        for object in manifests.parts.iter().chain([&manifests.job]) {
            Encoding::Yaml.print_next(object)?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let cluster = args.connection.cluster().await?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut was_interrupted = false;
    // The first Ctrl-C lets the job be created whole, or be cleaned up.
    let Created { object, warnings } = tokio::select! {
        created = create(&cluster, &manifests) => created?,
        () = twice(&mut interrupts, &mut was_interrupted) => return Ok(INTERRUPTED.into()),
    };
    for warning in warnings.iter().filter(|warning| !manifests.warnings.contains(warning)) {
        terminal::note(&format!("warning: {warning}"));
    }
    let text = |field: &str| object[field].as_str().unwrap_or_default();
    let Some(kind) = Kind::find(text("apiVersion"), text("kind")) else {
        bail!("Kubernetes made an unknown kind");
    };
    let object =
        Lenient { object: serde_json::from_value(object)?, unreadable: None, modified_at: None };
    let job = LiveJob { kind, object };
    terminal::print_status(&format!("{job} created"));
    if was_interrupted {
        return Ok(INTERRUPTED.into());
    } else if !args.wait {
        return Ok(ExitCode::SUCCESS);
    }
    let waiter = JobWaiter { cluster: &cluster, goal: None };
    tokio::select! {
        outcome = wait::all_within(args.timeout, std::iter::once(waiter.wait(&job))) => outcome,
        _ = interrupts.recv() => Ok(INTERRUPTED.into()),
    }
}

fn manifests(args: &Args) -> anyhow::Result<Manifests> {
    let snapshot = Snapshot::take(&args.script)?;
    let mut run = Run {
        namespace: args.connection.namespace.clone().unwrap_or_default(),
        name: args.name.clone(),
        script: snapshot.script.clone(),
        args: args.args.clone(),
        workers: Some(args.workers),
        gpus: Some(args.gpus),
        cpu: args.cpu.clone(),
        memory: args.memory.clone(),
        image: Some(args.image.clone()),
        env: args.env.iter().cloned().collect(),
        volumes: args.volumes.clone(),
        queue: args.queue.clone(),
        labels: args.labels.iter().cloned().collect(),
        after: args.after.clone(),
        archive: String::new(),
    };
    run.set_archive(&snapshot.archive);
    let manifests = run.manifests(fastrand::u64(..)).map_err(|refusal| anyhow!(refusal))?;
    for warning in snapshot.warnings.iter().chain(&manifests.warnings) {
        terminal::note(&format!("warning: {warning}"));
    }
    terminal::note(&snapshot.summary);
    Ok(manifests)
}

async fn create(cluster: &Cluster, manifests: &Manifests) -> anyhow::Result<Created> {
    let created = launch::create(&cluster.client, &cluster.namespace, manifests, false).await;
    created.map_err(|error| match &error {
        kube::Error::Api(status) if status.is_already_exists() => {
            anyhow!("{}; delete it first, or choose another --name", status.message)
        }
        kube::Error::Api(status)
            if status.code == 404
                && status.details.as_ref().is_none_or(|it| it.name.is_empty()) =>
        {
            anyhow!("the cluster lacks the CRDs for PyTorchJobs; {INSTALL_CRDS}")
        }
        _ => cluster.explain(error),
    })
}

async fn twice(interrupts: &mut Signal, was_interrupted: &mut bool) {
    interrupts.recv().await;
    *was_interrupted = true;
    terminal::note("finishing the job's creation; another Ctrl-C may leave ConfigMaps behind");
    interrupts.recv().await;
}
