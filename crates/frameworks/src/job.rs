//! The job model: a valid manifest of any kind, with its defaults filled in.

use std::collections::BTreeMap;

use serde_json::Value;
use slipway_resources::demand;
use slipway_resources::json::items;
use slipway_resources::kinds::{Group, JobKind};
use slipway_resources::placement::Constraints;
use slipway_resources::problem::Path;
use slipway_resources::quantity::Quantity;

use crate::framework::{Adapter, OnFailure, PodContext, Profile, Purpose, RoleProfile};
use crate::kubedl::{self, cron::Cron};
use crate::network::Network;
use crate::options::Options;
use crate::policy::{RestartPolicy, RestartScope, RunPolicy};
use crate::progress::Progress;

#[derive(Debug)]
pub struct Job {
    pub kind: &'static JobKind,
    pub name: String,
    pub namespace: String,
    /// Empty for a manifest that has not been submitted.
    pub uid: String,
    /// In the order in which their pods are created.
    pub roles: Vec<Role>,
    pub policy: RunPolicy,
    pub network: Network,
    pub code: Option<Code>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) profile: &'static Profile,
    pub(crate) adapter: Box<dyn Adapter>,
    pub(crate) kubedl: kubedl::Features,
}

/// The snapshot of the code that a job runs.
#[derive(Clone, Debug)]
pub struct Code {
    pub digest: String,
    /// The names of its ConfigMaps, in order.
    pub parts: Vec<String>,
}

#[derive(Debug)]
pub struct Role {
    /// As status spells it, such as `Worker` or `PS`.
    pub name: String,
    /// As names and labels spell it.
    pub lower_name: String,
    pub replicas: u32,
    pub restart: RestartPolicy,
    /// The container whose exit decides the outcome of the role's pods.
    pub main_container: String,
    /// The roles that must be up, or done, before this one's pods start.
    pub after: Vec<Dependency>,
    pub purpose: Purpose,
    /// The port on which peers reach it.
    pub(crate) port: u16,
    pub(crate) template: Value,
    pub(crate) spot: Option<kubedl::spot::Spot>,
    pub(crate) profile: &'static RoleProfile,
    /// Where the manifest declares it.
    pub(crate) path: Path,
}

#[derive(Clone, Debug)]
pub struct Dependency {
    pub role: String,
    pub until: Awaited,
}

/// What every pod of a role must be. One that has finished is all of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Running,
    Ready,
    Complete,
}

/// One index of one role. It has at most one pod at a time.
#[derive(Clone, Copy, Debug)]
pub struct Replica<'a> {
    pub role: &'a Role,
    pub index: u32,
}

impl Role {
    pub fn replicas(&self) -> impl Iterator<Item = Replica<'_>> + Clone {
        (0..self.replicas).map(|index| self.replica(index))
    }

    pub fn replica(&self, index: u32) -> Replica<'_> {
        Replica { role: self, index }
    }

    /// Whether its pods all have one priority, which spot replicas do not.
    pub fn is_uniform(&self) -> bool {
        self.spot.is_none()
    }

    pub fn has_services(&self) -> bool {
        self.profile.service
    }

    /// The user's own pod spec, before anything is added to it.
    pub fn pod_spec(&self) -> &Value {
        &self.template["spec"]
    }

    pub fn constraints(&self) -> Constraints {
        Constraints::of(&self.template)
    }

    pub(crate) fn main(&self) -> &Value {
        let containers = items(&self.pod_spec()["containers"]);
        containers.iter().find(|c| c["name"] == *self.main_container).unwrap_or(&Value::Null)
    }
}

impl Replica<'_> {
    pub(crate) fn is(&self, role: &str) -> bool {
        self.role.name == role
    }

    pub(crate) fn is_first(&self, role: &str) -> bool {
        self.is(role) && self.index == 0
    }
}

impl Job {
    /// The role of that name, if it has any replicas.
    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name && role.replicas > 0)
    }

    pub fn replicas(&self) -> impl Iterator<Item = Replica<'_>> {
        self.roles.iter().flat_map(Role::replicas)
    }

    /// The framework's leader or launcher, or else the first replica.
    pub fn leader(&self) -> Option<Replica<'_>> {
        let mut firsts = self.roles.iter().filter_map(|role| role.replicas().next());
        let leads =
            |it: &Replica| self.adapter.is_leader(self, *it) || self.adapter.is_launcher(it.role);
        firsts.clone().find(leads).or_else(|| firsts.next())
    }

    pub fn total_replicas(&self) -> u32 {
        self.roles.iter().map(|role| role.replicas).sum()
    }

    /// The fewest of the role's replicas with which the job can work.
    pub fn min_replicas(&self, role: &Role) -> u32 {
        self.adapter.min_replicas(self, role)
    }

    /// Also the replica's short host name, which resolves in the job's pods.
    pub fn pod_name(&self, replica: Replica) -> String {
        let usual = || format!("{}-{}-{}", self.name, replica.role.lower_name, replica.index);
        self.adapter.pod_name(self, replica).unwrap_or_else(usual)
    }

    /// What the user's containers request, over all of the job's pods.
    pub fn requests(&self) -> BTreeMap<String, Quantity> {
        sum_requests(self.roles.iter().map(|role| (role, role.replicas)))
    }

    pub fn is_running(&self, progress: &Progress) -> bool {
        self.adapter.is_running(progress)
    }

    pub fn has_succeeded(&self, progress: &Progress) -> bool {
        self.adapter.has_succeeded(progress)
    }

    /// Whether every replica runs again when one of the job's ranks must.
    pub fn restarts_whole(&self) -> bool {
        let by_default = || self.adapter.is_collective(self);
        self.policy.restart_scope.map_or_else(by_default, |scope| scope == RestartScope::Job)
    }

    /// Whether the job restarts whole when one of the role's replicas must run again.
    pub fn is_rank(&self, role: &Role) -> bool {
        self.restarts_whole()
            && match role.purpose {
                Purpose::Trains | Purpose::Serves => true,
                Purpose::Evaluates => self.policy.restart_scope.is_some(),
                Purpose::Step => false,
            }
    }

    /// Whether the role runs `mpirun`, and so prints the output of the roles that serve it.
    pub fn is_launcher(&self, role: &Role) -> bool {
        self.adapter.is_launcher(role)
    }

    pub fn on_failure(&self, role: &Role) -> OnFailure {
        self.adapter.on_failure(role)
    }

    /// Whether other replicas start only once this one is ready.
    pub fn must_be_ready(&self, replica: Replica, options: &Options) -> bool {
        let mut dependencies = self.roles.iter().flat_map(|role| &role.after);
        dependencies.any(|it| it.until == Awaited::Ready && replica.is(&it.role))
            || (self.network != Network::Shared
                && self.adapter.is_awaited(PodContext { job: self, replica, options }))
    }

    /// Whether the `ExitCode` policy retries a replica that ended with this code and reason.
    pub fn is_retryable(&self, exit_code: Option<i32>, reason: &str) -> bool {
        let Some(code) = exit_code else { return true };
        match self.kind.group {
            Group::Kubeflow | Group::MpiOperator | Group::Trainer => code >= 128,
            Group::KubeDl => {
                matches!(code, 130 | 137 | 138 | 143)
                    || matches!(reason, "OOMKilled" | "Killed" | "Evicted")
            }
        }
    }

    pub fn cron(&self) -> Option<&Cron> {
        self.kubedl.cron.as_ref()
    }

    /// Details that are recorded in history but not in the status.
    pub fn details(&self) -> BTreeMap<String, String> {
        self.kubedl.tenancy.clone()
    }

    /// The replica's host name with its namespace.
    pub(crate) fn full_host(&self, replica: Replica, options: &Options) -> String {
        let host = format!("{}.{}.svc", self.namespace_host(replica), self.namespace);
        match &options.cluster_domain {
            Some(domain) => format!("{host}.{domain}"),
            None => host,
        }
    }

    /// The port that the replica binds, which on the host's network is not the one peers dial.
    pub(crate) fn own_port(&self, replica: Replica) -> u16 {
        self.host_port(replica).unwrap_or(replica.role.port)
    }

    pub(crate) fn is_kubedl(&self) -> bool {
        self.kind.group == Group::KubeDl
    }
}

/// The total requests of the given number of pods of each role.
pub(crate) fn sum_requests<'a>(
    pods: impl IntoIterator<Item = (&'a Role, u32)>,
) -> BTreeMap<String, Quantity> {
    let mut sum = BTreeMap::<String, Quantity>::new();
    for (role, count) in pods.into_iter().filter(|(_, count)| *count > 0) {
        for (resource, each) in demand::of_pod(role.pod_spec()).requests {
            *sum.entry(resource).or_default() += each.checked_mul(count).unwrap_or(each);
        }
    }
    sum
}
