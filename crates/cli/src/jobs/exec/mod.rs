//! `slipway exec`.

mod tty;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Context, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess};
use kube::client::UpgradeConnectionError::ProtocolSwitch;
use kube::{Api, ResourceExt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::pods;
use crate::connection::{Cluster, Connection};
use crate::target::{LiveJob, Target};
use crate::{details, terminal};

const SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
const BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    job: Target,
    /// A role, such as worker, or a replica, such as worker-1 [default: the first that runs]
    #[arg(long, value_parser = |text: &str| Ok::<_, String>(text.to_lowercase()))]
    replica: Option<String>,
    /// The container to run it in [default: the main one]
    #[arg(short, long)]
    container: Option<String>,
    /// The command and its arguments [default: bash, or else sh]
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.cluster().await?;
    let job = args.job.find(&cluster).await?.context(args.job.not_found(&cluster.namespace))?;
    let (pod, container) = choose(args, &job, &pods::list(&cluster, &job).await?)?;
    let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
    let params = AttachParams {
        container: Some(container),
        stdin: true,
        stdout: true,
        // A terminal has one stream for both.
        stderr: !is_interactive,
        tty: is_interactive,
        max_stdin_buf_size: Some(BUFFER_BYTES),
        max_stdout_buf_size: Some(BUFFER_BYTES),
        max_stderr_buf_size: Some(BUFFER_BYTES),
    };
    let command = if args.command.is_empty() {
        SHELL.map(str::to_owned).into()
    } else {
        args.command.clone()
    };
    let api = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace);
    let process = api.exec(&pod, command, &params).await;
    let process = process.map_err(|error| explain(&cluster, &pod, error))?;
    let _raw = is_interactive.then(tty::RawMode::enter).transpose()?;
    exit_code(attach(process).await?)
}

/// The first pod of those asked for in which the container runs, and that container.
fn choose(args: &Args, job: &LiveJob, all: &[Pod]) -> anyhow::Result<(String, String)> {
    let wanted = args.replica.as_deref();
    if let Some(message) = wanted.and_then(|wanted| pods::no_such_replica(all, job, wanted)) {
        bail!(message);
    }
    let is_wanted = |pod: &&Pod| {
        let replica = pods::replica(pod, job);
        replica.is_some_and(|(role, name)| wanted.is_none_or(|it| it == role || it == name))
    };
    let container =
        |pod| args.container.as_deref().unwrap_or_else(|| pods::main_container(pod)).to_owned();
    let candidates = Vec::from_iter(all.iter().filter(is_wanted));
    let runs = |pod| {
        let status = pods::container_status(pod, &container(pod));
        status.and_then(|status| status.state.as_ref()?.running.as_ref()).is_some()
    };
    if let Some(pod) = candidates.iter().copied().find(|pod| runs(pod)) {
        if candidates.len() > 1 {
            terminal::note(&format!("in pod {}; --replica chooses another", pod.name_any()));
        }
        return Ok((pod.name_any(), container(pod)));
    }
    let Some(pod) = candidates.first() else {
        let state = job.details().job;
        bail!(
            "{job} has no pod; it is {}",
            details::headline(state.phase, &state.reason, &state.message)
        );
    };
    let (name, container) = (pod.name_any(), container(pod));
    pods::check_container(pod, &container)?;
    bail!("the container {container} does not run: pod {name} is {}", pods::state(pod))
}

/// A refused upgrade to a WebSocket has a status and no message.
fn explain(cluster: &Cluster, pod: &str, error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::UpgradeConnection(ProtocolSwitch(http::StatusCode::FORBIDDEN)) => {
            anyhow!("you may not exec in pod {pod}; that takes get and create on pods/exec")
        }
        error => cluster.explain(error).context(format!("cannot exec in pod {pod}")),
    }
}

/// Joins the process to our own streams until it ends. Its output is passed on byte for byte.
async fn attach(mut process: AttachedProcess) -> anyhow::Result<Status> {
    let status = process.take_status().context("the process has no status")?;
    if let Some(mut input) = process.stdin() {
        // It may end without reading its input, so nothing waits for this.
        tokio::spawn(async move {
            let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut input).await;
            input.shutdown().await
        });
    }
    if let Some(sizes) = process.terminal_size() {
        tokio::spawn(tty::send_sizes(sizes));
    }
    let (stdout, stderr) = (process.stdout(), process.stderr());
    tokio::try_join!(copy(stdout, tokio::io::stdout()), copy(stderr, tokio::io::stderr()))
        .map_err(terminal::write_error)?;
    match status.await {
        Some(status) => Ok(status),
        None => {
            let lost = "the connection ended before the command did";
            process.join().await.context(lost)?;
            bail!(lost)
        }
    }
}

async fn copy(
    from: Option<impl AsyncRead + Unpin>,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let Some(mut from) = from else { return Ok(()) };
    tokio::io::copy(&mut from, &mut to).await.map(drop)
}

fn exit_code(status: Status) -> anyhow::Result<ExitCode> {
    if status.status.as_deref() == Some("Success") {
        return Ok(ExitCode::SUCCESS);
    }
    let mut causes = status.details.into_iter().flat_map(|details| details.causes).flatten();
    let cause = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    let code = cause.and_then(|cause| cause.message?.parse::<u8>().ok());
    code.map(ExitCode::from).with_context(|| status.message.unwrap_or_default())
}
