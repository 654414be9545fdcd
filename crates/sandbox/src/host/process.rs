//! A program that a sandbox started.

use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::timeout;

use crate::progress::say;
use crate::wait;

/// A handle to a program and its log. The program runs until it is stopped or the sandbox ends.
#[derive(Clone)]
pub struct Process {
    name: String,
    log: PathBuf,
    /// The signal that stops it at once without leaking anything.
    pub(super) kill_signal: Signal,
    child: Arc<Mutex<Child>>,
}

impl Process {
    pub(super) fn new(name: &str, log: PathBuf, kill_signal: Signal, child: Child) -> Self {
        Self { name: name.to_owned(), log, kill_signal, child: Arc::new(Mutex::new(child)) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// The file that holds its standard output and error.
    pub fn log(&self) -> &Path {
        &self.log
    }

    pub fn log_tail(&self) -> String {
        log_tail(&self.log, 20)
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    /// Signals its process group, unless it has ended. `STOP` pauses it and `CONT` resumes it.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        // The PID cannot be reused until the child is reaped, which takes this lock.
        if let Ok(None) = child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&child), signal);
        }
    }

    /// Sends `signal` and waits for the exit. After three minutes, prints a warning and sends
    /// `KILL`.
    pub async fn stop(&self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        if let Ok(status) = timeout(wait::TIMEOUT, self.wait()).await {
            return status;
        }
        say(format!("{} outlived {signal:?}, and is killed\n{}", self.name, self.log_tail()));
        self.signal(Signal::KILL);
        self.wait().await
    }

    /// Waits for a short-lived program to exit, and fails with its log unless it succeeded.
    pub(crate) async fn wait_for_success(&self) -> Result<()> {
        match timeout(wait::TIMEOUT, self.wait()).await {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => bail!("{} failed ({status})\n{}", self.name, self.log_tail()),
            Err(_) => bail!("timed out waiting for {}\n{}", self.name, self.log_tail()),
        }
    }

    async fn wait(&self) -> ExitStatus {
        loop {
            match self.status() {
                Some(status) => return status,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// Waits for a process that was sent its `kill_signal`, and sends `KILL` if that is not enough.
    pub(super) fn reap(&self) {
        wait::blocking(Duration::from_secs(10), || self.status().is_some());
        self.signal(Signal::KILL);
        let _ = self.child.lock().wait();
    }
}

/// The last `lines` lines of a log, under a heading.
pub fn log_tail(path: &Path, lines: usize) -> String {
    let content = std::fs::read(path).unwrap_or_default();
    let content = String::from_utf8_lossy(&content);
    let mut tail: Vec<_> = content.lines().rev().take(lines).collect();
    tail.reverse();
    let name = path.file_name().unwrap_or_default().display();
    format!("--- end of {name} ---\n{}", tail.join("\n"))
}
