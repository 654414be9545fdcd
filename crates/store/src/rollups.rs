//! Totals, which triggers keep up to date as jobs are written.

use std::{collections::BTreeMap, num::ParseIntError, ops::Range};

use jiff::Timestamp;
use slipway_messages::stats::StatsGroup;
use slipway_resources::lifecycle::Phase;
use sqlx::types::Json;

use crate::{Filter, Result, Sql, Store, filter::push_time};

/// Totals for one group of jobs in one hour or one day.
#[derive(Clone, Debug, Default, sqlx::FromRow)]
pub struct Rollup {
    /// Seconds since 1970.
    pub start: i64,
    pub group: String,
    pub created: i64,
    pub started: i64,
    pub succeeded: i64,
    pub failed: i64,
    pub deleted: i64,
    /// Histograms of durations: one bucket for under a second, then four for each doubling.
    #[sqlx(try_from = "ArrayText")]
    pub waits: Vec<i32>,
    #[sqlx(try_from = "ArrayText")]
    pub runs: Vec<i32>,
    #[sqlx(json)]
    pub nodes: BTreeMap<String, i64>,
}

/// An array of integers as text, such as `{0,2,1}`. A histogram is mostly zeros, so that is a
/// quarter the size of the binary form.
#[derive(sqlx::Type)]
#[sqlx(transparent, no_pg_array)]
struct ArrayText(String);

impl TryFrom<ArrayText> for Vec<i32> {
    type Error = ParseIntError;

    fn try_from(ArrayText(text): ArrayText) -> Result<Self, ParseIntError> {
        text.trim_matches(['{', '}']).split_terminator(',').map(str::parse).collect()
    }
}

/// The number of unfinished jobs with one phase and one request.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct UnfinishedJobs {
    pub phase: String,
    #[sqlx(json)]
    pub resources: BTreeMap<String, String>,
    pub jobs: i64,
}

impl Store {
    /// The filter may set only `visible`, `namespace` and `queue`.
    pub async fn rollups(
        &self,
        filter: &Filter,
        hourly: bool,
        span: Range<Timestamp>,
        group: Option<StatsGroup>,
        limit: u32,
    ) -> Result<Vec<Rollup>> {
        let column = match group {
            None => "''",
            Some(StatsGroup::Namespace) => "namespace",
            Some(StatsGroup::Kind) => "kind",
            Some(StatsGroup::Queue) => "queue",
        };
        let mut sql = Sql::new(format!(
            "SELECT date_part('epoch', start)::bigint AS start, {column} AS group, created,
                    started, succeeded, failed, deleted, waits::text, runs::text, nodes
             FROM rollups"
        ));
        filter.push(&self.cluster, &mut sql);
        if filter.namespace.is_none() {
            let by_namespace = group == Some(StatsGroup::Namespace);
            sql.push(if by_namespace { " AND namespace <> ''" } else { " AND namespace = ''" });
        }
        sql.push(" AND period = ").push_bind(if hourly { "hour" } else { "day" });
        push_time(sql.push(" AND start >= "), span.start);
        push_time(sql.push(" AND start < "), span.end).push(format_args!(" LIMIT {limit}"));
        self.call(sql.build_query_as().persistent(false).fetch_all(&self.pool)).await
    }

    pub async fn unfinished_jobs(&self, filter: &Filter) -> Result<Vec<UnfinishedJobs>> {
        let open = Phase::ALL.iter().filter(|phase| !phase.is_finished());
        let mut sql = Sql::new("SELECT phase, resources, count(*) AS jobs FROM jobs");
        filter.push(&self.cluster, &mut sql);
        sql.push(" AND phase = ANY(").push_bind(Vec::from_iter(open.map(|phase| phase.as_str())));
        let query = sql.push(") GROUP BY phase, resources").build_query_as();
        self.call(query.persistent(false).fetch_all(&self.pool)).await
    }

    /// The namespaces that were active in the last 90 days, the latest first, each with the
    /// `apiVersion` and `kind` of its jobs.
    pub async fn active_namespaces(
        &self,
        limit: u32,
    ) -> Result<Vec<(String, Vec<(String, String)>)>> {
        let query = sqlx::query_as::<_, (String, Json<_>)>(
            "SELECT namespace, json_agg(json_build_array(api_version, kind))
             FROM (SELECT namespace, api_version, kind, max(start) AS latest FROM rollups
                   WHERE cluster = $1 AND period = 'day' AND namespace <> ''
                     AND start > now() - interval '90 days'
                   GROUP BY 1, 2, 3) AS kinds
             GROUP BY namespace ORDER BY max(latest) DESC, namespace LIMIT $2",
        );
        let query = query.persistent(false).bind(&*self.cluster).bind(i64::from(limit));
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|(name, Json(kinds))| (name, kinds)).collect())
    }
}
