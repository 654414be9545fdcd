//! Making an event of the outbox one that NATS will take, whatever its row holds.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_messages::Message;
use slipway_messages::bounds::{TRUNCATED, fit_map};
use slipway_messages::event::Event;
use slipway_messages::queues::{BUDGET_SUBJECTS, USAGE_SUBJECTS};
use slipway_resources::text::head;
use slipway_runtime::bus::Outgoing;
use slipway_store::OutboxEvent;

/// NATS closes a connection that sends a line of over 4 KiB.
const MAX_SUBJECT_BYTES: usize = 2048;
/// The bytes that each field of `data` keeps, in the order in which they are tried.
const CUTS: [usize; 2] = [16 << 10, 1 << 10];

pub enum Fit {
    Whole(Outgoing),
    /// Fields of its `data` are cut short, and a label names them.
    Cut(Outgoing),
    /// Why it can never be sent.
    Unfit(&'static str),
}

/// `room` is for the id and the payload together.
pub fn fit(OutboxEvent { id, subject, payload, .. }: OutboxEvent, room: usize) -> Fit {
    if !is_public(&subject) {
        return Fit::Unfit("its subject is not one of the stream's");
    }
    if id.is_empty() || id.contains(char::is_control) {
        return Fit::Unfit("its id cannot be a header");
    }
    if serde_json::from_str::<IgnoredAny>(&payload).is_err() {
        return Fit::Unfit("it is not JSON");
    }
    let room = room.saturating_sub(id.len());
    if payload.len() <= room {
        return Fit::Whole(Outgoing { id, subject, payload: payload.into() });
    }
    match cut(&payload, room) {
        Some(payload) => Fit::Cut(Outgoing { id, subject, payload: payload.into() }),
        None => Fit::Unfit("it is too large even when it is cut"),
    }
}

fn is_public(subject: &str) -> bool {
    let is_token = |token: &str| {
        !token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic() && !b"*>".contains(&it))
    };
    let mut families = [Event::SUBJECTS, BUDGET_SUBJECTS, USAGE_SUBJECTS].into_iter();
    subject.len() <= MAX_SUBJECT_BYTES
        && subject.split('.').all(is_token)
        && families.any(|family| subject.starts_with(family.trim_end_matches('>')))
}

fn cut(payload: &str, room: usize) -> Option<String> {
    let whole: Value = serde_json::from_str(payload).ok()?;
    CUTS.into_iter().find_map(|bytes| {
        let mut event = whole.clone();
        let data = event.get_mut("data")?.as_object_mut()?;
        let fields = data.iter_mut().filter_map(|(name, it)| shrink(it, bytes).then_some(&**name));
        let mark = Vec::from_iter(fields).join(".");
        let labels = data.entry("labels").or_insert_with(|| Value::Object(Default::default()));
        labels.as_object_mut()?.insert(TRUNCATED.to_owned(), mark.into());
        Some(event.to_string()).filter(|text| text.len() <= room)
    })
}

/// Returns whether anything went.
fn shrink(field: &mut Value, bytes: usize) -> bool {
    match field {
        Value::String(text) if text.len() > bytes => {
            *text = head(text, bytes);
            true
        }
        Value::Object(map) => {
            let mut kept = BTreeMap::from_iter(std::mem::take(map));
            let is_cut = fit_map(&mut kept, bytes);
            map.extend(kept);
            is_cut
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    const SUBJECT: &str = "slipway.usage.v1.team";

    fn fitted(id: &str, subject: &str, payload: impl ToString, room: usize) -> Fit {
        let (id, subject, payload) = (id.into(), subject.into(), payload.to_string());
        fit(OutboxEvent { cursor: 1, id, subject, payload }, room)
    }

    #[test]
    fn a_large_event_keeps_its_place_and_what_is_short() {
        let mut labels = Map::from_iter((0..9000).map(|n| (format!("{n:0>99}"), json!("v"))));
        labels.insert("team".into(), json!("red"));
        let resources = json!({"cpu": "1", "x".repeat(50_000): "1"});
        let data = json!({"sequence": 7, "labels": labels, "resources": resources, "message": "é".repeat(9000)});
        for room in [500_000, 4000] {
            let Fit::Cut(sent) = fitted("a", SUBJECT, json!({"id": "a", "data": data}), room)
            else {
                panic!("it is not cut to {room}")
            };
            assert!(sent.payload.len() < room);
            let data = &serde_json::from_slice::<Value>(&sent.payload).unwrap()["data"];
            let kept = [
                &data["labels"][TRUNCATED],
                &data["sequence"],
                &data["labels"]["team"],
                &data["resources"],
            ];
            assert_eq!(json!(kept), json!(["labels.message.resources", 7, "red", {"cpu": "1"}]));
        }
    }

    #[test]
    fn what_nats_or_a_consumer_would_choke_on_is_unfit() {
        assert!(matches!(fitted("a", SUBJECT, "{ }", 4), Fit::Whole(it) if it.payload == "{ }"));
        let long = format!("{SUBJECT}{}", "a".repeat(5000));
        for (id, subject, payload) in [
            ("a", "slipway.internal.decision.a", "{}"),
            ("a", "slipway.usage.v1.", "{}"),
            ("a", "slipway.usage.v1.a b", "{}"),
            ("a", "slipway.usage.v1.*", "{}"),
            ("a", &long, "{}"),
            ("a\r\n", SUBJECT, "{}"),
            ("a", SUBJECT, "{"),
            ("a", SUBJECT, &json!({"id": long, "data": {}}).to_string()),
        ] {
            assert!(matches!(fitted(id, subject, payload, 1000), Fit::Unfit(_)), "{id} {subject}");
        }
    }
}
