//! `slipway describe`.

mod text;

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::json;
use slipway_client::{BuildRun, Job, Lineage, Phase, Server, Waiter};
use slipway_kinds::{JobDetails, Kind};
use slipway_messages::lineage::CODE;
use slipway_resources::after::AFTER;
use slipway_resources::training::trainer::TrainerStatus;
use slipway_resources::{bento, code};

use super::pods;
use crate::connection::{Cluster, Connection, explain_server};
use crate::kinds::Kinds;
use crate::output::Encoding;
use crate::target::{self, Target};
use crate::terminal;

pub const NO_CONTROLLER: &str = "no controller has picked the job up yet; check that Slipway's \
                             services run, and that --kinds includes this kind";
/// What the cluster says of a job does not wait longer for what history adds.
const HISTORY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// NAME, KIND/NAME, bento/NAME, or an image's digest. What is gone is looked up in history
    #[arg(value_name = "JOB")]
    subject: Subject,
    /// Look for an image's build in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Print the same facts for a program to read
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Encoding>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Debug)]
enum Subject {
    Work(Target),
    /// A Bento has the name of its request, which this is.
    Bento(Target),
    Image(String),
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // No object's name has a colon.
        if text.contains(':') {
            return Ok(Self::Image(text.to_owned()));
        }
        let is_bento = |kind: &str| {
            let name = kind.split('.').next().unwrap_or_default();
            matches!(&*name.to_ascii_lowercase(), "bento" | "bentos")
        };
        match text.split_once('/') {
            Some((kind, name)) if is_bento(kind) => {
                let kinds = Kinds::one(Kind::BentoRequest);
                Ok(Self::Bento(Target { kinds, name: target::parse_name(name)? }))
            }
            _ => text.parse().map(Self::Work),
        }
    }
}

#[derive(Default)]
struct Description {
    details: JobDetails,
    /// The annotation, which may name work that does not exist yet.
    after: Option<String>,
    waiter: Option<Waiter>,
    progress: Option<TrainerStatus>,
    pods: Vec<Pod>,
    runs: Vec<BuildRun>,
    lineage: Option<Lineage>,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let target = match &args.subject {
        Subject::Work(target) | Subject::Bento(target) => target,
        Subject::Image(image) => {
            let (server, namespace) = args.connection.server().await?;
            let lineage = server.image_lineage(image, (!args.all_namespaces).then_some(&namespace));
            return print_lineage(args, &lineage.await.map_err(explain_server)?);
        }
    };
    let cluster = args.connection.cluster().await?;
    let of_bento = match args.subject {
        Subject::Bento(_) => lineage_of_bento(&cluster, &target.name).await,
        _ => None,
    };
    let mut all = match (Description::of(target, &cluster).await, &of_bento) {
        // A Bento can be written by hand, for an image that another request built.
        (Err(_), Some(lineage)) => return print_lineage(args, lineage),
        (all, _) => all?,
    };
    all.lineage = of_bento.or(all.lineage);
    let Some(encoding) = args.output else {
        return terminal::print(&text::description(&all, Timestamp::now()));
    };
    encoding.print(&json!({
        "job": all.details.job,
        "likelyCause": all.details.likely_cause(),
        "waiter": all.waiter,
        "progress": all.progress,
        "warnings": all.details.warnings,
        "timeline": all.details.timeline,
        "attempts": all.details.attempts,
        "runs": all.runs,
        "lineage": all.lineage,
    }))
}

fn print_lineage(args: &Args, lineage: &Lineage) -> anyhow::Result<()> {
    match args.output {
        None => terminal::print(&text::chain(lineage)),
        Some(encoding) => encoding.print(&json!({"lineage": lineage})),
    }
}

/// By its image, since its request may have run again or been replaced since.
async fn lineage_of_bento(cluster: &Cluster, name: &str) -> Option<Lineage> {
    let (server, namespace) = cluster.connection.server().await.ok()?;
    let resource = bento::bento_resource();
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &namespace, &resource);
    let bento = api.get(name).await.ok()?;
    let lineage = server.image_lineage(bento.data["spec"]["image"].as_str()?, Some(&namespace));
    tokio::time::timeout(HISTORY_TIMEOUT, lineage).await.ok()?.ok()
}

impl Description {
    async fn of(target: &Target, cluster: &Cluster) -> anyhow::Result<Self> {
        let mut all = Self::default();
        if let Some(job) = target.find(cluster).await? {
            let (status, annotations) = (&job.object.data["status"], job.object.annotations());
            all.details = job.details();
            all.after = annotations.get(AFTER).cloned();
            all.progress = TrainerStatus::deserialize(&status["trainerStatus"]).ok();
            all.runs = Vec::deserialize(&status["slipway"]["runs"]).unwrap_or_default();
            all.runs.reverse();
            let digest = annotations.get(code::DIGEST);
            all.details.job.details.extend(digest.map(|digest| (CODE.to_owned(), digest.clone())));
            if status.is_null() {
                NO_CONTROLLER.clone_into(&mut all.details.job.message);
            }
            all.pods = pods::list(cluster, &job).await.unwrap_or_else(|error| {
                terminal::note(&format!("warning: cannot list the pods: {error}"));
                Vec::new()
            });
        } else {
            all.details = target.find_in_history(cluster).await?;
        }
        all.details.job.cause = super::last_lines::cause(&all.details, cluster).await;
        if let Ok((server, _)) = cluster.connection.server().await {
            let why = match tokio::time::timeout(HISTORY_TIMEOUT, all.add_history(&server)).await {
                Ok(Ok(())) => return Ok(all),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "the Slipway server did not answer".to_owned(),
            };
            terminal::note(&format!("warning: what only history knows is left out: {why}"));
        }
        Ok(all)
    }

    async fn add_history(&mut self, server: &Server) -> Result<(), slipway_client::Error> {
        let job = &mut self.details.job;
        self.waiter = waiter(server, job).await;
        let Some(past) = server.job(&job.uid).await? else { return Ok(()) };
        job.submitter = past.submitter;
        job.time = past.time;
        job.after = past.after;
        job.details.extend(past.details);
        if Kind::of(job) == Kind::BentoRequest {
            // The object has only the latest few, but history may lag behind it.
            let newest = self.runs.first().cloned();
            self.runs = server.build_runs(&job.uid).await?;
            let is_new =
                |run: &BuildRun| self.runs.iter().all(|it| it.finished_at < run.finished_at);
            if let Some(run) = newest.filter(is_new) {
                self.runs.insert(0, run);
            }
        }
        self.lineage = Some(server.lineage(&job.uid).await?);
        Ok(())
    }
}

/// The job's place in its queue, if it has one.
async fn waiter(server: &Server, job: &Job) -> Option<Waiter> {
    job.queue.as_ref().filter(|_| job.phase == Phase::Queued)?;
    let queues = server.queues(Some(&job.namespace)).await.ok()?;
    queues.into_iter().flat_map(|queue| queue.waiters).find(|waiter| waiter.uid == job.uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_a_bento_and_a_job_are_told_apart() {
        let parse = |text: &str| text.parse::<Subject>().unwrap();
        assert!(matches!(parse("sha256:ab"), Subject::Image(_)));
        assert!(matches!(parse("bento/iris@sha256:ab"), Subject::Image(_)));
        assert!(matches!(parse("Bentos.resources.yatai.ai/iris"), Subject::Bento(_)));
        assert!(matches!(parse("bentorequest/iris"), Subject::Work(_)));
        assert!(matches!(parse("bento"), Subject::Work(_)));
    }
}
