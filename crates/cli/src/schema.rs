//! `slipway schema`.

use crate::output::Encoding;

#[derive(clap::Args)]
pub struct Args {
    of: Subject,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    /// What the server gives at /openapi.json
    Openapi,
    /// The JSON Schema of a job's CloudEvents
    Events,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    Encoding::Json.print(&match args.of {
        Subject::Openapi => slipway_server::document(),
        Subject::Events => slipway_server::event_schema(),
    })
}
