//! ElasticDL: one master, which makes its own workers.

use super::{Adapter, MASTER, PodContext, Profile, RoleProfile};
use crate::job::{Job, Replica};
use crate::pod::Pod;
use crate::policy::RestartPolicy::Never;
use crate::read::JobReader;

pub(super) static KUBEDL: Profile = Profile {
    roles: &[RoleProfile::new(MASTER, Never).without_service()],
    any_case: false,
    ..Profile::kubedl("elasticdl", "elasticdl-port", 11111)
};

#[derive(Debug)]
struct ElasticDl;

pub(super) fn read(reader: &mut JobReader) -> Box<dyn Adapter> {
    reader.require_role(MASTER);
    reader.at_most_one(MASTER);
    Box::new(ElasticDl)
}

impl Adapter for ElasticDl {
    fn configure(&self, _: &mut Pod, _: PodContext) {}

    /// The master looks itself up by this name.
    fn pod_name(&self, job: &Job, _: Replica) -> Option<String> {
        Some(format!("elasticdl-{}-master", job.name))
    }
}
