//! Checks each RayJob against what its entrypoint really did.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;
use slipway_tests::ray::{EntrypointRun, RunEnd};

use super::{Findings, Guarantee};
use crate::evidence::{Change, Evidence, OWNER, Script, Work, items, present, text};

/// By the field that KubeRay's clients read.
fn outcome(job: &Change) -> Option<&str> {
    Some(text(&job.object, "/status/jobDeploymentStatus"))
        .filter(|status| matches!(*status, "Complete" | "Failed"))
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let clusters = present(&evidence.ray_children);
    for (uid, job) in &evidence.submitted {
        let changes = evidence.changes_of(uid);
        let (&Work::RayJob(script), Some(last)) = (&job.work, changes.last()) else { continue };
        let runs = Vec::from_iter(evidence.end.entrypoints.iter().filter(|it| it.name == job.name));
        let show = || format!("{}: {} after {runs:?}", job.name, last.object["status"]);

        let are_apart =
            runs.windows(2).all(|it| it[0].end.is_some_and(|(at, _)| at <= it[1].since));
        let ended_at = changes.iter().find(|it| outcome(it).is_some()).map(|it| it.at);
        let none_is_late = runs.iter().all(|run| ended_at.is_none_or(|at| run.since < at));
        findings.always(Guarantee::EntrypointRunsAreCounted, are_apart && none_is_late, show);
        let numbers = BTreeSet::from_iter(runs.iter().filter_map(|run| attempt_of(run, changes)));
        let attempts = items(&last.record()["attempts"]);
        let is_listed = |number: &u64| attempts.iter().any(|it| it["number"] == *number);
        let are_counted =
            numbers.len() == runs.len() && (job.deleted || numbers.iter().all(is_listed));
        findings.eventually(Guarantee::EntrypointRunsAreCounted, are_counted, show);

        let crashes = runs.iter().filter(|run| run.ended(RunEnd::Crashed)).count() as u64;
        let has_finished = runs.last().is_some_and(|run| run.ended(RunEnd::Finished));
        let is_true = match (outcome(last), script) {
            (None, _) => true,
            (Some("Complete"), _) => has_finished,
            (_, Script::FailsAfter(limit)) => crashes > limit,
            _ => false,
        };
        let is_final = changes.iter().filter_map(outcome).all(|it| Some(it) == outcome(last));
        let retries = last.record()["retries"].as_u64().unwrap_or(0);
        let holds = is_true && is_final && retries <= crashes;
        findings.always(Guarantee::RayJobOutcomeIsTrue, holds, show);
        let told = evidence.end.history.get(uid).into_iter().flatten().filter_map(told_outcome);
        let is_told = job.deleted || outcome(last).is_some_and(|outcome| told.eq([outcome]));
        findings.eventually(Guarantee::RayJobOutcomeIsTrue, is_told, show);

        let has_left_nothing = runs.iter().all(|run| run.end.is_some())
            && clusters.iter().all(|child| text(child, OWNER) != uid);
        findings.eventually(Guarantee::RayJobsLeaveNothing, has_left_nothing, show);
    }
}

/// The number of the attempt that had this run's id and cluster.
fn attempt_of(run: &EntrypointRun, changes: &[Change]) -> Option<u64> {
    let mut attempts = changes.iter().map(|change| &change.record()["run"]);
    attempts.rfind(|it| it["id"] == run.id && it["cluster"] == run.cluster)?["number"].as_u64()
}

fn told_outcome(event: &Arc<Value>) -> Option<&'static str> {
    match text(event, "/type") {
        "dev.slipway.job.succeeded" => Some("Complete"),
        "dev.slipway.job.failed" => Some("Failed"),
        _ => None,
    }
}
