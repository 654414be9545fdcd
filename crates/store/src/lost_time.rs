//! The spans of jobs' time, and the GPU time that was lost in them.
//!
//! Lost time is where a span meets a charge. Two services write those, in any order, so a span goes
//! into the totals only once the meter is well past it. Until then each read works it out.

use std::ops::Range;

use jiff::Timestamp;
use slipway_messages::clock::Span;
use slipway_messages::time_split::{Loss, LostTime};

use crate::filter::push_time;
use crate::{Filter, Result, Sql, Store, Writer};

impl Writer<'_> {
    /// Adds spans, each with its job's UID.
    pub async fn add_spans(&mut self, spans: &[(&str, Span)]) -> Result<()> {
        let sql = r#"
            INSERT INTO time_spans (cluster, uid, began, ended, activity, cause, culprit, pending)
            SELECT $1, pair->>0, start, "end", activity, cause, node, cause IS NOT NULL
            FROM jsonb_array_elements($2::jsonb) AS pair,
                 jsonb_to_record(pair->1) AS s(
                     start timestamptz, "end" timestamptz, activity text, cause text, node text)
            WHERE start < "end"
            ON CONFLICT DO NOTHING"#;
        self.insert(sql, spans).await
    }
}

impl Store {
    /// Adds up to `limit` spans to the totals of lost time, and returns how many.
    pub async fn roll_up_losses(&self, limit: u32) -> Result<u32> {
        let mut transaction = self.exclusive("losses").await?;
        let query = sqlx::query_scalar::<_, i64>(
            "WITH due AS (
                 UPDATE time_spans SET pending = false WHERE ctid = ANY(ARRAY(
                     SELECT ctid FROM time_spans
                     WHERE cluster = $1 AND pending
                       AND ended < least(now(), (SELECT seen_at FROM meters WHERE cluster = $1))
                                   - interval '10 minutes'
                     ORDER BY ended LIMIT $2))
                 RETURNING *
             ), held AS (
                 SELECT namespace, namespace_uid, api_version, kind, queue, cause, culprit,
                        held_from, held_until, sum(gpus) AS gpus
                 FROM due, slipway_gpus_held(cluster, uid, began, ended)
                 GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
             ), added AS (
                 INSERT INTO loss_rollups AS r
                 SELECT $1, period, date_trunc(period, hour, 'UTC'), namespace, namespace_uid,
                        api_version, kind, queue, cause, coalesce(culprit, ''),
                        sum(gpus * date_part('epoch',
                            least(held_until, hour + interval '1h') - greatest(held_from, hour)))
                 FROM held, (VALUES ('hour'), ('day')) AS p(period),
                      generate_series(date_trunc('hour', held_from, 'UTC'), held_until, '1h') AS hour
                 WHERE hour < held_until
                 GROUP BY 2, 3, 4, 5, 6, 7, 8, 9, 10
                 ON CONFLICT ON CONSTRAINT loss_rollups_pkey
                 DO UPDATE SET gpu_seconds = r.gpu_seconds + excluded.gpu_seconds)
             SELECT count(*) FROM due",
        );
        let query = query.persistent(false).bind(&*self.cluster).bind(i64::from(limit));
        let count = self.call(query.fetch_one(&mut *transaction)).await?;
        self.call(transaction.commit()).await?;
        Ok(count.try_into().unwrap_or(limit))
    }

    /// The GPU-hours lost in whole hours or days, up to now, with the `most_nodes` worst nodes. The
    /// filter may set only what [`Self::rollups`] takes.
    pub async fn lost_time(
        &self,
        filter: &Filter,
        hourly: bool,
        span: Range<Timestamp>,
        most_nodes: usize,
    ) -> Result<LostTime> {
        let mut sql = Sql::new("WITH asked(since, until) AS NOT MATERIALIZED (SELECT ");
        push_time(push_time(&mut sql, span.start).push(", "), span.end).push(
            "), lost AS (
                 SELECT cause, culprit, sum(gpu_seconds) AS seconds FROM (
                     SELECT cluster, namespace, namespace_uid, api_version, kind, queue, cause,
                            culprit, gpu_seconds
                     FROM loss_rollups, asked WHERE start >= since AND start < until AND period = ",
        );
        sql.push_bind(if hourly { "hour" } else { "day" }).push(
            "        UNION ALL
                     SELECT cluster, namespace, namespace_uid, api_version, kind, queue, cause,
                            coalesce(culprit, ''), gpus * date_part('epoch', held_until - held_from)
                     FROM (SELECT cluster, uid, began, ended, cause, culprit FROM time_spans
                           WHERE pending
                           UNION ALL
                           SELECT cluster, uid, began, ended, cause, culprit FROM open_time_spans
                           WHERE cause IS NOT NULL) AS spans,
                          asked,
                          slipway_gpus_held(
                              cluster, uid, greatest(began, since), least(ended, until, now()))
                 ) AS parts",
        );
        filter.push(&self.cluster, &mut sql);
        sql.push(format_args!(
            " GROUP BY cause, culprit)
             (SELECT false, cause, sum(seconds) / 3600 FROM lost GROUP BY 2)
             UNION ALL
             (SELECT true, culprit, sum(seconds) / 3600 FROM lost WHERE culprit <> ''
              GROUP BY 2 ORDER BY 3 DESC, 2 LIMIT {most_nodes})
             ORDER BY 3 DESC, 2"
        ));
        let query = sql.build_query_as::<(bool, String, f64)>().persistent(false);
        let mut lost = LostTime::default();
        for (is_node, name, gpu_hours) in self.call(query.fetch_all(&self.pool)).await? {
            let list = if is_node { &mut lost.by_node } else { &mut lost.by_cause };
            list.push(Loss { name, gpu_hours });
        }
        Ok(lost)
    }
}
