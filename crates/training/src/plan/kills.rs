//! When to read the Events in which a kubelet reports that it killed a container.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::Action;
use super::effects::Effects;
use super::snapshot::{ReplicaPod, Snapshot};
use crate::memory::KillCheck;
use crate::observe::{KillCause, PodView};

/// A kubelet sends its Event before it kills, but the Event may arrive after the pod's status.
const EVENT_LAG: SignedDuration = SignedDuration::from_secs(2);
/// A wait for Events that is longer than this is shown in the status.
const SLOW_READ: SignedDuration = SignedDuration::from_secs(10);

pub(super) fn last_check<'a>(job: &Snapshot<'a>, pod: &PodView) -> Option<&'a KillCheck> {
    job.observed.memory.kills.get(&pod.meta.name).filter(|check| check.pod_uid == pod.meta.uid)
}

/// When the kubelet began to stop the whole pod, which its status shows only once it has stopped.
pub(super) fn pod_killed_at(job: &Snapshot, pod: ReplicaPod) -> Option<Timestamp> {
    let main = pod.main.filter(|main| main.is_running() || main.exit().is_some())?;
    let kill = last_check(job, &pod)?.kill.as_ref()?;
    (kill.cause != KillCause::Probe && main.started_at() <= Some(kill.at)).then_some(kill.at)
}

/// Reads the Events of pods that exited at these times. A later exit does not delay an earlier one.
pub(super) fn read_for_exits(job: &Snapshot, exits: &[(ReplicaPod, Timestamp)]) -> Option<Effects> {
    let times = exits.iter().map(|(_, at)| *at);
    let up_to = times.clone().filter(|at| *at <= job.now - EVENT_LAG).max().or(times.min())?;
    let due = exits.iter().filter(|(_, at)| *at <= up_to).map(|(pod, _)| *pod);
    read(job, &Vec::from_iter(due), up_to)
}

/// Reads the pods' Events when due. `None` if their kills up to that time are already known.
pub(super) fn read(job: &Snapshot, pods: &[ReplicaPod], up_to: Timestamp) -> Option<Effects> {
    let unread = pods.iter().filter(|pod| last_check(job, pod).is_none_or(|it| it.up_to < up_to));
    let containers =
        unread.map(|pod| (pod.meta.clone(), job.role(pod.slot).main_container.clone()));
    let containers = Vec::from_iter(containers);
    let (first, _) = containers.first()?;
    // A node whose clock is ahead does not delay the read.
    let is_ahead = up_to.duration_since(job.now) > EVENT_LAG;
    let due = if is_ahead { job.now } else { up_to.plus(EVENT_LAG) };
    let mut effects = Effects::default();
    effects.requeue_at(due);
    effects.requeue_at(due.plus(SLOW_READ));
    if due.plus(SLOW_READ) <= job.now {
        let message =
            format!("Reading the Events of pod {}, to see whether it was stopped.", first.name);
        effects.wait(Reason::ConfirmingOutcome, message);
    }
    if due <= job.now {
        effects.actions.push(Action::ReadKills { up_to, containers });
    }
    Some(effects)
}
