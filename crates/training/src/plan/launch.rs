//! Creates missing pods and Services. A job gets all of its first pods, or none.

use std::collections::{HashMap, HashSet};

use slipway_frameworks::{Awaited, Dependency, Launch, Network, Role};
use slipway_resources::lifecycle::Outcome;
use slipway_resources::lifecycle::last_step;
use slipway_resources::reason::Reason;

use super::effects::{Effects, Wait};
use super::extras::Extras;
use super::snapshot::Snapshot;
use super::{Action, Edit, Slot, Target, hardware, queue, quota, refusals};
use crate::memory::{ObjectId, Refusal, RefusalKind};
use crate::observe::ContainerState;

/// A large job writes its status, and lets other jobs run, between batches of this many.
const MAX_CREATES_PER_PASS: usize = 500;
const MAX_AVOIDED_NODES: usize = 3;

#[derive(PartialEq)]
pub(super) enum FirstLaunch {
    Continue,
    /// A pod was refused, so those that exist must be deleted.
    RollBack,
}

pub(super) fn wait_for_drain(job: &Snapshot) -> Effects {
    // While a launch is rolled back, the status goes on showing the refusal that caused it.
    let refused = first_refused(job, job.slots());
    let explain = |(slot, _)| refusals::explain(job, &pod_id(job, slot));
    let mut effects = refused.map(explain).unwrap_or_default();
    effects.wait(Reason::Draining, "Waiting for the old pods to stop.");
    effects
}

/// Creates the job's first pods, unless something is known that would keep some from being created.
pub(super) fn first_pods(job: &Snapshot, extras: &Extras) -> (FirstLaunch, Effects) {
    let missing = Vec::from_iter(job.missing_replicas());
    let has_pods = job.live_pods().next().is_some();
    // Under a ResourceQuota, pods are created with a scheduling gate that stays until all exist.
    let gated = !job.observed.children.quotas.is_empty()
        && job.spec.total_replicas() > 1
        && !job.spec.roles.iter().any(|role| role.pod_spec()["nodeName"].is_string());
    let effects = match first_refused(job, missing.iter().copied()) {
        _ if !extras.are_ready => Effects::default(),
        Some((slot, _)) if has_pods => {
            return (FirstLaunch::RollBack, refusals::explain(job, &pod_id(job, slot)));
        }
        Some((slot, refusal)) => retry_refused(job, &missing, slot, refusal),
        None if has_pods => create_missing(job, missing, extras, gated),
        None => preflight(job, &missing, gated)
            .unwrap_or_else(|| create_missing(job, missing, extras, gated)),
    };
    (FirstLaunch::Continue, effects)
}

/// Lets the gated pods of a launched job be scheduled, and replaces the missing ones.
pub(super) fn replace_pods(job: &Snapshot, extras: &Extras) -> Effects {
    let mut effects = Effects::default();
    let gated = Vec::from_iter(job.live_pods().filter(|pod| pod.gated && !pod.meta.deleting));
    for pods in gated.chunk_by(|a, b| a.slot.role == b.slot.role) {
        match start_order_wait(job, job.role(pods[0].slot)) {
            Some(wait) => effects.report(wait),
            None => pods.iter().for_each(|pod| effects.edit(&pod.meta, Edit::Ungate)),
        }
    }
    effects.merge(create_missing(job, job.missing_replicas().collect(), extras, false));
    effects
}

/// Whether kubelets have admitted all pods. Only an admitted pod has container statuses.
pub(super) fn are_all_admitted(job: &Snapshot) -> bool {
    job.slots().filter(|slot| !job.is_finished(*slot)).all(|slot| {
        let pod = job.pod(slot).filter(|pod| !job.is_superseded(*pod));
        let mut containers = pod.iter().flat_map(|pod| &pod.containers);
        containers.any(|container| !matches!(container.state, ContainerState::Unknown))
    })
}

fn first_refused<'a>(
    job: &Snapshot<'a>,
    mut slots: impl Iterator<Item = Slot>,
) -> Option<(Slot, &'a Refusal)> {
    slots.find_map(|slot| {
        let refusal = job.observed.memory.refusals.get(&pod_id(job, slot))?;
        (refusal.cause != RefusalKind::Transient).then_some((slot, refusal))
    })
}

/// Tries a refused pod again by a dry run, once no ResourceQuota is known to be too small.
fn retry_refused(job: &Snapshot, missing: &[Slot], slot: Slot, refusal: &Refusal) -> Effects {
    let id = pod_id(job, slot);
    let mut effects = refusals::explain(job, &id);
    if refusals::may_create(job, &id)
        && quota::shortfall(job, missing).is_none()
        && quota::shortfall_in_refusing_quota(job, missing, slot, refusal).is_none()
    {
        effects.actions.push(Action::DryRunPod(slot));
    }
    effects
}

/// The checks before the first pod. `None` once all have passed.
fn preflight(job: &Snapshot, missing: &[Slot], gated: bool) -> Option<Effects> {
    if let Some(wait) = name_conflict(job).or_else(|| quota::shortfall(job, missing)) {
        return Some(wait.into());
    }
    // A role that starts later is dry-run now, so that the earlier ones do not start in vain.
    let firsts = missing.chunk_by(|a, b| a.role == b.role).map(|slots| slots[0]);
    let later = firsts.filter(|slot| !gated && !job.may_start_role(job.role(*slot)));
    let untried = later.filter(|slot| !job.observed.memory.confirmed.contains(&pod_id(job, *slot)));
    let dry_runs = untried.map(|it| refusals::create(job, &pod_id(job, it), Action::DryRunPod(it)));
    dry_runs.reduce(|mut all, next| {
        all.merge(next);
        all
    })
}

/// An earlier job of this name, or one in the other API group, may still have the pods' names.
fn name_conflict(job: &Snapshot) -> Option<Wait> {
    let children = job.observed.children;
    let pods = children.pods.iter().map(|pod| ("Pod", &pod.meta));
    let services = children.services.iter().map(|service| ("Service", &service.meta));
    let mut foreign = pods.chain(services).filter(|(_, it)| !job.observed.owns(it)).peekable();
    foreign.peek()?;
    let names: HashSet<String> = job.spec.replicas().map(|it| job.spec.pod_name(it)).collect();
    let (kind, other) = foreign.find(|(_, other)| names.contains(&other.name))?;
    let advice =
        if other.deleting { "it is being deleted" } else { "delete it, or rename this job" };
    let message = format!("{kind} {} belongs to something else: {advice}.", other.name);
    Some(Wait::blocked(Reason::NameTaken, message))
}

fn start_order_wait(job: &Snapshot, role: &Role) -> Option<Wait> {
    let Dependency { role: earlier, until } = job.unmet_dependency(role)?;
    let state = if *until == Awaited::Complete { "has succeeded" } else { "is up" };
    let message = format!("{} starts once every {earlier} pod {state}.", role.name);
    Some(Wait::new(Reason::StartOrder, message))
}

fn create_missing(job: &Snapshot, missing: Vec<Slot>, extras: &Extras, gated: bool) -> Effects {
    let mut effects = create_services(job);
    let missing = queue::within_grant(job, missing);
    if !extras.are_ready || missing.is_empty() || is_network_taken(job) {
        return effects;
    }
    let record = job.record();
    let Some(backoff) = record.backoff.filter(|backoff| job.now < backoff.until) else {
        effects.merge(create_pods(job, &missing, gated));
        return effects;
    };
    effects.requeue_at(backoff.until);
    let next = format!("The next attempt starts at {}.", backoff.until);
    if let Some(rejection) = &record.rejection {
        let cause = rejection.message.trim_end_matches(['.', ' ']);
        effects.block(Reason::PodRejected, format!("{cause}. {next}"));
    } else {
        let cause = last_step(&record.transitions).map_or("", |last| &last.message);
        effects.wait(Reason::BackOff, format!("{cause} {next}"));
    }
    effects
}

/// Whether something else has the name of the job's one Service, so that no pod would find another.
fn is_network_taken(job: &Snapshot) -> bool {
    let mut refusals = job.observed.memory.refusals.iter();
    job.spec.network == Network::Shared
        && refusals.any(|(id, it)| id.kind == "Service" && it.cause == RefusalKind::NameTaken)
}

fn create_pods(job: &Snapshot, missing: &[Slot], gated: bool) -> Effects {
    let mut effects = Effects::default();
    for slots in missing.chunk_by(|a, b| a.role == b.role) {
        if !gated && let Some(wait) = start_order_wait(job, job.role(slots[0])) {
            effects.report(wait);
            continue;
        }
        // What keeps one pod of a role from being created would keep the others too.
        let ids = Vec::from_iter(slots.iter().map(|slot| pod_id(job, *slot)));
        ids.iter().for_each(|id| effects.merge(refusals::explain(job, id)));
        if !ids.iter().all(|id| refusals::may_create(job, id)) {
            continue;
        }
        // A superseded pod keeps the name until it is gone.
        let free = slots.iter().filter(|slot| job.pod(**slot).is_none());
        for &slot in free.take(MAX_CREATES_PER_PASS - effects.actions.len()) {
            let launch = next_launch(job, slot);
            let retries = job.record().retries;
            effects.actions.push(Action::CreatePod { slot, launch, retries, gated });
        }
    }
    effects
}

/// The replica's next attempt avoids the nodes on which its latest ones failed or were rejected.
fn next_launch(job: &Snapshot, slot: Slot) -> Launch {
    let attempts = job.record().attempts.iter().chain(&job.status.ended).rev();
    let own = attempts.filter(|it| it.role == job.role(slot).name && it.index == slot.index);
    let failed = own.filter(|attempt| match attempt.outcome {
        Outcome::Disrupted => {
            attempt.started_at.is_none() || attempt.reason == Reason::HardwareFault
        }
        outcome => outcome == Outcome::Failed,
    });
    let mut avoid_nodes = Vec::from_iter(failed.filter_map(|attempt| attempt.node.clone()));
    avoid_nodes.dedup();
    avoid_nodes.truncate(MAX_AVOIDED_NODES);
    let attempt = job.role_record(slot).past_attempts.get(slot.index) + 1;
    Launch { attempt, avoid_nodes, exclude_nodes: hardware::avoided_nodes(job) }
}

fn create_services(job: &Snapshot) -> Effects {
    let mut effects = Effects::default();
    let own: HashMap<_, _> = job.observed.own_services().map(|it| (&it.meta.name, it)).collect();
    let slots =
        job.slots().filter(|slot| job.role(*slot).has_services() && !job.is_finished(*slot));
    let wanted = if job.spec.network == Network::Shared { 1 } else { usize::MAX };
    for slot in slots.take(wanted) {
        let replica = slot.replica(job.spec);
        let id = ObjectId { kind: "Service", name: job.spec.service_name(replica) };
        if let Some(service) = own.get(&id.name) {
            // KubeDL chose another host port for the pod that it created.
            let is_stale = |port| service.target_port != Some(port);
            if job.pod(slot).is_none() && job.spec.host_port(replica).is_some_and(is_stale) {
                effects.delete(Target::Service, &service.meta);
            }
            continue;
        }
        effects.merge(refusals::create(job, &id, Action::CreateService(slot)));
        if !refusals::may_create(job, &id) || effects.actions.len() >= MAX_CREATES_PER_PASS {
            break;
        }
    }
    effects
}

fn pod_id(job: &Snapshot, slot: Slot) -> ObjectId {
    ObjectId::pod(job.spec.pod_name(slot.replica(job.spec)))
}
