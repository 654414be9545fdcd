//! Gathers what a request's plan needs, and applies the plan.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_reconcile::after::Gate;
use slipway_reconcile::claim::{QueueSnapshot, QueueWatches};
use slipway_reconcile::{
    ApiError, Cache, Change, Controller, Key, ObserveOnly, Pass, Reconciler, State,
};
use slipway_resources::bento::{self, BentoRequestSpec};
use slipway_resources::problem::Problems;
use slipway_runtime::Term;

use super::observe::{BentoView, RequestView};
use super::plan::{self, Action, Observed, Plan};
use super::task::BuildTask;
use super::{after, report};
use crate::build::BuilderContext;
use crate::pod::{PodView, build_namespace};
use crate::progress::{BuildProgress, ProgressTracker};
use crate::request::BuildRequest;
use crate::source::yatai;

pub struct BuildReconciler {
    pub builder: Arc<BuilderContext>,
    pub requests: Arc<Controller<RequestView>>,
    pub bentos: Cache<BentoView>,
    pub queues: QueueWatches,
    /// The latest term as leader.
    pub term: Mutex<Option<Term>>,
    pub outcomes: Family<[(&'static str, String); 1], Counter>,
}

#[derive(Default)]
pub struct BuildState {
    build: Option<BuildTask>,
    bento_write_error: Option<String>,
}

impl State for BuildState {
    fn is_empty(&self) -> bool {
        self.build.is_none() && self.bento_write_error.is_none()
    }
}

pub struct Observation {
    spec: Option<BentoRequestSpec>,
    problems: Problems,
    progress: Option<BuildProgress>,
    pods: Vec<Arc<PodView>>,
    bento: Option<Arc<BentoView>>,
    gate: Option<Gate>,
    queues: QueueSnapshot,
}

impl Reconciler for BuildReconciler {
    type Object = RequestView;
    type Observation = Observation;
    type Action = Action;
    type State = BuildState;

    const CONCURRENT_PASSES: usize = 16;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Observation> {
        let request = &pass.object;
        let is_obsolete =
            |it: &BuildTask| request.meta.deleting || it.revision != request.revision();
        if pass.state.build.as_ref().is_some_and(is_obsolete) {
            *pass.state = BuildState::default();
        }
        let (spec, mut problems) = bento::check_request(&request.manifest());
        if let Some(spec) = &spec {
            build_namespace::warn_of_unused_fields(&self.builder.settings, spec, &mut problems);
        }
        let queues = self.queue_snapshot(pass.key, &request.meta.uid).await?;
        Ok(Observation {
            gate: self.requests.gate(pass.key, request, after::question(request)).await?,
            queues,
            spec,
            problems,
            progress: pass.state.build.as_ref().map(|build| build.tracker.progress()),
            pods: self.builder.pods.of_request(pass.key),
            bento: self.bento(pass.key),
        })
    }

    fn unreadable(&self, pass: &Pass<Self>, observation: &Observation) -> Option<Box<str>> {
        let request = &pass.object.meta;
        let pods = observation.pods.iter().map(|pod| &pod.meta);
        let children = observation.bento.iter().map(|bento| &bento.meta).chain(pods);
        request.first_unreadable(children.filter(|child| child.is_owned_by(&request.uid)))
    }

    fn plan(&self, pass: &mut Pass<Self>, observation: &Observation, now: Timestamp) -> Plan {
        plan::plan(&Observed {
            request: &pass.object,
            spec: observation.spec.as_ref(),
            problems: &observation.problems,
            progress: observation.progress.as_ref(),
            pods: &observation.pods,
            bento: observation.bento.as_deref(),
            bento_write_error: pass.state.bento_write_error.as_deref(),
            gate: observation.gate.as_ref(),
            queues: &observation.queues,
            now,
        })
    }

    async fn unfinished_pods(&self, pass: &Pass<'_, Self>) -> anyhow::Result<usize> {
        Ok(self.builder.pods.count_unfinished(pass.key, &pass.object.meta.uid).await?)
    }

    fn on_confirmed(
        &self,
        pass: &mut Pass<Self>,
        before: &RequestView,
        Observation { progress, pods, .. }: &Observation,
        plan: &mut Plan,
    ) {
        let request = &pass.object;
        if request.meta.version == before.meta.version {
            return;
        }
        // The write counts as an action, so that the work queue slows a fight with whatever undoes it.
        plan.requeue_at(Timestamp::MIN);
        let steps = request.record().into_iter().flat_map(|record| before.new_transitions(record));
        for step in steps.filter(|step| step.phase.is_finished()) {
            tracing::info!(request = %pass.key, phase = %step.phase, reason = step.reason, "a build has ended");
            self.outcomes.get_or_create(&[("reason", step.reason.clone())]).inc();
        }
        if let Some(Err(error)) = progress.as_ref().and_then(|it| it.outcome.as_ref()) {
            let pod = pods.last().map(|pod| pod.meta.name.clone()).unwrap_or_default();
            let tail = report::log_tail(&self.builder.cluster, request, pod, &error.log_tail);
            self.requests.driver.reporter.attach_logs(&request.meta.uid, Vec::from_iter(tail));
        }
    }

    async fn act(
        &self,
        pass: &mut Pass<'_, Self>,
        _: &Observation,
        actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        // A Bento that cannot be written must not hold up the other actions.
        let mut written = Ok(());
        for action in actions {
            match action {
                Action::StartBuild(spec) => {
                    let build = Some(self.start(pass, *spec)?);
                    *pass.state = BuildState { build, bento_write_error: None };
                }
                Action::StopBuild => *pass.state = BuildState::default(),
                Action::PermitPod(permit) => {
                    if let Some(build) = &pass.state.build {
                        build.tracker.permit_pod(permit);
                    }
                }
                Action::DeletePod(pod) => self.builder.pods.delete(pass.key, &pod).await?,
                Action::WriteBento(spec) => {
                    written = self.write_bento(pass.key, &pass.object.meta, &spec).await;
                    pass.state.bento_write_error = written.as_ref().err().map(ToString::to_string);
                }
            }
        }
        written
    }

    fn report(&self, request: &RequestView, _: Option<&Observation>) -> Option<Report> {
        report::of(request)
    }

    fn manifest(&self, key: &Key, request: &RequestView) -> Value {
        report::redacted(key, request)
    }

    fn observe_only(
        &self,
        _: &Key,
        request: &RequestView,
        why: &ObserveOnly,
        state: &mut BuildState,
    ) -> Option<RequestView> {
        *state = BuildState::default();
        Some(request.with_observed_record(&why.to_string()))
    }

    /// Since this runs before the pass, a request succeeds only after its Bento is ready.
    async fn clean_up(
        &self,
        key: &Key,
        _: Option<&RequestView>,
        _: &mut BuildState,
    ) -> anyhow::Result<()> {
        if self.requests.observe_only().is_some() {
            return Ok(());
        }
        match self.complete_bento(key).await.and(self.delete_orphaned_pods(key).await) {
            // The watch will deliver the newer version.
            Err(error) if error.is_stale() => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn on_change(&self, change: &Change<RequestView>) {
        if change.gone {
            self.queues.forget(&change.object.meta.uid);
        }
    }

    fn child_keys(&self) -> Vec<Key> {
        [self.bentos.keys(), self.builder.pods.request_keys()].concat()
    }

    async fn lead(&self, term: &Term) {
        let BuilderContext { settings, network, cluster, kube, scratch, .. } = &*self.builder;
        *self.term.lock() = Some(term.clone());
        // The last leader may have shared the directory.
        scratch.remove_abandoned_files();
        let client = kube.client();
        let is_active = || self.requests.observe_only().is_none();
        yatai::register(settings, network, cluster, client.default_namespace(), is_active).await;
    }
}

impl BuildReconciler {
    pub fn bento(&self, key: &Key) -> Option<Arc<BentoView>> {
        self.bentos.get(key).pop()
    }

    /// A build is queued in its request's namespace, but its pod gets the defaults of its own.
    async fn queue_snapshot(&self, key: &Key, uid: &str) -> Result<QueueSnapshot, ApiError> {
        let driver = &self.requests.driver;
        let mut own = self.queues.snapshot(driver, &key.namespace, uid).await?;
        // Kueue does not know builds, so its label there would have nobody hold them.
        own.kueue.is_running = false;
        let Some(namespace) = &self.builder.settings.build_namespace else { return Ok(own) };
        let default_requests = self.queues.snapshot(driver, namespace, uid).await?.default_requests;
        Ok(QueueSnapshot { default_requests, ..own })
    }

    fn start(&self, pass: &Pass<Self>, spec: BentoRequestSpec) -> anyhow::Result<BuildTask> {
        let record = pass.object.record().context("the request has no record")?;
        let term = self.term.lock().clone().context("this process has never led")?;
        let request = BuildRequest {
            key: pass.key.clone(),
            uid: pass.object.meta.uid.clone(),
            namespace_uid: pass.namespace_uid.to_owned(),
            revision: record.revision.clone(),
            after: record.after.clone(),
            spec,
            annotations: pass.object.annotations.clone(),
        };
        let requests = self.requests.clone();
        let key = pass.key.clone();
        let tracker = ProgressTracker::new(record.retries, move || requests.enqueue(key.clone()));
        Ok(BuildTask::spawn(self.builder.clone(), request, tracker, term))
    }
}
