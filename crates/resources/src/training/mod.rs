//! The specs of the training kinds.
//!
//! The types say what a manifest may hold and apply no defaults. Policies and roles are plain
//! strings, as in upstream's schemas. Pod templates stay JSON, so that fields newer than our types
//! reach the pod.

mod elastic;
mod job;
pub mod kubedl;
pub mod kubeflow;
pub mod mpi;
mod policy;
mod replica;
mod storage;
pub mod trainer;

pub use elastic::*;
pub use job::{JobSpec, TrainingJob};
pub use kubedl::{MpiLegacy, WorkerMemoryTuningPolicy};
pub use policy::*;
pub use replica::*;
pub use storage::*;

use serde_json::{Value, json};

use crate::kinds::{Group, JobKind};
use crate::schema::{self, OpenApiSchema};

/// The generators of one spec type's two schemas.
struct SpecSchemas {
    structural: fn() -> Value,
    openapi: fn() -> OpenApiSchema,
}

impl SpecSchemas {
    fn of<Spec: schemars::JsonSchema>() -> Self {
        Self { structural: schema::structural::<Spec>, openapi: OpenApiSchema::of::<Spec> }
    }

    fn for_kind(kind: &JobKind) -> Self {
        let found = match kind.group {
            Group::Kubeflow => kubeflow::spec_schemas(kind.kind()),
            Group::KubeDl => kubedl::spec_schemas(kind.kind()),
            Group::MpiOperator => mpi::spec_schemas(kind.kind()),
            Group::Trainer => trainer::spec_schemas(kind.kind()),
        };
        found.expect("every kind has a typed spec")
    }
}

pub fn openapi_schema(kind: &JobKind) -> OpenApiSchema {
    (SpecSchemas::for_kind(kind).openapi)()
}

/// The schema of a whole object of the kind, with a `status` that may hold anything.
pub(crate) fn object_schema(kind: &JobKind) -> Value {
    let mut object = schema::object((SpecSchemas::for_kind(kind).structural)());
    object["description"] =
        json!(format!("A distributed training job of the kind {}.", kind.kind()));
    object
}
