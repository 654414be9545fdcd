//! What a waiter needs to know of work of any kind.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_messages::output::MayHoldOutput;
use slipway_resources::after::AFTER;
use slipway_resources::bento;
use slipway_resources::lifecycle::Phase;
use slipway_resources::text::head;

use crate::{Key, Meta, RawObject, View};

/// Each link of a failed chain quotes the one before.
const MAX_CAUSE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    Succeeded,
    /// With the cause.
    Failed(String),
}

impl Ending {
    pub fn of(phase: Phase, reason: &str, message: &str) -> Option<Self> {
        let cause = || {
            head(&format!("({reason}). {}", message.to_owned().without_output()), MAX_CAUSE_BYTES)
        };
        match phase {
            Phase::Succeeded => Some(Self::Succeeded),
            Phase::Failed => Some(Self::Failed(cause().trim_end().to_owned())),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct WorkView {
    pub meta: Meta,
    pub ending: Option<Ending>,
    /// Its own annotation, while it waits for that.
    pub waits_for: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    slipway: Option<Record>,
    conditions: Option<Vec<Condition>>,
    job_deployment_status: String,
    job_status: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    phase: Phase,
    reason: String,
    message: String,
    /// Only a build has one.
    revision: Option<String>,
    waits_for_predecessor: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    type_: String,
    status: String,
    reason: String,
    observed_generation: Option<i64>,
}

impl Status {
    /// For work that another controller runs. Its messages may quote output, and are left out.
    fn upstream_ending(&self, generation: Option<i64>) -> Option<Ending> {
        match (&*self.job_deployment_status, &*self.job_status) {
            ("Complete", "SUCCEEDED") => return Some(Ending::Succeeded),
            ("Complete", state) | (state @ ("Failed" | "ValidationFailed"), _) => {
                return Ending::of(Phase::Failed, state, "");
            }
            _ => {}
        }
        self.conditions.iter().flatten().find_map(|it| {
            let is_current =
                it.observed_generation.is_none() || it.observed_generation == generation;
            let phase = match (&*it.type_, &*it.status) {
                ("Succeeded" | "Complete", "True") => Phase::Succeeded,
                ("Failed", "True") => Phase::Failed,
                // yatai-image-builder says `False` while it builds, too.
                ("BentoAvailable", "True") if is_current => Phase::Succeeded,
                _ => return None,
            };
            Ending::of(phase, &it.reason, "")
        })
    }
}

impl View for WorkView {
    type Spec = IgnoredAny;
    type Status = Status;

    fn read(raw: RawObject<IgnoredAny, Status>) -> Option<(Key, Self)> {
        let (meta, generation) = (raw.meta(), raw.metadata.generation);
        let by_upstream = || raw.status.upstream_ending(generation);
        let (ending, waits) = match &raw.status.slipway {
            _ if meta.unreadable.is_some() => (None, false),
            None => (by_upstream(), raw.status.conditions.is_none()),
            // An edit has started the build again.
            Some(Record { revision: Some(revision), .. })
                if *revision
                    != bento::revision(
                        generation.unwrap_or_default(),
                        &json!(raw.metadata.annotations),
                    ) =>
            {
                (None, true)
            }
            Some(Record { phase, reason, message, waits_for_predecessor, .. }) => {
                (Ending::of(*phase, reason, message).or_else(by_upstream), *waits_for_predecessor)
            }
        };
        let waits_for = raw.annotation(AFTER).filter(|_| waits && ending.is_none());
        let waits_for = waits_for.map(|text| head(text, 400));
        Some((raw.key(&meta.name), Self { meta, ending, waits_for }))
    }

    crate::meta_field!();
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn ending(status: Value) -> Option<Ending> {
        let object = json!({"metadata": {"name": "a", "generation": 2}, "status": status});
        WorkView::read(serde_json::from_value(object).unwrap()).unwrap().1.ending
    }

    #[test]
    fn a_build_has_ended_only_if_its_latest_edit_has() {
        let record = |generation| {
            let revision = bento::revision(generation, &Value::Null);
            json!({"slipway": {"phase": "Succeeded", "revision": revision}})
        };
        assert_eq!((ending(record(1)), ending(record(2))), (None, Some(Ending::Succeeded)));
    }

    #[test]
    fn work_that_another_controller_runs_ends_by_its_own_fields() {
        let condition = |type_, status| json!({"conditions": [{"type": type_, "status": status, "reason": "R", "message": "output"}]});
        assert_eq!(ending(condition("Complete", "True")), Some(Ending::Succeeded));
        assert_eq!(ending(condition("Failed", "True")), Some(Ending::Failed("(R).".into())));
        assert_eq!(ending(condition("Succeeded", "False")), None);
        assert_eq!(ending(condition("BentoAvailable", "False")), None);
        let stopped = json!({"jobDeploymentStatus": "Complete", "jobStatus": "STOPPED"});
        assert_eq!(ending(stopped), Some(Ending::Failed("(STOPPED).".into())));
    }
}
