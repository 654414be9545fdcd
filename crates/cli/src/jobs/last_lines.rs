//! A failed program's last lines. No status holds them, so they are read with the user's own right
//! to `pods/log`: from history, or else from the pod.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::LogParams;
use slipway_client::{Attempt, Cause, Job, LogFilter, Phase};
use slipway_kinds::{JobDetails, Kind};
use slipway_messages::output;
use slipway_resources::bento::BuildReason;
use slipway_resources::lifecycle::Outcome;
use slipway_runtime::pod_log;

use crate::connection::Cluster;
use crate::details;
use crate::kinds::Kinds;
use crate::target::Target;

const HISTORY_LAG: Duration = Duration::from_secs(5);
const LINES: i64 = 15;
const BUILD_CONTAINER: &str = "builder";

/// The job's likely cause, with the last lines if they can be read.
pub async fn cause(details: &JobDetails, cluster: &Cluster) -> Option<Cause> {
    let job = &details.job;
    let mut cause = details.likely_cause()?;
    // A cause that came from history already has the lines.
    if job.cause.as_ref().is_some_and(|stored| stored.attempt.is_some()) {
        return Some(cause);
    }
    match &mut cause.attempt {
        Some(attempt) if !output::is_from_kubernetes(attempt.outcome, &attempt.reason) => {
            let stored = async || {
                let attempts = cluster.connection.server().await?.0.attempts(&job.uid).await?;
                let is_same = |it: &Attempt| (&it.pod, it.number) == (&attempt.pod, attempt.number);
                Ok(attempts.into_iter().find(is_same).map(|it| it.message))
            };
            let lines = match from_history(attempt.finished_at, stored).await {
                Some(lines) if lines != attempt.message => Some(lines),
                // Unless the job has failed for good, the pod may be running a later attempt.
                _ if (job.phase, attempt.outcome) != (Phase::Failed, Outcome::Failed) => None,
                _ => from_pod(cluster, job, &attempt.pod, attempt.container.clone()).await,
            };
            lines.into_iter().for_each(|lines| attempt.message = lines);
        }
        None if has_failed_in_build_pod(job) && output::split(&cause.summary).1.is_empty() => {
            let stored = async || {
                let server = cluster.connection.server().await?.0;
                Ok(server.logs(&job.uid, &LogFilter::default()).await?.pop().map(|log| log.text))
            };
            let lines = match from_history(job.finished_at.unwrap_or_default(), stored).await {
                None => from_build_pod(cluster, job).await,
                stored => stored,
            };
            cause.summary += &details::quoted(&lines.unwrap_or_default());
        }
        _ => {}
    }
    Some(cause)
}

fn has_failed_in_build_pod(job: &Job) -> bool {
    Kind::of(job) == Kind::BentoRequest
        && job.reason.parse() == Ok(BuildReason::BuildFailed)
        && (job.pods.active > 0 || job.pods.failed > 0)
}

async fn from_build_pod(cluster: &Cluster, job: &Job) -> Option<String> {
    let target = Target { kinds: Kinds::one(Kind::BentoRequest), name: job.name.clone() };
    let build = target.find(cluster).await.ok()??;
    let pods = super::pods::list(cluster, &build).await.ok()?;
    let latest = pods.iter().max_by_key(|pod| pod.creation_timestamp())?;
    from_pod(cluster, job, &latest.name_any(), Some(BUILD_CONTAINER.to_owned())).await
}

/// Reads lines from history. If the attempt has only just ended, it waits briefly for them to
/// arrive.
async fn from_history<F: Future<Output = anyhow::Result<Option<String>>>>(
    ended_at: Timestamp,
    read: impl Fn() -> F,
) -> Option<String> {
    let is_recent = Timestamp::now().duration_since(ended_at).as_secs() < 60;
    let poll = async {
        loop {
            match read().await.ok()? {
                None if is_recent => tokio::time::sleep(HISTORY_LAG / 25).await,
                lines => return lines,
            }
        }
    };
    tokio::time::timeout(HISTORY_LAG, poll).await.ok()?
}

async fn from_pod(
    cluster: &Cluster,
    job: &Job,
    pod: &str,
    container: Option<String>,
) -> Option<String> {
    let params = LogParams { container, tail_lines: Some(LINES), ..LogParams::default() };
    let log = pod_log::read(&cluster.client, &job.namespace, pod, &params).await.ok()?;
    Some(log.trim_end().to_owned())
}
