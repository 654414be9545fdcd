//! The node: a registry, containerd, the kubelet, kube-proxy and CoreDNS.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Site;
use super::control_plane::{Api, has_condition};
use crate::host::namespaces::NODE_IP;
use crate::host::{quoted, write_file};
use crate::tools::{self, CNI, environments};
use crate::{Process, images, wait};

const POD_RANGE: &str = "10.244.0.0/22";
/// Registries whose images come from the sandbox's own. `_default` needs containerd 1.7.
const MIRRORED: &[&str] =
    &["docker.io", "ghcr.io", "quay.io", "gcr.io", "nvcr.io", "registry.k8s.io", "_default"];

/// Starts the registry, with the images that every node needs, and containerd.
pub async fn start_runtime(site: &Site, port: u16) -> Result<()> {
    // On every address of the sandbox's network, so that pods can reach it too.
    let config = json!({
        "version": "0.1",
        "log": {"level": "warn", "accesslog": {"disabled": true}},
        "storage": {
            "filesystem": {"rootdirectory": site.path("registry")},
            "delete": {"enabled": true},
        },
        "http": {"addr": format!(":{port}")},
    });
    let config = site.write("registry.json", config.to_string())?;
    let process = site.spawn("docker-registry", &["serve", &config])?;
    let registry = format!("127.0.0.1:{port}");
    wait::for_http(&process, &format!("http://{registry}/v2/")).await?;
    images::push_basics(&registry).await?;

    write_wrappers(site)?;
    let config = containerd_config(site, &registry).await?;
    let containerd = spawn_on_node(site, "containerd", &["--config", &config])?;
    wait::until("containerd", &[&containerd], || async {
        ensure!(site.path("containerd.sock").exists(), "it has no socket yet");
        Ok(())
    })
    .await
}

/// Starts the kubelet, kube-proxy and CoreDNS, and waits until pods can be scheduled.
pub async fn join(site: &Site, api: &Api) -> Result<()> {
    let kubeconfig = site.kubeconfig_flag();
    let kubelet = [
        &*kubeconfig,
        &format!("--config={}", site.write("kubelet.json", kubelet_config(site).to_string())?),
        &format!("--root-dir={}", site.path("kubelet").display()),
        &format!("--cert-dir={}", site.path("kubelet-pki").display()),
        &format!("--node-ip={NODE_IP}"),
        "--hostname-override=node",
    ];
    let kubelet = spawn_on_node(site, "kubelet", &kubelet)?;

    // Without the bridge's netfilter hooks, replies between pods would skip address translation.
    let masquerade = !Path::new("/proc/sys/net/bridge").exists();
    let proxy = [
        &*kubeconfig,
        &format!("--cluster-cidr={POD_RANGE}"),
        &format!("--masquerade-all={masquerade}"),
        "--hostname-override=node",
        // The size of the connection table is machine-wide.
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    ];
    let proxy = spawn_on_node(site, "kube-proxy", &proxy)?;
    let dns = site.spawn("coredns", &["-conf", &site.write("Corefile", corefile(site))?])?;

    let schedulable =
        |node: &Value| has_condition(node, "Ready") && node["spec"]["taints"].is_null();
    let needed = [&kubelet, &proxy, &dns];
    api.wait_for_object("the node", &needed, "/api/v1/nodes/node", schedulable).await
}

fn spawn_on_node(site: &Site, program: &str, args: &[&str]) -> Result<Process> {
    let namespaces = site.launcher.namespaces.as_ref().context("the sandbox has no node")?;
    let mut path = OsString::from(site.path("node-bin"));
    path.push(format!(":{}", images::PATH));
    let mut command = namespaces.node_command(site.tools.path(program));
    site.launcher.spawn(program, command.args(args).env("PATH", path))
}

/// The programs that others look for on `PATH`, each set up to find its unpacked libraries.
fn write_wrappers(site: &Site) -> Result<()> {
    let libraries = &site.tools.libraries;
    let mut header = String::from("#!/bin/sh\n");
    if !libraries.is_empty() {
        header += &format!("export LD_LIBRARY_PATH={}\n", quoted(std::env::join_paths(libraries)?));
    }
    if let Some(dir) = libraries.iter().map(|dir| dir.join("xtables")).find(|dir| dir.is_dir()) {
        header += &format!("export XTABLES_LIBDIR={}\n", quoted(dir));
    }
    let wrap = |name: &str, program: &str, subcommand: &str| {
        let program = quoted(site.tools.path(program));
        let script = format!("{header}exec {program} {subcommand} \"$@\"\n");
        write_file(&site.path("node-bin").join(name), 0o700, script)
    };
    wrap("runc", "runc", "")?;
    for family in ["iptables", "ip6tables"] {
        for name in ["", "-save", "-restore"].map(|suffix| format!("{family}{suffix}")) {
            wrap(&name, "xtables-nft-multi", &name)?;
        }
    }
    let shim = "containerd-shim-runc-v2";
    Ok(std::os::unix::fs::symlink(site.tools.path(shim), site.path("node-bin").join(shim))?)
}

async fn containerd_config(site: &Site, registry: &str) -> Result<String> {
    let network = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{
            "type": "bridge",
            "bridge": "cni0",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {"type": "host-local", "subnet": POD_RANGE},
        }],
    });
    site.write("cni/10-pods.conflist", network.to_string())?;
    // containerd 1.6 ignores a file without a `host` table.
    let mirror = format!("server = \"http://{registry}\"\n[host]\n");
    let seen_from_pods = registry.replace("127.0.0.1", NODE_IP);
    for host in MIRRORED.iter().copied().chain([&*seen_from_pods]) {
        site.write(&format!("hosts/{host}/hosts.toml"), &mirror)?;
    }
    let spec = site.write("container.json", base_container_spec(site).await?.to_string())?;
    let plugins = json!(CNI.unpacked().await?.join("usr/lib/cni"));
    let dir = site.path("");
    let dir = dir.display();
    let config = format!(
        r#"version = 2
root = "{dir}containerd"
state = "/run/containerd"
grpc.address = "{dir}containerd.sock"
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.zfs",
]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{registry}/pause:latest"
# Lowering an OOM score takes CAP_SYS_RESOURCE, which root may lack.
restrict_oom_score_adj = true
# Loading a profile would change the host's kernel.
disable_apparmor = true
cni = {{bin_dir = {plugins}, conf_dir = "{dir}cni"}}
registry = {{config_path = "{dir}hosts"}}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{spec}"
"#
    );
    site.write("containerd.toml", config)
}

/// containerd's defaults for a container, plus the Python environments and kubectl, read-only.
async fn base_container_spec(site: &Site) -> Result<Value> {
    let mut ctr = tokio::process::Command::new(site.tools.path("ctr"));
    let mut spec: Value = serde_json::from_str(&tools::output(ctr.args(["oci", "spec"])).await?)?;
    // These would cap open files at 1,024, which no cluster does.
    spec["process"]["rlimits"] = json!([]);
    let python = environments::dir()?;
    std::fs::create_dir_all(&python)?;
    let options = ["rbind", "ro", "nosuid", "nodev"];
    let mounts =
        spec["mounts"].as_array_mut().context("containerd's default spec has no mounts")?;
    for (from, to) in [(&*python, &*python), (site.tools.path("kubectl"), images::KUBECTL.as_ref())]
    {
        mounts.push(json!({"type": "bind", "source": from, "destination": to, "options": options}));
    }
    Ok(spec)
}

fn kubelet_config(site: &Site) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", site.path("containerd.sock").display()),
        // Its port is not forwarded.
        "address": NODE_IP,
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [NODE_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "podLogsDir": site.path("pod-logs"),
        "volumePluginDir": site.path("volume-plugins"),
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        // Makes it tolerate limits that it may not raise.
        "featureGates": {"KubeletInUserNamespace": true},
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "maxPods": 250,
        "registryPullQPS": 0,
        "serializeImagePulls": false,
        "kubeAPIQPS": 200,
        "kubeAPIBurst": 400,
    })
}

/// There is no cache, so a name resolves as soon as its pod is ready.
fn corefile(site: &Site) -> String {
    let kubeconfig = site.access.kubeconfig.display();
    format!(
        "cluster.local in-addr.arpa {{
  bind {NODE_IP}
  kubernetes {{
    kubeconfig {kubeconfig} sandbox
    pods insecure
    ttl 1
  }}
}}
. {{
  bind {NODE_IP}
  template ANY ANY {{
    rcode NXDOMAIN
  }}
}}
"
    )
}
