//! The driver of every reconciler, and the parts that it is made of: watch caches, work queues,
//! requests to the API server, Events and reports. Start at [`Reconciler`].

pub mod after;
mod api;
mod cache;
pub mod claim;
mod contents;
mod coverage;
mod devices;
mod driver;
mod events;
mod health;
mod inventory;
pub mod journal;
mod kueue;
mod managed_fields;
mod metrics;
mod namespaces;
mod object;
mod ownership;
pub mod pod_wait;
mod reporter;
mod rivals;
mod secret_rights;
mod set_aside;
pub mod slow_start;
pub mod training_runtime;
mod watch;
mod work_queue;

pub use api::{ApiError, DEFAULT_GRACE_SECONDS, Kube, Objects};
pub use cache::Cache;
pub use contents::Change;
pub use coverage::{Coverage, QueueView, unfinished_pods};
pub use devices::{ClaimRef, Claimed, DeviceChange, DeviceSnapshot, Devices};
pub use driver::{
    Backend, Controller, Driver, Manager, Pass, Plan, Reconciler, State, Suspension, Work,
    reconcile,
};
pub use events::{KubeEvent, Recorder};
pub use health::WatchState;
pub use inventory::publish_inventory;
pub use kueue::{Kueue, KueueWatch};
pub use metrics::Metrics;
pub use namespaces::Namespaces;
pub use object::{Key, Meta, Owner, RawObject, View};
pub use ownership::{ObserveOnly, keeps_our_status};
pub use reporter::Reporter;
pub use rivals::Rival;
pub use watch::{Watch, WatchStep};
pub use work_queue::WorkQueue;
