//! Converts the API's RayService message to the resource. The same message always gives the same
//! object.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use slipway_resources::quantity::Quantity;
use slipway_resources::ray::API_VERSION;

use super::{
    IMAGE_AS_GIVEN, MANAGED_BY, PodSize, TEMPLATE_NAME, USER_LABEL, environment, non_empty, pruned,
    volume,
};
use crate::proto::{AutoscalerOptions, HeadGroupSpec, RayService, WorkerGroupSpec};
use crate::{Result, invalid};

const HEAD_PORTS: [(&str, u16); 6] = [
    ("redis", 6379),
    ("head", 10001),
    ("dashboard", 8265),
    ("metrics", 8080),
    ("dashboard-agent", 52365),
    ("serve", 8000),
];

/// Returns a pod's size, given its group's name (`None` for the head) and its compute template's
/// name.
pub type PodSizes<'a> = dyn Fn(Option<&str>, &str) -> PodSize + 'a;

pub fn write_service(service: &RayService, sizes: &PodSizes) -> Result<Value> {
    let cluster = service.cluster_spec.clone().unwrap_or_default();
    let head = cluster.head_group_spec.unwrap_or_default();
    let group = |group: &WorkerGroupSpec| {
        Ok(json!({
            "groupName": group.group_name,
            "replicas": group.replicas,
            "minReplicas": group.min_replicas,
            "maxReplicas": group.max_replicas,
            "rayStartParams": group.ray_start_params,
            "template": template(group, false, &service.version, sizes)?,
        }))
    };
    let autoscaler = cluster.autoscaler_options.filter(|_| cluster.enable_in_tree_autoscaling);
    let config = json!({
        "rayVersion": non_empty(&service.version),
        "enableInTreeAutoscaling": cluster.enable_in_tree_autoscaling.then_some(true),
        "autoscalerOptions": autoscaler.as_ref().map(autoscaler_options).transpose()?,
        "headServiceAnnotations": unless_empty(&cluster.head_service_annotations),
        "headGroupSpec": {
            "serviceType": non_empty(&head.service_type),
            "enableIngress": head.enable_ingress.then_some(true),
            "rayStartParams": head.ray_start_params,
            "template": template(&as_group(head.clone()), true, &service.version, sizes)?,
        },
        "workerGroupSpecs": cluster.worker_group_spec.iter().map(group).collect::<Result<Vec<_>>>()?,
    });
    Ok(pruned(json!({
        "apiVersion": API_VERSION,
        "kind": "RayService",
        "metadata": {
            "name": service.name,
            "namespace": service.namespace,
            "labels": {USER_LABEL: service.user, "app.kubernetes.io/name": "kuberay", MANAGED_BY.0: MANAGED_BY.1},
        },
        "spec": {
            "serveConfigV2": service.serve_config_v2,
            "serviceUnhealthySecondThreshold": positive(service.service_unhealthy_second_threshold),
            "deploymentUnhealthySecondThreshold": positive(service.deployment_unhealthy_second_threshold),
            "rayClusterConfig": config,
        },
    })))
}

/// A head's pod is described by the same fields as a worker's.
fn as_group(head: HeadGroupSpec) -> WorkerGroupSpec {
    WorkerGroupSpec {
        compute_template: head.compute_template,
        image: head.image,
        image_pull_policy: head.image_pull_policy,
        image_pull_secret: head.image_pull_secret,
        service_account: head.service_account,
        security_context: head.security_context,
        environment: head.environment,
        volumes: head.volumes,
        annotations: head.annotations,
        labels: head.labels,
        ..WorkerGroupSpec::default()
    }
}

fn template(
    group: &WorkerGroupSpec,
    is_head: bool,
    version: &str,
    sizes: &PodSizes,
) -> Result<Value> {
    let size = sizes((!is_head).then_some(&group.group_name), &group.compute_template);
    let own = environment::write(&group.environment.clone().unwrap_or_default());
    let mut env = environment::write(&environment::built_in(is_head));
    env.retain(|variable| own.iter().all(|own| own["name"] != variable["name"]));
    env.extend(own);
    let security = group.security_context.as_ref().map(|context| {
        let capabilities =
            context.capabilities.as_ref().map(|it| json!({"add": it.add, "drop": it.drop}));
        json!({"privileged": context.privileged, "capabilities": capabilities})
    });
    let mut container = json!({
        "name": if is_head { "ray-head" } else { "ray-worker" },
        "image": non_empty(&group.image).map_or_else(|| format!("rayproject/ray:{version}"), str::to_owned),
        "imagePullPolicy": non_empty(&group.image_pull_policy).unwrap_or("IfNotPresent"),
        "env": env,
        "resources": size.resources,
        "securityContext": security,
        "volumeMounts": Vec::from_iter(group.volumes.iter().map(volume::write_mount)),
    });
    if is_head {
        container["ports"] =
            json!(HEAD_PORTS.map(|(name, port)| json!({"name": name, "containerPort": port})));
    } else {
        container["ports"] = json!([{"containerPort": 80}]);
        container["lifecycle"] =
            json!({"preStop": {"exec": {"command": ["/bin/sh", "-c", "ray stop"]}}});
    }
    let mut annotations = json!(group.annotations);
    annotations[TEMPLATE_NAME] = group.compute_template.as_str().into();
    annotations[IMAGE_AS_GIVEN] = group.image.as_str().into();
    Ok(json!({
        "metadata": {"annotations": annotations, "labels": unless_empty(&group.labels)},
        "spec": {
            "containers": [container],
            "tolerations": size.tolerations,
            "volumes": group.volumes.iter().map(volume::write).collect::<Result<Vec<_>>>()?,
            "serviceAccountName": non_empty(&group.service_account),
            "imagePullSecrets": non_empty(&group.image_pull_secret).map(|name| json!([{"name": name}])),
        },
    }))
}

fn autoscaler_options(options: &AutoscalerOptions) -> Result<Value> {
    let amount = |field: &str, text: &str, default| {
        let why = format!("must be a quantity, such as {default}");
        let parsed = Quantity::parse(non_empty(text).unwrap_or(default));
        parsed.map_err(|_| invalid(format!("clusterSpec.autoscalerOptions.{field} {why}")))
    };
    let cpu = amount("cpu", &options.cpu, "500m")?;
    let amounts = json!({"cpu": cpu, "memory": amount("memory", &options.memory, "512Mi")?});
    let is_sized = !options.cpu.is_empty() || !options.memory.is_empty();
    let (env, env_from) =
        environment::write_for_autoscaler(&options.envs.clone().unwrap_or_default());
    Ok(json!({
        "idleTimeoutSeconds": positive(options.idle_timeout_seconds),
        "upscalingMode": non_empty(&options.upscaling_mode),
        "image": non_empty(&options.image),
        "imagePullPolicy": non_empty(&options.image_pull_policy),
        "resources": is_sized.then(|| json!({"requests": amounts, "limits": amounts})),
        "env": env,
        "envFrom": env_from,
        "volumeMounts": Vec::from_iter(options.volumes.iter().map(volume::write_mount)),
    }))
}

fn positive(number: i32) -> Option<i32> {
    Some(number).filter(|number| *number > 0)
}

fn unless_empty(map: &BTreeMap<String, String>) -> Option<&BTreeMap<String, String>> {
    Some(map).filter(|map| !map.is_empty())
}
