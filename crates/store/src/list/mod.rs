//! Lists over many jobs, and over their events.

mod search;

use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_messages::rest::{Job, Sort};
use slipway_resources::lifecycle::Phase;

use crate::json::record_json;
use crate::page::parse_record_leniently;
use crate::{Filter, LabelRequirement, OutboxEvent, Result, RowPage, Sql, Store};

/// Counting stops at this many jobs when labels are compared for selectivity.
const LABEL_SAMPLE: i64 = 2000;

/// A batch of events ends with the one that takes it to this size.
const BATCH_BYTES: usize = 256 * 1024;

/// All matching events up to the cursor `through`.
pub struct EventBatch {
    pub events: Vec<OutboxEvent>,
    pub through: i64,
}

/// A request for one page of jobs.
#[derive(Clone, Debug)]
pub struct JobQuery<'a> {
    pub filter: &'a Filter,
    pub sort: Sort,
    /// The page starts just past this key, which is of the same sort.
    pub after: Option<&'a JobKey>,
    pub size: u32,
}

/// A job's position in a list: the sort, its name, its time and its UID. Page tokens encode it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobKey(Sort, String, Timestamp, String);

impl JobKey {
    pub fn of(job: &Job, sort: Sort) -> Self {
        let name = if sort == Sort::Name { job.name.clone() } else { String::new() };
        let finished = job.finished_at.filter(|_| sort == Sort::Finished);
        Self(sort, name, finished.unwrap_or(job.created_at), job.uid.clone())
    }

    pub fn sort(&self) -> Sort {
        self.0
    }
}

/// Where the rows of a page come from.
enum Source<'a> {
    /// An index of `jobs`, or else that of this label.
    Filter(Option<&'a LabelRequirement>),
    /// The index of names, for this text.
    Names(&'a str),
    Uids(Vec<String>),
}

impl Store {
    pub async fn jobs(&self, request: &JobQuery<'_>) -> Result<RowPage<Job>> {
        let source = match &request.filter.search {
            None => Source::Filter(self.driving_label(request).await?),
            Some(text) => {
                self.scan_names(request, text).await?.map_or(Source::Names(text), Source::Uids)
            }
        };
        let select = |sql: &mut Sql| {
            // The JSON is built outside, so that it is built only for the rows of the page.
            sql.push(concat!("SELECT ", record_json!(), " FROM ("));
            match source {
                Source::Filter(label) => request.push_rows(&self.cluster, label, sql),
                Source::Names(text) => request.push_by_name(&self.cluster, text, sql),
                Source::Uids(uids) => {
                    sql.push("SELECT j.* FROM unnest(").push_bind(uids).push(") AS chosen(id), ");
                    sql.push("LATERAL (SELECT * FROM jobs WHERE cluster = ");
                    sql.push_bind(&*self.cluster).push(" AND uid = id OFFSET 0) AS j");
                }
            }
            let order = request.order();
            let limit = request.size + 1;
            sql.push(format_args!(") AS page ORDER BY {order} LIMIT {limit}"));
        };
        self.page(request.size, select, |row| Some(parse_record_leniently(row)?.job)).await
    }

    /// The rarest label that the jobs must have, unless another index narrows the list further.
    async fn driving_label<'a>(
        &self,
        request: &JobQuery<'a>,
    ) -> Result<Option<&'a LabelRequirement>> {
        let Filter { name, uid, phase, labels, .. } = request.filter;
        let is_narrow = name.is_some() || uid.is_some() || !phase.is_none_or(Phase::is_finished);
        if is_narrow || !matches!(request.sort, Sort::Newest | Sort::Oldest) {
            return Ok(None);
        }
        let wanted = Vec::from_iter(labels.iter().filter(|label| !label.negated));
        if wanted.len() < 2 {
            return Ok(wanted.first().copied());
        }
        let mut sql = Sql::new("SELECT ARRAY[");
        for (position, label) in wanted.iter().enumerate() {
            sql.push(if position == 0 { "0::bigint" } else { ", 0" });
            for value in distinct_values(label) {
                sql.push(" + (SELECT count(*) FROM (SELECT FROM job_labels WHERE cluster = ");
                sql.push_bind(&*self.cluster).push(" AND key = ").push_bind(&label.key);
                if let Some(value) = value {
                    sql.push(" AND value = ").push_bind(value);
                }
                // Without the index's order, the planner may scan the table or read every match.
                sql.push(format_args!(
                    " ORDER BY created_at, uid LIMIT {LABEL_SAMPLE}) AS sample)"
                ));
            }
        }
        let query = sql.push("]").build_query_scalar::<Vec<i64>>().persistent(false);
        let counts = self.call(query.fetch_one(&self.pool)).await?;
        let rarest = wanted.into_iter().zip(counts).min_by_key(|(l, n)| (*n, l.values.is_empty()));
        Ok(rarest.map(|(label, _)| label))
    }

    /// The first events of matching jobs whose cursors lie in a range, in order.
    pub async fn events_between(
        &self,
        filter: &Filter,
        cursors: RangeInclusive<i64>,
    ) -> Result<EventBatch> {
        self.batch(cursors, |sql| filter.push(&self.cluster, sql)).await
    }

    /// `push_where` pushes a `WHERE` clause.
    pub(crate) async fn batch(
        &self,
        cursors: RangeInclusive<i64>,
        push_where: impl FnOnce(&mut Sql),
    ) -> Result<EventBatch> {
        let mut sql = Sql::new(
            "SELECT cursor, id, subject, payload FROM (
                 SELECT cursor, id, subject, payload,
                        sum(octet_length(payload)) OVER (ORDER BY cursor) AS bytes
                 FROM events JOIN jobs USING (cluster, uid)",
        );
        push_where(&mut sql);
        sql.push(" AND cursor BETWEEN ").push_bind(cursors.start());
        sql.push(" AND ").push_bind(cursors.end()).push(format_args!(
            ") AS sized WHERE bytes - octet_length(payload) < {BATCH_BYTES} ORDER BY cursor"
        ));
        let query = sql.build_query_as::<OutboxEvent>().persistent(false);
        let events = self.call(query.fetch_all(&self.pool)).await?;
        let is_full = events.iter().map(|event| event.payload.len()).sum::<usize>() >= BATCH_BYTES;
        let through = events.last().filter(|_| is_full).map_or(*cursors.end(), |last| last.cursor);
        Ok(EventBatch { events, through })
    }
}

/// Each of the label's values once, or `None` if any will do.
fn distinct_values(label: &LabelRequirement) -> impl Iterator<Item = Option<&String>> {
    let values = std::collections::BTreeSet::from_iter(label.values.iter().map(Some));
    values.into_iter().chain(label.values.is_empty().then_some(None))
}

impl JobQuery<'_> {
    fn order(&self) -> &'static str {
        match self.sort {
            Sort::Newest => "created_at DESC, uid DESC",
            Sort::Oldest => "created_at, uid",
            Sort::Name => "name, created_at, uid",
            Sort::Finished => "finished_at DESC, uid DESC",
        }
    }

    fn push_start(&self, sql: &mut Sql) {
        let Some(JobKey(_, name, time, uid)) = self.after else { return };
        match self.sort {
            Sort::Newest => sql.push(" AND (created_at, uid) < ("),
            Sort::Oldest => sql.push(" AND (created_at, uid) > ("),
            Sort::Name => sql.push(" AND (name, created_at, uid) > (").push_bind(name).push(", "),
            Sort::Finished => sql.push(" AND (finished_at, uid) < ("),
        };
        crate::filter::push_time(sql, *time).push(", ").push_bind(uid).push(")");
    }

    /// Selects the page's rows and one more. With a label, they may be out of order and too many.
    fn push_rows(&self, cluster: &str, label: Option<&LabelRequirement>, sql: &mut Sql) {
        if let Some(label) = label {
            return self.push_by_label(cluster, label, sql);
        }
        self.filter.push(cluster, sql.push("SELECT * FROM jobs"));
        if self.sort == Sort::Finished {
            sql.push(" AND finished_at IS NOT NULL");
        }
        self.push_start(sql);
        sql.push(format_args!(" ORDER BY {} LIMIT {}", self.order(), self.size + 1));
    }

    /// Scans `job_labels` in order for each of the label's values, and looks up each job until the
    /// page is full. `OFFSET 0` stops the planner from choosing another join order.
    fn push_by_label(&self, cluster: &str, label: &LabelRequirement, sql: &mut Sql) {
        for (position, value) in distinct_values(label).enumerate() {
            sql.push(if position == 0 { "(" } else { " UNION ALL (" });
            sql.push("SELECT j.* FROM (SELECT created_at, uid FROM job_labels WHERE cluster = ");
            sql.push_bind(cluster).push(" AND key = ").push_bind(&label.key);
            for (column, value) in [("value", value), ("namespace", self.filter.namespace.as_ref())]
            {
                if let Some(value) = value {
                    sql.push(format_args!(" AND {column} = ")).push_bind(value);
                }
            }
            self.filter.push_times(sql);
            self.push_start(sql);
            sql.push(") AS l, LATERAL (SELECT * FROM (SELECT * FROM jobs WHERE cluster = ");
            sql.push_bind(cluster).push(" AND uid = l.uid OFFSET 0) AS one");
            self.filter.push(cluster, sql);
            let direction = if self.sort == Sort::Newest { "DESC" } else { "ASC" };
            sql.push(format_args!(
                " OFFSET 0) AS j ORDER BY l.created_at {direction}, l.uid {direction} LIMIT {})",
                self.size + 1
            ));
        }
    }
}
