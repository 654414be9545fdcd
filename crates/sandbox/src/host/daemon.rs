//! A program that is started again whenever it ends, as systemd would do.

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::launcher::Launcher;
use crate::Process;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A run this long counts as a recovery.
const STEADY: Duration = Duration::from_secs(60);

pub struct Daemon {
    command: Command,
    /// Its latest run.
    pub process: Process,
    started: Instant,
    last_pause: Duration,
    restart_at: Option<Instant>,
}

impl Daemon {
    pub fn start(launcher: &Launcher, name: &str, command: Command) -> Result<Self> {
        let (process, started) = (launcher.spawn(name, &command)?, Instant::now());
        Ok(Self { command, process, started, last_pause: Duration::ZERO, restart_at: None })
    }

    /// Notices that it has ended, or starts it once its pause is over. Call it often.
    pub fn tend(&mut self, launcher: &Launcher) {
        let Some(status) = self.process.status() else { return };
        let now = Instant::now();
        match self.restart_at {
            None => {
                let pause = next_pause(self.last_pause, now - self.started);
                self.note(&format!("it stopped ({status}), and starts again in {pause:?}"));
                (self.last_pause, self.restart_at) = (pause, Some(now + pause));
            }
            Some(due) if due <= now => {
                (self.started, self.restart_at) = (now, None);
                match launcher.spawn(self.process.name(), &self.command) {
                    Ok(process) => self.process = process,
                    Err(error) => self.note(&format!("{error:#}")),
                }
            }
            Some(_) => {}
        }
    }

    fn note(&self, text: &str) {
        let log = File::options().append(true).open(self.process.log());
        let _ = log.and_then(|mut log| writeln!(log, "slipway sandbox: {text}"));
    }
}

fn next_pause(last: Duration, ran_for: Duration) -> Duration {
    if ran_for >= STEADY { FIRST_PAUSE } else { (last * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_limit_until_a_run_lasts() {
        let crash = |last: &Duration| Some(next_pause(*last, Duration::from_secs(5)));
        let pauses = std::iter::successors(Some(Duration::ZERO), crash).skip(1).take(7);
        assert_eq!(Vec::from_iter(pauses.map(|it| it.as_secs())), [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(next_pause(LONGEST_PAUSE, STEADY), FIRST_PAUSE);
    }
}
