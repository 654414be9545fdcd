//! A RayJob's plan: a pure function of the job, its cluster, what Ray last said, and the time.
//!
//! The entrypoint runs at most once in each attempt. An attempt has one submission id, and is bound
//! in the status to one start of Ray before anything is submitted. That start refuses the id a
//! second time, and any other start ends the attempt.

mod adopt;
mod after;
mod attempt;
mod blame;
mod cleanup;
mod queue;
mod start;
mod status;
mod stop;
mod submitter;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use slipway_reconcile::after::Gate;
use slipway_reconcile::claim::QueueSnapshot;
use slipway_reconcile::{KubeEvent, ObserveOnly};
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{
    JOB_FINALIZER, RayJobRecord, RayJobSpec, RayJobStatus, Run, StopCause, check_job,
};
use slipway_resources::time::Saturating;

pub use self::adopt::observed_copy;
pub use self::after::question;
pub use self::attempt::last_output;
pub use self::blame::needs_fresh_pods;
use self::status::Reason;
use crate::memory::Crashes;
use crate::observe::{Answer, ClusterView, JobPoll, JobView, PodView, RayObject};
use crate::plan::{self, Action, JobAction, Patch, Plan, Refusal};
use crate::record;
use crate::render::Submission;

/// A deleted job loses its finalizer after this long, even if its status cannot be written.
const DELETION_LIMIT: SignedDuration = SignedDuration::from_secs(60);

/// The settings that a plan depends on.
pub struct Rules {
    pub domain: String,
    /// False for an install without the `status` service.
    pub keeps_history: bool,
    /// When this process started. A job that was deleted earlier is still stopped.
    pub up_since: Timestamp,
}

#[derive(Clone, Default)]
pub struct Children {
    /// The cluster that the attempt names, whoever owns it.
    pub cluster: Option<Arc<ClusterView>>,
    /// The pods of any cluster of that name.
    pub pods: Vec<Arc<PodView>>,
    pub crashes: Crashes,
    pub owned_clusters: Vec<Arc<ClusterView>>,
    pub submitters: Vec<PodView>,
    pub services: plan::Children,
    pub poll: Option<Arc<JobPoll>>,
    pub queues: QueueSnapshot,
    /// `None` unless the job waits for a predecessor.
    pub gate: Option<Gate>,
    /// History has the job as it is.
    pub is_stored: bool,
    /// Why Slipway runs no RayCluster.
    pub clusters_held_back: Option<ObserveOnly>,
}

pub struct Observed<'a> {
    pub view: &'a JobView,
    pub children: &'a Children,
    pub refusal: Option<&'a Refusal>,
    pub rules: &'a Rules,
    pub now: Timestamp,
}

struct JobPlanner<'a> {
    observed: &'a Observed<'a>,
    job: &'a RayObject,
    children: &'a Children,
    now: Timestamp,
    /// Empty if it cannot be parsed.
    spec: &'a RayJobSpec,
    /// Why the spec is not valid. An attempt goes on, but nothing is made from such a spec.
    invalid: Option<String>,
    record: RayJobRecord,
    plan: Plan<RayJobStatus>,
    /// The first wait that was found, which the status shows.
    wait: Option<(String, String)>,
}

pub fn plan(observed: &Observed) -> Plan<RayJobStatus> {
    let JobView { object: job, status, .. } = observed.view;
    let mut plan = Plan::new(status.clone());
    let spec = &RayJobSpec::deserialize(&job.spec).unwrap_or_default();
    // The field can be added to a job that is under way, which stays ours.
    if spec.is_managed_elsewhere() && observed.view.record().is_none() {
        return plan;
    }
    let record = observed.view.record().cloned();
    let mut record = record.unwrap_or_else(|| adopt::first_record(observed.view, spec));
    if job.meta.deleting {
        let give_up_at = observed
            .view
            .deleted_at
            .unwrap_or_default()
            .max(observed.rules.up_since)
            .plus(DELETION_LIMIT);
        let must_stop = record.run.as_ref().is_some_and(|run| !run.has_ended)
            && job.has_finalizer(JOB_FINALIZER)
            && !job.has_finalizer("orphan")
            && job.meta.unreadable.is_none();
        if !must_stop || give_up_at <= observed.now {
            plan.actions.extend(release(job));
            return plan;
        }
        plan.requeue_at(give_up_at);
    }
    let problems = check_job(&job.manifest());
    record.warnings = record::warnings(&problems);
    let mut planner = JobPlanner {
        observed,
        job,
        children: observed.children,
        now: observed.now,
        spec,
        invalid: problems.has_errors().then(|| problems.refusal()),
        record,
        plan,
        wait: None,
    };
    if job.meta.deleting {
        planner.request_stop(StopCause::JobDeleted);
        planner.follow_attempt();
    } else {
        planner.advance();
    }
    planner.into_plan()
}

fn release(job: &RayObject) -> Option<Action> {
    Patch::remove_finalizer(job, JOB_FINALIZER).map(|patch| JobAction::Patch(patch).into())
}

impl<'a> JobPlanner<'a> {
    fn advance(&mut self) {
        self.refuse_invalid_spec();
        self.follow_gate();
        self.follow_suspension();
        if self.record.waits_for_predecessor {
            return;
        }
        let may_start = self.admit();
        self.stop_if_due();
        self.follow_attempt();
        self.delete_strays();
        if self.record.phase.is_finished() {
            self.clean_up();
        } else {
            self.clear_ended_attempt();
            self.start(may_start);
        }
        self.sync_service();
        self.resize_grant();
    }

    /// Only a job that has never started fails for its spec. Any other waits for the next edit.
    fn refuse_invalid_spec(&mut self) {
        let Some(why) = self.invalid.clone().filter(|_| !self.record.phase.is_finished()) else {
            return;
        };
        let has_started = self.record.inquiry > 0 || self.record.run.is_some();
        if has_started {
            self.wait_for(Reason::ValidationFailed, why);
        } else {
            self.plan.events.push(KubeEvent::warning("InvalidRayJobSpec", &why));
            self.finish(Phase::Failed, Reason::ValidationFailed, why);
        }
    }

    /// The attempt whose outcome is still open.
    fn run(&self) -> Option<&Run> {
        self.record.run.as_ref().filter(|run| !run.has_ended)
    }

    fn edit_run(&mut self, edit: impl FnOnce(&mut Run)) {
        if let Some(run) = &mut self.record.run {
            edit(run);
        }
    }

    /// The attempt's cluster, unless another's has taken the name of the job's own.
    fn cluster(&self) -> Option<&'a ClusterView> {
        let run = self.record.run.as_ref()?;
        let cluster = self.children.cluster.as_deref()?;
        let object = &cluster.object;
        let may_use = run.is_shared || object.meta.is_owned_by(&self.job.meta.uid);
        (may_use && object.key.name == run.cluster).then_some(cluster)
    }

    fn own_cluster(&self) -> Option<&'a ClusterView> {
        self.cluster().filter(|_| self.record.run.as_ref().is_some_and(|run| !run.is_shared))
    }

    /// The pods of the attempt's cluster, also once that has gone.
    fn pods(&self) -> impl Iterator<Item = &'a PodView> + Clone + use<'a> {
        let name = self.record.run.as_ref().map(|run| run.cluster.clone());
        let is_foreign = self.children.cluster.is_some() && self.cluster().is_none();
        let pods = self.children.pods.iter().map(|pod| &**pod);
        pods.filter(move |pod| !is_foreign && name.as_ref() == Some(&pod.cluster.name))
    }

    /// The job's pods that use quota: those of its own cluster, and its submitters.
    fn unfinished_pods(&self) -> impl Iterator<Item = &'a PodView> + Clone + use<'a> {
        let is_own = self.record.run.as_ref().is_some_and(|run| !run.is_shared);
        let pods = self.pods().filter(move |_| is_own).chain(&self.children.submitters);
        pods.filter(|pod| !pod.is_terminal)
    }

    /// The latest poll about this attempt.
    fn poll(&self) -> Option<&'a JobPoll> {
        let run = self.run()?;
        self.children.poll.as_deref().filter(|poll| poll.is_about(&self.job.meta.uid, run))
    }

    /// The answer to a poll that began after the last [`Self::inquire`].
    fn fresh_answer(&self) -> Option<&'a Answer> {
        self.poll().filter(|poll| poll.inquiry == self.record.inquiry).map(|poll| &poll.answer)
    }

    fn inquire(&mut self) {
        self.record.inquiry = self.record.inquiry.wrapping_add(1);
    }

    fn submission<'s>(&'s self, run: &'s Run) -> Submission<'s> {
        let grant = self.record.claim.as_ref().and_then(|claim| claim.open_grant());
        let domain = &self.observed.rules.domain;
        Submission { job: self.job, spec: self.spec, run, grant, domain }
    }

    /// Whether `time` has come. If not, the job is planned again then.
    fn is_due(&mut self, time: Timestamp) -> bool {
        if self.now < time {
            self.plan.requeue_at(time);
        }
        time <= self.now
    }

    fn act(&mut self, action: impl Into<Action>) {
        self.plan.actions.push(action.into());
    }
}
