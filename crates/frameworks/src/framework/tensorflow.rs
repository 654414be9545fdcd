//! TensorFlow: every pod learns the cluster and its own task from `TF_CONFIG`.

use serde_json::{Map, Value, json};

use super::{
    Adapter, MASTER, OnFailure, Place, Profile, Purpose, RoleProfile, UnknownRoles, WORKER,
};
use crate::extra::ExtraKind;
use crate::job::{Job, Replica, Role};
use crate::pod::Pod;
use crate::policy::CleanPodPolicy;
use crate::policy::RestartPolicy::{ExitCode, Never};
use crate::progress::Progress;
use crate::read::Reading;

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

pub(super) fn read(reading: &mut Reading) -> Box<dyn Adapter> {
    let kubedl = reading.is_kubedl();
    let policy = reading.spec.get("successPolicy");
    let all_workers = policy.choice(&[("AllWorkers", ())], &mut reading.problems).is_some();
    let leaders = [CHIEF, MASTER].map(|name| reading.role(name).map(|role| role.path.clone()));
    match leaders {
        _ if kubedl => {}
        [Some(_), Some(master)] => {
            reading.problems.error(master, "a job has a Chief or a Master, not both");
        }
        [Some(_), _] | [_, Some(_)] if all_workers => {
            let message = "has no effect: the job ends with its Chief or Master";
            policy.warn(&mut reading.problems, message);
        }
        _ => {}
    }
    let dynamic_workers = reading.spec.get("enableDynamicWorker").flag() == Some(true);
    Box::new(TensorFlow { kubedl, all_workers, dynamic_workers })
}

impl TensorFlow {
    fn cluster(&self, place: Place) -> Map<String, Value> {
        let listed = |role: &&Role| role.replicas > 0 && !(self.kubedl && role.name == EVALUATOR);
        let roles = place.job.roles.iter().filter(listed);
        roles.map(|role| (role.lower_name.clone(), addresses(role, place))).collect()
    }
}

/// Names no other worker, so that workers can come and go.
fn sparse_cluster(place: Place) -> Value {
    let replica = place.replica;
    let mut cluster = json!({"worker": {}, "ps": null});
    if replica.is(WORKER) {
        cluster["worker"][replica.index.to_string()] = place.full_address(replica).into();
    }
    if let Some(servers) = place.job.role(PS).filter(|_| replica.is(WORKER) || replica.is(PS)) {
        cluster["ps"] = addresses(servers, place);
    }
    cluster
}

fn addresses(role: &Role, place: Place) -> Value {
    role.replicas().map(|peer| place.full_address(peer)).collect()
}

impl Adapter for TensorFlow {
    fn configure(&self, pod: &mut Pod, place: Place) {
        if place.job.total_replicas() == 1 {
            return;
        }
        let task = json!({"type": place.replica.role.lower_name, "index": place.replica.index});
        let config = if self.dynamic_workers {
            json!({"cluster": sparse_cluster(place), "task": task})
        } else {
            json!({"cluster": self.cluster(place), "task": task, "environment": "cloud"})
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

    fn leads(&self, job: &Job, replica: Replica) -> bool {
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
