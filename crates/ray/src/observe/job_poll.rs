//! What Ray's dashboard says of a job.

use jiff::Timestamp;
use slipway_resources::ray::{RayJobState, Run, SubmissionMode};

/// The result of one poll, with what it was asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct JobPoll {
    pub job_uid: String,
    /// With `id`, it identifies the attempt.
    pub run_since: Timestamp,
    pub id: String,
    /// The record's `inquiry` when the poll began.
    pub inquiry: u32,
    pub head_uid: String,
    pub head_restarts: i32,
    pub answer: Answer,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// The poll failed, for this reason.
    Unreachable(String),
    /// The start of Ray with this name has no such job.
    Absent {
        session: String,
    },
    /// Ray refused Slipway's submission, with this message.
    Refused(String),
    Found(Box<RayJobDetails>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct RayJobDetails {
    pub state: RayJobState,
    /// The RayJob that submitted it, if its metadata says.
    pub job_uid: Option<String>,
    pub submitted_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub exit_code: Option<i32>,
    /// Such as `RUNTIME_ENV_SETUP_FAILURE`.
    pub error_type: String,
    /// The end of what the entrypoint printed, once the job has ended.
    pub output: String,
    /// It is judged only once the job has failed.
    pub nodes: NodeLiveness,
}

/// What the nodes of a cluster's workers have shown since a failure.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NodeLiveness {
    #[default]
    Alive,
    /// This node's next heartbeat is still to come.
    Awaited(String),
    /// This node has missed a heartbeat, so it was down or cut off.
    Missed(String),
}

impl JobPoll {
    pub fn is_about(&self, job_uid: &str, run: &Run) -> bool {
        self.job_uid == job_uid && self.run_since == run.since && self.id == run.id
    }

    /// The job, if it has ended. No later poll can say otherwise.
    pub fn ended_job(&self) -> Option<&RayJobDetails> {
        match &self.answer {
            Answer::Found(job) if job.state.has_ended() => Some(job),
            _ => None,
        }
    }
}

/// Whether the poller submits the attempt to a start of Ray that does not have it.
pub fn is_to_be_submitted(run: &Run, session: &str) -> bool {
    run.mode == SubmissionMode::HttpMode
        && run.head.as_ref().is_some_and(|head| head.session == session)
        && run.submitted_at.is_none()
        && run.stop.is_none()
}

/// Whether a job that Ray has under the attempt's id can be the attempt, and not someone else's.
pub fn may_be_submitted(run: &Run) -> bool {
    run.head.is_some() || run.is_adopted || run.mode == SubmissionMode::InteractiveMode
}
