//! An event as a message for one of Slack's incoming webhooks.

use serde_json::{Value, json};
use slipway_messages::event::Event;
use slipway_reconcile::journal;

/// Escaped, it stays under Slack's limit of 3,000 characters for a section.
const MAX_MESSAGE_BYTES: usize = 500;

/// The job's message is sent as plain text, so that it cannot mention a user or make a link.
pub fn for_slack(event: &Event) -> Value {
    let job = &event.data;
    let title = format!("{} {}/{}: {}", job.kind, job.namespace, job.name, event.name());
    let section = |kind, text: &str| json!({"type": "section", "text": {"type": kind, "text": escaped(text)}});
    let mut blocks = vec![section("mrkdwn", &format!("*{title}*"))];
    blocks[0]["text"]["verbatim"] = true.into();
    if !job.message.trim().is_empty() {
        blocks.push(section("plain_text", &journal::head(&job.message, MAX_MESSAGE_BYTES)));
    }
    let hint = format!("{} · slipway describe -n {} {}", job.cluster, job.namespace, job.name);
    blocks.push(
        json!({"type": "context", "elements": [{"type": "plain_text", "text": escaped(&hint)}]}),
    );
    json!({"text": escaped(&title), "blocks": blocks})
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use slipway_messages::event::EventData;
    use slipway_resources::lifecycle::EventName;

    use super::*;

    #[test]
    fn a_jobs_message_is_never_markup() {
        let data = EventData { message: "<!channel> *a* & b".into(), ..EventData::default() };
        let event = Event::new("id".into(), EventName::Failed, Default::default(), data);
        let text = json!({"type": "plain_text", "text": "&lt;!channel&gt; *a* &amp; b"});
        assert_eq!(for_slack(&event)["blocks"][1]["text"], text);
    }
}
