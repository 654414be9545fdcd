//! The limits on a job's size, and on the names and variables that derive from it.

use serde_json::{Value, json};
use slipway_resources::demand;
use slipway_resources::json::items;
use slipway_resources::kinds::Group;
use slipway_resources::problem::Problems;
use slipway_resources::ranges::MAX_REPLICAS;

use super::Field;
use crate::job::Job;
use crate::options::Options;
use crate::render::Launch;

const MAX_MANIFEST_BYTES: usize = 1024 * 1024;
/// etcd stores objects of up to 1.5 MiB, and status needs up to 256 KiB of that.
const MAX_OBJECT_BYTES: usize = 1280 * 1024;
/// The names of resources and the node selectors of all roles, which the job's status repeats.
const MAX_DEMAND_BYTES: usize = 16 * 1024;
/// Linux refuses to start a program with a longer `NAME=value`, its closing zero included.
const MAX_VARIABLE_BYTES: usize = 128 * 1024;
/// The longest DNS label, and the longest label value.
const MAX_NAME: usize = 63;

/// Whether the manifest is small enough to be worth reading.
pub(super) fn fits(root: &Field, problems: &mut Problems) -> bool {
    let spec = root.get("spec");
    let bytes = spec.value.to_string().len();
    if bytes > MAX_MANIFEST_BYTES {
        spec.refuse(problems, format!("is {bytes} bytes as JSON; the limit is 1 MiB"));
        return false;
    }
    let metadata = root.get("metadata");
    let whole = bytes + metadata.value.to_string().len();
    if whole > MAX_OBJECT_BYTES {
        let limit = "the limit is 1,280 KiB, which leaves room for the job's status";
        metadata.refuse(problems, format!("and spec are {whole} bytes as JSON; {limit}"));
    }
    whole <= MAX_OBJECT_BYTES
}

/// The job's name, or one as long as the API server would make from `generateName`.
pub(super) fn name(metadata: &Field) -> String {
    let generated = || metadata.get("generateName").text().map(|prefix| format!("{prefix}xxxxx"));
    metadata.get("name").string().or_else(generated).unwrap_or_default()
}

pub(super) fn check(job: &Job, root: &Field, options: &Options, problems: &mut Problems) {
    check_name(job, &root.get("metadata").get("name"), problems);
    let roles = root.get("spec").get(job.kind.replica_field());
    let total: u64 = job.roles.iter().map(|role| u64::from(role.replicas)).sum();
    if total > MAX_REPLICAS.into() {
        roles.refuse(problems, format!("has {total} replicas; the limit is {MAX_REPLICAS}"));
    } else if total == 0 && !problems.has_errors() {
        roles.refuse(problems, "needs at least one replica");
    }
    // Only a valid job can be rendered.
    if !problems.has_errors() {
        check_pods(job, options, problems);
    }
}

fn is_label(part: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    part.starts_with(plain) && part.ends_with(plain) && part.chars().all(|c| plain(c) || c == '-')
}

/// Kubernetes' rule for a Service's name, apart from its length.
pub(crate) fn is_host_name(name: &str) -> bool {
    is_label(name) && name.starts_with(|c: char| c.is_ascii_lowercase())
}

fn check_name(job: &Job, field: &Field, problems: &mut Problems) {
    let name = &job.name;
    if name.is_empty() {
        return field.refuse(problems, "is required");
    }
    let strict = job.kind.group == Group::Kubeflow || job.roles.iter().any(|r| r.has_services());
    if strict && !is_host_name(name) {
        let rule = "start with a letter, hold only a-z, 0-9 and '-', and not end with '-'";
        field.refuse(problems, format!("{name:?} becomes a host name, so it must {rule}"));
    } else if !name.split('.').all(is_label) {
        field.refuse(problems, format!("{name:?} may hold only a-z, 0-9, and inner '-' and '.'"));
    }

    let last_pods = job.roles.iter().filter(|role| role.replicas > 0).map(|role| {
        let replicas = role.replicas.max(job.adapter.max_replicas(role));
        job.pod_name(role.replica(replicas - 1))
    });
    let derived = last_pods.chain(job.kubedl.tensorboard.as_ref().map(|board| board.name(job)));
    let longest = derived.max_by_key(String::len).unwrap_or_else(|| name.clone());
    let scheduled = job.cron().map_or(0, |_| crate::kubedl::cron::RUN_SUFFIX_LENGTH);
    let length = longest.len() + scheduled;
    if length > MAX_NAME {
        let allowed = (MAX_NAME + name.len()).saturating_sub(length);
        let when = if scheduled > 0 { " in a scheduled run" } else { "" };
        let derived = format!("the pod {longest:?} would have {length} characters{when}");
        let limit =
            format!("the limit is {MAX_NAME}, so this job's name may have at most {allowed}");
        field.refuse(problems, format!("is too long: {derived}; {limit}"));
    }
}

fn check_pods(job: &Job, options: &Options, problems: &mut Problems) {
    let mut demand_bytes = 0;
    for role in job.roles.iter().filter(|role| role.replicas > 0) {
        let pod = job.pod(role.replica(role.replicas - 1), &Launch::default(), options);
        demand_bytes += demand_size(&pod["spec"]);
        let message = match largest_variable(&pod["spec"]) {
            Some((bytes, name)) if bytes > MAX_VARIABLE_BYTES => format!(
                "the variable {name} would be {bytes} bytes, and the limit is 128 KiB; \
                 if it lists the job's peers, use fewer replicas or a shorter job name"
            ),
            _ if demand_bytes > MAX_DEMAND_BYTES => format!(
                "the roles' resources and node selectors take {demand_bytes} bytes up to here, \
                 and the limit is 16 KiB"
            ),
            _ => continue,
        };
        return problems.error(role.path.clone(), message);
    }
}

fn largest_variable(spec: &Value) -> Option<(usize, &Value)> {
    let size = |variable: &Value| {
        ["name", "value"].map(|part| variable[part].as_str().map_or(0, str::len) + 1).iter().sum()
    };
    let variables = items(&spec["containers"]).iter().flat_map(|it| items(&it["env"]));
    variables.map(|variable| (size(variable), &variable["name"])).max_by_key(|(bytes, _)| *bytes)
}

fn demand_size(spec: &Value) -> usize {
    json!([demand::of_pod(spec).requests, spec["nodeSelector"]]).to_string().len()
}
