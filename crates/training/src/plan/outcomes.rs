//! Finds the attempts that have ended, and records them in the order in which they ended.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};
use slipway_messages::cause;
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::attempts::{self, EndedAttempt};
use super::blame::{self, CleanExit, DisruptionWindow, MAX_EVIDENCE_WAIT};
use super::effects::Effects;
use super::snapshot::{ReplicaPod, Snapshot};
use super::verdict::{self, Evidence, PodVerdict, StopRequest, Termination};
use super::{failures, hardware, kills, lifecycle, nodes};
use crate::memory::NO_KILLS;

/// The most container restarts of one pod that are counted in one pass.
const MAX_RESTARTS_PER_PASS: u32 = 100;

pub(super) struct Recorded<'a> {
    pub job: Snapshot<'a>,
    /// An exit that may end the job is not recorded yet, because its cause is not known.
    pub awaits_evidence: bool,
}

/// The live pods, by their verdicts.
#[derive(Default)]
struct Verdicts<'a> {
    ended: Vec<EndedAttempt<'a>>,
    stopping: Vec<(ReplicaPod<'a>, StopRequest)>,
    /// The pods that have a node and have not ended. One may run before its status says so.
    not_ended: Vec<ReplicaPod<'a>>,
    /// The time of the earliest exit whose cause is still being looked up.
    unexplained_at: Option<Timestamp>,
}

/// What is left when the attempts have been recorded as far as the evidence allows.
struct Remainder {
    /// When a crash that waits for evidence was first seen.
    crash_seen_at: Option<Timestamp>,
    may_end_job: bool,
}

pub(super) fn record(mut job: Snapshot) -> (Recorded, Effects) {
    attempts::sync_with_pods(&mut job);
    let (mut verdicts, mut effects) = classify_pods(&job);
    lifecycle::mark_if_running(&mut job, &verdicts.ended);
    let stopping = std::mem::take(&mut verdicts.stopping);
    let mut window = DisruptionWindow::of(&job, &verdicts.ended, &stopping);
    if verdicts.ended.iter().any(hardware::is_fault) {
        hardware::excuse_faults(&mut job, &mut verdicts.ended, &window);
        window = DisruptionWindow::of(&job, &verdicts.ended, &stopping);
    }
    let remainder = effects.take_from(record_in_order(&mut job, verdicts, &window));
    job.status.record.settling_since = remainder.crash_seen_at;
    for (pod, stop) in stopping {
        failures::record_stopping(&mut job, pod, &stop);
    }
    for pod in Vec::from_iter(job.live_pods().filter(|pod| job.is_scaled_down(pod.slot))) {
        let stopped = EndedAttempt::stopped(&job, pod, Reason::ScaledDown);
        attempts::record(&mut job, stopped);
    }
    if job.record().roles.values().all(|role| role.stopping.is_empty()) {
        job.status.record.stopping_since = None;
    }
    (Recorded { job, awaits_evidence: remainder.may_end_job }, effects)
}

fn classify_pods<'a>(job: &Snapshot<'a>) -> (Verdicts<'a>, Effects) {
    let mut found = Verdicts::default();
    let mut effects = Effects::default();
    let mut need_events = Vec::new();
    for pod in job.live_pods().chain(job.pods().filter(|pod| may_succeed_late(job, *pod))) {
        let verdict = verdict(job, pod);
        if let PodVerdict::AwaitsEvents(exited_at) = verdict {
            need_events.push((pod, exited_at));
        }
        if job.is_superseded(pod) {
            if let PodVerdict::Ended(end @ Termination { outcome: Outcome::Succeeded, .. }) =
                verdict
            {
                found.ended.push(EndedAttempt { pod, end, in_place: false });
            }
            continue;
        }
        if !matches!(verdict, PodVerdict::Ended(_)) && !pod.is_unscheduled() {
            found.not_ended.push(pod);
        }
        found.ended.extend(new_restarts(job, pod, matches!(verdict, PodVerdict::Alive)));
        if let PodVerdict::AwaitsKubelet(at) = verdict {
            effects.requeue_at(at.plus(MAX_EVIDENCE_WAIT));
        }
        match verdict {
            PodVerdict::Ended(end) => found.ended.push(EndedAttempt { pod, end, in_place: false }),
            PodVerdict::Stopping(stop) => found.stopping.push((pod, stop)),
            PodVerdict::AwaitsKubelet(at) if at.plus(MAX_EVIDENCE_WAIT) <= job.now => {
                let name = &pod.meta.name;
                let message =
                    format!("Pod {name} has exited, and its kubelet has yet to say how it ended.");
                effects.block(Reason::PodStuck, message);
            }
            PodVerdict::AwaitsKubelet(at) | PodVerdict::AwaitsEvents(at) => {
                found.unexplained_at = Some(found.unexplained_at.map_or(at, |it| it.min(at)));
            }
            PodVerdict::Alive => {}
        }
    }
    effects.merge(kills::read_for_exits(job, &need_events).unwrap_or_default());
    found.ended.iter_mut().for_each(|ended| hardware::diagnose(job, ended));
    // With this order, a pass after an outage decides as the passes that it missed would have.
    let is_success = |it: &EndedAttempt| it.end.outcome == Outcome::Succeeded;
    found.ended.sort_by_key(|it| (it.end.finished_at, !is_success(it), !it.in_place));
    put_first_crash_first(job, &mut found.ended);
    (found, effects)
}

/// Records the ended attempts, up to the first that must wait for evidence.
fn record_in_order<'a>(
    job: &mut Snapshot<'a>,
    Verdicts { ended, not_ended, unexplained_at, .. }: Verdicts<'a>,
    window: &DisruptionWindow,
) -> (Remainder, Effects) {
    let killed = ended.iter().filter(|it| it.end.was_killed() && !it.in_place);
    let killed = Vec::from_iter(killed.map(|it| it.pod));
    // A crash that was seen before a drain began is classified as if there were no drain.
    let mut crash_seen_at = job.record().settling_since;
    let mut waited_since = None::<Timestamp>;
    let mut queue = VecDeque::from(ended);
    let mut crashes_left = queue.iter().filter(|it| it.end.outcome == Outcome::Failed).count();
    while let Some(mut ended) = queue.pop_front() {
        let slot = ended.pod.slot;
        let is_crash = ended.end.outcome == Outcome::Failed;
        crashes_left -= usize::from(is_crash);
        if job.is_finished(slot) || ended.pod.is_unscheduled() {
            continue;
        }
        let deferred = Remainder { crash_seen_at, may_end_job: true };
        let follows_unexplained = unexplained_at.is_some_and(|at| at <= ended.end.finished_at);
        if ended.end.outcome == Outcome::Succeeded && !ended.in_place {
            if follows_unexplained && job.is_rank(slot) && !job.status.is_finished() {
                return (deferred, Effects::default());
            }
            match blame::classify_clean_exit(job, &ended, &not_ended, &killed) {
                CleanExit::Unknown(effects) => return (deferred, effects),
                CleanExit::Success => {
                    attempts::record_last(job, ended);
                    continue;
                }
                CleanExit::Interrupted => ended.blame_peer(),
            }
            // A peer's own crash is recorded first, or the restart for this exit would excuse it.
            if crashes_left > 0 {
                queue.push_back(ended);
                continue;
            }
        }
        if job.has_succeeded() || job.status.is_finished() {
            failures::record_after_job(job, ended);
            continue;
        }
        if follows_unexplained {
            return (deferred, Effects::default());
        }
        let seen_earlier = crash_seen_at.take_if(|_| is_crash);
        // Crashes that happened before the first was seen share its wait.
        let has_waited = waited_since.is_some_and(|at| ended.end.finished_at <= at);
        if window.explains(job, &ended) {
            ended.blame_peer();
        }
        if ended.end.reason == Reason::HardwareFault && !job.is_scaled_down(slot) {
            failures::announce_hardware_fault(job, &ended);
        }
        let Termination { outcome, exceeded_limit, started_at, .. } = ended.end;
        let has_run = started_at.is_some() || ended.in_place;
        let needs_evidence =
            outcome == Outcome::Failed && !exceeded_limit && has_run && !has_waited;
        let since = seen_earlier.unwrap_or(job.now);
        if (job.record().draining && seen_earlier.is_none()) || job.is_scaled_down(slot) {
            failures::record_stopped(job, ended);
        } else if outcome == Outcome::Disrupted {
            failures::record_disruption(job, ended, window);
        } else if needs_evidence
            && let Some(effects) = blame::wait_for_peers(job, &ended, &not_ended, since)
        {
            let may_end_job = unexplained_at.is_some() || !failures::will_retry(job, &ended);
            failures::restart_early(job, &ended);
            return (Remainder { crash_seen_at: Some(since), may_end_job }, effects);
        } else {
            failures::record_failure(job, ended);
            waited_since = seen_earlier.or(waited_since);
        }
    }
    // After the reconciler restarts, a crash that was waiting may need its Events read again.
    let may_end_job = unexplained_at.is_some();
    let crash_seen_at = crash_seen_at.filter(|_| may_end_job);
    (Remainder { crash_seen_at, may_end_job }, Effects::default())
}

/// The verdict on a pod, given all that the job knows.
pub(super) fn verdict(job: &Snapshot, pod: ReplicaPod) -> PodVerdict {
    let was_stopping = job.role_record(pod.slot).stopping.contains(pod.slot.index);
    // No Events are read for the pods of a job that finished under another operator.
    let reads_events = pod.has_finalizer || !job.status.is_finished();
    let evidence = Evidence {
        seen_stopping: job.record().stopping_since.filter(|_| was_stopping),
        kills: if reads_events { kills::last_check(job, &pod) } else { Some(&NO_KILLS) },
        now: job.now,
    };
    match verdict::of_pod(&pod, pod.main, evidence) {
        verdict @ (PodVerdict::Ended(_) | PodVerdict::AwaitsEvents(_)) => verdict,
        _ if nodes::is_abandoned(job, pod) => PodVerdict::Ended(nodes::termination(job, pod)),
        verdict => verdict,
    }
}

/// Whether a superseded pod, which a former leader may have created late, can still do its
/// replica's work. A rank cannot, as it has no peers.
pub(super) fn may_succeed_late(job: &Snapshot, pod: ReplicaPod) -> bool {
    job.is_superseded(pod)
        && pod.has_finalizer
        && !job.is_finished(pod.slot)
        && !job.is_scaled_down(pod.slot)
        && !job.status.is_finished()
        && (!job.spec.restarts_whole() || job.spec.total_replicas() == 1)
}

/// The container restarts in the pod that are not in the record yet.
fn new_restarts<'a>(job: &Snapshot, pod: ReplicaPod<'a>, is_alive: bool) -> Vec<EndedAttempt<'a>> {
    if job.status.is_finished() {
        return Vec::new();
    }
    let (count, latest) = verdict::restarts(&pod, pod.main, is_alive, job.now);
    let new = count.saturating_sub(job.role_record(pod.slot).counted_restarts.get(pod.slot.index));
    // The kubelet keeps the details of the latest only.
    let container = latest.container.clone();
    let earlier = Termination { container, ..Termination::of(None, None, latest.finished_at) };
    let end = |nth| if nth == new { latest.clone() } else { earlier.clone() };
    let counted = 1..=new.min(MAX_RESTARTS_PER_PASS);
    counted.map(|nth| EndedAttempt { pod, end: end(nth), in_place: true }).collect()
}

/// Of ranks that crashed together, puts first the one that caused the others to crash, so that the
/// job's message names it.
fn put_first_crash_first(job: &Snapshot, ended: &mut [EndedAttempt]) {
    let is_crash = |it: &EndedAttempt| {
        it.end.outcome == Outcome::Failed && !it.in_place && job.is_rank(it.pod.slot)
    };
    // Each counts from when it printed its error, or else from the end of the second of its exit.
    let as_reported = |it: &EndedAttempt| {
        let reported_at = it.container().and_then(|container| container.exit()?.reported_at);
        let latest = it.end.finished_at.plus(SignedDuration::from_secs(1));
        Attempt { finished_at: reported_at.unwrap_or(latest), ..it.to_attempt(job, 0) }
    };
    let crashes = Vec::from_iter((0..ended.len()).filter(|&at| is_crash(&ended[at])));
    let reports = Vec::from_iter(crashes.iter().map(|&at| as_reported(&ended[at])));
    let first = cause::first_failure(&Vec::from_iter(&reports), None);
    if let Some(place) = reports.iter().position(|report| Some(report) == first) {
        ended[crashes[0]..=crashes[place]].rotate_right(1);
    }
}
