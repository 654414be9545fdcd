//! A JSON schema reduced to what the check needs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use k8s_openapi::api::autoscaling::v2::MetricSpec;
use k8s_openapi::api::core::v1::{
    EnvVar, PersistentVolumeClaimSpec, PodSpec, ResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::JsonSchema;
use serde_json::Value;

use super::{
    CHECKED_AS, CLAIM_SPEC, METRIC, OBJECT_METADATA, POD_METADATA, POD_SPEC, POD_SPEC_PATCH,
    QUANTITY, RESOURCES, VARIABLE,
};
use crate::problem::Severity;

static METADATA_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::of::<ObjectMeta>);
static POD_SPEC_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::of::<PodSpec>);
static METRIC_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::of::<MetricSpec>);
static VARIABLE_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::of::<EnvVar>);
static RESOURCES_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::of::<ResourceRequirements>);
static CLAIM_SHAPE: LazyLock<Shape> = LazyLock::new(Shape::of::<PersistentVolumeClaimSpec>);
static POD_PATCH_SHAPE: LazyLock<Shape> = LazyLock::new(|| match Shape::of::<PodSpec>() {
    Shape::Object(fields) => Shape::Object(Fields { required: Vec::new(), ..fields }),
    shape => shape,
});

pub(super) enum Shape {
    Any,
    Boolean,
    Integer(RangeInclusive<i64>),
    Number,
    String,
    Time,
    IntOrString,
    Quantity,
    List(Box<Shape>),
    Map(Box<Shape>),
    Object(Fields),
    /// One of Kubernetes' own types, and the severity of an unknown field inside it.
    Kubernetes(&'static Shape, Severity),
}

pub(super) struct Fields {
    pub known: BTreeMap<String, Shape>,
    pub required: Vec<String>,
}

impl Shape {
    pub fn is_pod_spec(&self) -> bool {
        std::ptr::eq(self, &*POD_SPEC_SHAPE)
    }

    pub fn is_resources(&self) -> bool {
        std::ptr::eq(self, &*RESOURCES_SHAPE)
    }

    fn of<T: JsonSchema>() -> Self {
        let schema = schemars::schema_for!(T).to_value();
        Self::compile(&schema, &schema)
    }

    /// References are looked up in `root`. They must not form a cycle.
    pub fn compile(schema: &Value, root: &Value) -> Self {
        if let Some(pointer) = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#')) {
            // Only the name distinguishes Quantity's schema from IntOrString's.
            if pointer.ends_with(".resource.Quantity") {
                return Self::Quantity;
            }
            return root.pointer(pointer).map_or(Self::Any, |target| Self::compile(target, root));
        }
        match schema[CHECKED_AS].as_str() {
            Some(QUANTITY) => Self::Quantity,
            Some(OBJECT_METADATA) => Self::Kubernetes(&METADATA_SHAPE, Severity::Error),
            Some(POD_METADATA) => Self::Kubernetes(&METADATA_SHAPE, Severity::Warning),
            Some(POD_SPEC) => Self::Kubernetes(&POD_SPEC_SHAPE, Severity::Warning),
            Some(METRIC) => Self::Kubernetes(&METRIC_SHAPE, Severity::Warning),
            Some(POD_SPEC_PATCH) => Self::Kubernetes(&POD_PATCH_SHAPE, Severity::Warning),
            Some(VARIABLE) => Self::Kubernetes(&VARIABLE_SHAPE, Severity::Warning),
            Some(RESOURCES) => Self::Kubernetes(&RESOURCES_SHAPE, Severity::Error),
            Some(CLAIM_SPEC) => Self::Kubernetes(&CLAIM_SHAPE, Severity::Warning),
            _ if schema["x-kubernetes-int-or-string"] == true => Self::IntOrString,
            _ => Self::compile_type(schema, root),
        }
    }

    fn compile_type(schema: &Value, root: &Value) -> Self {
        let inner = |keyword: &str| Box::new(Self::compile(&schema[keyword], root));
        match (schema["type"].as_str(), schema["format"].as_str()) {
            (Some("boolean"), _) => Self::Boolean,
            (Some("integer"), Some("int32")) => Self::Integer(i32::MIN.into()..=i32::MAX.into()),
            (Some("integer"), _) => Self::Integer(i64::MIN..=i64::MAX),
            (Some("number"), _) => Self::Number,
            (Some("string"), Some("date-time")) => Self::Time,
            (Some("string"), _) => Self::String,
            (Some("array"), _) => Self::List(inner("items")),
            (Some("object"), _) => match schema["properties"].as_object() {
                None => Self::Map(inner("additionalProperties")),
                Some(properties) => Self::Object(Fields {
                    known: properties
                        .iter()
                        .map(|(name, schema)| (name.clone(), Self::compile(schema, root)))
                        .collect(),
                    required: (schema["required"].as_array().into_iter().flatten())
                        .filter_map(|name| Some(name.as_str()?.to_owned()))
                        .collect(),
                }),
            },
            _ => Self::Any,
        }
    }
}
