//! Checks what the nodes really ran. Runs are told apart by pod UID, not by the attempt annotation.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{Findings, Guarantee, jobs};
use crate::evidence::{Change, ContainerRun, Evidence, ExitCause, NAME, OWNER, UID, text};

/// How long after a fault ends a request that it delayed may still arrive.
const DELAYED_REQUEST_WINDOW: SignedDuration = SignedDuration::from_secs(5);

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let mut creations = BTreeMap::<&str, &Change>::new();
    for change in &evidence.pods {
        creations.entry(text(&change.object, UID)).or_insert(change);
    }
    // The one documented exception: a create that was sent before `then`, and that a fault delayed.
    let is_late = |pod: &str, then: Timestamp| {
        let mut faults = evidence.faults.iter().filter(|fault| fault.delays_requests);
        creations.get(pod).is_some_and(|creation| {
            faults.any(|it| {
                it.span.since <= then
                    && creation.at.duration_since(it.span.until).abs() < DELAYED_REQUEST_WINDOW
            })
        })
    };
    for (uid, submitted) in &evidence.submitted {
        let Some(job) = submitted.training() else { continue };
        let runs = Vec::from_iter(evidence.runs_of(uid));
        for (position, run) in runs.iter().enumerate() {
            for earlier in &runs[..position] {
                let show = || format!("{} after {}", describe(run), describe(earlier));
                let is_next_round = job.restarts_whole && run.attempt > earlier.attempt;
                if let Some((at, ExitCause::Finished)) = earlier.end
                    && run.replica == earlier.replica
                    && !is_next_round
                {
                    let is_excused = run.attempt <= earlier.attempt && is_late(&run.pod, at);
                    findings.always(Guarantee::FinishedWorkStaysFinished, is_excused, show);
                }
                if job.restarts_whole && run.attempt != earlier.attempt {
                    let is_apart =
                        is_next_round && earlier.end.is_some_and(|(at, _)| at <= run.since);
                    let (old, new) = if is_next_round { (earlier, run) } else { (run, earlier) };
                    let holds = is_apart || is_late(&old.pod, new.since);
                    findings.always(Guarantee::JobsRestartWhole, holds, show);
                }
            }
        }
        let Some(end) =
            evidence.changes_of(uid).iter().find(|it| jobs::outcome(&it.object).is_some())
        else {
            continue;
        };
        if job.restarts_whole && jobs::outcome(&end.object) == Some("Succeeded") {
            let last = runs.iter().map(|run| run.attempt).max();
            let took_part = |name: &String| {
                runs.iter().any(|run| run.replica == *name && Some(run.attempt) == last)
            };
            findings.always(
                Guarantee::JobsRestartWhole,
                job.replicas.iter().all(took_part),
                || format!("not every rank of {} ran in attempt {last:?}", submitted.name),
            );
        }
        for (pod, creation) in creations.iter().filter(|(_, it)| text(&it.object, OWNER) == uid) {
            let holds = creation.version() < end.version() || is_late(pod, end.at);
            findings.always(Guarantee::FinishedWorkStaysFinished, holds, || {
                format!(
                    "{} was made at {}, after its job's end",
                    text(&creation.object, NAME),
                    creation.at
                )
            });
        }
    }
}

fn describe(ContainerRun { replica, pod, attempt, since, end, .. }: &ContainerRun) -> String {
    format!("{replica} (pod {pod}, attempt {attempt}, from {since:.3} to {end:.3?})")
}
