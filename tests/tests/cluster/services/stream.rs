//! Server-sent events.

use slipway_messages::event::Event;
use slipway_tests::{Signal, eventually};

use super::rig::{LIFE, Rig, names, then};

/// An open stream.
pub struct Events {
    reply: reqwest::Response,
    unread: String,
    last_id: String,
}

impl Events {
    pub async fn open(request: reqwest::RequestBuilder) -> Self {
        let reply = request.send().await.unwrap().error_for_status().unwrap();
        assert_eq!(reply.headers()["content-type"], "text/event-stream");
        Self { reply, unread: String::new(), last_id: String::new() }
    }

    async fn next(&mut self) -> Option<Event> {
        loop {
            while let Some(end) = self.unread.find('\n') {
                let line: String = self.unread.drain(..=end).collect();
                match line.trim_end().split_once(": ") {
                    Some(("id", id)) => self.last_id = id.to_owned(),
                    Some(("data", data)) => return Some(serde_json::from_str(data).unwrap()),
                    _ => {}
                }
            }
            let chunk = eventually("the stream to go on", async || Ok(self.reply.chunk().await));
            let chunk = chunk.await.unwrap()?;
            self.unread += str::from_utf8(&chunk).unwrap();
        }
    }

    pub async fn rest(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}

#[tokio::test]
async fn a_stream_resumes_where_a_stopped_server_left_it() {
    let mut rig = Rig::start().await;
    let token = rig.cluster.access.token.clone();
    rig.store(&rig.job("a", &LIFE)).await;
    rig.published(3).await;

    let mut live = Events::open(rig.request(&token, "events?name=a")).await;
    let job = rig.job("a", &LIFE[..1]);
    rig.store(&rig.job("filtered-out", &LIFE)).await;
    rig.publish(&job).await;
    assert_eq!(live.next().await.unwrap().data.uid, job.object.uid);

    assert!(rig.server.stop(Signal::TERM).await.success());
    assert_eq!(live.rest().await, []);
    let running = then(&job, &LIFE[1..2]);
    rig.store(&running).await;
    rig.server = rig.cluster.serve("server", &[]).await;

    let resume = rig.request(&token, "events?name=a").header("Last-Event-ID", &live.last_id);
    let mut resumed = Events::open(resume).await;
    assert_eq!(resumed.next().await.unwrap().name(), "running");
    rig.publish(&then(&running, &LIFE[2..])).await;
    assert_eq!(resumed.next().await.unwrap().name(), "succeeded");

    let replay = format!("events?uid={}&cursor=0&follow=false", job.object.uid);
    let replayed = Events::open(rig.request(&token, &replay)).await.rest().await;
    assert_eq!(names(&replayed), ["created", "running", "succeeded"]);
    assert_eq!(rig.ask(&token, "events?cursor=999").await.0, 410);
}
