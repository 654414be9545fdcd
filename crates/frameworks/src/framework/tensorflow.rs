//! TensorFlow: every pod learns the cluster and its own task from `TF_CONFIG`.

use serde_json::{Map, Value, json};

use super::{
    Adapter, MASTER, OnFailure, PodContext, Profile, Purpose, RoleProfile, UnknownRoles, WORKER,
};
use crate::extra::ExtraKind;
use crate::job::{Job, Replica, Role};
use crate::pod::Pod;
use crate::policy::CleanPodPolicy;
use crate::policy::RestartPolicy::{ExitCode, Never};
use crate::progress::Progress;
use crate::read::JobReader;

const CHIEF: &str = "Chief";
const PS: &str = "PS";
const EVALUATOR: &str = "Evaluator";

pub(super) static KUBEFLOW: Profile = Profile {
    roles: &[
        RoleProfile::new(PS, Never).purpose(Purpose::Serves),
        RoleProfile::new(CHIEF, Never),
        RoleProfile::new(MASTER, Never),
        RoleProfile::new(WORKER, Never),
        RoleProfile::new(EVALUATOR, Never).purpose(Purpose::Evaluates),
    ],
    any_case: true,
    unknown_roles: UnknownRoles::Run,
    ..Profile::kubeflow("tensorflow", "tfjob-port", 2222)
};

pub(super) static KUBEDL: Profile = Profile {
    roles: &[
        RoleProfile::new(PS, ExitCode).purpose(Purpose::Serves),
        RoleProfile::new(CHIEF, ExitCode).after(PS),
        RoleProfile::new(MASTER, ExitCode).after(PS),
        RoleProfile::new(WORKER, ExitCode).after(PS),
        RoleProfile::new(EVALUATOR, ExitCode).purpose(Purpose::Evaluates).after(PS),
    ],
    clean_pods: CleanPodPolicy::Running,
    // For TensorBoard.
    owned_kinds: &[ExtraKind::POD, ExtraKind::SERVICE, ExtraKind::INGRESS],
    ..Profile::kubedl("tensorflow", "tfjob-port", 2222)
};

#[derive(Debug)]
struct TensorFlow {
    kubedl: bool,
    all_workers: bool,
    dynamic_workers: bool,
}

pub(super) fn read(reader: &mut JobReader) -> Box<dyn Adapter> {
    let kubedl = reader.is_kubedl();
    let policy = reader.spec.get("successPolicy");
    let all_workers = policy.choice(&[("AllWorkers", ())], &mut reader.problems).is_some();
    let leaders = [CHIEF, MASTER].map(|name| reader.role(name).map(|role| role.path.clone()));
    match leaders {
        _ if kubedl => {}
        [Some(_), Some(master)] => {
            reader.problems.error(master, "a job has a Chief or a Master, not both");
        }
        [Some(_), _] | [_, Some(_)] if all_workers => {
            let message = "has no effect: the job ends with its Chief or Master";
            policy.warn(&mut reader.problems, message);
        }
        _ => {}
    }
    let dynamic_workers = reader.spec.get("enableDynamicWorker").flag() == Some(true);
    Box::new(TensorFlow { kubedl, all_workers, dynamic_workers })
}

/// Names no other worker, so that workers can come and go.
fn sparse_cluster(context: PodContext) -> Value {
    let replica = context.replica;
    let mut cluster = json!({"worker": {}, "ps": null});
    if replica.is(WORKER) {
        cluster["worker"][replica.index.to_string()] = context.full_address(replica).into();
    }
    if let Some(servers) = context.job.role(PS).filter(|_| replica.is(WORKER) || replica.is(PS)) {
        cluster["ps"] = context.addresses(servers);
    }
    cluster
}

impl Adapter for TensorFlow {
    fn configure(&self, pod: &mut Pod, context: PodContext) {
        if context.job.total_replicas() == 1 {
            return;
        }
        let task = context.task();
        let config = if self.dynamic_workers {
            json!({"cluster": sparse_cluster(context), "task": task})
        } else {
            let listed =
                |role: &&Role| role.replicas > 0 && !(self.kubedl && role.name == EVALUATOR);
            let roles = context.job.roles.iter().filter(listed);
            let cluster =
                Map::from_iter(roles.map(|it| (it.lower_name.clone(), context.addresses(it))));
            json!({"cluster": cluster, "task": task, "environment": "cloud"})
        };
        pod.main().env("TF_CONFIG", config);
    }

    fn is_running(&self, progress: &Progress) -> bool {
        progress.leading(&[CHIEF, MASTER, WORKER]).active > 0
    }

    fn has_succeeded(&self, progress: &Progress) -> bool {
        let workers = progress.of(WORKER);
        if progress.of(CHIEF).exists() || progress.of(MASTER).exists() {
            let needs_workers = self.kubedl && self.all_workers;
            progress.leading(&[CHIEF, MASTER]).all_succeeded()
                && (!needs_workers || workers.all_succeeded())
        } else if workers.exists() && !self.all_workers {
            workers.first_succeeded
        } else {
            progress.leading(&[WORKER]).all_succeeded()
        }
    }

    fn is_collective(&self, job: &Job) -> bool {
        job.role(PS).is_none() && !self.dynamic_workers
    }

    fn is_leader(&self, job: &Job, replica: Replica) -> bool {
        let leaderless = job.role(CHIEF).or(job.role(MASTER)).is_none();
        replica.is(CHIEF)
            || replica.is(MASTER)
            || (!self.kubedl && leaderless && replica.is_first(WORKER))
    }

    fn on_failure(&self, role: &Role) -> OnFailure {
        if self.dynamic_workers && role.name == WORKER && role.restart != ExitCode {
            OnFailure::RetryOrContinue
        } else {
            OnFailure::RetryOrFail
        }
    }
}
