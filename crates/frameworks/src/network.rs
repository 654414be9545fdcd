//! How a job's pods find each other: through a Service each, or through one for them all.

use serde_json::{Value, json};
use slipway_resources::kinds::{Framework, Group, annotation};

use crate::job::{Job, Replica};
use crate::options::Options;
use crate::pod::{Pod, list};
use crate::read::JobReader;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Network {
    /// A headless Service for each replica, as upstream has
    #[default]
    PerReplica,
    /// One headless Service for the job
    Shared,
}

impl Network {
    /// If the job cannot use a shared Service, asking for one is an error and the default is
    /// ignored.
    pub(crate) fn read(reader: &mut JobReader, host_network: bool, options: &Options) -> Self {
        let field = reader.annotations.get(annotation::NETWORK);
        let choices = [("per-replica", Self::PerReplica), ("shared", Self::Shared)];
        let asked = field.choice(&choices, &mut reader.problems);
        if matches!(reader.kind.group, Group::MpiOperator | Group::Trainer) {
            if asked == Some(Self::PerReplica) {
                field.refuse(&mut reader.problems, "must be shared: this kind has one Service");
            }
            return Self::Shared;
        }
        let Some(sharing_blocker) = sharing_blocker(reader, host_network) else {
            return asked.unwrap_or(options.network);
        };
        if asked == Some(Self::Shared) {
            field.refuse(&mut reader.problems, format!("cannot be shared: {sharing_blocker}"));
        }
        Self::PerReplica
    }

    /// The name of a job's shared Service. It is shorter than any pod's, so it always fits.
    pub fn shared_name(job: &str) -> String {
        format!("{job}-net")
    }
}

fn sharing_blocker(reader: &JobReader, host_network: bool) -> Option<&'static str> {
    let sets_hostname =
        |spec: &Value| spec["hostname"].is_string() || spec["subdomain"].is_string();
    match reader.kind.framework {
        Framework::Mpi => Some("an MPI launcher reaches its workers by other means"),
        Framework::Mars | Framework::ElasticDl => Some("others dial this kind's own Services"),
        _ if host_network => Some("on the host's network, each replica's Service maps its port"),
        _ if reader.roles.iter().any(|role| sets_hostname(role.pod_spec())) => {
            Some("a pod template sets its own hostname or subdomain")
        }
        _ => None,
    }
}

impl Job {
    /// Takes the network of the job's pods, since a changed setting must not take away their names.
    pub fn keep_network(&mut self, of_pods: Network) {
        if self.adapter.subdomain(self).is_none() {
            self.network = of_pods;
        }
    }

    fn shared_name(&self) -> String {
        self.adapter.subdomain(self).map_or_else(|| Network::shared_name(&self.name), str::to_owned)
    }

    /// The name of the Service through which the replica is reached.
    pub fn service_name(&self, replica: Replica) -> String {
        match self.network {
            Network::PerReplica => self.pod_name(replica),
            Network::Shared => self.shared_name(),
        }
    }

    /// The replica's host name, which resolves anywhere in the job's namespace.
    pub(crate) fn namespace_host(&self, replica: Replica) -> String {
        match self.network {
            Network::PerReplica => self.pod_name(replica),
            Network::Shared => format!("{}.{}", self.pod_name(replica), self.service_name(replica)),
        }
    }

    /// Gives the pod a DNS record, and a search path on which its peers' short names resolve.
    pub(crate) fn join_network(&self, pod: &mut Pod, replica: Replica, options: &Options) {
        if self.network == Network::Shared {
            let name = self.service_name(replica);
            let zone = options.cluster_domain.as_deref();
            let path = format!("{name}.{}.svc.{}", self.namespace, zone.unwrap_or("cluster.local"));
            list(&mut pod.spec()["dnsConfig"], "searches").push(path.into());
            pod.spec()["hostname"] = self.pod_name(replica).into();
            pod.spec()["subdomain"] = name.into();
            if self.adapter.subdomain(self).is_some() && pod.spec()["hostNetwork"] == true {
                pod.spec()["dnsPolicy"] = "ClusterFirstWithHostNet".into();
            }
        }
    }

    pub(crate) fn shared_service(&self) -> Value {
        let keys = self.kind.labels();
        let labels = json!({keys.operator: self.kind.operator_name(), keys.job_name: self.name});
        let mut service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"labels": labels},
            "spec": {"selector": labels, "clusterIP": "None", "publishNotReadyAddresses": true},
        });
        self.set_owned_metadata(&mut service["metadata"], &self.shared_name());
        service
    }
}
