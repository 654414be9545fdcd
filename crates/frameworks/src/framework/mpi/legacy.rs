//! KubeDL's older way to size an MPIJob: one template, and a number of GPUs or other units.

use serde_json::{Value, json};
use slipway_resources::json::items;
use slipway_resources::quantity::Quantity;

use super::{KUBEDL, LAUNCHER, WORKER};
use crate::read::JobReader;

const GPU: &str = "nvidia.com/gpu";

/// Builds the roles that the manifest lacks from `spec.template`. Returns each worker's units.
pub(super) fn add_roles(reader: &mut JobReader) -> Option<u32> {
    let spec = reader.spec.clone();
    spec.get("launcherOnMaster").warn_if_set(&mut reader.problems, "has no effect, as in KubeDL");
    let resource = spec.get("processingResourceType").text().unwrap_or(GPU);
    let sized = size(reader, resource);
    // Go clients send an empty template when they mean none.
    if items(&spec.value["template"]["spec"]["containers"]).is_empty() {
        return sized.map(|(_, units)| units);
    }
    for profile in KUBEDL.roles {
        if reader.roles.iter().any(|role| role.name == profile.name) {
            continue;
        }
        let replicas = if profile.name == LAUNCHER { 1 } else { sized.map_or(1, |(n, _)| n) };
        reader.add_role(profile.name, profile, replicas, &spec);
        if let Some((_, units)) = sized.filter(|_| profile.name == WORKER) {
            set_unit_limit(reader, resource, units);
        }
    }
    sized.map(|(_, units)| units)
}

/// How many workers there are, and how many units each has.
fn size(reader: &mut JobReader, resource: &str) -> Option<(u32, u32)> {
    let spec = &reader.spec;
    let problems = &mut reader.problems;
    let gpus = spec.get("gpus");
    let units = spec.get("processingUnits");
    if gpus.is_set() && units.is_set() {
        gpus.refuse(problems, "cannot be set beside processingUnits");
    }
    let (total, per_node) = if gpus.is_set() {
        (gpus, spec.get("gpusPerNode"))
    } else {
        (units, spec.get("processingUnitsPerNode"))
    };
    let Some(wanted) = total.count(problems) else {
        let limit =
            &spec.value["template"]["spec"]["containers"][0]["resources"]["limits"][resource];
        let units = Quantity::from_json(limit).map_or(1, |limit| limit.ceil());
        return Some((spec.get("replicas").count(problems)?, u32::try_from(units).unwrap_or(1)));
    };
    let per_node = per_node.count(problems).unwrap_or(1).max(1);
    if wanted > per_node && wanted % per_node != 0 {
        total.refuse(problems, format!("must be a multiple of the {per_node} that each node has"));
    }
    Some(((wanted / per_node).max(1), wanted.min(per_node).max(1)))
}

/// Workers sized by a total get their share of it as a limit, unless the template has one.
fn set_unit_limit(reader: &mut JobReader, resource: &str, units: u32) {
    if reader.spec.get("replicas").is_set() || reader.problems.has_errors() {
        return;
    }
    let workers = reader.roles.iter_mut().find(|role| role.name == WORKER);
    let container = workers.and_then(|role| role.template.pointer_mut("/spec/containers/0"));
    // The schema has not been checked yet, so any of these may be of the wrong type.
    let limit = ["resources", "limits", resource].into_iter().fold(container, |parent, field| {
        parent.filter(|parent| parent.is_object() || parent.is_null()).map(|p| &mut p[field])
    });
    if let Some(limit @ Value::Null) = limit {
        *limit = json!(units.to_string());
    }
}
