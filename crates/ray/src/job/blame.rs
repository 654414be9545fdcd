//! Whether the job or the cluster is to blame for an attempt that failed or lost its head.

use jiff::SignedDuration;
use slipway_resources::ray::{BoundHead, Disruption, RayJobState, Roster};
use slipway_resources::reason::Reason as AttemptReason;
use slipway_resources::time::Saturating;

use super::attempt::Ending;
use super::status::Reason;
use super::{Children, JobPlanner};
use crate::observe::{Answer, Exit, JobView, NodeLiveness, PodView, RayJobDetails};
use crate::render::ParsedCluster;

/// A failure this soon after a disruption is put down to it. A collective operation can take this
/// long to time out.
const DISRUPTION_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// Workers that go this soon after one has crashed were replaced because of it.
const REPLACEMENT_WINDOW: SignedDuration = SignedDuration::from_mins(1);

/// What became of the head that an attempt was bound to.
enum Fate {
    TakenAway(Disruption),
    Crashed(Exit),
    /// Its pod shows nothing.
    Unknown,
}

/// Whether the plan is about to blame someone, which it must not do from a cache that lags.
pub fn needs_fresh_pods(view: &JobView, children: &Children) -> bool {
    let Some(run) = view.live_run() else { return false };
    let poll = children.poll.as_ref().filter(|poll| poll.is_about(&view.object.meta.uid, run));
    let is_over = match poll.map(|poll| &poll.answer) {
        Some(Answer::Found(job)) => {
            job.state == RayJobState::Failed && job.nodes == NodeLiveness::Alive
        }
        Some(Answer::Absent { session }) => {
            run.submitted_at.is_some() || run.head.iter().any(|head| head.session != *session)
        }
        _ => false,
    };
    let is_missing = |head: &BoundHead| children.pods.iter().all(|pod| pod.meta.uid != head.uid);
    is_over || run.head.iter().any(is_missing)
}

impl JobPlanner<'_> {
    /// Keeps the latest disruption in the record, since its pod may be gone before the job fails.
    pub(super) fn note_disruptions(&mut self) {
        let Some(run) = self.run().filter(|run| run.head.is_some()) else { return };
        let marks = self.pods().filter_map(|pod| pod.disruption.as_deref());
        let marks = marks.filter(|mark| mark.at >= run.since.minus(SignedDuration::from_secs(1)));
        let marked = marks.max_by_key(|mark| mark.at).cloned();

        // Under autoscaling, workers come and go by design.
        let cluster = self.cluster().and_then(|cluster| ParsedCluster::read(&cluster.object));
        let is_fixed = cluster.is_some_and(|cluster| !cluster.spec.autoscales());
        let workers = self.pods().filter(|pod| is_fixed && !pod.is_head && pod.is_live());
        let left = workers.clone().filter(|pod| pod.created <= run.workers.created_by).count();
        let crashed_at = self.children.crashes.worker_at;
        let follows_crash = crashed_at.is_some_and(|at| self.now < at.plus(REPLACEMENT_WINDOW));
        let is_explained = |mark: &Disruption| self.now < mark.at.plus(REPLACEMENT_WINDOW);
        let is_deleted = left < run.workers.count as usize
            && !follows_crash
            && !marked.iter().chain(&run.disruption).any(is_explained);
        let deleted = is_deleted.then(|| self.deletion("A worker of the cluster was deleted."));

        let roster = Roster {
            count: workers.clone().count() as u32,
            created_by: workers.map(|pod| pod.created).max().unwrap_or_default(),
        };
        self.edit_run(|run| run.workers = roster);
        marked.into_iter().chain(deleted).for_each(|disruption| self.note(disruption));
    }

    /// With GCS fault tolerance a job can outlive its head, but seldom does.
    pub(super) fn note_replaced_head(&mut self) {
        let bound = self.run().and_then(|run| run.head.as_ref());
        if let Some(Fate::TakenAway(disruption)) = bound.map(|head| self.fate(head)) {
            self.note(disruption);
        }
    }

    fn note(&mut self, disruption: Disruption) {
        self.edit_run(|run| {
            if run.disruption.as_ref().is_none_or(|earlier| earlier.at < disruption.at) {
                run.disruption = Some(disruption);
            }
        });
    }

    fn deletion(&self, message: &str) -> Disruption {
        Disruption {
            at: self.now,
            reason: AttemptReason::PodDeleted.into(),
            message: message.into(),
        }
    }

    /// Ray has failed the job, as it does when a worker or the head is taken away.
    pub(super) fn judge_failure(&mut self, job: &RayJobDetails, ending: Ending) {
        self.note_replaced_head();
        let failed_at = job.ended_at.unwrap_or(self.now);
        let disruption = self.run().and_then(|run| run.disruption.clone());
        let disruption = disruption.filter(|it| failed_at <= it.at.plus(DISRUPTION_WINDOW));
        let failure = match (job.exit_code, job.error_type.as_str()) {
            (Some(code), _) => format!("The entrypoint exited with code {code}."),
            (None, "") => "Ray failed the job.".to_owned(),
            (None, error) => format!("Ray failed the job ({error})."),
        };
        match (disruption, &job.nodes) {
            (Some(Disruption { reason, message, .. }), _) => {
                let message = format!("{message} {failure}");
                self.disrupt_attempt(Ending { reason, message, ..ending });
            }
            (None, NodeLiveness::Missed(node)) => self.disrupt_attempt(Ending {
                reason: AttemptReason::NodeUnreachable.into(),
                message: format!("Node {node} has missed a heartbeat. {failure}"),
                node: Some(node.clone()),
                ..ending
            }),
            (None, NodeLiveness::Awaited(node)) => {
                let message =
                    format!("{failure} That counts once node {node} has shown that it is alive.");
                self.wait_for(Reason::ConfirmingOutcome, message);
            }
            (None, NodeLiveness::Alive) => {
                let is_rays = job.exit_code.is_none() && !job.error_type.is_empty();
                let reason = if is_rays { job.error_type.clone() } else { "Error".to_owned() };
                self.fail_attempt(Reason::AppFailed, Ending { reason, message: failure, ..ending });
            }
        }
    }

    /// Ends the attempt if no head can ever say how it went.
    pub(super) fn end_if_head_is_lost(&mut self) {
        let Some(run) = self.run() else { return };
        let Some(cluster) = self.cluster() else {
            if run.head.is_some() || run.submitted_at.is_some() {
                let message = format!("Cluster {} was deleted.", run.cluster);
                let reason = "ClusterDeleted".to_owned();
                self.disrupt_attempt(Ending { reason, message, ..Ending::default() });
            }
            return;
        };
        let Some(bound) = &run.head else { return };
        let is_silent = matches!(self.fresh_answer(), Some(Answer::Unreachable(_)));
        // A head that is told to stop may still finish the job, so it is asked while it answers.
        let is_up = self.head(bound).is_some_and(|pod| {
            pod.ended.is_none()
                && !(is_silent && (pod.meta.deleting || pod.restarts > bound.restarts))
        });
        let will_be_remembered = run.submitted_at.is_some()
            && !cluster.object.meta.deleting
            && ParsedCluster::read(&cluster.object).is_some_and(|it| it.is_fault_tolerant());
        if !is_up && !will_be_remembered {
            self.end_with_head();
        }
    }

    /// Ends an attempt that Ray no longer knows.
    pub(super) fn end_with_head(&mut self) {
        let Some(run) = self.run() else { return };
        let Some(head) = run.head.clone() else {
            // The job was adopted, and nothing is known of the head that it ran on.
            let Disruption { reason, message, .. } = self.deletion("The head has lost the job.");
            return self.disrupt_attempt(Ending { reason, message, ..Ending::default() });
        };
        let ending = Ending { node: Some(head.node.clone()), ..Ending::default() };
        match self.fate(&head) {
            Fate::TakenAway(Disruption { reason, message, .. }) => {
                self.disrupt_attempt(Ending { reason, message, ..ending });
            }
            _ if self.job.meta.deleting => self.end_stopped(ending),
            Fate::Crashed(Exit { code, reason, output }) => {
                let message =
                    format!("Ray ended in the head {}, with code {code} ({reason}).", head.pod);
                let ending = Ending { reason, message, exit_code: Some(code), output, ..ending };
                self.fail_attempt(Reason::AppFailed, ending);
            }
            Fate::Unknown => {
                let message =
                    format!("Ray no longer has the job {}, so its outcome is lost.", run.id);
                let reason = "JobForgotten".to_owned();
                self.fail_attempt(Reason::AppFailed, Ending { reason, message, ..ending });
            }
        }
    }

    pub(super) fn head(&self, bound: &BoundHead) -> Option<&PodView> {
        self.pods().find(|pod| pod.meta.uid == bound.uid)
    }

    fn fate(&self, bound: &BoundHead) -> Fate {
        if let Some((_, exit)) = self.children.crashes.head.as_ref().filter(|it| it.0 == bound.uid)
        {
            return Fate::Crashed(exit.clone());
        }
        let deleted = || self.deletion(&format!("The head {} was deleted.", bound.pod));
        let Some(pod) = self.head(bound) else { return Fate::TakenAway(deleted()) };
        let has_exited = pod.ended.is_some() || pod.restarts > bound.restarts;
        // A pod keeps the mark of a container that it lost before the attempt began.
        let is_marked = has_exited || pod.meta.deleting || pod.is_unreachable;
        match (pod.disruption.as_deref().filter(|_| is_marked), pod.exit.as_deref()) {
            (Some(disruption), _) => Fate::TakenAway(disruption.clone()),
            _ if pod.meta.deleting => Fate::TakenAway(deleted()),
            (None, exit) if has_exited => Fate::Crashed(exit.cloned().unwrap_or_default()),
            _ => Fate::Unknown,
        }
    }
}
