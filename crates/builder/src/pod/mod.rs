//! Drives a build pod. All that it needs goes in, and all that it makes comes out, through
//! `exec`, so it holds no credential of the operator's and needs no route to Slipway.

mod exec;
mod input;
mod manifest;
mod output;
mod view;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::LogParams;
use kube::core::ApiResource;
use slipway_reconcile::{Meta, Objects, journal};
use slipway_resources::bento;
use tokio::time::{Instant, interval_at};

use self::exec::Input;
pub use self::input::preamble;
pub use self::manifest::architecture;
pub use self::output::Built;
pub use self::view::{PodState, PodView};
use crate::build::Run;
use crate::build::tenant::Defaults;
use crate::fault::{Fault, Outlook, Result};
use crate::progress::Step;
use crate::registry::{Descriptor, DockerConfig, Image, Repository};
use crate::source::tree::Tree;
use crate::streams::{self, Chunks};

/// How long the kubelet may take to say why a container is gone.
const VERDICT_LAG: Duration = Duration::from_secs(15);
/// After this long, a pod that has not started makes way for other namespaces.
const START_PATIENCE: Duration = Duration::from_mins(10);
const LOG_TAIL_BYTES: usize = 3000;

/// An image that the pod is given, and where its layers are.
pub type Stock<'a> = (Image, &'a Repository);

pub struct Job<'a> {
    /// Tells this build from any other of the same run.
    pub purpose: String,
    pub dockerfile: String,
    pub tree: Arc<Tree>,
    /// For an environment, the only paths that the build gets.
    pub only: Option<Vec<String>>,
    pub base: Option<Stock<'a>>,
    pub cached: Vec<Stock<'a>>,
    pub arguments: &'a [String],
    pub secret_ids: &'a BTreeSet<String>,
    /// The request's own credentials, for images that the pod pulls itself.
    pub login: Option<&'a DockerConfig>,
    pub defaults: &'a Defaults,
    /// Texts that no message may repeat.
    pub hidden: Vec<String>,
    pub service_account: Option<String>,
}

pub struct BuildPod<'a> {
    run: Run<'a>,
    job: &'a Job<'a>,
    meta: Meta,
}

pub fn resource() -> ApiResource {
    ApiResource::erase::<Pod>(&())
}

impl Job<'_> {
    fn stocks(&self) -> impl Iterator<Item = &Stock<'_>> {
        self.base.iter().chain(&self.cached)
    }
}

impl<'a> BuildPod<'a> {
    /// Creates the pod, or takes over the one that an earlier attempt left, and waits until it runs.
    pub async fn start(run: Run<'a>, job: &'a Job<'a>) -> Result<Self> {
        let Run { workshop, order, tracker } = run;
        tracker.begin(Step::Building, "Starting the build pod");
        let id = bento::hash(&format!("{}{}{}", order.uid, order.revision, job.purpose));
        let name = format!("yatai-bento-image-builder-{}", &id[..16]);
        let (pods, mut changes) = (pods(run), workshop.pod_changes.subscribe());
        let meta = loop {
            let mut earlier = workshop.pods.get(&order.key);
            earlier.retain(|pod| pod.meta.is_owned_by(&order.uid));
            let is_useful =
                |pod: &PodView| pod.meta.name == name && !matches!(pod.state(), PodState::Lost(_));
            for pod in earlier.iter().filter(|pod| !is_useful(pod) && !pod.meta.deleting) {
                pods.delete(&pod.meta, None).await?;
            }
            match earlier.iter().find(|pod| pod.meta.name == name) {
                Some(pod) if is_useful(pod) => break pod.meta.clone(),
                Some(_) => drop(changes.changed().await),
                None => {
                    let manifest = manifest::pod(&name, &workshop.settings, order, job);
                    let created = pods.create(&manifest).await;
                    let created = created.map_err(|error| {
                        Fault::from(error).context("cannot create the build pod")
                    })?;
                    let view = workshop.pods.absorb(created);
                    break view
                        .ok_or_else(|| Fault::permanent("a webhook took the pod's owner away"))?
                        .meta
                        .clone();
                }
            }
        };
        let pod = Self { run, job, meta };
        let mut said = String::new();
        let mut looks = interval_at(Instant::now() + START_PATIENCE, START_PATIENCE / 10);
        loop {
            match pod.state() {
                PodState::Waiting(why) if why != said => {
                    tracker.begin(Step::Building, format!("The pod {name} is waiting: {why}"));
                    said = why;
                }
                PodState::Waiting(why) => tokio::select! {
                    _ = changes.changed() => {}
                    _ = looks.tick() => if workshop.pod_gate.is_wanted_outside(&order.key.namespace) {
                        pods.delete(&pod.meta, None).await?;
                        let message = format!("the pod {name} gave up its turn, since it did not start: {why}");
                        return Err(Fault::passing(message));
                    }
                },
                PodState::Running => return Ok(pod),
                _ => return Err(pod.end().await),
            }
        }
    }

    pub async fn build(&self) -> Result<Built> {
        let what = if self.job.only.is_some() { "the environment" } else { "the whole Dockerfile" };
        self.run
            .tracker
            .begin(Step::Building, format!("The pod {} is building {what}", self.meta.name));
        let work = async {
            let state = self.exec("[ ! -e /work/ready ] || echo ready", None).await?;
            if streams::collect(state, 64).await?.is_empty() {
                let unpack = "rm -rf /work/in && mkdir /work/in && tar -xpf - -C /work/in && mv /work/in/whole /work/ready";
                self.run_script(unpack, Some(input::archive(self.run, self.job))).await?;
            }
            let report =
                "until [ -e /work/built ]; do sleep 0.1; done; tar -cf - -C /work/report .";
            let report =
                streams::collect(self.exec(report, None).await?, output::MAX_BYTES).await?;
            Built::read(&report, self.job)
        };
        let fault = tokio::select! {
            built = work => match built {
                Ok(built) => return Ok(built),
                Err(fault) => fault,
            },
            fault = self.end() => return Err(fault),
        };
        if fault.outlook == Outlook::Doubtful {
            // What it has made is of no use, so the next attempt gets a new one.
            pods(self.run).delete(&self.meta, None).await?;
            return Err(fault);
        }
        Err(tokio::time::timeout(VERDICT_LAG, self.end()).await.unwrap_or(fault))
    }

    /// Puts one layer of the built image in a repository.
    pub async fn deliver(&self, blob: &Descriptor, to: &Repository) -> Result<()> {
        if let Some((_, from)) = self.job.stocks().find(|(image, _)| image.layers.contains(blob)) {
            return to.copy_blob(blob, from).await;
        }
        let script = format!("cat /work/in/layout/blobs/sha256/{}", blob.hex());
        to.put_blob(blob, async {
            Ok(streams::exactly(blob.size, self.exec(&script, None).await?))
        })
        .await
    }

    /// Lets the pod succeed. If that fails, the controller deletes it a little later.
    pub async fn release(&self) {
        let _ = self.run_script("touch /work/collected", None).await;
    }

    async fn run_script(&self, script: &str, input: Option<Input<'_>>) -> Result<()> {
        let mut output = self.exec(script, input).await?;
        while output.next().await.transpose()?.is_some() {}
        Ok(())
    }

    async fn exec(&self, script: &str, input: Option<Input<'_>>) -> Result<Chunks> {
        exec::run(&self.api(), &self.meta.name, script, input).await
    }

    fn api(&self) -> Api<Pod> {
        Api::namespaced(self.run.workshop.kube.client(), &self.run.order.key.namespace)
    }

    fn state(&self) -> PodState {
        let pods = self.run.workshop.pods.get(&self.run.order.key);
        let own = pods.iter().find(|pod| pod.meta.uid == self.meta.uid);
        own.map_or(PodState::Lost("it was deleted".into()), |pod| pod.state())
    }

    /// Waits until the pod has ended, and says why it did.
    async fn end(&self) -> Fault {
        let (name, mut changes) = (&self.meta.name, self.run.workshop.pod_changes.subscribe());
        loop {
            match self.state() {
                PodState::Waiting(_) | PodState::Running => drop(changes.changed().await),
                PodState::Lost(why) => {
                    return Fault::passing(format!("the pod {name} was lost: {why}"));
                }
                PodState::Failed(why) => {
                    return Fault::permanent(format!(
                        "the pod {name} {why}{}",
                        self.log_tail().await
                    ));
                }
            }
        }
    }

    async fn log_tail(&self) -> String {
        let options = LogParams {
            container: Some(manifest::CONTAINER.into()),
            tail_lines: Some(25),
            limit_bytes: Some(1 << 20),
            ..LogParams::default()
        };
        let log =
            tokio::time::timeout(VERDICT_LAG, self.api().logs(&self.meta.name, &options)).await;
        let Ok(Ok(log)) = log else { return String::new() };
        let hidden = self.job.hidden.iter().map(|text| text.trim()).filter(|text| !text.is_empty());
        let log = hidden.fold(log, |log, text| log.replace(text, "(hidden)"));
        format!(". Its log ends:\n{}", journal::tail(&log, LOG_TAIL_BYTES))
    }
}

fn pods(run: Run<'_>) -> Objects<'_> {
    run.workshop.kube.objects(run.workshop.pods.resource(), &run.order.key.namespace)
}
