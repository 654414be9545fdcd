//! An object that cannot be read is left as it is, but for one condition that says so.

use jiff::Timestamp;
use kube::core::ApiResource;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_resources::status::SET_ASIDE;

use crate::api::ApiError;
use crate::events::{KubeEvent, Recorder};
use crate::object::{Key, Meta, RawObject};

const REASON: &str = "Unreadable";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Value>,
}

impl Recorder {
    /// Puts the condition on an unreadable object, and takes it off one that has been mended.
    /// Returns whether the pass ends here. `is_marked` says that the cached object has the condition.
    pub async fn set_aside(
        &self,
        resource: &ApiResource,
        key: &Key,
        object: &Meta,
        is_marked: bool,
    ) -> Result<bool, ApiError> {
        if object.unreadable.is_none() && !is_marked {
            return Ok(false);
        }
        let objects = self.kube.objects(resource, &key.namespace);
        // The view may have no status at all, and every other condition must stay.
        let found = objects.get::<RawObject<IgnoredAny, Status>>(&object.name).await?;
        let Some(found) = found.filter(|it| it.meta().version == object.version) else {
            return Ok(true);
        };
        let message = object.unreadable.as_ref().map(|why| {
            format!(
                "Slipway leaves this object and its pods as they are until it can be read: {why}"
            )
        });
        let Some(conditions) = marked(found.status.conditions, message.as_deref()) else {
            return Ok(true);
        };
        match objects.merge_status(object, json!({"conditions": conditions})).await {
            // The watch will bring the change that was in the way.
            Err(error) if error.is_conflict() || error.is_not_found() => Ok(true),
            written => {
                // Even if the write failed, since the Event is then all that says so.
                message.into_iter().for_each(|it| {
                    self.record(resource, key, object, KubeEvent::warning(SET_ASIDE, it));
                });
                written.map(|()| true)
            }
        }
    }
}

/// The conditions with ours as `message` has it, unless that is how they are.
fn marked(mut conditions: Vec<Value>, message: Option<&str>) -> Option<Vec<Value>> {
    let ours = conditions.iter().find(|it| it["type"] == SET_ASIDE);
    if ours.map(|it| it["message"].as_str().unwrap_or_default()) == message {
        return None;
    }
    conditions.retain(|it| it["type"] != SET_ASIDE);
    // First, since upstream's clients take the last condition for the state.
    conditions.splice(
        ..0,
        message.map(|message| {
            json!({
                "type": SET_ASIDE, "status": "True", "reason": REASON, "message": message,
                "lastTransitionTime": format!("{:.0}", Timestamp::now()),
            })
        }),
    );
    Some(conditions)
}
