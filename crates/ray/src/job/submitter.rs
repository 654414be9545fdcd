//! The submitter, as a pod or as the head's sidecar. It decides nothing once Ray has the job.

use jiff::SignedDuration;
use serde_json::json;
use slipway_resources::ray::{Run, SUBMITTER_ROLE, StopCause, SubmissionMode, Submitter};
use slipway_resources::time::{Saturating, backoff};

use super::JobPlanner;
use super::attempt::Ending;
use super::status::Reason;
use crate::observe::own_annotation::MAY_SUBMIT;
use crate::observe::{Answer, Exit, PodView};
use crate::plan::{Action, JobAction, Patch, suffix};
use crate::render::ParsedCluster;

const DEFAULT_BACKOFF_LIMIT: i32 = 2;
const FIRST_DELAY: SignedDuration = SignedDuration::from_secs(2);
const MAX_DELAY: SignedDuration = SignedDuration::from_mins(1);
/// A submitter that runs this long, and has not submitted, is hung.
pub(super) const SUBMISSION_LIMIT: SignedDuration = SignedDuration::from_mins(10);

impl<'a> JobPlanner<'a> {
    /// Notes the end of the latest submitter. Only a later poll can tell whether it submitted.
    pub(super) fn follow_submitter(&mut self) {
        let Some(run) = self.run().cloned() else { return };
        let Some(submitter) = run.submitter.clone().filter(|it| it.ended_at.is_none()) else {
            return;
        };
        let name = &submitter.pod;
        let pod = self.submitter_pod(&run);
        let is_taken_away = |pod: &PodView| pod.meta.deleting || pod.disruption.is_some();
        let (failures, message) = match (pod, pod.and_then(|pod| exit_of(&run, pod))) {
            (None, _) => {
                let refusal = self.observed.refusal.map(|refusal| refusal.message.clone());
                (0, refusal.unwrap_or_else(|| format!("The submitter {name} has gone.")))
            }
            (Some(pod), None) => return self.follow_running_submitter(&run, pod),
            (Some(pod), _) if is_taken_away(pod) => (0, format!("Pod {name} was taken away.")),
            (_, Some(Exit { code: 0, .. })) if self.spec.has_own_submitter() => {
                let id = "the id in RAY_JOB_SUBMISSION_ID";
                (1, format!("The submitter {name} finished, and submitted no job with {id}."))
            }
            (_, Some(Exit { code, .. })) => {
                (1, format!("The submitter in pod {name} ended with code {code}."))
            }
        };
        let failures = submitter.failures.saturating_add(failures);
        let was_refused = pod.is_none() && self.observed.refusal.is_some();
        let may_have_run = self.spec.has_own_submitter() && !was_refused;
        let ended =
            Submitter { failures, message, may_have_run, ended_at: Some(self.now), ..submitter };
        self.edit_run(|run| run.submitter = Some(ended));
        self.inquire();
    }

    fn follow_running_submitter(&mut self, run: &Run, pod: &PodView) {
        let is_unsubmitted = run.submitted_at.is_none();
        let is_absent = matches!(self.fresh_answer(), Some(Answer::Absent { .. }));
        let since = run.submitter.as_ref().map(|submitter| submitter.since).unwrap_or_default();
        let hung_at = pod.started_at.map(|at| at.max(since).plus(SUBMISSION_LIMIT));
        if is_unsubmitted && is_absent && hung_at.is_some_and(|time| self.is_due(time)) {
            self.request_stop(StopCause::SubmissionFailed);
        }
        if run.mode != SubmissionMode::K8sJobMode {
            return;
        }
        // Ray takes the id only once, so it does no harm if the pod still runs on its silent node.
        if pod.is_unreachable {
            self.abandon(pod);
        } else if pod.meta.deleting {
            self.abandon_if_stuck(pod);
        } else if is_unsubmitted && run.stop.is_some() {
            self.act(JobAction::DeleteSubmitter(pod.meta.clone()));
        }
    }

    /// Whether a submitter may yet bring the job to a Ray that does not have it now.
    pub(super) fn may_still_submit(&self) -> bool {
        self.run().and_then(|run| run.submitter.as_ref()).is_some_and(|it| it.ended_at.is_none())
    }

    /// For an attempt that is bound to its head, and not being stopped.
    pub(super) fn provide_submitter(&mut self) {
        let Some(run) = self.run().cloned() else { return };
        match (run.mode, &run.submitter) {
            // KubeRay's own submitter follows the log.
            (_, None) if run.submitted_at.is_some() => {}
            (SubmissionMode::K8sJobMode, None) => self.create_submitter(&run),
            (SubmissionMode::SidecarMode, None) => {
                let pod = run.head.as_ref().map(|head| head.pod.clone()).unwrap_or_default();
                let sidecar = Submitter { pod, number: 1, since: self.now, ..Submitter::default() };
                self.edit_run(|run| run.submitter = Some(sidecar));
            }
            (_, Some(last)) if last.ended_at.is_some() => self.replace_submitter(&run, last),
            _ => {}
        }
        let Some(run) = self.run().filter(|run| run.submitted_at.is_none()).cloned() else {
            return;
        };
        let pod = self.submitter_pod(&run);
        if let Some(head) = pod.filter(|pod| pod.is_head && !pod.may_submit) {
            self.act(Action::PatchPod(Patch::annotations(&head.meta, json!({MAY_SUBMIT: "true"}))));
        }
        let why = pod
            .filter(|pod| pod.is_live())
            .and_then(|it| it.problem.as_ref().or(it.delay.as_ref()));
        let message = match (why, &run.submitter) {
            (Some(why), _) => why.clone(),
            (None, Some(Submitter { ended_at: Some(_), message, .. })) => {
                format!("{message} Another submitter is to follow.")
            }
            (None, Some(Submitter { pod, .. })) => format!("Pod {pod} is submitting the job."),
            (None, None) => format!("Submitting the job to cluster {}.", run.cluster),
        };
        self.wait_for(Reason::Submitting, message);
    }

    fn replace_submitter(&mut self, run: &Run, last: &Submitter) {
        let limit = match run.mode {
            SubmissionMode::K8sJobMode => self.spec.submitter_config.as_ref(),
            _ => None,
        };
        let limit = limit.and_then(|config| config.backoff_limit).unwrap_or(DEFAULT_BACKOFF_LIMIT);
        let is_pod = run.mode == SubmissionMode::K8sJobMode;
        let is_spent = last.failures > if is_pod { limit.max(0).unsigned_abs() } else { 0 };
        let is_wanted = match self.fresh_answer() {
            // Another run of that command must be counted, so it takes a new attempt.
            Some(Answer::Absent { .. }) if last.may_have_run && last.failures == 0 => {
                let message = last.message.clone();
                let reason = Reason::Disrupted.to_string();
                return self.disrupt_attempt(Ending { reason, message, ..Ending::default() });
            }
            Some(Answer::Absent { .. }) if is_spent || last.may_have_run => {
                let pod = self.submitter_pod(run);
                let exit = pod.and_then(|pod| exit_of(run, pod));
                let ending = Ending {
                    exit_code: exit.as_ref().map(|exit| exit.code),
                    output: exit.map(|exit| exit.output).unwrap_or_default(),
                    pod: Some(last.pod.clone()),
                    ..Ending::of_submission(last.message.clone())
                };
                return self.fail_attempt(Reason::SubmissionFailed, ending);
            }
            Some(Answer::Absent { .. }) => true,
            // The next one only follows the log, which a command of the user's would not.
            Some(Answer::Found(job)) => {
                !job.state.has_ended() && !is_spent && !self.spec.has_own_submitter()
            }
            _ => false,
        };
        let delay = backoff(FIRST_DELAY, MAX_DELAY, last.number);
        if is_wanted && is_pod && self.is_due(last.ended_at.unwrap_or_default().plus(delay)) {
            // An ended pod whose sidecars run on would still use the submitter's quota.
            match self.children.submitters.iter().find(|pod| !pod.is_terminal) {
                Some(pod) => self.delete_submitter(pod),
                None => self.create_submitter(run),
            }
        }
    }

    /// The pod is asked for only by the plan that records its name, so it is never made twice.
    fn create_submitter(&mut self, run: &Run) {
        let cluster = self.cluster().and_then(|cluster| ParsedCluster::read(&cluster.object));
        let has_room = self.fits_grant(|role| role == SUBMITTER_ROLE);
        let Some(cluster) = cluster.filter(|_| has_room) else { return };
        let last = run.submitter.clone().unwrap_or_default();
        let number = last.number.saturating_add(1);
        let seed = json!([self.job.meta.uid, run.since, run.number, number]);
        let pod = format!("{}-submitter-{}", self.job.key.name, suffix(&seed));
        self.act(JobAction::CreateSubmitter(self.submission(run).pod(&cluster, &pod)));
        let new = Submitter {
            pod,
            number,
            failures: last.failures,
            since: self.now,
            ..Submitter::default()
        };
        self.edit_run(|run| run.submitter = Some(new));
    }

    /// The pod that the attempt's latest submitter runs in.
    pub(super) fn submitter_pod(&self, run: &Run) -> Option<&'a PodView> {
        let name = &run.submitter.as_ref()?.pod;
        let heads = self.pods().filter(|pod| run.head.iter().any(|head| head.uid == pod.meta.uid));
        self.children.submitters.iter().chain(heads).find(|pod| pod.meta.name == *name)
    }

    pub(super) fn delete_submitter(&mut self, pod: &PodView) {
        match pod.meta.deleting {
            true => self.abandon_if_stuck(pod),
            false => self.act(JobAction::DeleteSubmitter(pod.meta.clone())),
        }
    }
}

/// How the submitter in this pod has ended, if it has.
pub(super) fn exit_of(run: &Run, pod: &PodView) -> Option<Exit> {
    match run.mode {
        SubmissionMode::SidecarMode => pod.sidecar_exit.as_deref().cloned(),
        // A pod can fail before its container has started.
        _ => pod
            .ended
            .map(|_| pod.exit.as_deref().cloned().unwrap_or(Exit { code: -1, ..Exit::default() })),
    }
}
