//! Lists over many jobs, and over their events.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_messages::rest::Job;
use slipway_resources::lifecycle::Phase;
use sqlx::{Postgres, QueryBuilder, types::Json};

use crate::{OutboxEvent, Record, Result, Store, json::record_json};

/// Which jobs a list is about. All of its parts must hold.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// A job must match one of these, so an empty list finds nothing.
    pub visible: Vec<Visible>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub uid: Option<String>,
    pub phase: Option<Phase>,
    pub labels: Vec<LabelTest>,
}

/// Jobs that a reader may see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Visible {
    pub api_version: String,
    pub kind: String,
    /// `None` for a reader of the whole cluster.
    pub namespace_uid: Option<String>,
}

/// One term of a label selector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelTest {
    pub key: String,
    /// The label has one of these values. With none given, it only has to exist.
    pub values: Vec<String>,
    pub negated: bool,
}

/// A job's place in every list: its time of creation, then its UID.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobKey(Timestamp, String);

impl From<&Job> for JobKey {
    fn from(job: &Job) -> Self {
        Self(job.created_at, job.uid.clone())
    }
}

impl Store {
    /// Jobs, newest first, from just past the key `after`.
    pub async fn jobs(
        &self,
        filter: &Filter,
        after: Option<&JobKey>,
        limit: u32,
    ) -> Result<Vec<Job>> {
        let mut sql = QueryBuilder::new(concat!("SELECT ", record_json!(), " FROM jobs"));
        filter.push(&self.cluster, &mut sql);
        if let Some(JobKey(created_at, uid)) = after {
            sql.push(" AND (created_at, uid) < (").push_bind(created_at.to_string());
            sql.push("::timestamptz, ").push_bind(uid).push(")");
        }
        sql.push(" ORDER BY created_at DESC, uid DESC LIMIT ").push_bind(i64::from(limit));
        // Planned each time, since the best index depends on the values.
        let query = sql.build_query_scalar::<Json<Record>>().persistent(false);
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|Json(record)| record.job).collect())
    }

    /// The events of matching jobs whose cursors lie in a range, in order.
    pub async fn events_between(
        &self,
        filter: &Filter,
        cursors: RangeInclusive<i64>,
    ) -> Result<Vec<OutboxEvent>> {
        let mut sql = QueryBuilder::new(
            "SELECT cursor, id, subject, payload FROM events JOIN jobs USING (cluster, uid)",
        );
        filter.push(&self.cluster, &mut sql);
        sql.push(" AND cursor BETWEEN ").push_bind(cursors.start());
        sql.push(" AND ").push_bind(cursors.end()).push(" ORDER BY cursor");
        self.call(sql.build_query_as().persistent(false).fetch_all(&self.pool)).await
    }
}

impl Filter {
    fn push(&self, cluster: &str, sql: &mut QueryBuilder<Postgres>) {
        sql.push(" WHERE cluster = ").push_bind(cluster).push(" AND (false");
        for Visible { api_version, kind, namespace_uid } in &self.visible {
            sql.push(" OR api_version = ").push_bind(api_version);
            sql.push(" AND kind = ").push_bind(kind);
            if let Some(uid) = namespace_uid {
                sql.push(" AND namespace_uid = ").push_bind(uid);
            }
        }
        sql.push(")");
        for (column, value) in [
            ("namespace", self.namespace.as_deref()),
            ("name", self.name.as_deref()),
            ("uid", self.uid.as_deref()),
            ("phase", self.phase.map(Phase::as_str)),
        ] {
            if let Some(value) = value {
                sql.push(format_args!(" AND {column} = ")).push_bind(value);
            }
        }
        for LabelTest { key, values, negated } in &self.labels {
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
}
