//! `slipway list`.

use slipway_client::Phase;

use crate::connection::Connection;
use crate::kinds::Kinds;
use crate::output::{self, Format};
use crate::target::{self, LiveJob};
use crate::terminal;

/// The flags that `list` and `history` share.
#[derive(clap::Args)]
pub struct Args {
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only jobs with these labels, such as team=vision
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// Only jobs with this in their name, in any case
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,
    /// Only jobs of this kind, such as pytorchjob, pytorchjob.kubeflow.org or job.batch
    #[arg(long, value_parser = Kinds::parse)]
    kind: Option<Kinds>,
    /// Only jobs in this phase, such as Running or Failed
    #[arg(long)]
    pub phase: Option<Phase>,
    /// How to print the jobs
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Args {
    pub fn kinds(&self) -> Kinds {
        self.kind.clone().unwrap_or_else(Kinds::all)
    }

    pub fn print_table(&self, jobs: &[slipway_client::Job], namespace: &str) -> anyhow::Result<()> {
        match jobs {
            [] if self.all_namespaces => terminal::note("No jobs found."),
            [] => terminal::note(&format!("No jobs found in the namespace {namespace}.")),
            _ => {
                let wide = self.output == Some(Format::Wide);
                terminal::print(&output::job_table(jobs, self.all_namespaces, wide))?;
            }
        }
        Ok(())
    }
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let cluster = args.connection.cluster().await?;
    let kinds = args.kinds();
    let search = args.search.as_deref().unwrap_or_default().to_lowercase();
    let found = target::list(&cluster, &kinds, args.all_namespaces, args.selector.as_deref());
    let (jobs, found): (Vec<_>, Vec<_>) = (found.await?.into_iter())
        .map(|found| (found.details().job, found))
        .filter(|(job, _)| args.phase.is_none_or(|phase| phase == job.phase))
        .filter(|(job, _)| job.name.contains(&search))
        .unzip();
    if let Some(encoding) = args.output.and_then(Format::encoding) {
        let objects = Vec::from_iter(found.into_iter().map(LiveJob::into_printable));
        return encoding.print(&output::list_of(&objects));
    }
    args.print_table(&jobs, &cluster.namespace)
}
