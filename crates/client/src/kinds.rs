//! The kinds other than training jobs, each for use with [`kube::Api`].

/// Image builds, and the images that they make.
pub mod bento {
    pub use slipway_resources::bento::{
        Bento, BentoContext, BentoRequest, BentoRequestSpec, BentoRequestStatus, BentoSpec,
        BentoStatus, BuildRecord, Contents, Endpoints, ExtraPodMetadata, ExtraPodSpec, Model, Open,
        Runner, SecretName,
    };
}

/// Posting events to a URL.
pub mod notification {
    pub use slipway_resources::notification::{
        Format, Notification, NotificationSpec, NotificationStatus, SecretKey,
    };
}

/// Quotas and budgets.
pub mod queue {
    pub use slipway_resources::queue::{
        Budget, Flavor, Limits, Placement, Preemption, Queue, QueueSpec,
    };
}

/// Ray services, clusters and jobs.
pub mod ray {
    pub use slipway_resources::ray::{
        ApplicationStatus, AuthOptions, AutoscalerOptions, ClusterUpgradeStrategy,
        DeletionCondition, DeletionPolicy, DeletionRule, DeletionStrategy, DeploymentStatus,
        GcsFaultToleranceOptions, HeadGroupSpec, HeadInfo, IngressOptions, RayCluster,
        RayClusterSpec, RayClusterStatus, RayJob, RayJobInfo, RayJobRecord, RayJobSpec,
        RayJobStatus, RayRecord as ServiceRecord, RayService, RayServiceSpec, RayServiceStatus,
        RedisCredential, ScaleStrategy, ServiceUpgradeStrategy, ServingStatus, SubmitterConfig,
        WorkerGroupSpec,
    };
}
