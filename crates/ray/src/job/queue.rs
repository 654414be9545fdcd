//! A RayJob as a queue sees it: its own cluster's head and workers, and its submitter.

use jiff::SignedDuration;
use serde_json::Value;
use slipway_reconcile::claim::{ClaimUpdate, QueueTransition, Scheduling, WorkloadState};
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{self, Run, SUBMITTER_ROLE, SubmissionMode};

use super::JobPlanner;
use crate::observe::RayObject;
use crate::plan::{Action, JobAction};
use crate::queue::{self, Claimant, Needs};
use crate::render::ParsedCluster;

impl<'a> JobPlanner<'a> {
    /// Returns whether an attempt may begin.
    pub(super) fn admit(&mut self) -> bool {
        let needs = self.needs();
        // A job that brings no pod has nothing to wait for.
        if needs.shape.0.is_empty() && self.record.claim.is_none() {
            return true;
        }
        let update = self.claimant(&needs).step(self.record.claim.as_ref());
        let may_start = update.may_start;
        self.apply(update);
        may_start
    }

    /// Meters a job under no queue, and gives back what the job no longer runs.
    pub(super) fn resize_grant(&mut self) {
        let creates = |action: &Action| {
            matches!(action, Action::CreateCluster(_) | Action::Job(JobAction::CreateSubmitter(_)))
        };
        // A cluster creates its pods by itself.
        let creates_pods = self.own_cluster().is_some() || self.plan.actions.iter().any(creates);
        let finished_at = self.plan.status.end_time.as_ref().map(|time| time.0);
        let (needs, stored) = (self.needs(), self.record.claim.as_ref());
        let update = self.claimant(&needs).resize(stored, creates_pods, finished_at);
        self.apply(update);
    }

    /// Whether the job is under a queue and has no open grant, so that no pod of it may run.
    pub(super) fn lacks_grant(&self) -> bool {
        self.record
            .claim
            .as_ref()
            .is_some_and(|it| it.queue().is_some() && it.open_grant().is_none())
    }

    /// Whether the job's pods of the roles that match may be created. The claim asks for a larger
    /// grant if it is too small.
    pub(super) fn fits_grant(&self, is_role: fn(&str) -> bool) -> bool {
        let claim = self.record.claim.as_ref();
        let mut pods = self.needs().shape;
        pods.0.retain(|role, _| is_role(role));
        queue::has_room(claim, &self.children.queues, &pods)
    }

    fn apply(&mut self, update: ClaimUpdate) {
        self.plan.follow_claim(&update);
        self.record.claim = update.claim;
        for QueueTransition { event, phase, cause } in update.transitions {
            self.transition(event, phase, cause.reason, cause.message);
        }
        update.wait.into_iter().for_each(|cause| self.wait_for(cause.reason, cause.message));
        self.record.warnings.extend(update.warnings);
    }

    fn claimant<'c>(&'c self, needs: &'c Needs<'c>) -> Claimant<'c> {
        let cluster = self.spec.own_cluster().into_iter().flat_map(queue::pod_specs);
        let submitter = self.spec.submitter_pod_template.iter().map(|it| &it["spec"]);
        let submitter = submitter.filter(|_| self.spec.mode() == SubmissionMode::K8sJobMode);
        Claimant {
            object: self.job,
            needs,
            state: match self.record.phase {
                Phase::Queued => WorkloadState::Queued,
                Phase::Suspended => WorkloadState::Suspended,
                phase if phase.is_finished() => WorkloadState::Finished,
                _ => WorkloadState::Active,
            },
            message: &self.record.message,
            pod_specs: self.invalid.is_none().then(|| cluster.chain(submitter).collect()),
            deadline: (self.spec.active_deadline_seconds)
                .map(|seconds| SignedDuration::from_secs(seconds.into())),
            scheduling: self.scheduling(),
            now: self.now,
        }
    }

    fn scheduling(&self) -> Scheduling {
        let Some(run) = self.run() else { return Scheduling::Pending };
        let cluster = self.own_cluster().and_then(|cluster| ParsedCluster::read(&cluster.object));
        let of_cluster = cluster.map_or(Scheduling::Pending, |cluster| {
            let groups = cluster.spec.worker_group_specs.iter();
            let workers: usize = groups.map(|group| group.desired_pods() as usize).sum();
            queue::scheduling(self.pods().filter(|pod| pod.is_live()), workers + 1)
        });
        let submitters = usize::from(run.mode == SubmissionMode::K8sJobMode);
        match run.head {
            _ if run.submitted_at.is_some() => Scheduling::Complete,
            None if !run.is_shared && of_cluster != Scheduling::Complete => of_cluster,
            // The submitter is made only once the cluster is ready.
            None if submitters > 0 => Scheduling::Deferred,
            _ => queue::scheduling(self.submitter_pod(run).into_iter(), submitters),
        }
    }

    fn needs(&self) -> Needs<'a> {
        let mut needs = Needs::new(&self.children.queues);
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
        if let Some(cluster) = own.filter(|_| self.invalid.is_none() && is_valid(made)) {
            let is_live = made.is_some_and(|cluster| !cluster.meta.deleting);
            needs.want_cluster("", &cluster, self.pods().filter(|_| is_live));
        }
        if run.mode == SubmissionMode::K8sJobMode && planned.is_some() {
            needs.want(SUBMITTER_ROLE.to_owned(), 1, submission.template(&Value::Null));
        }
        needs.keep_pods("", self.unfinished_pods());
        self.own_cluster().into_iter().for_each(|it| needs.keep_cluster(&it.object.meta));
        needs
    }
}

/// Anyone may edit the job's cluster, and only a valid one can be rendered.
fn is_valid(cluster: Option<&RayObject>) -> bool {
    cluster.is_none_or(|cluster| !ray::check_cluster(&cluster.manifest()).has_errors())
}
