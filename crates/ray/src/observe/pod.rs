//! A Ray node's pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};
use serde::Deserialize;
use slipway_reconcile::{Key, Meta, View, Wire, journal, pod_wait};
use slipway_resources::ray::label;

use super::note;
use crate::shape::Shape;

pub const POD_SELECTOR: &str = "ray.io/cluster,ray.io/node-type in (head,worker)";

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub meta: Meta,
    pub cluster: Key,
    pub created: Timestamp,
    pub is_head: bool,
    pub group: String,
    pub index: Option<u32>,
    /// Shared by the hosts of one multi-host replica.
    pub replica: Option<String>,
    pub host: Option<u32>,
    pub shape: Option<Shape>,
    /// It has the label that the serve Service selects.
    pub serves: bool,
    pub ip: String,
    pub running: bool,
    pub ready: bool,
    /// When Ray ended in it for good.
    pub ended: Option<Timestamp>,
    /// When its grace period ends, if it is being deleted and not by force.
    pub stop_by: Option<Timestamp>,
    /// What may keep it from running until someone acts.
    pub trouble: Option<String>,
    /// What it does while it is pending.
    pub delay: Option<String>,
    /// Its kubelet has it, and Ray has not started in it.
    pub is_being_set_up: bool,
    pub finalizers: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    restart_policy: String,
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Deserialize)]
struct Container {
    name: String,
}

impl PodView {
    pub fn is_live(&self) -> bool {
        !self.meta.deleting && self.ended.is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.is_live() && self.ready
    }

    /// Whether a serve Service that selects its cluster sends it requests.
    pub fn is_endpoint(&self) -> bool {
        self.is_ready() && self.serves
    }
}

impl View for PodView {
    type Spec = PodSpec;
    type Status = PodStatus;

    fn read(wire: Wire<PodSpec, PodStatus>) -> Option<(Key, Self)> {
        let (meta, status) = (wire.meta(), &wire.status);
        let number = |key| wire.label(key).and_then(|text| text.parse().ok());
        let created = wire.created();
        let phase = status.phase.as_deref().unwrap_or_default();
        let is_ray = |it: &&ContainerStatus| {
            wire.spec.containers.first().is_some_and(|ray| ray.name == it.name)
        };
        let ray = status.container_statuses.iter().flatten().find(is_ray);
        let exit = ray.and_then(|ray| ray.state.as_ref()?.terminated.as_ref());
        let has_ended = matches!(phase, "Failed" | "Succeeded")
            || (exit.is_some() && wire.spec.restart_policy == "Never");
        let mut conditions = status.conditions.iter().flatten();
        let sentence = |why| journal::head(&format!("Pod {} {why}", meta.name), 1024);
        let view = Self {
            cluster: wire.key(wire.label(label::CLUSTER)?),
            created,
            is_head: wire.label(label::NODE_TYPE) == Some("head"),
            group: wire.label(label::GROUP).unwrap_or_default().to_owned(),
            index: number(label::REPLICA_INDEX),
            replica: wire.label(label::REPLICA_NAME).map(str::to_owned),
            host: number(label::HOST_INDEX),
            shape: wire.annotation(note::SHAPE).and_then(Shape::parse),
            serves: wire.label(label::SERVE) == Some("true"),
            ip: status.pod_ip.clone().unwrap_or_default(),
            running: phase == "Running",
            ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
            ended: has_ended
                .then(|| exit.and_then(|it| it.finished_at.as_ref()).map_or(created, |it| it.0)),
            stop_by: (wire.metadata.deletion_timestamp.as_ref().map(|it| it.0))
                .filter(|_| wire.metadata.deletion_grace_period_seconds != Some(0)),
            trouble: pod_wait::trouble(status).map(sentence),
            delay: pod_wait::delay(status).map(sentence),
            is_being_set_up: phase == "Pending" && status.container_statuses.is_some(),
            finalizers: wire.metadata.finalizers.clone().unwrap_or_default(),
            meta,
        };
        Some((view.cluster.clone(), view))
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.meta
    }
}
