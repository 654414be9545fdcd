//! `slipway validate` and `slipway render`, which need no cluster.

pub mod input;
pub mod runtimes;
mod unserved;

use std::collections::BTreeSet;

use serde_json::Value;
use slipway_frameworks::Options;
use slipway_kinds::Kind;

use self::input::Files;
use self::runtimes::Elsewhere;
use crate::output::{self, Encoding};
use crate::{target, terminal};

#[derive(clap::Args)]
pub struct RenderArgs {
    #[command(flatten)]
    files: Files,
    /// The namespace of jobs that name none
    #[arg(short, long, default_value = "default", value_parser = target::parse_name)]
    namespace: String,
    /// YAML documents, or one v1 List in JSON
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Encoding,
}

pub fn validate(files: &Files) -> anyhow::Result<()> {
    let inputs = files.load(Elsewhere::Shipped)?;
    let (ours, others): (Vec<_>, Vec<_>) =
        inputs.iter().partition(|input| input.validate().is_some());
    for input in ours {
        let kind = input.kind.map_or(input.text("/kind").to_lowercase(), |kind| kind.to_string());
        terminal::print(&format!("{kind}/{} is valid", input.name()))?;
    }
    note_skipped(others);
    Ok(())
}

pub fn render(args: &RenderArgs) -> anyhow::Result<()> {
    let mut inputs = args.files.load(Elsewhere::ShippedOrFail)?;
    let mut objects = Vec::new();
    for input in &mut inputs {
        let Some(kind) = input.kind else { continue };
        if input.text("/metadata/namespace").is_empty() {
            input.document.object["metadata"]["namespace"] = args.namespace.as_str().into();
        }
        objects.extend(objects_of(kind, &input.with_runtime()));
    }
    match args.output {
        Encoding::Json => Encoding::Json.print(&output::list_of(&objects))?,
        Encoding::Yaml => {
            objects.iter().try_for_each(|object| Encoding::Yaml.print_next(object))?
        }
    }
    note_skipped(
        inputs.iter().filter(|input| input.kind.is_none() && !runtimes::is_runtime(input)),
    );
    Ok(())
}

/// The objects that the kind's reconciler creates for a valid manifest.
fn objects_of(kind: Kind, manifest: &Value) -> Vec<Value> {
    match kind {
        Kind::Training(kind) => {
            let job = slipway_frameworks::check(kind, manifest).job;
            job.map(|job| job.render(&Options::default())).unwrap_or_default()
        }
        // Whether a build needs a pod depends on its archive.
        Kind::BentoRequest | Kind::Workload => Vec::new(),
        Kind::RayService => slipway_ray::objects_of_service(manifest),
        Kind::RayCluster => slipway_ray::objects_of_cluster(manifest),
        Kind::RayJob => slipway_ray::objects_of_job(manifest),
    }
}

fn note_skipped<'a>(others: impl IntoIterator<Item = &'a input::Input>) {
    let kinds = BTreeSet::from_iter(others.into_iter().map(|input| input.text("/kind")));
    if !kinds.is_empty() {
        let kinds = Vec::from_iter(kinds).join(", ");
        terminal::note(&format!("passed over what Slipway does not run: {kinds}"));
    }
}
