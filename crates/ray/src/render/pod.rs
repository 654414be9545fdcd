//! Head and worker pods.

use serde_json::{Value, json};
use slipway_resources::kinds::JOB_UID_VARIABLE;
use slipway_resources::ray::{WorkerGroupSpec, annotation, label};

use super::probes::{AGENT_PORT, AGENT_PORT_FLAG};
use super::start::{self, Params};
use super::{ParsedCluster, ray_container, serve_port};
use crate::json::{extend, items, pick, push, push_if_absent};

pub const METRICS_PORT_FLAG: &str = "metrics-export-port";
pub const METRICS_PORT: u16 = 8080;
/// The fields that a helper container takes from the Ray container.
pub const INHERITED: &[&str] =
    &["image", "imagePullPolicy", "env", "envFrom", "volumeMounts", "securityContext"];
/// Leaves room for `-worker-` and the five characters that Kubernetes adds.
const MAX_NAME_STEM: usize = 50;

/// A worker pod's position in its group.
pub struct WorkerIdentity<'a> {
    pub index: u32,
    /// `replica` and `host` become labels only in a multi-host group.
    pub replica: &'a str,
    pub host: u32,
}

impl WorkerIdentity<'_> {
    pub fn replica_name(group: &WorkerGroupSpec, suffix: &str) -> String {
        format!("{:.57}-{suffix}", group.group_name)
    }
}

impl ParsedCluster<'_> {
    pub fn head_pod(&self, domain: &str) -> Value {
        let head = &self.spec.head_group_spec;
        let mut pod = self.base_pod(&head.template, None, &head.labels);
        self.add_token(ray(&mut pod));
        let mut params = head.ray_start_params.clone();
        start::apply_group(&mut params, &head.resources, &head.labels);
        start::default(&mut params, "dashboard-host", "0.0.0.0");
        let version = env!("CARGO_PKG_VERSION");
        let owners = ["RayService", "RayJob"];
        let kind = owners.into_iter().find(|kind| self.is_for(kind)).unwrap_or("RayCluster");
        let tags = format!("kuberay_version=slipway-{version};kuberay_crd={kind}");
        set_default(ray(&mut pod), "RAY_USAGE_STATS_EXTRA_TAGS", tags);
        pod["metadata"]["annotations"][annotation::FAULT_TOLERANT] =
            self.is_fault_tolerant().to_string().into();
        if self.is_fault_tolerant() {
            self.add_redis(&mut pod, &mut params);
        }
        if self.spec.autoscales() {
            params.insert("no-monitor".into(), "true".into());
            self.add_autoscaler(&mut pod);
        }
        self.run_ray(&mut pod, params, true, domain);
        pod
    }

    pub fn worker_pod(
        &self,
        group: &WorkerGroupSpec,
        identity: &WorkerIdentity,
        domain: &str,
    ) -> Value {
        let mut pod = self.base_pod(&group.template, Some(&group.group_name), &group.labels);
        self.add_token(ray(&mut pod));
        let labels = &mut pod["metadata"]["labels"];
        labels[label::REPLICA_INDEX] = identity.index.to_string().into();
        if group.hosts() > 1 {
            labels[label::REPLICA_NAME] = identity.replica.into();
            labels[label::HOST_INDEX] = identity.host.to_string().into();
        }
        let mut params = group.ray_start_params.clone();
        start::apply_group(&mut params, &group.resources, &group.labels);
        let address = format!("{}:{}", self.head_host(domain), self.gcs_port());
        start::default(&mut params, "address", &address);
        if self.is_fault_tolerant() {
            set_default(ray(&mut pod), "RAY_gcs_rpc_server_reconnect_timeout_s", 600);
        }
        let wait = self.wait_for_gcs(ray(&mut pod), &address);
        push_if_absent(&mut pod["spec"]["initContainers"], "name", wait);
        let add_head_address = |container: &mut Value| {
            set_default(container, "FQ_RAY_IP", self.head_host(domain));
            set_default(container, "RAY_IP", self.head_service_name());
        };
        let init_containers = pod["spec"]["initContainers"].as_array_mut();
        init_containers.into_iter().flatten().for_each(add_head_address);
        add_head_address(ray(&mut pod));
        self.run_ray(&mut pod, params, false, domain);
        pod
    }

    /// The labels of the head, or of a worker of `group`.
    pub(super) fn pod_labels(&self, template: &Value, group: Option<&str>, own: &Params) -> Value {
        let role = if group.is_some() { "worker" } else { "head" };
        let mut labels = self.labels();
        labels[label::IDENTIFIER] = format!("{}-{role}", self.name()).into();
        extend(&mut labels, template["metadata"]["labels"].clone());
        extend(&mut labels, json!(own));
        let fixed = json!({
            label::CLUSTER: self.name(),
            label::NODE_TYPE: role,
            label::GROUP: group.unwrap_or(label::HEAD_GROUP),
            label::IS_NODE: "yes",
        });
        extend(&mut labels, fixed);
        if self.is_for_service() {
            labels[label::SERVE] = group.is_some().to_string().into();
        } else if self.is_for("RayJob") {
            let origin = [label::ORIGIN_NAME, label::ORIGIN_KIND];
            extend(&mut labels, pick(&json!(self.object.labels), &origin));
            if let Some(job) = &self.object.meta.owner {
                labels[label::JOB_UID] = json!(job.uid);
            }
        }
        labels
    }

    pub(super) fn base_pod(&self, template: &Value, group: Option<&str>, labels: &Params) -> Value {
        let (stem, role) = match group {
            Some(group) => (format!("{}-{group}", self.name()), "worker"),
            None => (self.name().to_owned(), "head"),
        };
        let stem = stem.to_lowercase().replace(['_', '.'], "-");
        let mut metadata = pick(&template["metadata"], &["annotations", "finalizers"]);
        metadata["generateName"] = format!("{stem:.MAX_NAME_STEM$}-{role}-").into();
        metadata["namespace"] = self.object.key.namespace.as_str().into();
        metadata["labels"] = self.pod_labels(template, group, labels);
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
        if self.spec.autoscaler_version() == Some("v2") {
            pod["spec"]["restartPolicy"] = "Never".into();
        }
        pod
    }

    fn run_ray(&self, pod: &mut Value, mut params: Params, is_head: bool, domain: &str) {
        start::apply_limits(&mut params, ray_container(pod));
        start::default(&mut params, METRICS_PORT_FLAG, METRICS_PORT);
        start::default(&mut params, AGENT_PORT_FLAG, AGENT_PORT);
        params.insert("block".into(), "true".into());
        if !params.contains_key("plasma-directory") {
            let resources = &ray_container(pod)["resources"];
            let size = resources["limits"].get("memory").or(resources["requests"].get("memory"));
            let memory = crate::json::without_nulls(json!({"medium": "Memory", "sizeLimit": size}));
            mount_empty_dir(pod, "shared-mem", "/dev/shm", memory);
        }

        let line = start::line(is_head, &params);
        let serve = serve_port(pod);
        let key = annotation::OVERWRITE_COMMAND;
        let asked = [self.object.annotation(key), pod["metadata"]["annotations"][key].as_str()];
        let is_overwritten = asked.into_iter().flatten().any(|it| it.eq_ignore_ascii_case("true"));
        let ray = ray(pod);
        if !is_overwritten {
            start::set_command(ray, &line);
        }
        let metrics = start::port(&params, METRICS_PORT_FLAG, METRICS_PORT);
        let port = json!({"name": "metrics", "containerPort": metrics});
        push_if_absent(&mut ray["ports"], "name", port);
        if ray["terminationMessagePolicy"].is_null() {
            ray["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        }
        self.add_probes(ray, is_head, &params, serve);
        let gcs_host = if is_head { "127.0.0.1".into() } else { self.head_host(domain) };
        self.add_variables(ray, &line, &gcs_host);
    }

    fn add_variables(&self, ray: &mut Value, line: &str, gcs_host: &str) {
        add_identity(ray, "RAY_CLOUD_INSTANCE_ID");
        set_from_field(ray, "RAY_NODE_TYPE_NAME", &format!("metadata.labels['{}']", label::GROUP));
        push(&mut ray["env"], json!({"name": "KUBERAY_GEN_RAY_START_CMD", "value": line}));
        set_default(ray, "RAY_PORT", self.gcs_port());
        set_default(ray, "RAY_ADDRESS", format!("{gcs_host}:{}", self.gcs_port()));
        set_default(ray, "RAY_USAGE_STATS_KUBERAY_IN_USE", 1);
        set_default(ray, "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE", 1);
        let meta = &self.object.meta;
        let owner = meta.owner.as_ref().filter(|_| self.is_for_service() || self.is_for("RayJob"));
        set_job_uid(ray, owner.map_or(&meta.uid, |owner| &owner.uid));
        if self.is_for_service() {
            set_default(ray, "RAY_timeout_ms_task_wait_for_death_info", 0);
            set_default(ray, "RAY_gcs_server_request_timeout_seconds", 5);
            set_default(ray, "RAY_SERVE_KV_TIMEOUT_S", 5);
        }
    }

    fn wait_for_gcs(&self, ray: &Value, address: &str) -> Value {
        let mut wait = pick(ray, INHERITED);
        let script = format!(
            "until said=$(ray health-check --address {address} 2>&1); do\n  \
               echo \"Waiting for the head at {address}\"\n  \
               if [ $SECONDS -ge 120 ]; then echo \"$said\"; fi\n  \
               sleep 5\n\
             done"
        );
        extend(&mut wait, start::bash(&script));
        wait["name"] = "wait-gcs-ready".into();
        wait["resources"] = guaranteed("200m", "256Mi");
        wait
    }

    pub(super) fn head_host(&self, domain: &str) -> String {
        format!("{}.{}.svc.{domain}", self.head_service_name(), self.object.key.namespace)
    }
}

pub fn ray(pod: &mut Value) -> &mut Value {
    &mut pod["spec"]["containers"][0]
}

pub fn guaranteed(cpu: &str, memory: &str) -> Value {
    let amounts = json!({"cpu": cpu, "memory": memory});
    json!({"requests": amounts, "limits": amounts})
}

/// Mounts an `emptyDir` in the Ray container, unless the path has a mount. Returns the path's
/// mount.
pub fn mount_empty_dir(pod: &mut Value, name: &str, path: &str, source: Value) -> Value {
    let mounts = &mut ray(pod)["volumeMounts"];
    if let Some(own) = items(mounts).iter().find(|mount| mount["mountPath"] == path) {
        return own.clone();
    }
    let mount = json!({"name": name, "mountPath": path});
    push(mounts, mount.clone());
    push_if_absent(&mut pod["spec"]["volumes"], "name", json!({"name": name, "emptyDir": source}));
    mount
}

/// Sets variables for the cluster's name and namespace, and `pod_variable` to the pod's name.
pub fn add_identity(container: &mut Value, pod_variable: &str) {
    let cluster_label = format!("metadata.labels['{}']", label::CLUSTER);
    set_from_field(container, "RAY_CLUSTER_NAME", &cluster_label);
    set_from_field(container, "RAY_CLUSTER_NAMESPACE", "metadata.namespace");
    set_from_field(container, pod_variable, "metadata.name");
}

pub fn set_default(container: &mut Value, name: &str, value: impl ToString) {
    let variable = json!({"name": name, "value": value.to_string()});
    push_if_absent(&mut container["env"], "name", variable);
}

/// A manifest that is only rendered has no UID.
pub fn set_job_uid(container: &mut Value, uid: &str) {
    if !uid.is_empty() {
        set_default(container, JOB_UID_VARIABLE, uid);
    }
}

fn set_from_field(container: &mut Value, name: &str, field: &str) {
    let source = json!({"fieldRef": {"fieldPath": field}});
    push(&mut container["env"], json!({"name": name, "valueFrom": source}));
}
