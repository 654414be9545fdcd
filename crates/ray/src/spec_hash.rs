//! Fingerprints of a cluster's spec, which tell a change that needs new pods from one that does not.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use slipway_resources::quantity::Quantity;

use crate::json::{items, pick, remove};

/// Changing what goes into a fingerprint needs a new name here. A cluster that carries one which
/// this build does not know is set aside, and never replaced for it.
const SCHEME: &str = "v1";
const IN_PLACE_GROUP_FIELDS: &[&str] = &["replicas", "minReplicas", "maxReplicas", "suspend"];

/// All in a spec that running pods cannot take on.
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

    /// Whether `spec` has this shape, perhaps with more groups at the end.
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

/// A fingerprint of what a running cluster can take on.
pub fn in_place_hash(spec: &Value) -> String {
    let groups = items(&spec["workerGroupSpecs"]).iter().chain([&spec["headGroupSpec"]]);
    let groups = groups
        .map(|it| json!([pick(it, IN_PLACE_GROUP_FIELDS), it["template"]["spec"]["tolerations"]]));
    digest(&canonical("", &json!([spec["suspend"], Value::from_iter(groups)])))
}

/// The `live` spec with the tuning of `goal`. What the autoscaler has decided stays.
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

/// The same for equal values, in whatever order their keys were written.
pub fn digest(value: &Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    Sha256::digest(value.to_string())[..10].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Drops the differences that a client or a CRD brings in by only storing a spec again.
fn canonical(key: &str, value: &Value) -> Value {
    let says_nothing = |key: &str, value: &Value| match value {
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
            fields.filter(|(key, field)| !says_nothing(key, field)).collect()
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

    /// If this fails, an upgrade of Slipway would replace every cluster. Rename `SCHEME` instead.
    #[test]
    fn fingerprints_never_change_between_builds() {
        assert_eq!(SpecHash::of(&cluster_spec()).to_string(), "v1-1-66ebc45a86908f64121f");
        assert_eq!(in_place_hash(&cluster_spec()), "d41b34a835a161e60dad");
        assert_eq!(SpecHash::parse("v0-1-abc"), None);
    }

    #[test]
    fn only_what_pods_cannot_take_on_changes_the_shape() {
        let spec_hash = SpecHash::of(&cluster_spec());
        let (group, ray) = ("/workerGroupSpecs/0", "/headGroupSpec/template/spec/containers/0");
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
    fn tuning_leaves_the_autoscalers_decisions() {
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
