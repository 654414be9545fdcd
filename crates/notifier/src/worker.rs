//! Delivers one Notification's events in order, retrying each until it is accepted or set aside.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams};
use kube::core::{DynamicObject, PartialObjectMeta, SelectorExt};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::json;
use slipway_messages::event::Event;
use slipway_messages::queues::{BudgetAlert, CloudEvent};
use slipway_reconcile::{Key, journal};
use slipway_resources::json::Lenient;
use slipway_resources::notification::{
    self, BUDGET_SPENT, BUDGET_WARNING, NotificationSpec, NotificationStatus, STATUS_VERSION,
    SetAside,
};
use slipway_resources::time::backoff;
use slipway_runtime::{Backoff, job_span};
use tokio::time::{sleep, timeout};
use tracing::{Instrument, Span};

use crate::Notifier;
use crate::endpoint::{DeliveryError, Endpoint};
use crate::message::Message;
use crate::view::NotificationView;

const CURSORS_PER_READ: i64 = 1000;
/// Polling finds the events whose NATS message was missed.
const POLL_INTERVAL: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(2);
const MAX_BACKOFF: SignedDuration = SignedDuration::from_mins(5);
/// An event is set aside once the endpoint has rejected it this many times in a row.
const MAX_REJECTIONS: i32 = 4;
const API_TIMEOUT: Duration = Duration::from_secs(20);

/// By cursor: what to post, and the UID of the job that it is about.
type Due = BTreeMap<i64, (Message, Option<String>)>;

/// The values of `status.state`.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
enum State {
    Ready,
    Retrying,
    Invalid,
}

pub struct Worker {
    notifier: Arc<Notifier>,
    view: Arc<NotificationView>,
    status: NotificationStatus,
    /// The status as last read from or written to the API server.
    written: NotificationStatus,
}

impl Worker {
    pub fn new(notifier: Arc<Notifier>, view: Arc<NotificationView>) -> Self {
        let written = NotificationStatus::deserialize(&view.status).unwrap_or_default();
        let mut worker = Self { notifier, view, status: written.clone(), written };
        // The back-off survives a restart, but not an edit, which may have fixed the cause.
        let is_edited = worker.status.observed_generation != worker.view.generation;
        if is_edited || worker.is_in(State::Ready) {
            worker.clear_errors();
        }
        worker.status.version = STATUS_VERSION;
        worker.status.observed_generation = worker.view.generation;
        worker
    }

    pub async fn run(mut self) {
        let object = json!({"metadata": {"name": self.view.key.name}, "spec": self.view.spec});
        let (spec, problems) = notification::read(&object);
        if problems.has_errors() {
            self.record_error(State::Invalid, &problems.refusal());
            while !self.write_status().await {
                sleep(POLL_INTERVAL).await;
            }
            return;
        }
        let mut backoff = Backoff::new(Duration::from_secs(1), POLL_INTERVAL);
        loop {
            let Err(error) = self.follow(&spec).await;
            let error = format!("{error:#}");
            tracing::warn!(notification = %self.view.key, error, "trying again");
            backoff.wait().await;
        }
    }

    /// Delivers events for ever. Fails only if Postgres or the API server is unavailable.
    async fn follow(&mut self, spec: &NotificationSpec) -> anyhow::Result<Infallible> {
        let view = self.view.clone();
        let name = &view.key.namespace;
        let uid = &view.meta.uid;
        let store = self.notifier.store.clone();
        let mut new_events = self.notifier.new_events(name);
        let namespace_uid = self.namespace().await?.uid().context("the namespace has no UID")?;
        let labels = spec.labels().map_err(anyhow::Error::msg)?;
        let names = Vec::from_iter(spec.event_names().flatten());
        let is_selected = |event: &Event| {
            (names.is_empty() || names.contains(&event.name()))
                && labels.matches(&event.data.labels)
        };
        loop {
            new_events.mark_unchanged();
            // Read each time, so that the cursor follows a database restored from a backup.
            let mut cursor = store.delivered(uid, view.created).await?;
            let end = store.last_cursor().await?;
            while cursor < end {
                let window = cursor + 1..=end.min(cursor + CURSORS_PER_READ);
                let batch = store.events_of_namespace(name, &namespace_uid, window).await?;
                let mut due = self.budget_alerts(spec, &names, cursor + 1..=batch.through).await?;
                for stored in batch.events {
                    let event = serde_json::from_str(&stored.payload).ok();
                    if let Some(event) = event.filter(is_selected) {
                        let message = Message::about_job(spec.format, &event, stored.payload);
                        due.insert(stored.cursor, (message, Some(event.data.uid)));
                    }
                }
                for (cursor, (message, job)) in due {
                    let span = job.map_or_else(Span::none, |job| job_span(&job, "notify"));
                    self.deliver(spec, message).instrument(span).await;
                    store.mark_delivered(uid, cursor).await?;
                }
                store.mark_delivered(uid, batch.through).await?;
                cursor = batch.through;
            }
            self.check_while_idle(spec).await;
            let _ = timeout(POLL_INTERVAL, new_events.changed()).await;
        }
    }

    async fn namespace(&self) -> anyhow::Result<PartialObjectMeta<Namespace>> {
        let namespaces = Api::<Namespace>::all(self.notifier.kube.clone());
        Ok(timeout(API_TIMEOUT, namespaces.get_metadata(&self.view.key.namespace)).await??)
    }

    /// The budget events that have one of `names`, and whose queue now covers the namespace.
    async fn budget_alerts(
        &self,
        spec: &NotificationSpec,
        names: &[&str],
        cursors: RangeInclusive<i64>,
    ) -> anyhow::Result<Due> {
        let store = &self.notifier.store;
        let mut due = Due::new();
        if !names.iter().any(|name| [BUDGET_WARNING, BUDGET_SPENT].contains(name)) {
            return Ok(due);
        }
        let events = store.budget_events(cursors).await?;
        if events.is_empty() {
            return Ok(due);
        }
        let namespace = self.namespace().await?;
        let mut queues = store.queues().await?;
        queues.retain(|queue| queue.covers(&self.view.key.namespace, namespace.labels()));
        let is_selected = |CloudEvent { data, .. }: &CloudEvent<BudgetAlert>| {
            names.contains(&data.name()) && queues.iter().any(|queue| queue.name == data.queue)
        };
        for stored in events {
            if let Some(event) = serde_json::from_str(&stored.payload).ok().filter(is_selected) {
                let message = Message::about_budget(spec.format, event, stored.payload);
                due.insert(stored.cursor, (message, None));
            }
        }
        Ok(due)
    }

    /// Reports a missing Secret in the status before the first event needs it.
    async fn check_while_idle(&mut self, spec: &NotificationSpec) {
        if !self.is_in(State::Ready) || self.status != self.written {
            match self.endpoint(spec).await {
                Ok(_) => self.record_ready(),
                Err(message)
                    if self.status.last_error.as_ref() == Some(&message)
                        && self.is_in(State::Invalid) => {}
                Err(message) => self.record_error(State::Invalid, &message),
            }
            self.write_status().await;
        }
    }

    async fn deliver(&mut self, spec: &NotificationSpec, event: Message) {
        loop {
            if let Some(Time(due)) = self.status.next_attempt_time {
                let delay = due.duration_since(Timestamp::now()).min(MAX_BACKOFF);
                sleep(delay.try_into().unwrap_or_default()).await;
            }
            // Secrets are read each time, so that a rotated key takes effect at once.
            let outcome = match self.endpoint(spec).await {
                Ok(endpoint) => {
                    let clients = &self.notifier.http;
                    let namespace = &self.view.key.namespace;
                    let sent = endpoint.post(clients, namespace, &event);
                    sent.await.map_err(|error| (State::Retrying, error))
                }
                Err(message) => Err((State::Invalid, DeliveryError::from(message))),
            };
            let status = &mut self.status;
            let now = Timestamp::now();
            let Err((state, DeliveryError { message, retry_after, is_rejection })) = outcome else {
                self.notifier.delivered.inc();
                status.delivered = status.delivered.saturating_add(1);
                status.last_delivery_time = Some(Time(now));
                break;
            };
            status.refusals = if is_rejection { status.refusals.saturating_add(1) } else { 0 };
            if status.refusals >= MAX_REJECTIONS {
                let Message { id, subject, .. } = event;
                tracing::warn!(notification = %self.view.key, id, why = message, "setting an event aside");
                self.notifier.set_aside.inc();
                status.set_aside = status.set_aside.saturating_add(1);
                status.last_set_aside =
                    Some(SetAside { id, subject, error: message, time: Some(Time(now)) });
                break;
            }
            self.notifier.failed.inc();
            status.failures = status.failures.saturating_add(1);
            let delay = retry_delay(status.failures, retry_after, fastrand::f64());
            status.next_attempt_time = Some(Time(now + delay));
            self.record_error(state, &message);
            self.write_status().await;
        }
        self.record_ready();
        self.write_status().await;
    }

    async fn endpoint(&self, spec: &NotificationSpec) -> Result<Endpoint, String> {
        let secrets = Api::namespaced(self.notifier.kube.clone(), &self.view.key.namespace);
        let found = timeout(API_TIMEOUT, Endpoint::of(spec, &self.view.key.name, &secrets)).await;
        found.unwrap_or_else(|_| Err("Kubernetes gave no answer about a Secret.".to_owned()))
    }

    fn is_in(&self, state: State) -> bool {
        self.status.state.parse() == Ok(state)
    }

    fn record_ready(&mut self) {
        self.status.state = State::Ready.to_string();
        self.clear_errors();
    }

    fn clear_errors(&mut self) {
        let status = &mut self.status;
        status.failures = 0;
        status.refusals = 0;
        status.next_attempt_time = None;
        status.last_error = None;
        status.last_error_time = None;
    }

    fn record_error(&mut self, state: State, message: &str) {
        self.status.state = state.to_string();
        self.status.last_error = Some(journal::head(message, 1024));
        self.status.last_error_time = Some(Time(Timestamp::now()));
    }

    /// Returns whether the stored status is up to date. A failure does not stop delivery.
    async fn write_status(&mut self) -> bool {
        if self.written.version > STATUS_VERSION || self.status == self.written {
            return true;
        }
        let Key { namespace, name } = &self.view.key;
        let kube = self.notifier.kube.clone();
        let api: Api<Lenient<DynamicObject>> =
            Api::namespaced_with(kube, namespace, &notification::api_resource());
        let patch = json!({"metadata": {"uid": self.view.meta.uid}, "status": self.status});
        let options = PatchParams::default();
        match timeout(API_TIMEOUT, api.patch_status(name, &options, &Patch::Merge(patch))).await {
            Ok(Ok(_)) => self.written = self.status.clone(),
            Ok(Err(error)) => tracing::warn!(notification = name, %error, "cannot write status"),
            Err(_) => tracing::warn!(notification = name, "cannot write status in time"),
        }
        self.status == self.written
    }
}

/// The back-off, or the endpoint's `Retry-After` if that is longer. `jitter` is from 0 to 1.
fn retry_delay(failures: i32, retry_after: Option<SignedDuration>, jitter: f64) -> SignedDuration {
    let step = backoff(FIRST_BACKOFF, MAX_BACKOFF, failures.try_into().unwrap_or(0));
    step.mul_f64(0.5 + jitter / 2.0).max(retry_after.unwrap_or_default().min(MAX_BACKOFF))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_and_retry_after_is_capped() {
        let seconds = |failures, retry_after: i64| {
            retry_delay(failures, Some(SignedDuration::from_secs(retry_after)), 1.0).as_secs()
        };
        assert_eq!(
            [1, 2, 3, 9, i32::MAX].map(|failures| seconds(failures, 0)),
            [2, 4, 8, 300, 300]
        );
        assert_eq!([seconds(1, 30), seconds(1, i64::MAX)], [30, 300]);
    }
}
