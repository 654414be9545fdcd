//! `runtimePatches`: what they may change, and how they merge into a runtime's template.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;
use slipway_resources::problem::{Problems, suggestion};

use super::{INITIALIZERS, NODE, STEP_LABEL, container, runtime};
use crate::read::{Field, JobReader};

const MAX_PATCHES: usize = 16;
/// The fields of a pod spec that a patch may set and change.
const MUTABLE: [&str; 4] = ["affinity", "nodeSelector", "schedulingGates", "tolerations"];
/// Those that it may set only as the job is created.
const FIXED: [&str; 7] = [
    "containers",
    "imagePullSecrets",
    "initContainers",
    "securityContext",
    "serviceAccountName",
    "terminationGracePeriodSeconds",
    "volumes",
];
const CONTAINER_FIELDS: [&str; 4] = ["name", "env", "securityContext", "volumeMounts"];

fn template<'a>(patch: &Field<'a>) -> Field<'a> {
    patch.get("trainingRuntimeSpec").get("template")
}

fn jobs<'a>(patch: &Field<'a>) -> Vec<Field<'a>> {
    template(patch).get("spec").get("replicatedJobs").items().collect()
}

fn containers<'a>(job: &Field<'a>) -> Vec<(&'static str, Field<'a>)> {
    let of = |list| Vec::from_iter(runtime::pod_spec(job).get(list).items().map(|it| (list, it)));
    [of("containers"), of("initContainers")].concat()
}

pub(super) fn check(patches: &Field, problems: &mut Problems) {
    if patches.items().count() > MAX_PATCHES {
        return patches.refuse(problems, format!("has more than {MAX_PATCHES} patches"));
    }
    let mut managers = HashSet::new();
    for patch in patches.items() {
        let manager = patch.get("manager");
        if manager.required_text(problems).is_some_and(|name| !managers.insert(name)) {
            manager.refuse(problems, "already has a patch");
        }
        for job in jobs(&patch) {
            let step = job.get("template").get("metadata").get("labels").get(STEP_LABEL);
            if step.is_set() {
                step.refuse(problems, "cannot be patched");
            }
            refuse_others(&runtime::pod_spec(&job), &[&MUTABLE[..], &FIXED].concat(), problems);
            for (_, container) in containers(&job) {
                refuse_others(&container, &CONTAINER_FIELDS, problems);
            }
        }
    }
}

fn refuse_others(object: &Field, allowed: &[&str], problems: &mut Problems) {
    for (_, field) in object.entries().filter(|(name, _)| !allowed.contains(name)) {
        field.refuse(problems, format!("cannot be patched; only {} can", allowed.join(", ")));
    }
}

pub(super) fn check_update(old: &Field, new: &Field, is_suspended: bool, problems: &mut Problems) {
    let (old, new) = (old.get("runtimePatches"), new.get("runtimePatches"));
    if fixed_parts(&old) != fixed_parts(&new) {
        new.refuse(problems, format!("may change only metadata and {}", MUTABLE.join(", ")));
    } else if old.value != new.value && !is_suspended {
        new.refuse(problems, "can be changed only while the job is suspended");
    }
}

/// By manager, job and field.
fn fixed_parts<'a>(patches: &Field<'a>) -> BTreeMap<[&'a str; 3], &'a Value> {
    let mut parts = BTreeMap::new();
    for patch in patches.items() {
        let manager = patch.get("manager").text().unwrap_or_default();
        for job in jobs(&patch) {
            let spec = runtime::pod_spec(&job);
            let fixed = spec.entries().filter(|(name, _)| FIXED.contains(name));
            parts.extend(fixed.map(|(name, it)| ([manager, runtime::name(&job), name], it.value)));
        }
    }
    parts
}

/// Merges the job's patches into the runtime's `template`, in order.
pub(super) fn apply(JobReader { spec, problems, .. }: &mut JobReader, set: &mut Value) {
    for field in ["labels", "annotations"] {
        merge(&mut set["metadata"][field], spec.get(field).value, field);
    }
    for patch in spec.get("runtimePatches").items() {
        merge(&mut set["metadata"], template(&patch).get("metadata").value, "metadata");
        for job in jobs(&patch) {
            let all = set["spec"]["replicatedJobs"].as_array_mut().map_or(&mut [][..], |it| it);
            let name = runtime::name(&job);
            let Some(position) = all.iter().position(|it| it["name"] == name) else {
                let hint = suggestion(name, all.iter().filter_map(|it| it["name"].as_str()));
                job.get("name").refuse(problems, format!("the runtime has no job {name:?}{hint}"));
                continue;
            };
            let target = &mut all[position]["template"];
            check_containers(&job, &target["spec"]["template"]["spec"], problems);
            merge(target, job.get("template").value, "template");
        }
    }
}

fn check_containers(job: &Field, pod_spec: &Value, problems: &mut Problems) {
    for (list, patch) in containers(job) {
        let name = runtime::name(&patch);
        let own_field = match INITIALIZERS.iter().find(|(_, step)| *step == name) {
            Some((field, _)) => Some(format!("initializer.{field}")),
            None => (name == NODE).then(|| "trainer".to_owned()),
        };
        if container(&serde_json::json!({list: pod_spec[list]}), name).is_none() {
            patch
                .get("name")
                .refuse(problems, format!("the runtime's job has no {name:?} in {list}"));
        } else if let Some(field) = own_field.filter(|_| patch.get("env").items().next().is_some())
        {
            patch.get("env").refuse(problems, format!("cannot be patched: use spec.{field}.env"));
        }
    }
}

/// A strategic merge of `patch` into `base`, which is the value of `field`.
pub(super) fn merge(base: &mut Value, patch: &Value, field: &str) {
    match (base, patch, merge_key(field)) {
        (_, Value::Null, _) => {}
        (Value::Object(base), Value::Object(patch), _) => {
            for (name, value) in patch.iter().filter(|(_, value)| !value.is_null()) {
                merge(base.entry(name).or_insert(Value::Null), value, name);
            }
        }
        (Value::Array(base), Value::Array(patch), Some(key)) => {
            let keys = base.iter().enumerate().map(|(position, it)| (it[key].clone(), position));
            let positions: HashMap<Value, usize> = keys.collect();
            for item in patch {
                match positions.get(&item[key]) {
                    Some(&at) if matches!(field, "containers" | "initContainers") => {
                        merge(&mut base[at], item, "")
                    }
                    // A variable or a volume has one source, so merging two would make it invalid.
                    Some(&at) => base[at] = item.clone(),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, patch, _) => *base = patch.clone(),
    }
}

/// The field that identifies an item of the list. Any other list is replaced whole.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "env" | "volumes" | "imagePullSecrets"
        | "schedulingGates" | "claims" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        _ => None,
    }
}
