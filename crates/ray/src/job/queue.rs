//! A RayJob as a queue sees it: its own cluster's head and workers, and its submitter.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde_json::Value;
use slipway_reconcile::claim::{
    self, ClaimUpdate, Demand, PodSummary, QueueTransition, Scheduling, Usage, Workload,
    WorkloadState,
};
use slipway_resources::claim::{Claim, Shape};
use slipway_resources::demand;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{self, Run, SUBMITTER_ROLE, SubmissionMode};

use super::JobPlanner;
use crate::observe::{PodView, RayObject};
use crate::plan::{Action, JobAction};
use crate::render::{ParsedCluster, WorkerIdentity};

const HEAD_ROLE: &str = "head";

impl JobPlanner<'_> {
    /// Returns whether an attempt may begin.
    pub(super) fn admit(&mut self) -> bool {
        let shape = self.shape();
        // A job that brings no pod has nothing to wait for.
        if shape.0.is_empty() && self.record.claim.is_none() {
            return true;
        }
        let stored = self.record.claim.as_ref();
        let update = claim::step(stored, &self.children.queues, &self.workload(&shape), self.now);
        let may_start = update.may_start;
        self.apply(update);
        may_start
    }

    /// Meters a job under no queue, and gives back what a finished job no longer runs.
    pub(super) fn resize_grant(&mut self) {
        let shape = self.shape();
        let mut counts = BTreeMap::<String, u32>::new();
        self.unfinished_pods().for_each(|pod| *counts.entry(role_of(pod)).or_default() += 1);
        let max_pods = |role: &str| {
            let needed = shape.0.get(role).map_or(0, |pods| pods.count);
            needed.max(counts.get(role).copied().unwrap_or(0))
        };
        let creates = |action: &Action| {
            matches!(action, Action::CreateCluster(_) | Action::Job(JobAction::CreateSubmitter(_)))
        };
        let usage = Usage {
            // A cluster creates its pods by itself.
            creates_pods: self.own_cluster().is_some() || self.plan.actions.iter().any(creates),
            max_pods: &max_pods,
            finished_at: self.plan.status.end_time.as_ref().map(|time| time.0),
        };
        let (stored, queues) = (self.record.claim.as_ref(), &self.children.queues);
        let update = claim::resize(stored, queues, &self.workload(&shape), &usage, self.now);
        self.apply(update);
    }

    /// Whether the job is under a queue and has no open grant, so that no pod of it may run.
    pub(super) fn lacks_grant(&self) -> bool {
        self.record
            .claim
            .as_ref()
            .is_some_and(|it| it.queue().is_some() && it.open_grant().is_none())
    }

    /// Whether the job's pods may be created. The claim asks for a larger grant if it is too small.
    pub(super) fn fits_grant(&self) -> bool {
        match self.record.claim.as_ref().and_then(Claim::open_grant) {
            Some(grant) if grant.queue.is_some() => grant.pods.union(&self.shape()) == grant.pods,
            _ => self.children.queues.coverage.default_queue().is_none(),
        }
    }

    fn apply(&mut self, update: ClaimUpdate) {
        self.record.claim = update.claim;
        for QueueTransition { event, phase, cause } in update.transitions {
            self.transition(event, phase, cause.reason, cause.message);
        }
        update.wait.into_iter().for_each(|cause| self.wait_for(cause.reason, cause.message));
        self.record.warnings.extend(update.warnings);
        update.requeue.into_iter().for_each(|time| self.plan.requeue_at(time));
        let limits = self.plan.max_unfinished_pods.into_iter().chain(update.max_unfinished_pods);
        self.plan.max_unfinished_pods = limits.min();
    }

    fn workload<'w>(&'w self, shape: &'w Shape) -> Workload<'w> {
        let pods = self.unfinished_pods();
        // A cluster with no pod at this moment is about to make one.
        let cluster = self.own_cluster();
        let is_deleting = cluster.is_some_and(|cluster| cluster.object.meta.deleting);
        let terminating = pods.clone().filter(|pod| pod.meta.deleting).count();
        Workload {
            meta: &self.job.meta,
            labels: &self.job.labels,
            state: match self.record.phase {
                Phase::Queued => WorkloadState::Queued,
                Phase::Suspended => WorkloadState::Suspended,
                phase if phase.is_finished() => WorkloadState::Finished,
                _ => WorkloadState::Active,
            },
            message: &self.record.message,
            demand: self.invalid.is_none().then(|| Demand {
                pods: Box::new(|| shape.clone()),
                is_protected: false,
                pod_specs: self.pod_specs(),
                queue: None,
                priority_class: self.job.labels.get("ray.io/priority-class-name").map(|it| &**it),
                priority: None,
                deadline: (self.spec.active_deadline_seconds)
                    .map(|seconds| SignedDuration::from_secs(seconds.into())),
            }),
            pods: PodSummary {
                unfinished: pods.count().max(cluster.is_some().into()),
                terminating: terminating.max(is_deleting.into()),
                any_missing: true,
                scheduling: self.scheduling(),
                ..PodSummary::default()
            },
        }
    }

    fn pod_specs(&self) -> Vec<&Value> {
        let cluster = self.spec.own_cluster().into_iter().flat_map(|cluster| {
            let groups = cluster.worker_group_specs.iter().map(|group| &group.template);
            groups.chain([&cluster.head_group_spec.template])
        });
        let submitter = self.spec.submitter_pod_template.iter();
        let submitter = submitter.filter(|_| self.spec.mode() == SubmissionMode::K8sJobMode);
        cluster.chain(submitter).map(|template| &template["spec"]).collect()
    }

    fn scheduling(&self) -> Scheduling {
        let Some(run) = self.run() else { return Scheduling::Pending };
        let has_node = |pod: &&PodView| pod.is_live() && !pod.node.is_empty();
        let cluster = self.own_cluster().and_then(|cluster| ParsedCluster::read(&cluster.object));
        let is_cluster_placed = cluster.is_some_and(|cluster| {
            let groups = cluster.spec.worker_group_specs.iter();
            let workers: usize = groups.map(|group| group.desired_pods() as usize).sum();
            self.pods().filter(has_node).count() > workers
        });
        let lacks_submitter = run.mode == SubmissionMode::K8sJobMode
            && self.submitter_pod(run).is_none_or(|pod| pod.node.is_empty());
        match run.head {
            _ if run.submitted_at.is_some() => Scheduling::Complete,
            None if !run.is_shared && !is_cluster_placed => Scheduling::Pending,
            // The submitter is made only once the cluster is ready.
            None if lacks_submitter => Scheduling::Deferred,
            Some(_) if lacks_submitter => Scheduling::Pending,
            _ => Scheduling::Complete,
        }
    }

    /// The pods that the job needs room for. Under a queue, a group that autoscales counts at its
    /// largest, since nothing else would keep it within the grant.
    fn shape(&self) -> Shape {
        let mut shape = Shape::default();
        let queues = &self.children.queues;
        let mut add = |role: String, count: u32, mut pod: Value| {
            let pods = shape.0.entry(role).or_default();
            pods.count = pods.count.saturating_add(count);
            demand::raise(&mut pods.each, &claim::pod_requests(pod["spec"].take(), queues));
        };
        let is_finished = self.record.phase.is_finished();
        let is_shared = self.spec.own_cluster().is_none();
        let next = Run { mode: self.spec.mode(), is_shared, ..Run::default() };
        let run = self.record.run.as_ref().filter(|run| !run.has_ended || is_finished);
        let run = run.unwrap_or(&next);
        let submission = self.submission(run);
        let planned = (self.invalid.is_none() && !is_finished).then(|| submission.cluster());
        let made = self.own_cluster().filter(|_| !std::ptr::eq(run, &next)).map(|it| &it.object);
        let own =
            made.or(planned.as_ref()).filter(|_| !run.is_shared).and_then(ParsedCluster::read);
        let domain = &self.observed.rules.domain;
        if let Some(cluster) = own.filter(|_| self.invalid.is_none() && is_valid(made)) {
            add(HEAD_ROLE.to_owned(), 1, cluster.head_pod(domain));
            let may_grow = cluster.spec.autoscales() && queues.coverage.default_queue().is_some();
            for group in &cluster.spec.worker_group_specs {
                let count = if may_grow { group.most_pods() } else { group.desired_pods() };
                let first = WorkerIdentity { index: 0, replica: "", host: 0 };
                add(
                    group.group_name.to_lowercase(),
                    count,
                    cluster.worker_pod(group, &first, domain),
                );
            }
        }
        if run.mode == SubmissionMode::K8sJobMode && planned.is_some() {
            add(SUBMITTER_ROLE.to_owned(), 1, submission.template(&Value::Null));
        }
        shape.0.retain(|_, pods| pods.count > 0);
        shape
    }
}

/// Anyone may edit the job's cluster, and only a valid one can be rendered.
fn is_valid(cluster: Option<&RayObject>) -> bool {
    cluster.is_none_or(|cluster| !ray::check_cluster(&cluster.manifest()).has_errors())
}

fn role_of(pod: &PodView) -> String {
    match pod.group.as_str() {
        "" => SUBMITTER_ROLE.to_owned(),
        ray::label::HEAD_GROUP => HEAD_ROLE.to_owned(),
        group => group.to_lowercase(),
    }
}
