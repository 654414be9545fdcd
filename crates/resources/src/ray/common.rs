//! Reads a RayService's status and a RayCluster's in the same way.

use std::fmt::Debug;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{RayClusterStatus, RayRecord, RayServiceStatus};
use crate::lifecycle::Phase;

pub trait RayStatus:
    Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
    const KIND: &str;
    /// The JSON pointer of the cluster's spec in a manifest.
    const CLUSTER_SPEC: &str;

    fn record(&self) -> Option<&RayRecord>;
    fn set_record(&mut self, record: RayRecord);
    fn conditions(&self) -> &[Condition];
    fn observed_generation(&self) -> i64;

    /// The phase of an object that another controller runs, and the condition that shows it.
    fn phase_by_conditions(&self) -> (Phase, Option<&Condition>);

    /// The numbers of desired and of running pods. Both include heads.
    fn pod_counts(&self) -> (u32, u32);
}

impl RayStatus for RayServiceStatus {
    const KIND: &str = "RayService";
    const CLUSTER_SPEC: &str = "/spec/rayClusterConfig";

    fn record(&self) -> Option<&RayRecord> {
        self.slipway.as_ref()
    }

    fn set_record(&mut self, record: RayRecord) {
        self.slipway = Some(record);
    }

    fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    fn observed_generation(&self) -> i64 {
        self.observed_generation
    }

    fn phase_by_conditions(&self) -> (Phase, Option<&Condition>) {
        let ready = self.condition("Ready");
        let if_true = |type_| self.condition(type_).filter(|condition| condition.status == "True");
        if let Some(suspended) = if_true("Suspended").or(if_true("Suspending")) {
            return (Phase::Suspended, Some(suspended));
        }
        if let (Some(_), Some(upgrade)) = (if_true("Ready"), if_true("UpgradeInProgress")) {
            return (Phase::Upgrading, Some(upgrade));
        }
        let phase = match ready.map(|ready| (ready.status.as_str(), ready.reason.as_str())) {
            // KubeRay has had conditions only since 1.3.
            None if self.service_status == "Running" => Phase::Running,
            None => Phase::Pending,
            Some(("True", _)) => Phase::Running,
            Some((_, "ValidationFailed" | "InitializingTimeout")) => Phase::Failed,
            Some((_, "ZeroServeEndpoints")) => Phase::Degraded,
            Some(_) => Phase::Starting,
        };
        (phase, ready)
    }

    fn pod_counts(&self) -> (u32, u32) {
        let slots = [&self.active_service_status, &self.pending_service_status];
        let clusters = slots.into_iter().filter(|slot| !slot.ray_cluster_name.is_empty());
        let counts = clusters.map(|slot| pods_with_head(&slot.ray_cluster_status));
        counts.fold((0, 0), |sum, it| (sum.0.saturating_add(it.0), sum.1.saturating_add(it.1)))
    }
}

impl RayStatus for RayClusterStatus {
    const KIND: &str = "RayCluster";
    const CLUSTER_SPEC: &str = "/spec";

    fn record(&self) -> Option<&RayRecord> {
        self.slipway.as_ref()
    }

    fn set_record(&mut self, record: RayRecord) {
        self.slipway = Some(record);
    }

    fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    fn observed_generation(&self) -> i64 {
        self.observed_generation
    }

    fn phase_by_conditions(&self) -> (Phase, Option<&Condition>) {
        let if_true = |type_| self.condition(type_).filter(|condition| condition.status == "True");
        if let Some(suspended) = if_true("RayClusterSuspended").or(if_true("RayClusterSuspending"))
        {
            return (Phase::Suspended, Some(suspended));
        }
        let head_down = self.condition("HeadPodReady").filter(|head| head.status != "True");
        let fault = if_true("ReplicaFailure").or(head_down);
        match if_true("RayClusterProvisioned") {
            Some(_) if fault.is_some() => (Phase::Degraded, fault),
            Some(provisioned) => (Phase::Running, Some(provisioned)),
            // KubeRay has set conditions by default only since 1.3.
            None => match self.state.as_str() {
                "ready" => (Phase::Running, None),
                "suspended" => (Phase::Suspended, None),
                "failed" => (Phase::Failed, fault),
                _ if self.conditions.is_empty() => (Phase::Pending, None),
                _ => (Phase::Starting, fault.or(self.condition("RayClusterProvisioned"))),
            },
        }
    }

    fn pod_counts(&self) -> (u32, u32) {
        let (desired, active) = pods_with_head(self);
        let is_suspended = self.phase_by_conditions().0 == Phase::Suspended;
        (if is_suspended { 0 } else { desired }, active)
    }
}

fn pods_with_head(cluster: &RayClusterStatus) -> (u32, u32) {
    let running_heads = u32::from(!cluster.head.pod_ip.is_empty());
    (
        1_u32.saturating_add_signed(cluster.desired_worker_replicas),
        running_heads.saturating_add_signed(cluster.available_worker_replicas),
    )
}
