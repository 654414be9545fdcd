//! Warnings about a valid job that will not start, or will not do what its manifest seems to say.

use std::collections::BTreeMap;

use serde_json::Value;
use slipway_resources::json::items;
use slipway_resources::problem::{Path, Problems};
use slipway_resources::schedulers::{self, Holder};

use super::Field;
use crate::job::{Job, Role};
use crate::options::Options;
use crate::policy::RestartPolicy;
use crate::render::Launch;

pub(super) fn check(job: &Job, root: &Field, options: &Options, problems: &mut Problems) {
    let spec = &root.get("spec");
    check_scheduling_marks(job, &root.get("metadata"), options, problems);
    check_backoff_limit(job, spec, problems);
    check_minimums(job, spec, options, problems);
    for role in job.roles.iter().filter(|role| role.replicas > 0) {
        let path = role.path.field("template").field("spec");
        check_users(role, &path, problems);
        check_host_ports(role, &path, problems);
        check_replaced_variables(job, role, &path, options, problems);
    }
}

fn check_scheduling_marks(job: &Job, metadata: &Field, options: &Options, problems: &mut Problems) {
    let uses_volcano = job.uses_volcano(options);
    let holder = if uses_volcano && !job.is_kubedl() { Holder::VolcanoJob } else { Holder::Work };
    schedulers::check(metadata.value, &metadata.path, holder, problems);
    for role in &job.roles {
        let scheduler = match schedulers::scheduler_of(&role.template) {
            "" if uses_volcano => "volcano",
            own => own,
        };
        let path = role.path.field("template").field("metadata");
        schedulers::check(&role.template["metadata"], &path, Holder::OwnPod(scheduler), problems);
    }
}

fn check_backoff_limit(job: &Job, spec: &Field, problems: &mut Problems) {
    let never = |role: &Role| role.replicas == 0 || role.restart == RestartPolicy::Never;
    let policy = &job.policy;
    if job.roles.iter().all(never)
        && !policy.retries_under_never()
        && !policy.restart_on_stall
        && policy.backoff_limit > Some(0)
    {
        let message = "has no effect, since under restartPolicy Never the first failure is \
                       final: use OnFailure to retry";
        spec.get("backoffLimit").warn_if_set(problems, message);
        spec.run_policy().get("backoffLimit").warn_if_set(problems, message);
    }
}

/// Warns if the job requires more pods to start than it has.
fn check_minimums(job: &Job, spec: &Field, options: &Options, problems: &mut Problems) {
    let total = job.total_replicas();
    let message = format!("is more than the job's {total} replicas, so it will never start");
    if options.gang_scheduler.is_some() && job.policy.scheduling.min_available > Some(total) {
        let policy = spec.get("runPolicy").get("schedulingPolicy");
        policy.get("minAvailable").warn_if_set(problems, &message);
    }
    let elastic = spec.get("elasticPolicy");
    let has_autoscaler = !items(elastic.get("metrics").value).is_empty();
    if !has_autoscaler && elastic.get("minReplicas").value.as_u64() > Some(total.into()) {
        elastic.get("minReplicas").warn(problems, message);
    }
}

fn containers<'a>(role: &'a Role, pod: &'a Path) -> impl Iterator<Item = (Path, &'a Value)> {
    ["initContainers", "containers"].into_iter().flat_map(move |list| {
        let containers = items(&role.pod_spec()[list]).iter().enumerate();
        containers.map(move |(index, container)| (pod.field(list).index(index), container))
    })
}

/// The API server accepts `runAsNonRoot` with user 0, but the kubelet never starts the container.
fn check_users(role: &Role, pod: &Path, problems: &mut Problems) {
    for (path, container) in containers(role, pod) {
        let setting = |name| crate::pod::security(role.pod_spec(), container, name);
        if setting("runAsNonRoot") == true && setting("runAsUser") == 0 {
            problems.warn(path, "has runAsNonRoot with runAsUser 0, so it will never start");
        }
    }
}

fn check_host_ports(role: &Role, pod: &Path, problems: &mut Problems) {
    let binds = |(_, container): (Path, &Value)| {
        items(&container["ports"]).iter().any(|port| port["hostPort"].as_u64() > Some(0))
    };
    let is_pinned = role.pod_spec()["nodeName"].as_str().is_some_and(|node| !node.is_empty());
    if role.replicas > 1 && is_pinned && containers(role, pod).any(binds) {
        let message = "puts every replica on one node, where only one can have its hostPort: \
                       the others will never start";
        problems.warn(pod.field("nodeName"), message);
    }
}

fn check_replaced_variables(
    job: &Job,
    role: &Role,
    pod: &Path,
    options: &Options,
    problems: &mut Problems,
) {
    let rendered = job.pod(role.replica(role.replicas - 1), &Launch::default(), options);
    let written = items(&role.pod_spec()["containers"]).iter().enumerate();
    for ((index, written), rendered) in written.zip(items(&rendered["spec"]["containers"])) {
        let declared = last_values(written);
        let effective = last_values(rendered);
        for (name, (position, variable)) in declared {
            let Some((_, replacement)) = effective.get(name) else { continue };
            if replacement["value"] == variable["value"] {
                continue;
            }
            let advice = if name.ends_with("_PORT") && !job.profile.port_name.is_empty() {
                format!(": to choose the port, name a containerPort {}", job.profile.port_name)
            } else {
                String::new()
            };
            let path = pod.field("containers").index(index).field("env").index(position);
            problems.warn(path, format!("{name} is replaced with Slipway's own value{advice}"));
        }
    }
}

/// The last entry for each of a container's variables, which is the effective one, and its index.
fn last_values(container: &Value) -> BTreeMap<&str, (usize, &Value)> {
    let variables = items(&container["env"]).iter().enumerate();
    variables.filter_map(|entry| Some((entry.1["name"].as_str()?, entry))).collect()
}
