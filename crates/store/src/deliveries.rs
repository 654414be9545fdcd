//! The delivery cursor of each Notification.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use slipway_messages::queues::BUDGET_SUBJECTS;

use crate::{EventBatch, OutboxEvent, Result, Store};

impl Store {
    /// The cursor of the last delivered event. A new Notification starts at its creation time.
    pub async fn delivered(&self, uid: &str, created: Timestamp) -> Result<i64> {
        let query = sqlx::query_scalar(
            "SELECT coalesce(
                 (SELECT cursor FROM deliveries WHERE cluster = $1 AND uid = $2),
                 (SELECT cursor FROM events
                  WHERE cluster = $1 AND cursor IS NOT NULL AND recorded_at < $3::timestamptz
                  ORDER BY cursor DESC LIMIT 1),
                 0)",
        );
        let query = query.persistent(false).bind(&*self.cluster).bind(uid);
        self.call(query.bind(created.to_string()).fetch_one(&self.pool)).await
    }

    pub async fn mark_delivered(&self, uid: &str, cursor: i64) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO deliveries VALUES ($1, $2, $3)
             ON CONFLICT (cluster, uid) DO UPDATE SET cursor = greatest(deliveries.cursor, $3)",
        );
        let query = query.bind(&*self.cluster).bind(uid).bind(cursor);
        self.call(query.execute(&self.pool)).await.map(drop)
    }

    /// Deletes the cursors of all other Notifications.
    pub async fn retain_deliveries(&self, uids: &[String]) -> Result<()> {
        let query = sqlx::query("DELETE FROM deliveries WHERE cluster = $1 AND uid <> ALL($2)");
        self.call(query.bind(&*self.cluster).bind(uids).execute(&self.pool)).await.map(drop)
    }

    /// The budget events of all queues whose cursors lie in a range, in order.
    pub async fn budget_events(&self, cursors: RangeInclusive<i64>) -> Result<Vec<OutboxEvent>> {
        let query = sqlx::query_as(
            "SELECT cursor, id, subject, payload FROM events
             WHERE cluster = $1 AND cursor BETWEEN $2 AND $3 AND starts_with(subject, $4)
             ORDER BY cursor",
        );
        let query = query.persistent(false).bind(&*self.cluster);
        let query = query.bind(cursors.start()).bind(cursors.end());
        self.call(query.bind(BUDGET_SUBJECTS.trim_end_matches('>')).fetch_all(&self.pool)).await
    }

    /// The first events of one namespace's jobs whose cursors lie in a range, in order.
    pub async fn events_of_namespace(
        &self,
        name: &str,
        uid: &str,
        cursors: RangeInclusive<i64>,
    ) -> Result<EventBatch> {
        self.batch(cursors, |sql| {
            sql.push(" WHERE cluster = ").push_bind(&*self.cluster);
            sql.push(" AND namespace = ").push_bind(name);
            sql.push(" AND namespace_uid = ").push_bind(uid);
        })
        .await
    }
}
