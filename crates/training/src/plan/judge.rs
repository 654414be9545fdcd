//! What has become of one pod: go by its main container, and by whether the pod had been told to
//! stop before that container ended.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::Outcome;

use crate::observe::{ContainerState, ContainerView, Exit, Part, PodPhase, PodView};

/// The reason given to a deletion that came with no other.
pub(super) const DELETED: &str = "PodDeleted";

#[derive(Debug)]
pub(super) enum Verdict {
    Alive,
    /// It was told to stop, and its main container has not ended yet.
    Stopping(Stop),
    Ended(Ending),
}

/// Someone's request that a pod stop.
#[derive(Clone, Debug)]
pub(super) struct Stop {
    /// It was made no earlier than this.
    pub since: Timestamp,
    pub reason: String,
    pub message: String,
}

/// How an attempt ended.
#[derive(Clone, Debug)]
pub(super) struct Ending {
    pub outcome: Outcome,
    pub container: Option<String>,
    pub exit_code: Option<i32>,
    pub reason: String,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Timestamp,
    /// When the pod was told to stop, if that is what ended it.
    pub stopped_at: Option<Timestamp>,
    /// It passed a limit of its own, which no peer can be blamed for.
    pub passed_limit: bool,
}

/// `seen_stopping` is since when the pod is known to have been stopping, from an earlier pass.
pub(super) fn judge(
    pod: &PodView,
    main: &str,
    seen_stopping: Option<Timestamp>,
    now: Timestamp,
) -> Verdict {
    let decisive = decisive_container(pod, main);
    let exit = decisive.and_then(ContainerView::exit);
    let mut ending = Ending::of(decisive, exit, now);
    if passed_own_limit(pod) && exit.is_none_or(|exit| exit.code != 0 || ended_with_pod(pod, exit))
    {
        return if pod.is_terminal() {
            Verdict::Ended(ending.by_limit(pod))
        } else {
            Verdict::Alive
        };
    }
    let will_restart = exit.is_some_and(|exit| restarts_after(pod, exit));
    let Some(stop) = stop_request(pod, exit, seen_stopping, now) else {
        if !pod.is_terminal() && (exit.is_none() || will_restart) {
            return Verdict::Alive;
        }
        if exit.is_none() && pod.phase == PodPhase::Succeeded {
            ending.outcome = Outcome::Succeeded;
        }
        return Verdict::Ended(ending);
    };
    let ended_first = exit.and_then(|exit| exit.finished_at).is_some_and(|at| at < stop.since);
    if ended_first && !will_restart {
        return Verdict::Ended(ending);
    }
    // With no grace period left, no kubelet may ever report on it again.
    let forced = pod.deletion.is_some_and(|deletion| deletion.grace.is_zero());
    if exit.is_none() && !pod.is_terminal() && !forced {
        return Verdict::Stopping(stop);
    }
    Verdict::Ended(ending.by_stop(stop))
}

/// The main container, unless an init container failed before it could start.
fn decisive_container<'a>(pod: &'a PodView, main: &str) -> Option<&'a ContainerView> {
    let failed = |c: &&ContainerView| c.part == Part::Init && c.exit().is_some_and(|e| e.code != 0);
    pod.containers.iter().find(failed).or_else(|| pod.main(main))
}

pub(super) fn restarts_after(pod: &PodView, exit: &Exit) -> bool {
    if exit.code == 0 { pod.restarts_on_success } else { pod.restarts_on_failure }
}

/// The kubelet evicts for a pod's own storage limits too, but marks no disruption then.
fn passed_own_limit(pod: &PodView) -> bool {
    let over_storage =
        pod.reason == "Evicted" && pod.disruption.is_none() && pod.message.contains("limit");
    over_storage || pod.reason == "DeadlineExceeded"
}

/// Whether the container lasted until the kubelet stopped the whole pod.
fn ended_with_pod(pod: &PodView, exit: &Exit) -> bool {
    let last = pod.containers.iter().filter_map(|c| c.exit()?.finished_at).max();
    let pod_ended = last.filter(|_| pod.is_terminal());
    pod_ended
        .zip(exit.finished_at)
        .is_none_or(|(last, at)| last.duration_since(at) <= pod.termination_grace)
}

fn stop_request(
    pod: &PodView,
    exit: Option<&Exit>,
    seen_stopping: Option<Timestamp>,
    now: Timestamp,
) -> Option<Stop> {
    let by_kubelet = !pod.reason.is_empty() && pod.is_terminal();
    // The mark alone proves nothing: an eviction can be announced and then not happen.
    let happened = pod.deletion.is_some() || pod.is_terminal();
    let came_late = !by_kubelet && ended_before_deletion(pod, exit);
    let disruption = pod.disruption.as_ref().filter(|_| happened && !came_late);
    let announced = match disruption {
        Some(mark) => {
            // A kubelet may mark a pod only once it has killed it.
            let since = if by_kubelet { before(mark.at, pod.termination_grace) } else { mark.at };
            Some(Stop { since, reason: mark.reason.clone(), message: mark.message.clone() })
        }
        None => by_kubelet.then(|| Stop {
            since: exit.and_then(|exit| exit.finished_at).unwrap_or(now),
            reason: pod.reason.clone(),
            message: pod.message.clone(),
        }),
    };
    let deleted = seen_stopping.or_else(|| deleted_at(pod, exit));
    match (announced, deleted) {
        (Some(stop), Some(since)) => Some(Stop { since: stop.since.min(since), ..stop }),
        (None, Some(since)) => Some(Stop { since, reason: DELETED.into(), message: String::new() }),
        (stop, None) => stop,
    }
}

/// Goes by what the kubelet knew, since times are in whole seconds and cannot break a tie.
/// An eviction marks a pod and then deletes it, so the deletion may be yet to come.
fn ended_before_deletion(pod: &PodView, exit: Option<&Exit>) -> bool {
    pod.is_terminal()
        && exit.is_some_and(|exit| !restarts_after(pod, exit))
        && pod.deletion.is_none_or(|it| it.grace.is_zero() && it.known_to_kubelet == Some(false))
}

/// When the pod's deletion was asked for, unless it had already ended by then.
fn deleted_at(pod: &PodView, exit: Option<&Exit>) -> Option<Timestamp> {
    let deletion = pod.deletion?;
    if !deletion.grace.is_zero() || (exit.is_none() && !pod.is_terminal()) {
        return Some(before(deletion.deadline, deletion.grace));
    }
    // The kubelet's own last delete overwrites the time of the request, and leaves the pod looking
    // like one that was deleted after it had ended. Only the first has a kubelet that knew.
    let killed =
        exit.is_some_and(|exit| matches!(exit.code, 137 | 143) && exit.reason != "OOMKilled");
    if deletion.known_to_kubelet.unwrap_or(killed) {
        // The kubelet takes a moment over its last delete.
        return Some(before(
            deletion.deadline,
            pod.termination_grace + SignedDuration::from_secs(10),
        ));
    }
    let ended_after =
        exit.and_then(|exit| exit.finished_at).is_some_and(|at| at > deletion.deadline);
    ended_after.then_some(deletion.deadline)
}

fn before(time: Timestamp, span: SignedDuration) -> Timestamp {
    time.checked_sub(span).unwrap_or(Timestamp::UNIX_EPOCH)
}

/// How many times the pod's main and init containers have ended and been restarted in place,
/// counting one that is down and due to restart; and how the latest of them ended.
pub(super) fn restarts(pod: &PodView, main: &str, is_alive: bool, now: Timestamp) -> (u32, Ending) {
    let init = pod.containers.iter().filter(|container| container.part == Part::Init);
    let (mut count, mut latest) = (0_u32, None::<(&ContainerView, &Exit)>);
    for container in init.chain(pod.main(main)) {
        let down = match &container.state {
            ContainerState::Ended(exit) if exit.code != 0 || container.part != Part::Init => {
                Some(&**exit).filter(|exit| restarts_after(pod, exit))
            }
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => {
                container.last_exit.as_deref()
            }
            _ => None,
        };
        let down = down.filter(|_| is_alive);
        count = count.saturating_add(container.restarts + u32::from(down.is_some()));
        let exit = down.or(container.last_exit.as_deref());
        latest = exit.map(|exit| (container, exit)).or(latest);
    }
    (count, Ending::of(latest.map(|(container, _)| container), latest.map(|(_, exit)| exit), now))
}

impl Ending {
    /// As the container alone tells it.
    pub fn of(container: Option<&ContainerView>, exit: Option<&Exit>, now: Timestamp) -> Self {
        let running_since = container.and_then(|container| match container.state {
            ContainerState::Running { since } => since,
            _ => None,
        });
        let reason = exit.map(|exit| exit.reason.clone()).unwrap_or_default();
        // The container went with its runtime or its node, and the exit code is made up.
        let lost = matches!(&*reason, "ContainerStatusUnknown" | "Unknown");
        Self {
            outcome: match exit {
                Some(_) if lost => Outcome::Disrupted,
                Some(exit) if exit.code == 0 => Outcome::Succeeded,
                _ => Outcome::Failed,
            },
            container: container.map(|container| container.name.clone()),
            exit_code: exit.filter(|_| !lost).map(|exit| exit.code),
            passed_limit: reason == "OOMKilled",
            reason,
            message: exit.map(|exit| exit.message.clone()).unwrap_or_default(),
            started_at: exit.map_or(running_since, |exit| exit.started_at),
            finished_at: exit.and_then(|exit| exit.finished_at).unwrap_or(now),
            stopped_at: None,
        }
    }

    fn by_limit(self, pod: &PodView) -> Self {
        let (reason, message) = (pod.reason.clone(), pod.message.clone());
        Self { outcome: Outcome::Failed, reason, message, passed_limit: true, ..self }
    }

    fn by_stop(self, stop: Stop) -> Self {
        let message = if stop.message.is_empty() { self.message } else { stop.message };
        let stopped_at = Some(stop.since);
        Self { outcome: Outcome::Disrupted, reason: stop.reason, message, stopped_at, ..self }
    }

    /// Says what happened, to follow a pod's name.
    pub fn describe(&self) -> String {
        let reason =
            if self.reason.is_empty() { String::new() } else { format!(" ({})", self.reason) };
        match (self.outcome, self.exit_code) {
            (Outcome::Disrupted, _) => format!("was disrupted{reason}"),
            (_, Some(code)) => format!("exited with code {code}{reason}"),
            (_, None) => format!("failed{reason}"),
        }
    }
}
