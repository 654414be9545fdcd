//! `slipway submit`: checks everything, tries everything as a dry run, and only then applies.

mod order;
mod submission;

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use kube::api::DynamicObject;
use serde_json::json;
use slipway_client::launch;
use slipway_resources::json::Lenient;
use slipway_resources::problem::{Path, Problems};

use self::submission::{Discovery, Submission};
use super::wait::{self, JobWaiter};
use crate::connection::{Cluster, Connection};
use crate::manifests::input::{self, Files, Input};
use crate::manifests::runtimes::Elsewhere;
use crate::target::LiveJob;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Show progress until every job ends and every service runs, and fail if one does not succeed
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long, such as 90s or 2h [default: never]
    #[arg(long, requires = "wait", value_parser = wait::parse_timeout)]
    timeout: Option<Duration>,
    /// Stop after the cluster's dry run
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let inputs = args.files.load(Elsewhere::InCluster).map_err(nothing_applied)?;
    let cluster = args.connection.cluster().await?;
    let submissions = dry_run_all(&cluster, &inputs).await?;
    if args.dry_run {
        for submission in &submissions {
            terminal::print(&format!("{submission} passed the dry run"))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let jobs = apply(&cluster, &submissions).await?;
    for job in &jobs {
        // The output of `slipway run --dry-run` cannot name the owner of its ConfigMaps.
        if let Err(error) = launch::adopt(&cluster.client, &json!(job.object.object)).await {
            let error = cluster.explain(error);
            terminal::note(&format!("warning: {job} does not own its ConfigMaps yet: {error}"));
        }
    }
    if !args.wait {
        return Ok(ExitCode::SUCCESS);
    }
    let waiter = JobWaiter { cluster: &cluster, goal: None };
    wait::all_within(args.timeout, jobs.iter().map(|job| waiter.wait(job))).await
}

fn nothing_applied(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error:#}; nothing was applied")
}

/// The submissions in the order to send them, if the cluster would accept them all.
async fn dry_run_all<'a>(
    cluster: &Cluster,
    inputs: &'a [Input],
) -> anyhow::Result<Vec<Submission<'a>>> {
    let mut discovery = Discovery::default();
    let mut submissions = Vec::<Submission>::new();
    let mut defined_at = HashMap::new();
    let mut errors = 0;
    for input in order::of_sending(inputs) {
        let mut problems = Problems::default();
        if let Some(mut submission) =
            Submission::plan(cluster, &mut discovery, input, &mut problems).await?
        {
            let name = Path::of(["metadata", "name"]);
            if let Some(earlier) =
                submission.identity().and_then(|id| defined_at.insert(id, input.location(&name)))
            {
                problems.error(name, format!("{submission} is also defined at {earlier}"));
            }
            let namespace_is_new =
                submissions.iter().any(|earlier| earlier.creates_namespace_of(&submission));
            submission.dry_run(cluster, namespace_is_new, &mut problems).await?;
            submissions.push(submission);
        }
        errors += input.report(problems.iter());
    }
    if errors > 0 { Err(nothing_applied(input::invalid_input(errors))) } else { Ok(submissions) }
}

/// Kubernetes has no transactions, so a late failure is undone by deleting what was created.
async fn apply(cluster: &Cluster, submissions: &[Submission<'_>]) -> anyhow::Result<Vec<LiveJob>> {
    let mut done: Vec<(&Submission, DynamicObject)> = Vec::new();
    for submission in submissions {
        match submission.send(false).await {
            Ok(object) => {
                let verb = if submission.is_new { "created" } else { "configured" };
                terminal::print_status(&format!("{} {verb}", submission.reference(&object)));
                done.push((submission, object));
            }
            Err(error) => {
                for (submission, object) in done.iter().rev() {
                    let outcome = submission.roll_back(cluster, object).await;
                    terminal::note(&format!("{} {outcome}", submission.reference(object)));
                }
                let location = submission.input.location(&Path::default());
                let context = format!("{location}: cannot apply {submission}");
                return Err(cluster.explain(error).context(context));
            }
        }
    }
    let job = |(submission, object): (&Submission, _)| {
        Some(LiveJob {
            kind: submission.input.kind?,
            object: Lenient { object, unreadable: None, modified_at: None },
        })
    };
    Ok(done.into_iter().filter_map(job).collect())
}
