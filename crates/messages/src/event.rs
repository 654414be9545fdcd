//! The public events: CloudEvents 1.0 in JSON.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_resources::failure::Failure;
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use utoipa::ToSchema;

use crate::{Message, token};

/// The JetStream stream that holds the public events.
pub const STREAM: &str = "SLIPWAY_EVENTS";

const TYPE_PREFIX: &str = "dev.slipway.job.";

/// One step in the life of a job of any kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Event {
    /// Always `1.0`.
    pub specversion: String,
    /// The same each time that this event is delivered: drop repeats by it.
    pub id: String,
    /// `/slipway/<cluster>`.
    pub source: String,
    /// `dev.slipway.job.<event>`.
    #[serde(rename = "type")]
    pub type_: String,
    /// `<namespace>/<kind>/<name>`.
    pub subject: String,
    pub time: Timestamp,
    /// Always `application/json`.
    pub datacontenttype: String,
    pub data: EventData,
}

/// The job, as it stood after the step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EventData {
    pub cluster: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub api_version: String,
    pub kind: String,
    /// Counts from 1 for each job, with no gaps: order by it.
    pub sequence: u32,
    pub phase: Phase,
    pub reason: String,
    pub message: String,
    pub queue: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// What all of the job's pods request together, as Kubernetes quantities.
    pub resources: BTreeMap<String, String>,
    /// How many steps just before this one were lost in a long outage. Absent if none were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missed_transitions: Option<u32>,
    /// On a training job's `restarting` and `failed`, if one replica is to blame.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// On a build's `succeeded`: the image's name with its digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

impl Event {
    pub fn new(id: String, name: EventName, time: Timestamp, data: EventData) -> Self {
        Self {
            specversion: "1.0".to_owned(),
            id,
            source: format!("/slipway/{}", token(&data.cluster)),
            type_: format!("{TYPE_PREFIX}{name}"),
            subject: format!("{}/{}/{}", data.namespace, data.kind, data.name),
            time,
            datacontenttype: "application/json".to_owned(),
            data,
        }
    }

    /// The end of the type, such as `succeeded`.
    pub fn name(&self) -> &str {
        self.type_.strip_prefix(TYPE_PREFIX).unwrap_or(&self.type_)
    }
}

/// The id of a transition's event. It includes the time, because numbers repeat after a status has
/// been erased and rebuilt.
pub fn transition_id(uid: &str, transition: &Transition) -> String {
    let Transition { number, event, time, .. } = transition;
    format!("{uid}-{number}-{event}-{}", time.as_millisecond())
}

/// The id of the event for an object's deletion.
pub fn deletion_id(uid: &str) -> String {
    format!("{uid}-{}", EventName::Deleted)
}

impl Message for Event {
    const SUBJECTS: &'static str = "slipway.events.v1.>";

    fn subject(&self) -> String {
        let EventData { namespace, kind, name, .. } = &self.data;
        let tokens = [namespace, &kind.to_ascii_lowercase(), name, self.name()].map(token);
        format!("slipway.events.v1.{}", tokens.join("."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_one_token_of_the_subject() {
        let data = EventData {
            namespace: "team-a".into(),
            kind: "PyTorchJob".into(),
            name: "bert.v2".into(),
            ..EventData::default()
        };
        let event = Event::new("id".into(), EventName::Running, Timestamp::UNIX_EPOCH, data);
        assert_eq!(Message::subject(&event), "slipway.events.v1.team-a.pytorchjob.bert_v2.running");
        assert_eq!(event.type_, "dev.slipway.job.running");
    }
}
