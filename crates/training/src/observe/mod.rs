//! The trimmed views of jobs and their children that the watches keep.

mod children;
mod container;
mod job;
mod kill;
mod node;
mod pod;
mod runner;
mod webhook;

pub use children::{ExtraView, QuotaView, ServiceView};
pub use container::{ContainerKind, ContainerState, ContainerView, Exit, WaitKind};
pub use job::JobView;
pub use kill::{Kill, KillCause};
pub use node::{NodeView, Outage, OutageKind};
#[cfg(test)]
pub use pod::{Deletion, Disruption};
pub use pod::{PodPhase, PodView};
pub use runner::Runner;
use slipway_reconcile::RawObject;
use slipway_resources::kinds::{Group, LabelKeys, MPI_OPERATOR};
pub use webhook::WebhookView;

/// Keeps a pod until its outcome is in its job's status.
pub const FINALIZER: &str = "slipway.dev/outcome";
/// Keeps a pod from being scheduled until every pod of its job has been admitted.
pub const GATE: &str = "slipway.dev/whole-job";
/// On each pod: the retries that its job had used, in case the job's status is erased.
pub const RETRIES: &str = "slipway.dev/retries";

/// KubeDL labels its TensorBoard pod and Service as a replica of this role.
const TENSORBOARD_ROLE: &str = "tensorboard";

/// The label keys of the group whose operator label the object has.
fn label_keys<Spec, Status>(raw: &RawObject<Spec, Status>) -> LabelKeys {
    let group = match raw.label(Group::Kubeflow.labels().operator) {
        Some(MPI_OPERATOR) => Group::MpiOperator,
        Some(_) => Group::Kubeflow,
        None if raw.label(Group::Trainer.labels().operator).is_some() => Group::Trainer,
        None => Group::KubeDl,
    };
    group.labels()
}

/// Selects the pods and Services of every kind in a group.
pub fn selector(group: Group) -> String {
    let key = group.labels().operator;
    match group {
        Group::Kubeflow => format!("{key},{key}!={MPI_OPERATOR}"),
        Group::KubeDl => format!("{key}={}", group.name()),
        Group::MpiOperator => format!("{key}={MPI_OPERATOR}"),
        Group::Trainer => key.to_owned(),
    }
}
