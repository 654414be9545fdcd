//! A runtime's `mlPolicy`: the variables and files by which a framework's processes find each other.

use serde_json::{Value, json};
use slipway_resources::json::items;
use slipway_resources::quantity::Quantity;

use super::{LAUNCHER, NODE, runtime, torchtune};
use crate::extra::Extra;
use crate::framework::PodContext;
use crate::framework::mpi::Distribution;
use crate::framework::mpi::ssh::{Names, ROOT_KEY_DIR, Ssh};
use crate::job::{Job, Role};
use crate::pod::{Pod, list};
use crate::read::{Field, JobReader};

static SSH_NAMES: Names = Names {
    secret: "mpi-ssh-auth",
    secret_volume: "mpi-ssh-auth",
    config_map: "mpi-hostfile",
    config_volume: "mpi-hostfile",
};

#[derive(Debug)]
pub(super) enum Policy {
    Plain,
    Torch(Torch),
    Jax,
    XgBoost { workers_per_node: u32 },
    Mpi { ssh: Ssh, launcher_is_node: bool },
}

#[derive(Debug)]
pub(super) struct Torch {
    processes: String,
    /// The other containers that get the variables, each with its role.
    injected: Vec<(String, String)>,
    tune: Option<torchtune::Command>,
}

impl Policy {
    pub fn read(
        reader: &mut JobReader,
        runtime: &Field,
        trainer: &str,
        runtime_name: &str,
    ) -> Option<Self> {
        let settings = runtime.get("mlPolicy");
        let asked = reader.spec.get("trainer").get("numProcPerNode");
        let asked_count = asked.count(&mut reader.problems);
        let role = reader.role(trainer)?;
        let policy = if let Some(torch) = settings.get("torch").if_set() {
            let processes = asked.clone().if_set().unwrap_or_else(|| torch.get("numProcPerNode"));
            let processes = torch_processes(processes.value, role);
            let size = torchtune::Size {
                nodes: role.replicas,
                processes: processes.parse().unwrap_or(gpus(role)),
                gpus: gpus(role),
            };
            let own = runtime::pod_spec(&runtime::trainer_job(runtime)?).value;
            let tune = torchtune::read(reader, runtime_name, super::container(own, NODE)?, size);
            Self::Torch(Torch { processes, injected: injected(&torch), tune })
        } else if let Some(mpi) = settings.get("mpi").if_set() {
            let gpus = gpus(reader.role(NODE).unwrap_or(role));
            let own = mpi.get("numProcPerNode").count(&mut reader.problems).filter(|it| *it > 1);
            let ssh = Ssh {
                names: &SSH_NAMES,
                distribution: Distribution::OpenMpi,
                slots: asked_count.or(own).unwrap_or(gpus.max(1)),
                key_dir: mpi.get("sshAuthMountPath").text().unwrap_or(ROOT_KEY_DIR).to_owned(),
            };
            Self::Mpi { ssh, launcher_is_node: mpi.get("runLauncherAsNode").flag() == Some(true) }
        } else {
            let policy = match (settings.get("jax").is_set(), settings.get("xgboost").is_set()) {
                (true, _) => Self::Jax,
                (_, true) => Self::XgBoost { workers_per_node: gpus(role).max(1) },
                _ => Self::Plain,
            };
            asked.warn_if_set(&mut reader.problems, "has no effect except under torch and mpi");
            policy
        };
        for variable in reader.spec.get("trainer").get("env").items() {
            if policy.reserves(runtime::name(&variable)) {
                let message =
                    format!("{} is set by the runtime's policy", runtime::name(&variable));
                variable.get("name").refuse(&mut reader.problems, message);
            }
        }
        Some(policy)
    }

    fn reserves(&self, variable: &str) -> bool {
        let (prefix, names): (_, &[&str]) = match self {
            Self::Torch(_) => {
                ("PET_", &["NNODES", "NPROC_PER_NODE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"])
            }
            Self::XgBoost { .. } => {
                ("DMLC_", &["TRACKER_URI", "TRACKER_PORT", "TASK_ID", "NUM_WORKER"])
            }
            Self::Mpi { .. } => (
                "OMPI_MCA_",
                &[
                    "orte_default_hostfile",
                    "orte_keep_fqdn_hostnames",
                    "orte_set_default_slots",
                    "plm_rsh_args",
                ],
            ),
            Self::Plain | Self::Jax => return false,
        };
        variable.strip_prefix(prefix).is_some_and(|name| names.contains(&name))
    }

    pub fn configure(&self, pod: &mut Pod, context: PodContext, trainer: &str) {
        let PodContext { job, replica, .. } = context;
        let Some(role) = job.role(trainer) else { return };
        let (host, port, nodes) = (job.namespace_host(role.replica(0)), role.port, role.replicas);
        let variables = match self {
            Self::Plain => return,
            Self::Mpi { ssh, launcher_is_node } => {
                if replica.is(LAUNCHER) || replica.is(NODE) {
                    ssh.mount_keys(pod, job);
                }
                if replica.is(LAUNCHER) {
                    ssh.configure_launcher(pod, context, *launcher_is_node);
                }
                return;
            }
            Self::Torch(torch) => vec![
                ("PET_NNODES", nodes.to_string()),
                ("PET_NPROC_PER_NODE", torch.processes.clone()),
                ("PET_NODE_RANK", replica.index.to_string()),
                ("PET_MASTER_ADDR", host.clone()),
                ("PET_MASTER_PORT", port.to_string()),
            ],
            Self::Jax => vec![
                ("JAX_NUM_PROCESSES", nodes.to_string()),
                ("JAX_PROCESS_ID", replica.index.to_string()),
                ("JAX_COORDINATOR_ADDRESS", format!("{host}:{port}")),
            ],
            Self::XgBoost { workers_per_node } => vec![
                ("DMLC_TRACKER_URI", host.clone()),
                ("DMLC_TRACKER_PORT", port.to_string()),
                ("DMLC_TASK_ID", replica.index.to_string()),
                ("DMLC_NUM_WORKER", (u64::from(nodes) * u64::from(*workers_per_node)).to_string()),
            ],
        };
        let torch = if let Self::Torch(torch) = self { Some(torch) } else { None };
        let injected = torch.map_or(&[][..], |torch| &torch.injected);
        for mut container in pod.all_containers() {
            let is_main = replica.is(trainer) && container.0["name"] == NODE;
            if is_main
                || injected.iter().any(|it| replica.is(&it.0) && container.0["name"] == *it.1)
            {
                variables.iter().for_each(|(name, value)| container.env(name, value));
            }
            if !is_main {
                continue;
            }
            if !items(&container.0["ports"]).iter().any(|it| it["containerPort"] == port) {
                list(container.0, "ports").push(json!({"containerPort": port}));
            }
            if let Some(tune) = torch.and_then(|torch| torch.tune.as_ref()) {
                // It takes the address as an argument.
                container.unset_env("PET_MASTER_ADDR");
                container.unset_env("PET_MASTER_PORT");
                container.0["command"] = tune.words(&format!("{host}:{port}")).into();
            }
        }
    }

    pub fn extras(&self, job: &Job) -> Vec<Extra> {
        let Self::Mpi { ssh, launcher_is_node } = self else { return Vec::new() };
        let roles = [job.role(LAUNCHER).filter(|_| *launcher_is_node), job.role(NODE)];
        let replicas = roles.into_iter().flatten().flat_map(Role::replicas);
        ssh.extras(job, &Vec::from_iter(replicas.map(|it| job.namespace_host(it))), json!({}))
    }
}

fn injected(torch: &Field) -> Vec<(String, String)> {
    let mut injected = Vec::new();
    for target in torch.get("envInjection").get("targets").items() {
        let of_job = |name: Field| Some((target.get("jobName").string()?, name.string()?));
        injected.extend(target.get("containerNames").items().filter_map(of_job));
    }
    injected
}

/// With no GPU, `auto` would start a process for each of the node's CPUs, not the pod's.
fn torch_processes(asked: &Value, role: &Role) -> String {
    match asked.as_str() {
        None if asked.is_number() => asked.to_string(),
        Some("gpu") => "gpu".to_owned(),
        None | Some("auto") if gpus(role) > 0 => "auto".to_owned(),
        _ => amount(role, |resource| resource == "cpu").max(1).to_string(),
    }
}

fn gpus(role: &Role) -> u32 {
    // Some sharing plugins have resources such as `gpumem` and `gpu-core` beside the count.
    let exact = amount(role, |resource| resource.ends_with("/gpu"));
    if exact > 0 { exact } else { amount(role, |resource| resource.contains("gpu")) }
}

/// The main container's request of a resource, or else its limit, rounded up.
fn amount(role: &Role, is_wanted: impl Fn(&str) -> bool) -> u32 {
    let lists = ["requests", "limits"].map(|list| role.main()["resources"][list].as_object());
    let wanted = lists.into_iter().flatten().flatten().filter(|(name, _)| is_wanted(name));
    let mut amounts = wanted.filter_map(|(_, it)| Quantity::from_json(it).ok()).map(Quantity::ceil);
    amounts.find(|amount| *amount > 0).map_or(0, |amount| amount.try_into().unwrap_or(u32::MAX))
}
