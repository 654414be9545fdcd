//! Validation of RayServices and RayClusters, shared by `slipway validate`, the API and the
//! reconcilers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::LazyLock;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Service;
use serde::Deserialize;
use serde_json::Value;

use super::spec::MANAGERS;
use super::{RayClusterSpec, RayServiceSpec, WorkerGroupSpec, annotation, label, serve_config};
use crate::after;
use crate::json::items;
use crate::labels::is_label_value;
use crate::problem::{Path, Problems, Severity, suggestion};
use crate::quantity::Quantity;
use crate::schedulers::{self, Holder};
use crate::schema::{Checker, parse_spec};

/// For a service or a job. With its longest suffix, it gives a Service name of 63 characters.
pub(super) const MAX_OWNER_NAME: usize = 47;
const MAX_CLUSTER_NAME: usize = 53;
pub const MAX_GROUPS: usize = 500;
const MAX_PODS: u64 = 20_000;
const MAX_HOSTS: i32 = 4096;
/// Limits the memory of one pass, which may create all the hosts of one replica of every group.
const MAX_REPLICA_BYTES: u64 = 32 << 20;
const MAX_PORTS: usize = 100;
const MAX_PORTS_NAMED: usize = 5;
const INCREMENTAL: &str = "NewClusterWithIncrementalUpgrade";
const SERVICE_TYPES: &[&str] = &["ClusterIP", "NodePort", "LoadBalancer"];

pub fn check_service(object: &Value) -> Problems {
    static SCHEMA: LazyLock<Checker> = LazyLock::new(Checker::of::<RayServiceSpec>);
    let mut check = Validator { problems: SCHEMA.check(object), metadata: &object["metadata"] };
    check.name(MAX_OWNER_NAME);
    check.own_marks();
    after::check(object, &mut check.problems);
    if let Some(spec) = parse_spec(&object["spec"], &mut check.problems) {
        check.service(&spec);
    }
    check.problems
}

pub fn check_cluster(object: &Value) -> Problems {
    static SCHEMA: LazyLock<Checker> = LazyLock::new(Checker::of::<RayClusterSpec>);
    let mut check = Validator { problems: SCHEMA.check(object), metadata: &object["metadata"] };
    check.name(MAX_CLUSTER_NAME);
    check.own_marks();
    if after::of(object).is_some() {
        let path = Path::of(["metadata", "annotations", after::AFTER]);
        check.problems.warn(path, "has no effect on a RayCluster");
    }
    if let Some(spec) = parse_spec(&object["spec"], &mut check.problems) {
        check.cluster(&spec, &Path::of(["spec"]));
    }
    check.problems
}

/// Parses the initializing timeout's annotation: a number of seconds, or a duration such as `10m`.
pub fn initializing_timeout(text: &str) -> Option<SignedDuration> {
    let parsed = text.parse().map(SignedDuration::from_secs).or_else(|_| text.parse());
    parsed.ok().filter(SignedDuration::is_positive)
}

pub(super) struct Validator<'a> {
    pub problems: Problems,
    pub metadata: &'a Value,
}

impl Validator<'_> {
    pub fn name(&mut self, max_length: usize) {
        let generated =
            self.metadata["generateName"].as_str().map(|prefix| format!("{prefix}xxxxx"));
        let name = self.metadata["name"].as_str().or(generated.as_deref()).unwrap_or_default();
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        let is_label = name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(is_plain)
            && !name.ends_with('-');
        if !is_label || name.len() > max_length {
            let message = format!(
                "must be 1 to {max_length} lower-case letters, digits and inner hyphens, and start \
                 with a letter"
            );
            self.problems.error(Path::of(["metadata", "name"]), message);
        }
    }

    pub fn own_marks(&mut self) {
        schedulers::check(self.metadata, &Path::of(["metadata"]), Holder::Work, &mut self.problems);
    }

    pub fn template_marks(&mut self, template: &Value, at: &Path) {
        let holder = Holder::OwnPod(schedulers::scheduler_of(template));
        schedulers::check(&template["metadata"], &at.field("metadata"), holder, &mut self.problems);
    }

    fn service(&mut self, spec: &RayServiceSpec) {
        let at = Path::of(["spec"]);
        let config = spec.serve_config_v2.as_deref().unwrap_or_default();
        if let Err(error) = serve_config::parse(config) {
            self.problems.error(at.field("serveConfigV2"), error.to_string());
        }
        if let Some(strategy) = &spec.upgrade_strategy {
            let at = at.field("upgradeStrategy");
            if strategy.type_.as_deref() == Some(INCREMENTAL) {
                let message = format!("{INCREMENTAL} is not supported; use NewCluster");
                self.problems.error(at.field("type"), message);
            } else {
                self.one_of(at.field("type"), &strategy.type_, &["NewCluster", "None"]);
                let options = strategy.cluster_upgrade_options.is_some();
                self.unsupported(at.field("clusterUpgradeOptions"), options);
            }
        }
        let delay = spec.ray_cluster_deletion_delay_seconds;
        self.at_least(at.field("rayClusterDeletionDelaySeconds"), delay, 0);
        self.one_of(at.field("managedBy"), &spec.managed_by, MANAGERS);
        for (field, value) in [
            ("serviceUnhealthySecondThreshold", spec.service_unhealthy_second_threshold),
            ("deploymentUnhealthySecondThreshold", spec.deployment_unhealthy_second_threshold),
        ] {
            if value.is_some() {
                self.problems.warn(at.field(field), "has no effect");
            }
        }
        let timeout = self.metadata["annotations"][annotation::INITIALIZING_TIMEOUT].as_str();
        if timeout.is_some_and(|text| initializing_timeout(text).is_none()) {
            let at = Path::of(["metadata", "annotations", annotation::INITIALIZING_TIMEOUT]);
            self.problems.error(at, "must be a positive time, such as 600 or 10m");
        }
        self.base_service(&at.field("serveService"), spec.serve_service.as_ref());
        self.serve_ports(spec, &at.field("serveService").field("spec").field("ports"));

        let cluster = &spec.ray_cluster_config;
        let at = at.field("rayClusterConfig");
        let base = cluster.head_group_spec.head_service.as_ref();
        if base.and_then(|base| base["metadata"]["name"].as_str()).is_some_and(|it| !it.is_empty())
        {
            let at = at.field("headGroupSpec").field("headService").field("metadata").field("name");
            let message = "cannot be set, since each of the service's clusters needs its own; \
                           remove it, and reach the head at <service>-head-svc";
            self.problems.error(at, message);
        }
        if cluster.upgrade_strategy.is_some() {
            self.problems.warn(at.field("upgradeStrategy"), "has no effect; the service's decides");
        }
        self.cluster(cluster, &at);
    }

    fn serve_ports(&mut self, spec: &RayServiceSpec, at: &Path) {
        let head = &spec.ray_cluster_config.head_group_spec.template["spec"]["containers"][0];
        let mut names: BTreeSet<_> =
            items(&head["ports"]).iter().filter_map(|it| it["name"].as_str()).collect();
        if items(&head["ports"]).is_empty() {
            names.insert("serve");
        }
        names.retain(|name| *name == "serve" || name.starts_with("serve-"));
        let Some(base) = spec.serve_service.as_ref().filter(|_| !names.is_empty()) else { return };
        let choices = Vec::from_iter(names.iter().copied().take(MAX_PORTS_NAMED)).join(" or ");
        for (index, port) in items(&base["spec"]["ports"]).iter().enumerate() {
            if !port["name"].as_str().is_some_and(|name| names.contains(name)) {
                let describe = || {
                    (at.index(index), format!("has no effect unless it is named {choices:.200}"))
                };
                self.problems.add(Severity::Warning, describe);
            }
        }
    }

    fn base_service(&mut self, at: &Path, base: Option<&Value>) {
        let Some(base) = base else { return };
        if let Err(error) = Service::deserialize(base) {
            self.problems.error(at.clone(), format!("is not a Service: {error}"));
        } else if !base["spec"]["selector"].is_null() {
            self.problems.warn(at.field("spec").field("selector"), "has no effect");
        }
        self.object_name(at.field("metadata").field("name"), base["metadata"]["name"].as_str());
        self.ports(at.field("spec"), &base["spec"]);
    }

    fn ports(&mut self, at: Path, holder: &Value) {
        if items(&holder["ports"]).len() > MAX_PORTS {
            self.problems.error(at.field("ports"), format!("has over {MAX_PORTS} ports"));
        }
    }

    pub fn object_name(&mut self, at: Path, name: Option<&str>) {
        if name.is_some_and(|name| !name.is_empty() && !super::is_object_name(name)) {
            self.problems.error(at, "must be up to 253 lower-case letters, digits, '-' and '.'");
        }
    }

    pub fn cluster(&mut self, spec: &RayClusterSpec, at: &Path) {
        self.unsupported(at.field("networkPolicy"), spec.network_policy.is_some());
        self.unsupported(at.field("tlsOptions"), spec.tls_options.is_some());
        self.unsupported(at.field("historyServerOptions"), spec.history_server_options.is_some());
        self.one_of(at.field("managedBy"), &spec.managed_by, MANAGERS);
        if let Some(strategy) = &spec.upgrade_strategy {
            let at = at.field("upgradeStrategy").field("type");
            self.one_of(at, &strategy.type_, &["Recreate", "None"]);
        }
        if let Some(options) = &spec.autoscaler_options {
            let at = at.field("autoscalerOptions");
            self.one_of(at.field("version"), &options.version, &["v1", "v2"]);
            let modes = ["Default", "Aggressive", "Conservative"];
            self.one_of(at.field("upscalingMode"), &options.upscaling_mode, &modes);
            self.at_least(at.field("idleTimeoutSeconds"), options.idle_timeout_seconds, 0);
            if !spec.autoscales() {
                self.problems.warn(at, "has no effect without enableInTreeAutoscaling");
            }
        }
        if let Some(auth) = &spec.auth_options {
            let auth_at = at.field("authOptions");
            self.one_of(auth_at.field("mode"), &auth.mode, &["token", "disabled"]);
            let delegated = auth.enable_k8s_token_auth == Some(true);
            self.unsupported(auth_at.field("enableK8sTokenAuth"), delegated);
            let secret = auth.secret_name.as_deref();
            self.object_name(auth_at.field("secretName"), secret);
            if secret.is_some() && !spec.uses_token() {
                self.problems.warn(auth_at.field("secretName"), "needs mode: token");
            }
            if spec.uses_token() && !spec.has_ray(2, 52) {
                self.problems
                    .error(at.field("rayVersion"), "must be 2.52.0 or later for token auth");
            }
        }
        self.fault_tolerance(spec, &at.field("gcsFaultToleranceOptions"));

        let head = &spec.head_group_spec;
        let head_at = at.field("headGroupSpec");
        self.template(spec, &head.template, &head_at);
        let ray = head_at.field("template").field("spec").field("containers").index(0);
        self.ports(ray, &head.template["spec"]["containers"][0]);
        self.amounts(&head.resources, &head_at.field("resources"));
        if head.ingress_options.is_some() && head.enable_ingress != Some(true) {
            self.problems
                .warn(head_at.field("ingressOptions"), "has no effect without enableIngress");
        }
        self.one_of(head_at.field("serviceType"), &head.service_type, SERVICE_TYPES);
        self.base_service(&head_at.field("headService"), head.head_service.as_ref());
        self.groups(spec, &at.field("workerGroupSpecs"));
    }

    fn groups(&mut self, spec: &RayClusterSpec, at: &Path) {
        let groups = &spec.worker_group_specs;
        if groups.len() > MAX_GROUPS {
            return self.problems.error(at.clone(), format!("has over {MAX_GROUPS} groups"));
        }
        if groups.iter().map(|group| u64::from(group.desired_pods())).sum::<u64>() > MAX_PODS {
            self.problems.error(at.clone(), format!("asks for over {MAX_PODS} pods"));
        }
        let bytes = |group: &WorkerGroupSpec| u64::from(group.hosts()) * group.pod_bytes() as u64;
        if groups.iter().map(bytes).fold(0, u64::saturating_add) > MAX_REPLICA_BYTES {
            let limit = MAX_REPLICA_BYTES >> 20;
            let message = format!("has templates of over {limit} MiB, counted once for each host");
            self.problems.error(at.clone(), message);
        }
        let mut names = HashSet::from([label::HEAD_GROUP]);
        for (index, group) in groups.iter().enumerate() {
            let at = at.index(index);
            if !names.insert(&group.group_name) {
                self.problems.error(at.field("groupName"), "is the name of another group");
            }
            self.group(group, &at);
            self.template(spec, &group.template, &at);
        }
    }

    fn group(&mut self, group: &WorkerGroupSpec, at: &Path) {
        if group.group_name.is_empty() || !is_label_value(&group.group_name) {
            let message = "must be 1 to 63 letters, digits and inner hyphens, dots or underscores";
            self.problems.error(at.field("groupName"), message);
        }
        self.at_least(at.field("replicas"), group.replicas, 0);
        self.at_least(at.field("minReplicas"), group.min_replicas, 0);
        let minimum = group.min_replicas.unwrap_or(0).max(0);
        self.at_least(at.field("maxReplicas"), group.max_replicas, minimum);
        self.at_least(at.field("numOfHosts"), group.num_of_hosts, 1);
        if group.num_of_hosts > Some(MAX_HOSTS) {
            self.problems.error(at.field("numOfHosts"), format!("must be at most {MAX_HOSTS}"));
        }
        self.at_least(at.field("idleTimeoutSeconds"), group.idle_timeout_seconds, 0);
        self.amounts(&group.resources, &at.field("resources"));
    }

    fn amounts(&mut self, resources: &BTreeMap<String, String>, at: &Path) {
        for (name, amount) in resources {
            if let Err(error) = Quantity::parse(amount) {
                self.problems.error(at.field(name), error.to_string());
            }
        }
    }

    fn template(&mut self, spec: &RayClusterSpec, template: &Value, group: &Path) {
        self.template_marks(template, &group.field("template"));
        let pod = &template["spec"];
        let at = group.field("template").field("spec");
        if !pod["containers"][0].is_object() {
            self.problems.error(at.field("containers"), "needs a container for Ray to run in");
        }
        let restarts = pod["restartPolicy"].as_str().is_some_and(|policy| policy != "Never");
        if restarts && spec.autoscaler_version() == Some("v2") {
            self.problems.error(at.field("restartPolicy"), "must be Never with autoscaler v2");
        }
    }

    fn fault_tolerance(&mut self, spec: &RayClusterSpec, at: &Path) {
        let Some(options) = &spec.gcs_fault_tolerance_options else { return };
        self.unsupported(at.field("backend"), options.backend.is_some());
        self.unsupported(at.field("storage"), options.storage.is_some());
        if options.backend.is_none() && options.redis_address.as_ref().is_none_or(String::is_empty)
        {
            self.problems.error(at.field("redisAddress"), "is required");
        }
        let head = &spec.head_group_spec;
        let annotations = [annotation::FAULT_TOLERANT, annotation::STORAGE_NAMESPACE]
            .into_iter()
            .filter(|key| !self.metadata["annotations"][key].is_null());
        let env = &head.template["spec"]["containers"][0]["env"];
        let variables = ["RAY_REDIS_ADDRESS", "REDIS_PASSWORD", "REDIS_USERNAME"]
            .into_iter()
            .filter(|name| items(env).iter().any(|variable| variable["name"] == *name));
        let flags = ["redis-password", "redis-username"]
            .into_iter()
            .filter(|flag| head.ray_start_params.contains_key(*flag));
        let conflicting: Vec<_> = annotations.chain(variables).chain(flags).collect();
        if !conflicting.is_empty() {
            self.problems
                .error(at.clone(), format!("cannot be mixed with {}", conflicting.join(", ")));
        }
    }

    fn unsupported(&mut self, at: Path, is_set: bool) {
        if is_set {
            self.problems.error(at, "is not supported");
        }
    }

    pub fn at_least(&mut self, at: Path, value: Option<i32>, least: i32) {
        if value.is_some_and(|value| value < least) {
            self.problems.error(at, format!("must be at least {least}"));
        }
    }

    pub fn one_of(&mut self, at: Path, value: &Option<String>, known: &[&str]) {
        if let Some(value) = value.as_deref().filter(|it| !it.is_empty() && !known.contains(it)) {
            let hint = suggestion(value, known.iter().copied());
            self.problems.error(at, format!("must be one of {}{hint}", known.join(", ")));
        }
    }
}
