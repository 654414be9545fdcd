//! Turns each of a runtime's jobs into a role, with what the TrainJob changes in it.

use serde_json::{Value, json};
use slipway_resources::json::items;
use slipway_resources::problem::Path;

use super::patches::merge;
use super::runtime::{self, name};
use super::{INITIALIZERS, NODE, PROFILE};
use crate::framework::{Purpose, RoleProfile};
use crate::job::{Awaited, Dependency, Role};
use crate::pod::list;
use crate::policy::RestartPolicy;
use crate::read::{Field, JobReader};

/// The volume that initializers download to.
const DOWNLOADS: &str = "initializer";

/// No `targets` means that every job is one.
pub(super) fn add(reader: &mut JobReader, runtime: &Field, trainer: &str, targets: &[String]) {
    let set = runtime.get("template");
    let order = set.get("spec").get("startupPolicy").get("startupPolicyOrder");
    for job in runtime::jobs(runtime) {
        let mut after = Vec::from_iter(job.get("dependsOn").items().map(|it| dependency(&it)));
        if order.text() == Some("InOrder") {
            let earlier = reader.roles.last().map(|role| role.name.clone());
            after.extend(earlier.map(|role| Dependency { role, until: Awaited::Ready }));
        }
        let is_target = targets.is_empty() || targets.iter().any(|target| target == name(&job));
        let pods = job.get("template").get("spec").get("parallelism").count(&mut reader.problems);
        reader.roles.push(Role {
            name: name(&job).to_owned(),
            lower_name: name(&job).to_owned(),
            replicas: pods.unwrap_or(1),
            // A batch Job retries under either of its policies.
            restart: RestartPolicy::OnFailure,
            main_container: main_container(&job).to_owned(),
            after,
            purpose: match name(&job) == trainer {
                true => Purpose::Trains,
                false if is_target || is_prerequisite(runtime, &job) => Purpose::Step,
                false => Purpose::Serves,
            },
            port: PROFILE.port,
            template: pod_template(&set, &job),
            spot: None,
            profile: &RoleProfile::PLAIN,
            path: Path::of(["spec", "runtimeRef", name(&job)]),
        });
    }
    INITIALIZERS.iter().for_each(|(field, step)| set_initializer(reader, runtime, field, step));
    match runtime.get("mlPolicy").get("mpi").if_set() {
        Some(mpi) => set_mpi_trainer(reader, runtime, trainer, &mpi),
        None => {
            let changes = changes(reader, &["image", "command", "args", "env", "resources"]);
            let nodes = nodes(reader, runtime);
            change(reader, trainer, &changes).into_iter().for_each(|role| role.replicas = nodes);
        }
    }
    require_images(reader, trainer);
}

fn dependency(field: &Field) -> Dependency {
    let is_complete = field.get("status").text() == Some("Complete");
    let until = if is_complete { Awaited::Complete } else { Awaited::Ready };
    Dependency { role: name(field).to_owned(), until }
}

fn is_prerequisite(runtime: &Field, job: &Field) -> bool {
    let awaits = |it: &Value| it["name"] == name(job) && it["status"] == "Complete";
    INITIALIZERS.iter().any(|(_, step)| runtime::step(job) == Some(step))
        || runtime::jobs(runtime).any(|other| items(&other.value["dependsOn"]).iter().any(awaits))
}

fn main_container<'a>(job: &Field<'a>) -> &'a str {
    let names =
        Vec::from_iter(runtime::pod_spec(job).get("containers").items().map(|it| name(&it)));
    let mut preferred =
        runtime::step(job).into_iter().filter(|step| step.ends_with("-initializer")).chain([NODE]);
    preferred.find(|name| names.contains(name)).or(names.first().copied()).unwrap_or_default()
}

/// With no JobSet or Job to carry them, their labels and annotations go to the pods.
fn pod_template(set: &Field, job: &Field) -> Value {
    let mut template = job.value["template"]["spec"]["template"].clone();
    let own = template["metadata"].take();
    for field in ["labels", "annotations"] {
        for outer in [set, &job.get("template")] {
            let inherited = outer.get("metadata").get(field);
            // Kueue would take each pod for a workload of its own.
            for (key, value) in inherited.entries().filter(|(key, _)| !key.starts_with("kueue.")) {
                template["metadata"][field][key] = value.value.clone();
            }
        }
    }
    if let Some(group) = job.get("groupName").text() {
        template["metadata"]["labels"]["jobset.sigs.k8s.io/group-name"] = group.into();
    }
    merge(&mut template["metadata"], &own, "metadata");
    template
}

fn nodes(reader: &mut JobReader, runtime: &Field) -> u32 {
    let own = reader.spec.get("trainer").get("numNodes").if_set();
    let field = own.unwrap_or_else(|| runtime.get("mlPolicy").get("numNodes"));
    field.count(&mut reader.problems).unwrap_or(1)
}

/// The named fields of a container, as `spec.trainer` sets them.
fn changes(reader: &JobReader, fields: &[&str]) -> Value {
    let trainer = reader.spec.get("trainer");
    let of =
        |field: &str| trainer.get(if field == "resources" { "resourcesPerNode" } else { field });
    let is_given = |it: &&&str| of(it).is_set() && *of(it).value != json!([]) && of(it).value != "";
    Value::from_iter(fields.iter().filter(is_given).map(|field| (*field, of(field).value.clone())))
}

/// Merges `changes` into the role's main container.
fn change<'a>(reader: &'a mut JobReader, role: &str, changes: &Value) -> Option<&'a mut Role> {
    let role = reader.roles.iter_mut().find(|it| it.name == role)?;
    merge(main_mut(role)?, changes, "");
    Some(role)
}

fn main_mut(role: &mut Role) -> Option<&mut Value> {
    let containers = list(&mut role.template["spec"], "containers");
    containers.iter_mut().find(|container| container["name"] == *role.main_container)
}

/// The launcher runs the command, and the workers keep their sshd in the same image.
fn set_mpi_trainer(reader: &mut JobReader, runtime: &Field, launcher: &str, mpi: &Field) {
    let is_node = mpi.get("runLauncherAsNode").flag() == Some(true);
    let workers = nodes(reader, runtime).saturating_sub(is_node.into());
    let changes_to_workers = changes(reader, &["image", "env", "resources"]);
    let mut after = Vec::new();
    match change(reader, NODE, &changes_to_workers) {
        Some(role) => {
            role.replicas = workers;
            role.purpose = Purpose::Serves;
            // Some runtimes start the launcher first, which only spends its retries.
            role.after.retain(|dependency| dependency.role != launcher);
            after.clone_from(&role.after);
            after.push(Dependency { role: NODE.to_owned(), until: Awaited::Ready });
        }
        None if workers > 0 => {
            let message = format!("needs workers, and the runtime has no job {NODE:?}");
            reader.spec.get("trainer").get("numNodes").refuse(&mut reader.problems, message);
        }
        None => {}
    }
    let fields = ["image", "command", "args", "env", "resources"];
    let changes = changes(reader, if is_node { &fields } else { &fields[..4] });
    if let Some(role) = change(reader, launcher, &changes) {
        role.replicas = 1;
        role.after.extend(after);
    }
    if waits_for(&reader.roles, launcher) {
        let message = "the runtime's workers wait for a job that waits for the launcher";
        reader.spec.get("runtimeRef").refuse(&mut reader.problems, message);
    }
}

/// Whether the role comes, through its dependencies, to wait for itself.
fn waits_for(roles: &[Role], start: &str) -> bool {
    let mut reached = vec![start];
    let mut next = 0;
    while let Some(name) = reached.get(next).copied() {
        for dependency in roles.iter().filter(|role| role.name == name).flat_map(|role| &role.after)
        {
            if dependency.role == start {
                return true;
            } else if !reached.contains(&&*dependency.role) {
                reached.push(&dependency.role);
            }
        }
        next += 1;
    }
    false
}

fn set_initializer(reader: &mut JobReader, runtime: &Field, field: &str, step: &str) {
    let Some(wanted) = reader.spec.get("initializer").get(field).if_set() else { return };
    let job = runtime::jobs(runtime).find(|job| runtime::step(job) == Some(step));
    let role = job.and_then(|job| reader.roles.iter_mut().find(|role| role.name == name(&job)));
    let Some(main) = role.and_then(main_mut) else {
        return wanted.refuse(&mut reader.problems, format!("the runtime has no {step} job"));
    };
    // This one starts a cache service, and downloads nothing.
    let is_cache = wanted.get("storageUri").text().is_some_and(|uri| uri.starts_with("cache://"));
    if !is_cache && !items(&main["volumeMounts"]).iter().any(|mount| mount["name"] == DOWNLOADS) {
        let message = format!(
            "the runtime's {step} mounts no volume named {DOWNLOADS:?}, so its download would be lost"
        );
        wanted.refuse(&mut reader.problems, message);
    }
    if let Some(uri) = wanted.get("storageUri").text() {
        merge(main, &json!({"env": [{"name": "STORAGE_URI", "value": uri}]}), "");
    }
    merge(main, &json!({"env": wanted.get("env").value}), "");
    if let Some(secret) = wanted.get("secretRef").if_set() {
        list(main, "envFrom").push(json!({"secretRef": secret.value}));
    }
}

fn require_images(JobReader { roles, spec, problems, .. }: &mut JobReader, trainer: &str) {
    for role in roles.iter() {
        let containers = items(&role.pod_spec()["containers"]).iter();
        for container in containers.filter(|it| it["image"].as_str().is_none_or(str::is_empty)) {
            if role.name == trainer && container["name"] == NODE {
                let message = "is required, since the runtime has none";
                spec.get("trainer").get("image").refuse(problems, message);
            } else {
                let message = format!("the container {} has no image", container["name"]);
                problems.error(role.path.clone(), message);
            }
        }
    }
}
