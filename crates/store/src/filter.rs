//! Job filters, and their SQL.

use jiff::Timestamp;
use slipway_kinds::Kind;
use slipway_kinds::external::ExternalKind;
use slipway_resources::lifecycle::Phase;

use crate::Sql;

/// Selects the jobs that match every field.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// A job must match one of these, so an empty list finds nothing.
    pub visible: Vec<Visible>,
    pub external_kind: Option<ExternalKind>,
    pub api_version: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// Any part of the name, in any case. Never empty.
    pub search: Option<String>,
    pub uid: Option<String>,
    pub phase: Option<Phase>,
    /// Any of these, unless it is empty.
    pub reasons: Vec<String>,
    pub queue: Option<String>,
    pub labels: Vec<LabelRequirement>,
    /// At this time or later.
    pub created_after: Option<Timestamp>,
    pub created_before: Option<Timestamp>,
}

/// Jobs that a reader may see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Visible {
    /// `Workload` stands for every kind that the registry lacks.
    pub kind: Kind,
    /// `None` for a reader of the whole cluster.
    pub namespace_uid: Option<String>,
}

/// One term of a label selector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelRequirement {
    pub key: String,
    /// The label has one of these values. With none given, it only has to exist.
    pub values: Vec<String>,
    pub negated: bool,
}

impl Filter {
    pub(crate) fn push(&self, cluster: &str, sql: &mut Sql) {
        sql.push(" WHERE cluster = ").push_bind(cluster).push(" AND (false");
        for Visible { kind, namespace_uid } in &self.visible {
            push_kind(sql.push(" OR "), kind.api_version(), kind.name());
            if let Some(uid) = namespace_uid {
                sql.push(" AND namespace_uid = ").push_bind(uid);
            }
        }
        sql.push(")");
        if let Some(kind) = &self.external_kind {
            sql.push(" AND lower(kind) = ANY(").push_bind(kind.singulars()).push(")");
            if let Some(group) = &kind.group {
                sql.push(" AND starts_with(api_version, ").push_bind(format!("{group}/")).push(")");
            }
        }
        for (column, value) in [
            ("api_version", self.api_version.as_deref()),
            ("namespace", self.namespace.as_deref()),
            ("name", self.name.as_deref()),
            ("uid", self.uid.as_deref()),
            ("phase", self.phase.map(Phase::as_str)),
            ("queue", self.queue.as_deref()),
        ] {
            if let Some(value) = value {
                sql.push(format_args!(" AND {column} = ")).push_bind(value);
            }
        }
        if !self.reasons.is_empty() {
            sql.push(" AND reason = ANY(").push_bind(&self.reasons).push(")");
        }
        if let Some(text) = &self.search {
            push_name_test(sql.push(" AND "), text);
        }
        self.push_times(sql);
        for LabelRequirement { key, values, negated } in &self.labels {
            sql.push(if *negated { " AND NOT (false" } else { " AND (false" });
            if values.is_empty() {
                sql.push(" OR labels ? ").push_bind(key);
            }
            for value in values {
                sql.push(" OR labels @> ").push_bind(serde_json::json!({ key: value }));
            }
            sql.push(")");
        }
    }

    pub(crate) fn push_times(&self, sql: &mut Sql) {
        for (test, time) in [(">=", self.created_after), ("<", self.created_before)] {
            if let Some(time) = time {
                push_time(sql.push(format_args!(" AND created_at {test} ")), time);
            }
        }
    }
}

/// Pushes a test for the rows of one kind. Those of Workloads have their top owners' kinds.
pub(crate) fn push_kind(sql: &mut Sql, api_version: &str, kind: &str) {
    if Kind::find(api_version, kind) == Some(Kind::Workload) {
        let own =
            Vec::from_iter(Kind::own().map(|it| format!("{} {}", it.api_version(), it.name())));
        sql.push("api_version || ' ' || kind <> ALL(").push_bind(own).push(")");
    } else {
        sql.push("api_version = ").push_bind(api_version).push(" AND kind = ").push_bind(kind);
    }
}

/// Pushes a test of whether `name` holds the text. Only ASCII has case, whatever the locale.
pub(crate) fn push_name_test(sql: &mut Sql, text: &str) {
    sql.push(r#"strpos(lower(name COLLATE "C"), "#).push_bind(text.to_ascii_lowercase());
    sql.push(") > 0");
}

pub(crate) fn push_time(sql: &mut Sql, time: Timestamp) -> &mut Sql {
    sql.push_bind(time.to_string()).push("::timestamptz")
}
