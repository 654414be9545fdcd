//! A ClusterQueue's order, preemption and weight.

use super::source::{ClusterQueue, choice, is_set};
use crate::problem::{Path, Problems};
use crate::quantity::Quantity;
use crate::queue::QueueSpec;

/// Kueue never keeps quota for a job that others pass.
const A_YEAR: i32 = 365 * 24 * 3600;

fn field(names: &[&str]) -> Path {
    Path::of(["spec"].into_iter().chain(names.iter().copied()))
}

/// `spec` has its pool and its flavors already.
pub(super) fn convert(queue: &ClusterQueue, spec: &mut QueueSpec, problems: &mut Problems) {
    let strategies = ["BestEffortFIFO", "StrictFIFO"];
    let strategy =
        choice(&queue.queueing_strategy, &strategies, field(&["queueingStrategy"]), problems);
    spec.reserve_after_seconds = Some(if strategy == "StrictFIFO" { 0 } else { A_YEAR });

    let at = field(&["stopPolicy"]);
    let stop = choice(&queue.stop_policy, &["None", "Hold", "HoldAndDrain"], at.clone(), problems);
    spec.paused = stop != "None";
    if stop == "HoldAndDrain" {
        problems.warn(at, "becomes paused, which stops no job that runs");
    }
    convert_preemption(queue, spec, problems);
    check_fungibility(queue, spec, problems);
    for (name, value, why) in [
        ("admissionChecks", &queue.admission_checks, "jobs start without them"),
        ("admissionChecksStrategy", &queue.admission_checks_strategy, "jobs start without them"),
        ("admissionScope", &queue.admission_scope, "a queue's jobs go by priority and age"),
        ("concurrentAdmissionPolicy", &queue.concurrent_admission_policy, "a job keeps its flavor"),
    ] {
        if is_set(value) && value["admissionMode"] != "NoAdmissionFairSharing" {
            problems.warn(field(&[name]), format!("is not carried over: {why}"));
        }
    }
}

fn convert_preemption(queue: &ClusterQueue, spec: &mut QueueSpec, problems: &mut Problems) {
    let given = &queue.preemption;
    let at = field(&["preemption", "withinClusterQueue"]);
    let known = ["Never", "LowerPriority", "LowerOrNewerEqualPriority"];
    let within = choice(&given.within_cluster_queue, &known, at.clone(), problems);
    spec.preemption.within_queue = within != "Never";
    if within == "LowerOrNewerEqualPriority" {
        problems.warn(at, "becomes withinQueue, which stops only jobs of lower priority");
    }

    let at = field(&["preemption", "reclaimWithinCohort"]);
    let known = ["Never", "LowerPriority", "Any"];
    let reclaim = choice(&given.reclaim_within_cohort, &known, at.clone(), problems);
    if spec.pool.is_none() {
        return;
    }
    spec.preemption.reclaim = Some(reclaim != "Never");
    if reclaim == "LowerPriority" {
        problems.warn(at, "becomes reclaim, which stops borrowers of any priority");
    }
    if is_set(&given.borrow_within_cohort) && given.borrow_within_cohort["policy"] != "Never" {
        let message = "is not carried over: a job that borrows preempts no other queue's";
        problems.warn(field(&["preemption", "borrowWithinCohort"]), message);
    }
}

fn check_fungibility(queue: &ClusterQueue, spec: &QueueSpec, problems: &mut Problems) {
    let given = &queue.flavor_fungibility;
    let mut differs = |name, differs: bool, why| {
        if differs && spec.flavors.len() > 1 {
            problems
                .warn(field(&["flavorFungibility", name]), format!("is not carried over: {why}"));
        }
    };
    let borrows_first = spec.pool.is_some() && given.when_can_borrow != "TryNextFlavor";
    differs("whenCanBorrow", borrows_first, "a job tries every flavor before it borrows one");
    let preempts_first = !["", "TryNextFlavor"].contains(&&*given.when_can_preempt);
    differs("whenCanPreempt", preempts_first, "a job tries every flavor before it preempts");
    let prefers_preempting = given.preference == "PreemptionOverBorrowing";
    differs("preference", prefers_preempting, "a job borrows before it preempts");
}

/// The least power of ten, up to 1,000, that makes all of a pool's weights whole.
pub(super) fn weight_scale(weights: &[Quantity]) -> i32 {
    let makes_whole = |scale: &i32| {
        let mut scaled = weights.iter().filter_map(|weight| weight.checked_mul(*scale));
        scaled.all(|weight| Quantity::from_units(weight.ceil()) == weight)
    };
    [1, 10, 100].into_iter().find(makes_whole).unwrap_or(1000)
}

pub(super) fn weight(given: Option<Quantity>, scale: i32, problems: &mut Problems) -> Option<i32> {
    let scaled = given.unwrap_or(Quantity::from_units(1)).checked_mul(scale).unwrap_or_default();
    let whole = i32::try_from(scaled.ceil().max(1)).unwrap_or(i32::MAX);
    if Quantity::from_units(whole.into()) != scaled {
        let message = format!("becomes {whole}, since a weight is a positive whole number");
        problems.warn(field(&["fairSharing", "weight"]), message);
    }
    Some(whole).filter(|weight| *weight != 1)
}
