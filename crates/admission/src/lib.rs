//! The admission service: a webhook that refuses bad manifests.

mod settings;
mod webhook;

use slipway_frameworks::Options;
use slipway_runtime::Context;

pub use settings::Settings;

/// Runs until shutdown. `options` must be those of the training service.
pub async fn run(context: Context, settings: Settings, options: Options) -> anyhow::Result<()> {
    webhook::run(&context, &settings, options).await
}
