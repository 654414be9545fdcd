//! `slipway history`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::{Span, SpanRelativeTo, Timestamp};
use serde_json::json;
use slipway_client::{JobFilter, Sort};

use crate::connection::explain_server;
use crate::jobs::list;
use crate::output::Format;
use crate::target::Target;
use crate::terminal;

const MAX_PAGE_SIZE: u32 = 1000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only the jobs that have had this NAME or KIND/NAME
    #[arg(conflicts_with = "kind")]
    job: Option<Target>,
    /// Only jobs under this queue
    #[arg(long)]
    queue: Option<String>,
    /// Only jobs created since then: 36h, 7d, or a time such as 2030-01-31T00:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only jobs created before then
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// The order; finished leaves out the jobs that have not succeeded or failed
    #[arg(long, default_value = "newest", value_parser = sort())]
    sort: Sort,
    /// The most jobs to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    #[command(flatten)]
    list: list::Args,
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || {
        let span = text.parse::<Span>()?.to_duration(SpanRelativeTo::days_are_24_hours())?;
        Timestamp::now().checked_sub(span)
    };
    text.parse().or_else(|_| ago()).map_err(|_| "write it like 36h, 7d or 2030-01-31T00:00:00Z")
}

fn sort() -> impl TypedValueParser<Value = Sort> {
    let names = PossibleValuesParser::new(["newest", "oldest", "name", "finished"]);
    names.try_map(|name| serde_json::from_value::<Sort>(name.into()))
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (server, namespace) = args.list.connection.server().await?;
    let mut filter = JobFilter::default();
    filter.namespace = (!args.list.all_namespaces).then(|| namespace.clone());
    filter.kind =
        args.job.as_ref().map_or_else(|| args.list.kinds(), |job| job.kinds.clone()).query();
    filter.name = args.job.as_ref().map(|job| job.name.clone());
    filter.search.clone_from(&args.list.search);
    filter.phase = args.list.phase;
    filter.created_after = args.since;
    filter.created_before = args.until;
    filter.queue = args.queue.clone();
    filter.sort = Some(args.sort);
    filter.label_selector.clone_from(&args.list.selector);

    let mut jobs = Vec::new();
    let mut remaining = args.limit;
    while remaining > 0 {
        filter.page_size = Some(remaining.min(MAX_PAGE_SIZE));
        let page = server.jobs(&filter).await.map_err(explain_server)?;
        remaining = remaining.saturating_sub(page.items.len().try_into()?);
        jobs.extend(page.items);
        filter.page_token = page.next_page_token;
        if filter.page_token.is_none() {
            break;
        }
    }
    match args.list.output.and_then(Format::encoding) {
        Some(encoding) => encoding.print(&json!({"items": jobs}))?,
        None => args.list.print_table(&jobs, &namespace)?,
    }
    if filter.page_token.is_some() {
        terminal::note(&format!("These are the first {}; --limit shows more.", jobs.len()));
    }
    Ok(())
}
