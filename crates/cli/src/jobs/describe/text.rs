//! A description as people read it.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use slipway_client::{
    Attempt, BuildRun, Job, Lineage, LineageStep, Phase, PodCounts, TimeSplit, Transition,
};
use slipway_kinds::{JobDetails, qualified_kind};
use slipway_messages::lineage::{CODE, IMAGE};
use slipway_resources::training::trainer::TrainerStatus;

use super::Description;
use crate::jobs::pods;
use crate::output::{self, Row, table};
use crate::{details, queues};

/// The most rows of pods, of attempts or of a build's runs.
const MAX_ROWS: usize = 50;

pub fn description(all: &Description, now: Timestamp) -> String {
    let Description { details, after, waiter, progress, pods, runs, lineage } = all;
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
    state.extend(progress.iter().flat_map(|it| progress_fields(it, job.phase, now)));
    state.extend(warnings.iter().map(|warning| ("Warning", warning.clone())));
    let mut parts = vec![fields(state), fields(facts(job, after.as_deref(), now))];
    parts.extend(lineage.iter().filter(|it| it.steps.len() > 1 || it.incomplete).map(chain));
    parts.extend(section("Runs", runs.len(), runs.iter().take(MAX_ROWS).map(run_row)));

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

/// Each step with what identifies it, from the latest back to the origin.
pub fn chain(lineage: &Lineage) -> String {
    let mut lines = vec!["Lineage:".to_owned()];
    for LineageStep { job, run } in &lineage.steps {
        let run = run.as_ref();
        let phase = run.map_or(job.phase, |run| run.phase);
        let is_gone = job.deleted_at.is_some() && phase != Phase::Deleted;
        let gone = if is_gone { ", deleted" } else { "" };
        let finished = run.map(|run| run.finished_at).or(job.finished_at);
        let facts = fields(vec![
            ("UID", job.uid.clone()),
            ("Submitter", job.submitter.clone().unwrap_or_default()),
            ("Finished", finished.map(output::time).unwrap_or_default()),
            ("Bento", run.map(|run| run.bento_tag.clone()).unwrap_or_default()),
            ("Image", run.and_then(|run| run.image.clone()).unwrap_or_else(|| detail(job, IMAGE))),
            ("Code", detail(job, CODE)),
        ]);
        let kind = qualified_kind(job).to_lowercase();
        lines.push(format!("{kind}/{} in {}: {phase}{gone}", job.name, job.namespace));
        lines.extend(facts.lines().map(|line| format!("  {line}")));
    }
    if lineage.incomplete {
        lines.push("Before that: work that you may not see, or that history no longer has".into());
    }
    lines.join("\n  ")
}

fn detail(job: &Job, key: &str) -> String {
    job.details.get(key).cloned().unwrap_or_default()
}

fn time_split(time: TimeSplit) -> String {
    let parts = [
        (time.starting_seconds, "starting"),
        (time.running_seconds, "running"),
        (time.restarting_seconds, "lost to restarts"),
        (time.stalled_seconds, "stalled"),
    ];
    parts.map(|(seconds, name)| format!("{} {name}", output::duration(seconds as i64))).join(", ")
}

fn facts(job: &Job, after: Option<&str>, now: Timestamp) -> Row {
    let time_with_age = |time: Option<Timestamp>| {
        let show = |time| format!("{} ({} ago)", output::time(time), output::span(time, now));
        time.map(show).unwrap_or_default()
    };
    let pairs = |map: &BTreeMap<String, String>| {
        Vec::from_iter(map.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
    };
    let predecessor =
        job.after.as_ref().map(|it| format!("{}/{}", it.kind.to_lowercase(), it.name));
    let PodCounts { active, succeeded, failed, .. } = job.pods;
    vec![
        ("Name", job.name.clone()),
        ("Namespace", job.namespace.clone()),
        ("Kind", qualified_kind(job)),
        ("UID", job.uid.clone()),
        ("Submitter", job.submitter.clone().unwrap_or_default()),
        ("After", predecessor.or(after.map(str::to_owned)).unwrap_or_default()),
        ("Code", detail(job, CODE)),
        ("Image", detail(job, IMAGE)),
        ("Labels", pairs(&job.labels)),
        ("Queue", job.queue.clone().unwrap_or_default()),
        ("Requests", pairs(&job.resources)),
        ("Created", time_with_age(Some(job.created_at))),
        ("Started", time_with_age(job.started_at)),
        ("Finished", time_with_age(job.finished_at)),
        ("Deleted", time_with_age(job.deleted_at)),
        ("Duration", output::run_time(job).unwrap_or_default()),
        ("Time", job.time.map(time_split).unwrap_or_default()),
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

fn run_row(run: &BuildRun) -> Row {
    vec![
        ("ENDED", output::time(run.finished_at)),
        ("PHASE", run.phase.to_string()),
        ("REASON", run.reason.clone()),
        ("BENTO", run.bento_tag.clone()),
        ("IMAGE", run.image.clone().unwrap_or_default()),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_in_a_chain_shows_the_run_that_made_the_image_and_not_its_latest() {
        let job = |kind: &str, key: &str, value: &str, phase| Job {
            kind: kind.into(),
            name: "iris".into(),
            namespace: "team".into(),
            phase,
            deleted_at: Some(Timestamp::UNIX_EPOCH),
            details: [(key.into(), value.into())].into(),
            ..Job::default()
        };
        let image = Some("iris@sha256:old".into());
        let run = BuildRun { phase: Phase::Succeeded, image, ..BuildRun::default() };
        let steps = vec![
            LineageStep { job: job("BentoRequest", IMAGE, "new", Phase::Failed), run: Some(run) },
            LineageStep { job: job("PyTorchJob", CODE, "sha256:c", Phase::Succeeded), run: None },
        ];
        let text = chain(&Lineage { steps, incomplete: true });
        let build = "bentorequest/iris in team: Succeeded, deleted";
        for part in [build, "sha256:old", "sha256:c", "may not see"] {
            assert!(text.contains(part), "{text}");
        }
        assert!(!text.contains("new"), "{text}");
    }
}
