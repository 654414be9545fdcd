//! Waits until a Node's status reflects what was done to the node.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use crate::cluster::control_plane::{Api, has_condition};
use crate::{Process, log_tail};

const PRESSURE: &str = "node.kubernetes.io/pid-pressure";
/// The taints that Kubernetes adds for the faults that a sandbox causes.
const FAULT_TAINTS: [&str; 3] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable", PRESSURE];

/// A snapshot of a node, so that waiting does not hold the node's lock.
pub struct NodeWaiter {
    pub(super) name: String,
    pub(super) boot_id: String,
    pub(super) gpus: u8,
    pub(super) kubelet_log: PathBuf,
}

impl NodeWaiter {
    /// Waits until the node is Ready since its latest boot, and then adds its GPUs to its status.
    pub async fn until_ready(&self, api: &Api, needed: &[&Process]) -> Result<()> {
        self.wait(api, needed, "be Ready", |node| {
            node["status"]["nodeInfo"]["bootID"] == *self.boot_id
                && has_condition(node, "Ready")
                && !FAULT_TAINTS.iter().any(|key| has_taint(node, key))
        })
        .await?;
        if self.gpus == 0 {
            return Ok(());
        }
        let gpus = json!({"nvidia.com/gpu": self.gpus.to_string()});
        let status = json!({"status": {"capacity": gpus, "allocatable": gpus}});
        api.patch(&format!("/api/v1/nodes/{}/status", self.name), &status).await
    }

    /// Waits for the pressure taint. Before that the node looks healthy, though its kubelet may
    /// already refuse pods.
    pub async fn until_under_pressure(&self, api: &Api) -> Result<()> {
        self.wait(api, &[], "report pressure", |node| has_taint(node, PRESSURE)).await
    }

    async fn wait(
        &self,
        api: &Api,
        needed: &[&Process],
        to: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        let what = format!("{} to {to}", self.name);
        let path = format!("/api/v1/nodes/{}", self.name);
        let waited = api.wait_for_object(&what, needed, &path, check).await;
        waited.map_err(|error| match needed {
            [] => anyhow!("{error:#}{}", log_tail(&self.kubelet_log, 20)),
            // The error already includes the logs of the `needed` processes.
            _ => error,
        })
    }
}

fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == key)
}
