//! The view of a head, worker, submitter or Redis clean-up pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_reconcile::{
    ClaimRef, DEFAULT_GRACE_SECONDS, Key, Meta, RawObject, View, journal, pod_wait,
};
use slipway_resources::demand::{self, Resources};
use slipway_resources::quantity::Quantity;
use slipway_resources::ray::{AUTOSCALER_CONTAINER, Disruption, SUBMITTER_CONTAINER, label};

use super::{Exit, RayObject, ending, own_annotation};
use crate::auth::Auth;
use crate::spec_hash::SpecHash;

pub const POD_SELECTOR: &str = "ray.io/cluster,ray.io/node-type in (head,worker,redis-cleanup)";

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub meta: Meta,
    pub cluster: Key,
    pub created: Timestamp,
    pub is_head: bool,
    /// Whether it is the pod that removes the cluster's keys from Redis.
    pub is_cleanup: bool,
    pub group: String,
    /// Whether someone has edited its [identity labels](Self::identity_labels).
    pub is_mislabelled: bool,
    /// Empty except for a head.
    pub labels: BTreeMap<String, String>,
    pub auth: Auth,
    /// What a head runs, with the digest that its node pulled if the kubelet gives one.
    pub image: Option<String>,
    /// Its replica's index in the group.
    pub index: Option<u32>,
    /// Shared by the hosts of one multi-host replica.
    pub replica: Option<String>,
    /// Its index among the hosts of that replica.
    pub host: Option<u32>,
    pub spec_hash: Option<SpecHash>,
    /// Whether it has the label that the serve Service selects.
    pub serves: bool,
    pub ip: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub requests: Resources,
    pub claims: Vec<ClaimRef>,
    /// Its node has pulled an image, and has started a container from it.
    pub has_started: bool,
    pub running: bool,
    /// It has succeeded or failed, and uses no resources.
    pub is_terminal: bool,
    /// Its node is silent.
    pub is_unreachable: bool,
    /// When the Ray container began its present run.
    pub started_at: Option<Timestamp>,
    pub restarts: i32,
    /// The Ray container's end, or the one before its latest restart.
    pub exit: Option<Box<Exit>>,
    pub disruption: Option<Box<Disruption>>,
    /// Whether a job's sidecar has been told to submit, and how it ended.
    pub may_submit: bool,
    pub sidecar_exit: Option<Box<Exit>>,
    pub ready: bool,
    /// When the Ray container ended, if the kubelet will not restart it.
    pub ended: Option<Timestamp>,
    pub succeeded: bool,
    /// When its grace period ends, if it is being deleted and not by force.
    pub grace_ends_at: Option<Timestamp>,
    /// A cause that may keep the pod from running until someone intervenes.
    pub problem: Option<String>,
    /// The normal start-up step that a pending pod is in.
    pub delay: Option<String>,
    /// Whether the pod is pending although its kubelet has begun to set it up.
    pub is_initializing: bool,
    /// Whether its template sets a grace period, a `preStop` hook or a sidecar.
    pub has_own_shutdown: bool,
    pub finalizers: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: String,
    restart_policy: String,
    termination_grace_period_seconds: Option<i64>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    resources: Value,
    overhead: Value,
    resource_claims: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    image: String,
    env: Vec<Value>,
    lifecycle: Value,
    resources: Value,
    restart_policy: String,
}

impl PodSpec {
    fn requests(&self) -> Resources {
        let trim =
            |it: &Container| json!({"resources": it.resources, "restartPolicy": it.restart_policy});
        let spec = json!({
            "initContainers": Value::from_iter(self.init_containers.iter().map(trim)),
            "containers": Value::from_iter(self.containers.iter().map(trim)),
            "resources": self.resources,
            "overhead": self.overhead,
        });
        let mut requests = demand::of_pod(&spec).requests;
        requests.retain(|_, amount| *amount > Quantity::ZERO);
        requests
    }

    fn has_own_shutdown(&self) -> bool {
        self.termination_grace_period_seconds.is_some_and(|it| it != DEFAULT_GRACE_SECONDS)
            || self.containers.iter().any(|it| !it.lifecycle["preStop"].is_null())
            || self.containers.iter().skip(1).any(|it| it.name != AUTOSCALER_CONTAINER)
            || self.init_containers.iter().any(|it| it.restart_policy == "Always")
    }
}

impl PodView {
    /// A placeholder for a cluster's head, for use when the cache does not have it.
    pub fn head_of(cluster: &RayObject) -> Self {
        let cluster = cluster.key.clone();
        let group = label::HEAD_GROUP.to_owned();
        Self { cluster, group, is_head: true, ..Self::default() }
    }

    /// The labels by which the reconciler, the Services and Ray's autoscaler identify the pod.
    pub fn identity_labels(&self) -> Value {
        let role = match (self.is_head, self.is_cleanup) {
            (true, _) => "head",
            (_, true) => label::CLEANUP,
            _ => "worker",
        };
        json!({label::CLUSTER: self.cluster.name, label::NODE_TYPE: role, label::GROUP: self.group})
    }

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

    /// Whether Ray has ended in it for good, and by no one else's doing.
    pub fn has_crashed(&self) -> bool {
        self.ended.is_some() && !self.meta.deleting && self.disruption.is_none()
    }

    pub(super) fn new(raw: &RawObject<PodSpec, PodStatus>, cluster: Key) -> Self {
        let mut meta = raw.meta();
        let status = &raw.status;
        let is_head = raw.label(label::NODE_TYPE) == Some("head");
        let spec_hash =
            raw.annotation(own_annotation::SPEC_HASH).filter(|_| is_head).map(SpecHash::parse);
        if spec_hash == Some(None) {
            meta.unreadable
                .get_or_insert_with(|| own_annotation::unknown(own_annotation::SPEC_HASH));
        }
        let number = |key| raw.label(key).and_then(|text| text.parse().ok());
        let created = raw.created();
        let phase = status.phase.as_deref().unwrap_or_default();
        let is_ray = |it: &&ContainerStatus| {
            raw.spec.containers.first().is_some_and(|ray| ray.name == it.name)
        };
        let ray = status.container_statuses.iter().flatten().find(is_ray);
        let exit = ray.and_then(|ray| ray.state.as_ref()?.terminated.as_ref());
        let has_ended = matches!(phase, "Failed" | "Succeeded")
            || (exit.is_some() && raw.spec.restart_policy == "Never");
        let mut conditions = status.conditions.iter().flatten();
        let sentence = |why| journal::head(&format!("Pod {} {why}", meta.name), 1024);
        let last_exit = ray.and_then(ending::last_exit);
        let mut others = status.container_statuses.iter().flatten().filter(|_| is_head);
        let sidecar = others.find(|it| it.name == SUBMITTER_CONTAINER);
        let started_at =
            ray.and_then(|ray| ray.state.as_ref()?.running.as_ref()?.started_at.clone());
        let inits = status.init_container_statuses.iter().flatten();
        let mut init_states = inits.filter_map(|it| it.state.as_ref());
        Self {
            requests: raw.spec.requests(),
            claims: ClaimRef::of_pod(
                &json!({"resourceClaims": raw.spec.resource_claims}),
                Some(status),
            ),
            has_started: matches!(phase, "Running" | "Succeeded")
                || init_states.any(|it| it.running.is_some() || it.terminated.is_some()),
            is_mislabelled: false,
            cluster,
            created,
            is_head,
            is_cleanup: raw.label(label::NODE_TYPE) == Some(label::CLEANUP),
            labels: raw.metadata.labels.as_ref().filter(|_| is_head).cloned().unwrap_or_default(),
            auth: raw.spec.containers.first().map(|it| Auth::given_by(&it.env)).unwrap_or_default(),
            image: ray
                .zip(raw.spec.containers.first())
                .filter(|_| is_head)
                .and_then(|(status, spec)| running_image(&spec.image, &status.image_id)),
            succeeded: exit.is_some_and(|exit| exit.exit_code == 0),
            group: raw.label(label::GROUP).unwrap_or_default().to_owned(),
            index: number(label::REPLICA_INDEX),
            replica: raw.label(label::REPLICA_NAME).map(str::to_owned),
            host: number(label::HOST_INDEX),
            spec_hash: spec_hash.flatten(),
            serves: raw.label(label::SERVE) == Some("true"),
            ip: status.pod_ip.clone().unwrap_or_default(),
            node: raw.spec.node_name.clone(),
            running: phase == "Running",
            is_terminal: matches!(phase, "Failed" | "Succeeded"),
            is_unreachable: pod_wait::node_unreachable(status).is_some(),
            started_at: started_at.map(|time| time.0),
            restarts: ray.map_or(0, |ray| ray.restart_count),
            exit: last_exit.map(Exit::of),
            disruption: ending::disruption(&meta.name, created, status, last_exit),
            may_submit: raw.annotation(own_annotation::MAY_SUBMIT).is_some(),
            sidecar_exit: sidecar.and_then(ending::last_exit).map(Exit::of),
            ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
            ended: has_ended
                .then(|| exit.and_then(|it| it.finished_at.as_ref()).map_or(created, |it| it.0)),
            grace_ends_at: (raw.metadata.deletion_timestamp.as_ref().map(|it| it.0))
                .filter(|_| raw.metadata.deletion_grace_period_seconds != Some(0)),
            problem: pod_wait::blocked(status).map(sentence),
            delay: pod_wait::pending(status).map(sentence),
            is_initializing: phase == "Pending" && status.container_statuses.is_some(),
            has_own_shutdown: raw.spec.has_own_shutdown(),
            finalizers: raw.metadata.finalizers.clone().unwrap_or_default(),
            meta,
        }
    }
}

impl View for PodView {
    type Spec = PodSpec;
    type Status = PodStatus;

    fn read(raw: RawObject<PodSpec, PodStatus>) -> Option<(Key, Self)> {
        let labelled = raw.key(raw.label(label::CLUSTER)?);
        let owner = super::owner_of(&raw).filter(|(kind, _)| *kind == "RayCluster");
        let cluster = owner.map_or(labelled.clone(), |(_, key)| key);
        let is_mislabelled = cluster != labelled;
        Some((cluster.clone(), Self { is_mislabelled, ..Self::new(&raw, cluster) }))
    }

    slipway_reconcile::meta_field!();

    /// Keeps the role that the pod first had, because editing labels does not change what it runs.
    fn inherit(&mut self, previous: &Self) {
        let role = (previous.is_head, previous.is_cleanup, previous.group.clone());
        self.is_mislabelled |= role != (self.is_head, self.is_cleanup, self.group.clone());
        (self.is_head, self.is_cleanup, self.group) = role;
    }
}

/// `None` until the container has been created. A tag may have moved since the node pulled it.
fn running_image(name: &str, image_id: &str) -> Option<String> {
    let image = match image_id.split_once('@') {
        Some((_, digest)) if !name.contains('@') => format!("{name}@{digest}"),
        _ => name.to_owned(),
    };
    (!image_id.is_empty()).then(|| journal::head(&image, 1200))
}

/// The cluster's head. Among several it prefers a live one, then a ready one, then the oldest.
pub fn current_head(pods: &[Arc<PodView>]) -> Option<&PodView> {
    let heads = pods.iter().filter(|pod| pod.is_head);
    heads.min_by_key(|pod| (!pod.is_live(), !pod.ready, pod.created)).map(|pod| &**pod)
}
