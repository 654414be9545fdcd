//! The network of a sandbox with nodes: one bridge, named `switch`, and a veth pair to it from each
//! node.
//!
//! The bridge is in the sandbox's own namespace, where the control plane runs. Pods' traffic is
//! routed directly to the node that has their range, with no tunnel or NAT.

use std::path::Path;

use anyhow::Result;

use super::quoted;
use crate::tools::STATIC_PROGRAMS;

/// Where pods and nodes find the API server, DNS and the registry.
pub const CONTROL_PLANE_IP: &str = "10.200.0.2";
/// Holds every node's range.
pub const POD_RANGE: &str = "10.244.0.0/16";

/// A node's number, counted from 1. It determines the node's name and addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeIndex(u8);

impl NodeIndex {
    pub const FIRST: Self = Self(1);

    pub fn all(nodes: u8) -> impl Iterator<Item = Self> {
        (1..=nodes).map(Self)
    }

    /// The name of the node, and of its port on the bridge.
    pub fn name(self) -> String {
        match self.0 {
            1 => "node".to_owned(),
            number => format!("node-{number}"),
        }
    }

    pub fn ip(self) -> String {
        format!("10.200.0.{}", 10 + self.0)
    }

    pub fn pod_range(self) -> String {
        format!("10.244.{}.0/22", 4 * (self.0 - 1))
    }

    fn route(self) -> String {
        format!("{} via {}", self.pod_range(), self.ip())
    }
}

/// A shell line that defines `ip`, since hosts often lack iproute2.
pub async fn define_ip() -> Result<String> {
    let busybox = STATIC_PROGRAMS.program("busybox").await?;
    Ok(format!("busybox={}\nip() {{ \"$busybox\" ip \"$@\"; }}\n", quoted(busybox)))
}

/// Shell lines that create the bridge, in the sandbox's namespace.
pub fn bridge_script(nodes: u8) -> String {
    let routes: String =
        NodeIndex::all(nodes).map(|index| format!("ip route add {}\n", index.route())).collect();
    format!(
        "ip link set lo up
ip link add switch type bridge
# A bridge would otherwise take its address from ports that come and go.
ip link set switch address 02:00:00:00:01:00
ip address add {CONTROL_PLANE_IP}/24 dev switch
ip link set switch up
# Service addresses need a default route. Nothing answers on this one.
ip route add default dev switch
{routes}# This namespace's kube-proxy must not rewrite traffic between nodes.
[ ! -d /proc/sys/net/bridge ] || echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables
"
    )
}

/// Shell lines that connect a node's new network namespace to the bridge, whose namespace is the
/// file `switch`. They run in the sandbox's PID namespace, where PID 1 is in that network too.
pub fn veth_script(index: NodeIndex, nodes: u8, switch: &Path) -> String {
    let peers = NodeIndex::all(nodes).filter(|peer| *peer != index);
    let routes: String = peers.map(|peer| format!("ip route add {}\n", peer.route())).collect();
    let port = index.name();
    let ip = index.ip();
    let number = index.0;
    let switch = quoted(switch);
    format!(
        "ip link set lo up
# BusyBox cannot name the other end, so the kernel calls it veth0.
ip link add {port} type veth
ip link set veth0 name eth0
# The same after every boot, since neighbours remember it.
ip link set eth0 address 02:00:00:00:00:{number:02x}
ip link set {port} netns 1
nsenter --net={switch} \"$busybox\" ip link set {port} master switch
nsenter --net={switch} \"$busybox\" ip link set {port} up
ip address add {ip}/24 dev eth0
ip link set eth0 up
ip route add default dev eth0
{routes}echo 1 >/proc/sys/net/ipv4/ip_forward
[ ! -d /proc/sys/net/bridge ] || echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn the_first_and_the_last_node_fit_the_network() {
        let describe = |index: NodeIndex| format!("{} {}", index.name(), index.route());
        let all: Vec<_> = NodeIndex::all(Options::MAX_NODES).map(describe).collect();
        assert_eq!(all[0], "node 10.244.0.0/22 via 10.200.0.11");
        assert_eq!(all.last().unwrap(), "node-16 10.244.60.0/22 via 10.200.0.26");
    }
}
