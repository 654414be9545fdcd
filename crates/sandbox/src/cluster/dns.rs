//! CoreDNS, which answers for the cluster's names and knows no others.

use std::process::Command;

use anyhow::Result;

use super::SandboxContext;
use crate::host::daemon::Daemon;
use crate::host::network::CONTROL_PLANE_IP;

pub fn start(ctx: &SandboxContext) -> Result<Daemon> {
    let kubeconfig = ctx.access.kubeconfig.display();
    // There is no cache, so a name resolves as soon as its pod is ready.
    let corefile = format!(
        "cluster.local in-addr.arpa {{
  bind {CONTROL_PLANE_IP}
  kubernetes {{
    kubeconfig {kubeconfig} sandbox
    pods insecure
    ttl 1
  }}
}}
. {{
  bind {CONTROL_PLANE_IP}
  template ANY ANY {{
    rcode NXDOMAIN
  }}
}}
"
    );
    let mut command = Command::new(ctx.tools.path("coredns"));
    command.args(["-conf", &ctx.write("Corefile", corefile)?]);
    Daemon::start(&ctx.launcher, "coredns", command)
}
