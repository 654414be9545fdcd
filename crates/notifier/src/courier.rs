//! Delivers one Notification's events in order, each until its endpoint accepts it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::core::SelectorExt;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::json;
use slipway_messages::event::Event;
use slipway_reconcile::journal;
use slipway_resources::notification::{self, NotificationSpec, NotificationStatus};
use slipway_runtime::{Backoff, job_span};
use slipway_store::OutboxEvent;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use crate::Notifier;
use crate::endpoint::{Endpoint, Setback};

/// How many cursors one read covers.
const WINDOW: i64 = 1000;
/// Covers the events that NATS did not tell us about.
const LOOK_EVERY: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
const API_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Courier {
    notifier: Arc<Notifier>,
    object: DynamicObject,
    namespace: String,
    uid: String,
    status: NotificationStatus,
    /// What Kubernetes has.
    written: NotificationStatus,
}

impl Courier {
    pub fn new(notifier: Arc<Notifier>, object: DynamicObject) -> Self {
        let written = NotificationStatus::deserialize(&object.data["status"]).unwrap_or_default();
        let mut status = written.clone();
        let generation = object.metadata.generation.unwrap_or_default();
        // A restart goes on with the backoff. An edit may have mended the cause, so it does not.
        if status.observed_generation != generation {
            (status.observed_generation, status.failures) = (generation, 0);
            status.next_attempt_time = None;
        }
        let (namespace, uid) =
            (object.namespace().unwrap_or_default(), object.uid().unwrap_or_default());
        Self { notifier, object, namespace, uid, status, written }
    }

    pub async fn run(mut self) {
        let (spec, problems) = notification::read(&json!(self.object));
        if problems.has_errors() {
            self.note_error("Invalid", &problems.refusal());
            while !self.write_status().await {
                sleep(LOOK_EVERY).await;
            }
            return;
        }
        let mut backoff = Backoff::new(Duration::from_secs(1), LOOK_EVERY);
        loop {
            let Err(error) = self.follow(&spec).await;
            tracing::warn!(
                notification = self.object.name_any(),
                error = format!("{error:#}"),
                "trying again"
            );
            backoff.wait().await;
        }
    }

    /// Fails only while Postgres or Kubernetes is away.
    async fn follow(
        &mut self,
        spec: &NotificationSpec,
    ) -> anyhow::Result<std::convert::Infallible> {
        let (store, mut bell) = (self.notifier.store.clone(), self.notifier.bell(&self.namespace));
        let namespaces = Api::<Namespace>::all(self.notifier.kube.clone());
        let namespace = timeout(API_TIMEOUT, namespaces.get_metadata(&self.namespace)).await??;
        let namespace_uid = namespace.uid().context("the namespace has no UID")?;
        let created = self.object.creation_timestamp().map_or_else(Timestamp::now, |time| time.0);
        let labels = spec.labels().map_err(anyhow::Error::msg)?;
        let names = Vec::from_iter(spec.event_names().flatten().map(|name| name.as_str()));
        let is_chosen = |event: &Event| {
            (names.is_empty() || names.contains(&event.name()))
                && labels.matches(&event.data.labels)
        };
        loop {
            bell.mark_unchanged();
            // Read each time, so that it goes back with a database that is restored.
            let mut cursor = store.delivered(&self.uid, created).await?;
            let end = store.last_cursor().await?;
            while cursor < end {
                let through = end.min(cursor + WINDOW);
                let window = cursor + 1..=through;
                for stored in
                    store.events_of_namespace(&self.namespace, &namespace_uid, window).await?
                {
                    if let Some(event) =
                        serde_json::from_str(&stored.payload).ok().filter(is_chosen)
                    {
                        let span = job_span(&event.data.uid, "notify");
                        self.deliver(spec, &stored, &event).instrument(span).await;
                        store.mark_delivered(&self.uid, stored.cursor).await?;
                    }
                }
                store.mark_delivered(&self.uid, through).await?;
                cursor = through;
            }
            self.check_while_idle(spec).await;
            let _ = timeout(LOOK_EVERY, bell.changed()).await;
        }
    }

    /// Shows a missing Secret before the first event needs it.
    async fn check_while_idle(&mut self, spec: &NotificationSpec) {
        if self.status.state != "Ready" || self.status != self.written {
            match self.endpoint(spec).await {
                Ok(_) => self.note_ready(),
                Err(why)
                    if self.status.last_error.as_ref() == Some(&why)
                        && self.status.state == "Invalid" => {}
                Err(why) => self.note_error("Invalid", &why),
            }
            self.write_status().await;
        }
    }

    async fn deliver(&mut self, spec: &NotificationSpec, stored: &OutboxEvent, event: &Event) {
        loop {
            if let Some(Time(due)) = self.status.next_attempt_time {
                let pause = due.duration_since(Timestamp::now()).min(LONGEST_PAUSE);
                sleep(pause.try_into().unwrap_or_default()).await;
            }
            // Secrets are read each time, so that a rotated key takes effect at once.
            let outcome = match self.endpoint(spec).await {
                Ok(endpoint) => {
                    let sent = endpoint.post(
                        &self.notifier.http,
                        &self.namespace,
                        spec.format,
                        &stored.payload,
                        event,
                    );
                    sent.await.map_err(|setback| ("Retrying", setback))
                }
                Err(why) => Err(("Invalid", Setback { why, retry_after: None })),
            };
            let Err((state, Setback { why, retry_after })) = outcome else { break };
            self.notifier.failed.inc();
            self.status.failures = self.status.failures.saturating_add(1);
            self.note_error(state, &why);
            let pause = pause(self.status.failures, retry_after, fastrand::f64());
            self.status.next_attempt_time = Some(Time(Timestamp::now() + pause));
            self.write_status().await;
        }
        self.notifier.delivered.inc();
        self.status.delivered += 1;
        self.status.last_delivery_time = Some(Time(Timestamp::now()));
        self.note_ready();
        self.write_status().await;
    }

    async fn endpoint(&self, spec: &NotificationSpec) -> Result<Endpoint, String> {
        let secrets = Api::namespaced(self.notifier.kube.clone(), &self.namespace);
        let name = self.object.name_any();
        let found = timeout(API_TIMEOUT, Endpoint::of(spec, &name, &secrets)).await;
        found.unwrap_or_else(|_| Err("Kubernetes gave no answer about a Secret.".to_owned()))
    }

    fn note_ready(&mut self) {
        "Ready".clone_into(&mut self.status.state);
        (self.status.failures, self.status.next_attempt_time) = (0, None);
    }

    fn note_error(&mut self, state: &str, why: &str) {
        state.clone_into(&mut self.status.state);
        self.status.last_error = Some(journal::head(why, 1024));
        self.status.last_error_time = Some(Time(Timestamp::now()));
    }

    /// Says whether Kubernetes has the status. Delivery goes on if it has not.
    async fn write_status(&mut self) -> bool {
        if self.status != self.written {
            let (kube, resource) = (self.notifier.kube.clone(), notification::api_resource());
            let api = Api::<DynamicObject>::namespaced_with(kube, &self.namespace, &resource);
            let patch = Patch::Merge(json!({"metadata": {"uid": self.uid}, "status": self.status}));
            let (name, options) = (self.object.name_any(), PatchParams::default());
            match timeout(API_TIMEOUT, api.patch_status(&name, &options, &patch)).await {
                Ok(Ok(_)) => self.written = self.status.clone(),
                Ok(Err(error)) => {
                    tracing::warn!(notification = name, %error, "cannot write status")
                }
                Err(_) => tracing::warn!(notification = name, "cannot write status in time"),
            }
        }
        self.status == self.written
    }
}

/// From one or two seconds, doubling up to five minutes. `jitter` is from 0 to 1.
fn pause(failures: i32, asked: Option<SignedDuration>, jitter: f64) -> SignedDuration {
    let step = SignedDuration::from_secs(1 << failures.clamp(1, 20)).min(LONGEST_PAUSE);
    step.mul_f64(0.5 + jitter / 2.0).max(asked.unwrap_or_default().min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_no_endpoint_can_stretch_them_past_the_limit() {
        let seconds = |failures, asked: i64| {
            pause(failures, Some(SignedDuration::from_secs(asked)), 1.0).as_secs()
        };
        assert_eq!(
            [1, 2, 3, 9, i32::MAX].map(|failures| seconds(failures, 0)),
            [2, 4, 8, 300, 300]
        );
        assert_eq!([seconds(1, 30), seconds(1, i64::MAX)], [30, 300]);
    }
}
