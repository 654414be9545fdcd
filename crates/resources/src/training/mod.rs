//! The specs of the thirteen training kinds.
//!
//! The types say what a manifest may hold and apply no defaults. Policies and roles are plain
//! strings, as in upstream's schemas. Pod templates stay JSON, so that fields newer than our types
//! reach the pod.

mod elastic;
mod job;
pub mod kubedl;
pub mod kubeflow;
mod policy;
mod replica;
mod storage;

pub use elastic::*;
pub use job::{JobSpec, TrainingJob};
pub use kubedl::{MpiLegacy, WorkerMemoryTuningPolicy};
pub use policy::*;
pub use replica::*;
pub use storage::*;

use serde_json::{Value, json};

use crate::kinds::{Group, JobKind};
use crate::schema;

/// The schema of a whole object of the kind, with a `status` that may hold anything.
pub(crate) fn object_schema(kind: &JobKind) -> Value {
    let spec_schema = match kind.group {
        Group::Kubeflow => kubeflow::spec_schema,
        Group::KubeDl => kubedl::spec_schema,
    };
    let spec = spec_schema(kind.group.name(), kind.kind()).expect("every kind has a typed spec");
    let mut object = schema::object(spec);
    object["description"] =
        json!(format!("A distributed training job of the kind {}.", kind.kind()));
    object
}
