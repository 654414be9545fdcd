//! Reading one job's history.

use serde::{Deserialize, Serialize};
use slipway_messages::event::Event;
use slipway_resources::lifecycle::Attempt;
use sqlx::types::Json;

use crate::{Record, Result, Store, json::record_json};

/// An attempt's place in its job's list: role, index and number.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AttemptKey(String, u32, u32);

impl From<&Attempt> for AttemptKey {
    fn from(attempt: &Attempt) -> Self {
        Self(attempt.role.clone(), attempt.index, attempt.number)
    }
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct StoredManifest {
    /// JSON, unless it was cut.
    pub body: String,
    pub cut: bool,
}

impl Store {
    pub async fn record(&self, uid: &str) -> Result<Option<Record>> {
        let sql = concat!("SELECT ", record_json!(), " FROM jobs WHERE cluster = $1 AND uid = $2");
        let query = sqlx::query_scalar::<_, Json<Record>>(sql).bind(&*self.cluster).bind(uid);
        Ok(self.call(query.fetch_optional(&self.pool)).await?.map(|row| row.0))
    }

    /// A job's events after the sequence `after`, oldest first.
    pub async fn events(&self, uid: &str, after: u32, limit: u32) -> Result<Vec<Event>> {
        let query = sqlx::query_scalar::<_, Json<Event>>(
            "SELECT payload::json FROM events
             WHERE cluster = $1 AND uid = $2 AND sequence > $3 ORDER BY sequence LIMIT $4",
        );
        let query = query.bind(&*self.cluster).bind(uid).bind(i64::from(after));
        let rows = self.call(query.bind(i64::from(limit)).fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|row| row.0).collect())
    }

    /// A job's attempts after the key `after`, by role, index and number.
    pub async fn attempts(
        &self,
        uid: &str,
        after: &AttemptKey,
        limit: u32,
    ) -> Result<Vec<Attempt>> {
        let AttemptKey(role, index, number) = after;
        let query = sqlx::query_scalar::<_, Json<Attempt>>(
            "SELECT json_build_object(
                 'role', role, 'index', replica, 'number', number, 'pod', pod,
                 'container', container, 'node', node, 'outcome', outcome, 'exitCode', exit_code,
                 'reason', reason, 'message', message, 'startedAt', started_at,
                 'finishedAt', finished_at)
             FROM attempts
             WHERE cluster = $1 AND uid = $2 AND (role, replica, number) > ($3, $4, $5)
             ORDER BY role, replica, number LIMIT $6",
        )
        .bind(&*self.cluster)
        .bind(uid)
        .bind(role)
        .bind(i64::from(*index))
        .bind(i64::from(*number))
        .bind(i64::from(limit));
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|row| row.0).collect())
    }

    pub async fn manifest(&self, uid: &str) -> Result<Option<StoredManifest>> {
        let query =
            sqlx::query_as("SELECT body, cut FROM manifests WHERE cluster = $1 AND uid = $2");
        self.call(query.bind(&*self.cluster).bind(uid).fetch_optional(&self.pool)).await
    }
}
