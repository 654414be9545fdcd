//! Converts a RayService and its Events to the API's messages.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use prost_types::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use slipway_reconcile::{RawObject, journal};
use slipway_resources::ray::{ApplicationStatus, DeploymentStatus, ServingStatus};

use super::{
    IMAGE_AS_GIVEN, TEMPLATE_NAME, USER_LABEL, environment, list, number, text, texts, volume,
};
use crate::proto::*;

/// The value of `deleteAt` that clients read as "not deleted".
const NOT_DELETED: Timestamp = Timestamp { seconds: -1, nanos: 0 };

pub fn read_service(raw: &RawObject<Value, Value>) -> RayService {
    let metadata = &raw.metadata;
    let spec = &raw.spec;
    let cluster = &spec["rayClusterConfig"];
    let active = ServingStatus::deserialize(&raw.status["activeServiceStatus"]).unwrap_or_default();
    let applications = active.application_statuses.into_iter().map(application);
    RayService {
        name: metadata.name.clone().unwrap_or_default(),
        namespace: metadata.namespace.clone().unwrap_or_default(),
        user: raw.label(USER_LABEL).unwrap_or_default().to_owned(),
        version: text(&cluster["rayVersion"]),
        serve_config_v2: text(&spec["serveConfigV2"]),
        service_unhealthy_second_threshold: number(&spec["serviceUnhealthySecondThreshold"]),
        deployment_unhealthy_second_threshold: number(&spec["deploymentUnhealthySecondThreshold"]),
        cluster_spec: Some(ClusterSpec {
            head_group_spec: Some(head(&cluster["headGroupSpec"])),
            worker_group_spec: list(&cluster["workerGroupSpecs"], |it| group(it, false)),
            enable_in_tree_autoscaling: cluster["enableInTreeAutoscaling"] == true,
            autoscaler_options: cluster.get("autoscalerOptions").map(autoscaler_options),
            head_service_annotations: texts(&cluster["headServiceAnnotations"]),
        }),
        ray_service_status: Some(RayServiceStatus {
            ray_cluster_name: active.ray_cluster_name,
            ray_cluster_state: active.ray_cluster_status.state,
            service_endpoint: active.ray_cluster_status.endpoints,
            serve_application_status: applications.collect(),
            ..RayServiceStatus::default()
        }),
        created_at: timestamp(&metadata.creation_timestamp),
        delete_at: timestamp(&metadata.deletion_timestamp).or(Some(NOT_DELETED)),
    }
}

/// Handles Events from both `v1` and `events.k8s.io/v1`, which keep times and counts in different
/// fields.
pub fn read_event(metadata: &ObjectMeta, event: &Value) -> RayServiceEvent {
    let time =
        |value: &Value| timestamp(&value.as_str().and_then(|text| text.parse().ok()).map(Time));
    let brief =
        |field: &str, bytes| journal::head(event[field].as_str().unwrap_or_default(), bytes);
    let first = time(&event["eventTime"]).or(time(&event["firstTimestamp"]));
    let last = time(&event["series"]["lastObservedTime"]).or(time(&event["lastTimestamp"]));
    RayServiceEvent {
        id: metadata.name.clone().unwrap_or_default(),
        name: String::new(),
        created_at: timestamp(&metadata.creation_timestamp),
        first_timestamp: first,
        last_timestamp: last.or(first),
        reason: brief("reason", 128),
        message: brief("message", journal::MAX_MESSAGE_BYTES),
        r#type: brief("type", 128),
        count: number(event["series"].get("count").unwrap_or(&event["count"])).max(1),
    }
}

/// Drops times before 1970. Anyone may write an Event, and proto3 JSON cannot represent a time
/// before the year 1.
fn timestamp(time: &Option<Time>) -> Option<Timestamp> {
    let seconds = time.as_ref().map(|time| time.0.as_second()).filter(|seconds| *seconds >= 0)?;
    Some(Timestamp { seconds, nanos: 0 })
}

fn application((name, status): (String, ApplicationStatus)) -> ServeApplicationStatus {
    let deployment = |(deployment_name, DeploymentStatus { status, message })| {
        ServeDeploymentStatus { deployment_name, status, message }
    };
    let ApplicationStatus { status, message, serve_deployment_statuses } = status;
    let serve_deployment_status = serve_deployment_statuses.into_iter().map(deployment).collect();
    ServeApplicationStatus { name, status, message, serve_deployment_status }
}

fn head(spec: &Value) -> HeadGroupSpec {
    let pod = group(spec, true);
    HeadGroupSpec {
        service_type: text(&spec["serviceType"]),
        enable_ingress: spec["enableIngress"] == true,
        compute_template: pod.compute_template,
        image: pod.image,
        ray_start_params: pod.ray_start_params,
        volumes: pod.volumes,
        service_account: pod.service_account,
        image_pull_secret: pod.image_pull_secret,
        environment: pod.environment,
        annotations: pod.annotations,
        labels: pod.labels,
        image_pull_policy: pod.image_pull_policy,
        security_context: pod.security_context,
    }
}

fn group(spec: &Value, is_head: bool) -> WorkerGroupSpec {
    let metadata = &spec["template"]["metadata"];
    let pod = &spec["template"]["spec"];
    let container = &pod["containers"][0];
    let mut annotations = texts(&metadata["annotations"]);
    let mut variables = environment::read(&container["env"]);
    let built_in = environment::built_in(is_head);
    variables.values.retain(|name, value| built_in.values.get(name) != Some(value));
    variables.values_from.retain(|name, _| !built_in.values_from.contains_key(name));
    if !is_head {
        variables.values.remove("REDIS_PASSWORD");
        variables.values_from.remove("REDIS_PASSWORD");
    }
    let capabilities =
        |it: &Value| Capabilities { add: list(&it["add"], text), drop: list(&it["drop"], text) };
    let security = |context: &Value| SecurityContext {
        privileged: context["privileged"].as_bool(),
        capabilities: context.get("capabilities").map(capabilities),
    };
    WorkerGroupSpec {
        group_name: text(&spec["groupName"]),
        replicas: number(&spec["replicas"]),
        min_replicas: number(&spec["minReplicas"]),
        max_replicas: number(&spec["maxReplicas"]),
        ray_start_params: texts(&spec["rayStartParams"]),
        compute_template: annotations.remove(TEMPLATE_NAME).unwrap_or_default(),
        image: annotations.remove(IMAGE_AS_GIVEN).unwrap_or_default(),
        image_pull_policy: if container["imagePullPolicy"] == "Always" { "Always" } else { "" }
            .into(),
        image_pull_secret: text(&pod["imagePullSecrets"][0]["name"]),
        service_account: text(&pod["serviceAccountName"]),
        security_context: container.get("securityContext").map(security),
        environment: Some(variables),
        volumes: volume::read_all(&container["volumeMounts"], &pod["volumes"]),
        labels: texts(&metadata["labels"]),
        annotations,
    }
}

fn autoscaler_options(options: &Value) -> AutoscalerOptions {
    AutoscalerOptions {
        idle_timeout_seconds: number(&options["idleTimeoutSeconds"]),
        upscaling_mode: text(&options["upscalingMode"]),
        image: text(&options["image"]),
        image_pull_policy: text(&options["imagePullPolicy"]),
        cpu: text(&options["resources"]["limits"]["cpu"]),
        memory: text(&options["resources"]["limits"]["memory"]),
        envs: environment::read_for_autoscaler(options),
        volumes: list(&options["volumeMounts"], volume::read_mount),
    }
}
