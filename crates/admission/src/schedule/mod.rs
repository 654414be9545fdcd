//! The scheduler: admission order, preemption and estimated starts, as pure functions of one pool.
//!
//! Throughout, `queue_id` indexes [`Pool::queues`] and `dim` indexes [`Pool::dimensions`].

mod cycle;
mod forecast;
mod pool;
mod preemption;
mod usage;
mod waitlist;

pub use cycle::{Admission, Preemption, decide};
pub use forecast::forecast;
pub use pool::{
    AdmittedJob, Need, Pool, QueueSnapshot, QuotaRequest, SortKey, Stopping, Uid, WaitingJob,
};
pub use usage::Usage;
