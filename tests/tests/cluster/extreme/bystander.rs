//! Another tenant, with ordinary work of each kind.

use std::collections::BTreeMap;

use anyhow::Context;
use async_nats::jetstream::{self, consumer::pull};
use futures::StreamExt;
use serde_json::json;
use slipway_client::{Event, Phase, Server};
use slipway_messages::event::STREAM;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::bento::request;
use slipway_tests::ray::{Behaviour, LiveService, StandIn, has_events, manifest};
use slipway_tests::{Cluster, JobManifest, eventually};

/// In a variable of each of its jobs.
pub const CANARY: &str = "canary-of-the-bystander";
const LARGEST_MESSAGE: usize = 512 * 1024;

pub struct Bystander<'a> {
    plain: &'a Cluster,
    queued: Cluster,
    _ray: StandIn,
    /// Of all its work so far.
    uids: Vec<String>,
}

impl<'a> Bystander<'a> {
    pub async fn move_in(plain: &'a Cluster) -> Self {
        let queued = Cluster::join(plain.access.clone()).await;
        // The only Nodes are mutated ones, which are cordoned, so a check would rightly find no room.
        let queue = json!({
            "apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "bystander"},
            "spec": {"namespaces": [queued.namespace], "quota": {"pods": 1}, "checkNodes": false},
        });
        plain.apply(&queue.to_string()).await;
        Self { plain, queued, _ray: StandIn::start(plain), uids: Vec::new() }
    }

    /// New work of each kind runs its course, and history has every step.
    pub async fn works(&mut self) {
        let (plain, name) = (self.plain, &format!("work-{}", self.uids.len()));
        let train = async |cluster, group, framework, role, events| {
            let job = JobManifest::new(group, framework, name).role(role, 1, "Never", "true");
            let variables = json!([{"name": "TOKEN", "value": CANARY}]);
            let job = job.pod(role, |pod| pod["containers"][0]["env"] = variables);
            let job = job.create(cluster).await;
            job.reaches(Phase::Succeeded).await;
            has_events(cluster, &job.uid, events).await;
            job.uid
        };
        let serve = async {
            let service = LiveService::create(plain, manifest(name, Behaviour::Healthy)).await;
            service.serves().await;
            let uid = service.uid().await;
            has_events(plain, &uid, "created running").await;
            uid
        };
        // With no registry here, a build can end only by a refusal of its image's address.
        let build = async {
            let spec = json!({"bentoTag": "a:v1", "image": "127.0.0.2:1/a:v1"});
            plain.apply(&request(name, spec).to_string()).await;
            let request = plain.ended_build(name).await;
            let uid = request["metadata"]["uid"].as_str().unwrap().to_owned();
            has_events(plain, &uid, "created running failed").await;
            uid
        };
        let (at_once, in_turn) =
            ("created running succeeded", "created queued admitted running succeeded");
        let uids = tokio::join!(
            train(plain, Group::Kubeflow, Framework::Jax, "Worker", at_once),
            train(plain, Group::KubeDl, Framework::PyTorch, "Master", at_once),
            train(&self.queued, Group::Kubeflow, Framework::Jax, "Worker", in_turn),
            serve,
            build,
        );
        self.uids.extend(<[String; 5]>::from(uids));
    }

    /// The public stream has all its events, as history does. No object's sequence has a gap there,
    /// and no message is past the limit.
    pub async fn the_stream_is_whole(&self, server: &Server) {
        let mut missing = BTreeMap::new();
        for uid in &self.uids {
            let events = server.job_events(uid).await.unwrap();
            missing.extend(events.into_iter().map(|event| (event.id.clone(), event)));
        }
        let jetstream =
            jetstream::new(async_nats::connect(self.plain.access.nats_urls()).await.unwrap());
        let stream = jetstream.get_stream(STREAM).await.unwrap();
        let consumer = stream.create_consumer(pull::OrderedConfig::default()).await.unwrap();
        let (mut messages, mut last) = (consumer.messages().await.unwrap(), BTreeMap::new());
        while let Some(awaited) = missing.keys().next() {
            let what = format!("the stream to go on to {awaited}");
            let next = async || Ok(messages.next().await.context("it has ended")??);
            let message = eventually(&what, next).await;
            let (subject, size) = (message.subject.as_str(), message.payload.len());
            assert!(size < LARGEST_MESSAGE, "{subject} has {size} bytes");
            if subject.starts_with("slipway.events.") {
                let event: Event = serde_json::from_slice(&message.payload).unwrap();
                let last = last.entry(event.data.uid.clone()).or_insert(0);
                assert!(event.data.sequence <= *last + 1, "a gap after {last}: {subject}");
                *last = event.data.sequence.max(*last);
                assert!(
                    missing.remove(&event.id).is_none_or(|stored| stored == event),
                    "{subject}"
                );
            }
        }
    }
}
