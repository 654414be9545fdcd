//! The specs of BentoRequest and Bento. Fields that are copied into a pod stay JSON, so that
//! Kubernetes fields newer than our types reach it.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{BentoRequestStatus, BentoStatus};
use crate::json::is_default;
use crate::quantity::Quantity;

/// A bento to build an image of.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "resources.yatai.ai", version = "v1alpha1", kind = "BentoRequest", namespaced)]
#[kube(status = "BentoRequestStatus", schema = "disabled")]
#[kube(doc = "A BentoRequest, for use with `kube::Api`.")]
#[serde(rename_all = "camelCase")]
pub struct BentoRequestSpec {
    /// The bento, as `name:version`.
    pub bento_tag: String,
    /// Where the exported bento is: `http://`, `https://`, `s3://` or `gs://`. Without it, Yatai.
    pub download_url: Option<String>,
    /// The image to use if it exists, and otherwise to push.
    pub image: Option<String>,
    #[serde(flatten)]
    pub contents: Contents,
    /// How long the whole build may take, in nanoseconds.
    pub image_build_timeout: Option<i64>,
    /// Build arguments, each as `NAME=value`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub build_args: Vec<String>,
    /// A Secret with registry credentials in `.dockerconfigjson`.
    pub docker_config_json_secret_name: Option<String>,
    /// Whether the registry of `image` may be reached without TLS.
    pub oci_registry_insecure: Option<bool>,
    /// Secrets and ConfigMaps with a bucket's credentials and address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub downloader_container_env_from: Vec<Open>,
    /// Variables for the build. One named as a secret mount of the Dockerfile supplies it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_builder_extra_container_env: Vec<Open>,
    /// Requests and limits of the build pod.
    pub image_builder_container_resources: Option<Open>,
    pub image_builder_extra_pod_metadata: Option<ExtraPodMetadata>,
    pub image_builder_extra_pod_spec: Option<ExtraPodSpec>,
}

/// An image that is ready to serve a bento.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "resources.yatai.ai", version = "v1alpha1", kind = "Bento", plural = "bentoes")]
#[kube(namespaced, status = "BentoStatus", schema = "disabled")]
#[kube(doc = "A Bento, for use with `kube::Api`.")]
#[serde(rename_all = "camelCase")]
pub struct BentoSpec {
    /// The bento, as `name:version`.
    pub tag: Option<String>,
    /// Another name for `tag`, to which it is copied.
    pub bento_tag: Option<String>,
    pub image: String,
    #[serde(flatten)]
    pub contents: Contents,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<SecretName>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    pub service_name: Option<String>,
    pub context: Option<BentoContext>,
    pub runners: Vec<Runner>,
    pub models: Vec<Model>,
    pub manifest: Option<Endpoints>,
}

/// What made the bento.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Context")]
pub struct BentoContext {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bentoml_version: Option<String>,
}

/// A part of the service that can run in pods of its own.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runner {
    pub name: String,
    pub runnable_type: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub model_tags: Vec<String>,
    pub manifest: Option<Endpoints>,
}

/// A model of the bento.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Model {
    /// The model, as `name:version`.
    pub tag: String,
    /// Where the exported model is, if the bento's archive lacks it.
    pub download_url: Option<String>,
    pub size: Option<Quantity>,
}

/// Ports and probes, for whatever deploys the image.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Manifest")]
pub struct Endpoints {
    pub extra_ports: Vec<Open>,
    pub livez_endpoint: Option<String>,
    pub readyz_endpoint: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretName {
    #[serde(default)]
    pub name: String,
}

/// Labels and annotations of the build pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "ImageBuilderExtraPodMetadata")]
pub struct ExtraPodMetadata {
    pub annotations: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
}

/// Where, and as whom, the build pod runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(rename = "ImageBuilderExtraPodSpec")]
pub struct ExtraPodSpec {
    pub priority_class_name: Option<String>,
    pub scheduler_name: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Option<Open>,
    pub tolerations: Vec<Open>,
    pub topology_spread_constraints: Vec<Open>,
    pub service_account_name: Option<String>,
}

/// An object of one of Kubernetes' own types, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Open(pub Value);

impl JsonSchema for Open {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Open".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}
