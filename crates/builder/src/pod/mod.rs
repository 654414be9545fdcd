//! Runs a build in a pod. All inputs and outputs go through `exec`, so the pod holds none of the
//! operator's credentials and needs no route to Slipway.

pub mod build_namespace;
mod exec;
mod input;
mod job;
mod manager;
mod manifest;
mod output;
mod view;

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::LogParams;
use oci_spec::image::Descriptor;
use slipway_reconcile::{ApiError, Meta, Objects, RawObject, View, journal, slow_start};
use slipway_resources::bento::{self, label};
use tokio::time::{Instant, interval_at, sleep, timeout, timeout_at};

use self::exec::Input;
pub use self::input::preamble;
pub use self::job::{BuildInputs, PodJob, StoredImage};
pub use self::manager::PodManager;
pub use self::manifest::{architecture, placement, quota_fields};
pub use self::output::PodOutput;
pub use self::view::{CONTAINER, PodState, PodView};
use crate::error::{BuildError, ErrorContext, ErrorKind, Result, permanent, transient};
use crate::progress::BuildStage;
use crate::registry::Repository;
use crate::streams::{self, Chunks};

/// How long the kubelet may take to report why a container ended.
const STATUS_DELAY: Duration = Duration::from_secs(15);
/// After this long, a pod that has not started is deleted if other builds are waiting.
const START_TIMEOUT: Duration = Duration::from_mins(10);
/// After this long, a pod that has not stopped is deleted by force.
const STOP_TIMEOUT: Duration = Duration::from_mins(1);
const LOG_TAIL_BYTES: usize = 3000;

pub struct BuildPod<'a> {
    manager: &'a PodManager,
    job: &'a PodJob<'a>,
    meta: Meta,
}

impl<'a> BuildPod<'a> {
    /// Creates the pod, or takes over the one that an earlier attempt left, and waits until it runs.
    pub async fn start(manager: &'a PodManager, job: &'a PodJob<'a>) -> Result<Self> {
        let PodJob { request, tracker, .. } = job;
        tracker.begin(BuildStage::Building, "Starting the build pod");
        let id = bento::hash(&format!("{}{}{}", request.uid, request.revision, job.id));
        let name = format!("yatai-bento-image-builder-{}", &id[..16]);
        let pods = manager.api(&request.key);
        let mut changes = manager.changes.subscribe();
        let mut force_at = Instant::now() + STOP_TIMEOUT;
        let meta = loop {
            let mut earlier = manager.of_request(&request.key);
            earlier.retain(|pod| pod.meta.is_owned_by(&request.uid));
            let is_reusable =
                |pod: &PodView| pod.meta.name == name && !matches!(pod.state(), PodState::Lost(_));
            for pod in earlier.iter().filter(|pod| !is_reusable(pod) && !pod.meta.deleting) {
                pods.delete(&pod.meta, None).await?;
            }
            // A grant has room for one pod, so under a queue every earlier one must stop first.
            let is_queued = tracker.pod_permit().is_some_and(|permit| permit.is_queued);
            let in_the_way = || earlier.iter().find(|pod| is_queued && !pod.has_ended());
            match earlier.iter().find(|pod| pod.meta.name == name).or_else(in_the_way) {
                Some(pod) if is_reusable(pod) => break pod.meta.clone(),
                Some(pod) => {
                    let what = (pod.finalizers.first())
                        .map_or("stop".to_owned(), |it| format!("lose its finalizer {it}"));
                    let activity = format!("Waiting for the last pod {} to {what}", pod.meta.name);
                    tracker.begin(BuildStage::Building, activity);
                    // Force deletion is safe: a pod that keeps running on a lost node cannot push
                    // anything.
                    if timeout_at(force_at, changes.changed()).await.is_err() {
                        pods.delete(&pod.meta, Some(0)).await?;
                        force_at = Instant::now() + STOP_TIMEOUT;
                    }
                }
                None => {
                    let manifest = manifest::pod(&name, job, &manager.unsupported_nodes());
                    let created = pods.create(&manifest).await;
                    if created.as_ref().is_err_and(ApiError::is_conflict) {
                        delete_if_unlabelled(&pods, &name, &request.uid).await?;
                    }
                    let created = created
                        .map_err(|error| creation_error(error, manager.namespace(&request.key)))?;
                    let unowned = || permanent!("a webhook took the pod's owner away");
                    break manager.cache.insert(created).ok_or_else(unowned)?.meta.clone();
                }
            }
        };
        let pod = Self { manager, job, meta };
        pod.wait_until_running().await.map(|()| pod)
    }

    async fn wait_until_running(&self) -> Result<()> {
        let PodJob { request, scratch, .. } = self.job;
        let name = &self.meta.name;
        let mut changes = self.manager.changes.subscribe();
        let since = Timestamp::now();
        let mut last_check = None;
        let mut warning = None;
        let mut preemption_checks = interval_at(Instant::now() + START_TIMEOUT, START_TIMEOUT / 10);
        loop {
            let why = match (self.state(), &warning) {
                (PodState::Waiting(why), Some(it)) => format!("{why} Its last warning was {it}"),
                (PodState::Waiting(why), None) => why,
                (PodState::Running, _) => return Ok(()),
                _ => return Err(self.wait_for_exit().await),
            };
            self.report(&why);
            let until_check =
                slow_start::next_look(since, last_check).duration_since(Timestamp::now());
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep(until_check.try_into().unwrap_or_default()) => {
                    warning = slow_start::last_warning(&self.manager.kube, self.namespace(), &self.meta)
                        .await
                        .map(|it| it.to_string());
                    last_check = Some(Timestamp::now());
                }
                _ = preemption_checks.tick() => if self.manager.semaphore.has_waiters_outside(&request.key.namespace) || scratch.has_waiters() {
                    self.delete().await?;
                    return Err(transient!("the pod {name} gave up its turn: it {why}"));
                }
            }
        }
    }

    pub async fn build(&self) -> Result<PodOutput> {
        let what = self.job.environment.map_or("the whole Dockerfile", |_| "the environment");
        let report_progress = async {
            let mut changes = self.manager.changes.subscribe();
            loop {
                let problem = self.view().and_then(|pod| pod.unresponsive_node());
                let activity = problem.unwrap_or_else(|| format!("is building {what}"));
                self.report(&activity);
                let _ = changes.changed().await;
            }
        };
        let work = async {
            let state = self.exec("[ ! -e /work/ready ] || echo ready", None).await?;
            if streams::collect(state, 64).await?.is_empty() {
                let unpack = "rm -rf /work/in && mkdir /work/in && tar -xpf - -C /work/in && mv /work/in/whole /work/ready";
                self.run_script(unpack, Some(input::archive(self.job))).await?;
            }
            let report =
                "until [ -e /work/built ]; do sleep 0.1; done; tar -cf - -C /work/report .";
            let report =
                streams::collect(self.exec(report, None).await?, output::MAX_BYTES).await?;
            PodOutput::read(&report, self.job)
        };
        let error = tokio::select! {
            biased;
            never = report_progress => never,
            built = work => match built {
                Ok(built) => return Ok(built),
                Err(error) => error,
            },
            error = self.wait_for_exit() => return Err(error),
        };
        if error.kind == ErrorKind::LikelyPermanent {
            // The pod's output is unusable, so the next attempt needs a new pod.
            self.delete().await?;
            return Err(error);
        }
        // If the pod has stopped, its status explains the failure better.
        let stopped = self.wait_until(|pod| pod.state() != PodState::Running);
        let has_stopped = timeout(STATUS_DELAY, stopped).await.is_ok();
        Err(if has_stopped { self.wait_for_exit().await } else { error })
    }

    /// Uploads one layer of the built image, from the pod or from the repository it came from.
    pub async fn push_layer(&self, blob: &Descriptor, to: &Repository) -> Result<()> {
        if let Some(input) = self.job.input_images().find(|it| it.image.layers.contains(blob)) {
            return to.copy_blob(blob, input.repository).await;
        }
        let script = format!("cat /work/in/layout/blobs/sha256/{}", blob.digest().digest());
        let open = || async { Ok(streams::exactly(blob.size(), self.exec(&script, None).await?)) };
        to.put_blob(blob, open).await
    }

    /// Lets the pod exit. If that fails, the controller deletes the pod a little later.
    pub async fn release(&self) {
        let _ = self.run_script("touch /work/collected", None).await;
    }

    /// Shows in the request's status what the pod is doing.
    fn report(&self, activity: &str) {
        let message = format!("The pod {} {activity}", self.meta.name);
        self.job.tracker.begin(BuildStage::Building, message);
    }

    async fn delete(&self) -> Result<(), ApiError> {
        self.manager.api(&self.job.request.key).delete(&self.meta, None).await
    }

    async fn run_script(&self, script: &str, input: Option<Input<'_>>) -> Result<()> {
        self.exec(script, input).await?.try_for_each(|_| std::future::ready(Ok(()))).await
    }

    async fn exec(&self, script: &str, input: Option<Input<'_>>) -> Result<Chunks> {
        exec::run(&self.api(), &self.meta.name, script, input).await
    }

    fn api(&self) -> Api<Pod> {
        Api::namespaced(self.manager.kube.client(), self.namespace())
    }

    fn namespace(&self) -> &str {
        self.manager.namespace(&self.job.request.key)
    }

    fn view(&self) -> Option<Arc<PodView>> {
        let pods = self.manager.of_request(&self.job.request.key);
        pods.into_iter().find(|pod| pod.meta.uid == self.meta.uid)
    }

    fn state(&self) -> PodState {
        self.view().map_or(PodState::Lost("it was deleted".into()), |pod| pod.state())
    }

    /// Waits until the pod meets the condition or is gone.
    async fn wait_until(&self, condition: fn(&PodView) -> bool) {
        let mut changes = self.manager.changes.subscribe();
        while self.view().is_some_and(|pod| !condition(&pod)) {
            let _ = changes.changed().await;
        }
    }

    /// Waits until the pod has ended, and returns the reason as an error.
    async fn wait_for_exit(&self) -> BuildError {
        let name = &self.meta.name;
        loop {
            self.wait_until(|pod| matches!(pod.state(), PodState::Lost(_) | PodState::Failed(_)))
                .await;
            // The kubelet may report the container's exit first, and only later that it stopped the
            // pod. The wait has a limit, since a sidecar keeps a pod from ending.
            let is_final =
                |pod: &PodView| pod.has_ended() || matches!(pod.state(), PodState::Lost(_));
            let _ = timeout(STATUS_DELAY, self.wait_until(is_final)).await;
            match self.state() {
                PodState::Waiting(_) | PodState::Running => {}
                PodState::Lost(why) => {
                    if let Some(pod) = self.view().filter(|pod| pod.is_on_unsupported_node()) {
                        self.manager.add_unsupported_node(&pod.node);
                        return BuildError::new(ErrorKind::Disrupted, why);
                    }
                    let message = format!("the pod {name} was lost: {why}");
                    return BuildError::new(ErrorKind::Disrupted, message);
                }
                PodState::Failed(why) => {
                    let mut error = permanent!("the pod {name} {why}");
                    if let Some(log_tail) = self.log_tail().await {
                        error.message.push('.');
                        error.log_tail = log_tail;
                    }
                    return error;
                }
            }
        }
    }

    async fn log_tail(&self) -> Option<String> {
        let options = LogParams {
            container: Some(CONTAINER.into()),
            tail_lines: Some(25),
            limit_bytes: Some(1 << 20),
            ..LogParams::default()
        };
        let log = timeout(STATUS_DELAY, self.api().logs(&self.meta.name, &options)).await;
        let log = log.ok()?.ok()?;
        let BuildInputs { variables, defaults, .. } = self.job.inputs;
        let secrets = variables.secrets.iter().chain(defaults.secret_args.values());
        let secrets = secrets.map(|text| text.trim()).filter(|text| !text.is_empty());
        let log = secrets.fold(log, |log, text| log.replace(text, "(hidden)"));
        Some(journal::tail(&log, LOG_TAIL_BYTES))
    }
}

/// The watch does not show a pod that has lost its label, so it would block its name for ever.
async fn delete_if_unlabelled(pods: &Objects<'_>, name: &str, owner_uid: &str) -> Result<()> {
    let found: Option<RawObject<_, _>> = pods.get(name).await?;
    let lost = found.filter(|pod| pod.label(label::IS_BUILDER).is_none()).and_then(PodView::read);
    if let Some(pod) = lost.map(|(_, pod)| pod.meta).filter(|pod| pod.is_owned_by(owner_uid)) {
        pods.delete(&pod, None).await?;
    }
    Ok(())
}

fn creation_error(error: ApiError, namespace: &str) -> BuildError {
    // Pod Security admission answers a plain 403, with no code or cause of its own.
    if !error.to_string().contains("violates PodSecurity") {
        let action = format!("cannot create the build pod in the namespace {namespace}");
        return BuildError::from(error).context(action);
    }
    transient!(
        "the Pod Security level of the namespace {namespace} refuses the build pod. An operator can \
         set --build-namespace to one that is exempt. Kubernetes said: {error}"
    )
}
