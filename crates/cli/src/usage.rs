//! `slipway usage`.

use jiff::Timestamp;
use serde_json::json;
use slipway_client::{Period, Usage, UsageQuery};

use crate::connection::{Connection, explain_server};
use crate::output::{self, Encoding};
use crate::terminal;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Count the jobs of all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only this queue's jobs
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Only jobs with these labels, such as team=vision
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Any of queue, namespace, flavor, user, job, time and label:KEY [default: queue,namespace,flavor]
    #[arg(long, value_name = "TERMS")]
    by: Option<String>,
    /// Give each day, week or month its own rows
    #[arg(long, value_parser = period)]
    period: Option<Period>,
    /// A date in UTC, or a time such as 2026-01-31T08:00:00Z [default: the start of this month]
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<Timestamp>,
    /// The end, which is left out [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<Timestamp>,
    /// Another form than a table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
    Csv,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (server, namespace) = args.connection.server().await?;
    let mut query = UsageQuery::default();
    query.namespace = (!args.all_namespaces).then_some(namespace);
    query.queue.clone_from(&args.queue);
    query.label_selector.clone_from(&args.selector);
    query.group_by.clone_from(&args.by);
    query.period = args.period;
    query.from = args.from;
    query.to = args.to;
    let rows = server.usage(&query).await.map_err(explain_server)?;
    match args.output {
        Some(Format::Json) => Encoding::Json.print(&json!({"items": rows}))?,
        Some(Format::Yaml) => Encoding::Yaml.print(&json!({"items": rows}))?,
        Some(Format::Csv) => terminal::print(slipway_messages::queues::csv(&rows).trim_end())?,
        None if rows.is_empty() => terminal::note("Nothing was used in that time."),
        None => terminal::print(&output::table(rows.iter().map(row)))?,
    }
    Ok(())
}

fn row(usage: &Usage) -> Vec<(String, String)> {
    let is_bytes = ["memory", "ephemeral-storage"].contains(&&*usage.resource)
        || usage.resource.starts_with("hugepages-");
    let hours = match is_bytes {
        true => format!("{:.3}Gi", usage.hours / f64::from(1 << 30)),
        false => format!("{:.3}", usage.hours),
    };
    let mut row = vec![("FROM".to_owned(), output::time(usage.from))];
    row.extend(usage.group.iter().map(|(term, value)| (term.to_uppercase(), value.clone())));
    row.extend([("RESOURCE".to_owned(), usage.resource.clone()), ("HOURS".to_owned(), hours)]);
    row
}

fn period(text: &str) -> Result<Period, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "expected day, week or month")
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let time = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse());
    time.map_err(|_| "expected a date such as 2026-01-31, or a time such as 2026-01-31T08:00:00Z")
}
