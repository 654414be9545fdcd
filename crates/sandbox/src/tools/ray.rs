//! What the images that run Ray need beyond Python.

use std::path::Path;

use anyhow::Result;

use crate::images::{Image, Layer};

/// Without these variables, Ray reports usage and asks cloud metadata services about TPUs.
const OFFLINE_VARIABLES: &[&str] = &[
    "HOME=/root",
    "RAY_USAGE_STATS_ENABLED=0",
    // With statistics off it still posts once, to say so.
    "RAY_USAGE_STATS_REPORT_URL=",
    "TPU_ACCELERATOR_TYPE=none",
    "TPU_NAME=none",
    "TPU_TOPOLOGY=none",
    "TPU_WORKER_ID=0",
];

pub fn complete(image: &mut Image, prefix: &Path) -> Result<()> {
    let mut layer = Layer::default();
    layer.symlink("bin/bash", &format!("{}/bin/bash", prefix.display()))?;
    image.layers.push(layer);
    keep_offline(image)
}

pub fn keep_offline(image: &mut Image) -> Result<()> {
    let mut layer = Layer::default();
    // A bento does not run as root.
    layer.directory("root", 0o1777)?;
    // Only this file keeps a head from probing three clouds' metadata addresses.
    layer.file("root/ray_bootstrap_config.yaml", 0o644, b"{}\n")?;
    image.layers.push(layer);
    image.env.extend(OFFLINE_VARIABLES.iter().map(|&variable| variable.to_owned()));
    Ok(())
}
