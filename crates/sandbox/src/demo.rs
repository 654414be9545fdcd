//! `slipway demo`: one training job through every part of Slipway, starting from nothing.

use std::io::Write;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use async_nats::jetstream::consumer::pull::{Ordered, OrderedConfig};
use clap::Args;
use futures::StreamExt;
use slipway_messages::Message;
use slipway_messages::event::{Event, STREAM};
use tokio::io::AsyncWriteExt;

use crate::commands::{self, DEFAULT_NAME, INTERRUPTED, SandboxFlags};
use crate::existing_cluster::ClusterDemo;
use crate::host::state;
use crate::progress::say;
use crate::{Access, Sandbox, sudo};

const MANIFEST: &str = include_str!("../../../examples/pytorch.yaml");
const IMAGE: &str = "pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime";
const JOB: &str = "digits";
/// The job takes well under a minute, but a node may first have to pull gigabytes.
const TIMEOUT: Duration = Duration::from_mins(30);

/// Train a model on two pods in a throwaway cluster, and show its events and history
#[derive(Args, Debug)]
pub struct DemoArgs {
    /// Leave the sandbox running, under the name in SLIPWAY_SANDBOX if that is set, and print a
    /// link to its dashboard
    #[arg(long)]
    keep: bool,
    /// Use this cluster from your kubeconfig instead, with no root. The demo removes what it makes
    #[arg(long, value_name = "NAME", conflicts_with = "keep")]
    context: Option<String>,
    /// The image that trains there. It needs Python with PyTorch, and scikit-learn or pip
    #[arg(long, value_name = "IMAGE", default_value = IMAGE, requires = "context")]
    image: String,
}

impl DemoArgs {
    pub async fn run(self) -> Result<ExitCode> {
        if let Some(context) = &self.context {
            return run_in_existing_cluster(context, &self.image).await;
        }
        sudo::become_root("The demo runs a Kubernetes node, which needs root")?;
        let flags = SandboxFlags::full("pytorch")?;
        let interrupted = commands::interruption()?;
        let started = Instant::now();
        let own_name = format!("demo-{}", std::process::id());

        if !self.keep {
            let demo = async {
                run_job(Sandbox::start(flags.options(&own_name)?).await?.access(), MANIFEST).await
            };
            tokio::select! {
                outcome = demo => outcome?,
                () = interrupted => return Ok(INTERRUPTED.into()),
            }
            say(format!(
                "\nDone in {} s. The sandbox is gone; `slipway demo --keep` leaves it to explore.",
                started.elapsed().as_secs()
            ));
            return Ok(ExitCode::SUCCESS);
        }

        let wanted = std::env::var("SLIPWAY_SANDBOX").unwrap_or(DEFAULT_NAME.into());
        let name = if state::running(&wanted)?.is_some() { own_name } else { wanted };
        if !commands::start_in_background(&name, &flags).await? {
            return Ok(INTERRUPTED.into());
        }
        let outcome = tokio::select! {
            outcome = async { run_job(&Access::find(&name)?, MANIFEST).await } => outcome,
            () = interrupted => return state::stop(&name).map(|_| INTERRUPTED.into()),
        };
        say(format!("\nSandbox {name:?} is still up.\n{}", commands::usage_hint(&name)));
        let Access { url, token, .. } = Access::find(&name)?;
        say(format!("  Open it:  {url}/#/?token={token}"));
        outcome.map(|()| ExitCode::SUCCESS)
    }
}

async fn run_in_existing_cluster(context: &str, image: &str) -> Result<ExitCode> {
    let manifest = MANIFEST.replace(IMAGE, &serde_json::to_string(image)?);
    let mut demo = ClusterDemo::connect(context).await?;
    demo.check_crd().await?;
    let mut interrupted = std::pin::pin!(commands::interruption()?);
    tokio::select! {
        started = demo.start_stores() => started?,
        () = &mut interrupted => return Ok(INTERRUPTED.into()),
    }
    let outcome = match demo.create_resources().await {
        Err(error) => Err(error),
        Ok(()) => tokio::select! {
            result = async { run_job(demo.serve().await?, &manifest).await } => {
                result.map(|()| ExitCode::SUCCESS)
            }
            () = interrupted => Ok(INTERRUPTED.into()),
        },
    };
    match demo.clean_up().await {
        Ok(()) => outcome,
        Err(error) => {
            say(format!("error: {error:#}"));
            outcome.map(|_| ExitCode::FAILURE)
        }
    }
}

/// Drives the job with the commands that a user would type.
async fn run_job(access: &Access, manifest: &str) -> Result<()> {
    let steps = async {
        let mut events = Events::subscribe(access).await?;
        heading("Submit a PyTorchJob of two pods, and follow its events from NATS")?;
        slipway(access, &["submit", "-f", "-"], manifest).await?;
        events.show_until("running").await?;

        heading("Watch it train")?;
        tokio::try_join!(
            slipway(access, &["logs", "-f", JOB], ""),
            events.show_until("succeeded")
        )?;

        heading("Delete it from Kubernetes")?;
        slipway(access, &["delete", JOB], "").await?;
        events.show_until("deleted").await?;

        heading("Postgres still remembers it")?;
        slipway(access, &["history"], "").await?;
        slipway(access, &["describe", JOB], "").await
    };
    tokio::time::timeout(TIMEOUT, steps).await.context("the job did not finish in 30 minutes")?
}

fn heading(text: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "\n== {text}")?)
}

async fn slipway(access: &Access, args: &[&str], input: &str) -> Result<()> {
    let line = format!("slipway {}", args.join(" "));
    writeln!(std::io::stdout(), "$ {line}")?;
    let mut command = tokio::process::Command::from(access.command(std::env::current_exe()?));
    let mut child = command.args(args).stdin(Stdio::piped()).kill_on_drop(true).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(input.as_bytes()).await?;
    let status = child.wait().await?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

/// The public stream, read as any consumer would read it.
struct Events(Ordered);

impl Events {
    async fn subscribe(access: &Access) -> Result<Self> {
        let jetstream = async_nats::jetstream::new(async_nats::connect(&access.nats_url).await?);
        let stream = jetstream.get_stream(STREAM).await?;
        let jobs = OrderedConfig { filter_subject: Event::SUBJECTS.into(), ..Default::default() };
        Ok(Self(stream.create_consumer(jobs).await?.messages().await?))
    }

    async fn show_until(&mut self, wanted: &str) -> Result<()> {
        while let Some(message) = self.0.next().await {
            let event: Event = serde_json::from_slice(&message?.payload)?;
            let sequence = event.data.sequence;
            let message = &event.data.message;
            writeln!(std::io::stdout(), "event {sequence}  {:<26} {message}", event.type_)?;
            match event.name() {
                name if name == wanted => return Ok(()),
                "succeeded" | "failed" | "deleted" => bail!("the job ended too soon: {message}"),
                _ => {}
            }
        }
        bail!("NATS closed the connection")
    }
}
