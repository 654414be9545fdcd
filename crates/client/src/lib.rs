//! A client for Slipway.
//!
//! Jobs are Kubernetes objects: use [`kube::Api`] with the types in [`training`] to create, update,
//! patch, list, watch and delete them, and [`wait`] for their end. The other kinds are in
//! [`bento`], [`ray`], [`queue`] and [`notification`]. [`Server`] reads history and follows events.
//! [`run`] and [`launch`] make a job of a script and a snapshot of its folder.
//!
//! ```no_run
//! use slipway_client::kube::{Api, Client};
//! use slipway_client::training::kubeflow::PyTorchJob;
//!
//! # async fn example(job: PyTorchJob) -> Result<(), Box<dyn std::error::Error>> {
//! let jobs: Api<PyTorchJob> = Api::default_namespaced(Client::try_default().await?);
//! let created = jobs.create(&Default::default(), &job).await?;
//! let finished = slipway_client::wait(&jobs, &created).await?;
//! println!("{:?}", finished.status);
//! # Ok(())
//! # }
//! ```

#![deny(missing_docs)]

mod credentials;
mod error;
mod follow;
mod kinds;
pub mod launch;
mod server;
mod sse;
mod watch;

pub use credentials::Credentials;
pub use error::Error;
pub use follow::EventFilter;
pub use kinds::{bento, notification, queue, ray};
pub use kube;
pub use server::{JobFilter, LogFilter, Server};
pub use slipway_kinds::run;
pub use slipway_messages::cause::{Cause, CauseCategory};
pub use slipway_messages::event::{Event, EventData};
pub use slipway_messages::lineage::{BuildRun, Lineage, LineageStep, Predecessor};
pub use slipway_messages::nodes::{BadNode, FaultedJob, NodeFault, NodeState};
pub use slipway_messages::progress::Progress;
pub use slipway_messages::queues::{Queue, Usage, UsageQuery, Waiter};
pub use slipway_messages::replicas::{Replica, ReplicaState};
pub use slipway_messages::rest::{Job, Log, Page, PodCounts, Rights, Sort, Submitted};
pub use slipway_messages::stats;
pub use slipway_messages::time_split::TimeSplit;
pub use slipway_resources::failure::{Diagnosis, Failure};
pub use slipway_resources::lifecycle::{Attempt, EventName, Outcome, Phase, Transition};
pub use slipway_resources::quantity::Quantity;
pub use slipway_resources::queue::{BudgetStatus, Period, QueueState, QueueStatus, ResourceStatus};
pub use slipway_resources::status::{Condition, JobRecord, JobStatus, ReplicaStatus};
pub use slipway_resources::training;
pub use watch::{wait, watch};
