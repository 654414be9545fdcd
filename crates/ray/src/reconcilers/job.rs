//! The RayJob reconciler. Its leader also polls the dashboards of the jobs' clusters.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use slipway_messages::internal::{LogTail, Report};
use slipway_reconcile::claim::QueueWatches;
use slipway_reconcile::{ApiError, Change, Key, ObserveOnly, Pass, Reconciler, unfinished_pods};
use slipway_resources::ray::{self, RayJobStatus, Run, label};
use slipway_runtime::Term;

use super::cluster::CONCURRENT_POLLS;
use crate::apply::{self, Apply};
use crate::dashboard::JobPolls;
use crate::engine::Engine;
use crate::job::{self, Children, Rules};
use crate::memory::Memory;
use crate::observe::{ClusterView, JobView, PodView};
use crate::plan::{Action, Plan};
use crate::report;

pub struct JobReconciler {
    pub engine: Arc<Engine>,
    pub polls: Arc<JobPolls>,
    pub queues: Arc<QueueWatches>,
    pub rules: Rules,
}

impl Reconciler for JobReconciler {
    type Object = JobView;
    type Observation = Children;
    type Action = Action;
    type State = Memory;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Children> {
        let (engine, view) = (&self.engine, &*pass.object);
        let (job, driver) = (&view.object, &engine.jobs.driver);
        let run = view.record().and_then(|record| record.run.as_ref());
        let adopted = || Some(&view.status.ray_cluster_name).filter(|_| view.record().is_none());
        let name = run.map(|run| &run.cluster).or_else(adopted);
        let name = name.filter(|name| ray::is_object_name(name));
        let key = name.map(|name| Key::new(&job.key.namespace, name));
        engine.users.set(&job.key, key.as_ref());

        let mut children = Children {
            services: engine.children_of(job),
            poll: self.polls.latest(&job.key),
            queues: self.queues.snapshot(driver, &job.key.namespace, &job.meta.uid).await?,
            gate: engine.jobs.gate(pass.key, view, job::question(view)).await?,
            is_stored: driver.reporter.is_stored(&job.meta.uid, job.meta.version),
            clusters_held_back: engine.clusters.observe_only(),
            ..Children::default()
        };
        children.queues.kueue = children.queues.kueue.for_own_kind(&job.labels);
        if let Some(key) = &key {
            children.cluster = self.cluster(key).await?;
            children.pods = engine.pods.get(key);
            let facts = children.cluster.as_ref().map(|it| engine.pod_facts.get(&it.object));
            children.crashes = facts.unwrap_or_default().crashes;
            if job::needs_fresh_pods(view, &children) {
                children.pods = engine.list_pods(key).await?;
            }
        }
        children.owned_clusters = engine.clusters_of(job);
        children.submitters = self.submitters(view, run).await?;
        Ok(children)
    }

    fn unreadable(&self, pass: &Pass<Self>, children: &Children) -> Option<Box<str>> {
        let cluster = children.cluster.iter().map(|view| &view.object.meta);
        let pods = children.pods.iter().map(|pod| &pod.meta);
        let submitters = children.submitters.iter().map(|pod| &pod.meta);
        pass.object.object.meta.first_unreadable(cluster.chain(pods).chain(submitters))
    }

    fn plan(
        &self,
        pass: &mut Pass<Self>,
        children: &Children,
        now: Timestamp,
    ) -> Plan<RayJobStatus> {
        let refusal = pass.state.refusal.as_ref();
        job::plan(&job::Observed { view: &pass.object, children, refusal, rules: &self.rules, now })
    }

    async fn unfinished_pods(&self, pass: &Pass<'_, Self>) -> anyhow::Result<usize> {
        let view = &pass.object;
        let run = view.record().and_then(|record| record.run.as_ref());
        // The pods of a cluster that KubeRay made lack the job's label.
        let cluster = run.filter(|run| !run.is_shared && ray::is_object_name(&run.cluster));
        let of_cluster = cluster.map(|run| format!("{}={}", label::CLUSTER, run.cluster));
        let of_job = format!("{}={}", label::JOB_UID, view.object.meta.uid);
        let mut uids = BTreeSet::new();
        for selector in of_cluster.into_iter().chain([of_job]) {
            let pods = unfinished_pods(&self.engine.kube, &pass.key.namespace, &selector).await?;
            uids.extend(pods.into_iter().map(|pod| pod.uid));
        }
        Ok(uids.len())
    }

    fn on_confirmed(
        &self,
        pass: &mut Pass<Self>,
        before: &JobView,
        children: &Children,
        plan: &mut Plan<RayJobStatus>,
    ) {
        let (driver, meta) = (&self.engine.jobs.driver, &pass.object.object.meta);
        let tails = plan.ended.iter().filter_map(|attempt| job::last_output(attempt, children));
        let cluster = driver.context.cluster_name();
        let tails = tails.map(|log| LogTail::new(cluster, &meta.uid, true, log));
        driver.reporter.attach_logs(&meta.uid, tails.collect());
        // The watch does not notify of our own writes.
        if meta.version != before.object.meta.version {
            self.engine.job_poll_queue.enqueue(pass.key.clone());
            self.engine.enqueue_clusters_of(&pass.object.object);
            plan.requeue_at(Timestamp::MIN);
        }
        apply::clear_obsolete_refusal(plan, pass.state);
    }

    async fn act(
        &self,
        pass: &mut Pass<'_, Self>,
        _: &Children,
        actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        Apply { engine: &self.engine, object: &pass.object.object }.act(actions, pass.state).await
    }

    fn report(&self, view: &JobView, _: Option<&Children>) -> Option<Report> {
        report::of_job(view)
    }

    fn manifest(&self, _: &Key, view: &JobView) -> Value {
        report::without_passwords(&view.object, RayJobStatus::CLUSTER_SPEC)
    }

    fn observe_only(
        &self,
        _: &Key,
        view: &JobView,
        _: &ObserveOnly,
        _: &mut Memory,
    ) -> Option<JobView> {
        job::observed_copy(view)
    }

    fn on_change(&self, change: &Change<JobView>) {
        if change.gone {
            self.engine.users.set(&change.key, None);
            self.queues.forget(&change.object.object.meta.uid);
        }
        self.engine.job_poll_queue.enqueue(change.key.clone());
        self.engine.enqueue_clusters_of(&change.object.object);
    }

    async fn lead(&self, _: &Term) {
        let Engine { jobs, job_poll_queue: queue, .. } = &*self.engine;
        self.polls.forget_all();
        let poll = |key| {
            let (engine, polls) = (self.engine.clone(), self.polls.clone());
            async move { Ok(polls.poll(&engine, &key).await) }
        };
        let poll_all = || jobs.cache.keys().into_iter().for_each(|key| queue.enqueue(key));
        tokio::join!(
            queue.run(CONCURRENT_POLLS, || jobs.cache.keys(), poll),
            jobs.on_ownership_change(poll_all),
        );
    }
}

/// What a cache lacks may still exist, so each of these asks the API server before it says "gone".
impl JobReconciler {
    async fn cluster(&self, key: &Key) -> Result<Option<Arc<ClusterView>>, ApiError> {
        let clusters = &self.engine.clusters;
        if let Some(cached) = clusters.get(key) {
            return Ok(Some(cached));
        }
        let found = clusters.api(key).get(&key.name).await?;
        let found = found.and_then(|found| clusters.cache.insert(found));
        found.iter().for_each(|cluster| self.engine.on_cluster(cluster));
        Ok(found)
    }

    async fn submitters(
        &self,
        view: &JobView,
        run: Option<&Run>,
    ) -> Result<Vec<PodView>, ApiError> {
        let (cache, job) = (&self.engine.submitters, &view.object);
        let mut pods = cache.get(&job.key);
        let latest = run.filter(|run| !run.has_ended).and_then(|run| run.submitter.as_ref());
        let latest = latest.filter(|it| it.ended_at.is_none() && ray::is_object_name(&it.pod));
        if let Some(missing) = latest.filter(|it| pods.iter().all(|pod| pod.0.meta.name != it.pod))
        {
            let api = self.engine.kube.objects(cache.resource(), &job.key.namespace);
            pods.extend(api.get(&missing.pod).await?.and_then(|pod| cache.insert(pod)));
        }
        let own = pods.iter().filter(|pod| pod.0.meta.is_owned_by(&job.meta.uid));
        Ok(own.map(|pod| pod.0.clone()).collect())
    }
}
