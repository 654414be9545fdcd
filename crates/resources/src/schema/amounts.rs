//! Checks a pod spec's requests and limits, which reach the ledger before the API server sees them.

use serde_json::Value;

use crate::labels::is_label_key;
use crate::problem::{Path, Problems};
use crate::quantity::Quantity;

/// In one list of requests or limits.
const MAX_RESOURCES: usize = 64;

pub(super) fn check(spec: &Value, path: impl Fn() -> Path, problems: &mut Problems) {
    check_list(&spec["overhead"], || path().field("overhead"), problems);
    check_resources(&spec["resources"], || path().field("resources"), problems);
    for list in ["initContainers", "containers"] {
        for (index, container) in spec[list].as_array().into_iter().flatten().enumerate() {
            let path = || path().field(list).index(index).field("resources");
            check_resources(&container["resources"], path, problems);
        }
    }
}

pub(super) fn check_resources(resources: &Value, path: impl Fn() -> Path, problems: &mut Problems) {
    for list in ["requests", "limits"] {
        check_list(&resources[list], || path().field(list), problems);
    }
}

fn check_list(list: &Value, path: impl Fn() -> Path, problems: &mut Problems) {
    let Some(amounts) = list.as_object() else { return };
    if amounts.len() > MAX_RESOURCES {
        let message = format!("has {} resources; the limit is {MAX_RESOURCES}", amounts.len());
        return problems.error(path(), message);
    }
    for (name, amount) in amounts {
        let message = match Quantity::from_json(amount) {
            _ if !is_label_key(name) => {
                "is not a resource's name: up to 63 letters, digits, '-', '_' and '.', \
                 after an optional domain and '/'"
            }
            Ok(amount) if amount < Quantity::ZERO => "must not be negative",
            Ok(amount) if amount > Quantity::from_units(i64::MAX) => "must be less than 8Ei",
            _ => continue,
        };
        problems.error(path().field(name), message);
    }
}
