//! Renders the Kubernetes objects of a cluster, a service and a job. Nothing here does I/O.

mod autoscaler;
mod job;
mod network;
mod pod;
mod probes;
mod redis;
mod start;
#[cfg(test)]
mod tests;
mod token;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use slipway_reconcile::View;
use slipway_resources::after::AFTER;
use slipway_resources::demand::{self, Resources};
use slipway_resources::ray::{self, RayClusterSpec, label};

pub use job::{Submission, objects_of_job, submission_options};
pub use pod::WorkerIdentity;
pub use start::is_gpu;

use crate::auth::Auth;
use crate::json::{self, items};
use crate::observe::{Child, ClusterView, RayObject, ServiceView, own_annotation};
use crate::settings::DEFAULT_CLUSTER_DOMAIN;
use crate::spec_hash::{self, SpecHash};

/// The largest quantity that Kubernetes supports, in billionths.
const MAX_NANOS: i128 = i64::MAX as i128 * 1_000_000_000;

const APP_NAME: &str = "app.kubernetes.io/name";
const CREATED_BY: &str = "app.kubernetes.io/created-by";

/// A placeholder for the random suffix of a name.
const SUFFIX: &str = "xxxxx";

/// A RayCluster with its parsed spec.
pub struct ParsedCluster<'a> {
    pub object: &'a RayObject,
    pub spec: RayClusterSpec,
}

impl<'a> ParsedCluster<'a> {
    pub fn read(object: &'a RayObject) -> Option<Self> {
        Some(Self { object, spec: RayClusterSpec::deserialize(&object.spec).ok()? })
    }

    pub fn name(&self) -> &str {
        &self.object.key.name
    }

    /// The objects that the cluster owns, except its pods and its token's Secret.
    pub fn children(&self) -> Vec<Child> {
        let mut children = vec![self.head_service()];
        children.extend(self.worker_service().into_iter().chain(self.ingress()));
        children.extend(self.own_serve_service());
        children.extend(self.autoscaler_rbac());
        children
    }

    /// The total resource requests of its desired pods.
    pub fn requests(&self) -> Resources {
        let groups =
            self.spec.worker_group_specs.iter().map(|it| (&it.template, it.desired_pods()));
        let mut total = Resources::new();
        for (template, pods) in groups.chain([(&self.spec.head_group_spec.template, 1)]) {
            for (name, each) in demand::of_pod(&template["spec"]).requests {
                let sum = total.entry(name).or_default();
                *sum += each.with_nanos(each.nanos().max(0).saturating_mul(pods.into()));
                *sum = sum.with_nanos(sum.nanos().min(MAX_NANOS));
            }
        }
        total
    }

    pub fn dashboard_port(&self) -> u16 {
        let flag = self.head_port("dashboard-port", 8265);
        named_port(&self.spec.head_group_spec.template, "dashboard").unwrap_or(flag)
    }

    /// As pods reach it, with no scheme.
    pub fn dashboard_address(&self, domain: &str) -> String {
        format!("{}:{}", self.head_host(domain), self.dashboard_port())
    }

    pub fn head_serve_port(&self) -> u16 {
        serve_port(&self.spec.head_group_spec.template)
    }

    fn gcs_port(&self) -> u16 {
        self.head_port("port", 6379)
    }

    fn head_port(&self, flag: &str, default: u16) -> u16 {
        start::port(&self.spec.head_group_spec.ray_start_params, flag, default)
    }

    fn head_container(&self) -> &Value {
        ray_container(&self.spec.head_group_spec.template)
    }

    fn is_for_service(&self) -> bool {
        self.is_for("RayService")
    }

    fn is_for(&self, kind_of_work: &str) -> bool {
        let owner = self.object.meta.owner.as_ref().map(|owner| &owner.kind);
        let mut kinds = owner.into_iter().chain(self.object.labels.get(label::ORIGIN_KIND));
        kinds.any(|kind| kind == kind_of_work)
    }

    fn labels(&self) -> Value {
        json!({label::CLUSTER: self.name(), APP_NAME: "kuberay", CREATED_BY: "kuberay-operator"})
    }

    fn metadata(&self, name: &str) -> Value {
        json!({"name": name, "namespace": self.object.key.namespace, "labels": self.labels()})
    }
}

/// The manifest of a new RayCluster for a service.
pub fn cluster_of(service: &RayObject, name: &str) -> Value {
    let desired_spec = &service.spec["rayClusterConfig"];
    let mut labels = json!(service.labels);
    json::extend(&mut labels, origin_labels(service));
    let mut annotations = users_annotations(service);
    annotations.insert(own_annotation::FORMAT, own_annotation::CURRENT_FORMAT.into());
    annotations.insert(own_annotation::AUTH, Auth::Default.to_string());
    annotations.insert(own_annotation::SPEC_HASH, SpecHash::of(desired_spec).to_string());
    annotations.insert(own_annotation::IN_PLACE_HASH, spec_hash::in_place_hash(desired_spec));
    let config = service.spec["serveConfigV2"].as_str();
    annotations.extend(config.map(|it| (own_annotation::CONFIG, it.into())));
    let mut spec = desired_spec.clone();
    json::remove(&mut spec, "upgradeStrategy");
    json!({
        "apiVersion": ray::API_VERSION,
        "kind": "RayCluster",
        "metadata": {
            "name": name,
            "namespace": service.key.namespace,
            "labels": labels,
            "annotations": annotations,
        },
        "spec": spec,
    })
}

/// The objects that exist for a valid RayService once it serves.
pub fn objects_of_service(manifest: &Value) -> Vec<Value> {
    let render = || {
        let service = view::<ServiceView>(manifest)?.object;
        let made = cluster_of(&service, &format!("{}-{SUFFIX}", service.key.name));
        let objects = objects_of(&made, Some(&service))?;
        Some([made].into_iter().chain(objects).collect())
    };
    render().unwrap_or_default()
}

/// The objects that are created for a valid RayCluster.
pub fn objects_of_cluster(manifest: &Value) -> Vec<Value> {
    objects_of(manifest, None).unwrap_or_default()
}

fn objects_of(cluster: &Value, service: Option<&RayObject>) -> Option<Vec<Value>> {
    let object = view::<ClusterView>(cluster)?.object;
    let cluster = ParsedCluster::read(&object)?;
    let stable = service.into_iter().flat_map(|service| cluster.stable_services(service));
    let children = cluster.children().into_iter().chain(stable).map(|child| child.object);
    let mut objects = Vec::from_iter(children.chain(cluster.own_secret()));
    objects.push(cluster.head_pod(DEFAULT_CLUSTER_DOMAIN));
    for group in &cluster.spec.worker_group_specs {
        for index in 0..group.desired_replicas() {
            let replica = WorkerIdentity::replica_name(group, SUFFIX);
            for host in 0..group.hosts() {
                let identity = WorkerIdentity { index, replica: &replica, host };
                objects.push(cluster.worker_pod(group, &identity, DEFAULT_CLUSTER_DOMAIN));
            }
        }
    }
    Some(objects)
}

/// Reads a manifest, which may have `generateName` in place of a name.
fn view<T: View>(manifest: &Value) -> Option<T> {
    let mut manifest = manifest.clone();
    let metadata = &manifest["metadata"];
    if let (None, Some(stem)) = (metadata.get("name"), metadata["generateName"].as_str()) {
        manifest["metadata"]["name"] = format!("{stem}{SUFFIX}").into();
    }
    Some(T::read(Deserialize::deserialize(&manifest).ok()?)?.1)
}

fn users_annotations(object: &RayObject) -> BTreeMap<&str, String> {
    let all = object.annotations.iter().map(|(key, value)| (key.as_str(), value.clone()));
    all.filter(|(key, _)| !own_annotation::ALL.contains(key) && *key != AFTER).collect()
}

fn origin_labels(owner: &RayObject) -> Value {
    json!({label::ORIGIN_NAME: owner.key.name, label::ORIGIN_KIND: owner.kind})
}

fn ray_container(template: &Value) -> &Value {
    &template["spec"]["containers"][0]
}

fn named_port(template: &Value, name: &str) -> Option<u16> {
    let port = items(&ray_container(template)["ports"]).iter().find(|port| port["name"] == name)?;
    port["containerPort"].as_u64()?.try_into().ok()
}

fn serve_port(template: &Value) -> u16 {
    named_port(template, "serve").unwrap_or(8000)
}
