//! A sandbox for one test alone.

use std::ops::Deref;

use slipway_sandbox::{Options, Sandbox, Service, Shape};

use crate::{Cluster, slipway_binary};

/// A name for a namespace or a sandbox that no other test has.
pub fn unique_name() -> String {
    format!("test-{:012x}", fastrand::u64(..1 << 48))
}

/// A sandbox with no Slipway service.
pub fn options(shape: Shape) -> Options {
    let slipway = slipway_binary();
    Options { name: unique_name(), shape, slipway, serve: false, environments: Vec::new() }
}

/// A [`Cluster`] whose services the test starts and stops. It ends with the test's process.
pub struct Private {
    cluster: Cluster,
    /// Stops, starts and wipes NATS and Postgres; starts services without waiting for them.
    pub sandbox: Sandbox,
}

impl Private {
    pub async fn start(shape: Shape) -> Self {
        let sandbox = Sandbox::start(options(shape)).await.expect("the sandbox starts");
        Self { cluster: Cluster::join(sandbox.access().clone()).await, sandbox }
    }

    /// Runs `slipway serve NAME FLAGS…` and waits until it is ready.
    pub async fn serve(&self, name: &str, flags: &[&str]) -> Service {
        let service = self.sandbox.serve(name, flags).expect("the service starts");
        service.ready().await.expect("the service becomes ready");
        service
    }
}

impl Deref for Private {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
