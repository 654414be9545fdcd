//! Reading one job's history.

use serde::{Deserialize, Serialize};
use slipway_messages::event::Event;
use slipway_resources::lifecycle::Attempt;

use crate::json::record_json;
use crate::page::{parse_record_leniently, parse_row};
use crate::{Record, Result, RowPage, Sql, Store};

/// An attempt's position in its job's list: role, index and number. Page tokens encode it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AttemptKey(String, u32, u32);

impl AttemptKey {
    /// The key just before that of this attempt.
    pub fn before(role: &str, index: u32, number: u32) -> Self {
        Self(role.to_owned(), index, number.saturating_sub(1))
    }
}

#[derive(Deserialize)]
struct KeyFields {
    role: String,
    index: u32,
    number: u32,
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
        let query = sqlx::query_scalar::<_, String>(sql).bind(&*self.cluster).bind(uid);
        let row = self.call(query.fetch_optional(&self.pool)).await?;
        Ok(row.and_then(|row| parse_record_leniently(&row)))
    }

    /// A job's events after the sequence `after`, oldest first, each with its sequence. One that
    /// cannot be read is `None`.
    pub async fn events(
        &self,
        uid: &str,
        after: u32,
        size: u32,
    ) -> Result<RowPage<(u32, Option<Event>)>> {
        let select = |sql: &mut Sql| {
            sql.push("SELECT sequence || ' ' || payload FROM events WHERE cluster = ");
            sql.push_bind(&*self.cluster).push(" AND uid = ").push_bind(uid);
            sql.push(format_args!(" AND sequence > {after} ORDER BY sequence LIMIT {}", size + 1));
        };
        let read = |row: &str| {
            let (sequence, payload) = row.split_once(' ')?;
            Some((sequence.parse().ok()?, parse_row(payload)))
        };
        self.page(size, select, read).await
    }

    /// A job's attempts after the key `after`, by role, index and number, each with its key. One
    /// that cannot be read is `None`.
    pub async fn attempts(
        &self,
        uid: &str,
        after: &AttemptKey,
        size: u32,
    ) -> Result<RowPage<(AttemptKey, Option<Attempt>)>> {
        let AttemptKey(role, index, number) = after;
        let select = |sql: &mut Sql| {
            sql.push(
                "SELECT json_build_object(
                     'role', role, 'index', replica, 'number', number, 'pod', pod,
                     'container', container, 'node', node, 'outcome', outcome,
                     'exitCode', exit_code, 'reason', reason, 'message', message,
                     'startedAt', started_at, 'finishedAt', finished_at,
                     'diagnosis', diagnosis)::text
                 FROM attempts WHERE cluster = ",
            );
            sql.push_bind(&*self.cluster).push(" AND uid = ").push_bind(uid);
            sql.push(" AND (role, replica, number) > (").push_bind(role).push(format_args!(
                ", {index}, {number}) ORDER BY role, replica, number LIMIT {}",
                size + 1
            ));
        };
        let read = |row: &str| {
            let KeyFields { role, index, number } = parse_row(row)?;
            Some((AttemptKey(role, index, number), parse_row(row)))
        };
        self.page(size, select, read).await
    }

    pub async fn manifest(&self, uid: &str) -> Result<Option<StoredManifest>> {
        let query =
            sqlx::query_as("SELECT body, cut FROM manifests WHERE cluster = $1 AND uid = $2");
        self.call(query.bind(&*self.cluster).bind(uid).fetch_optional(&self.pool)).await
    }
}
