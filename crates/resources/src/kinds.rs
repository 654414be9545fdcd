//! The training kinds, and the names that their API groups give to things.

use std::fmt;

use kube::core::{ApiResource, GroupVersionKind};
use serde_json::Value;

use crate::training::mpi;

/// The MPI Operator's value for the operator label, whose key the Training Operator uses too.
pub const MPI_OPERATOR: &str = "mpi-operator";

/// The operator whose API a kind comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Group {
    /// The Training Operator.
    Kubeflow,
    KubeDl,
    /// Its one kind shares a CRD with the Training Operator's MPIJob.
    MpiOperator,
    Trainer,
}

impl Group {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Kubeflow | Self::MpiOperator => "kubeflow.org",
            Self::Trainer => "trainer.kubeflow.org",
            Self::KubeDl => "training.kubedl.io",
        }
    }

    pub const fn version(self) -> &'static str {
        match self {
            Self::Kubeflow => "v1",
            Self::KubeDl | Self::Trainer => "v1alpha1",
            Self::MpiOperator => "v2beta1",
        }
    }

    pub const fn api_version(self) -> &'static str {
        match self {
            Self::Kubeflow => "kubeflow.org/v1",
            Self::KubeDl => "training.kubedl.io/v1alpha1",
            Self::MpiOperator => "kubeflow.org/v2beta1",
            Self::Trainer => "trainer.kubeflow.org/v1alpha1",
        }
    }

    pub const fn labels(self) -> LabelKeys {
        match self {
            Self::Kubeflow => LabelKeys {
                operator: "training.kubeflow.org/operator-name",
                job_name: "training.kubeflow.org/job-name",
                replica_type: "training.kubeflow.org/replica-type",
                replica_index: "training.kubeflow.org/replica-index",
                job_role: Some("training.kubeflow.org/job-role"),
            },
            Self::KubeDl => LabelKeys {
                operator: "group-name",
                job_name: "job-name",
                replica_type: "replica-type",
                replica_index: "replica-index",
                job_role: Some("job-role"),
            },
            Self::MpiOperator => LabelKeys {
                replica_type: "training.kubeflow.org/job-role",
                // Upstream's label is shifted by one when the launcher is a worker too.
                replica_index: "slipway.dev/replica-index",
                job_role: None,
                ..Self::Kubeflow.labels()
            },
            Self::Trainer => LabelKeys {
                operator: "slipway.dev/operator-name",
                job_name: "jobset.sigs.k8s.io/jobset-name",
                replica_type: "jobset.sigs.k8s.io/replicatedjob-name",
                replica_index: "batch.kubernetes.io/job-completion-index",
                job_role: None,
            },
        }
    }
}

/// The keys of the labels on a job's pods and Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LabelKeys {
    /// Holds [`JobKind::operator_name`].
    pub operator: &'static str,
    pub job_name: &'static str,
    /// Holds the role in lower case.
    pub replica_type: &'static str,
    pub replica_index: &'static str,
    /// Holds `master`, on the leading pod only.
    pub job_role: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Framework {
    PyTorch,
    TensorFlow,
    Mpi,
    XgBoost,
    Jax,
    Paddle,
    Xdl,
    Mars,
    ElasticDl,
    /// The job's runtime names the framework.
    FromRuntime,
}

/// One training kind in one API group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobKind {
    pub group: Group,
    pub framework: Framework,
}

/// Every training kind. Where both groups have one, Kubeflow's comes first.
pub static JOB_KINDS: [JobKind; 15] = {
    use Framework::*;
    use Group::*;
    const fn kind(group: Group, framework: Framework) -> JobKind {
        JobKind { group, framework }
    }
    [
        kind(Kubeflow, PyTorch),
        kind(Kubeflow, TensorFlow),
        kind(Kubeflow, Mpi),
        kind(Kubeflow, XgBoost),
        kind(Kubeflow, Jax),
        kind(Kubeflow, Paddle),
        kind(KubeDl, PyTorch),
        kind(KubeDl, TensorFlow),
        kind(KubeDl, Mpi),
        kind(KubeDl, XgBoost),
        kind(KubeDl, Xdl),
        kind(KubeDl, Mars),
        kind(KubeDl, ElasticDl),
        kind(MpiOperator, Mpi),
        kind(Trainer, FromRuntime),
    ]
};

impl JobKind {
    pub fn find(api_version: &str, kind: &str) -> Option<&'static Self> {
        JOB_KINDS.iter().find(|known| known.api_version() == api_version && known.kind() == kind)
    }

    /// The kind that an object with this `spec` runs as. It is another only for an MPIJob that was
    /// created in the other version.
    pub fn as_created(&'static self, spec: &Value) -> &'static Self {
        let marked = mpi::marked_group(spec).filter(|_| self.shares_crd());
        marked.and_then(|group| Self::find(group.api_version(), self.kind())).unwrap_or(self)
    }

    /// Whether it is either version of Kubeflow's MPIJob.
    pub fn shares_crd(&self) -> bool {
        self.framework == Framework::Mpi && self.group != Group::KubeDl
    }

    /// The CRD's name, with the version where that is needed to tell two kinds apart.
    pub fn unique_name(&self) -> String {
        match self.group {
            Group::MpiOperator => {
                format!("{}.{}.{}", self.plural(), self.group.version(), self.group.name())
            }
            _ => self.to_string(),
        }
    }

    pub const fn kind(&self) -> &'static str {
        self.names().0
    }

    /// The field of `spec` that gives the job its roles.
    pub const fn replica_field(&self) -> &'static str {
        self.names().1
    }

    const fn names(&self) -> (&'static str, &'static str) {
        match self.framework {
            Framework::PyTorch => ("PyTorchJob", "pytorchReplicaSpecs"),
            Framework::TensorFlow => ("TFJob", "tfReplicaSpecs"),
            Framework::Mpi => ("MPIJob", "mpiReplicaSpecs"),
            Framework::XgBoost => ("XGBoostJob", "xgbReplicaSpecs"),
            Framework::Jax => ("JAXJob", "jaxReplicaSpecs"),
            Framework::Paddle => ("PaddleJob", "paddleReplicaSpecs"),
            Framework::Xdl => ("XDLJob", "xdlReplicaSpecs"),
            Framework::Mars => ("MarsJob", "marsReplicaSpecs"),
            Framework::ElasticDl => ("ElasticDLJob", "elasticdlReplicaSpecs"),
            Framework::FromRuntime => ("TrainJob", "runtimeRef"),
        }
    }

    pub const fn api_version(&self) -> &'static str {
        self.group.api_version()
    }

    pub fn singular(&self) -> String {
        self.kind().to_ascii_lowercase()
    }

    pub fn plural(&self) -> String {
        format!("{}s", self.singular())
    }

    pub fn api_resource(&self) -> ApiResource {
        let kind = GroupVersionKind::gvk(self.group.name(), self.group.version(), self.kind());
        ApiResource::from_gvk_with_plural(&kind, &self.plural())
    }

    pub const fn labels(&self) -> LabelKeys {
        self.group.labels()
    }

    /// A label selector for the replicas of the job with this name. It leaves out KubeDL's
    /// TensorBoard pod, which outlives the job.
    pub fn replica_selector(&self, name: &str) -> String {
        let LabelKeys { operator, job_name, replica_type, .. } = self.labels();
        format!("{operator},{job_name}={name},{replica_type}!=tensorboard")
    }

    /// The value of the [`LabelKeys::operator`] label. KubeDL's kinds all share one.
    pub fn operator_name(&self) -> String {
        match self.group {
            Group::Kubeflow | Group::Trainer => format!("{}-controller", self.singular()),
            Group::MpiOperator => MPI_OPERATOR.to_owned(),
            Group::KubeDl => self.group.name().to_owned(),
        }
    }
}

/// Shows the name of the kind's CRD, such as `pytorchjobs.kubeflow.org`.
impl fmt::Display for JobKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.plural(), self.group.name())
    }
}

/// In every container of a job of any kind: the job's UID.
pub const JOB_UID_VARIABLE: &str = "SLIPWAY_JOB_UID";

/// Annotations that users set on a job, for options that upstream's schemas have no field for.
pub mod annotation {
    /// `"true"` suspends a job. KubeDL's kinds have no field for it.
    pub const SUSPEND: &str = "slipway.dev/suspend";
    /// `job` restarts every replica when one must run again; `replica`, only that one.
    pub const RESTART_SCOPE: &str = "slipway.dev/restart-scope";
    /// How long a pod may stay past its grace period before it is replaced by force.
    pub const FORCE_REPLACE_AFTER: &str = "slipway.dev/force-replace-after";
    /// How long ordinary sidecars may outlive the main container.
    pub const SIDECAR_GRACE: &str = "slipway.dev/sidecar-grace";
    /// How long pods may go on after their job has ended.
    pub const FINISH_GRACE: &str = "slipway.dev/finish-grace";
    /// `"false"` starts PyTorch workers without waiting for the master's address to resolve.
    pub const WAIT_FOR_MASTER: &str = "slipway.dev/wait-for-master";
    /// `shared` gives the job one Service; `per-replica`, one for each pod.
    pub const NETWORK: &str = "slipway.dev/network";
    /// How long every replica may print nothing before the job counts as stalled.
    pub const STALL_TIMEOUT: &str = "slipway.dev/stall-timeout";
    /// `restart` restarts a stalled job whole; `report`, the default, only raises the event.
    pub const ON_STALL: &str = "slipway.dev/on-stall";
    /// On a pod: the nodes that it keeps off after hardware faults.
    pub const EXCLUDED_NODES: &str = "slipway.dev/excluded-nodes";
    /// All that users may set on a training job.
    pub const FOR_JOBS: &[&str] = &[
        crate::kueue::RESUME_ANNOTATION,
        crate::after::AFTER,
        crate::code::DIGEST,
        crate::code::PARTS,
        SUSPEND,
        RESTART_SCOPE,
        FORCE_REPLACE_AFTER,
        SIDECAR_GRACE,
        FINISH_GRACE,
        WAIT_FOR_MASTER,
        STALL_TIMEOUT,
        ON_STALL,
        NETWORK,
    ];

    /// Set by Slipway on each pod: the number of the attempt that the pod starts with.
    pub const ATTEMPT: &str = "slipway.dev/attempt";
    /// Set by Slipway on each pod, and read by kubectl: the name of the main container.
    pub const MAIN_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
}
