//! `cargo xtask bench ray`: KubeRay's API beside a raw Kubernetes list, and reconciling with and
//! without dashboards that hang.

mod hanging;
mod listing;

use std::process::ExitCode;

use slipway_tests::bench::{Scorecard, is_quick};

/// Requests in flight while a benchmark makes or edits its services.
const WRITERS: usize = 16;

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let (listed, healthy, hung) = if is_quick() { (50, 20, 2) } else { (1000, 200, 20) };
    let mut scorecard = Scorecard::default();
    listing::measure(&mut scorecard, listed).await?;
    hanging::measure(&mut scorecard, healthy, hung).await?;
    Ok(scorecard.finish())
}
