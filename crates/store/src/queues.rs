//! What admission publishes: the queues' state, and budget and usage events.

use jiff::Timestamp;
use serde::Serialize;
use slipway_messages::queues::{CloudEvent, Queue, UsageSpan};
use sqlx::{PgExecutor, types::Json};

use crate::ledger::job_json;
use crate::trim::trim_usage;
use crate::{Result, Store, json};

/// One call bills at most this many grants, and no more once it has read this many bytes.
const BILLING_BATCH: i64 = 500;
const BILLING_BYTES: i64 = 1 << 20;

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

    /// Puts usage events in the outbox, for ended grants and for the whole days of open ones.
    /// Returns whether more are due.
    pub async fn bill(&self, midnight: Timestamp) -> Result<bool> {
        let mut transaction = self.exclusive("billing").await?;
        // A month at a time, since each day makes an event.
        let due = sqlx::query_as::<_, (String, i64, String, String, i64)>(concat!(
            "WITH due AS (
                 SELECT *, least(coalesce(ended_at, $2::timestamptz),
                     date_trunc('day', billed_until, 'UTC') + interval '744 hours') AS until
                 FROM grants
                 WHERE cluster = $1 AND billed_until IS DISTINCT FROM ended_at
                   AND billed_until < coalesce(ended_at, $2::timestamptz)
                 LIMIT $3 FOR UPDATE SKIP LOCKED
             ), spans AS (
                 SELECT uid, number, until, (",
            job_json!(),
            "::jsonb || jsonb_build_object(
                     'grant', number, 'queue', queue, 'flavor', flavor, 'labels', labels,
                     'resources', resources, 'start', billed_until, 'end', until))::text AS held
                 FROM due
             ), sized AS (
                 SELECT *, count(*) OVER () AS found,
                        sum(octet_length(held)) OVER (ROWS UNBOUNDED PRECEDING) AS total
                 FROM spans)
             SELECT uid, number, until::text, held, found FROM sized
             WHERE total - octet_length(held) < $4"
        ));
        let due = due.bind(&*self.cluster).bind(midnight.to_string()).bind(BILLING_BATCH);
        let due = self.call(due.bind(BILLING_BYTES).fetch_all(&mut *transaction)).await?;
        let Some(&(.., found)) = due.first() else {
            return self.call(transaction.commit()).await.map(|()| false);
        };
        let mut events = Vec::new();
        let mut billed = Vec::new();
        for (uid, number, until, held, _) in &due {
            match serde_json::from_str::<UsageSpan>(held) {
                Ok(mut held) => {
                    trim_usage(&mut held);
                    events.extend(held.events());
                }
                Err(_) => tracing::warn!(uid, number, "an unreadable grant gets no usage event"),
            }
            billed.push((uid, number, until));
        }
        self.add_bulletins(&mut *transaction, &events).await?;
        let mark = sqlx::query(
            r#"UPDATE grants SET billed_until = (b->>2)::timestamptz
               FROM jsonb_array_elements($2::jsonb) AS b
               WHERE cluster = $1 AND uid = (b->>0) COLLATE "C" AND number = (b->>1)::bigint"#,
        );
        let mark = mark.bind(&*self.cluster).bind(json::encode(&billed)?);
        self.call(mark.execute(&mut *transaction)).await?;
        self.call(transaction.commit()).await?;
        Ok(found == BILLING_BATCH || found > due.len() as i64)
    }

    async fn add_bulletins(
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
