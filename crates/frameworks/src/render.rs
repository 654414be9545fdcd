//! A replica's pod and Service.

use std::collections::HashSet;

use serde_json::{Map, Value, json};
use slipway_resources::json::items;
use slipway_resources::kinds::annotation;

use crate::extra::JobState;
use crate::framework::PodContext;
use crate::job::{Job, Replica, Role};
use crate::network::Network;
use crate::options::Options;
use crate::pod::{Pod, list};
use crate::policy::RestartPolicy;

/// The settings that differ between attempts of a replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Counts from 1.
    pub attempt: u32,
    /// Nodes on which the replica has failed. The pod prefers other nodes.
    pub avoid_nodes: Vec<String>,
    /// Nodes on which the job has had hardware faults. The pod must not use them.
    pub exclude_nodes: Vec<String>,
}

impl Default for Launch {
    fn default() -> Self {
        Self { attempt: 1, avoid_nodes: Vec::new(), exclude_nodes: Vec::new() }
    }
}

impl Job {
    /// Every object that the job gets on its first start.
    pub fn render(&self, options: &Options) -> Vec<Value> {
        let extras = self.extras(&JobState::first_start(self), options);
        let mut objects: Vec<Value> = extras.into_iter().map(|extra| extra.object).collect();
        let mut services = HashSet::new();
        for replica in self.replicas() {
            if replica.role.has_services() && services.insert(self.service_name(replica)) {
                objects.push(self.service(replica, options));
            }
            objects.push(self.pod(replica, &Launch::default(), options));
        }
        objects
    }

    pub fn pod(&self, replica: Replica, launch: &Launch, options: &Options) -> Value {
        let role = replica.role;
        let context = PodContext { job: self, replica, options };
        let mut pod = Pod::from_template(&role.template, &role.main_container);
        pod.spec()["restartPolicy"] = self.pod_restart_policy(role).into();
        self.adapter.configure(&mut pod, context);
        self.kubedl.configure(&mut pod, context);
        self.join_network(&mut pod, replica, options);
        self.join_gang(&mut pod, role, options);
        if options.disable_istio_sidecar {
            pod.disable_istio_sidecar();
        }
        prefer_other_nodes(&mut pod, &launch.avoid_nodes);
        require_other_nodes(&mut pod, &launch.exclude_nodes);
        pod.env("SLIPWAY_ATTEMPT", launch.attempt);
        for mut container in pod.all_containers() {
            container.job_uid(&self.uid);
            // This puts a failed container's last output in the pod's status.
            let policy = &mut container.0["terminationMessagePolicy"];
            if policy.is_null() {
                *policy = "FallbackToLogsOnError".into();
            }
        }

        self.set_owned_metadata(pod.metadata(), &self.pod_name(replica));
        for (key, value) in self.replica_labels(replica) {
            pod.metadata()["labels"][key] = value;
        }
        if let Some(key) = self.kind.labels().job_role
            && self.adapter.is_leader(self, replica)
        {
            pod.label(key, "master");
        }
        pod.annotate(annotation::ATTEMPT, &launch.attempt.to_string());
        if pod.metadata()["annotations"].get(annotation::MAIN_CONTAINER).is_none() {
            pod.annotate(annotation::MAIN_CONTAINER, &role.main_container);
        }
        pod.into_json()
    }

    pub fn service(&self, replica: Replica, options: &Options) -> Value {
        if self.network == Network::Shared {
            return self.shared_service();
        }
        let labels = self.replica_labels(replica);
        let mut service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"labels": labels},
            "spec": {"selector": labels, "ports": self.service_ports(replica)},
        });
        self.set_owned_metadata(&mut service["metadata"], &self.pod_name(replica));
        if self.host_port(replica).is_none() {
            service["spec"]["clusterIP"] = "None".into();
        }
        // Peers need the DNS record before readiness, unless they use it as the readiness signal.
        if !self.adapter.is_awaited(PodContext { job: self, replica, options }) {
            service["spec"]["publishNotReadyAddresses"] = true.into();
        }
        service
    }

    /// Selects a role's pods, for the kinds that have the scale subresource.
    pub fn scale_selector(&self, role: &Role) -> Option<String> {
        self.profile.scalable.then(|| {
            let keys = self.kind.labels();
            let operator = self.kind.operator_name();
            format!(
                "{}={},{}={operator},{}={}",
                keys.job_name, self.name, keys.operator, keys.replica_type, role.lower_name
            )
        })
    }

    /// Names an object and makes the job its owner.
    pub(crate) fn set_owned_metadata(&self, metadata: &mut Value, name: &str) {
        metadata["name"] = name.into();
        metadata["namespace"] = self.namespace.as_str().into();
        if !self.uid.is_empty() {
            metadata["ownerReferences"] = json!([{
                "apiVersion": self.kind.api_version(),
                "kind": self.kind.kind(),
                "name": self.name,
                "uid": self.uid,
                "controller": true,
                "blockOwnerDeletion": true,
            }]);
        }
    }

    /// The labels by which the replica's pod is watched, and its Service finds it.
    pub fn replica_labels(&self, replica: Replica) -> Map<String, Value> {
        let keys = self.kind.labels();
        let mut labels = Map::new();
        labels.insert(keys.operator.into(), self.kind.operator_name().into());
        labels.insert(keys.job_name.into(), self.name.as_str().into());
        labels.insert(keys.replica_type.into(), replica.role.lower_name.as_str().into());
        if replica.role.profile.index_label {
            labels.insert(keys.replica_index.into(), replica.index.to_string().into());
        }
        labels
    }

    fn pod_restart_policy(&self, role: &Role) -> &'static str {
        match role.restart {
            RestartPolicy::Always => "Always",
            // The kubelet must not restart a rank in place: all of its peers restart with it.
            RestartPolicy::OnFailure if !self.is_rank(role) => "OnFailure",
            _ => "Never",
        }
    }

    fn service_ports(&self, replica: Replica) -> Vec<Value> {
        let name = self.profile.port_name;
        let port = replica.role.port;
        if self.is_kubedl() {
            return vec![json!({"name": name, "port": port, "targetPort": self.own_port(replica)})];
        }
        let mut ports: Vec<Value> = Vec::new();
        for declared in items(&replica.role.main()["ports"]) {
            let number = &declared["containerPort"];
            let protocol = declared["protocol"].as_str().unwrap_or("TCP");
            // A container may repeat a port or leave it unnamed, but a Service may not.
            if !ports.iter().any(|port| port["port"] == *number && port["protocol"] == protocol) {
                let fallback = || format!("{}-{number}", protocol.to_ascii_lowercase());
                let name = declared["name"].as_str().map_or_else(fallback, str::to_owned);
                ports.push(json!({"name": name, "port": number, "protocol": protocol}));
            }
        }
        ports
    }
}

fn prefer_other_nodes(pod: &mut Pod, nodes: &[String]) {
    if nodes.is_empty() {
        return;
    }
    let fields = Vec::from_iter(not_named(nodes));
    let affinity = &mut pod.spec()["affinity"]["nodeAffinity"];
    list(affinity, "preferredDuringSchedulingIgnoredDuringExecution")
        .push(json!({"weight": 100, "preference": {"matchFields": fields}}));
}

fn require_other_nodes(pod: &mut Pod, nodes: &[String]) {
    // The kubelet would reject a pod that is bound to such a node, each time that it is made.
    let is_bound = pod.spec()["nodeName"].as_str().is_some_and(|name| !name.is_empty());
    if nodes.is_empty() || is_bound {
        return;
    }
    pod.annotate(annotation::EXCLUDED_NODES, &nodes.join(","));
    let affinity = &mut pod.spec()["affinity"]["nodeAffinity"];
    let required = &mut affinity["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = list(required, "nodeSelectorTerms");
    if terms.is_empty() {
        return terms.push(json!({"matchFields": Vec::from_iter(not_named(nodes))}));
    }
    // A node may match any one term. An empty term matches none, and must stay so.
    let is_empty = |term: &Value| {
        items(&term["matchExpressions"]).is_empty() && items(&term["matchFields"]).is_empty()
    };
    for term in terms.iter_mut().filter(|term| !is_empty(term)) {
        list(term, "matchFields").extend(not_named(nodes));
    }
}

/// A node's hostname label may differ from its name. A field requirement takes only one value.
fn not_named(nodes: &[String]) -> impl Iterator<Item = Value> {
    nodes.iter().map(|node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]}))
}
