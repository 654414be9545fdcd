//! A node's kubelet.

use anyhow::Result;
use serde_json::{Value, json};

use super::{containerd, search_path};
use crate::cluster::Site;
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::{CONTROL_PLANE_IP, Slot};
use crate::host::write_file;

pub fn start(site: &Site, machine: &Machine, slot: Slot) -> Result<Daemon> {
    // A kubelet that finds nothing here takes its machine for a new one, and zeroes the GPUs.
    write_file(&machine.path("var/lib/kubelet/device-plugins/pretend-gpus"), 0o600, "")?;
    let node = slot.name();
    let config = site.write(&format!("{node}/kubelet.json"), config(slot).to_string())?;
    let mut command = machine.command(site.tools.path("kubelet"));
    command.env("PATH", search_path(site)).args([
        site.node_kubeconfig_flag(),
        format!("--config={config}"),
        format!("--node-ip={}", slot.ip()),
    ]);
    Daemon::start(&site.launcher, &format!("{node}-kubelet"), command)
}

fn config(slot: Slot) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix:///{}", containerd::SOCKET),
        // Its port is not forwarded.
        "address": slot.ip(),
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
        // Makes it tolerate limits that it may not raise.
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
