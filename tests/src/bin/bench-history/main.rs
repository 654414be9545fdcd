//! Does reading history slow down as it grows, and does the status service keep up?
//!
//! Both sizes spread their jobs over the same 90 days, so the larger is ten times as dense. The
//! jobs are loaded by SQL, through the triggers, and read through the real server with RBAC on.

mod intake;
mod reading;
mod searches;

use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};
use slipway_tests::bench::{self, Flags, Scorecard};
use slipway_tests::{Private, Shape};
use sqlx::PgPool;

const JOBS_PER_STATEMENT: i64 = 10_000;
const NAMESPACES: u32 = 20;
/// The namespace of the reader who is not an administrator.
const TEAM: &str = "team-3";

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Load only the jobs' own rows, and time only searches
    #[arg(long)]
    search: bool,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let Args { search, .. } = Args::parse();
    let (small, samples, reported) =
        if bench::is_quick() { (1000, 5, 500) } else { (100_000, 40, 10_000) };
    let cluster = Private::start(Shape::ApiOnly).await;
    let server = cluster.serve("server", &[]).await;
    let database = PgPool::connect(&cluster.access.database_url).await?;
    let (token, uids) = tenant(&cluster).await?;
    let readers = reading::Readers::new(&server.url, &cluster.access.token, &token)?;

    let mut card = Scorecard::default();
    let mut timings = Vec::new();
    for numbers in [1..=small, small + 1..=small * 10] {
        let size = *numbers.end();
        let started = Instant::now();
        load(&database, numbers, &uids, search).await?;
        card.note(format!("{size} jobs are loaded, after {:.0?}", started.elapsed()));
        let mut cases = searches::cases(&database).await?;
        if !search {
            cases.extend(readers.cases(&database).await?);
        }
        timings.push(readers.time(cases, samples).await?);
    }
    reading::compare(&timings[0], &timings[1], &mut card);
    if !search {
        let rate = intake::reports_per_second(&cluster, &database, reported).await?;
        card.at_least("reports a second, at the larger size", rate, 2000.0);
    }
    Ok(card.finish())
}

/// The token of an account that reads one namespace, and the UID of each namespace.
async fn tenant(cluster: &Private) -> Result<(String, Value)> {
    for command in [
        format!("create namespace {TEAM}"),
        "create serviceaccount reader".to_owned(),
        "create role reader --verb=get,list --resource=*.kubeflow.org".to_owned(),
        format!("create rolebinding reader --role=reader --serviceaccount={TEAM}:reader"),
    ] {
        let words = Vec::from_iter(command.split(' ').chain(["--namespace", TEAM]));
        cluster.kubectl(&words).await.ok()?;
    }
    let token = cluster.kubectl(&["create", "token", "reader", "-n", TEAM]).await.ok()?;
    let names = (0..NAMESPACES).map(|number| format!("team-{number}"));
    let mut uids = Value::from_iter(names.map(|name| (name.clone(), json!(name))));
    uids[TEAM] = cluster.get(&format!("namespace/{TEAM}")).await?["metadata"]["uid"].take();
    Ok((token.trim().to_owned(), uids))
}

async fn load(
    database: &PgPool,
    numbers: RangeInclusive<i64>,
    uids: &Value,
    only_jobs: bool,
) -> Result<()> {
    // With the default of 1 GB, the load would spend its time in checkpoints.
    for setting in ["ALTER SYSTEM SET max_wal_size = '8GB'", "SELECT pg_reload_conf()"] {
        sqlx::raw_sql(setting).execute(database).await?;
    }
    let first = *numbers.start();
    let last = *numbers.end();
    for from in numbers.step_by(JOBS_PER_STATEMENT as usize) {
        let to = last.min(from + JOBS_PER_STATEMENT - 1);
        let query = sqlx::query(include_str!("load.sql")).persistent(false);
        let query = query.bind(from).bind(to).bind(first).bind(last).bind(uids.to_string());
        query.bind(only_jobs).execute(database).await?;
    }
    // As autovacuum would have, had the jobs come one by one.
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] {
        sqlx::raw_sql(statement).execute(database).await?;
    }
    Ok(())
}
