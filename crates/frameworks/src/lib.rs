//! The one job model that all training kinds convert to, and the objects that a job gets.
//!
//! [`check`] reads and validates a manifest; the webhook, the reconciler and the CLI all call it.
//! A module under `framework` supplies only what differs between frameworks. Nothing does I/O.

mod extra;
mod framework;
mod gang;
mod job;
mod kubedl;
mod network;
mod options;
mod pod;
mod policy;
mod progress;
mod read;
mod render;

pub use extra::{Extra, ExtraKind, JobState, Ownership, Stage, label};
pub use framework::trainer;
pub use framework::{OnFailure, Purpose};
pub use job::{Awaited, Code, Dependency, Job, Replica, Role};
pub use kubedl::cron::{CRON_NAME_LABEL, Concurrency, Cron};
pub use kubedl::redacted;
pub use network::Network;
pub use options::Options;
pub use policy::{CleanPodPolicy, RestartPolicy, RunPolicy};
pub use progress::{Progress, RoleProgress};
pub use read::{Checked, check, check_update, check_with};
pub use render::Launch;
