//! Checks an object against its kind's schema, reporting every problem at once.
//!
//! One schema serves both the CRD and this check. Where the CRD lets anything through, such as in
//! a pod template, the schema names a Kubernetes type to check against instead.

mod amounts;
mod openapi;
mod shape;
mod walk;

use std::collections::HashMap;
use std::sync::LazyLock;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::openapi::OpenApiSchema;
use self::shape::Shape;
use crate::kinds::{JOB_KINDS, JobKind};
use crate::problem::{Path, Problems};
use crate::training;

/// A keyword of our own, which never reaches a CRD. Its value is one of the names below.
pub(crate) const CHECKED_AS: &str = "x-slipway-checked-as";
pub(crate) const QUANTITY: &str = "Quantity";
const OBJECT_METADATA: &str = "ObjectMetadata";
const POD_METADATA: &str = "PodMetadata";
const POD_SPEC: &str = "PodSpec";
const POD_SPEC_PATCH: &str = "PodSpecPatch";
const METRIC: &str = "Metric";
const VARIABLE: &str = "Variable";
const RESOURCES: &str = "Resources";
const CLAIM_SPEC: &str = "ClaimSpec";

/// Finds wrong types, missing fields and unknown fields in a training job.
///
/// An unknown field is an error, as it is for kubectl, except inside a pod template's `metadata`
/// and `spec`, where it may be newer than our types. Nulls count as absent. `status` is not read.
pub fn check(kind: &JobKind, object: &Value) -> Problems {
    static CHECKERS: LazyLock<HashMap<JobKind, Checker>> = LazyLock::new(|| {
        JOB_KINDS.iter().map(|kind| (*kind, Checker::new(&training::object_schema(kind)))).collect()
    });
    CHECKERS[kind].check(object)
}

/// A schema of any kind, made ready for checking many objects.
pub struct Checker(Shape);

impl Checker {
    /// Takes a structural schema, as [`structural`] gives.
    pub fn new(schema: &Value) -> Self {
        Self(Shape::compile(schema, &Value::Null))
    }

    pub fn check(&self, object: &Value) -> Problems {
        walk::check(&self.0, object)
    }

    pub fn of<Spec: JsonSchema>() -> Self {
        Self::new(&object_of::<Spec>())
    }
}

/// Parses an object's `spec`, after [`Checker::check`] has found `problems` in it.
pub(crate) fn parse_spec<'de, Spec: Deserialize<'de>>(
    spec: &'de Value,
    problems: &mut Problems,
) -> Option<Spec> {
    let spec = Spec::deserialize(spec);
    // If the schema check found errors, they report the same problem and name the field.
    if let (Err(error), false) = (&spec, problems.has_errors()) {
        problems.error(Path::of(["spec"]), error.to_string());
    }
    spec.ok()
}

/// The schema of a whole object with this `spec`, and a `status` that may hold anything.
pub(crate) fn object(spec: Value) -> Value {
    json!({
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", CHECKED_AS: OBJECT_METADATA},
            "spec": spec,
            "status": {},
        },
    })
}

/// Like [`object`], for a typed spec.
pub(crate) fn object_of<Spec: JsonSchema>() -> Value {
    object(structural::<Spec>())
}

/// The schema of `T` in the form that CRDs take: no references, no nulls and no stored defaults.
pub fn structural<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
        .with_transform(RecursiveTransform(simplify));
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

fn simplify(schema: &mut Schema) {
    schema.remove("title");
    schema.remove("default");
    if let Some(types) = schema.get_mut("type")
        && let Some(only) = types.as_array().and_then(|all| all.iter().find(|t| *t != "null"))
    {
        *types = only.clone();
    }
    // A time field without a doc comment would inherit k8s-openapi's text about Go's `time.Time`.
    if schema.get("description").and_then(Value::as_str).is_some_and(|d| d.contains("time.Time")) {
        schema.remove("description");
    }
    // Doc comments are wrapped for the source, and `kubectl explain` wraps for itself.
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}

/// A full pod schema would be 60 KB for each template, and would prune fields newer than it.
pub(crate) fn pod_template(_: &mut SchemaGenerator) -> Schema {
    let mut metadata = open_object(POD_METADATA);
    metadata["description"] = "Labels and annotations for the pod.".into();
    let mut spec = open_object(POD_SPEC);
    spec["description"] = "Any pod spec; see `kubectl explain pod.spec`.".into();
    json_schema!({"type": "object", "properties": {"metadata": metadata, "spec": spec}})
}

pub(crate) fn metrics(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": open_object(METRIC)})
}

/// Like [`pod_template`], with no field required.
pub(crate) fn pod_template_patch(_: &mut SchemaGenerator) -> Schema {
    let (metadata, spec) = (open_object(POD_METADATA), open_object(POD_SPEC_PATCH));
    json_schema!({"type": "object", "properties": {"metadata": metadata, "spec": spec}})
}

pub(crate) fn variables(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": open_object(VARIABLE)})
}

pub(crate) fn resources(_: &mut SchemaGenerator) -> Schema {
    open_object(RESOURCES).try_into().expect("an object is a schema")
}

pub(crate) fn claim_spec(_: &mut SchemaGenerator) -> Schema {
    open_object(CLAIM_SPEC).try_into().expect("an object is a schema")
}

pub(crate) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub(crate) fn any_objects(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": any_object(generator)})
}

fn open_object(checked_as: &str) -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, CHECKED_AS: checked_as})
}

#[cfg(test)]
mod tests;
