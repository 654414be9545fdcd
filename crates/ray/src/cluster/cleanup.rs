//! Removes a deleted cluster's keys from Redis. Each step has a time limit, after which the
//! finalizer is removed and the keys stay.

use jiff::SignedDuration;
use slipway_reconcile::KubeEvent;
use slipway_resources::ray::{RayClusterStatus, check_cluster};
use slipway_resources::time::Saturating;

use super::{Observed, status, waiting};
use crate::observe::PodView;
use crate::plan::{Action, Patch, Plan, Refusal, set_condition};
use crate::queue::{HEAD_ROLE, Room};
use crate::render::ParsedCluster;

/// The same name as KubeRay's, so that either operator can remove the other's finalizer.
pub const FINALIZER: &str = slipway_resources::ray::REDIS_FINALIZER;
/// This condition is False while the head may still write to Redis, and True afterwards.
const CONDITION: &str = "RedisCleanup";
const STOP_LIMIT: SignedDuration = SignedDuration::from_mins(10);
const CLEANUP_LIMIT: SignedDuration = SignedDuration::from_mins(5);

pub fn plan(observed: &Observed, refusal: Option<&Refusal>) -> Plan<RayClusterStatus> {
    let object = &observed.view.object;
    let new_plan = || Plan::new(observed.view.status.clone());
    let Some(removal) = Patch::remove_finalizer(object, FINALIZER) else { return new_plan() };
    let event = match ParsedCluster::read(object) {
        _ if object.meta.unreadable.is_some() => Some(keys_left("The cluster cannot be read.")),
        Some(cluster) if !cluster.removes_keys() => None,
        Some(cluster) if !check_cluster(&object.manifest()).has_errors() => {
            let mut plan = new_plan();
            let Some(event) = plan_step(&mut plan, observed, &cluster, refusal) else {
                return plan;
            };
            Some(event)
        }
        _ => Some(keys_left("The cluster's spec is not valid.")),
    };
    Plan { actions: vec![Action::PatchCluster(Patch { event, ..removal })], ..new_plan() }
}

/// Plans the next step. Returns the final Event once the finalizer can be removed.
fn plan_step(
    plan: &mut Plan<RayClusterStatus>,
    observed: &Observed,
    cluster: &ParsedCluster,
    refusal: Option<&Refusal>,
) -> Option<KubeEvent> {
    let pods = || observed.pods.iter().map(|pod| &**pod);
    let head = pods().find(|pod| pod.is_head);
    if cluster.object.has_finalizer("orphan") || (head.is_none() && observed.shares_storage) {
        let message =
            "The keys stay in Redis. Another cluster, or a head that is left running, uses them.";
        return Some(KubeEvent::normal("RedisNotCleaned", message));
    }
    let nodes = pods().filter(|pod| !pod.is_cleanup && !pod.meta.deleting);
    let nodes = Vec::from_iter(nodes.map(|pod| pod.meta.clone()));
    if !nodes.is_empty() {
        let why = "the cluster is being deleted".to_owned();
        plan.actions.push(Action::DeletePods { pods: nodes, why });
    }
    // During foreground deletion, the garbage collector would delete the clean-up pod too.
    let is_foreground = cluster.object.has_finalizer("foregroundDeletion");
    let can_run = head.is_none() && !is_foreground;
    let wait = match pods().find(|pod| pod.is_cleanup && !pod.meta.deleting) {
        _ if !can_run => {
            head.map_or("Waiting for all that it owns to go.".into(), waiting::stopping)
        }
        Some(pod) if pod.succeeded => {
            let message = "Removed the cluster's keys from Redis.";
            return Some(KubeEvent::normal("RedisCleaned", message));
        }
        Some(pod) if pod.ended.is_some() => return Some(keys_left(&describe_cleanup(pod))),
        Some(pod) => describe_cleanup(pod),
        None => match refusal {
            Some(refusal) if refusal.is_namespace_terminating => {
                return Some(keys_left(&refusal.message));
            }
            refusal => {
                let mut room =
                    Room::for_cleanup(observed.queues, observed.share, observed.view.claim());
                let Some(pod) = room.take(HEAD_ROLE, vec![cluster.cleanup_pod()]) else {
                    return Some(keys_left("It holds no quota for a pod that would remove them."));
                };
                plan.actions.push(Action::CreatePods(pod));
                let starting = "Starting a pod to remove its keys from Redis.";
                refusal.map_or(starting, |it| &it.message).to_owned()
            }
        },
    };
    let (reason, limit) =
        if can_run { ("RemovingKeys", CLEANUP_LIMIT) } else { ("WaitingForPods", STOP_LIMIT) };
    let status = &mut plan.status;
    set_condition(&mut status.conditions, CONDITION, can_run, reason, &wait, observed.now);
    let deadline = status.condition(CONDITION)?.last_transition_time.0.plus(limit);
    status::set_not_ready(plan, observed, &wait);
    if deadline <= observed.now {
        return Some(keys_left(&format!("{limit:#} have passed. {wait}")));
    }
    plan.requeue_at(deadline);
    None
}

fn describe_cleanup(pod: &PodView) -> String {
    let running = || format!("Pod {} is removing its keys from Redis.", pod.meta.name);
    pod.problem.clone().or(pod.delay.clone()).unwrap_or_else(running)
}

fn keys_left(why: &str) -> KubeEvent {
    KubeEvent::warning("RedisNotCleaned", format!("The cluster's keys stay in Redis. {why}"))
}
