use serde_json::{Value, json};

use super::objects_of_service;
use crate::json::items;
use crate::testing::{GROUP, HEAD, name, service_manifest};

const CLUSTER: &str = "/spec/rayClusterConfig";

struct Rendered(Vec<Value>);

fn render(patches: &[(&str, Value)]) -> Rendered {
    let mut manifest = service_manifest();
    for (pointer, patch) in patches {
        json_patch::merge(manifest.pointer_mut(pointer).unwrap(), patch);
    }
    assert_eq!(slipway_resources::ray::check_service(&manifest).refusal(), "");
    Rendered(objects_of_service(&manifest))
}

impl Rendered {
    fn pod(&self, role: &str) -> &Value {
        let is_it = |it: &&Value| {
            it["kind"] == "Pod" && it["metadata"]["labels"]["ray.io/node-type"] == role
        };
        &self.0.iter().find(is_it).unwrap()["spec"]
    }

    fn ray(&self, role: &str) -> &Value {
        &self.pod(role)["containers"][0]
    }

    fn script(&self, role: &str) -> &str {
        self.ray(role)["args"][0].as_str().unwrap()
    }

    fn named(&self, kind: &str, wanted: &str) -> &Value {
        self.0.iter().find(|it| it["kind"] == kind && name(it) == wanted).unwrap()
    }
}

fn variable<'a>(container: &'a Value, name: &str) -> &'a Value {
    items(&container["env"]).iter().find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

#[test]
fn ray_starts_with_what_its_container_may_use() {
    let limits = json!({"cpu": "1500m", "nvidia.com/gpu": 2, "google.com/tpu": 4});
    let params = json!({"node-ip-address": "$IP", "log-color": "false", "verbose": "false"});
    let rendered = render(&[
        (&format!("{GROUP}/template/spec/containers/0"), json!({"resources": {"limits": limits}})),
        (GROUP, json!({"rayStartParams": params})),
    ]);
    let expected = "ulimit -n ${RAY_START_ULIMIT_OPEN_FILES:-65536}; ray start \
        --address=a-xxxxx-head-svc.ns.svc.cluster.local:6379 --block \
        --dashboard-agent-listen-port=52365 --log-color=false --memory=2147483648 \
        --metrics-export-port=8080 --node-ip-address=$IP --num-cpus=2 --num-gpus=2 \
        --resources='{\"TPU\":4}'";
    assert_eq!(rendered.script("worker"), expected);
    assert_eq!(rendered.pod("worker")["initContainers"][0]["name"], "wait-gcs-ready");
    assert_eq!(
        rendered.pod("head")["volumes"][0]["emptyDir"],
        json!({"medium": "Memory", "sizeLimit": "2Gi"})
    );
}

#[test]
fn ray_does_not_start_if_the_users_own_step_fails() {
    let rendered = render(&[(HEAD, json!({"command": ["prepare"], "args": ["--all"]}))]);
    assert!(rendered.script("head").starts_with("prepare --all && { ulimit"));
    let own = render(&[(HEAD, json!({"args": ["ray start --head"]}))]);
    assert_eq!(
        (own.script("head"), &own.ray("head")["command"]),
        ("ray start --head", &Value::Null)
    );
}

#[test]
fn a_command_is_left_alone_if_the_cluster_or_its_template_says_so() {
    let own = (HEAD, json!({"command": ["/start.sh"]}));
    let metadata = json!({"metadata": {"annotations": {"ray.io/overwrite-container-cmd": "True"}}});
    let template = format!("{CLUSTER}/headGroupSpec/template");
    for (holder, starts_workers) in [("", false), (&*template, true)] {
        let rendered = render(&[own.clone(), (holder, metadata.clone())]);
        assert_eq!(rendered.ray("head")["command"], json!(["/start.sh"]));
        assert_eq!(rendered.ray("head")["args"], Value::Null);
        assert_eq!(rendered.ray("worker")["args"].is_array(), starts_workers);
    }
}

#[test]
fn a_worker_is_ready_by_its_proxy_and_a_head_by_its_node() {
    let rendered = render(&[]);
    let probe = |role| &rendered.ray(role)["readinessProbe"]["httpGet"];
    assert_eq!(*probe("worker"), json!({"port": 8000, "path": "/-/healthz"}));
    assert_eq!(*probe("head"), json!({"port": 52365, "path": "/api/healthz"}));
    let old = render(&[(CLUSTER, json!({"rayVersion": "2.46.0"}))]);
    assert!(old.ray("head")["livenessProbe"]["exec"].to_string().contains("/api/gcs_healthz"));
}

#[test]
fn every_container_that_talks_to_ray_gets_the_token() {
    let rendered = render(&[(CLUSTER, json!({"enableInTreeAutoscaling": true}))]);
    let autoscaler = &rendered.pod("head")["containers"][1];
    let wait = &rendered.pod("worker")["initContainers"][0];
    for container in [rendered.ray("head"), rendered.ray("worker"), autoscaler, wait] {
        let source = &variable(container, "RAY_AUTH_TOKEN")["valueFrom"]["secretKeyRef"];
        assert_eq!(*source, json!({"name": "a-xxxxx", "key": "auth_token"}));
    }
    assert_eq!(rendered.pod("head")["serviceAccountName"], "a-xxxxx");
    assert_eq!(rendered.named("Role", "a-xxxxx")["rules"][2]["resourceNames"], json!(["a-xxxxx"]));
}

#[test]
fn a_new_cluster_gets_a_token_unless_its_ray_wants_none_or_its_user_has_decided() {
    let version = |version: Value| (CLUSTER, json!({"rayVersion": version}));
    let env = |name: &str, value: &str| (HEAD, json!({"env": [{"name": name, "value": value}]}));
    let newer = (HEAD, json!({"image": "rayproject/ray:2.62.0-gpu"}));
    for (patches, mode, has_token) in [
        (vec![], json!("token"), true),
        (vec![(HEAD, json!({"envFrom": [{"secretRef": {"name": "hub"}}]}))], json!("token"), true),
        (vec![version(json!("2.46.0"))], json!(null), false),
        (vec![version(json!("2.46.0")), newer], json!("token"), true),
        (vec![version(json!(null))], json!(null), true),
        (vec![(CLUSTER, json!({"authOptions": {"mode": "disabled"}}))], json!("disabled"), false),
        (vec![env("RAY_AUTH_MODE", "disabled")], json!("disabled"), false),
        (vec![env("RAY_AUTH_TOKEN_PATH", "/keys/ray")], json!(null), false),
    ] {
        let rendered = render(&patches);
        let worker = rendered.ray("worker");
        assert_eq!(variable(worker, "RAY_AUTH_MODE")["value"], mode, "{patches:?}");
        assert_eq!(variable(worker, "RAY_AUTH_TOKEN").is_object(), has_token, "{patches:?}");
        assert_eq!(rendered.0.iter().any(|it| it["kind"] == "Secret"), has_token, "{patches:?}");
    }
}

#[test]
fn the_redis_password_stays_out_of_the_command() {
    let options = json!({"redisAddress": "redis:6379", "redisPassword": {"value": "hunter2"}});
    let rendered = render(&[(CLUSTER, json!({"gcsFaultToleranceOptions": options}))]);
    assert!(rendered.script("head").ends_with(r#"--redis-password="$REDIS_PASSWORD""#));
    assert_eq!(variable(rendered.ray("head"), "REDIS_PASSWORD")["value"], "hunter2");
    assert_eq!(variable(rendered.ray("head"), "RAY_REDIS_ADDRESS")["value"], "redis:6379");
    assert_eq!(
        variable(rendered.ray("worker"), "RAY_gcs_rpc_server_reconnect_timeout_s")["value"],
        "600"
    );
}

#[test]
fn the_serve_service_is_built_on_the_users_own() {
    let port = json!({"name": "serve", "port": 80, "targetPort": 8000});
    let base =
        json!({"metadata": {"name": "front"}, "spec": {"type": "NodePort", "ports": [port]}});
    let rendered = render(&[("/spec", json!({"serveService": base}))]);
    let selector = json!({"ray.io/cluster": "a-xxxxx", "ray.io/serve": "true"});
    assert_eq!(
        rendered.named("Service", "front")["spec"],
        json!({"type": "NodePort", "ports": [port], "selector": selector})
    );
    assert_eq!(rendered.named("Service", "a-xxxxx-head-svc")["spec"]["clusterIP"], "None");
}

#[test]
fn a_cluster_gets_a_serve_service_of_its_own_only_if_it_asks() {
    assert!(render(&[]).0.iter().all(|it| it["metadata"]["name"] != "a-xxxxx-serve-svc"));
    let asking = json!({"annotations": {"ray.io/enable-serve-service": "true"}});
    let rendered = render(&[("/metadata", asking)]);
    let service = rendered.named("Service", "a-xxxxx-serve-svc");
    let ports = json!([{"name": "serve", "port": 8000}]);
    let selector = json!({"ray.io/cluster": "a-xxxxx"});
    assert_eq!(service["spec"], json!({"type": "ClusterIP", "ports": ports, "selector": selector}));
    assert_eq!(service["metadata"]["labels"]["ray.io/originated-from-crd"], "RayCluster");
}

#[test]
fn the_ingress_is_labelled_as_the_heads() {
    let rendered = render(&[(CLUSTER, json!({"headGroupSpec": {"enableIngress": true}}))]);
    let labels = &rendered.named("Ingress", "a-xxxxx-head-ingress")["metadata"]["labels"];
    assert_eq!(labels["ray.io/identifier"], "a-xxxxx-head");
}

#[test]
fn a_damaged_service_is_refused_or_gets_a_head() {
    let mut service = service_manifest();
    let features = json!({
        "enableInTreeAutoscaling": true, "autoscalerOptions": {"version": "v2", "env": [{"name": "A"}]},
        "authOptions": {"mode": "token"}, "gcsFaultToleranceOptions": {"redisAddress": "r:1"},
        "headGroupSpec": {"rayStartParams": {"port": "1"}, "headService": {"spec": {"ports": [{"port": 1}]}}},
    });
    json_patch::merge(service.pointer_mut(CLUSTER).unwrap(), &features);
    slipway_fuzz::values(&[service_manifest(), service], |service| {
        let is_valid = !slipway_resources::ray::check_service(service).has_errors();
        // The API server checks the rest of the metadata.
        if is_valid && service["metadata"] == service_manifest()["metadata"] {
            assert!(objects_of_service(service).iter().any(|object| object["kind"] == "Pod"));
        }
        is_valid
    });
}
