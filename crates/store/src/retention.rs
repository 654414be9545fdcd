//! Prunes old jobs from history.

use std::time::Duration;

use crate::{Result, Store, Writer};

/// Whether a live object has an image that the build with this alias made.
macro_rules! is_served {
    ($build:literal) => {
        concat!(
            "EXISTS (SELECT FROM build_runs AS made WHERE made.cluster = $1 AND made.uid = ",
            $build,
            ".uid AND EXISTS (
                 SELECT FROM jobs AS live
                 WHERE live.cluster = $1 AND live.deleted_at IS NULL AND live.details ? 'image'
                   AND split_part(live.details->>'image', '@', 2)
                     = made.image_digest COLLATE \"default\" OFFSET 0) OFFSET 0)"
        )
    };
}

impl Writer<'_> {
    /// Notes the objects of which history has a manifest, logs or code but no report, so that those
    /// can be pruned. Each UID comes with whether it has a report by now.
    pub async fn track_unreported(&mut self, objects: &[(&str, bool)]) -> Result<()> {
        let sql = "
            WITH given AS (
                SELECT pair->>0 AS uid, (pair->>1)::boolean AS is_reported
                FROM jsonb_array_elements($2::jsonb) AS pair
            ), reported AS (
                DELETE FROM unreported
                WHERE cluster = $1 AND uid = ANY(ARRAY(SELECT uid FROM given WHERE is_reported)))
            INSERT INTO unreported (cluster, uid) SELECT $1, uid FROM given WHERE NOT is_reported
            ON CONFLICT DO NOTHING";
        self.insert(sql, objects).await
    }
}

impl Store {
    /// Deletes up to `limit` each of: jobs whose object has been gone for `age`, with all that
    /// belongs to them; what came that long ago about objects with no report; events of no job; and
    /// hourly totals. Returns the largest of the counts.
    ///
    /// A job stays while one of its events is unpublished, while a live object has its image, and
    /// while work that is live, recent or has such an image came after it.
    pub async fn prune(&self, age: Duration, limit: u32) -> Result<u32> {
        let mut transaction = self.exclusive("history").await?;
        let query = sqlx::query_scalar::<_, i64>(concat!(
            "WITH bounds AS (
                 SELECT now() - make_interval(secs => $2) AS before,
                        coalesce((SELECT published FROM outbox WHERE cluster = $1), 0) AS published
             ), old AS MATERIALIZED (
                 SELECT ARRAY(
                     SELECT uid FROM jobs
                     WHERE cluster = $1 AND deleted_at < (SELECT before FROM bounds)
                       AND (SELECT bool_and(coalesce(cursor <= published, false))
                            FROM events, bounds WHERE cluster = $1 AND uid = jobs.uid) IS NOT false
                       AND NOT ",
            is_served!("jobs"),
            "          AND NOT EXISTS (
                           SELECT FROM jobs AS later
                           WHERE later.cluster = $1 AND later.namespace_uid = jobs.namespace_uid
                             AND later.uid = ANY(ARRAY(
                                 SELECT n.uid FROM jobs AS n
                                 WHERE n.cluster = $1 AND n.predecessor IS NOT NULL
                                   AND n.predecessor->>'uid' = jobs.uid COLLATE \"default\"
                                 UNION ALL
                                 SELECT r.uid FROM build_runs AS r
                                 WHERE r.cluster = $1
                                   AND r.run #>> '{after,uid}' = jobs.uid COLLATE \"default\"))
                             AND (later.deleted_at IS NULL
                                  OR later.deleted_at >= (SELECT before FROM bounds) OR ",
            is_served!("later"),
            "                ) OFFSET 0)
                     ORDER BY deleted_at LIMIT $3) AS uids
             ), overdue AS (
                 DELETE FROM unreported WHERE ctid = ANY(ARRAY(
                     SELECT ctid FROM unreported
                     WHERE cluster = $1 AND since < (SELECT before FROM bounds) LIMIT $3))
                 RETURNING uid
             ), strays AS MATERIALIZED (
                 SELECT ARRAY(SELECT uid FROM overdue AS o WHERE NOT EXISTS (
                     SELECT FROM jobs WHERE cluster = $1 AND uid = o.uid OFFSET 0)) AS uids
             ), c AS (
                 DELETE FROM code_parts
                 WHERE cluster = $1 AND uid = ANY((SELECT uids FROM strays)::text[])
             ), of_jobs AS (
                 DELETE FROM events WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
                 RETURNING cursor
             ), j AS (
                 DELETE FROM jobs WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
             ), a AS (
                 DELETE FROM attempts WHERE cluster = $1 AND uid = ANY((SELECT uids FROM old)::text[])
             ), m AS (
                 DELETE FROM manifests
                 WHERE cluster = $1 AND uid = ANY((SELECT old.uids || strays.uids FROM old, strays)::text[])
             ), l AS (
                 DELETE FROM logs
                 WHERE cluster = $1 AND uid = ANY((SELECT old.uids || strays.uids FROM old, strays)::text[])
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
             ), lost_hours AS (
                 DELETE FROM loss_rollups WHERE ctid = ANY(ARRAY(
                     SELECT ctid FROM loss_rollups
                     WHERE cluster = $1 AND period = 'hour'
                       AND start < (SELECT before FROM bounds) - interval '1 hour'
                     ORDER BY start LIMIT $3))
                 RETURNING 1
             ), mark AS (
                 UPDATE outbox SET pruned = (SELECT max(cursor) FROM of_jobs)
                 WHERE cluster = $1 AND pruned < (SELECT max(cursor) FROM of_jobs)
             )
             SELECT greatest((SELECT cardinality(uids) FROM old), (SELECT count(*) FROM others),
                             (SELECT count(*) FROM hours), (SELECT count(*) FROM lost_hours),
                             (SELECT count(*) FROM overdue))",
        ));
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
