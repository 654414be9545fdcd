//! One engine for every kind of training job, with a controller and a Lease for each kind.
//!
//! Each pass goes through three modules: `observe` holds what the watches keep, `plan` is a pure
//! function of that and the time, and `apply` carries the plan out.

mod apply;
mod engine;
mod exit_logs;
mod heads;
mod log_reads;
mod memory;
mod observe;
mod observe_only;
mod orphans;
mod plan;
mod read_budget;
mod reconciler;
mod redraws;
mod report;
mod runtimes;
mod service;
mod settings;
mod share;
mod snapshots;
mod tail_reader;
mod tails;
mod unlabeled;

pub use service::run;
pub use settings::{Rules, Settings};
