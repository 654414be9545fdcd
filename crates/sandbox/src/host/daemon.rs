//! A program that is restarted with back-off whenever it exits, as under systemd.

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use slipway_resources::time::backoff;

use super::launcher::Launcher;
use crate::Process;

const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A process that runs this long resets the back-off.
const BACKOFF_RESET: Duration = Duration::from_secs(60);

pub struct Daemon {
    command: Command,
    /// The latest process.
    pub process: Process,
    started: Instant,
    /// Consecutive exits, which set the back-off.
    crashes: u32,
    restart_at: Option<Instant>,
}

impl Daemon {
    pub fn start(launcher: &Launcher, name: &str, command: Command) -> Result<Self> {
        let process = launcher.spawn(name, &command)?;
        Ok(Self { command, process, started: Instant::now(), crashes: 0, restart_at: None })
    }

    /// Schedules a restart if the process has exited, and performs it once it is due. Call it
    /// often.
    pub fn restart_if_exited(&mut self, launcher: &Launcher) {
        let Some(status) = self.process.status() else { return };
        let now = Instant::now();
        match self.restart_at {
            None => {
                let delay = next_backoff(&mut self.crashes, now - self.started);
                self.log(&format!("it stopped ({status}), and starts again in {delay:?}"));
                self.restart_at = Some(now + delay);
            }
            Some(due) if due <= now => {
                self.started = now;
                self.restart_at = None;
                match launcher.spawn(self.process.name(), &self.command) {
                    Ok(process) => self.process = process,
                    Err(error) => self.log(&format!("{error:#}")),
                }
            }
            Some(_) => {}
        }
    }

    fn log(&self, text: &str) {
        let log = File::options().append(true).open(self.process.log());
        let _ = log.and_then(|mut log| writeln!(log, "slipway sandbox: {text}"));
    }
}

/// Counts an exit, and returns how long to wait before the restart.
fn next_backoff(crashes: &mut u32, ran_for: Duration) -> Duration {
    *crashes = if ran_for >= BACKOFF_RESET { 1 } else { *crashes + 1 };
    backoff(MIN_BACKOFF, MAX_BACKOFF, *crashes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_up_to_a_limit_until_a_run_lasts() {
        let mut crashes = 0;
        let delays = (0..7).map(|_| next_backoff(&mut crashes, Duration::from_secs(5)));
        assert_eq!(Vec::from_iter(delays.map(|it| it.as_secs())), [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(next_backoff(&mut crashes, BACKOFF_RESET), MIN_BACKOFF);
    }
}
