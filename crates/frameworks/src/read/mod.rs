//! Converts a manifest to a [`Job`], and collects all of its problems.

mod code;
mod field;
mod limits;
mod policy;
mod roles;
mod warnings;

use serde_json::Value;
use slipway_resources::kinds::{Group, JobKind};
use slipway_resources::problem::Problems;
use slipway_resources::schema;

pub(crate) use field::Field;
pub(crate) use limits::is_host_name;
pub(crate) use policy::boolean;
pub(crate) use roles::{MAX_CONTAINERS, MAX_ROLES};

use crate::framework::{self, Profile, trainer};
use crate::job::{Job, Role};
use crate::kubedl;
use crate::network::Network;
use crate::options::Options;
use crate::policy::RunPolicy;

pub struct Checked {
    /// Present if none of the problems is an error, unless it is a TrainJob with no runtime attached.
    pub job: Option<Job>,
    /// As much as could be read, so that even a refused job keeps its time to live.
    pub policy: RunPolicy,
    pub problems: Problems,
}

/// The state of reading one manifest.
pub(crate) struct JobReader<'a> {
    pub kind: &'static JobKind,
    pub profile: &'static Profile,
    pub spec: Field<'a>,
    pub annotations: Field<'a>,
    pub roles: Vec<Role>,
    pub problems: Problems,
}

impl JobReader<'_> {
    pub fn is_kubedl(&self) -> bool {
        self.kind.group == Group::KubeDl
    }

    /// The role of that name, if it has any replicas.
    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name && role.replicas > 0)
    }

    /// Refuses the job unless it has the role.
    pub fn require_role(&mut self, name: &str) {
        let roles = self.spec.get(self.kind.replica_field());
        if roles.is_set() && self.role(name).is_none() {
            roles.refuse(&mut self.problems, format!("needs a {name} with one replica"));
        }
    }

    /// Refuses the job if the role has more than one replica.
    pub fn at_most_one(&mut self, name: &str) {
        if let Some(role) = self.roles.iter().find(|r| r.name == name && r.replicas > 1) {
            let message = format!("a job has one {name}, not {}", role.replicas);
            self.problems.error(role.path.field("replicas"), message);
        }
    }
}

/// Reads a job as an operator with the default settings would.
pub fn check(kind: &'static JobKind, object: &Value) -> Checked {
    check_with(kind, object, &Options::default())
}

/// Reads a job, reporting all of its problems at once.
pub fn check_with(kind: &'static JobKind, object: &Value, options: &Options) -> Checked {
    let root = Field::root(object);
    let (profile, read_adapter) = framework::find(kind);
    let metadata = root.get("metadata");
    let mut reader = JobReader {
        kind,
        profile,
        spec: root.get("spec"),
        annotations: metadata.get("annotations"),
        roles: Vec::new(),
        problems: Problems::default(),
    };
    let mut policy = policy::read(&mut reader, options);
    if !limits::fits(&root, &mut reader.problems) {
        return Checked { job: None, policy, problems: reader.problems };
    }
    let mut problems = framework::mpi::fields_of_other_version(kind, &reader.spec);
    problems.merge(schema::check(kind, object));
    slipway_resources::after::check(object, &mut problems);
    let adapter = match read_adapter {
        Some(read) => {
            roles::read(&mut reader);
            Some(read(&mut reader))
        }
        // Parts of a TrainJob are merged into its runtime, so they must be of the right types.
        None if problems.has_errors() => None,
        None => trainer::read(&mut reader, &root, &mut policy),
    };
    let kubedl = kubedl::read(&mut reader);
    let network = Network::read(&mut reader, kubedl.host_network, options);

    let JobReader { roles, annotations, problems: found, .. } = reader;
    problems.merge(found);
    let code = code::read(&annotations, &mut problems);
    let Some(adapter) = adapter else { return Checked { job: None, policy, problems } };
    let annotations = annotations.entries().filter_map(|(k, v)| Some((k.to_owned(), v.string()?)));
    let job = Job {
        kind,
        name: limits::name(&metadata),
        namespace: metadata.get("namespace").text().unwrap_or("default").to_owned(),
        uid: metadata.get("uid").string().unwrap_or_default(),
        roles,
        policy: policy.clone(),
        network,
        code,
        annotations: annotations.collect(),
        profile,
        adapter,
        kubedl,
    };
    limits::check(&job, &root, options, &mut problems);
    if !problems.has_errors() {
        warnings::check(&job, &root, options, &mut problems);
    }
    Checked { job: (!problems.has_errors()).then_some(job), policy, problems }
}

/// Refuses changes to immutable fields.
pub fn check_update(kind: &JobKind, old: &Value, new: &Value) -> Problems {
    let mut problems = Problems::default();
    code::check_update(old, new, &mut problems);
    if kind.group == Group::Trainer {
        trainer::check_update(old, new, &mut problems);
    } else if kind.group != Group::KubeDl {
        for path in [&["managedBy"][..], &["schedulingPolicy", "queue"]] {
            let [old, new] = [old, new].map(|object| {
                let policy = Field::root(object).get("spec").get("runPolicy");
                path.iter().fold(policy, |field, name| field.get(name))
            });
            if old.text() != new.text() {
                new.refuse(&mut problems, "cannot be changed once the job exists");
            }
        }
    }
    problems
}
