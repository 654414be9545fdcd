//! The reconciler of one training kind: it gathers what a plan needs, and applies the plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use slipway_frameworks::{CRON_NAME_LABEL, Checked, Job};
use slipway_messages::internal::Report;
use slipway_reconcile::{
    Change, Controller, Key, Meta, ObserveOnly, Pass, Reconciler, unfinished_pods,
};
use slipway_resources::kinds::{Group, JobKind};
use slipway_resources::lifecycle::Attempt;
use slipway_resources::status::JobStatus;
use slipway_runtime::Term;

use crate::apply::Apply;
use crate::engine::{Engine, Replicas, resource_of};
use crate::log_reads::LogReads;
use crate::memory::Memory;
use crate::observe::{ContainerView, JobView, Outage, PodView, Runner};
use crate::orphans::Orphans;
use crate::plan::{self, Action, Children, Observed, Plan};
use crate::unlabeled::UnlabeledPods;
use crate::{report, tails};

pub struct JobReconciler {
    pub engine: Arc<Engine>,
    pub kind: &'static JobKind,
    pub jobs: Arc<Controller<JobView>>,
    pub orphans: Orphans,
    pub unlabeled: UnlabeledPods,
    pub log_reads: LogReads,
}

pub struct Observation {
    manifest: Value,
    checked: Checked,
    children: Children,
    is_stored: bool,
}

impl Reconciler for JobReconciler {
    type Object = JobView;
    type Observation = Observation;
    type Action = Action;
    type State = Memory;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Observation> {
        let Engine { driver, queueing, rules, .. } = &*self.engine;
        let key = pass.key;
        // No plan may take such a pod for gone, even if `clean_up` has failed to find it.
        self.restore_labels(key).await?;
        let pods = self.replicas().pods.get(key);
        let mut manifest = pass.object.manifest(self.kind);
        let missing_runtime = match pass.object.is_finished() {
            false => self.attach_runtime(key, &pass.object, &mut manifest).await.err(),
            true => None,
        };
        let mut checked = slipway_frameworks::check_with(self.kind, &manifest, &rules.options);
        if let Some(job) = &mut checked.job
            && let Some(pod) = pods.iter().find(|p| p.meta.is_owned_by(&job.uid) && p.is_replica())
        {
            job.keep_network(pod.network);
        }
        let progress = pass.object.status.trainer_status.as_ref();
        if let Some(progress) = progress.filter(|_| checked.policy.stall_timeout.is_some()) {
            pass.state.record_progress(progress, Timestamp::now());
        }
        let pods = pass.state.exit_logs.add_to_pods(&self.engine, &key.namespace, pods).await;
        let job = &pass.object.meta;
        let mut queueing = queueing.snapshot(driver, &key.namespace, &job.uid).await?;
        queueing.kueue = queueing.kueue.for_own_kind(&pass.object.labels);
        // Kueue does not know KubeDL's kinds, so its label there would have nobody hold the job.
        queueing.kueue.is_running &= self.kind.group != Group::KubeDl;
        let question = plan::after::question(&pass.object, &manifest);
        let children = Children {
            gate: self.jobs.gate(key, &pass.object, question).await?,
            outages: self.outages(&pods),
            node_conditions: self.node_conditions(&pods),
            queueing,
            runner: self.runner(key, &pass.object).await.transpose(),
            missing_runtime,
            pods,
            ..self.other_children(key, checked.job.as_ref()).await
        };
        let is_stored = self.is_stored(&key.namespace, job);
        Ok(Observation { manifest, checked, children, is_stored })
    }

    fn plan(&self, pass: &mut Pass<Self>, observation: &Observation, now: Timestamp) -> Plan {
        plan::plan(&Observed {
            kind: self.kind,
            view: &pass.object,
            manifest: &observation.manifest,
            checked: &observation.checked,
            children: &observation.children,
            memory: pass.state,
            stored: observation.is_stored,
            rules: &self.engine.rules,
            now,
        })
    }

    fn is_safe_when_stale(action: &Action) -> bool {
        action.is_harmless()
    }

    async fn unfinished_pods(&self, pass: &Pass<'_, Self>) -> anyhow::Result<usize> {
        // A list costs the API server as much as the namespace has pods, however few it selects.
        if pass.state.sole_writer_until == Some(pass.object.meta.version) {
            let pods = self.replicas().pods.get(pass.key);
            let own = pods.iter().filter(|pod| pod.meta.is_owned_by(&pass.object.meta.uid));
            return Ok(own.filter(|pod| pod.is_replica() && !pod.is_terminal()).count());
        }
        let selector = self.kind.replica_selector(&pass.key.name);
        let pods =
            unfinished_pods(&self.engine.driver.kube, &pass.key.namespace, &selector).await?;
        Ok(pods.iter().filter(|pod| pod.is_owned_by(&pass.object.meta.uid)).count())
    }

    fn on_confirmed(
        &self,
        pass: &mut Pass<Self>,
        before: &JobView,
        Observation { checked, children, .. }: &Observation,
        plan: &mut Plan,
    ) {
        let Pass { key, object: view, state: memory, .. } = pass;
        let record = view.record();
        let is_sole_writer = memory.sole_writer_until == Some(before.meta.version)
            || (*before.status == JobStatus::default() && children.pods.is_empty());
        // It is of use only under a queue, and a job with an empty memory costs none.
        let is_queued = record.and_then(|record| record.claim.as_ref()?.queue()).is_some();
        memory.sole_writer_until =
            (is_sole_writer && is_queued && !view.is_finished()).then_some(view.meta.version);
        if let Some(record) = record
            && before.record().is_none_or(|before| before.phase != record.phase)
        {
            let (kind, phase, reason) = (self.kind.kind(), record.phase, &record.reason);
            tracing::info!(job = %key, kind, %phase, reason, "the job's phase changed");
        }
        if let Some(job) = &checked.job {
            let recorded = record.map_or(&[][..], |record| &record.attempts);
            let Plan { actions, ended, .. } = plan;
            let wanted =
                tails::wanted(job, recorded, actions, ended, &children.pods, &mut memory.tails);
            self.read_tails(key, &view.meta.uid, wanted);
            let Engine { heads, driver, rules, .. } = &*self.engine;
            if rules.keeps_history() {
                heads.watch(&driver.kube.client(), job, &children.pods, Timestamp::now());
            }
        }
        // The end of a read enqueues the job, and the next plan asks for these actions again.
        plan.actions.retain(|action| !self.log_reads.must_delay(key, action));
        let is_launched = record.is_some_and(|record| record.launched);
        if plan.actions.is_empty() && memory.refusals.is_empty() && is_launched {
            memory.refused_passes = 0;
        }
    }

    async fn act(
        &self,
        pass: &mut Pass<'_, Self>,
        observation: &Observation,
        actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        let apply = Apply {
            reconciler: self,
            key: pass.key,
            view: &pass.object,
            job: observation.checked.job.as_ref(),
            memory: Mutex::new(pass.state),
            changed: Mutex::default(),
        };
        Ok(apply.act(actions).await?)
    }

    fn report(&self, view: &JobView, observation: Option<&Observation>) -> Option<Report> {
        match observation {
            Some(observation) => report::of(view, observation.checked.job.as_ref()),
            None => report::of(view, self.check(view).job.as_ref()),
        }
    }

    fn manifest(&self, _: &Key, view: &JobView) -> Value {
        slipway_frameworks::redacted(&view.manifest(self.kind))
    }

    fn observe_only(
        &self,
        key: &Key,
        view: &JobView,
        why: &ObserveOnly,
        memory: &mut Memory,
    ) -> Option<JobView> {
        self.with_observed_record(key, view, why, &mut memory.observed_attempts)
    }

    async fn clean_up(
        &self,
        key: &Key,
        job: Option<&JobView>,
        memory: &mut Memory,
    ) -> anyhow::Result<()> {
        // What the API server said of one generation does not hold for the next.
        if let Some(job) = job.filter(|job| job.generation != memory.generation) {
            *memory = Memory { generation: job.generation, ..Memory::default() };
        }
        self.take_finished_reads(key, job, memory);
        self.restore_labels(key).await?;
        self.release_orphans(key, job).await?;
        if let Some(job) = job.filter(|_| self.jobs.observe_only().is_some()) {
            self.hand_over(key, job).await?;
        }
        Ok(())
    }

    fn child_keys(&self) -> Vec<Key> {
        self.replicas().pods.keys()
    }

    fn on_change(&self, Change { key, object: job, .. }: &Change<JobView>) {
        if let Some(parent) = job.labels.get(CRON_NAME_LABEL) {
            self.jobs.enqueue(Key::new(&key.namespace, parent));
        }
    }

    fn on_deleted(&self, key: &Key, job: &JobView) -> Vec<Attempt> {
        self.engine.queueing.forget(&job.meta.uid);
        self.note_deleted(key, job)
    }

    async fn lead(&self, _: &Term) {
        self.log_reads.clear();
        if self.kind.group == Group::Trainer && self.engine.installs_runtimes {
            self.install_runtimes().await;
        }
    }
}

impl JobReconciler {
    pub fn replicas(&self) -> &Replicas {
        &self.engine.replicas[&self.kind.group]
    }

    pub fn check(&self, view: &JobView) -> Checked {
        let manifest = view.manifest(self.kind);
        slipway_frameworks::check_with(self.kind, &manifest, &self.engine.rules.options)
    }

    /// Whether history has this version of the job, and all of its log tails.
    fn is_stored(&self, namespace: &str, job: &Meta) -> bool {
        self.engine.driver.reporter.is_stored(&job.uid, job.version)
            && !self.log_reads.has_tails(&Key::new(namespace, &job.name), &job.uid)
    }

    /// The children other than pods.
    async fn other_children(&self, key: &Key, job: Option<&Job>) -> Children {
        let mut children = Children {
            services: self.replicas().services.get(key),
            quotas: self.engine.quotas.get(&Key::new(&key.namespace, "")),
            ..Children::default()
        };
        let Some(job) = job else { return children };
        for kind in job.owned_kinds(&self.engine.rules.options) {
            let cached = self.engine.extras(kind).await.get(key);
            children.extras.extend(cached.into_iter().map(|extra| (kind, extra)));
        }
        if self.kind.group == Group::Trainer {
            children.progress_ca = self.engine.progress_ca().await;
        }
        if job.cron().is_some() {
            let prefix = Key::new(&key.namespace, &format!("{}-", key.name));
            let runs = self.jobs.cache.starting_with(&prefix);
            for run in runs.into_iter().filter(|run| run.is_run_of(job)) {
                let has_code =
                    !self.log_reads.is_sending_code(&Key::new(&key.namespace, &run.meta.name));
                let is_stored = has_code && self.is_stored(&key.namespace, &run.meta);
                children.runs.push((run, is_stored));
            }
        }
        children
    }

    /// Looks for a runner when a job is first seen, and from then on until it has none.
    async fn runner(&self, key: &Key, job: &JobView) -> Result<Option<Runner>, String> {
        let may_have_one =
            job.status.slipway.as_ref().is_none_or(|it| it.runner.is_some()) && !job.is_finished();
        let Some((kind, name)) = Runner::of_job(self.kind, &key.name).filter(|_| may_have_one)
        else {
            return Ok(None);
        };
        let resource = resource_of(kind);
        let found = self.engine.driver.kube.objects(&resource, &key.namespace).get(&name).await;
        let runner = found.map_err(|error| error.to_string())?.map(|raw| Runner::read(kind, &raw));
        Ok(runner.filter(|runner| runner.meta.is_owned_by(&job.meta.uid)))
    }

    /// The outages of the nodes that these pods are on.
    fn outages(&self, pods: &[Arc<PodView>]) -> BTreeMap<String, Outage> {
        let nodes: BTreeSet<&String> = pods.iter().filter_map(|pod| pod.node.as_ref()).collect();
        let outage = |node: &str| self.engine.nodes.get(&Key::new("", node)).pop()?.outage;
        nodes.into_iter().filter_map(|node| Some((node.clone(), outage(node)?))).collect()
    }

    /// The conditions of the nodes on which a container of these pods has exited.
    fn node_conditions(&self, pods: &[Arc<PodView>]) -> BTreeMap<String, Vec<String>> {
        let has_exited = |it: &ContainerView| it.exit().is_some() || it.last_exit.is_some();
        let pods = pods.iter().filter(|pod| pod.containers.iter().any(has_exited));
        let nodes =
            pods.filter_map(|it| self.engine.nodes.get(&Key::new("", it.node.as_ref()?)).pop());
        nodes.map(|node| (node.meta.name.clone(), node.conditions.clone())).collect()
    }
}
