//! Waiting until Kubernetes has noticed what was done to a node.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use crate::cluster::control_plane::{Api, has_condition};
use crate::{Process, log_tail};

const PRESSURE: &str = "node.kubernetes.io/pid-pressure";
/// What Kubernetes puts on a node for the faults that a sandbox causes.
const FAULT_TAINTS: [&str; 3] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable", PRESSURE];

/// All that waiting needs of a node, which can be tended meanwhile.
pub struct Expectation {
    pub(super) name: String,
    pub(super) boot_id: String,
    pub(super) gpus: u8,
    pub(super) kubelet_log: PathBuf,
}

impl Expectation {
    /// Waits until the node is Ready in its present boot, and gives it its GPUs.
    pub async fn is_well(&self, api: &Api, needed: &[&Process]) -> Result<()> {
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

    /// Until then the node would pass for well, though its kubelet may already refuse pods.
    pub async fn is_under_pressure(&self, api: &Api) -> Result<()> {
        self.wait(api, &[], "report pressure", |node| has_taint(node, PRESSURE)).await
    }

    async fn wait(
        &self,
        api: &Api,
        needed: &[&Process],
        to: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        let (what, path) =
            (format!("{} to {to}", self.name), format!("/api/v1/nodes/{}", self.name));
        let waited = api.wait_for_object(&what, needed, &path, check).await;
        waited.map_err(|error| match needed {
            [] => anyhow!("{error:#}{}", log_tail(&self.kubelet_log, 20)),
            // It already has their logs.
            _ => error,
        })
    }
}

fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == key)
}
