//! Follows the pods that count against a quota, and holds work that Slipway does not run.
//!
//! The [`Tracker`] says which pods count, and whose they are.

mod ancestry;
mod follow;
mod owners;
mod pod;
mod tracker;

pub use self::ancestry::Ancestry;
pub use self::follow::{PodEvent, Resume};
pub use self::pod::{Ending, PodView};
pub use self::tracker::{TrackedPod, Tracker};

type Labels = std::collections::BTreeMap<String, String>;
