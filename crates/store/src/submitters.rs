//! Who submitted each job.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::{Result, Store, json};

/// The API server's word on who created an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Submission {
    pub uid: String,
    pub username: String,
    /// When Slipway was told.
    pub at: Timestamp,
}

impl Store {
    /// Keeps the earliest word on each object, whichever replica stores its own first. Nobody can
    /// know a UID before the API server has spoken, so a later word may be forged. So may one
    /// about a job that had long existed.
    pub async fn add_submissions(&self, submissions: &[Submission]) -> Result<()> {
        let query = sqlx::query(
            r#"INSERT INTO submitters (cluster, uid, username, submitted_at)
               SELECT DISTINCT ON (uid) $1, uid, username, at
               FROM jsonb_to_recordset($2::jsonb) AS s(uid text, username text, at timestamptz)
               WHERE NOT EXISTS (
                   SELECT FROM jobs WHERE cluster = $1 AND jobs.uid = s.uid COLLATE "C"
                                      AND created_at < at - interval '1 minute')
               ORDER BY uid, at
               ON CONFLICT (cluster, uid) DO UPDATE
               SET username = excluded.username, submitted_at = excluded.submitted_at
               WHERE excluded.submitted_at < submitters.submitted_at"#,
        );
        let query = query.bind(&*self.cluster).bind(json::encode(&submissions)?);
        self.call(query.execute(&self.pool)).await.map(drop)
    }

    /// Looks at up to `limit` submitters that were stored or last looked at over `age` ago, and
    /// deletes those with neither a job in history nor usage. Returns how many it looked at.
    pub async fn prune_submitters(&self, age: Duration, limit: u32) -> Result<u32> {
        let query = sqlx::query_scalar::<_, i64>(
            "WITH due AS (
                 SELECT uid, EXISTS (SELECT FROM jobs WHERE cluster = $1 AND uid = s.uid) AS has_job,
                        EXISTS (SELECT FROM charges WHERE cluster = $1 AND s.uid IN (uid, id)) AS has_usage
                 FROM submitters AS s
                 WHERE cluster = $1 AND checked_at < now() - make_interval(secs => $2) LIMIT $3
             ), dropped AS (
                 DELETE FROM submitters AS s USING due
                 WHERE cluster = $1 AND s.uid = due.uid AND NOT (has_job OR has_usage)
             ), kept AS (
                 UPDATE submitters AS s SET checked_at = CASE WHEN NOT has_usage THEN now() END
                 FROM due WHERE cluster = $1 AND s.uid = due.uid AND (has_job OR has_usage))
             SELECT count(*) FROM due",
        );
        let query = query.bind(&*self.cluster).bind(age.as_secs_f64()).bind(i64::from(limit));
        Ok(self.call(query.fetch_one(&self.pool)).await?.try_into().unwrap_or(limit))
    }
}
