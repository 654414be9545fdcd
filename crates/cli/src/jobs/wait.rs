//! `slipway wait`, and the live progress of `submit --wait`.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use futures::TryStreamExt;
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use slipway_client::{Phase, Transition};
use slipway_kinds::{JobDetails, Kind, external};

use super::last_lines;
use crate::connection::{Cluster, Connection};
use crate::target::{self, LiveJob, Target};
use crate::{details, terminal};

/// How long a job may go without a status before the user is told that nothing has picked it up.
const NO_STATUS_WARNING_DELAY: Duration = Duration::from_secs(15);
/// How long history may take to record the outcome of a job that has just gone.
const HISTORY_LAG: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    #[arg(value_name = "JOB", required_unless_present = "selector")]
    jobs: Vec<Target>,
    /// Every job in the cluster with these labels, such as sweep=lr
    #[arg(short = 'l', long, conflicts_with = "jobs", value_parser = target::parse_selector)]
    selector: Option<String>,
    /// The phase to wait for. A job that ends otherwise fails the command [default: Succeeded, or Running for a service]
    #[arg(long = "for", value_name = "PHASE")]
    goal: Option<Phase>,
    /// Give up after this long, such as 90s or 2h [default: never]
    #[arg(long, value_parser = parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    connection: Connection,
}

pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse::<SignedDuration>().ok().and_then(|it| it.try_into().ok());
    duration.ok_or("write it with a unit, such as 90s, 10m or 1h30m")
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.cluster().await?;
    let waiter = JobWaiter { cluster: &cluster, goal: args.goal };
    if let Some(selector) = &args.selector {
        let jobs = target::select(&cluster, selector).await?;
        return all_within(args.timeout, jobs.iter().map(|job| waiter.wait(job))).await;
    }
    let waits = args.jobs.iter().map(|target| waiter.wait_for(target));
    all_within(args.timeout, waits).await
}

/// Runs waits concurrently. It succeeds if each reached its goal.
pub async fn all_within(
    timeout: Option<Duration>,
    waits: impl Iterator<Item = impl Future<Output = anyhow::Result<bool>>>,
) -> anyhow::Result<ExitCode> {
    let timeout = timeout.unwrap_or(Duration::MAX);
    let reached = tokio::time::timeout(timeout, try_join_all(waits)).await.map_err(|_| {
        anyhow!("gave up after {timeout:?}; that stops no job, and `slipway describe` says where it stands")
    })??;
    Ok(if reached.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

pub struct JobWaiter<'a> {
    pub cluster: &'a Cluster,
    /// `None` means the default phase for each job's kind.
    pub goal: Option<Phase>,
}

impl JobWaiter<'_> {
    /// Like [`Self::wait`], for a job that may already be gone.
    pub async fn wait_for(&self, target: &Target) -> anyhow::Result<bool> {
        match target.find(self.cluster).await? {
            Some(job) => self.wait(&job).await,
            None if self.goal == Some(Phase::Deleted) => Ok(true),
            None => self.print_result(&target.find_in_history(self.cluster).await?).await,
        }
    }

    /// Shows a job's progress until it reaches the goal or no longer can. Returns whether it did.
    pub async fn wait(&self, job: &LiveJob) -> anyhow::Result<bool> {
        let mut versions = job.watch(self.cluster);
        let mut no_status_timer = pin!(tokio::time::sleep(NO_STATUS_WARNING_DELAY));
        let mut progress = ProgressPrinter::default();
        let mut has_no_status = false;
        let mut warned = false;
        loop {
            let version = tokio::select! {
                version = versions.try_next() => version?,
                () = &mut no_status_timer, if has_no_status => {
                    has_no_status = false;
                    terminal::note(&format!("{job}: {}", super::describe::NO_CONTROLLER));
                    continue;
                }
            };
            match version {
                None => return self.print_result_of_deleted(job).await,
                Some(Ok(object)) => {
                    let details = job.kind.details(&object, Timestamp::now());
                    has_no_status = object.data["status"].is_null();
                    warned = false;
                    for line in progress.new_lines(&details) {
                        terminal::note(&format!("{}: {line}", details.job.name));
                    }
                    let ended =
                        details.job.phase.is_finished() && self.goal != Some(Phase::Deleted);
                    if ended || details.job.phase == self.goal_of(&details) {
                        return self.print_result(&details).await;
                    }
                }
                Some(Err(error)) if !warned => {
                    warned = true;
                    terminal::note(&format!("warning: still trying; {error}"));
                }
                Some(Err(_)) => {}
            }
        }
    }

    /// A short time to live can remove a job before its end is seen, so history is asked for the
    /// outcome.
    async fn print_result_of_deleted(&self, job: &LiveJob) -> anyhow::Result<bool> {
        let mut details = job.details();
        details.job.phase = Phase::Deleted;
        if self.goal != Some(Phase::Deleted)
            && let Ok(Some(past)) =
                tokio::time::timeout(HISTORY_LAG, self.outcome_in_history(job)).await
        {
            details = past;
        }
        self.print_result(&details).await
    }

    async fn outcome_in_history(&self, job: &LiveJob) -> Option<JobDetails> {
        let (server, _) = self.cluster.connection.server().await.ok()?;
        let uid = job.details().job.uid;
        loop {
            match server.job(&uid).await.ok()? {
                Some(past) if past.phase.is_finished() => {
                    return details::from_history(&server, past).await.ok();
                }
                _ => tokio::time::sleep(HISTORY_LAG / 20).await,
            }
        }
    }

    fn goal_of(&self, JobDetails { job, .. }: &JobDetails) -> Phase {
        let never_succeeds = match Kind::of(job) {
            Kind::Workload => !external::can_succeed(job),
            kind => kind.properties().runs_until_deleted,
        };
        self.goal.unwrap_or(if never_succeeds { Phase::Running } else { Phase::Succeeded })
    }

    async fn print_result(&self, details: &JobDetails) -> anyhow::Result<bool> {
        let job = &details.job;
        let goal = self.goal_of(details);
        // A job that succeeded has run, even if the watch missed that phase.
        let reached = job.phase == goal || (job.phase, goal) == (Phase::Succeeded, Phase::Running);
        if !reached && let Some(cause) = last_lines::cause(details, self.cluster).await {
            let cause = details::describe_cause(&cause);
            terminal::note(&format!("{}: likely cause: {cause}", job.name));
        }
        let kind = slipway_kinds::qualified_kind(job).to_lowercase();
        terminal::print_status(&format!(
            "{kind}/{} {}",
            job.name,
            job.phase.as_str().to_lowercase()
        ));
        Ok(reached)
    }
}

/// Tracks which of a job's transitions, messages and warnings have been printed.
#[derive(Default)]
struct ProgressPrinter {
    last_step: Option<(Timestamp, u32)>,
    last_message: String,
    warnings: Vec<String>,
}

impl ProgressPrinter {
    /// The steps not shown yet, then what the job waits for if that has changed.
    fn new_lines(&mut self, details: &JobDetails) -> Vec<String> {
        let mut lines = Vec::new();
        let is_last_shown = |step: &Transition| Some((step.time, step.number)) == self.last_step;
        let shown = details.timeline.iter().position(is_last_shown);
        for step in &details.timeline[shown.map_or(0, |position| position + 1)..] {
            lines.push(details::headline(step.event, &step.reason, &step.message));
            self.last_step = Some((step.time, step.number));
            self.last_message.clone_from(&step.message);
        }
        let job = &details.job;
        if !job.message.is_empty() && job.message != self.last_message {
            let phase = job.phase.as_str().to_lowercase();
            lines.push(details::headline(phase, &job.reason, &job.message));
            self.last_message.clone_from(&job.message);
        }
        let fresh = details.warnings.iter().filter(|warning| !self.warnings.contains(warning));
        lines.extend(fresh.map(|warning| format!("warning: {warning}")));
        self.warnings.clone_from(&details.warnings);
        lines
    }
}

#[cfg(test)]
mod tests {
    use slipway_client::{EventName, Transition};

    use super::*;

    #[test]
    fn each_step_and_each_new_reason_to_wait_is_shown_once() {
        let step = |number, event| Transition {
            number,
            event,
            phase: Phase::Pending,
            reason: String::new(),
            message: String::new(),
            time: Timestamp::UNIX_EPOCH,
        };
        let mut progress = ProgressPrinter::default();
        let mut details =
            JobDetails { timeline: vec![step(1, EventName::Created)], ..JobDetails::default() };
        assert_eq!(progress.new_lines(&details), ["created"]);

        details.job.reason = "Unschedulable".into();
        details.job.message = "no GPU".into();
        assert_eq!(progress.new_lines(&details), ["pending (Unschedulable): no GPU"]);
        assert_eq!(progress.new_lines(&details), [""; 0]);

        details.job.message.clear();
        details.timeline = vec![step(2, EventName::Running), step(3, EventName::Succeeded)];
        assert_eq!(progress.new_lines(&details), ["running", "succeeded"]);
    }
}
