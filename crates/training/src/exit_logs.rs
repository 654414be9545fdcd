//! The last lines of a failed container and their time, read before the failure is classified.
//!
//! A pod's status has only the log's last few lines, which under torchrun are its own summary and
//! never the error. It also has times in whole seconds, which cannot tell which rank failed first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;
use slipway_messages::screen;
use slipway_reconcile::journal;
use slipway_resources::failure::FailureRules;
use slipway_resources::time::Saturating;
use slipway_runtime::pod_log;

use crate::engine::Engine;
use crate::observe::{ContainerState, ContainerView, Exit, PodView};
use crate::tails::last_lines;

/// Enough to get past torchrun's summary of eight processes.
const LINES: i64 = 200;
const MESSAGE_BYTES: usize = 1024;
const CONCURRENT_READS: usize = 32;
/// The longest that a job waits for its logs. The earliest exits are read first.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// Lines that were printed longer than this before the exit do not report its cause.
const RECENT: SignedDuration = SignedDuration::from_secs(15);
/// The program has survived an error that came longer than this before its last line. NCCL's
/// watchdog ends a stuck one after 10 minutes.
const SURVIVED_AFTER: SignedDuration = SignedDuration::from_mins(15);
/// torchrun's summary starts with this, after a line for each process that it stops. Its log has no
/// structure, so both are found by their text.
const SUMMARY: &str = "failed (exitcode: ";
const STOPPING: &str = "closing signal SIG";

/// One run of a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct RunId {
    pod_uid: String,
    container: String,
    restarts: u32,
}

/// Each log is read once. `None` stands for one that could not be, or that is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExitLogs(HashMap<RunId, Option<LastLines>>);

#[derive(Clone, Debug, PartialEq)]
struct LastLines {
    /// The program's last lines, and when it printed them.
    text: String,
    at: Timestamp,
    /// The very last line of the log, which may be its launcher's.
    last_line: String,
    /// The recent lines that failure rules match. A stack trace may put them far from the end.
    excerpt: String,
}

impl ExitLogs {
    /// Returns the pods, with the last lines of each failed container added to its exit.
    pub async fn add_to_pods(
        &mut self,
        engine: &Engine,
        namespace: &str,
        mut pods: Vec<Arc<PodView>>,
    ) -> Vec<Arc<PodView>> {
        let mut known = std::mem::take(&mut self.0);
        let mut unread = Vec::new();
        for pod in pods.iter().filter(|pod| pod.has_finalizer) {
            for container in &pod.containers {
                let exit = container.exit().or(container.last_exit.as_deref());
                let Some(exit) = exit.filter(|exit| exit.code != 0) else { continue };
                let run = run_of(pod, container);
                let lines = known.remove(&run);
                if lines.is_none() && !pod.meta.deleting && pod.unreachable_since.is_none() {
                    let previous = container.exit().is_none();
                    unread.push((exit.finished_at, pod.meta.name.clone(), run.clone(), previous));
                }
                self.0.insert(run, lines.flatten());
            }
        }
        unread.sort();
        let read = async |(_, pod, run, previous): (_, String, RunId, bool)| {
            let params = LogParams { previous, ..last_lines(&run.container, LINES) };
            let log = pod_log::read(&engine.driver.kube.client(), namespace, &pod, &params).await;
            (run, log.ok().and_then(|log| LastLines::of(&log, &engine.rules.failure_rules)))
        };
        let reads = Vec::from_iter(unread.into_iter().map(read));
        let reads = stream::iter(reads).buffer_unordered(CONCURRENT_READS);
        self.0.extend(reads.take_until(tokio::time::sleep(READ_TIMEOUT)).collect::<Vec<_>>().await);

        for pod in pods.iter_mut().filter(|_| !self.0.is_empty()) {
            for position in 0..pod.containers.len() {
                if let Some(Some(lines)) = self.0.get(&run_of(pod, &pod.containers[position]))
                    && let Some(exit) = latest_exit(&mut Arc::make_mut(pod).containers[position])
                {
                    lines.add_to(exit);
                }
            }
        }
        pods
    }
}

fn latest_exit(container: &mut ContainerView) -> Option<&mut Exit> {
    match &mut container.state {
        ContainerState::Ended(exit) => Some(exit),
        _ => container.last_exit.as_deref_mut(),
    }
}

/// The container's latest run that has ended.
fn run_of(pod: &PodView, container: &ContainerView) -> RunId {
    let restarts = container.restarts.saturating_sub(container.is_running().into());
    RunId { pod_uid: pod.meta.uid.clone(), container: container.name.clone(), restarts }
}

impl LastLines {
    /// `log` has the kubelet's timestamps.
    fn of(log: &str, rules: &FailureRules) -> Option<Self> {
        let lines = log.lines().filter_map(|line| {
            let (time, text) = line.split_once(' ')?;
            Some((time.parse::<Timestamp>().ok()?, text)).filter(|_| !text.trim().is_empty())
        });
        let lines = Vec::from_iter(lines);
        let summary = lines.iter().rposition(|(_, text)| text.contains(SUMMARY));
        let own = &lines[..summary.unwrap_or(lines.len())];
        let own = &own[..=own.iter().rposition(|(_, text)| !text.contains(STOPPING))?];
        let text = Vec::from_iter(own.iter().map(|(_, text)| screen::render(text))).join("\n");
        let since = lines.last()?.0.minus(SURVIVED_AFTER);
        let recent = lines.iter().filter(|(time, _)| *time >= since);
        Some(Self {
            text: journal::tail(&text, MESSAGE_BYTES),
            at: own.last()?.0,
            last_line: journal::tail(lines.last()?.1, MESSAGE_BYTES / 2),
            excerpt: rules.excerpt(&Vec::from_iter(recent.map(|(_, text)| *text))),
        })
    }

    fn add_to(&self, exit: &mut Exit) {
        let is_recent =
            |at: &Timestamp| exit.finished_at.is_some_and(|end| end.duration_since(*at) <= RECENT);
        exit.reported_at = Some(self.at).filter(is_recent);
        // A message that is not the end of the log is the program's own termination message.
        if exit.message.is_empty() || exit.message.ends_with(self.last_line.trim_start_matches('.'))
        {
            exit.message.clone_from(&self.text);
            exit.excerpt = Some(self.excerpt.clone());
        } else {
            exit.excerpt = Some(format!("{}\n{}", self.excerpt, exit.message));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "\
        2030-01-01T00:00:01.5Z step 7\n\
        2030-01-01T00:00:02.5Z [rank2]: ValueError: diverged\n\
        2030-01-01T00:00:04.0Z W0101 api.py:900] Sending process 8 closing signal SIGTERM\n\
        2030-01-01T00:00:04.1Z E0101 api.py:874] failed (exitcode: 1) local_rank: 0\n\
        2030-01-01T00:00:04.2Z ======\n";

    fn exit_with_log(message: &str, finished_at: &str) -> Exit {
        let finished_at = finished_at.parse().ok();
        let mut exit = Exit { message: message.into(), finished_at, ..Exit::default() };
        LastLines::of(LOG, &FailureRules::default()).unwrap().add_to(&mut exit);
        exit
    }

    #[test]
    fn the_programs_error_takes_the_place_of_torchruns_summary() {
        let exit = exit_with_log("train.py FAILED\n======", "2030-01-01T00:00:05Z");
        assert_eq!(exit.message, "step 7\n[rank2]: ValueError: diverged");
        assert_eq!(exit.reported_at, "2030-01-01T00:00:02.5Z".parse().ok());
    }

    #[test]
    fn an_error_is_kept_for_the_rules_however_long_the_stack_trace_after_it() {
        let error = "RuntimeError: CUDA error: uncorrectable ECC error encountered";
        let frames = "2030-01-01T00:00:01Z frame #0: c10::Error::Error in libc10.so\n".repeat(150);
        let log = format!("2030-01-01T00:00:00Z {error}\n{frames}{LOG}");
        let mut exit = Exit::default();
        LastLines::of(&log, &FailureRules::default()).unwrap().add_to(&mut exit);
        assert!(exit.excerpt.unwrap().contains(error) && !exit.message.contains(error));
    }

    #[test]
    fn an_error_that_the_program_has_long_survived_is_not_kept_for_the_rules() {
        let error = "RuntimeError: CUDA error: uncorrectable ECC error encountered";
        for (time, is_kept) in [("23:49:00", true), ("23:40:00", false)] {
            let log = format!("2029-12-31T{time}Z {error}\n{LOG}");
            let mut exit = Exit::default();
            LastLines::of(&log, &FailureRules::default()).unwrap().add_to(&mut exit);
            assert_eq!(exit.excerpt.unwrap().contains(error), is_kept, "{time}");
        }
    }

    #[test]
    fn a_programs_own_message_stays_and_old_lines_are_no_report() {
        let exit = exit_with_log("out of disk", "2030-01-01T00:09:00Z");
        assert_eq!((&*exit.message, exit.reported_at), ("out of disk", None));
        assert!(exit.excerpt.unwrap().contains("out of disk"));
    }
}
