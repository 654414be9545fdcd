//! Applies an update as a three-way merge. Whatever the message does not change stays as stored,
//! including the order of lists, because any difference in a pod template starts a new cluster.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value};
use tonic::Status;

use super::{PodSize, items, read_service, write_service};
use crate::Result;

/// The fields that can identify a list's items, in order of preference.
const ITEM_KEYS: [&str; 4] = ["groupName", "mountPath", "name", "key"];

/// `current`, with the differences between what the API shows of it and `wanted`.
pub fn updated(current: &Value, wanted: &Value) -> Result<Value> {
    let raw =
        Deserialize::deserialize(current).map_err(|error| Status::internal(error.to_string()))?;
    let cluster = &current["spec"]["rayClusterConfig"];
    let present_size = |group: Option<&str>, _: &str| {
        let mut groups = items(&cluster["workerGroupSpecs"]).iter();
        let spec = group.and_then(|name| groups.find(|it| it["groupName"] == name));
        let pod = &spec.unwrap_or(&cluster["headGroupSpec"])["template"]["spec"];
        PodSize {
            resources: pod["containers"][0]["resources"].clone(),
            tolerations: pod["tolerations"].clone(),
        }
    };
    Ok(merge(&write_service(&read_service(&raw), &present_size)?, wanted, current))
}

fn merge(shown: &Value, wanted: &Value, current: &Value) -> Value {
    match (wanted, current) {
        _ if shown == wanted => current.clone(),
        (Value::Object(_), Value::Object(fields)) => merge_fields(shown, wanted, fields.clone()),
        (Value::Array(_) | Value::Null, Value::Array(current)) => {
            let merged = merge_items(items(shown), items(wanted), current)
                .unwrap_or_else(|| items(wanted).to_vec());
            if merged.is_empty() { Value::Null } else { merged.into() }
        }
        _ => wanted.clone(),
    }
}

fn merge_fields(shown: &Value, wanted: &Value, mut fields: Map<String, Value>) -> Value {
    let keys = [shown, wanted].into_iter().flat_map(Value::as_object).flat_map(Map::keys);
    for key in keys.collect::<HashSet<_>>() {
        // A section that the API shows as empty has only fields that the message lacks, so omitting
        // it from the message does not remove it.
        let is_opaque = ["securityContext", "autoscalerOptions"].contains(&key.as_str())
            && shown[key].as_object().is_some_and(Map::is_empty);
        if is_opaque && wanted[key].is_null() {
            continue;
        }
        match merge(&shown[key], &wanted[key], fields.get(key).unwrap_or(&Value::Null)) {
            Value::Null => fields.remove(key),
            merged => fields.insert(key.clone(), merged),
        };
    }
    fields.into()
}

/// `None` if no field of [`ITEM_KEYS`] identifies the items.
fn merge_items(shown: &[Value], wanted: &[Value], current: &[Value]) -> Option<Vec<Value>> {
    let (key, [shown, by_wanted, by_current]) = ITEM_KEYS.into_iter().find_map(|key| {
        Some((key, [index(shown, key)?, index(wanted, key)?, index(current, key)?]))
    })?;
    let name = |item: &'_ Value| item[key].as_str().unwrap_or_default().to_owned();
    let merged = |name: String| {
        let [shown, wanted, current] = [&shown, &by_wanted, &by_current]
            .map(|all| all.get(&*name).copied().unwrap_or(&Value::Null));
        Some(merge(shown, wanted, current)).filter(|item| !item.is_null())
    };
    // Groups take the caller's order. Every other list keeps its stored order.
    let (first, second) = if key == "groupName" { (wanted, current) } else { (current, wanted) };
    let mut seen = HashSet::new();
    let names = first.iter().chain(second).map(name).filter(|name| seen.insert(name.clone()));
    Some(names.filter_map(merged).collect())
}

fn index<'a>(items: &'a [Value], key: &str) -> Option<HashMap<&'a str, &'a Value>> {
    let all: HashMap<_, _> =
        items.iter().map(|item| Some((item[key].as_str()?, item))).collect::<Option<_>>()?;
    (all.len() == items.len()).then_some(all)
}
