//! JAX: equal workers, of which the first coordinates.

use super::{Adapter, PodContext, Profile, RoleProfile, WORKER};
use crate::job::Job;
use crate::pod::Pod;
use crate::policy::RestartPolicy::Never;
use crate::read::JobReader;

pub(super) static KUBEFLOW: Profile = Profile {
    roles: &[RoleProfile::new(WORKER, Never)],
    scalable: true,
    ..Profile::kubeflow("jax", "jaxjob-port", 6666)
};

#[derive(Debug)]
struct Jax;

pub(super) fn read(_: &mut JobReader) -> Box<dyn Adapter> {
    Box::new(Jax)
}

impl Adapter for Jax {
    fn configure(&self, pod: &mut Pod, PodContext { job, replica, .. }: PodContext) {
        pod.env("PYTHONUNBUFFERED", 1);
        // Scripts join the address and the port themselves.
        pod.env("COORDINATOR_ADDRESS", job.pod_name(replica.role.replica(0)));
        pod.env("COORDINATOR_PORT", replica.role.port);
        pod.env("NUM_PROCESSES", job.total_replicas());
        pod.env("PROCESS_ID", replica.index);
    }

    fn is_collective(&self, _: &Job) -> bool {
        true
    }
}
