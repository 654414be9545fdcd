//! Finds the runtime that a TrainJob of the input is made from.

use slipway_frameworks::trainer;
use slipway_resources::kinds::Group;
use slipway_resources::training::trainer::RuntimeKind;

use super::input::Input;

/// Where to look for a runtime that is not in the input.
#[derive(Clone, Copy, PartialEq)]
pub enum Elsewhere {
    /// The cluster has it, and its copy may differ from a shipped one of that name.
    InCluster,
    /// Among the shipped ones. A job whose runtime is not there is checked only in part.
    Shipped,
    /// The same, but such a job is an error.
    ShippedOrFail,
}

pub fn is_runtime(input: &Input) -> bool {
    input.text("/apiVersion") == Group::Trainer.api_version() && input.kind.is_none()
}

/// The runtime's `spec` as JSON text, or the kind and name of one that cannot be found. `None` for
/// anything but a TrainJob that names a runtime.
pub fn find(job: &Input, all: &[&Input], elsewhere: Elsewhere) -> Option<Result<String, String>> {
    job.kind.filter(|kind| kind.api_version() == Group::Trainer.api_version())?;
    let (kind, name) = RuntimeKind::referred_to_by(&job.document.object)?;
    let is_visible = |runtime: &&&Input| {
        let namespaces = [runtime, &job].map(|it| it.text("/metadata/namespace"));
        kind == RuntimeKind::Cluster || namespaces[0] == namespaces[1] || namespaces.contains(&"")
    };
    let shipped =
        if elsewhere == Elsewhere::InCluster { Vec::new() } else { trainer::shipped_runtimes() };
    let given = all.iter().rev().filter(is_visible).map(|input| &input.document.object);
    let mut candidates = given.chain(&shipped);
    let found = candidates.find(|it| it["kind"] == kind.name() && it["metadata"]["name"] == name);
    Some(found.map(|it| it["spec"].to_string()).ok_or_else(|| format!("{} {name}", kind.name())))
}
