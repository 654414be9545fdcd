//! `/api/v1/stats`. It reads roll-ups, so its cost does not grow with the number of past jobs.

mod periods;
mod sum;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use slipway_messages::stats::{
    GroupTally, NodeFailures, PeriodTally, Stats, StatsPeriod, StatsQuery, Unfinished,
};
use slipway_resources::lifecycle::Phase;
use slipway_resources::quantity::Quantity;
use slipway_store::{Rollup, UnfinishedJobs};

use self::sum::Sum;
use crate::Server;
use crate::access::Caller;
use crate::filter::JobSelection;
use crate::problem::{Failure, Query, Result};

const MAX_ROLLUPS: u32 = 50_000;
const MAX_NODES: usize = 20;

/// Counts, success rate and percentiles of the jobs that you may list, by period and group.
#[utoipa::path(get, path = "/api/v1/stats", tag = "stats", params(StatsQuery),
    responses((status = OK, description = "The totals", body = Stats), Failure))]
pub async fn get_stats(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<StatsQuery>,
) -> Result<Json<Stats>> {
    let StatsQuery { namespace, kind, api_version, queue, from, to, period, group_by } = query;
    let period = period.unwrap_or_default();
    let boundaries =
        periods::boundaries(period, from, to, Timestamp::now()).map_err(Failure::bad_request)?;
    let selection = JobSelection { namespace, kind, api_version, name: None, label_selector: None };
    let mut filter = selection.filter(&caller, "list").await?;
    filter.queue = queue.filter(|queue| !queue.is_empty());

    let span = boundaries[0]..boundaries[boundaries.len() - 1];
    let hourly = period == StatsPeriod::Hour;
    let (rollups, lost, unfinished_jobs) = tokio::try_join!(
        server.store.rollups(&filter, hourly, span.clone(), group_by, MAX_ROLLUPS + 1),
        server.store.lost_time(&filter, hourly, span, MAX_NODES),
        server.store.unfinished_jobs(&filter),
    )?;
    if rollups.len() > MAX_ROLLUPS as usize {
        return Err(Failure::bad_request(format!(
            "This needs over {MAX_ROLLUPS} rows of totals. Ask for a shorter span, for days in \
             place of hours, or for one namespace."
        )));
    }
    Ok(Json(Stats {
        lost,
        now: unfinished(&unfinished_jobs),
        ..tally(&boundaries, &rollups, group_by.is_some())
    }))
}

fn tally(boundaries: &[Timestamp], rollups: &[Rollup], grouped: bool) -> Stats {
    let starts = &boundaries[..boundaries.len() - 1];
    let mut cells = BTreeMap::<(Timestamp, &str), Sum>::new();
    if !grouped {
        cells.extend(starts.iter().map(|start| ((*start, ""), Sum::default())));
    }
    let mut nodes = BTreeMap::<&str, i64>::new();
    for rollup in rollups {
        let after = starts.partition_point(|start| start.as_second() <= rollup.start);
        cells.entry((starts[after.saturating_sub(1)], &rollup.group)).or_default().add(rollup);
        rollup.nodes.iter().for_each(|(node, jobs)| *nodes.entry(node).or_default() += jobs);
    }
    cells.retain(|_, sum| !grouped || !sum.is_empty());
    let mut total = Sum::default();
    let mut groups = BTreeMap::<&str, Sum>::new();
    for ((_, group), sum) in &cells {
        total.add(&sum.0);
        if grouped {
            groups.entry(group).or_default().add(&sum.0);
        }
    }
    let mut nodes = Vec::from_iter(nodes.into_iter().filter(|(_, jobs)| *jobs > 0));
    nodes.sort_by_key(|(_, jobs)| -jobs);
    let in_period = |((start, group), sum): ((Timestamp, &str), Sum)| PeriodTally {
        start,
        group: grouped.then(|| group.to_owned()),
        tally: sum.tally(),
    };
    let in_group =
        |(group, sum): (&str, Sum)| GroupTally { group: group.into(), tally: sum.tally() };
    let on_node = |(node, jobs): (&str, i64)| NodeFailures { node: node.into(), jobs: jobs as u64 };
    Stats {
        from: boundaries[0],
        to: boundaries[starts.len()],
        total: total.tally(),
        series: cells.into_iter().map(in_period).collect(),
        groups: groups.into_iter().map(in_group).collect(),
        nodes: nodes.into_iter().take(MAX_NODES).map(on_node).collect(),
        ..Stats::default()
    }
}

fn unfinished(groups: &[UnfinishedJobs]) -> Unfinished {
    let mut now = Unfinished::default();
    for UnfinishedJobs { phase, resources, jobs } in groups {
        *now.phases.entry(phase.clone()).or_default() += jobs.unsigned_abs();
        if phase != Phase::Running.as_str() {
            continue;
        }
        for (name, amount) in resources {
            let units = Quantity::parse(amount).map_or(0.0, |amount| amount.nanos() as f64 / 1e9);
            *now.resources.entry(name.clone()).or_default() += units * *jobs as f64;
        }
    }
    now
}
