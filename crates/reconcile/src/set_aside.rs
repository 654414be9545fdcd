//! An object that cannot be read is left as it is, but for one condition that says so.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_resources::status::SET_ASIDE;

use crate::api::{ApiError, Objects};
use crate::events::KubeEvent;
use crate::object::{Meta, RawObject};

const REASON: &str = "Unreadable";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Value>,
}

/// Sets the condition on an object that is unreadable for the reason `why`, or else removes it.
pub async fn update(
    api: &Objects<'_>,
    object: &Meta,
    why: Option<&str>,
    record: impl FnOnce(KubeEvent),
) -> Result<(), ApiError> {
    // The cached view may have no status at all, and every other condition must stay.
    let found = api.get::<RawObject<IgnoredAny, Status>>(&object.name).await?;
    let Some(found) = found.filter(|it| it.meta().version == object.version) else { return Ok(()) };
    let message = why.map(|why| {
        format!("Slipway leaves this object and its pods as they are until it can be read: {why}")
    });
    let Some(conditions) = marked(found.status.conditions, message.as_deref()) else {
        return Ok(());
    };
    let written = api.merge_status(object, json!({"conditions": conditions})).await;
    if written.as_ref().is_err_and(ApiError::is_stale) {
        // The watch will deliver the newer version.
        return Ok(());
    }
    // Also if the write failed, since the Event is then the only sign.
    if let Some(message) = message {
        record(KubeEvent::warning(SET_ASIDE, message));
    }
    written
}

/// The conditions with `SetAside` set to `message`, or removed. `None` if that changes nothing.
fn marked(mut conditions: Vec<Value>, message: Option<&str>) -> Option<Vec<Value>> {
    let ours = conditions.iter().find(|it| it["type"] == SET_ASIDE);
    if ours.map(|it| it["message"].as_str().unwrap_or_default()) == message {
        return None;
    }
    conditions.retain(|it| it["type"] != SET_ASIDE);
    // First, since upstream's clients take the last condition for the state.
    if let Some(message) = message {
        let condition = json!({
            "type": SET_ASIDE, "status": "True", "reason": REASON, "message": message,
            "lastTransitionTime": format!("{:.0}", Timestamp::now()),
        });
        conditions.insert(0, condition);
    }
    Some(conditions)
}
