//! Reading the ledger: what was used.

use jiff::Timestamp;
use slipway_messages::queues::Usage;
use slipway_resources::queue::Period;
use sqlx::{QueryBuilder, types::Json};

use crate::{Filter, Result, Store};

/// One term by which usage is divided.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupBy {
    Queue,
    Namespace,
    Flavor,
    Label(String),
}

pub struct UsageReport<'a> {
    /// It must not test the phase or the time of creation, which grants do not have.
    pub jobs: &'a Filter,
    pub group_by: &'a [GroupBy],
    pub period: Option<Period>,
    pub from: Timestamp,
    /// No later than now.
    pub to: Timestamp,
}

impl Store {
    /// At most `limit` rows, by time, group and resource.
    pub async fn usage(&self, report: &UsageReport<'_>, limit: u32) -> Result<Vec<Usage>> {
        let mut sql = QueryBuilder::new(
            "SELECT json_build_object(
                 'from', since, 'to', until, 'group', terms, 'resource', resource,
                 'hours', round(sum(amount::numeric * seconds) / 3600e9, 9)::float8)
             FROM (SELECT since, until, resource, amount, extract(epoch FROM
                       least(ended_at, until) - greatest(started_at, since))::numeric AS seconds,
                       jsonb_build_object(",
        );
        let mut terms = sql.separated(", ");
        for term in report.group_by {
            match term {
                GroupBy::Queue => terms.push("'queue', coalesce(queue, '')"),
                GroupBy::Namespace => terms.push("'namespace', namespace"),
                GroupBy::Flavor => terms.push("'flavor', coalesce(flavor, '')"),
                GroupBy::Label(key) => {
                    terms.push_bind(format!("label:{key}")).push("coalesce(labels->>");
                    terms.push_bind_unseparated(key).push_unseparated(", '')")
                }
            };
        }
        sql.push(") AS terms FROM grants, jsonb_each_text(nanos) AS n(resource, amount), unnest(");
        let cuts = Vec::from_iter(report.cuts().iter().map(Timestamp::to_string));
        sql.push_bind(&cuts[..cuts.len() - 1]).push("::timestamptz[], ").push_bind(&cuts[1..]);
        sql.push("::timestamptz[]) AS p(since, until)");
        report.jobs.push(&self.cluster, &mut sql);
        sql.push(
            " AND coalesce(ended_at, 'infinity') > since AND started_at < until) AS parts
             GROUP BY since, until, terms, resource ORDER BY since, terms, resource LIMIT ",
        );
        let query = sql.push_bind(i64::from(limit)).build_query_scalar::<Json<Usage>>();
        let rows = self.call(query.persistent(false).fetch_all(&self.pool)).await?;
        Ok(rows.into_iter().map(|row| row.0).collect())
    }
}

impl UsageReport<'_> {
    /// Both ends, and the start of each period between them.
    fn cuts(&self) -> Vec<Timestamp> {
        let next = |time: &Timestamp| Some(self.period?.around(*time).1).filter(|it| *it < self.to);
        std::iter::successors(Some(self.from), next).chain([self.to]).collect()
    }
}
