//! What every Slipway service needs: settings, telemetry, health, Leases, shutdown and the bus.
//!
//! A service is a `pub async fn run(context: Context, settings) -> anyhow::Result<()>` that returns
//! once [`Context::shutdown`] is cancelled. A [`Process`] runs one or several of them.

mod backoff;
mod bearer;
pub mod bus;
mod context;
pub mod guard;
mod health;
mod lease;
pub mod pod_log;
mod process;
mod secret_url;
mod settings;
mod telemetry;

pub use backoff::Backoff;
pub use bearer::bearer_token;
pub use bus::Bus;
pub use context::Context;
pub use health::Gauges;
pub use lease::Term;
pub use process::Process;
pub use secret_url::SecretUrl;
pub use settings::{LogFormat, NatsFiles, NatsSettings, Settings};
pub use telemetry::{begin_job_trace, job_span};

/// Makes ring the process's TLS provider. Call it before any client is built; repeats do nothing.
#[expect(deprecated, reason = "ring lacks post-quantum algorithms, but is far smaller to build")]
pub fn install_crypto() {
    // An error only means that a provider is already installed.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
