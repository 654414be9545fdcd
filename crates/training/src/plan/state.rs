//! The states of a job, which decide the steps that a plan takes.

use slipway_resources::lifecycle::Phase;

use super::snapshot::Snapshot;

/// Derived from the record and the pods, and never stored. The first that applies is the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// It has succeeded or failed, and its clean-up policy applies.
    Finished,
    /// Its framework's success rule is met. It succeeds once its sidecars have had time to finish.
    Completing,
    /// It is suspended or queued, and may have no pods.
    Held,
    /// Its pods are being stopped, and none is created until the last has gone.
    Draining,
    /// Its first full set of pods is being created. If one is refused, the others are deleted.
    Launching,
    /// Every pod has existed at once. A missing one is replaced by itself.
    Launched,
}

impl State {
    pub fn of(job: &Snapshot) -> Self {
        let record = job.record();
        match record.phase {
            phase if phase.is_finished() => Self::Finished,
            _ if job.has_succeeded() => Self::Completing,
            Phase::Suspended | Phase::Queued => Self::Held,
            _ if record.draining => Self::Draining,
            _ if !record.launched && job.missing_replicas().next().is_some() => Self::Launching,
            _ => Self::Launched,
        }
    }
}
