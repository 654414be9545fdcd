//! The size of a grant: what a spec asks for, and what pods that already exist still need.

use std::collections::BTreeMap;

use slipway_resources::claim::{Pods, Shape};
use slipway_resources::demand::{self, Resources};

use super::{Demand, LivePod};
use crate::DeviceSnapshot;

const SHARED: &str = "claim/";

/// The workload's pods, and once each the claims that they share.
pub(super) fn wanted(demand: &Demand, devices: &DeviceSnapshot) -> Shape {
    let mut shape = (demand.pods)();
    if !shape.0.is_empty() {
        add_shared(&mut shape, devices.claimed(&demand.claims()).shared);
    }
    shape
}

/// Whether every live pod requests just what was granted, so that [`refit`] would change nothing.
pub(super) fn is_exact(granted: &Shape, live: &[LivePod]) -> bool {
    let is_exact = |pod: &LivePod| {
        pod.claims.is_empty()
            && granted.0.get(&*pod.role).is_some_and(|it| it.each == *pod.requests)
    };
    live.iter().all(is_exact) && !granted.0.keys().any(|role| role.starts_with(Shape::EXTRA))
}

/// Lowers each role to what the spec now asks for, and holds beside it whatever live pods request
/// beyond that: those of an earlier spec, and those that a webhook or a resize has enlarged.
pub(super) fn refit(
    granted: &Shape,
    wanted: &Shape,
    live: &[LivePod],
    devices: &DeviceSnapshot,
) -> Shape {
    let mut shape = granted.clone();
    shape.0.retain(|role, _| !role.starts_with(Shape::EXTRA) || wanted.0.contains_key(role));
    for (role, pods) in &mut shape.0 {
        let Some(wanted) = wanted.0.get(role) else { continue };
        pods.each.retain(|resource, amount| {
            wanted.each.get(resource).inspect(|less| *amount = (*amount).min(**less)).is_some()
        });
    }
    for pod in live {
        add_shared(&mut shape, devices.claimed(pod.claims).shared);
        let Some(role) = shape.0.get(&*pod.role) else { continue };
        let requests = devices.with_own(pod.requests.clone(), pod.claims);
        let excess = demand::beyond(requests, &role.each);
        if !excess.is_empty() {
            let extra = shape.0.entry(format!("{}{}", Shape::EXTRA, pod.role)).or_default();
            extra.count += 1;
            demand::raise(&mut extra.each, &excess);
        }
    }
    shape
}

/// Cuts each role to the most pods that it needs, along with what those pods hold beside it.
pub(super) fn shrink(granted: &Shape, max_pods: &dyn Fn(&str) -> u32) -> Shape {
    let roles = || granted.0.keys().filter(|role| !role.starts_with(Shape::EXTRA));
    let mut shape = granted.clone();
    for (role, pods) in &mut shape.0 {
        pods.count = pods.count.min(match role.strip_prefix(Shape::EXTRA) {
            Some(name) if name.starts_with(SHARED) => {
                roles().map(|it| max_pods(it)).max().unwrap_or(0)
            }
            name => max_pods(name.unwrap_or(role)),
        });
    }
    shape
}

fn add_shared(shape: &mut Shape, claims: BTreeMap<String, Resources>) {
    for (name, each) in claims.into_iter().filter(|(_, each)| !each.is_empty()) {
        let pods = shape.0.entry(format!("{}{SHARED}{name}", Shape::EXTRA));
        let pods = pods.or_insert(Pods { count: 1, each: Resources::new() });
        demand::raise(&mut pods.each, &each);
    }
}
