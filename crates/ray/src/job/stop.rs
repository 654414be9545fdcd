//! Stops an attempt for a suspension, a lost grant, a deadline or a deletion. Ray is asked first, so
//! a job that has just finished keeps its outcome and is not run again.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::{EventName, Outcome, Phase};
use slipway_resources::ray::{RayJobState, Stop, StopCause};
use slipway_resources::time::Saturating;

use super::JobPlanner;
use super::attempt::Ending;
use super::status::Reason;
use super::submitter::SUBMISSION_LIMIT;
use crate::observe::{Answer, may_be_submitted};

/// How long Ray has to confirm a stop, where there is another way to ensure it.
const STOP_LIMIT: SignedDuration = SignedDuration::from_secs(30);

impl JobPlanner<'_> {
    pub(super) fn follow_suspension(&mut self) {
        let phase = self.record.phase;
        let is_wanted = self.job.spec["suspend"] == true;
        if is_wanted && phase != Phase::Suspended && !phase.is_finished() {
            let message = "The job is suspended.";
            self.transition(EventName::Suspended, Phase::Suspended, Reason::Suspended, message);
            self.record.backoff = None;
        } else if !is_wanted && phase == Phase::Suspended {
            let message = "The job was resumed.";
            let phase =
                if self.record.waits_for_predecessor { Phase::Pending } else { Phase::Starting };
            self.transition(EventName::Resumed, phase, Reason::Resumed, message);
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        let seconds = self.spec.active_deadline_seconds.filter(|seconds| *seconds > 0)?;
        Some(
            self.plan.status.start_time.as_ref()?.0.plus(SignedDuration::from_secs(seconds.into())),
        )
    }

    pub(super) fn stop_if_due(&mut self) {
        match self.record.phase {
            phase if phase.is_finished() => return,
            Phase::Suspended => return self.request_stop(StopCause::Suspended),
            Phase::Queued => return self.request_stop(StopCause::Requeued),
            _ => {}
        }
        if self.deadline().is_some_and(|deadline| self.is_due(deadline)) {
            match self.run() {
                Some(_) => self.request_stop(StopCause::DeadlineExceeded),
                None => self.fail_for_deadline(),
            }
        }
        let unsubmitted = self.run().filter(|run| run.head.is_none() && run.submitted_at.is_none());
        let limit = self.spec.pre_running_deadline_seconds.filter(|seconds| *seconds > 0);
        let due = unsubmitted.zip(limit);
        let due = due.map(|(run, limit)| run.since.plus(SignedDuration::from_secs(limit.into())));
        if due.is_some_and(|due| self.is_due(due)) {
            self.request_stop(StopCause::PreRunningDeadlineExceeded);
        }
    }

    pub(super) fn request_stop(&mut self, cause: StopCause) {
        if self.run().is_some_and(|run| run.stop.is_none()) {
            let stop = Stop { cause, since: self.now };
            self.edit_run(|run| run.stop = Some(stop));
            self.inquire();
        }
    }

    /// Ends a stopping attempt that Ray will not end: one that it never got, or does not stop.
    pub(super) fn follow_stop(&mut self) {
        let Some((run, stop)) = self.run().and_then(|run| Some((run.clone(), run.stop?))) else {
            return;
        };
        let has_head = self.pods().any(|pod| pod.is_head && pod.running);
        let may_run =
            run.head.is_some() || (may_be_submitted(&run) && has_head && !run.id.is_empty());
        let answer = self.fresh_answer();
        let is_absent = matches!(answer, Some(Answer::Absent { .. })) && !self.may_still_submit();
        if !may_run || is_absent {
            return self.end_stopped(Ending::default());
        }
        // Ray keeps the stop for a job that has not started, and applies it if the job ever does.
        let is_pending =
            matches!(answer, Some(Answer::Found(job)) if job.state == RayJobState::Pending);
        let has_ended = self.poll().is_some_and(|poll| poll.ended_job().is_some());
        let may_give_up = (!run.is_shared || is_pending || self.job.meta.deleting) && !has_ended;
        if may_give_up && self.is_due(stop.since.plus(STOP_LIMIT)) {
            self.edit_run(|run| run.is_unstopped = true);
            return self.end_stopped(Ending::default());
        }
        self.wait_for(
            Reason::Stopping,
            format!("Waiting for Ray to stop {} ({}).", run.id, stop.cause),
        );
    }

    pub(super) fn end_stopped(&mut self, ending: Ending) {
        let Some(run) = self.run() else { return };
        let stop = run.stop.map(|stop| stop.cause);
        let Some(cause) =
            stop.filter(|_| !self.job.meta.deleting).or(stop.and(Some(StopCause::JobDeleted)))
        else {
            self.end(Outcome::Stopped, Ending { reason: Reason::Stopped.to_string(), ..ending });
            let message = "Someone stopped the job in Ray.".to_owned();
            return self.finish(Phase::Failed, Reason::Stopped, message);
        };
        let ending = Ending { reason: cause.to_string(), ..ending };
        let waited_for = self.waited_for();
        match cause {
            StopCause::JobDeleted => self.end(Outcome::Stopped, ending),
            StopCause::Suspended | StopCause::Requeued => {
                self.end(Outcome::Stopped, ending);
                self.plan.status.start_time = None;
            }
            StopCause::DeadlineExceeded => {
                self.end(Outcome::Stopped, ending);
                self.fail_for_deadline();
            }
            StopCause::PreRunningDeadlineExceeded => {
                let limit = self.spec.pre_running_deadline_seconds.unwrap_or_default();
                let message =
                    format!("The job was not submitted within {limit} seconds.{waited_for}");
                self.fail_attempt(Reason::PreRunningDeadlineExceeded, Ending { message, ..ending });
            }
            StopCause::SubmissionFailed => {
                let message =
                    format!("The submitter ran for {SUBMISSION_LIMIT:#}, and submitted nothing.");
                self.fail_attempt(Reason::SubmissionFailed, Ending { message, ..ending });
            }
        }
    }

    fn fail_for_deadline(&mut self) {
        let failed = self.plan.status.failed.get_or_insert(0);
        *failed = failed.saturating_add(1);
        let limit = self.spec.active_deadline_seconds.unwrap_or_default();
        let message =
            format!("The job passed its deadline of {limit} seconds.{}", self.waited_for());
        self.finish(Phase::Failed, Reason::DeadlineExceeded, message);
    }

    /// What kept the attempt's cluster from being used, as a sentence to append.
    fn waited_for(&self) -> String {
        let reasons = [Reason::ClusterNotReady, Reason::ClusterNotFound, Reason::RequestRefused];
        let has_waited = reasons.iter().any(|reason| reason.to_string() == self.record.reason);
        if has_waited { format!(" {}", self.record.message) } else { String::new() }
    }
}
