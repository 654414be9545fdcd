//! `slipway submit`: checks everything, tries everything as a dry run, and only then applies.

mod step;

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use kube::api::DynamicObject;
use slipway_resources::json::Lenient;
use slipway_resources::problem::{Path, Problems};

use self::step::{Discovery, Step};
use super::wait::{self, Waiter};
use crate::connection::{Cluster, Connection};
use crate::manifests::input::{self, Files, Input};
use crate::target::Found;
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
    let inputs = args.files.load().map_err(nothing_applied)?;
    let cluster = args.connection.cluster().await?;
    let steps = rehearse(&cluster, &args.connection, &inputs).await?;
    if args.dry_run {
        steps.iter().try_for_each(|step| terminal::print(&format!("{step} passed the dry run")))?;
        return Ok(ExitCode::SUCCESS);
    }
    let jobs = apply(&cluster, &steps).await?;
    if !args.wait {
        return Ok(ExitCode::SUCCESS);
    }
    let waiter = Waiter { cluster: &cluster, connection: &args.connection, goal: None };
    wait::all_within(args.timeout, jobs.iter().map(|job| waiter.wait(job))).await
}

fn nothing_applied(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error:#}; nothing was applied")
}

/// The steps in the order to take them, if the cluster would accept them all.
async fn rehearse<'a>(
    cluster: &Cluster,
    connection: &Connection,
    inputs: &'a [Input],
) -> anyhow::Result<Vec<Step<'a>>> {
    // Jobs go last, since their pods need the rest.
    let mut inputs = Vec::from_iter(inputs);
    inputs.sort_by_key(|input| (input.kind.is_some(), !step::is_namespace(input)));

    let mut discovery = Discovery::default();
    let (mut steps, mut seen, mut errors) = (Vec::<Step>::new(), HashMap::new(), 0);
    for input in inputs {
        let mut problems = Problems::default();
        if let Some(mut step) =
            Step::plan(cluster, connection, &mut discovery, input, &mut problems).await?
        {
            let name = Path::of(["metadata", "name"]);
            if let Some(earlier) =
                step.identity().and_then(|id| seen.insert(id, input.place(&name)))
            {
                problems.error(name, format!("{step} is also defined at {earlier}"));
            }
            let namespace_is_coming =
                steps.iter().any(|earlier| earlier.creates_namespace_of(&step));
            step.dry_run(cluster, namespace_is_coming, &mut problems).await?;
            steps.push(step);
        }
        errors += input.report(problems.iter());
    }
    if errors > 0 { Err(nothing_applied(input::refusal(errors))) } else { Ok(steps) }
}

/// Kubernetes has no transactions, so a late failure is undone by deleting what was created.
async fn apply(cluster: &Cluster, steps: &[Step<'_>]) -> anyhow::Result<Vec<Found>> {
    let mut done: Vec<(&Step, DynamicObject)> = Vec::new();
    for step in steps {
        match step.send(false).await {
            Ok(object) => {
                let verb = if step.is_new { "created" } else { "configured" };
                terminal::announce(&format!("{} {verb}", step.reference(&object)));
                done.push((step, object));
            }
            Err(error) => {
                for (step, object) in done.iter().rev() {
                    terminal::note(&format!(
                        "{} {}",
                        step.reference(object),
                        step.undo(cluster, object).await
                    ));
                }
                let place = step.input.place(&Path::default());
                return Err(cluster
                    .explain(error)
                    .context(format!("{place}: cannot apply {step}")));
            }
        }
    }
    let job = |(step, object): (&Step, _)| {
        Some(Found { kind: step.input.kind?, object: Lenient { object, unreadable: None } })
    };
    Ok(done.into_iter().filter_map(job).collect())
}
