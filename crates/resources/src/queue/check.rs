//! A Queue's schema, and the rules that it cannot express.

use std::sync::LazyLock;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{KIND, Limits, QueueSpec, QueueStatus};
use crate::problem::{Path, Problems, suggestion};
use crate::quantity::Quantity;
use crate::schema::{self, Checker};

/// The most flavors, budgets, tolerations, node labels and resources in any one list.
const MAX_ITEMS: usize = 64;
const MAX_NAME: usize = 63;

fn object_schema(status: Value) -> Value {
    json!({
        "type": "object",
        "description": "A quota that the jobs of some namespaces share, and wait for.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": schema::object_metadata(),
            "spec": schema::structural::<QueueSpec>(),
            "status": status,
        },
    })
}

pub(crate) fn crd() -> CustomResourceDefinition {
    let resource = super::api_resource();
    let columns = [
        ("State", "string", ".status.state"),
        ("Pool", "string", ".spec.pool"),
        ("Admitted", "integer", ".status.admitted"),
        ("Waiting", "integer", ".status.waiting"),
        ("Age", "date", ".metadata.creationTimestamp"),
    ];
    let column = |(name, type_, path)| json!({"name": name, "type": type_, "jsonPath": path});
    let definition = json!({
        "metadata": {"name": format!("{}.{}", resource.plural, resource.group)},
        "spec": {
            "group": resource.group,
            "scope": "Cluster",
            "names": {"kind": KIND, "listKind": "QueueList", "plural": resource.plural, "singular": "queue"},
            "versions": [{
                "name": resource.version,
                "served": true,
                "storage": true,
                "additionalPrinterColumns": columns.map(column),
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": object_schema(schema::structural::<QueueStatus>())},
            }],
        },
    });
    serde_json::from_value(definition).expect("the definition has the form of a CRD")
}

/// Every problem of a Queue.
pub fn check(object: &Value) -> Problems {
    read(object).1
}

/// A Queue's spec and its problems. One with errors keeps only whom it covers and lets by, so that
/// a slip holds jobs and does not free them.
pub fn read(object: &Value) -> (QueueSpec, Problems) {
    static CHECKER: LazyLock<Checker> = LazyLock::new(|| Checker::new(&object_schema(json!({}))));
    let (mut problems, given) = (CHECKER.check(object), &object["spec"]);
    if object["metadata"]["name"].as_str().is_some_and(|name| name.len() > MAX_NAME) {
        let message = format!("is a label's value, so it may have at most {MAX_NAME} characters");
        problems.error(Path::of(["metadata", "name"]), message);
    }
    match QueueSpec::deserialize(given) {
        Ok(spec) => {
            check_spec(&spec, &mut problems);
            if !problems.has_errors() {
                return (spec, problems);
            }
        }
        Err(_) if problems.has_errors() => {}
        Err(error) => problems.error(Path::of(["spec"]), error.to_string()),
    }
    let spec = QueueSpec {
        namespaces: lenient(&given["namespaces"]),
        namespace_selector: lenient(&given["namespaceSelector"]),
        default: lenient(&given["default"]),
        bypass: lenient(&given["bypass"]),
        ..QueueSpec::default()
    };
    (spec, problems)
}

fn lenient<'a, T: Deserialize<'a> + Default>(value: &'a Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

fn check_spec(spec: &QueueSpec, problems: &mut Problems) {
    let root = Path::of(["spec"]);
    match spec.namespace_selector.clone().map(Selector::try_from) {
        Some(Err(error)) => problems.error(root.field("namespaceSelector"), error.to_string()),
        None if spec.namespaces.is_empty() => {
            problems.warn(root.field("namespaces"), "is empty, so no job can use this queue");
        }
        _ => {}
    }
    for (name, value, least) in [
        ("weight", spec.weight, 1),
        ("startTimeoutSeconds", spec.start_timeout_seconds, 1),
        ("reserveAfterSeconds", spec.reserve_after_seconds, 0),
    ] {
        if value.is_some_and(|value| value < least) {
            problems.error(root.field(name), format!("must be at least {least}"));
        }
    }
    check_limits(spec, &spec.limits, &root, problems);
    check_flavors(spec, &root.field("flavors"), problems);
    check_budgets(spec, &root.field("budgets"), problems);
}

fn check_length(length: usize, path: Path, problems: &mut Problems) {
    if length > MAX_ITEMS {
        problems.error(path, format!("has {length} entries; the limit is {MAX_ITEMS}"));
    }
}

fn check_limits(spec: &QueueSpec, limits: &Limits, path: &Path, problems: &mut Problems) {
    let Limits { quota, borrowing_limit, lending_limit } = limits;
    check_length(quota.len(), path.field("quota"), problems);
    for (field, amounts) in
        [("quota", quota), ("borrowingLimit", borrowing_limit), ("lendingLimit", lending_limit)]
    {
        for (resource, amount) in amounts {
            let at = path.field(field).field(resource);
            if *amount < Quantity::ZERO {
                problems.error(at, "must not be negative");
            } else if !quota.contains_key(resource) {
                problems.error(at, "has no quota beside it; a quota of 0 only borrows");
            } else if field == "quota" {
                check_resource(resource, at, problems);
            } else if spec.pool.is_none() {
                problems.warn(at, "has no effect on a queue that is in no pool");
            }
        }
    }
}

/// A name that no pod can request would limit nothing.
fn check_resource(name: &str, path: Path, problems: &mut Problems) {
    const BUILT_IN: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];
    if let Some(plain) = ["requests.", "limits."].iter().find_map(|it| name.strip_prefix(it)) {
        problems.error(path, format!("a queue counts requests: write {plain:?}"));
    } else if !(BUILT_IN.contains(&name) || name.contains('/') || name.starts_with("hugepages-")) {
        let known = "use cpu, memory, ephemeral-storage, pods or a name such as nvidia.com/gpu";
        problems.error(path, format!("is not a resource: {known}"));
    }
}

fn check_flavors(spec: &QueueSpec, path: &Path, problems: &mut Problems) {
    check_length(spec.flavors.len(), path.clone(), problems);
    for (index, flavor) in spec.flavors.iter().take(MAX_ITEMS).enumerate() {
        let (at, placement) = (path.index(index), &flavor.placement);
        if !(1..=MAX_NAME).contains(&placement.name.len()) {
            problems.error(at.field("name"), format!("must have 1 to {MAX_NAME} characters"));
        } else if spec.flavors[..index].iter().any(|it| it.placement.name == placement.name) {
            problems.error(at.field("name"), "is the name of an earlier flavor");
        }
        check_length(placement.node_labels.len(), at.field("nodeLabels"), problems);
        check_length(placement.tolerations.len(), at.field("tolerations"), problems);
        check_limits(spec, &flavor.limits, &at, problems);
        for resource in flavor.limits.quota.keys().filter(|it| spec.limits.quota.contains_key(*it))
        {
            let message = "is also in spec.quota; give its quota either there or by flavor";
            problems.error(at.field("quota").field(resource), message);
        }
    }
}

fn check_budgets(spec: &QueueSpec, path: &Path, problems: &mut Problems) {
    check_length(spec.budgets.len(), path.clone(), problems);
    let flavors = || spec.flavors.iter().map(|flavor| flavor.placement.name.as_str());
    for (index, budget) in spec.budgets.iter().take(MAX_ITEMS).enumerate() {
        let at = path.index(index);
        check_resource(&budget.resource, at.field("resource"), problems);
        if budget.hours < 0.0 {
            problems.error(at.field("hours"), "must not be negative");
        }
        if let Some(flavor) = budget.flavor.as_deref().filter(|it| !flavors().any(|f| f == *it)) {
            let hint = suggestion(flavor, flavors());
            problems.error(at.field("flavor"), format!("is not a flavor of this queue{hint}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(spec: Value) -> Value {
        json!({"metadata": {"name": "research"}, "spec": spec})
    }

    #[test]
    fn the_smallest_queue_has_no_problems() {
        let quota = json!({"cpu": "8", "nvidia.com/gpu": 4});
        let (spec, problems) = read(&queue(json!({"namespaces": ["team-a"], "quota": quota})));
        assert_eq!(problems, Problems::default());
        assert_eq!(spec.limits.quota["nvidia.com/gpu"], Quantity::from_units(4));
    }

    #[test]
    fn every_error_is_reported_at_its_field() {
        let problems = check(&queue(json!({
            "namespaces": ["a"],
            "weight": 0,
            "quota": {"cpu": "-1", "gpu": 1, "requests.memory": "1Gi"},
            "flavors": [{"name": "h100", "quota": {"cpu": 1}}, {"name": "h100"}],
            "budgets": [{"resource": "cpu", "flavor": "h10", "hours": 1, "period": "day"}],
        })));
        let paths: Vec<_> = problems.errors().map(|error| error.path.to_string()).collect();
        let expected = "spec.weight spec.quota.cpu spec.quota.gpu spec.quota[requests.memory] \
                        spec.flavors[0].quota.cpu spec.flavors[1].name spec.budgets[0].flavor";
        assert_eq!(paths.join(" "), expected);
    }

    #[test]
    fn a_queue_that_cannot_be_read_still_covers_its_namespaces() {
        let (spec, problems) = read(&queue(json!({"namespaces": ["a"], "quota": {"cpu": "8x"}})));
        assert!(problems.refusal().starts_with("spec.quota.cpu: "), "{problems:?}");
        assert!(spec.lists("a"));
    }
}
