//! Prunes old jobs from history.

use std::time::Duration;

use crate::{Result, Store};

impl Store {
    /// Deletes up to `limit` each of: jobs whose object has been gone for `age`, with all that
    /// belongs to them; events of no job; and hourly totals. An event that is still to be published
    /// stays, with its job. Returns the largest of the three counts.
    pub async fn prune(&self, age: Duration, limit: u32) -> Result<u32> {
        let mut transaction = self.exclusive("history").await?;
        let query = sqlx::query_scalar::<_, i64>(
            "WITH bounds AS (
                 SELECT now() - make_interval(secs => $2) AS before,
                        coalesce((SELECT published FROM outbox WHERE cluster = $1), 0) AS published
             ), old AS MATERIALIZED (
                 SELECT ARRAY(
                     SELECT uid FROM jobs
                     WHERE cluster = $1 AND deleted_at < (SELECT before FROM bounds)
                       AND (SELECT bool_and(coalesce(cursor <= published, false))
                            FROM events, bounds WHERE cluster = $1 AND uid = jobs.uid) IS NOT false
                     ORDER BY deleted_at LIMIT $3) AS uids
             ), of_jobs AS (
                 DELETE FROM events WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
                 RETURNING cursor
             ), j AS (
                 DELETE FROM jobs WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
             ), a AS (
                 DELETE FROM attempts WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
             ), m AS (
                 DELETE FROM manifests WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
             ), l AS (
                 DELETE FROM logs WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
             ), others AS (
                 DELETE FROM events WHERE ctid = ANY(ARRAY(
                     SELECT ctid FROM events
                     WHERE cluster = $1 AND uid IS NULL AND recorded_at < (SELECT before FROM bounds)
                       AND cursor <= (SELECT published FROM bounds)
                     ORDER BY recorded_at LIMIT $3))
                 RETURNING 1
             ), hours AS (
                 DELETE FROM rollups WHERE ctid = ANY(ARRAY(
                     SELECT ctid FROM rollups
                     WHERE cluster = $1 AND period = 'hour'
                       AND start < (SELECT before FROM bounds) - interval '1 hour'
                     ORDER BY start LIMIT $3))
                 RETURNING 1
             ), mark AS (
                 UPDATE outbox SET pruned = (SELECT max(cursor) FROM of_jobs)
                 WHERE cluster = $1 AND pruned < (SELECT max(cursor) FROM of_jobs)
             )
             SELECT greatest((SELECT cardinality(uids) FROM old), (SELECT count(*) FROM others),
                             (SELECT count(*) FROM hours))",
        );
        let query = query.persistent(false).bind(&*self.cluster).bind(age.as_secs_f64());
        let most = self.call(query.bind(i64::from(limit)).fetch_one(&mut *transaction)).await?;
        self.call(transaction.commit()).await?;
        Ok(most.try_into().unwrap_or(limit))
    }

    /// The cursor just before the oldest retained event, and the cursor of the newest pruned one.
    pub async fn pruned_cursors(&self) -> Result<(i64, i64)> {
        let query = sqlx::query_as(
            "SELECT coalesce((SELECT min(cursor) - 1 FROM events
                              WHERE cluster = $1 AND cursor IS NOT NULL), numbered), pruned
             FROM outbox WHERE cluster = $1",
        );
        let query = query.persistent(false).bind(&*self.cluster);
        Ok(self.call(query.fetch_optional(&self.pool)).await?.unwrap_or_default())
    }
}
