//! The outbox: numbering committed events, and keeping track of which are published.

use std::time::Duration;

use sqlx::{Postgres, Transaction};

use crate::{Result, Store};

/// A numbered event, as it goes on the wire.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct OutboxEvent {
    pub cursor: i64,
    pub id: String,
    pub subject: String,
    pub payload: String,
}

/// How far publishing has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, sqlx::FromRow)]
pub struct OutboxPosition {
    /// The stream has every event up to this cursor.
    pub published: i64,
    /// The stream's last sequence number at that point.
    #[sqlx(try_from = "i64")]
    pub stream_sequence: u64,
}

/// The events that are not yet published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, sqlx::FromRow)]
pub struct Backlog {
    /// The cursor of the last published event.
    pub published: i64,
    pub events: i64,
}

/// The lock on publishing, which one process holds at a time. Dropping it records nothing.
pub struct OutboxLock<'a> {
    store: &'a Store,
    transaction: Transaction<'static, Postgres>,
    pub position: OutboxPosition,
}

impl Store {
    /// Gives cursors to at most `limit` committed events, oldest first. Returns how many.
    pub async fn number_events(&self, limit: u32) -> Result<u32> {
        let mut transaction = self.exclusive("numbering").await?;
        let query = sqlx::query(
            "WITH fresh AS (
                 SELECT id, row_number() OVER (ORDER BY position) AS place
                 FROM (SELECT id, position FROM events WHERE cluster = $1 AND cursor IS NULL
                       ORDER BY position LIMIT $2) AS oldest
             ), counter AS (
                 INSERT INTO outbox (cluster, numbered)
                 SELECT $1, count(*) FROM fresh HAVING count(*) > 0
                 ON CONFLICT (cluster) DO UPDATE SET numbered = outbox.numbered + excluded.numbered
                 RETURNING numbered - (SELECT count(*) FROM fresh) AS previous
             )
             UPDATE events SET cursor = previous + place FROM fresh, counter
             WHERE cluster = $1 AND events.id = fresh.id",
        );
        let query = query.bind(&*self.cluster).bind(i64::from(limit));
        let numbered = self.call(query.execute(&mut *transaction)).await?.rows_affected();
        self.call(transaction.commit()).await?;
        Ok(numbered.try_into().unwrap_or(limit))
    }

    /// The cursor of the newest numbered event, or 0.
    pub async fn last_cursor(&self) -> Result<i64> {
        let query = sqlx::query_scalar("SELECT numbered FROM outbox WHERE cluster = $1");
        Ok(self.call(query.bind(&*self.cluster).fetch_optional(&self.pool)).await?.unwrap_or(0))
    }

    pub async fn backlog(&self) -> Result<Backlog> {
        let query = sqlx::query_as(
            "SELECT coalesce(max(published), 0) AS published,
                    coalesce(max(numbered - published), 0)
                    + (SELECT count(*) FROM events WHERE cluster = $1 AND cursor IS NULL) AS events
             FROM outbox WHERE cluster = $1",
        );
        self.call(query.bind(&*self.cluster).fetch_one(&self.pool)).await
    }

    pub async fn lock_outbox(&self) -> Result<OutboxLock<'_>> {
        let mut transaction = self.exclusive("publishing").await?;
        let query =
            sqlx::query_as("SELECT published, stream_sequence FROM outbox WHERE cluster = $1");
        let row = self.call(query.bind(&*self.cluster).fetch_optional(&mut *transaction)).await?;
        Ok(OutboxLock { store: self, transaction, position: row.unwrap_or_default() })
    }
}

impl OutboxLock<'_> {
    /// Up to `limit` events, ending with the first that takes them past `bytes`.
    pub async fn events_after(
        &mut self,
        cursor: i64,
        limit: u32,
        bytes: u32,
    ) -> Result<Vec<OutboxEvent>> {
        let query = sqlx::query_as(
            "SELECT cursor, id, subject, payload
             FROM (SELECT *, sum(octet_length(payload)) OVER (ORDER BY cursor) AS total
                   FROM (SELECT cursor, id, subject, payload FROM events
                         WHERE cluster = $1 AND cursor > $2 ORDER BY cursor LIMIT $3) AS next
                  ) AS sized
             WHERE total - octet_length(payload) < $4 ORDER BY cursor",
        );
        let query = query.bind(&*self.store.cluster).bind(cursor).bind(i64::from(limit));
        self.store.call(query.bind(i64::from(bytes)).fetch_all(&mut *self.transaction)).await
    }

    pub async fn cursor_of(&mut self, id: &str) -> Result<Option<i64>> {
        let query = sqlx::query_scalar(
            "SELECT cursor FROM events WHERE cluster = $1 AND id = $2 AND cursor IS NOT NULL",
        );
        let query = query.bind(&*self.store.cluster).bind(id.replace('\0', ""));
        self.store.call(query.fetch_optional(&mut *self.transaction)).await
    }

    /// The cursor of the newest event that is older than `age`, or 0.
    pub async fn cursor_older_than(&mut self, age: Duration) -> Result<i64> {
        let query = sqlx::query_scalar(
            "SELECT cursor FROM events
             WHERE cluster = $1 AND cursor IS NOT NULL
               AND recorded_at < now() - make_interval(secs => $2)
             ORDER BY cursor DESC LIMIT 1",
        );
        let query = query.bind(&*self.store.cluster).bind(age.as_secs_f64());
        Ok(self.store.call(query.fetch_optional(&mut *self.transaction)).await?.unwrap_or(0))
    }

    pub async fn finish(mut self, position: OutboxPosition) -> Result<()> {
        if position != self.position {
            let query = sqlx::query(
                "INSERT INTO outbox (cluster, published, stream_sequence) VALUES ($1, $2, $3)
                 ON CONFLICT (cluster) DO UPDATE SET published = $2, stream_sequence = $3",
            );
            let query = query.bind(&*self.store.cluster).bind(position.published);
            let query = query.bind(position.stream_sequence.cast_signed());
            self.store.call(query.execute(&mut *self.transaction)).await?;
        }
        self.store.call(self.transaction.commit()).await
    }
}
