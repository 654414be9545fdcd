//! PaddlePaddle: collective training among workers, or parameter servers as masters.

use super::{Adapter, MASTER, PodContext, Profile, RoleProfile, WORKER};
use crate::job::{Job, Role};
use crate::pod::Pod;
use crate::policy::RestartPolicy::OnFailure;
use crate::read::JobReader;

pub(super) static KUBEFLOW: Profile = Profile {
    roles: &[RoleProfile::new(MASTER, OnFailure), RoleProfile::new(WORKER, OnFailure)],
    scalable: true,
    ..Profile::kubeflow("paddle", "master", 36543)
};

#[derive(Debug)]
struct Paddle;

pub(super) fn read(reader: &mut JobReader) -> Box<dyn Adapter> {
    let message = "has no effect on a PaddleJob, as in the Training Operator";
    reader.spec.get("elasticPolicy").warn_if_set(&mut reader.problems, message);
    Box::new(Paddle)
}

fn leading_role(job: &Job) -> Option<&Role> {
    job.role(MASTER).or(job.role(WORKER))
}

impl Adapter for Paddle {
    fn configure(&self, pod: &mut Pod, PodContext { job, replica, .. }: PodContext) {
        let Some(leader) = leading_role(job) else { return };
        pod.env("PYTHONUNBUFFERED", 1);
        pod.env("PADDLE_JOB_ID", &job.name);
        pod.env("PADDLE_NNODES", job.total_replicas());
        let host = if replica.is_first(&leader.name) {
            // Paddle's launcher acts as master only if the address is one of its own.
            pod.containers().for_each(|mut c| c.env_from_field("POD_IP_DUMMY", "status.podIP"));
            "$(POD_IP_DUMMY)".to_owned()
        } else {
            job.pod_name(leader.replica(0))
        };
        pod.env("PADDLE_MASTER", format!("{host}:{}", leader.port));
        if leader.name == MASTER {
            pod.env(if replica.is(MASTER) { "PADDLE_SERVER_NUM" } else { "PADDLE_TRAINER_NUM" }, 1);
        }
    }

    fn is_collective(&self, job: &Job) -> bool {
        job.role(MASTER).is_none()
    }
}
