//! XDL: tasks find each other through ZooKeeper, and the job succeeds once enough workers have.

use serde_json::{Map, Value, json};

use super::{Adapter, PodContext, Profile, Purpose, RoleProfile, WORKER};
use crate::job::{Job, Replica};
use crate::pod::{Pod, list};
use crate::policy::CleanPodPolicy;
use crate::policy::RestartPolicy::Never;
use crate::progress::Progress;
use crate::read::JobReader;

const EXTEND_ROLE: &str = "ExtendRole";

pub(super) static KUBEDL: Profile = Profile {
    roles: &[
        RoleProfile::new("PS", Never).purpose(Purpose::Serves),
        RoleProfile::new("Scheduler", Never).purpose(Purpose::Serves),
        RoleProfile::new(WORKER, Never),
        RoleProfile::new(EXTEND_ROLE, Never),
    ],
    clean_pods: CleanPodPolicy::Running,
    backoff_limit: Some(20),
    ..Profile::kubedl("xdl", "xdljob-port", 2222)
};

/// How many workers must succeed.
#[derive(Debug)]
enum Xdl {
    Percent(u32),
    Count(u32),
}

pub(super) fn read(reader: &mut JobReader) -> Box<dyn Adapter> {
    let rate = reader.spec.get("minFinishWorkRate");
    let count = reader.spec.get("minFinishWorkNum");
    let problems = &mut reader.problems;
    let percent = rate.count(problems);
    if percent.is_some_and(|percent| percent > 100) {
        rate.refuse(problems, "is a percentage, so it cannot pass 100");
    } else if percent.is_some() {
        count.warn_if_set(problems, "has no effect beside minFinishWorkRate");
    }
    let needed = percent.map(Xdl::Percent).or(count.count(problems).map(Xdl::Count));
    Box::new(needed.unwrap_or(Xdl::Percent(90)))
}

impl Adapter for Xdl {
    fn configure(&self, pod: &mut Pod, context: PodContext) {
        let PodContext { job, replica, .. } = context;
        for container in pod.containers() {
            // Each job gets a ZooKeeper path of its own.
            for variable in list(container.0, "env").iter_mut().filter(|v| v["name"] == "ZK_ADDR") {
                if let Some(address) = variable["value"].as_str() {
                    variable["value"] =
                        json!(format!("{}/{}", address.trim_end_matches('/'), job.uid));
                }
            }
        }
        pod.env("TASK_NAME", &replica.role.lower_name);
        pod.env("TASK_INDEX", replica.index);
        let cluster = job.roles.iter().map(|role| {
            let address = |peer| format!("{}:{}", job.pod_name(peer), context.port_of(peer));
            (role.lower_name.clone(), role.replicas().map(address).collect())
        });
        let cluster: Map<String, Value> = cluster.collect();
        pod.main().env("XDL_CONFIG", json!({"cluster": cluster, "task": context.task()}));
    }

    fn is_leader(&self, _: &Job, _: Replica) -> bool {
        false
    }

    fn is_running(&self, progress: &Progress) -> bool {
        progress.total().active > 0
    }

    fn has_succeeded(&self, progress: &Progress) -> bool {
        let workers = progress.of(WORKER);
        let extended = progress.of(EXTEND_ROLE);
        let replicas = workers.replicas + extended.replicas;
        if replicas == 0 {
            return progress.total().all_succeeded();
        }
        let needed = match *self {
            Self::Percent(percent) => (replicas * percent).div_ceil(100),
            Self::Count(count) => count,
        };
        workers.succeeded + extended.succeeded >= needed.clamp(1, replicas)
    }
}
