//! The verbs for jobs in the cluster. They call Kubernetes directly.

pub mod change;
pub mod describe;
pub mod exec;
mod last_lines;
pub mod list;
pub mod logs;
mod pods;
pub mod submit;
pub mod wait;
