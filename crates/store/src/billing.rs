//! Usage events, which cover each charge exactly once.

use jiff::Timestamp;
use slipway_messages::queues::UsageSpan;
use sqlx::AssertSqlSafe;

use crate::ledger::job_json;
use crate::trim::trim_usage;
use crate::{Result, Store};

/// One transaction bills at most this many rows, and no more once it has read this many bytes.
const BILLING_BATCH: i64 = 500;
const BILLING_BYTES: i64 = 1 << 20;

/// A table with charges.
struct Source {
    table: &'static str,
    /// Until when its open rows are billed, given the last midnight as `$2`.
    open_until: &'static str,
    /// The fields of an event that only it has.
    fields: &'static str,
    /// The user of a row whose job has none, as a pod group has not.
    of_pod: &'static str,
}

const SOURCES: [Source; 2] = [
    Source { table: "grants", open_until: "$2::timestamptz", fields: "", of_pod: "" },
    // An event cannot be taken back, so a day is billed only once the meter is well past its end.
    Source {
        table: "charges",
        open_until: "least($2::timestamptz, (
            SELECT date_trunc('day', coalesce(seen_at, 'epoch') - interval '1 minute', 'UTC')
            FROM meters WHERE cluster = $1))",
        fields: ", 'pod', pod, 'podUid', CASE WHEN pod IS NOT NULL THEN id END, 'node', node",
        of_pod: ", (SELECT username FROM submitters AS s WHERE s.cluster = $1 AND s.uid = due.id)",
    },
];

impl Store {
    /// Puts usage events in the outbox, for ended charges and for the whole days of open ones.
    /// Returns whether more are due.
    pub async fn bill(&self, midnight: Timestamp) -> Result<bool> {
        let mut has_more = false;
        for source in &SOURCES {
            has_more |= self.bill_from(source, midnight).await?;
        }
        Ok(has_more)
    }

    async fn bill_from(&self, source: &Source, midnight: Timestamp) -> Result<bool> {
        let Source { table, open_until, fields, of_pod } = source;
        let job = job_json!();
        let mut transaction = self.exclusive("billing").await?;
        // A month at a time, since each day makes an event. A locked row keeps its `ctid`.
        let due =
            sqlx::query_as::<_, (String, String, String, String, i64)>(AssertSqlSafe(format!(
                "WITH due AS (
                 SELECT ctid AS place, *, least(coalesce(ended_at, {open_until}),
                     date_trunc('day', billed_until, 'UTC') + interval '744 hours') AS until
                 FROM {table}
                 WHERE cluster = $1 AND billed_until IS DISTINCT FROM ended_at
                   AND billed_until < coalesce(ended_at, {open_until})
                 LIMIT $3 FOR UPDATE SKIP LOCKED
             ), spans AS (
                 SELECT place, uid, until, ({job}::jsonb || jsonb_build_object(
                     'grant', number, 'queue', queue, 'flavor', flavor, 'labels', labels,
                     'user', coalesce(username{of_pod}), 'resources', resources, 'start', billed_until,
                     'end', until{fields}))::text AS held
                 FROM due LEFT JOIN submitters USING (cluster, uid)
             ), sized AS (
                 SELECT *, count(*) OVER () AS found,
                        sum(octet_length(held)) OVER (ROWS UNBOUNDED PRECEDING) AS total
                 FROM spans)
             SELECT place::text, until::text, uid, held, found FROM sized
             WHERE total - octet_length(held) < $4"
            )));
        let due = due.bind(&*self.cluster).bind(midnight.to_string()).bind(BILLING_BATCH);
        let due = self.call(due.bind(BILLING_BYTES).fetch_all(&mut *transaction)).await?;
        let Some(&(.., found)) = due.first() else {
            return self.call(transaction.commit()).await.map(|()| false);
        };
        let mut events = Vec::new();
        for (_, _, uid, held, _) in &due {
            match serde_json::from_str::<UsageSpan>(held) {
                Ok(mut held) => {
                    trim_usage(&mut held);
                    events.extend(held.events());
                }
                Err(_) => tracing::warn!(uid, "an unreadable charge gets no usage event"),
            }
        }
        self.add_bulletins(&mut *transaction, &events).await?;
        let mark = sqlx::query(AssertSqlSafe(format!(
            "UPDATE {table} SET billed_until = until::timestamptz
             FROM unnest($1::text[]::tid[], $2::text[]) AS billed(place, until)
             WHERE ctid = ANY($1::text[]::tid[]) AND ctid = place"
        )));
        let (places, ends): (Vec<_>, Vec<_>) = due.iter().map(|row| (&*row.0, &*row.1)).unzip();
        self.call(mark.bind(places).bind(ends).execute(&mut *transaction)).await?;
        self.call(transaction.commit()).await?;
        Ok(found == BILLING_BATCH || found > due.len() as i64)
    }
}
