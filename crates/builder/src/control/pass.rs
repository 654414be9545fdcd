//! One pass over a request: observe, plan, apply.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use serde_json::json;
use slipway_reconcile::{ApiError, Key, KubeEvent, Meta};
use slipway_resources::bento::{self, BentoRequestSpec};
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::SET_ASIDE;
use slipway_runtime::{Term, job_span};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::Controller;
use super::observe::RequestView;
use super::plan::{Observed, plan};
use crate::build::Build;
use crate::error::BuildError;
use crate::pod::build_namespace;
use crate::progress::ProgressTracker;
use crate::request::BuildRequest;

/// Dropping it stops the run.
pub struct BuildTask {
    /// The request's UID and revision.
    about: (String, String),
    tracker: Arc<ProgressTracker>,
    _task: AbortOnDropHandle<()>,
}

impl Controller {
    pub(super) async fn pass(
        self: Arc<Self>,
        key: Key,
        term: Term,
    ) -> anyhow::Result<Option<Duration>> {
        let request = self.requests.get(&key).pop().filter(|request| !request.meta.deleting);
        if self.ownership.observe_only().is_some() {
            self.builds.lock().remove(&key);
            if let Some(request) = request.filter(|it| it.meta.unreadable.is_none()) {
                let namespace_uid = self.namespaces.uid(&self.builder.kube, &key.namespace).await?;
                self.announce(&key, &namespace_uid, &request, None);
            }
            return Ok(None);
        }
        let about = request.as_ref().map(|request| (request.meta.uid.clone(), request.revision()));
        if self.builds.lock().get(&key).is_some_and(|run| Some(&run.about) != about.as_ref()) {
            self.builds.lock().remove(&key);
        }
        let mut outcome = Ok(None);
        if let Some(request) = request {
            let span = job_span(&request.meta.uid, "reconcile");
            outcome = self.reconcile(&key, request, term).instrument(span).await;
        }
        match self.complete_bento(&key).await.and(self.delete_orphaned_pods(&key).await) {
            // The watch will bring the change that was in the way.
            Err(error) if !is_stale(&error) => Err(error.into()),
            _ => outcome,
        }
    }

    async fn reconcile(
        self: &Arc<Self>,
        key: &Key,
        mut request: Arc<RequestView>,
        term: Term,
    ) -> anyhow::Result<Option<Duration>> {
        let (kube, now) = (&self.builder.kube, Timestamp::now());
        if self.set_aside(key, &request).await? {
            self.builds.lock().remove(key);
            return Ok(None);
        }
        let namespace_uid = self.namespaces.uid(kube, &key.namespace).await?;
        let (spec, mut problems) = bento::check_request(&request.manifest());
        spec.iter().for_each(|spec| {
            build_namespace::warn_of_unused_fields(&self.builder.settings, spec, &mut problems)
        });
        let progress = self.builds.lock().get(key).map(|run| run.tracker.progress());
        let (pods, bento) = (self.builder.pods.of_request(key), self.bento(key));
        let seen = Observed {
            request: &request,
            spec: spec.as_ref(),
            problems: &problems,
            progress: progress.as_ref(),
            pods: &pods,
            bento: bento.as_deref(),
            bento_write_error: None,
            now,
        };
        let (mut next, mut written) = (plan(&seen), Ok(()));
        let mut has_acted = false;
        if let Some(wanted) = &next.bento {
            written = self.write_bento(key, &request.meta, wanted).await;
            // So that whoever waits for the request finds a ready Bento. The pass tries again.
            let _ = self.complete_bento(key).await;
            has_acted =
                self.bento(key).map(|it| it.meta.version) != seen.bento.map(|it| it.meta.version);
            let (bento, refusal) =
                (self.bento(key), written.as_ref().err().map(ApiError::to_string));
            next = plan(&Observed {
                bento: bento.as_deref(),
                bento_write_error: refusal.as_deref(),
                ..seen
            });
        }

        if next.status != request.status {
            let requests = kube.objects(self.requests.resource(), &key.namespace);
            let answer = match requests.write_status(&request.meta, json!(next.status)).await {
                Err(error) if is_stale(&error) => return Ok(Some(Duration::from_secs(1))),
                answer => answer?,
            };
            let Some(updated) = self.requests.insert(answer) else { return Ok(None) };
            self.note_transitions(key, &request, &updated);
            (request, has_acted) = (updated, true);
            if let Some(Err(error)) = progress.as_ref().and_then(|it| it.outcome.as_ref()) {
                let (cluster, pod) = (self.context.cluster_name(), pods.last());
                let pod = pod.map(|pod| pod.meta.name.clone()).unwrap_or_default();
                let tail = super::report::log_tail(cluster, &request, pod, &error.log_tail);
                self.reporter.attach_logs(&request.meta.uid, Vec::from_iter(tail));
            }
        }
        self.announce(key, &namespace_uid, &request, None);
        match spec.filter(|_| request.record().is_some_and(|it| it.phase == Phase::Running)) {
            Some(spec) if progress.is_none() => {
                self.start(key, &request, spec, namespace_uid, term)
            }
            Some(_) => {}
            None => drop(self.builds.lock().remove(key)),
        }
        for pod in &next.pods_to_delete {
            self.builder.pods.delete(key, pod).await?;
        }
        written?;
        // So that the queue slows a fight with whatever undoes our writes.
        if has_acted {
            return Ok(Some(Duration::ZERO));
        }
        Ok(next.requeue_at.map(|at| at.duration_since(now).unsigned_abs()))
    }

    /// Says whether the pass must end here.
    async fn set_aside(&self, key: &Key, request: &RequestView) -> Result<bool, ApiError> {
        let (bento, pods) = (self.bento(key), self.builder.pods.of_request(key));
        let owned = bento.iter().map(|it| &it.meta).chain(pods.iter().map(|it| &it.meta));
        let mut owned = owned.filter(|it| it.is_owned_by(&request.meta.uid) && !it.deleting);
        let of_owned = |it: &Meta| Some(format!("{}: {}", it.name, it.unreadable.as_ref()?).into());
        let mut meta = request.meta.clone();
        meta.unreadable = meta.unreadable.or_else(|| owned.find_map(of_owned));
        let is_marked = request.status.conditions.iter().any(|it| it.type_ == SET_ASIDE);
        self.recorder.set_aside(self.requests.resource(), key, &meta, is_marked).await
    }

    fn start(
        self: &Arc<Self>,
        key: &Key,
        request: &RequestView,
        spec: BentoRequestSpec,
        namespace_uid: String,
        term: Term,
    ) {
        let Some(record) = request.record() else { return };
        let build_request = BuildRequest {
            key: key.clone(),
            uid: request.meta.uid.clone(),
            namespace_uid,
            revision: record.revision.clone(),
            spec,
            annotations: request.annotations.clone(),
        };
        let (controller, woken) = (Arc::downgrade(self), key.clone());
        let wake =
            move || controller.upgrade().iter().for_each(|it| it.queue.enqueue(woken.clone()));
        let tracker = Arc::new(ProgressTracker::new(record.retries, wake));
        let about = (build_request.uid.clone(), build_request.revision.clone());
        let (controller, told, span) =
            (self.clone(), tracker.clone(), job_span(&build_request.uid, "build"));
        let work = async move {
            let build =
                Build { context: &controller.builder, request: &build_request, tracker: &told };
            let panicked =
                |_| Err(BuildError::permanent("the builder panicked; its log says where"));
            tokio::select! {
                biased;
                () = term.ended() => {}
                outcome = AssertUnwindSafe(build.run()).catch_unwind() => told.finish(outcome.unwrap_or_else(panicked)),
            }
        };
        let task = AbortOnDropHandle::new(tokio::spawn(work.instrument(span)));
        self.builds.lock().insert(key.clone(), BuildTask { about, tracker, _task: task });
    }

    fn note_transitions(&self, key: &Key, before: &RequestView, after: &RequestView) {
        let known = before.record().and_then(|it| it.transitions.last()).map_or(1, |it| it.number);
        let steps = after.record().into_iter().flat_map(|record| &record.transitions);
        for step in steps.filter(|step| step.number > known) {
            let event = KubeEvent {
                warning: step.phase == Phase::Failed,
                ..KubeEvent::normal(&step.reason, &step.message)
            };
            self.recorder.record(self.requests.resource(), key, &after.meta, event);
            if step.phase.is_finished() {
                tracing::info!(request = %key, phase = %step.phase, reason = step.reason, "a build has ended");
                self.outcomes.get_or_create(&[("reason", step.reason.clone())]).inc();
            }
        }
    }
}

fn is_stale(error: &ApiError) -> bool {
    error.is_conflict() || error.is_not_found()
}
