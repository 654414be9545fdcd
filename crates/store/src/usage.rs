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
        let boundaries = report.boundaries();
        let mut sql = Sql::new("SELECT place, jsonb_build_object(");
        let mut terms = sql.separated(", ");
        for (number, term) in report.group_by.iter().enumerate() {
            terms.push_bind(term.name()).push(format_args!("term{number}"));
        }
        sql.push(
            ") AS terms, resource, round(sum(nano_seconds) / 3600e9, 9)::float8
             FROM (SELECT place, resource, nano_seconds",
        );
        for (number, term) in report.group_by.iter().enumerate() {
            term.push_value(sql.push(", ")).push(format_args!(" AS term{number}"));
        }
        report.push_parts(sql.push(" FROM ("), &boundaries);
        report.jobs.push(&self.cluster, sql.push(") AS parts"));
        sql.push(") AS named GROUP BY place, resource");
        for number in 0..report.group_by.len() {
            sql.push(format_args!(", term{number}"));
        }
        sql.push(" ORDER BY place, terms, resource LIMIT ").push_bind(i64::from(limit));

        let query = sql.build_query_as::<(i64, Json<_>, String, f64)>();
        let rows = self.call(query.fetch_all(&self.pool)).await?;
        let usage = |(place, Json(group), resource, hours)| {
            let to = place as usize;
            Usage { from: boundaries[to - 1], to: boundaries[to], group, resource, hours }
        };
        Ok(rows.into_iter().map(usage).collect())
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
                          ELSE (SELECT least(now(), seen_at + interval '150s')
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

impl GroupBy {
    fn name(&self) -> String {
        match self {
            Self::Queue => "queue",
            Self::Namespace => "namespace",
            Self::Flavor => "flavor",
            Self::User => "user",
            Self::Job => "job",
            Self::Time => "time",
            Self::Label(key) => return format!("label:{key}"),
        }
        .to_owned()
    }

    fn push_value<'a>(&self, sql: &'a mut Sql) -> &'a mut Sql {
        match self {
            Self::Queue => sql.push("coalesce(queue, '')"),
            Self::Namespace => sql.push("namespace"),
            Self::Flavor => sql.push("coalesce(flavor, '')"),
            Self::User => sql.push("coalesce(username, '')"),
            Self::Job => sql.push("concat_ws('/', namespace, kind, name)"),
            Self::Time => sql.push("activity"),
            Self::Label(key) => sql.push("coalesce(labels->>").push_bind(key).push(", '')"),
        }
    }
}

impl UsageReport<'_> {
    /// Selects the `nano_seconds` of each `resource` that were used in each period, whose `place`
    /// counts from 1. Rollups stand for the charges that have ended, where they can.
    fn push_parts(&self, sql: &mut Sql, boundaries: &[Timestamp]) {
        let boundaries = Vec::from_iter(boundaries.iter().map(Timestamp::to_string));
        let starts = &boundaries[..boundaries.len() - 1];
        let rollups = self.rollup_period();
        if let Some(period) = rollups {
            // Outside a subquery, Postgres would parse the times again for each row.
            sql.push(format_args!("SELECT {OWNER}, resource, width_bucket(start, (SELECT "));
            sql.push_bind(starts).push(format_args!(
                "::timestamptz[])) AS place, nano_seconds FROM usage_rollups
                 WHERE period = '{period}' AND start >= '{}' AND start < '{}'
                 UNION ALL SELECT {OWNER}, resource, place",
                self.from, self.to
            ));
        } else {
            sql.push("SELECT *");
        }
        sql.push(
            ", amount::numeric * seconds AS nano_seconds
             FROM all_charges, jsonb_each_text(nanos) AS n(resource, amount), unnest(",
        );
        sql.push_bind(starts).push("::timestamptz[], ").push_bind(&boundaries[1..]);
        sql.push("::timestamptz[]) WITH ORDINALITY AS p(since, until, place), ");
        sql.push(match self.group_by.contains(&GroupBy::Time) {
            true => {
                "slipway_activities(
                     cluster, uid, greatest(started_at, since), least(ended_at, until))"
            }
            false => {
                "LATERAL (SELECT extract(epoch FROM
                     least(ended_at, until) - greatest(started_at, since))::numeric) AS t(seconds)"
            }
        });
        sql.push(" WHERE started_at < until AND coalesce(ended_at, 'infinity') ");
        sql.push(if rollups.is_some() { "= 'infinity'" } else { "> since" });
    }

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
