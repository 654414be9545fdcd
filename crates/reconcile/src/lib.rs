//! What every reconciler needs around its pure plan.
//!
//! A [`Cache`] follows a watch and wakes keys in a [`WorkQueue`]. The handler plans, applies the plan
//! through [`Kube`], and hands the result to the [`Reporter`].

mod api;
mod cache;
pub mod claim;
mod contents;
mod coverage;
mod events;
pub mod journal;
mod managed_fields;
mod metrics;
mod namespaces;
mod object;
mod ownership;
mod plan;
pub mod pod_wait;
mod reporter;
mod rivals;
mod roll_call;
mod secret_rights;
mod set_aside;
pub mod slow_start;
mod watch;
mod work_queue;

pub use api::{ApiError, DEFAULT_GRACE_SECONDS, Kube, Objects};
pub use cache::{Cache, WatchState};
pub use contents::Change;
pub use coverage::{Coverage, QueueView, unfinished_pods};
pub use events::{KubeEvent, Recorder};
pub use metrics::Metrics;
pub use namespaces::Namespaces;
pub use object::{Key, Meta, Owner, RawObject, View};
pub use ownership::{ObserveOnly, Ownership, OwnershipChecks, keeps_our_status};
pub use plan::Plan;
pub use reporter::{Announcement, Reporter};
pub use rivals::Rival;
pub use roll_call::call_roll;
pub use work_queue::WorkQueue;
