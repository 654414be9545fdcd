//! `slipway queues`.

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use slipway_client::{Queue, Waiter};
use slipway_resources::problem::suggestion;

use crate::connection::{Connection, explain_server};
use crate::output::{self, Format, Row};
use crate::terminal;

const STALE_AFTER: SignedDuration = SignedDuration::from_mins(1);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only this queue
    name: Option<String>,
    /// Show the waiting jobs of all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Another form than tables
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (server, namespace) = args.connection.server().await?;
    let scope = (!args.all_namespaces).then_some(namespace.as_str());
    let mut queues = server.queues(scope).await.map_err(explain_server)?;
    if let Some(name) = &args.name {
        let hint = suggestion(name, queues.iter().map(|queue| queue.name.as_str()));
        queues.retain(|queue| queue.name == *name);
        ensure!(!queues.is_empty(), "you can see no queue {name:?}{hint}");
    }
    let now = Timestamp::now();
    let observed_at = queues.iter().map(|it| it.observed_at).max();
    if let Some(time) = observed_at.filter(|time| now.duration_since(*time) > STALE_AFTER) {
        let age = output::span(time, now);
        terminal::note(&format!("This is {age} old. Check that the admission service is running."));
    }
    match args.output.and_then(Format::encoding) {
        Some(encoding) => encoding.print(&json!({"items": queues}))?,
        None if queues.is_empty() => terminal::note("No queues found."),
        None => terminal::print(&tables(&queues, args.output.is_some(), now))?,
    }
    Ok(())
}

fn tables(queues: &[Queue], wide: bool, now: Timestamp) -> String {
    let waiters = |queue: &Queue| {
        queue.waiters.iter().map(|waiter| waiter_row(waiter, wide, now)).collect::<Vec<_>>()
    };
    let table = |part: &dyn Fn(&Queue) -> Vec<Row>| {
        let named = |queue: &Queue, row: Row| [vec![("QUEUE", queue.name.clone())], row].concat();
        let rows = queues.iter().flat_map(|it| part(it).into_iter().map(|row| named(it, row)));
        let rows = Vec::from_iter(rows);
        (!rows.is_empty()).then(|| output::table(rows))
    };
    let tables = [table(&summary), table(&quotas), table(&budgets), table(&waiters)];
    Vec::from_iter(tables.into_iter().flatten()).join("\n\n")
}

fn summary(queue: &Queue) -> Vec<Row> {
    vec![vec![
        ("STATE", queue.status.state.to_string()),
        ("POOL", queue.pool.clone().unwrap_or_default()),
        ("ADMITTED", queue.status.admitted.to_string()),
        ("WAITING", queue.status.waiting.to_string()),
    ]]
}

fn quotas(queue: &Queue) -> Vec<Row> {
    let rows = queue.status.resources.iter().cloned().map(|quota| {
        vec![
            ("RESOURCE", quota.resource),
            ("FLAVOR", quota.flavor.unwrap_or_default()),
            ("QUOTA", quota.quota),
            ("USED", quota.used),
            ("BORROWED", quota.borrowed),
        ]
    });
    rows.collect()
}

fn budgets(queue: &Queue) -> Vec<Row> {
    let rows = queue.status.budgets.iter().cloned().map(|budget| {
        vec![
            ("BUDGET", budget.resource),
            ("FLAVOR", budget.flavor.unwrap_or_default()),
            ("HOURS", format!("{}/{}", budget.hours, budget.period)),
            ("SPENT", format!("{:.3}", budget.spent_hours)),
            ("RENEWS", output::time(budget.renews_at)),
        ]
    });
    rows.collect()
}

pub fn start(waiter: &Waiter, now: Timestamp) -> String {
    let wait = waiter.estimated_start.map(|start| output::span(now, start));
    wait.map_or_else(|| "unknown".to_owned(), |wait| format!("in {wait}"))
}

fn waiter_row(waiter: &Waiter, wide: bool, now: Timestamp) -> Row {
    let mut row = vec![
        ("POSITION", waiter.position.to_string()),
        ("NAMESPACE", waiter.namespace.clone()),
        ("NAME", waiter.name.clone()),
        ("PRIORITY", waiter.priority.to_string()),
        ("START", start(waiter, now)),
    ];
    if wide {
        row.extend([("KIND", waiter.kind.clone()), ("UID", waiter.uid.clone())]);
    }
    row.push(("WHY", waiter.message.clone()));
    row
}
