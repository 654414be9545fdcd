//! Starts a sandbox's programs and forwards its ports, from one thread that lives as long as the
//! sandbox. It must be one thread, because namespaces are entered per thread, and a parent-death
//! signal is sent when the parent thread exits.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc as blocking;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::namespaces::Namespaces;
use super::ports;
use super::process::Process;

/// The user and group `nobody`.
pub const NOBODY: u32 = 65534;

enum LaunchRequest {
    Spawn(Box<Command>, blocking::Sender<io::Result<Child>>),
    Forward(TcpListener, u16),
    Stop,
}

#[derive(Default)]
struct Resources {
    processes: Vec<Process>,
    ports: Vec<UnixListener>,
}

pub struct Launcher {
    logs: PathBuf,
    requests: mpsc::UnboundedSender<LaunchRequest>,
    thread: Option<JoinHandle<()>>,
    resources: Mutex<Resources>,
    /// Dropped last: a process namespace ends only once our children in it are reaped.
    pub namespaces: Option<Namespaces>,
}

impl Launcher {
    pub fn new(logs: PathBuf, namespaces: Option<Namespaces>) -> Result<Self> {
        let kinds = ["net", "ipc", "pid_for_children"];
        let files = namespaces.iter().flat_map(|all| kinds.map(|kind| File::open(all.file(kind))));
        let files = files.collect::<io::Result<Vec<_>>>()?;
        let (requests, receiver) = mpsc::unbounded_channel();
        let (report, entered) = blocking::channel();
        let thread = std::thread::spawn(move || match enter(files) {
            Ok(runtime) => {
                let _ = report.send(Ok(()));
                runtime.block_on(serve(receiver));
            }
            Err(error) => drop(report.send(Err(error))),
        });
        entered.recv()?.context("cannot enter the sandbox's namespaces")?;
        Ok(Self { logs, requests, thread: Some(thread), resources: Mutex::default(), namespaces })
    }

    pub fn namespaces(&self) -> Result<&Namespaces> {
        self.namespaces.as_ref().context("the sandbox has no node")
    }

    fn send(&self, request: LaunchRequest) -> Result<()> {
        self.requests.send(request).ok().context("the sandbox has stopped")
    }

    /// A port for a program to listen on, reachable at 127.0.0.1 from inside and outside.
    pub fn port(&self) -> Result<u16> {
        let port = ports::reserve()?;
        self.resources.lock().ports.push(port.reservation);
        if self.namespaces.is_some() {
            port.listener.set_nonblocking(true)?;
            self.send(LaunchRequest::Forward(port.listener, port.number))?;
        }
        Ok(port.number)
    }

    /// Starts `command`, appending its output to the log called `name`.
    pub fn spawn(&self, name: &str, command: &Command) -> Result<Process> {
        self.launch(name, command, Signal::KILL, &[])
    }

    /// Starts a program of Postgres, which refuses root and frees its shared memory on SIGQUIT.
    pub fn spawn_postgres(&self, name: &str, command: &Command) -> Result<Process> {
        let user =
            [format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".into()];
        self.launch(name, command, Signal::QUIT, if super::is_root() { &user } else { &[] })
    }

    fn launch(
        &self,
        name: &str,
        wanted: &Command,
        kill_signal: Signal,
        user: &[String],
    ) -> Result<Process> {
        let path = self.logs.join(format!("{name}.log"));
        let log = File::options().create(true).append(true).open(&path)?;
        let mut command = Command::new("setpriv");
        let signal_name = if kill_signal == Signal::QUIT { "QUIT" } else { "KILL" };
        command.args(user).args(["--pdeathsig", signal_name]);
        command.arg(wanted.get_program()).args(wanted.get_args());
        for (variable, value) in wanted.get_envs() {
            match value {
                Some(value) => command.env(variable, value),
                None => command.env_remove(variable),
            };
        }
        // The sandbox has no route to a proxy.
        command.env("NO_PROXY", "*").env("no_proxy", "*");
        for variable in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
            command.env_remove(variable);
        }
        command.current_dir(wanted.get_current_dir().unwrap_or("/".as_ref())).process_group(0);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);

        let (reply, child) = blocking::channel();
        self.send(LaunchRequest::Spawn(Box::new(command), reply))?;
        let child = child.recv()?.with_context(|| format!("cannot start {name}"))?;
        let process = Process::new(name, path, kill_signal, child);
        let mut resources = self.resources.lock();
        resources.processes.retain(|process| process.status().is_none());
        resources.processes.push(process.clone());
        Ok(process)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let processes = std::mem::take(&mut self.resources.lock().processes);
        for process in processes.iter().rev() {
            process.signal(process.kill_signal);
            process.signal(Signal::CONT);
        }
        processes.iter().for_each(Process::reap);
        let _ = self.send(LaunchRequest::Stop);
        self.thread.take().map(JoinHandle::join);
    }
}

fn enter(namespaces: Vec<File>) -> io::Result<tokio::runtime::Runtime> {
    for namespace in namespaces {
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

async fn serve(mut receiver: mpsc::UnboundedReceiver<LaunchRequest>) {
    while let Some(request) = receiver.recv().await {
        match request {
            LaunchRequest::Spawn(mut command, reply) => drop(reply.send(command.spawn())),
            LaunchRequest::Forward(listener, port) => drop(tokio::spawn(forward(listener, port))),
            LaunchRequest::Stop => break,
        }
    }
}

/// The listener was made on the host's network; sockets made by this thread are on the sandbox's.
async fn forward(listener: TcpListener, port: u16) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let Ok((mut outside, _)) = listener.accept().await else {
            tokio::time::sleep(crate::wait::POLL).await;
            continue;
        };
        tokio::spawn(async move {
            let mut inside = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            inside.set_nodelay(true)?;
            outside.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut outside, &mut inside).await
        });
    }
}
