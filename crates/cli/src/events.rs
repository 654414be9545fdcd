//! `slipway events`.

use std::pin::pin;

use futures::StreamExt;
use slipway_client::{Event, EventFilter};

use crate::connection::{Connection, explain_server};
use crate::output::{self, Encoding};
use crate::target::Target;
use crate::{details, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// Only the events of jobs that have had this NAME or KIND/NAME
    job: Option<Target>,
    /// Keep printing events as they happen. Without a job or --replay, it starts from now
    #[arg(short, long)]
    follow: bool,
    /// Print past events before following
    #[arg(long, requires = "follow")]
    replay: bool,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only jobs with these labels, such as team=vision
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Print the CloudEvents; in JSON, one a line
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Encoding>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (server, namespace) = args.connection.server().await?;
    let scope = if args.all_namespaces {
        "any namespace".to_owned()
    } else {
        format!("the namespace {namespace}")
    };
    let mut filter = EventFilter::default();
    filter.namespace = (!args.all_namespaces).then_some(namespace);
    filter.kind = args.job.as_ref().and_then(|job| job.kinds.query());
    filter.name = args.job.as_ref().map(|job| job.name.clone());
    filter.label_selector.clone_from(&args.selector);
    filter.follow = args.follow;
    filter.cursor = (!args.follow || args.replay || args.job.is_some()).then_some(0);

    let mut events = pin!(server.events(filter).await.map_err(explain_server)?);
    if args.follow {
        terminal::note(&format!("Following events in {scope}."));
    }
    let mut printed_any = false;
    let mut warned = false;
    while let Some(next) = events.next().await {
        match next {
            Ok((_, event)) => {
                printed_any = true;
                warned = false;
                match args.output {
                    Some(encoding) => encoding.print_next(&event)?,
                    None => terminal::print(&line(&event, args.all_namespaces))?,
                }
            }
            Err(error) if !args.follow || !error.is_transient() => {
                return Err(explain_server(error));
            }
            Err(error) if !warned => {
                warned = true;
                terminal::note(&format!("warning: still trying; {}", explain_server(error)));
            }
            Err(_) => {}
        }
    }
    if !printed_any {
        terminal::note(&format!("No events found in {scope}."));
    }
    Ok(())
}

fn line(event: &Event, with_namespace: bool) -> String {
    let job = &event.data;
    let namespace = if with_namespace { format!("{}  ", job.namespace) } else { String::new() };
    let what = output::cell(&details::headline(event.name(), &job.reason, &job.message));
    let time = output::time(event.time);
    format!("{time}  {namespace}{}/{}  {what}", job.kind.to_lowercase(), job.name)
}
