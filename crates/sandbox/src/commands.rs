//! `slipway sandbox`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand, value_parser};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};

use crate::host::state;
use crate::progress::say;
use crate::{Access, Environment, Kubernetes, NodeAction, Options, Sandbox, Shape, sudo};

pub(crate) const DEFAULT_NAME: &str = "default";
/// The exit code of a command that Ctrl-C ended.
pub(crate) const INTERRUPTED: u8 = 130;

/// Run a throwaway cluster with Slipway on this machine
#[derive(Args, Debug)]
pub struct SandboxArgs {
    /// Which sandbox, when there are several
    #[arg(long, env = "SLIPWAY_SANDBOX", default_value = DEFAULT_NAME, global = true)]
    #[arg(value_name = "NAME")]
    sandbox: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand, Debug)]
enum Action {
    /// Start Kubernetes, NATS, Postgres and Slipway in the background
    Up(SandboxFlags),
    /// Run a command with kubectl on PATH and the sandbox's addresses in its environment
    Exec {
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Cause a fault on a node, or end its faults
    Node {
        action: NodeAction,
        /// node, node-2 and so on
        #[arg(value_name = "NAME")]
        node: String,
    },
    /// Stop the sandbox and delete all that it holds
    Down,
    /// Own a sandbox until told to stop; `up` leaves this running
    #[command(hide = true)]
    Hold(SandboxFlags),
}

#[derive(Args, Debug, Default)]
pub(crate) struct SandboxFlags {
    /// Start no node: pods do not run, and root is not needed
    #[arg(long)]
    api_only: bool,
    /// Install the CRDs, but start no Slipway service
    #[arg(long)]
    no_serve: bool,
    /// Python frameworks that pods can use, such as pytorch,jax
    #[arg(long, value_name = "FRAMEWORK", value_delimiter = ',', conflicts_with = "api_only")]
    #[arg(value_parser = Environment::named)]
    with: Vec<&'static Environment>,
    /// How many nodes, up to 16 [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "api_only")]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(Options::MAX_NODES)))]
    nodes: Option<u8>,
    /// How many pretend nvidia.com/gpu each node has, up to 64
    #[arg(long, value_name = "N", conflicts_with = "api_only")]
    #[arg(value_parser = value_parser!(u8).range(0..=i64::from(Options::MAX_GPUS)))]
    gpus: Option<u8>,
    /// The version of Kubernetes, from 1.30 to 1.34
    #[arg(long, value_name = "VERSION", env = Kubernetes::VARIABLE, hide_env = true)]
    #[arg(value_parser = Kubernetes::named)]
    kubernetes: Option<&'static Kubernetes>,
}

impl SandboxFlags {
    /// A sandbox with a node, all services and one Python framework.
    pub fn full(framework: &str) -> Result<Self> {
        Ok(Self { with: vec![Environment::named(framework)?], ..Self::default() })
    }

    pub fn options(&self, name: &str) -> Result<Options> {
        let shape = if self.api_only { Shape::ApiOnly } else { Shape::Node };
        Ok(Options {
            serve: !self.no_serve,
            environments: self.with.clone(),
            nodes: self.nodes.unwrap_or(1),
            gpus: self.gpus.unwrap_or(0),
            kubernetes: self.kubernetes,
            ..Options::new(name.to_owned(), shape, std::env::current_exe()?)
        })
    }

    fn to_args(&self) -> Vec<String> {
        let switches = [(self.api_only, "--api-only"), (self.no_serve, "--no-serve")];
        let switches = switches.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag.to_owned());
        switches
            .chain(self.with.iter().map(|with| format!("--with={}", with.name)))
            .chain(self.nodes.map(|nodes| format!("--nodes={nodes}")))
            .chain(self.gpus.map(|gpus| format!("--gpus={gpus}")))
            .chain(self.kubernetes.map(|it| format!("--kubernetes={}", it.version)))
            .collect()
    }
}

impl SandboxArgs {
    pub async fn run(self) -> Result<ExitCode> {
        let name = &self.sandbox;
        state::check_name(name)?;
        match self.action {
            Action::Up(flags) => up(name, &flags).await,
            Action::Exec { command } => exec(name, &command),
            Action::Node { action, node } => act_on_node(name, &node, action).await,
            Action::Down => down(name),
            Action::Hold(flags) => hold(flags.options(name)?).await,
        }
    }
}

/// Resolves on Ctrl-C, SIGTERM or a closed terminal. Those no longer end the process by themselves.
pub(crate) fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

async fn up(name: &str, flags: &SandboxFlags) -> Result<ExitCode> {
    // Checked first, so that nothing is downloaded for a sandbox that cannot start.
    if state::running(name)?.is_some() {
        return Err(state::already_up(name));
    }
    if !flags.api_only {
        sudo::become_root("The sandbox's node needs root (--api-only does not)")?;
    }
    if !start_in_background(name, flags).await? {
        return Ok(INTERRUPTED.into());
    }
    say(format!("Sandbox {name:?} is up.\n{}", usage_hint(name)));
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn usage_hint(name: &str) -> String {
    let prefix =
        if name == DEFAULT_NAME { String::new() } else { format!("SLIPWAY_SANDBOX={name} ") };
    format!(
        "  Use it:   {prefix}slipway sandbox exec -- kubectl get namespaces\n  \
         Stop it:  {prefix}slipway sandbox down"
    )
}

/// Starts a background process that owns the sandbox. If interrupted, stops it and returns false.
pub(crate) async fn start_in_background(name: &str, flags: &SandboxFlags) -> Result<bool> {
    let mut interrupted = std::pin::pin!(interruption()?);
    let options = flags.options(name)?;
    // Downloads happen in the foreground, where a terminal can show their progress.
    tokio::select! {
        prepared = options.prepare() => drop(prepared?),
        () = &mut interrupted => return Ok(false),
    }
    let mut holder = tokio::process::Command::new(&options.slipway)
        .args(["sandbox", "hold", &format!("--sandbox={name}")])
        .args(flags.to_args())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut stdout, stderr) =
        holder.stdout.take().zip(holder.stderr.take()).context("no pipes")?;
    let relay = tokio::spawn(async move {
        let mut lines = BufReader::new(stderr).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            say(line);
        }
    });
    tokio::select! {
        ready = stdout.read_u8() => {
            if ready.is_ok() {
                return Ok(true);
            }
            relay.await?;
            holder.wait().await?;
            bail!("sandbox {name:?} did not start");
        }
        () = interrupted => {
            if let Some(pid) = holder.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                kill_process(pid, Signal::TERM)?;
            }
            holder.wait().await?;
            Ok(false)
        }
    }
}

async fn hold(options: Options) -> Result<ExitCode> {
    let interrupted = interruption()?;
    rustix::process::setsid().context("cannot leave the terminal's session")?;
    let own = async {
        let _sandbox = Sandbox::start(options).await?;
        // This write fails if `up` was killed, which stops the sandbox.
        writeln!(std::io::stdout(), "ready")?;
        std::future::pending().await
    };
    tokio::select! {
        failed = own => failed,
        () = interrupted => Ok(ExitCode::SUCCESS),
    }
}

/// Replaces this process with the command, so that signals and the exit code need no forwarding.
fn exec(name: &str, command: &[OsString]) -> Result<ExitCode> {
    let (program, args) = command.split_first().context("no command was given")?;
    let error = Access::find(name)?.command(program).args(args).exec();
    say(format!("error: cannot run {}: {error}", program.display()));
    Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }.into())
}

async fn act_on_node(name: &str, node: &str, action: NodeAction) -> Result<ExitCode> {
    Access::find(name)?.act_on_node(node, action).await?;
    say(match action {
        NodeAction::PowerOff => format!("Node {node:?} is powered off."),
        NodeAction::CutOff => format!("Node {node:?} is cut off."),
        NodeAction::Pressure => format!("Node {node:?} is under pressure."),
        NodeAction::KillKubelet => format!("The kubelet of {node:?} is killed, and will restart."),
        NodeAction::Restore => format!("Node {node:?} is Ready."),
    });
    Ok(ExitCode::SUCCESS)
}

fn down(name: &str) -> Result<ExitCode> {
    if state::belongs_to_root(name) {
        sudo::become_root(&format!("Sandbox {name:?} was started as root"))?;
    }
    let outcome = if state::stop(name)? { "is down" } else { "was not up" };
    say(format!("Sandbox {name:?} {outcome}."));
    Ok(ExitCode::SUCCESS)
}
