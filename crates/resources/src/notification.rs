//! The Notification resource: which of a namespace's events to post, and where.

use std::sync::LazyLock;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use kube::CustomResource;
use kube::core::{ApiResource, Selector};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::crd::{AGE, define};
use crate::lifecycle::EventName;
use crate::problem::{Path, Problems};
use crate::schema::{self, Checker};

pub const API_VERSION: &str = "slipway.dev/v1alpha1";
pub const KIND: &str = "Notification";
/// A Notification may read a Secret only if this label of the Secret holds its name.
pub const SECRET_LABEL: &str = "slipway.dev/notification";
/// The status's format version. Version 1, the default, has no count of events set aside.
pub const STATUS_VERSION: i64 = 2;

/// The events about the budgets of a queue that covers the namespace.
pub const BUDGET_WARNING: &str = "budget-warning";
pub const BUDGET_SPENT: &str = "budget-spent";

pub fn api_resource() -> ApiResource {
    ApiResource::erase::<Notification>(&())
}

/// Which events to post, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "slipway.dev", version = "v1alpha1", kind = "Notification", namespaced)]
#[kube(status = "NotificationStatus", schema = "disabled")]
#[kube(doc = "A Notification, for use with `kube::Api`.")]
#[serde(default, rename_all = "camelCase")]
pub struct NotificationSpec {
    /// The types of event, such as `failed` or `dev.slipway.job.failed`. All of jobs' by default.
    /// `budget-warning` and `budget-spent` are about the queues that cover the namespace.
    pub events: Vec<String>,
    /// The labels of the jobs. All jobs of the namespace by default.
    pub selector: Option<LabelSelector>,
    /// `CloudEvents`, the default, or `Slack`.
    pub format: Format,
    /// Where to post.
    pub url: Option<String>,
    /// Takes the URL from a Secret, in place of `url`.
    pub url_from: Option<SecretKey>,
    /// Signs each request in the Standard Webhooks way: `whsec_` and 24 to 64 bytes in base64.
    pub signing_key: Option<String>,
    /// Takes the key from a Secret, in place of `signingKey`.
    pub signing_key_from: Option<SecretKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Format {
    #[default]
    CloudEvents,
    Slack,
}

/// A value in a Secret of the same namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// The Secret. Its label `slipway.dev/notification` must hold this Notification's name.
    pub name: String,
    pub key: String,
}

/// How delivery is going.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NotificationStatus {
    /// The format of this status. A release leaves alone one of a later format than its own.
    pub version: i64,
    /// `Ready`; `Retrying` while an event waits; `Invalid` until the spec or a Secret is mended.
    pub state: String,
    pub observed_generation: i64,
    /// How many events the endpoint has accepted.
    pub delivered: i64,
    pub last_delivery_time: Option<Time>,
    /// How many events the endpoint refused for good, and so never got.
    pub set_aside: i64,
    pub last_set_aside: Option<SetAside>,
    /// Failed tries of the event that waits.
    pub failures: i32,
    /// Those of the latest failures in a row that found fault with the event itself.
    pub refusals: i32,
    /// What is wrong now.
    pub last_error: Option<String>,
    pub last_error_time: Option<Time>,
    pub next_attempt_time: Option<Time>,
}

/// An event that was given up. History still has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SetAside {
    /// The event's `id`.
    pub id: String,
    /// The event's `subject`, which names its job.
    pub subject: String,
    pub error: String,
    pub time: Option<Time>,
}

impl NotificationSpec {
    /// The end of each type in `events`, or why there is no such event.
    pub fn event_names(&self) -> impl Iterator<Item = Result<&'static str, String>> {
        self.events.iter().map(|name| match name.trim_start_matches("dev.slipway.queue.") {
            BUDGET_WARNING => Ok(BUDGET_WARNING),
            BUDGET_SPENT => Ok(BUDGET_SPENT),
            _ => name.trim_start_matches("dev.slipway.job.").parse().map(EventName::as_str),
        })
    }

    pub fn labels(&self) -> Result<Selector, String> {
        Selector::try_from(self.selector.clone().unwrap_or_default()).map_err(|e| e.to_string())
    }
}

/// A Notification's spec, and every problem that shows without its Secrets.
pub fn read(object: &Value) -> (NotificationSpec, Problems) {
    static CHECKER: LazyLock<Checker> = LazyLock::new(Checker::of::<NotificationSpec>);
    let mut problems = CHECKER.check(object);
    let Some(spec) = schema::parse_spec::<NotificationSpec>(&object["spec"], &mut problems) else {
        return (NotificationSpec::default(), problems);
    };
    crate::labels::check_name_length(object, &mut problems);
    let path = Path::of(["spec"]);
    for (index, name) in spec.event_names().enumerate() {
        if let Err(why) = name {
            problems.error(path.field("events").index(index), why);
        }
    }
    if let Err(why) = spec.labels() {
        problems.error(path.field("selector"), why);
    }
    match (&spec.url, &spec.url_from) {
        (Some(url), None) if !url.starts_with("https://") && !url.starts_with("http://") => {
            problems.error(path.field("url"), "must start with https:// or http://");
        }
        (Some(_), None) | (None, Some(_)) => {}
        _ => problems.error(path.field("url"), "give either this or urlFrom"),
    }
    match (&spec.signing_key, &spec.signing_key_from) {
        (Some(_), Some(_)) => {
            problems.error(path.field("signingKey"), "cannot go with signingKeyFrom")
        }
        (None, None) if spec.format == Format::CloudEvents => {
            problems.warn(path.field("signingKeyFrom"), "is not set, so requests are not signed");
        }
        _ => {}
    }
    for (field, secret) in [("urlFrom", &spec.url_from), ("signingKeyFrom", &spec.signing_key_from)]
    {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        let is_name =
            |name: &str| name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain);
        if secret.as_ref().is_some_and(|secret| !is_name(&secret.name)) {
            problems.error(path.field(field).field("name"), "is not the name of a Secret");
        }
    }
    (spec, problems)
}

pub fn crd() -> CustomResourceDefinition {
    let columns = [
        ("State", "string", ".status.state"),
        ("Delivered", "integer", ".status.delivered"),
        ("Set-Aside", "integer", ".status.setAside"),
        ("Last-Error", "string", ".status.lastError"),
        AGE,
    ];
    let mut object = schema::object_of::<NotificationSpec>();
    object["description"] = json!("Posts the events of a namespace's jobs to a URL.");
    object["properties"]["status"] = schema::structural::<NotificationStatus>();
    define(&api_resource(), &object, &columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_is_named_by_its_field() {
        let refusal =
            |spec: Value| read(&json!({"metadata": {"name": "n"}, "spec": spec})).1.refusal();
        let url = "https://example.com/";
        for (spec, field) in [
            (json!({}), "spec.url"),
            (json!({"url": "example.com"}), "spec.url"),
            (json!({"url": url, "events": ["dev.slipway.job.failed", "fialed"]}), "spec.events[1]"),
            (json!({"url": url, "format": "Teams"}), "Teams"),
            (json!({"urlFrom": {"name": "../a", "key": "k"}}), "spec.urlFrom.name"),
            (
                json!({"url": url, "selector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}),
                "spec.selector",
            ),
        ] {
            assert!(refusal(spec.clone()).contains(field), "{spec}: {}", refusal(spec.clone()));
        }
        let events = ["failed", "budget-warning", "dev.slipway.queue.budget-spent"];
        assert!(!read(&json!({"spec": {"url": url, "events": events}})).1.has_errors());
    }
}
