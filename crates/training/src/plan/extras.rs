//! The extra objects that a job needs, such as a ConfigMap, a PodGroup or a TensorBoard pod.

use slipway_frameworks::{Extra, ExtraKind, JobState, Ownership, Stage};
use slipway_resources::lifecycle::{Outcome, Phase};
use slipway_resources::reason::Reason;
use slipway_resources::time::backoff;

use super::effects::Effects;
use super::restart::{FIRST_BACKOFF, MAX_BACKOFF};
use super::snapshot::Snapshot;
use super::{Action, Target, refusals};
use crate::memory::ObjectId;
use crate::observe::ExtraView;

pub(super) struct Extras {
    /// Those that exist as they should.
    pub existing: Vec<Extra>,
    /// All that the pods need is in place.
    pub are_ready: bool,
}

pub(super) fn sync(job: &Snapshot) -> (Extras, Effects) {
    let mut effects = Effects::default();
    let job_state = job_state(job);
    let wanted = job.spec.extras(&job_state, &job.observed.rules.options);
    effects.requeue_at(job.spec.extras_change_at(job_state.stage));
    let own = job.observed.children.extras.iter().filter(|(_, it)| job.observed.owns(&it.meta));
    for (kind, actual) in own.clone() {
        if !wanted.iter().any(|extra| extra.kind == *kind && extra.name() == actual.meta.name) {
            effects.delete(Target::Extra(*kind), &actual.meta);
        }
    }
    let mut extras = Extras { existing: Vec::new(), are_ready: true };
    for extra in wanted {
        let actual =
            own.clone().find(|(kind, it)| *kind == extra.kind && it.meta.name == extra.name());
        let actual = actual.map(|(_, actual)| &**actual);
        let is_early =
            extra.follows.is_some_and(|first| own.clone().all(|(kind, _)| *kind != first));
        let exists = match (extra.ownership, actual) {
            (Ownership::Owned, Some(actual)) => effects.take_from(update(job, &extra, actual)),
            (Ownership::Shared | Ownership::WriteOnly, _) if is_known_to_exist(job, &extra) => true,
            _ if is_early || !is_needed_now(job, &extra) => false,
            _ => {
                effects.merge(request(job, &extra, Action::CreateExtra));
                false
            }
        };
        let phase = actual.and_then(|actual| actual.phase.as_deref());
        let is_pending = extra.admits_pods && matches!(phase, None | Some("" | "Pending"));
        if extra.required && exists && is_pending && !job.record().launched {
            let name = format!("{} {}", extra.kind.kind, extra.name());
            let message = format!("Waiting for the gang scheduler to admit {name}.");
            effects.wait(Reason::GangPending, message);
            extras.are_ready = false;
        }
        extras.are_ready &= exists || !extra.required;
        extras.existing.extend(exists.then_some(extra));
    }
    (extras, effects)
}

fn job_state<'a>(job: &'a Snapshot) -> JobState<'a> {
    let record = job.record();
    let stage = match (record.phase, job.status.finished_at()) {
        (phase, Some(at)) => Stage::Finished { succeeded: phase == Phase::Succeeded, at },
        (Phase::Suspended | Phase::Queued, _) => Stage::Idle,
        _ => Stage::Active,
    };
    let progress = job.progress(|slot| !job.is_finished(slot) || job.pod(slot).is_some());
    let running = job.pods().filter(|pod| job.is_running(pod.slot));
    // The node of each role's replica 0: that of its pod, or that on which it succeeded.
    let first_pods = job.pods().filter(|pod| pod.slot.index == 0);
    let attempts = record.attempts.iter().chain(&job.status.ended);
    let successes = attempts.filter(|it| it.index == 0 && it.outcome == Outcome::Succeeded);
    let nodes = first_pods.map(|pod| (&job.role(pod.slot).name, &pod.view.node));
    let nodes = nodes.chain(successes.map(|attempt| (&attempt.role, &attempt.node)));
    JobState {
        stage,
        now: job.now,
        pods: progress.0.iter().map(|(role, progress)| (*role, progress.active)).collect(),
        running: running.map(|pod| pod.view.meta.name.as_str()).collect(),
        first_nodes: nodes.filter_map(|(role, node)| Some((&**role, node.as_deref()?))).collect(),
        progress_ca: job.observed.children.progress_ca.as_deref(),
    }
}

fn is_known_to_exist(job: &Snapshot, extra: &Extra) -> bool {
    job.observed.memory.confirmed.contains(&ObjectId::extra(extra))
        || extra.was_made(&job.status.upstream)
        // A pod could not have started without it.
        || (extra.ownership == Ownership::WriteOnly && job.slots().all(|slot| job.is_running(slot)))
        // An object that the job needed in order to start is not checked once the job has finished.
        || (extra.required && job.status.is_finished())
}

fn is_needed_now(job: &Snapshot, extra: &Extra) -> bool {
    match job.record().phase {
        Phase::Queued => extra.kind != ExtraKind::POD,
        phase => !(extra.required && phase.is_finished()),
    }
}

/// Updates or replaces an object that is not as it should be. Returns whether it already is.
fn update(job: &Snapshot, extra: &Extra, actual: &ExtraView) -> (bool, Effects) {
    let mut effects = Effects::default();
    let is_pod = extra.kind == ExtraKind::POD;
    let has_stopped = is_pod && matches!(actual.phase.as_deref(), Some("Failed" | "Succeeded"));
    let is_current = actual.digest.as_deref() == extra.digest() && !has_stopped;
    if is_current || actual.meta.deleting {
        return (!actual.meta.deleting, effects);
    }
    let stops = job.observed.memory.extra_pod_restarts.saturating_add(1);
    let restart_at = actual.created + backoff(FIRST_BACKOFF, MAX_BACKOFF, stops);
    if has_stopped && job.now < restart_at {
        let warning =
            format!("Pod {} has stopped, and is made again at {restart_at}.", extra.name());
        effects.warnings.push(warning);
        effects.requeue_at(restart_at);
    } else if has_stopped || (is_pod && actual.digest.is_some()) {
        effects.delete(Target::Extra(extra.kind), &actual.meta);
    } else {
        effects = request(job, extra, Action::UpdateExtra);
    }
    (false, effects)
}

fn request(job: &Snapshot, extra: &Extra, action: fn(Extra) -> Action) -> Effects {
    let is_required = extra.required && !job.status.is_finished();
    let create = if is_required { refusals::create } else { refusals::create_optional };
    create(job, &ObjectId::extra(extra), action(extra.clone()))
}
