//! `slipway history`.

use std::process::ExitCode;

use serde_json::json;
use slipway_client::JobFilter;

use crate::connection::explain_server;
use crate::jobs::list;
use crate::kinds::Kind;
use crate::output::Format;
use crate::target::Target;
use crate::terminal;

const LARGEST_PAGE: u32 = 1000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only the jobs that have had this NAME or KIND/NAME
    #[arg(conflicts_with = "kind")]
    job: Option<Target>,
    /// The most jobs to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    #[command(flatten)]
    list: list::Args,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (server, namespace) = args.list.connection.server().await?;
    let mut filter = JobFilter::default();
    filter.namespace = (!args.list.all_namespaces).then(|| namespace.clone());
    filter.kind =
        Kind::query(&args.job.as_ref().map_or_else(|| args.list.kinds(), |job| job.kinds.clone()));
    filter.name = args.job.as_ref().map(|job| job.name.clone());
    filter.phase = args.list.phase;
    filter.label_selector.clone_from(&args.list.selector);

    let (mut jobs, mut room) = (Vec::new(), args.limit);
    while room > 0 {
        filter.page_size = Some(room.min(LARGEST_PAGE));
        let page = server.jobs(&filter).await.map_err(explain_server)?;
        room = room.saturating_sub(page.items.len().try_into()?);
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
        terminal::note(&format!("These are the newest {}; --limit shows more.", jobs.len()));
    }
    Ok(ExitCode::SUCCESS)
}
