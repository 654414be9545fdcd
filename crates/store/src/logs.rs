//! The tails of containers' output.

use slipway_messages::{internal::LogTail, rest::Log};
use sqlx::types::Json;

use crate::{Error, Result, Store, Writer, key_text};

impl Writer<'_> {
    /// Adds log tails in this order. Each job keeps the first 4 and last 4 tails of its leader, and
    /// the first 12 and last 12 of its other replicas.
    pub async fn add_logs(&mut self, tails: &[&LogTail]) -> Result<()> {
        let add = "
            INSERT INTO logs (cluster, uid, role, replica, attempt, container, pod, leader, body, cut)
            SELECT $1, uid, log->>'role', (log->>'index')::bigint, (log->>'attempt')::bigint,
                   log->>'container', log->>'pod', leader, log->>'text', (log->>'cut')::boolean
            FROM ROWS FROM (jsonb_to_recordset($2::jsonb) AS (uid text, leader boolean, log jsonb))
                 WITH ORDINALITY
            ORDER BY ordinality
            ON CONFLICT DO NOTHING";
        let trim = "
            DELETE FROM logs WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM (
                    SELECT ctid, leader, count(*) OVER (PARTITION BY uid, leader) AS total,
                           row_number() OVER (PARTITION BY uid, leader ORDER BY position) AS place
                    FROM logs
                    WHERE cluster = $1 AND uid = ANY(ARRAY(SELECT jsonb_array_elements_text($2::jsonb)))
                ) AS ranked
                WHERE least(place, total - place + 1) > CASE WHEN leader THEN 4 ELSE 12 END))";
        let row = |tail: &&LogTail| {
            let mut log = tail.log().map_err(|error| Error::Refused(error.to_string()))?;
            for name in [&mut log.role, &mut log.container, &mut log.pod] {
                *name = key_text(name);
            }
            Ok(serde_json::json!({"uid": tail.uid, "leader": tail.leader, "log": log}))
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
                 'container', container, 'text', body, 'cut', cut, 'live', false)
             FROM logs WHERE cluster = $1 AND uid = $2 ORDER BY role, replica, attempt, container",
        );
        let rows = self.call(query.bind(&*self.cluster).bind(uid).fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|row| row.0).collect())
    }
}
