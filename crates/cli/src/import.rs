//! `slipway import`, which needs no cluster.

use anyhow::bail;
use slipway_resources::kueue::import::{Imported, import};

use crate::manifests::input::{Files, invalid_input};
use crate::output::{self, Encoding};
use crate::target;

#[derive(clap::Subcommand)]
pub enum Source {
    /// Print Queues and PriorityClasses for Kueue's objects, and warn of what they cannot say
    Kueue(KueueArgs),
}

#[derive(clap::Args)]
pub struct KueueArgs {
    #[command(flatten)]
    files: Files,
    /// The namespace of LocalQueues that name none
    #[arg(short, long, default_value = "default", value_parser = target::parse_name)]
    namespace: String,
    /// YAML documents, or one v1 List in JSON
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Encoding,
}

pub fn run(Source::Kueue(args): &Source) -> anyhow::Result<()> {
    let (inputs, mut errors) = args.files.read()?;
    if errors > 0 {
        return Err(invalid_input(errors));
    }
    let objects = Vec::from_iter(inputs.iter().map(|input| &input.document.object));
    let Imported { objects, problems } = import(&objects, &args.namespace);
    for (input, problems) in inputs.iter().zip(&problems) {
        errors += input.report(input.document.warnings().iter().chain(problems.iter()));
    }
    if errors > 0 {
        return Err(invalid_input(errors));
    }
    if objects.is_empty() {
        bail!("the input has no ClusterQueue and no WorkloadPriorityClass");
    }
    match args.output {
        Encoding::Json => Encoding::Json.print(&output::list_of(&objects)),
        Encoding::Yaml => objects.iter().try_for_each(|object| Encoding::Yaml.print_next(object)),
    }
}
