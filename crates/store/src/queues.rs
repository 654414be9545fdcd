//! What admission publishes: the queues' state, and budget events.

use jiff::Timestamp;
use serde::Serialize;
use slipway_messages::queues::{CloudEvent, Queue};
use sqlx::{PgExecutor, types::Json};

use crate::{Result, Store, json};

impl Store {
    pub async fn queues(&self) -> Result<Vec<Queue>> {
        let sql = "SELECT view, to_json(observed_at) FROM queues WHERE cluster = $1 ORDER BY name";
        let query = sqlx::query_as::<_, (Json<Queue>, Json<Timestamp>)>(sql).bind(&*self.cluster);
        let rows = self.call(query.fetch_all(&self.pool)).await?.into_iter();
        Ok(rows.map(|(view, time)| Queue { observed_at: time.0, ..view.0 }).collect())
    }

    /// Stores the views that have changed, confirms the rest of `names`, and drops all others.
    pub async fn put_queues(&self, changed: &[&Queue], names: &[&str]) -> Result<()> {
        let query = sqlx::query(
            "WITH dropped AS (DELETE FROM queues WHERE cluster = $1 AND name <> ALL($2)),
             confirmed AS (
                 UPDATE queues SET observed_at = now()
                 WHERE cluster = $1 AND name = ANY($2) AND name <> ALL($3))
             INSERT INTO queues SELECT $1, name, view::json, now()
             FROM unnest($3::text[], $4::text[]) AS given(name, view)
             ON CONFLICT (cluster, name) DO UPDATE SET view = excluded.view, observed_at = now()",
        );
        let views = changed.iter().map(json::encode).collect::<Result<Vec<_>>>()?;
        let changed = Vec::from_iter(changed.iter().map(|queue| queue.name.as_str()));
        let query = query.bind(&*self.cluster).bind(names).bind(changed).bind(views);
        self.call(query.execute(&self.pool)).await.map(drop)
    }

    /// Puts an event in the outbox. Returns whether it is new.
    pub async fn add_bulletin(&self, event: &CloudEvent<impl Serialize>) -> Result<bool> {
        Ok(self.add_bulletins(&self.pool, std::slice::from_ref(event)).await? > 0)
    }

    pub(crate) async fn add_bulletins(
        &self,
        to: impl PgExecutor<'_>,
        events: &[CloudEvent<impl Serialize>],
    ) -> Result<u64> {
        let query = sqlx::query(
            "INSERT INTO events (cluster, id, subject, payload)
             SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[]) ON CONFLICT DO NOTHING",
        );
        let query = query
            .bind(&*self.cluster)
            .bind(Vec::from_iter(events.iter().map(|event| &*event.id)))
            .bind(Vec::from_iter(events.iter().map(|event| &*event.nats_subject)))
            .bind(events.iter().map(json::encode).collect::<Result<Vec<_>>>()?);
        Ok(self.call(query.execute(to)).await?.rows_affected())
    }
}
