//! What can be said of a TrainJob's own spec, without its runtime.

use serde_json::Value;
use slipway_resources::changes::REDACTED;
use slipway_resources::kinds::Group;
use slipway_resources::problem::Problems;
use slipway_resources::training::trainer::RuntimeKind;

use super::{INITIALIZERS, patches, runtime};
use crate::read::{Field, JobReader};

const IMMUTABLE: [&str; 5] =
    ["runtimeRef", "trainer", "initializer", "activeDeadlineSeconds", "managedBy"];

pub(super) fn check(JobReader { spec, problems, .. }: &mut JobReader) {
    let reference = spec.get("runtimeRef");
    reference.get("apiGroup").choice(&[(Group::Trainer.name(), ())], problems);
    reference.get("kind").choice(&RuntimeKind::ALL.map(|kind| (kind.name(), ())), problems);
    let name = reference.get("name");
    if name.value.as_str().is_some_and(|name| !slipway_resources::ray::is_object_name(name)) {
        name.refuse(problems, "is not the name of a runtime");
    }
    for overrides in ["podSpecOverrides", "podTemplateOverrides"].map(|name| spec.get(name)) {
        if overrides.items().next().is_some() {
            overrides.refuse(problems, "is not supported: use runtimePatches");
        }
    }
    spec.get("activeDeadlineSeconds").positive(problems);
    spec.get("trainer").get("numNodes").positive(problems);
    runtime::check_processes(&spec.get("trainer").get("numProcPerNode"), problems);
    for (name, _) in INITIALIZERS {
        let uri = spec.get("initializer").get(name).get("storageUri");
        if uri.text().is_some_and(|uri| !uri.contains("://")) {
            uri.refuse(problems, "must be a URI, such as hf://OWNER/NAME or s3://BUCKET/PATH");
        }
    }
    patches::check(&spec.get("runtimePatches"), problems);
}

pub(crate) fn check_update(old: &Value, new: &Value, problems: &mut Problems) {
    let (before, after) = (Field::root(old).get("spec"), Field::root(new).get("spec"));
    for field in IMMUTABLE.iter().filter(|it| before.get(it).value != after.get(it).value) {
        after.get(field).refuse(problems, "cannot be changed once the job exists");
    }
    let is_suspended = [&before, &after].iter().any(|it| it.get("suspend").flag() == Some(true));
    patches::check_update(&before, &after, is_suspended, problems);
}

/// Replaces the login and the signature that an initializer's URI may have.
pub(crate) fn redact(job: &mut Value) {
    for (name, _) in INITIALIZERS {
        let field = job.pointer_mut(&format!("/spec/initializer/{name}/storageUri"));
        let Some(Value::String(uri)) = field else { continue };
        // Other schemes use `@` for a revision or a container.
        if !uri.starts_with("http") {
            continue;
        }
        if let Some((address, _)) = uri.split_once('?') {
            *uri = format!("{address}?{REDACTED}");
        }
        if let Some((scheme, rest)) = uri.split_once("://")
            && let Some(at) = rest.split('/').next().and_then(|authority| authority.rfind('@'))
        {
            *uri = format!("{scheme}://{REDACTED}{}", &rest[at..]);
        }
    }
}

/// The first field of a TrainJob from history in which a credential was redacted.
pub fn redacted_field(job: &Value) -> Option<String> {
    let spec = Field::root(job).get("spec");
    let uris = INITIALIZERS.map(|(name, _)| spec.get("initializer").get(name).get("storageUri"));
    let marks = [format!("?{REDACTED}"), format!("://{REDACTED}@")];
    let is_redacted = |uri: &str| marks.iter().any(|mark| uri.contains(mark));
    uris.iter().find(|uri| uri.text().is_some_and(is_redacted)).map(|uri| uri.path.to_string())
}
