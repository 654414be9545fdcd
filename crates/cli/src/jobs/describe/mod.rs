//! `slipway describe`.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;
use slipway_client::{Attempt, Job, Phase, PodCounts, Transition, Waiter};
use slipway_kinds::JobDetails;
use slipway_resources::training::trainer::TrainerStatus;

use super::pods;
use crate::connection::Connection;
use crate::output::{self, Encoding, Row, table};
use crate::target::Target;
use crate::{details, queues, terminal};

pub const NO_CONTROLLER: &str = "no controller has picked the job up yet; check that Slipway's \
                             services run, and that --kinds includes this kind";
/// The most rows of pods or of attempts.
const MAX_ROWS: usize = 50;
const SUBMITTER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME. A job that is gone is looked up in history
    job: Target,
    /// Print the same facts for a program to read
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Encoding>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let cluster = args.connection.cluster().await?;
    let mut progress = None;
    let (mut details, pods) = match args.job.find(&cluster).await? {
        None => (args.job.find_in_history(&cluster).await?, Vec::new()),
        Some(job) => {
            let mut details = job.details();
            progress = TrainerStatus::deserialize(&job.object.data["status"]["trainerStatus"]).ok();
            if job.object.data["status"].is_null() {
                NO_CONTROLLER.clone_into(&mut details.job.message);
            }
            let pods = pods::list(&cluster, &job).await.unwrap_or_else(|error| {
                terminal::note(&format!("warning: cannot list the pods: {error}"));
                Vec::new()
            });
            (details, pods)
        }
    };
    details.job.cause = super::last_lines::cause(&details, &cluster).await;
    let waiter = waiter(&args.connection, &details.job).await;
    if details.job.submitter.is_none() {
        details.job.submitter = submitter(&args.connection, &details.job).await;
    }
    match args.output {
        None => {
            let (waiter, progress) = (waiter.as_ref(), progress.as_ref());
            terminal::print(&description(&details, waiter, progress, &pods, Timestamp::now()))
        }
        Some(encoding) => encoding.print(&json!({
            "job": details.job,
            "likelyCause": details.likely_cause(),
            "waiter": waiter,
            "progress": progress,
            "warnings": details.warnings,
            "timeline": details.timeline,
            "attempts": details.attempts,
        })),
    }
}

/// The job's place in its queue, if it has one and the server can be asked.
async fn waiter(connection: &Connection, job: &Job) -> Option<Waiter> {
    job.queue.as_ref().filter(|_| job.phase == Phase::Queued)?;
    let (server, _) = connection.server().await.ok()?;
    let queues = server.queues(Some(&job.namespace)).await.ok()?;
    queues.into_iter().flat_map(|queue| queue.waiters).find(|waiter| waiter.uid == job.uid)
}

/// Only history knows it, so the rest of the description does not wait long for the server.
async fn submitter(connection: &Connection, job: &Job) -> Option<String> {
    let ask = async { connection.server().await.ok()?.0.job(&job.uid).await.ok()??.submitter };
    tokio::time::timeout(SUBMITTER_TIMEOUT, ask).await.ok()?
}

fn description(
    details: &JobDetails,
    waiter: Option<&Waiter>,
    progress: Option<&TrainerStatus>,
    pods: &[Pod],
    now: Timestamp,
) -> String {
    let JobDetails { job, timeline, attempts, warnings } = details;
    let cause =
        details.likely_cause().map(|cause| ("Likely cause", details::describe_cause(&cause)));
    let mut state = Vec::from_iter(cause);
    state.push(("Phase", details::headline(job.phase, &job.reason, &job.message)));
    if let Some(waiter) = waiter {
        let shortage = Some(waiter.message.clone()).filter(|message| *message != job.message);
        state.push(("Position", waiter.position.to_string()));
        state.push(("Why", shortage.unwrap_or_default()));
        state.push(("Start", queues::start(waiter, now)));
    }
    state.extend(progress.into_iter().flat_map(|it| progress_fields(it, job.phase, now)));
    state.extend(warnings.iter().map(|warning| ("Warning", warning.clone())));
    let mut parts = vec![fields(state), fields(facts(job, now))];

    // In a large job, pods that are neither running nor completed are shown first.
    let mut pods = Vec::from_iter(pods);
    if pods.len() > MAX_ROWS {
        pods.sort_by_key(|pod| matches!(&*pods::state(pod), "Running" | "Completed"));
    }

    let latest_attempts = &attempts[attempts.len().saturating_sub(MAX_ROWS)..];
    parts.extend(section("Timeline", timeline.len(), timeline.iter().map(step_row)));
    parts.extend(section("Pods", pods.len(), pods.into_iter().take(MAX_ROWS).map(pod_row)));
    parts.extend(section("Attempts", attempts.len(), latest_attempts.iter().map(attempt_row)));
    parts.join("\n\n")
}

/// What a TrainJob's program last said of itself.
fn progress_fields(progress: &TrainerStatus, phase: Phase, now: Timestamp) -> Row {
    let remaining = progress.estimated_remaining_seconds.filter(|_| !phase.is_finished());
    let left = |seconds: i32| output::span(now, now + SignedDuration::from_secs(seconds.into()));
    let age = progress.last_updated_time.as_ref().map(|time| output::span(time.0, now));
    let parts = [
        progress.progress_percentage.map(|percent| format!("{percent}%")),
        remaining.map(|seconds| format!("{} left", left(seconds))),
        age.map(|age| format!("reported {age} ago")),
    ];
    let metrics = progress.metrics.iter().map(|it| format!("{}={}", it.name, it.value));
    vec![
        ("Progress", Vec::from_iter(parts.into_iter().flatten()).join(", ")),
        ("Metrics", Vec::from_iter(metrics).join(", ")),
    ]
}

fn facts(job: &Job, now: Timestamp) -> Row {
    let time_with_age = |time: Option<Timestamp>| {
        let show = |time| format!("{} ({} ago)", output::time(time), output::span(time, now));
        time.map(show).unwrap_or_default()
    };
    let pairs = |map: &BTreeMap<String, String>| {
        Vec::from_iter(map.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
    };
    let PodCounts { active, succeeded, failed, .. } = job.pods;
    vec![
        ("Name", job.name.clone()),
        ("Namespace", job.namespace.clone()),
        ("Kind", slipway_kinds::qualified_kind(job)),
        ("UID", job.uid.clone()),
        ("Submitter", job.submitter.clone().unwrap_or_default()),
        ("Labels", pairs(&job.labels)),
        ("Queue", job.queue.clone().unwrap_or_default()),
        ("Requests", pairs(&job.resources)),
        ("Created", time_with_age(Some(job.created_at))),
        ("Started", time_with_age(job.started_at)),
        ("Finished", time_with_age(job.finished_at)),
        ("Deleted", time_with_age(job.deleted_at)),
        ("Duration", output::run_time(job).unwrap_or_default()),
        ("Replicas", format!("{active} active, {succeeded} succeeded, {failed} failed")),
        ("Retries", job.retries.to_string()),
    ]
}

/// Names with their values in a column. Empty values are left out.
fn fields(fields: Row) -> String {
    const WIDTH: usize = 15;
    let lines = fields.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
        let value = value.trim_end().replace('\n', &format!("\n{:WIDTH$}", ""));
        format!("{:WIDTH$}{value}", format!("{name}:"))
    });
    Vec::from_iter(lines).join("\n")
}

fn section(title: &str, total: usize, rows: impl ExactSizeIterator<Item = Row>) -> Option<String> {
    let part =
        if rows.len() < total { format!(" ({} of {total})", rows.len()) } else { String::new() };
    (total > 0).then(|| format!("{title}{part}:\n{}", table(rows)).replace('\n', "\n  "))
}

fn step_row(step: &Transition) -> Row {
    vec![
        ("TIME", output::time(step.time)),
        ("EVENT", step.event.to_string()),
        ("REASON", step.reason.clone()),
        ("MESSAGE", step.message.clone()),
    ]
}

fn pod_row(pod: &Pod) -> Row {
    let main = pods::container_status(pod, pods::main_container(pod));
    vec![
        ("NAME", pod.name_any()),
        ("STATUS", pods::state(pod)),
        ("RESTARTS", main.map_or(0, |status| status.restart_count).to_string()),
        ("NODE", pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default()),
    ]
}

fn attempt_row(attempt: &Attempt) -> Row {
    let duration = attempt.started_at.map(|start| output::span(start, attempt.finished_at));
    vec![
        ("POD", attempt.pod.clone()),
        ("ATTEMPT", attempt.number.to_string()),
        ("OUTCOME", attempt.outcome.to_string()),
        ("EXIT", attempt.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("REASON", attempt.reason.clone()),
        ("NODE", attempt.node.clone().unwrap_or_default()),
        ("DURATION", duration.unwrap_or_default()),
        ("ENDED", output::time(attempt.finished_at)),
    ]
}
