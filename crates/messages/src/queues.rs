//! The public budget and usage events, and the REST bodies for queues and usage.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_resources::notification::{BUDGET_SPENT, BUDGET_WARNING};
use slipway_resources::queue::{BudgetStatus, Period, QueueSpec, QueueStatus};
use utoipa::{IntoParams, ToSchema};

use crate::internal::Identity;
use crate::{Message, token};

pub const BUDGET_SUBJECTS: &str = "slipway.queues.v1.>";
pub const USAGE_SUBJECTS: &str = "slipway.usage.v1.>";

/// A CloudEvent about usage, a budget or a node. A job's transitions are [`crate::event::Event`]s.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CloudEvent<T> {
    pub specversion: String,
    pub id: String,
    pub source: String,
    #[serde(rename = "type")]
    pub type_: String,
    pub subject: String,
    pub time: Timestamp,
    pub datacontenttype: String,
    pub data: T,
    /// The NATS subject that it is published to.
    #[serde(skip)]
    pub nats_subject: String,
}

impl<T> CloudEvent<T> {
    pub(crate) fn new(cluster: &str, type_: &str, time: Timestamp, data: T) -> Self {
        Self {
            specversion: "1.0".to_owned(),
            id: String::new(),
            source: format!("/slipway/{}", token(cluster)),
            type_: format!("dev.slipway.{type_}"),
            subject: String::new(),
            time,
            datacontenttype: "application/json".to_owned(),
            data,
            nats_subject: String::new(),
        }
    }
}

/// What one of a job's pods requested of its node over a span of time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageSpan {
    #[serde(flatten)]
    pub job: Identity,
    /// The number of the job's grant, or 0 if it had none.
    pub grant: u64,
    /// `None`, like the next two, for a whole grant, which earlier releases charged.
    pub pod: Option<String>,
    pub pod_uid: Option<String>,
    pub node: Option<String>,
    /// Who submitted the job, if that is known.
    pub user: Option<String>,
    pub queue: Option<String>,
    pub flavor: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub resources: BTreeMap<String, String>,
    pub start: Timestamp,
    pub end: Timestamp,
}

impl UsageSpan {
    /// One event for each day, in UTC, that the span touches.
    pub fn events(&self) -> Vec<CloudEvent<Self>> {
        let mut events = Vec::new();
        let mut start = self.start;
        let job = &self.job;
        let charge = self.pod_uid.clone().unwrap_or_else(|| format!("{}-{}", job.uid, self.grant));
        while start < self.end {
            let end = Period::Day.around(start).end.min(self.end);
            events.push(CloudEvent {
                id: format!("{charge}-usage-{}", start.as_millisecond()),
                subject: format!("{}/{}/{}", job.namespace, job.kind, job.name),
                nats_subject: format!("slipway.usage.v1.{}", token(&job.namespace)),
                ..CloudEvent::new(&job.cluster, "usage", end, Self { start, end, ..self.clone() })
            });
            start = end;
        }
        events
    }
}

/// A budget has reached 80 or 100 percent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetAlert {
    pub queue: String,
    pub percent: u32,
    #[serde(flatten)]
    pub budget: BudgetStatus,
}

impl BudgetAlert {
    /// The end of its event's type.
    pub fn name(&self) -> &'static str {
        if self.percent < 100 { BUDGET_WARNING } else { BUDGET_SPENT }
    }

    /// Such as `80% of this week's 10 hours of cpu are spent.`
    pub fn message(&self) -> String {
        let BudgetStatus { resource, flavor, period, hours, .. } = &self.budget;
        let flavor = flavor.as_ref().map(|it| format!(" of flavor {it}")).unwrap_or_default();
        format!(
            "{}% of this {period}'s {hours} hours of {resource}{flavor} are spent.",
            self.percent
        )
    }

    /// Its id is the same throughout a period, until the budget's size changes.
    pub fn event(self, cluster: &str, time: Timestamp) -> CloudEvent<Self> {
        let name = self.name();
        let BudgetStatus { resource, flavor, period, hours, renews_at, .. } = &self.budget;
        let flavor = flavor.as_deref().unwrap_or_default();
        let budget = token(&format!("{resource}-{flavor}-{period}-{hours}"));
        CloudEvent {
            id: format!("{}-{name}-{budget}-{}", self.queue, renews_at.as_second()),
            subject: self.queue.clone(),
            nats_subject: format!("slipway.queues.v1.{}.{name}", token(&self.queue)),
            ..CloudEvent::new(cluster, &format!("queue.{name}"), time, self)
        }
    }
}

impl Message for CloudEvent<BudgetAlert> {
    const SUBJECTS: &'static str = BUDGET_SUBJECTS;

    fn subject(&self) -> String {
        self.nats_subject.clone()
    }
}

/// A queue, with those of its waiting jobs that the caller may list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Queue {
    pub name: String,
    pub pool: Option<String>,
    #[serde(flatten)]
    pub status: QueueStatus,
    /// In order.
    pub waiters: Vec<Waiter>,
    /// When admission last confirmed all this. It does so at least twice a minute while it runs.
    pub observed_at: Timestamp,
    /// The part of its spec that says whom it covers. It names other tenants, so it is only stored,
    /// and never served.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore)]
    pub coverage: Option<QueueSpec>,
}

impl Queue {
    #[doc(hidden)]
    pub fn covers(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        self.coverage.as_ref().is_some_and(|it| it.covers(namespace, labels))
    }
}

/// A job that waits for quota.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Waiter {
    /// Counts from 1.
    pub position: u32,
    pub uid: String,
    pub namespace: String,
    pub namespace_uid: String,
    pub name: String,
    pub api_version: String,
    pub kind: String,
    pub priority: i32,
    pub reason: String,
    /// What it lacks.
    pub message: String,
    /// Null if there is no basis for one.
    pub estimated_start: Option<Timestamp>,
}

/// Which usage to report, and how to divide it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct UsageQuery {
    /// Needed unless you may list jobs in all namespaces.
    pub namespace: Option<String>,
    pub queue: Option<String>,
    /// As kubectl's `-l` takes it.
    pub label_selector: Option<String>,
    /// Any of `queue`, `namespace`, `flavor`, `user`, `job`, `time` and `label:KEY`, with commas. The
    /// first three by default.
    pub group_by: Option<String>,
    /// Gives each day, week or month its own rows.
    #[param(inline)]
    pub period: Option<Period>,
    /// The start of this month, in UTC, by default.
    pub from: Option<Timestamp>,
    /// Now by default.
    pub to: Option<Timestamp>,
}

/// The resource-hours of one group of jobs in one span of time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub from: Timestamp,
    pub to: Timestamp,
    /// The value of each term of `groupBy`; empty for jobs that have none.
    pub group: BTreeMap<String, String>,
    pub resource: String,
    /// Cores, bytes or devices, times hours.
    pub hours: f64,
}

/// The rows as CSV, with a header.
pub fn csv(rows: &[Usage]) -> String {
    let terms = rows.first().into_iter().flat_map(|row| row.group.keys().map(|key| field(key)));
    let mut lines = vec![format!("from,to,{}resource,hours", terms.collect::<String>())];
    for Usage { from, to, group, resource, hours } in rows {
        let texts: String = group.values().chain([resource]).map(|text| field(text)).collect();
        lines.push(format!("{from:.0},{to:.0},{texts}{hours}"));
    }
    lines.join("\n") + "\n"
}

/// A field and its comma, in a form that no spreadsheet takes for a formula.
fn field(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    match text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{guard}{}\",", text.replace('"', "\"\"")),
        false => format!("{guard}{text},"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_cut_at_each_midnight() {
        let time = |text: &str| format!("2026-01-{text}:00:00Z").parse::<Timestamp>().unwrap();
        let span = UsageSpan {
            job: Identity::default(),
            grant: 1,
            pod: None,
            pod_uid: None,
            node: None,
            user: None,
            queue: None,
            flavor: None,
            labels: BTreeMap::new(),
            resources: BTreeMap::new(),
            start: time("01T22"),
            end: time("03T01"),
        };
        let spans = Vec::from_iter(span.events().iter().map(|it| (it.data.start, it.data.end)));
        let cuts = ["01T22", "02T00", "03T00", "03T01"].map(time);
        assert_eq!(spans, [(cuts[0], cuts[1]), (cuts[1], cuts[2]), (cuts[2], cuts[3])]);
    }

    #[test]
    fn text_stays_text_in_csv() {
        assert_eq!(["a", "=1+1", "a,\"b\""].map(field), ["a,", "'=1+1,", "\"a,\"\"b\"\"\","]);
    }
}
