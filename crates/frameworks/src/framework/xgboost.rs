//! XGBoost and LightGBM: the master runs the tracker that the workers join.

use super::{Adapter, MASTER, PodContext, Profile, RoleProfile, WORKER};
use crate::job::Job;
use crate::pod::Pod;
use crate::policy::RestartPolicy::Never;
use crate::read::JobReader;

pub(super) static KUBEFLOW: Profile = Profile {
    roles: &[RoleProfile::new(MASTER, Never), RoleProfile::new(WORKER, Never)],
    ..Profile::kubeflow("xgboost", "xgboostjob-port", 9999)
};

pub(super) static KUBEDL: Profile = Profile {
    roles: &[RoleProfile::new(MASTER, Never), RoleProfile::new(WORKER, Never).after(MASTER)],
    time_to_live_seconds: Some(100),
    ..Profile::kubedl("xgboostjob", "xgboostjob-port", 9999)
};

#[derive(Debug)]
struct XgBoost;

pub(super) fn read(reader: &mut JobReader) -> Box<dyn Adapter> {
    reader.require_role(MASTER);
    if !reader.is_kubedl() {
        reader.at_most_one(MASTER);
    }
    Box::new(XgBoost)
}

impl Adapter for XgBoost {
    fn configure(&self, pod: &mut Pod, context: PodContext) {
        let job = context.job;
        let Some(master) = job.role(MASTER) else { return };
        pod.env("PYTHONUNBUFFERED", 1);
        pod.env("MASTER_ADDR", job.pod_name(master.replica(0)));
        pod.env("MASTER_PORT", context.port_of(master.replica(0)));
        pod.env("WORLD_SIZE", job.total_replicas());
        pod.env("RANK", context.rank());
        if let Some(workers) = job.role(WORKER).filter(|_| !job.is_kubedl()) {
            let hosts: Vec<String> =
                workers.replicas().map(|worker| job.pod_name(worker)).collect();
            pod.env("WORKER_PORT", workers.port);
            pod.env("WORKER_ADDRS", hosts.join(","));
        }
    }

    fn is_collective(&self, _: &Job) -> bool {
        true
    }
}
