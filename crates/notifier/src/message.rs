//! An event as the body of a request, in the format that its Notification asks for.

use serde_json::json;
use slipway_messages::event::Event;
use slipway_messages::output::MayHoldOutput;
use slipway_messages::queues::{BudgetAlert, CloudEvent};
use slipway_reconcile::journal;
use slipway_resources::notification::Format;

const CLOUD_EVENT: &str = "application/cloudevents+json";
/// Escaped, it stays under Slack's limit of 3,000 characters for a section.
const MAX_MESSAGE_BYTES: usize = 500;

pub struct Message {
    /// The event's `id` and `subject`.
    pub id: String,
    pub subject: String,
    pub content_type: &'static str,
    pub body: String,
}

impl Message {
    /// `payload` is the event as it is stored.
    pub fn about_job(format: Format, stored: &Event, payload: String) -> Self {
        // An endpoint has no right to `pods/log`.
        let event = stored.clone().without_output();
        let job = &event.data;
        let (content_type, body) = match format {
            Format::CloudEvents if event == *stored => (CLOUD_EVENT, payload),
            Format::CloudEvents => (CLOUD_EVENT, json!(event).to_string()),
            Format::Slack => for_slack(
                &format!("{} {}/{}: {}", job.kind, job.namespace, job.name, event.name()),
                &job.message,
                &format!("{} · slipway describe -n {} {}", job.cluster, job.namespace, job.name),
            ),
        };
        Self { id: event.id, subject: event.subject, content_type, body }
    }

    pub fn about_budget(format: Format, event: CloudEvent<BudgetAlert>, payload: String) -> Self {
        let alert = &event.data;
        let (content_type, body) = match format {
            Format::CloudEvents => (CLOUD_EVENT, payload),
            Format::Slack => for_slack(
                &format!("Queue {}: {}", alert.queue, alert.name()),
                &alert.message(),
                &format!("slipway queues {}", alert.queue),
            ),
        };
        Self { id: event.id, subject: event.subject, content_type, body }
    }
}

/// The content type and the body for one of Slack's incoming webhooks. `message` is sent as plain
/// text, so that it cannot mention a user or make a link.
fn for_slack(title: &str, message: &str, hint: &str) -> (&'static str, String) {
    let section = |kind, text: &str| json!({"type": "section", "text": {"type": kind, "text": escaped(text)}});
    let mut blocks = vec![section("mrkdwn", &format!("*{title}*"))];
    blocks[0]["text"]["verbatim"] = true.into();
    if !message.trim().is_empty() {
        blocks.push(section("plain_text", &journal::head(message, MAX_MESSAGE_BYTES)));
    }
    blocks.push(
        json!({"type": "context", "elements": [{"type": "plain_text", "text": escaped(hint)}]}),
    );
    ("application/json", json!({"text": escaped(title), "blocks": blocks}).to_string())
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
        let body = Message::about_job(Format::Slack, &event, String::new()).body;
        assert_eq!(body.parse::<serde_json::Value>().unwrap()["blocks"][1]["text"], text);
    }
}
