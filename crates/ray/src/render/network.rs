//! Services, and the Ingress to the dashboard.

use serde_json::{Value, json};
use slipway_resources::ray::{annotation, label};

use super::pod::{METRICS_PORT, METRICS_PORT_FLAG};
use super::{APP_NAME, CREATED_BY, ParsedCluster, origin_labels, users_annotations};
use crate::json::{extend, items, pick, push_if_absent};
use crate::observe::{Child, ChildKind, RayObject};

const INGRESS_CLASS: &str = "kubernetes.io/ingress.class";

impl ParsedCluster<'_> {
    pub fn head_service_name(&self) -> String {
        let base = self.spec.head_group_spec.head_service.as_ref();
        name_in(base.unwrap_or(&Value::Null)).unwrap_or_else(|| format!("{}-head-svc", self.name()))
    }

    /// A RayService's head and serve Services, in that order, selecting this cluster. Their names
    /// stay the same from one cluster to the next.
    pub fn stable_services(&self, service: &RayObject) -> [Child; 2] {
        let serving = json!({label::CLUSTER: self.name(), label::SERVE: "true"});
        [self.stable_head_service(service), self.serve_service(service, serving)]
    }

    pub(super) fn stable_head_service(&self, owner: &RayObject) -> Child {
        let name = &owner.key.name;
        let mut labels = origin_labels(owner);
        labels[label::NODE_TYPE] = "head".into();
        labels[label::IDENTIFIER] = format!("{name}-head").into();
        self.service_for_head(&format!("{name}-head-svc"), labels)
    }

    pub(super) fn head_service(&self) -> Child {
        let mut child = self.service_for_head(&self.head_service_name(), self.head_labels());
        for (key, value) in &self.spec.head_service_annotations {
            child.object["metadata"]["annotations"][key] = json!(value);
        }
        child
    }

    /// The headless Service that gives each host of a multi-host group a DNS name.
    pub(super) fn worker_service(&self) -> Option<Child> {
        self.spec.worker_group_specs.iter().find(|group| group.hosts() > 1)?;
        let mut metadata = self.metadata(&format!("{}-headless", self.name()));
        metadata["labels"] = json!({"ray.io/headless-worker-svc": self.name()});
        let spec = json!({
            "clusterIP": "None",
            "publishNotReadyAddresses": true,
            "selector": {label::CLUSTER: self.name(), label::NODE_TYPE: "worker"},
        });
        Some(ChildKind::Service.with(json!({"metadata": metadata, "spec": spec})))
    }

    pub(super) fn ingress(&self) -> Option<Child> {
        let head = Some(&self.spec.head_group_spec).filter(|it| it.enable_ingress == Some(true))?;
        let options = head.ingress_options.clone().unwrap_or_default();
        let mut annotations = users_annotations(self.object);
        let class = annotations.remove(INGRESS_CLASS);
        let mut metadata = self.metadata(&format!("{}-head-ingress", self.name()));
        metadata["annotations"] = json!(annotations);
        metadata["labels"][label::IDENTIFIER] = format!("{}-head", self.name()).into();
        let path = json!({
            "path": options.path.as_deref().unwrap_or("/"),
            "pathType": options.path_type.as_deref().unwrap_or("Prefix"),
            "backend": {"service": {"name": self.head_service_name(), "port": {"number": self.dashboard_port()}}},
        });
        let rule = json!({"host": options.host, "http": {"paths": [path]}});
        let spec = json!({"ingressClassName": class, "tls": options.tls, "rules": [rule]});
        Some(ChildKind::Ingress.with(json!({"metadata": metadata, "spec": spec})))
    }

    fn service_for_head(&self, name: &str, labels: Value) -> Child {
        let base = self.spec.head_group_spec.head_service.as_ref();
        let mut service = self.service_from(base.unwrap_or(&Value::Null), name, labels);
        let spec = &mut service["spec"];
        // Only labels that no template can set are selected, because a running head keeps its
        // labels when its template changes.
        spec["selector"] = json!({label::CLUSTER: self.name(), label::NODE_TYPE: "head"});
        for (name, port) in self.head_ports() {
            if !items(&spec["ports"]).iter().any(|taken| taken["port"] == port) {
                let port = json!({"name": name, "port": port, "appProtocol": "tcp"});
                push_if_absent(&mut spec["ports"], "name", port);
            }
        }
        // Workers must be able to resolve the head before it is ready.
        if base.is_none() && spec["type"] == "ClusterIP" {
            extend(spec, json!({"clusterIP": "None", "publishNotReadyAddresses": true}));
        }
        ChildKind::Service.with(service)
    }

    /// The serve Service of a cluster whose user deploys the applications. It selects every pod,
    /// because no label shows which pods have a proxy.
    pub(super) fn own_serve_service(&self) -> Option<Child> {
        let is_enabled = self.object.annotation(annotation::SERVE_SERVICE) == Some("true");
        is_enabled.then(|| self.serve_service(self.object, json!({label::CLUSTER: self.name()})))
    }

    fn serve_service(&self, owner: &RayObject, selector: Value) -> Child {
        let base = &owner.spec["serveService"];
        let name = name_in(base).unwrap_or_else(|| format!("{}-serve-svc", owner.key.name));
        let mut labels = origin_labels(owner);
        labels[label::SERVE] = format!("{}-serve", owner.key.name).into();
        let mut service = self.service_from(base, &name, labels);

        let given = items(&base["spec"]["ports"]);
        let mut declared = self.head_ports();
        declared.retain(|(name, _)| name == "serve" || name.starts_with("serve-"));
        if declared.is_empty() && given.is_empty() {
            declared.push(("serve".into(), self.head_serve_port().into()));
        }
        if !declared.is_empty() {
            let port = |(name, port): (String, u64)| {
                let replacement = given.iter().find(|given| given["name"] == *name).cloned();
                replacement.unwrap_or_else(|| json!({"name": name, "port": port}))
            };
            service["spec"]["ports"] = declared.into_iter().map(port).collect();
        }
        service["spec"]["selector"] = selector;
        ChildKind::Service.with(service)
    }

    fn service_from(&self, base: &Value, name: &str, labels: Value) -> Value {
        let mut metadata = pick(&base["metadata"], &["labels", "annotations"]);
        extend(&mut metadata, json!({"name": name, "namespace": self.object.key.namespace}));
        extend(&mut metadata["labels"], labels);
        let mut service = json!({"metadata": metadata, "spec": base["spec"]});
        let types =
            [base["spec"]["type"].as_str(), self.spec.head_group_spec.service_type.as_deref()];
        service["spec"]["type"] =
            types.into_iter().flatten().find(|it| !it.is_empty()).unwrap_or("ClusterIP").into();
        service
    }

    fn head_labels(&self) -> Value {
        let head = &self.spec.head_group_spec;
        let labels = self.pod_labels(&head.template, None, &head.labels);
        pick(&labels, &[label::CLUSTER, label::NODE_TYPE, label::IDENTIFIER, APP_NAME, CREATED_BY])
    }

    /// The head's port names and numbers, sorted by name.
    fn head_ports(&self) -> Vec<(String, u64)> {
        let declared = items(&self.head_container()["ports"]);
        let read = |port: &Value| {
            let number = port["containerPort"].as_u64()?;
            let name =
                port["name"].as_str().map_or_else(|| format!("{number}-port"), str::to_owned);
            Some((name, number))
        };
        let mut ports = Vec::from_iter(declared.iter().filter_map(read));
        if ports.is_empty() {
            let usual = [
                ("client", 10001),
                ("gcs-server", self.gcs_port()),
                ("dashboard", self.dashboard_port()),
                ("serve", self.head_serve_port()),
            ];
            ports.extend(usual.map(|(name, port)| (name.to_owned(), port.into())));
        }
        if !ports.iter().any(|(name, _)| name == "metrics") {
            ports.push(("metrics".into(), self.head_port(METRICS_PORT_FLAG, METRICS_PORT).into()));
        }
        ports.sort();
        ports
    }
}

fn name_in(base: &Value) -> Option<String> {
    base["metadata"]["name"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)
}
