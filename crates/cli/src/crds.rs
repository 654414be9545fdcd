//! `slipway crds`.

use std::path::PathBuf;

use anyhow::Context;

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Write one file for each CRD into this directory instead
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    for crd in slipway_kinds::crds() {
        let yaml = format!("---\n{}", serde_saphyr::to_string(&crd)?);
        let Some(directory) = &args.output_dir else {
            terminal::print(yaml.trim_end())?;
            continue;
        };
        let file = directory.join(format!("{}.yaml", crd.metadata.name.unwrap_or_default()));
        std::fs::create_dir_all(directory)
            .and_then(|()| std::fs::write(&file, yaml))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}
