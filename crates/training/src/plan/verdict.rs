//! What has become of one pod: go by its main container, and by whether the pod had been told to
//! stop before that container ended. An exit code alone proves nothing, since a program that is
//! told to stop may well exit 0.

use jiff::{SignedDuration, Timestamp};
use slipway_messages::output;
use slipway_resources::lifecycle::Outcome;

use crate::memory::{Kill, KillCause, KillCheck};
use crate::observe::{
    BY_KUBELET, ContainerKind, ContainerState, ContainerView, Exit, PodPhase, PodView,
};

/// More than a pod can reach, and safe to add to.
const MAX_RESTARTS: u32 = 1 << 24;
/// The reason given to a deletion that came with no other.
pub(super) const DELETED: &str = "PodDeleted";
const UNHEALTHY: &str = "Unhealthy";
/// The runtime's reason for a container that it found gone after a reboot.
const LOST: &str = "Unknown";
/// The kubelet's reason for a container that the runtime no longer has.
const REMOVED: &str = "ContainerStatusUnknown";
/// What a kubelet may take to stop a pod, beyond the grace period.
const KUBELET_SLACK: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug)]
pub(super) enum Verdict {
    Alive,
    /// It was told to stop, and has not stopped yet.
    Stopping(Stop),
    /// Its main container ended at that time. If the kubelet stopped it, the pod's last status will say.
    AwaitsKubelet(Timestamp),
    /// Its main container ended at that time, and only Events can show that nobody stopped it.
    AwaitsEvents(Timestamp),
    Ended(Ending),
}

/// What is known of a pod beyond the pod itself.
#[derive(Clone, Copy)]
pub(super) struct Evidence<'a> {
    /// Since when it is known to have been stopping, from an earlier pass.
    pub seen_stopping: Option<Timestamp>,
    pub kills: Option<&'a KillCheck>,
    pub now: Timestamp,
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

pub(super) fn judge(pod: &PodView, main: &str, evidence: Evidence) -> Verdict {
    let decisive = decisive_container(pod, main);
    let exit = decisive.and_then(ContainerView::exit);
    let mut ending = Ending::of(decisive, exit, evidence.now);
    // The container, if it has ended and will not be restarted in place.
    let done = decisive.filter(|_| exit.is_some_and(|exit| !restarts_after(pod, exit)));
    let is_probed = decisive.is_some_and(|container| container.is_probed);
    let is_timed = exit.is_some_and(|exit| exit.finished_at.is_some());
    if done.is_some() && ending.reason == LOST {
        return Verdict::Ended(ending);
    }
    if done.is_some_and(|container| container.ended_alone) {
        let may_be_killed = is_probed && is_timed && ending.outcome == Outcome::Succeeded;
        return if may_be_killed {
            by_events(pod, ending, is_probed, evidence)
        } else {
            Verdict::Ended(ending)
        };
    }
    let outlasted_main = done.is_some() && !ended_with_pod(pod, ending.finished_at);
    if pod.is_terminal() && !outlasted_main {
        if passed_own_limit(pod) {
            return Verdict::Ended(ending.by_limit(&pod.reason, &pod.message));
        }
        if let Some(stop) = stop_on_node(pod, &ending, exit.is_some()) {
            return Verdict::Ended(ending.by_stop(stop));
        }
    }
    // With no grace period left, no kubelet may ever report on it again.
    let is_over = pod.is_terminal() || pod.deletion.is_some_and(|it| it.grace.is_zero());
    match (stop_by_deletion(pod, done, evidence), exit) {
        // Only the pod's last status shows a stop that the kubelet had begun before the deletion.
        (Some(stop), _) if !is_over => Verdict::Stopping(stop),
        (Some(stop), _) => Verdict::Ended(ending.by_stop(stop)),
        (None, _) if !is_over && done.is_none() => {
            stop_by_sandbox(pod, decisive).map_or(Verdict::Alive, Verdict::Stopping)
        }
        (None, _) if !is_over => Verdict::AwaitsKubelet(ending.finished_at),
        (None, _) if is_timed && ending.outcome != Outcome::Disrupted => {
            by_events(pod, ending, is_probed, evidence)
        }
        (None, _) => {
            if exit.is_none() && pod.phase == PodPhase::Succeeded {
                ending.outcome = Outcome::Succeeded;
            }
            Verdict::Ended(ending)
        }
    }
}

/// For a storage limit, a failed probe or a lost sandbox, a program that exits 0 leaves a pod that
/// looks like any other success.
fn by_events(pod: &PodView, ending: Ending, is_probed: bool, evidence: Evidence) -> Verdict {
    let ended = ending.finished_at;
    let Some(check) = evidence.kills.filter(|check| check.up_to >= ended) else {
        return Verdict::AwaitsEvents(ended);
    };
    let is_cause = |kill: &&Kill| ending.started_at <= Some(kill.at) && kill.at <= ended;
    let Some(Kill { at, cause, message }) = check.kill.as_ref().filter(is_cause) else {
        return Verdict::Ended(ending);
    };
    Verdict::Ended(match cause {
        KillCause::Limit => ending.by_limit("Evicted", message),
        KillCause::Probe => ending.by_probe(message),
        KillCause::Stop if pod.deletion.is_some() => ending.by_stop(deletion_at(pod, *at)),
        // For its only container, a failed probe stops the whole pod, and the Event gives no cause.
        KillCause::Stop if is_probed && evidence.seen_stopping.is_none() => {
            ending.by_probe("The kubelet killed the container, as it does when a probe fails.")
        }
        KillCause::Stop => {
            ending.by_stop(Stop { since: *at, reason: BY_KUBELET.into(), message: message.clone() })
        }
    })
}

/// The main container, unless an init container failed before it could start.
fn decisive_container<'a>(pod: &'a PodView, main: &str) -> Option<&'a ContainerView> {
    let failed =
        |c: &&ContainerView| c.kind == ContainerKind::Init && c.exit().is_some_and(|e| e.code != 0);
    pod.containers.iter().find(failed).or_else(|| pod.main(main))
}

pub(super) fn restarts_after(pod: &PodView, exit: &Exit) -> bool {
    if exit.code == 0 { pod.restarts_on_success } else { pod.restarts_on_failure }
}

/// The kubelet evicts for a pod's own storage limits too, but marks no disruption then.
fn passed_own_limit(pod: &PodView) -> bool {
    let over_storage = pod.reason == "Evicted"
        && pod.kubelet_mark().is_none()
        && KillCause::of_eviction(&pod.message) == KillCause::Limit;
    over_storage || pod.reason == "DeadlineExceeded"
}

/// Whether a container that ended at that time may have lasted until the whole pod was stopped.
fn ended_with_pod(pod: &PodView, ended: Timestamp) -> bool {
    let last = pod.containers.iter().filter_map(|c| c.exit()?.finished_at).max();
    last.is_none_or(|last| last.duration_since(ended) <= pod.termination_grace + KUBELET_SLACK)
}

/// A finished pod's stop or refusal by its kubelet, or its write-off by a controller once its node
/// is gone. The kubelet marks a pod only after it has killed it, so the mark's time says nothing.
fn stop_on_node(pod: &PodView, ending: &Ending, has_exit: bool) -> Option<Stop> {
    let mark = pod.kubelet_mark().or(pod.disruption.as_ref().filter(|_| !has_exit));
    let (reason, message) = match mark {
        Some(mark) => (&mark.reason, &mark.message),
        None if pod.reason.is_empty() => return None,
        None => (&pod.reason, &pod.message),
    };
    let since = before(ending.finished_at, pod.termination_grace + KUBELET_SLACK);
    Some(Stop { since, reason: reason.clone(), message: message.clone() })
}

/// A pod that restarts nothing gets no second sandbox.
fn stop_by_sandbox(pod: &PodView, main: Option<&ContainerView>) -> Option<Stop> {
    let runs = matches!(main?.state, ContainerState::Running { .. });
    let since = pod.sandbox_down_since.filter(|_| runs && !pod.restarts_on_failure)?;
    Some(Stop { since, reason: BY_KUBELET.into(), message: "The pod's sandbox died.".into() })
}

/// The pod's deletion, unless `done` had ended before it. A tie goes to the deletion.
fn stop_by_deletion(
    pod: &PodView,
    done: Option<&ContainerView>,
    evidence: Evidence,
) -> Option<Stop> {
    let deletion = pod.deletion?;
    let requested = deletion.requested_at.or(evidence.seen_stopping);
    let since = requested.unwrap_or(deletion.deadline);
    let Some((container, exit)) = done.and_then(|it| Some((it, it.exit()?))) else {
        return Some(deletion_at(pod, since));
    };
    let ended = exit.finished_at.unwrap_or(since);
    if container.ended_undeleted {
        return None;
    }
    if ended >= since {
        return Some(deletion_at(pod, since));
    }
    // The kubelet's own last delete may overwrite the time of the request, and leave the pod looking
    // like one that was deleted after it had ended. Only the first has a kubelet that knew.
    let killed = matches!(exit.code, 137 | 143) && exit.reason != "OOMKilled";
    let knew = deletion.known_to_kubelet.unwrap_or(killed);
    (requested.is_none() && knew && ended_with_pod(pod, ended))
        .then(|| deletion_at(pod, before(ended, pod.termination_grace)))
}

/// An eviction marks a pod and then deletes it. The mark alone stops nothing, but gives the reason.
fn deletion_at(pod: &PodView, since: Timestamp) -> Stop {
    match &pod.disruption {
        Some(mark) => Stop { since, reason: mark.reason.clone(), message: mark.message.clone() },
        None => Stop { since, reason: DELETED.into(), message: String::new() },
    }
}

fn before(time: Timestamp, span: SignedDuration) -> Timestamp {
    time.checked_sub(span).unwrap_or(Timestamp::UNIX_EPOCH)
}

/// How many times the pod's main and init containers have ended and been restarted in place,
/// counting one that is down and due to restart; and how the latest of them ended.
pub(super) fn restarts(pod: &PodView, main: &str, is_alive: bool, now: Timestamp) -> (u32, Ending) {
    let init = pod.containers.iter().filter(|container| container.kind == ContainerKind::Init);
    let (mut count, mut latest) = (0_u32, None::<(&ContainerView, &Exit)>);
    // A kubelet also counts a restart for a container that was removed, though none may follow.
    let ended_by_removal = |container: &ContainerView| {
        pod.is_terminal()
            && container.last_exit.as_ref().is_some_and(|exit| exit.reason == REMOVED)
            && container.exit().is_none_or(|exit| exit.reason == REMOVED)
    };
    for container in init.chain(pod.main(main)).filter(|_| pod.restarts_on_failure) {
        let down = match &container.state {
            ContainerState::Ended(exit)
                if exit.code != 0 || container.kind != ContainerKind::Init =>
            {
                // Otherwise the kubelet may be stopping the whole pod, and will restart nothing.
                Some(&**exit).filter(|exit| container.ended_alone && restarts_after(pod, exit))
            }
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => {
                container.last_exit.as_deref()
            }
            _ => None,
        };
        let down = down.filter(|_| is_alive);
        let restarts = container.restarts.saturating_sub(ended_by_removal(container).into());
        count = (count + restarts + u32::from(down.is_some())).min(MAX_RESTARTS);
        let exit = down.or(container.last_exit.as_deref());
        latest = exit.map(|exit| (container, exit)).or(latest);
    }
    let mut ending = Ending::of(latest.map(|(it, _)| it), latest.map(|(_, exit)| exit), now);
    if latest.is_some_and(|(it, _)| it.lost_sandbox && it.exit().is_none()) && !ending.passed_limit
    {
        ending.outcome = Outcome::Disrupted;
    }
    (count, ending)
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
        let lost = matches!(&*reason, REMOVED | LOST);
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

    fn by_limit(self, reason: &str, message: &str) -> Self {
        let (reason, message) = (reason.to_owned(), message.to_owned());
        Self { outcome: Outcome::Failed, reason, message, passed_limit: true, ..self }
    }

    /// A program that hangs on a lost peer fails its probe too, so the peer may be to blame.
    fn by_probe(self, message: &str) -> Self {
        Self { passed_limit: false, ..self.by_limit(UNHEALTHY, message) }
    }

    pub fn by_stop(self, stop: Stop) -> Self {
        // The program's words must not pass for those of Kubernetes, which anyone may read.
        let may_quote = !output::is_from_kubernetes(Outcome::Disrupted, &stop.reason);
        let message =
            if may_quote && stop.message.is_empty() { self.message } else { stop.message };
        let stopped_at = Some(stop.since);
        Self { outcome: Outcome::Disrupted, reason: stop.reason, message, stopped_at, ..self }
    }

    /// Whether someone else ended it.
    pub fn was_killed(&self) -> bool {
        self.stopped_at.is_some() || self.passed_limit || self.reason == UNHEALTHY
    }

    /// Says what happened, to follow a pod's name.
    pub fn describe(&self) -> String {
        let reason =
            if self.reason.is_empty() { String::new() } else { format!(" ({})", self.reason) };
        match (self.outcome, self.exit_code) {
            (Outcome::Disrupted, _) => format!("was disrupted{reason}"),
            (Outcome::Failed, Some(0)) => format!("was killed by its kubelet{reason}"),
            (_, Some(code)) => format!("exited with code {code}{reason}"),
            (_, None) => format!("failed{reason}"),
        }
    }
}
