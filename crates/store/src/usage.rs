//! Usage reports and budgets' spending, from the charges.

use jiff::Timestamp;
use slipway_messages::queues::Usage;
use slipway_resources::queue::{Budget, Period};
use sqlx::types::Json;

use crate::{Filter, Result, Sql, Store, json};

/// The columns that charges share with their totals.
const OWNER: &str = "cluster, namespace, namespace_uid, api_version, kind, queue, flavor";

/// One dimension by which usage is grouped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupBy {
    Queue,
    Namespace,
    Flavor,
    Label(String),
    /// Who submitted the job.
    User,
    /// Its namespace, kind and name.
    Job,
    /// Whether it was starting, running, restarting or stalled.
    Time,
}

/// One budget in one period.
#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub queue: String,
    pub budget: Budget,
    /// A midnight in UTC.
    pub from: Timestamp,
}

pub struct UsageReport<'a> {
    /// It must not test the phase or the time of creation, which charges do not have.
    pub jobs: &'a Filter,
    pub group_by: &'a [GroupBy],
    pub period: Option<Period>,
    pub from: Timestamp,
    /// No later than now.
    pub to: Timestamp,
    /// `to` is now, so no charge has ended after it.
    pub until_now: bool,
}

impl Store {
    /// At most `limit` rows, by time, group and resource.
    pub async fn usage(&self, report: &UsageReport<'_>, limit: u32) -> Result<Vec<Usage>> {
        let mut sql = Sql::new(
            "SELECT json_build_object(
                 'from', since, 'to', until, 'group', terms, 'resource', resource,
                 'hours', round(sum(amount::numeric * seconds) / 3600e9, 9)::float8)
             FROM (SELECT since, until, resource, amount, seconds, jsonb_build_object(",
        );
        let mut terms = sql.separated(", ");
        for term in report.group_by {
            match term {
                GroupBy::Queue => terms.push("'queue', coalesce(queue, '')"),
                GroupBy::Namespace => terms.push("'namespace', namespace"),
                GroupBy::Flavor => terms.push("'flavor', coalesce(flavor, '')"),
                GroupBy::User => terms.push("'user', coalesce(username, '')"),
                GroupBy::Job => terms.push("'job', concat_ws('/', namespace, kind, name)"),
                GroupBy::Time => terms.push("'time', activity"),
                GroupBy::Label(key) => {
                    terms.push_bind(format!("label:{key}")).push("coalesce(labels->>");
                    terms.push_bind_unseparated(key).push_unseparated(", '')")
                }
            };
        }
        sql.push(") AS terms FROM ");
        match report.rollup_period() {
            None => sql.push("all_charges, jsonb_each_text(nanos) AS n(resource, amount)"),
            // Each rollup is treated as a charge that used the whole amount in one microsecond.
            Some(period) => sql.push(format_args!(
                "(SELECT {OWNER}, resource, nano_seconds * 1000000 AS amount, start AS started_at,
                         start + interval '1 microsecond' AS ended_at
                  FROM usage_rollups WHERE period = '{period}' AND start >= '{}'
                  UNION ALL
                  SELECT {OWNER}, key, value::numeric, started_at, ended_at
                  FROM all_charges, jsonb_each_text(nanos)
                  WHERE coalesce(ended_at, 'infinity') = 'infinity') AS held",
                report.from
            )),
        };
        sql.push(", unnest(");
        let boundaries = Vec::from_iter(report.boundaries().iter().map(Timestamp::to_string));
        sql.push_bind(&boundaries[..boundaries.len() - 1]).push("::timestamptz[], ");
        sql.push_bind(&boundaries[1..]).push("::timestamptz[]) AS p(since, until)");
        sql.push(match report.group_by.contains(&GroupBy::Time) {
            true => {
                ", slipway_activities(
                     cluster, uid, greatest(started_at, since), least(ended_at, until))"
            }
            false => {
                ", LATERAL (SELECT extract(epoch FROM
                     least(ended_at, until) - greatest(started_at, since))::numeric) AS t(seconds)"
            }
        });
        report.jobs.push(&self.cluster, &mut sql);
        sql.push(
            " AND coalesce(ended_at, 'infinity') > since AND started_at < until) AS parts
             GROUP BY since, until, terms, resource ORDER BY since, terms, resource LIMIT ",
        );
        let query = sql.push_bind(i64::from(limit)).build_query_scalar::<Json<Usage>>();
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|row| row.0).collect())
    }

    /// The resource-hours that each account has spent. Open charges stop counting when the meter
    /// has been silent for longer than a watch is, so that an outage spends no budget.
    pub async fn spent_hours(&self, accounts: &[Account]) -> Result<Vec<f64>> {
        if accounts.is_empty() {
            return Ok(Vec::new());
        }
        let query = sqlx::query_scalar(
            "WITH asked AS (
                 SELECT place, a->>0 AS queue, a->>1 AS resource, a->>2 AS flavor,
                        (a->>3)::timestamptz AS since
                 FROM jsonb_array_elements($2::jsonb) WITH ORDINALITY AS given(a, place)
             ), parts AS (
                 SELECT place, nano_seconds
                 FROM asked AS a JOIN usage_rollups AS r USING (queue, resource)
                 WHERE cluster = $1 AND period = 'day' AND start >= (SELECT min(since) FROM asked)
                   AND start >= since AND (a.flavor IS NULL OR r.flavor = a.flavor)
                 UNION ALL
                 SELECT place, (nanos->>resource)::numeric * greatest(0, extract(epoch FROM
                     CASE WHEN pod IS NULL THEN now()
                          ELSE (SELECT least(now(), seen_at + interval '90s')
                                FROM meters WHERE cluster = $1) END
                     - greatest(started_at, since))::numeric)
                 FROM asked AS a JOIN all_charges AS c USING (queue)
                 WHERE cluster = $1 AND coalesce(ended_at, 'infinity') = 'infinity'
                   AND (a.flavor IS NULL OR c.flavor = a.flavor))
             SELECT (coalesce(sum(nano_seconds), 0) / 3600e9)::float8
             FROM asked LEFT JOIN parts USING (place) GROUP BY place ORDER BY place",
        );
        let rows =
            accounts.iter().map(|it| (&it.queue, &it.budget.resource, &it.budget.flavor, it.from));
        let query = query.bind(&*self.cluster).bind(json::encode(&Vec::from_iter(rows))?);
        self.call(query.fetch_all(&self.pool)).await
    }
}

impl UsageReport<'_> {
    /// The coarsest rollups that give an exact answer. They know nothing of single jobs, and have no
    /// partial hours.
    fn rollup_period(&self) -> Option<&'static str> {
        let is_of_job = |it: &GroupBy| {
            matches!(it, GroupBy::Label(_) | GroupBy::User | GroupBy::Job | GroupBy::Time)
        };
        let needs_jobs = self.group_by.iter().any(is_of_job) || !self.jobs.labels.is_empty();
        let fits = |seconds: i128| {
            let is_edge = |time: Timestamp| time.as_nanosecond() % (seconds * 1_000_000_000) == 0;
            !needs_jobs && is_edge(self.from) && (self.until_now || is_edge(self.to))
        };
        [("day", 86_400), ("hour", 3600)].into_iter().find(|it| fits(it.1)).map(|it| it.0)
    }

    /// Both ends, and the start of each period between them.
    fn boundaries(&self) -> Vec<Timestamp> {
        let next =
            |time: &Timestamp| Some(self.period?.around(*time).end).filter(|it| *it < self.to);
        std::iter::successors(Some(self.from), next).chain([self.to]).collect()
    }
}
