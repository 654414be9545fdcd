//! Hashes of a cluster's spec. They tell a change that needs new pods from one that can be applied
//! in place.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use slipway_resources::quantity::Quantity;

use crate::json::{items, pick, remove};

/// Change this name whenever the input of a hash changes. A cluster whose hash has an unknown
/// scheme is set aside, and is not replaced.
const SCHEME: &str = "v1";
const IN_PLACE_GROUP_FIELDS: &[&str] = &["replicas", "minReplicas", "maxReplicas", "suspend"];

/// A hash of the fields that cannot be changed without replacing pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecHash {
    groups: usize,
    digest: String,
}

impl SpecHash {
    pub fn of(spec: &Value) -> Self {
        Self::of_first_groups(spec, items(&spec["workerGroupSpecs"]).len())
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (groups, digest) = text.strip_prefix(SCHEME)?.strip_prefix('-')?.split_once('-')?;
        Some(Self { groups: groups.parse().ok()?, digest: digest.to_owned() })
    }

    /// Whether `spec` has this hash, ignoring any worker groups that were appended since.
    pub fn matches(&self, spec: &Value) -> bool {
        *self == Self::of_first_groups(spec, self.groups)
    }

    fn of_first_groups(spec: &Value, count: usize) -> Self {
        let mut spec = if spec.is_object() { spec.clone() } else { json!({}) };
        let groups = remove(&mut spec, "workerGroupSpecs").unwrap_or_default();
        let mut groups = Vec::from_iter(items(&groups).iter().take(count).cloned());
        for group in groups.iter_mut().chain(spec.get_mut("headGroupSpec")) {
            for field in IN_PLACE_GROUP_FIELDS.iter().chain(&["scaleStrategy"]) {
                remove(group, field);
            }
            if let Some(pod) = group.pointer_mut("/template/spec") {
                remove(pod, "tolerations");
                remove(pod, "schedulingGates");
            }
        }
        for field in ["suspend", "upgradeStrategy", "managedBy"] {
            remove(&mut spec, field);
        }
        Self { groups: groups.len(), digest: digest(&canonical("", &json!([spec, groups]))) }
    }
}

impl std::fmt::Display for SpecHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{SCHEME}-{}-{}", self.groups, self.digest)
    }
}

/// A hash of the fields that can be changed on a running cluster.
pub fn in_place_hash(spec: &Value) -> String {
    let groups = items(&spec["workerGroupSpecs"]).iter().chain([&spec["headGroupSpec"]]);
    let groups = groups
        .map(|it| json!([pick(it, IN_PLACE_GROUP_FIELDS), it["template"]["spec"]["tolerations"]]));
    digest(&canonical("", &json!([spec["suspend"], Value::from_iter(groups)])))
}

/// The `live` spec with the in-place fields of `desired_spec`, and with its new groups if `append`
/// is set. Under autoscaling, `replicas` is left to the autoscaler.
pub fn update_in_place(live: &Value, desired_spec: &Value, append: bool) -> Value {
    fn copy(to: &mut Value, from: &Value, fields: &[&str]) {
        fields.iter().for_each(|field| to[field] = from[field].clone());
    }
    let copy_tolerations = |to: &mut Value, from: &Value| {
        copy(&mut to["template"]["spec"], &from["template"]["spec"], &["tolerations"]);
    };
    let owned = &IN_PLACE_GROUP_FIELDS[usize::from(live["enableInTreeAutoscaling"] == true)..];
    let mut spec = live.clone();
    copy(&mut spec, desired_spec, &["suspend"]);
    copy_tolerations(&mut spec["headGroupSpec"], &desired_spec["headGroupSpec"]);
    let mut groups = items(&live["workerGroupSpecs"]).to_vec();
    for wanted in items(&desired_spec["workerGroupSpecs"]) {
        match groups.iter_mut().find(|group| group["groupName"] == wanted["groupName"]) {
            Some(group) => {
                copy(group, wanted, owned);
                copy_tolerations(group, wanted);
            }
            None if append => groups.push(wanted.clone()),
            None => {}
        }
    }
    spec["workerGroupSpecs"] = crate::json::without_nulls(groups.into());
    spec
}

/// A hash that does not depend on the order of an object's keys.
pub fn digest(value: &Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    Sha256::digest(value.to_string())[..10].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Removes the differences that come from a client or a CRD storing a spec again: empty fields,
/// defaults and the spelling of quantities.
fn canonical(key: &str, value: &Value) -> Value {
    let is_empty_or_default = |key: &str, value: &Value| match value {
        Value::Null => true,
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.is_empty() || (key, &**text) == ("protocol", "TCP"),
        _ => (key == "numOfHosts" && *value == 1) || (key == "priority" && *value == 0),
    };
    let amount = |value| Quantity::from_json(value).ok().map(|it| it.nanos().to_string().into());
    match value {
        Value::Array(items) => items.iter().map(|item| canonical("", item)).collect(),
        Value::Object(fields) => {
            let has_amounts = matches!(key, "limits" | "requests");
            let fields = fields.iter().map(|(key, field)| {
                let amount = (has_amounts || key == "sizeLimit").then(|| amount(field)).flatten();
                (key.clone(), amount.unwrap_or_else(|| canonical(key, field)))
            });
            fields.filter(|(key, field)| !is_empty_or_default(key, field)).collect()
        }
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cluster_spec;

    fn edited(pointer: &str, fields: Value) -> Value {
        let mut spec = cluster_spec();
        json_patch::merge(spec.pointer_mut(pointer).unwrap(), &fields);
        spec
    }

    /// If this test fails, upgrading Slipway would replace every cluster. Change `SCHEME` too.
    #[test]
    fn hashes_never_change_between_builds() {
        assert_eq!(SpecHash::of(&cluster_spec()).to_string(), "v1-1-66ebc45a86908f64121f");
        assert_eq!(in_place_hash(&cluster_spec()), "d41b34a835a161e60dad");
        assert_eq!(SpecHash::parse("v0-1-abc"), None);
    }

    #[test]
    fn only_a_change_that_needs_new_pods_changes_the_spec_hash() {
        let spec_hash = SpecHash::of(&cluster_spec());
        let group = "/workerGroupSpecs/0";
        let ray = "/headGroupSpec/template/spec/containers/0";
        for same in [
            edited(group, json!({"replicas": 9, "maxReplicas": 9, "numOfHosts": 1})),
            edited(group, json!({"template": {"spec": {"tolerations": [{"key": "a"}]}}})),
            edited(ray, json!({"resources": {"limits": {"cpu": "1000m"}}, "env": []})),
        ] {
            assert!(spec_hash.matches(&same), "{same}");
        }
        for other in [
            edited(ray, json!({"image": "newer"})),
            edited(ray, json!({"securityContext": {"allowPrivilegeEscalation": false}})),
            edited(group, json!({"numOfHosts": 2})),
            edited("", json!({"workerGroupSpecs": []})),
        ] {
            assert!(!spec_hash.matches(&other), "{other}");
        }
        let mut longer = cluster_spec();
        crate::json::push(&mut longer["workerGroupSpecs"], json!({"groupName": "more"}));
        assert!(spec_hash.matches(&longer));
    }

    #[test]
    fn an_in_place_update_keeps_the_autoscalers_decisions() {
        let decided = json!({"replicas": 3, "scaleStrategy": {"workersToDelete": ["a"]}});
        let mut live = edited("/workerGroupSpecs/0", decided);
        let desired_spec = edited("/workerGroupSpecs/0", json!({"maxReplicas": 10}));
        assert_eq!(
            update_in_place(&live, &desired_spec, true)["workerGroupSpecs"][0]["replicas"],
            1
        );
        live["enableInTreeAutoscaling"] = true.into();
        let group = &update_in_place(&live, &desired_spec, true)["workerGroupSpecs"][0];
        assert_eq!((&group["replicas"], &group["maxReplicas"]), (&json!(3), &json!(10)));
        assert_eq!(group["scaleStrategy"]["workersToDelete"], json!(["a"]));
    }
}
