//! ElasticDL: one master, which makes its own workers.

use super::{Adapter, MASTER, Place, Profile, RoleProfile};
use crate::job::{Job, Replica};
use crate::pod::Pod;
use crate::policy::RestartPolicy::Never;
use crate::read::Reading;

pub(super) static KUBEDL: Profile = Profile {
    roles: &[RoleProfile::new(MASTER, Never).unaddressed()],
    any_case: false,
    ..Profile::kubedl("elasticdl", "elasticdl-port", 11111)
};

#[derive(Debug)]
struct ElasticDl;

pub(super) fn read(reading: &mut Reading) -> Box<dyn Adapter> {
    reading.require_role(MASTER);
    reading.at_most_one(MASTER);
    Box::new(ElasticDl)
}

impl Adapter for ElasticDl {
    fn configure(&self, _: &mut Pod, _: Place) {}

    /// The master looks itself up by this name.
    fn pod_name(&self, job: &Job, _: Replica) -> Option<String> {
        Some(format!("elasticdl-{}-master", job.name))
    }
}
