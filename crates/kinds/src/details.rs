//! A job with its timeline and attempts, in one form for every kind.

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde_json::json;
use slipway_messages::cause::Cause;
use slipway_messages::rest::Job;
use slipway_messages::run_time::RunTime;
use slipway_resources::lifecycle::{Attempt, Phase, Transition};
use slipway_resources::status::SET_ASIDE;

use crate::descriptor::Properties;

/// What `slipway describe` shows of a job, from its object or from history.
#[derive(Default)]
pub struct JobDetails {
    pub job: Job,
    pub timeline: Vec<Transition>,
    pub attempts: Vec<Attempt>,
    pub warnings: Vec<String>,
}

impl JobDetails {
    pub(crate) fn from_metadata(kind: Properties, object: &DynamicObject) -> Self {
        let job = Job {
            uid: object.uid().unwrap_or_default(),
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            api_version: kind.api_version.to_owned(),
            kind: kind.kind.to_owned(),
            labels: object.labels().clone(),
            created_at: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            ..Job::default()
        };
        Self { job, ..Self::default() }
    }

    pub(crate) fn set_phase(&mut self, phase: Phase, reason: &str, message: &str) {
        self.job.phase = phase;
        reason.clone_into(&mut self.job.reason);
        message.clone_into(&mut self.job.message);
    }

    /// If the reconciler cannot read the object, the condition that says so replaces the reason.
    pub(crate) fn show_set_aside_condition(&mut self, object: &DynamicObject) {
        let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
        if let Some(condition) = conditions.find(|it| it["type"] == SET_ASIDE) {
            let message = condition["message"].as_str().unwrap_or_default();
            self.set_phase(self.job.phase, SET_ASIDE, message);
        }
    }

    pub(crate) fn run_seconds(&self, now: Timestamp) -> Option<f64> {
        let Job { phase, started_at, finished_at, .. } = self.job;
        if self.timeline.is_empty() {
            // Another operator runs the job, and records only its start and its end.
            let end = finished_at.or((phase == Phase::Running).then_some(now))?;
            return Some(end.duration_since(started_at?).as_secs_f64().max(0.0));
        }
        let seconds = RunTime::of(&self.timeline).seconds_at(now);
        // A resumed job has no start time until it has pods again.
        (started_at.is_some() || seconds > 0.0).then_some(seconds)
    }

    pub fn likely_cause(&self) -> Option<Cause> {
        let Job { phase, reason, message, cause, .. } = &self.job;
        cause.clone().or_else(|| Cause::of(*phase, reason, message, &self.timeline, &self.attempts))
    }
}

/// The object's status, or only its conditions if the rest cannot be parsed.
pub(crate) fn parse_status<S: DeserializeOwned + Default>(object: &DynamicObject) -> S {
    let status = &object.data["status"];
    let conditions = |_| S::deserialize(json!({"conditions": status["conditions"]}));
    S::deserialize(status).or_else(conditions).unwrap_or_default()
}
