//! The tails of containers' output.

use slipway_messages::{internal::LogTail, rest::Log};
use sqlx::types::Json;

use crate::{Error, Result, Store, Writer, key_text};

impl Writer<'_> {
    /// Adds log tails in this order. Each job keeps the first 4 and last 4 tails of its leader, the
    /// first 12 and last 12 of other attempts that did not succeed, and 8 of those that did.
    pub async fn add_logs(&mut self, tails: &[&LogTail]) -> Result<()> {
        let add = "
            INSERT INTO logs (
                cluster, uid, role, replica, attempt, container, pod, leader, body, cut, head,
                succeeded)
            SELECT $1, uid, log->>'role', (log->>'index')::bigint, (log->>'attempt')::bigint,
                   log->>'container', log->>'pod', leader, log->>'text', (log->>'cut')::boolean,
                   coalesce(log->>'head', ''), succeeded AND NOT leader
            FROM ROWS FROM (jsonb_to_recordset($2::jsonb) AS (
                uid text, leader boolean, succeeded boolean, log jsonb)) WITH ORDINALITY
            ORDER BY ordinality
            ON CONFLICT DO NOTHING";
        let trim = "
            DELETE FROM logs WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM (
                    SELECT ctid, leader, succeeded, count(*) OVER alike AS total,
                           row_number() OVER (alike ORDER BY position) AS place,
                           row_number() OVER (alike ORDER BY replica, role, attempt) AS rank
                    FROM logs
                    WHERE cluster = $1 AND uid = ANY(ARRAY(SELECT jsonb_array_elements_text($2::jsonb)))
                    WINDOW alike AS (PARTITION BY uid, leader, succeeded)
                ) AS ranked
                WHERE CASE WHEN succeeded THEN rank > 8
                           WHEN leader THEN least(place, total - place + 1) > 4
                           ELSE least(place, total - place + 1) > 12 END))";
        let row = |tail: &&LogTail| {
            let mut log = tail.log().map_err(|error| Error::Refused(error.to_string()))?;
            for name in [&mut log.role, &mut log.container, &mut log.pod] {
                *name = key_text(name);
            }
            let LogTail { uid, leader, succeeded, .. } = tail;
            Ok(
                serde_json::json!({"uid": uid, "leader": leader, "succeeded": succeeded, "log": log}),
            )
        };
        self.insert(add, &tails.iter().map(row).collect::<Result<Vec<_>>>()?).await?;
        self.insert(trim, &Vec::from_iter(tails.iter().map(|tail| &tail.uid))).await
    }
}

impl Store {
    /// A job's tails, by role, index, attempt and container.
    pub async fn logs(&self, uid: &str) -> Result<Vec<Log>> {
        let query = sqlx::query_scalar::<_, Json<Log>>(
            "SELECT json_build_object(
                 'role', role, 'index', replica, 'attempt', attempt, 'pod', pod,
                 'container', container, 'head', head, 'text', body, 'cut', cut, 'live', false)
             FROM logs WHERE cluster = $1 AND uid = $2 ORDER BY role, replica, attempt, container",
        );
        let rows = self.call(query.bind(&*self.cluster).bind(uid).fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|row| row.0).collect())
    }
}
