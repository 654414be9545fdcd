//! A node's kubelet.

use anyhow::Result;
use serde_json::{Value, json};

use super::{containerd, search_path};
use crate::cluster::SandboxContext;
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::{CONTROL_PLANE_IP, NodeIndex};
use crate::host::write_file;

pub fn start(ctx: &SandboxContext, machine: &Machine, index: NodeIndex) -> Result<Daemon> {
    // If this directory is empty, the kubelet assumes a new machine and resets the GPUs to zero.
    write_file(&machine.path("var/lib/kubelet/device-plugins/pretend-gpus"), 0o600, "")?;
    let node = index.name();
    let config = ctx.write(&format!("{node}/kubelet.json"), config(index).to_string())?;
    let mut command = machine.command(ctx.tools.path("kubelet"));
    command.env("PATH", search_path(ctx)).args([
        ctx.node_kubeconfig_flag(),
        format!("--config={config}"),
        format!("--node-ip={}", index.ip()),
    ]);
    Daemon::start(&ctx.launcher, &format!("{node}-kubelet"), command)
}

fn config(index: NodeIndex) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix:///{}", containerd::SOCKET),
        // Its port is not forwarded.
        "address": index.ip(),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [CONTROL_PLANE_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        // Lets the kubelet start although it may not raise its resource limits.
        "featureGates": {"KubeletInUserNamespace": true},
        "evictionHard": {"memory.available": "100Mi", "pid.available": "100"},
        // By default pressure outlasts its cause by five minutes, and a full volume goes unseen
        // for up to two.
        "evictionPressureTransitionPeriod": "1s",
        "volumeStatsAggPeriod": "10s",
        "imageGCHighThresholdPercent": 100,
        "maxPods": 250,
        "registryPullQPS": 0,
        "serializeImagePulls": false,
        "kubeAPIQPS": 200,
        "kubeAPIBurst": 400,
    })
}
