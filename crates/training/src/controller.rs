//! One kind's controller: it gathers what a plan needs, and runs a pass for each job that is woken.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use slipway_frameworks::{CRON_NAME_LABEL, Job};
use slipway_reconcile::{Cache, Change, Key, Meta, Metrics, ObserveOnly, Ownership, WorkQueue};
use slipway_resources::kinds::JobKind;
use slipway_resources::status::SET_ASIDE;
use slipway_runtime::job_span;
use tracing::Instrument;

use crate::apply::Apply;
use crate::log_reads::{Found, LogReads};
use crate::memory::{Memory, OutputCheck};
use crate::observe::{JobView, Outage, PodView};
use crate::orphans::Orphans;
use crate::plan::{self, Children, Observed, observer};
use crate::report;
use crate::service::Engine;
use crate::tails;
use crate::unlabeled::UnlabeledPods;

const CONCURRENT_PASSES: usize = 32;
/// When the cache is behind. The watch will wake the job sooner, once it has caught up.
const CACHE_WAIT: Duration = Duration::from_secs(1);

pub struct Controller {
    pub kind: &'static JobKind,
    pub jobs: Cache<JobView>,
    pub orphans: Orphans,
    pub unlabeled: UnlabeledPods,
    pub log_reads: LogReads,
    ownership: Ownership,
    queue: WorkQueue<Key>,
    memories: Mutex<HashMap<Key, Memory>>,
}

impl Controller {
    pub fn new(kind: &'static JobKind, ownership: Ownership, metrics: &Metrics) -> Self {
        Self {
            kind,
            ownership,
            jobs: Cache::new(kind.api_resource()),
            queue: WorkQueue::new(metrics.queue(&kind.to_string())),
            memories: Mutex::default(),
            orphans: Orphans::default(),
            unlabeled: UnlabeledPods::default(),
            log_reads: LogReads::default(),
        }
    }

    pub fn job(&self, key: &Key) -> Option<Arc<JobView>> {
        self.jobs.get(key).pop()
    }

    pub fn enqueue(&self, key: Key) {
        self.queue.enqueue(key);
    }

    /// Enqueues a job that has yet to end, or still holds a grant.
    pub fn enqueue_if_active(&self, key: Key) {
        if self.job(&key).is_some_and(|job| !job.is_finished() || job.grant().is_some()) {
            self.enqueue(key);
        }
    }

    /// Wakes the jobs in `namespace.namespace` that may be waiting for quota.
    pub fn wake_unlaunched(&self, namespace: &Key) {
        for job in self.jobs.starting_with(namespace) {
            if job.record().is_none_or(|record| !record.launched && !record.phase.is_finished()) {
                self.enqueue(Key::new(&namespace.namespace, &job.meta.name));
            }
        }
    }

    pub async fn follow(&self, engine: &Engine) {
        let on_change = |Change { key, object: job, gone }: Change<JobView>| {
            if gone {
                let observe_only = self.ownership.observe_only();
                let seen =
                    observe_only.map(|why| observer::with_record(&job, &[], &why.to_string()));
                self.note_deleted(engine, &key, seen.as_ref().unwrap_or(&job), seen.is_none());
                engine.queueing.forget(&job.meta.uid);
            }
            if let Some(parent) = job.labels.get(CRON_NAME_LABEL) {
                self.enqueue(Key::new(&key.namespace, parent));
            }
            self.enqueue(key);
        };
        self.jobs.watch(&engine.kube, "", on_change).await;
    }

    /// Contends for the kind's Lease once its watches have synced, and works while it holds it.
    pub async fn lead(engine: &Arc<Engine>, position: usize) -> anyhow::Result<()> {
        let controller = &engine.controllers[position];
        let replicas = &engine.replicas[&controller.kind.group];
        let synced = async {
            tokio::join!(
                controller.ownership.decided(),
                controller.jobs.synced(),
                replicas.pods.synced(),
                replicas.services.synced(),
                engine.quotas.synced(),
                engine.queueing.synced(),
            )
        };
        if engine.context.shutdown().run_until_cancelled(synced).await.is_none() {
            return Ok(());
        }
        let pass = |key| {
            let engine = engine.clone();
            async move { engine.controllers[position].pass(&engine, key).await }
        };
        let work = async |_| {
            controller.log_reads.clear();
            // Pods may have outlived their job.
            let first = || [controller.jobs.keys(), replicas.pods.keys()].concat();
            let jobs = &controller.jobs;
            let wake_all = || jobs.keys().into_iter().for_each(|key| controller.enqueue(key));
            tokio::join!(
                controller.queue.run(CONCURRENT_PASSES, first, pass),
                engine.reporter.keep_roll(&engine.context, &engine.kube, jobs.resource(), wake_all),
                controller
                    .ownership
                    .follow(|| first().into_iter().for_each(|k| controller.enqueue(k))),
            );
            Ok(())
        };
        engine.context.lead(&format!("slipway-{}", controller.kind), work).await
    }

    async fn pass(&self, engine: &Arc<Engine>, key: Key) -> anyhow::Result<Option<Duration>> {
        let observe_only = self.ownership.observe_only();
        if observe_only != Some(ObserveOnly::Flag) {
            self.restore_labels(engine, &key).await?;
        }
        let pods = engine.replicas[&self.kind.group].pods.get(&key);
        let job = self.job(&key);
        let output = self.take_logs(engine, &key, job.as_deref());
        if observe_only != Some(ObserveOnly::Flag) {
            self.release_orphans(engine, &key, job.as_deref(), &pods).await?;
        }
        let memory = self.memories.lock().remove(&key);
        let Some(job) = job else { return Ok(None) };

        let about = (job.meta.uid.clone(), job.generation);
        let mut memory =
            memory.filter(|m| m.about == about).unwrap_or(Memory { about, ..Memory::default() });
        output.into_iter().for_each(|output| memory.record_output(output));
        let span = job_span(&job.meta.uid, "reconcile");
        let result = match observe_only {
            None => self.reconcile(engine, &key, job, pods, &mut memory).instrument(span).await,
            Some(why) => {
                let look =
                    self.look_on(engine, (&key, &job, &pods), &why, &mut memory.observed_attempts);
                look.instrument(span).await.map(|()| None)
            }
        };
        if !memory.is_empty() {
            self.memories.lock().insert(key, memory);
        }
        result
    }

    /// Hands the tails that have been read to the reporter, and returns what else logs have shown.
    fn take_logs(&self, engine: &Engine, key: &Key, job: Option<&JobView>) -> Option<OutputCheck> {
        let mut output = None;
        for (uid, found) in self.log_reads.take_ended(key) {
            match found {
                // If the job has gone, they go with its last report.
                Found::Tails(tails) => engine.reporter.attach_logs(&uid, tails),
                Found::OutputCheck(news) if job.is_some_and(|it| it.meta.uid == uid) => {
                    output = Some(news);
                }
                Found::OutputCheck(_) => {}
            }
        }
        output
    }

    fn is_stored(&self, engine: &Engine, namespace: &str, job: &Meta) -> bool {
        engine.reporter.is_stored(&job.uid, job.version)
            && !self.log_reads.has_tails(&Key::new(namespace, &job.name), &job.uid)
    }

    async fn reconcile(
        &self,
        engine: &Arc<Engine>,
        key: &Key,
        view: Arc<JobView>,
        pods: Vec<Arc<PodView>>,
        memory: &mut Memory,
    ) -> anyhow::Result<Option<Duration>> {
        let is_marked = view.status.conditions.iter().any(|it| it.type_ == SET_ASIDE);
        if engine.recorder.set_aside(self.jobs.resource(), key, &view.meta, is_marked).await? {
            return Ok(None);
        }
        let manifest = view.manifest(self.kind);
        let mut checked =
            slipway_frameworks::check_with(self.kind, &manifest, &engine.rules.options);
        // A changed setting must not take the names away from pods that rely on them.
        if let Some(job) = &mut checked.job
            && let Some(pod) = pods.iter().find(|p| p.meta.is_owned_by(&job.uid) && p.is_replica())
        {
            job.network = pod.network;
        }
        let pods = memory.exit_logs.quote(engine, &key.namespace, pods).await;
        let queueing = (engine.queueing)
            .snapshot(&engine.kube, &engine.namespaces, &key.namespace, &view.meta.uid)
            .await?;
        let outages = outages(engine, &pods);
        let children = Children {
            pods,
            queueing,
            outages,
            ..self.children(engine, key, checked.job.as_ref()).await
        };
        let now = Timestamp::now();
        let mut plan = plan::plan(&Observed {
            kind: self.kind,
            view: &view,
            manifest: &manifest,
            checked: &checked,
            children: &children,
            memory,
            stored: self.is_stored(engine, &key.namespace, &view.meta),
            rules: &engine.rules,
            now,
        });

        // Asked first, so that nothing can fail between the write and its report.
        let namespace_uid = engine.namespaces.uid(&engine.kube, &key.namespace).await?;
        let apply = Apply { engine, controller: self, key, job: checked.job.as_ref() };
        let Some(view) = apply.confirm(view, &mut plan).await? else {
            return Ok(Some(CACHE_WAIT));
        };
        let recorded = view.record().map_or(&[][..], |record| &record.attempts);
        let wanted = (checked.job.as_ref())
            .map(|job| tails::wanted(job, recorded, &plan, &children.pods, &mut memory.tails));
        self.read_tails(engine, key, &view.meta.uid, wanted.unwrap_or_default());
        // The end of a read wakes the job, and the next plan asks for these again.
        plan.actions.retain(|action| !self.log_reads.holds_back(key, action));
        let current = report::Subject {
            engine,
            kind: self.kind,
            key,
            view: &view,
            job: checked.job.as_ref(),
        };
        current.announce(&namespace_uid, &plan.ended, None);
        if plan.actions.is_empty() {
            if memory.refusals.is_empty() && view.record().is_some_and(|record| record.launched) {
                memory.refused_passes = 0;
            }
            return Ok(plan.wake_at.map(|at| at.duration_since(now).unsigned_abs()));
        }
        apply.act(&view, plan.actions, memory).await?;
        Ok(Some(Duration::ZERO))
    }

    async fn children(&self, engine: &Arc<Engine>, key: &Key, job: Option<&Job>) -> Children {
        let mut children = Children {
            services: engine.replicas[&self.kind.group].services.get(key),
            quotas: engine.quotas.get(&Key::new(&key.namespace, "")),
            ..Children::default()
        };
        let Some(job) = job else { return children };
        for kind in job.owned_kinds(&engine.rules.options) {
            let held = engine.extras(kind).await.get(key);
            children.extras.extend(held.into_iter().map(|extra| (kind, extra)));
        }
        if job.cron().is_some() {
            let runs =
                self.jobs.starting_with(&Key::new(&key.namespace, &format!("{}-", key.name)));
            for run in runs.into_iter().filter(|run| run.is_run_of(job)) {
                let is_stored = self.is_stored(engine, &key.namespace, &run.meta);
                children.runs.push((run, is_stored));
            }
        }
        children
    }
}

/// Of the nodes that these pods are on.
fn outages(engine: &Engine, pods: &[Arc<PodView>]) -> BTreeMap<String, Outage> {
    let nodes: BTreeSet<&String> = pods.iter().filter_map(|pod| pod.node.as_ref()).collect();
    let outage =
        |node: &String| Some((node.clone(), engine.nodes.get(&Key::new("", node)).pop()?.outage?));
    nodes.into_iter().filter_map(outage).collect()
}
