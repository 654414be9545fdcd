//! `slipway delete`, `suspend` and `resume`.

use anyhow::bail;
use futures::TryStreamExt;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions, PropagationPolicy};
use slipway_kinds::Kind;
use slipway_kinds::external::{self, Change};

use crate::connection::{Cluster, Connection, status_code};
use crate::kinds::Kinds;
use crate::target::{self, LiveJob, Target};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    #[arg(value_name = "JOB", required_unless_present = "selector")]
    jobs: Vec<Target>,
    /// Every job with these labels, such as team=vision
    #[arg(short = 'l', long, conflicts_with = "jobs", value_parser = target::parse_selector)]
    selector: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// What becomes of the pods
    #[arg(long, default_value = "background")]
    cascade: Cascade,
    /// Succeed even if a job does not exist
    #[arg(long)]
    ignore_not_found: bool,
    /// Return without waiting for the jobs to be gone
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    selection: Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Cascade {
    /// The job goes at once, and its pods after it
    Background,
    /// The job stays until its pods are gone
    Foreground,
    /// The pods are left running
    Orphan,
}

impl Args {
    /// Finds every job before any is changed, so that one wrong name changes nothing.
    async fn select(
        &self,
        cluster: &Cluster,
        change: Change,
        may_be_missing: bool,
    ) -> anyhow::Result<Vec<LiveJob>> {
        let mut jobs = Vec::new();
        if let Some(selector) = &self.selector {
            jobs = target::list(cluster, &Kinds::all(), false, Some(selector)).await?;
            if jobs.is_empty() {
                terminal::note(&format!("No jobs match in the namespace {}.", cluster.namespace));
            }
            for job in jobs.extract_if(.., |job| job.kind == Kind::Workload) {
                let refusal = external::refusal(&job.details().job, change);
                terminal::note(&format!("passed over: {refusal}"));
            }
        }
        for target in &self.jobs {
            match target.find(cluster).await? {
                None if !may_be_missing => bail!(target.not_found(&cluster.namespace)),
                Some(job) if job.kind == Kind::Workload => {
                    bail!(external::refusal(&job.details().job, change))
                }
                found => jobs.extend(found),
            }
        }
        Ok(jobs)
    }
}

pub async fn delete(args: &DeleteArgs) -> anyhow::Result<()> {
    let cluster = args.selection.connection.cluster().await?;
    let jobs = args.selection.select(&cluster, Change::Delete, args.ignore_not_found).await?;
    for job in &jobs {
        let params = DeleteParams {
            propagation_policy: Some(match args.cascade {
                Cascade::Background => PropagationPolicy::Background,
                Cascade::Foreground => PropagationPolicy::Foreground,
                Cascade::Orphan => PropagationPolicy::Orphan,
            }),
            preconditions: Some(Preconditions { uid: job.object.uid(), resource_version: None }),
            ..DeleteParams::default()
        };
        match job.api(&cluster).delete(&job.object.name_any(), &params).await {
            // The response may be the deleted job, which kube cannot always parse.
            Ok(_) | Err(kube::Error::SerdeError(_)) => {}
            Err(error) if status_code(&error) == Some(404) => {}
            Err(error) => return Err(cluster.explain(error)),
        }
        terminal::print_status(&format!("{job} deleted"));
    }
    for job in jobs.iter().filter(|_| !args.no_wait) {
        wait_until_gone(&cluster, job).await?;
    }
    Ok(())
}

async fn wait_until_gone(cluster: &Cluster, job: &LiveJob) -> anyhow::Result<()> {
    let mut versions = job.watch(cluster);
    let mut warned = false;
    while let Some(version) = versions.try_next().await? {
        let waiting_for = match version {
            Ok(object) if object.finalizers().is_empty() => continue,
            Ok(object) => format!("its finalizers: {}", object.finalizers().join(", ")),
            Err(error) => format!("Kubernetes: {error}"),
        };
        if !std::mem::replace(&mut warned, true) {
            terminal::note(&format!("{job} waits for {waiting_for}"));
        }
    }
    Ok(())
}

/// Suspends or resumes.
pub async fn set_suspended(args: &Args, suspend: bool) -> anyhow::Result<()> {
    let verb = if suspend { "suspended" } else { "resumed" };
    let cluster = args.connection.cluster().await?;
    let mut jobs = args.select(&cluster, Change::Suspend(suspend), false).await?;
    let is_finished = |job: &LiveJob| job.details().job.phase.is_finished();
    if args.selector.is_some() {
        jobs.retain(|job| !is_finished(job) && job.kind.can_suspend());
    } else if let Some(job) = jobs.iter().find(|job| !job.kind.can_suspend()) {
        bail!("{job} cannot be {verb}: its kind has no such state");
    } else if let Some(job) = jobs.iter().find(|job| is_finished(job)) {
        bail!("{job} cannot be {verb}: it has ended as {}", job.details().job.phase);
    }
    for job in jobs {
        let mut patch = job.kind.suspend_patch(suspend).unwrap_or_default();
        // The UID cannot change, so the patch fails on a new job of the same name.
        patch["metadata"]["uid"] = job.object.uid().into();
        let name = job.object.name_any();
        let patched =
            job.api(&cluster).patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched.map_err(|error| cluster.explain(error))?;
        terminal::print_status(&format!("{job} {verb}"));
    }
    Ok(())
}
