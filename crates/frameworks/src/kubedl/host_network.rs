//! Host networking: each pod binds a port of its own, and its Service keeps the declared one.

use serde_json::json;
use sha2::{Digest, Sha256};
use slipway_resources::problem::Problems;

use crate::framework::PodContext;
use crate::job::{Job, Replica};
use crate::pod::{Pod, list};
use crate::read::Field;

const FIRST_PORT: u32 = 20_000;
const PORTS: u32 = 10_000;

pub(super) fn read(mode: &Field, problems: &mut Problems) -> bool {
    if mode.text().is_some_and(|mode| mode != "host") {
        mode.warn(problems, "has no effect unless it is \"host\"");
    }
    mode.text() == Some("host")
}

impl Job {
    /// The port that the replica binds on the host's network. It derives from the job's UID and
    /// is the same for every attempt, so the Service never has to follow it.
    pub fn host_port(&self, replica: Replica) -> Option<u16> {
        if !self.kubedl.host_network || !replica.role.has_services() {
            return None;
        }
        let digest = Sha256::digest(&self.uid);
        let start = u32::from(u16::from_be_bytes([digest[0], digest[1]]));
        let roles = self.profile.roles;
        let position = roles.iter().position(|role| role.name == replica.role.name)? as u32;
        let offset = start + position * (PORTS / roles.len() as u32) + replica.index;
        u16::try_from(FIRST_PORT + offset % PORTS).ok()
    }
}

pub(super) fn configure(pod: &mut Pod, PodContext { job, replica, .. }: PodContext) {
    if !job.kubedl.host_network {
        return;
    }
    pod.spec()["hostNetwork"] = json!(true);
    pod.spec()["dnsPolicy"] = json!("ClusterFirstWithHostNet");
    let Some(number) = job.host_port(replica) else { return };
    for port in list(pod.main().0, "ports") {
        if port["name"] == job.profile.port_name {
            port["containerPort"] = json!(number);
            port["hostPort"] = json!(number);
        }
    }
}
