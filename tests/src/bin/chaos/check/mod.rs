//! Checks the evidence against the guarantees in the documentation.

mod bills;
mod builds;
mod events;
mod jobs;
mod notifications;
mod pods;
mod ray;
mod ray_jobs;
mod runs;
mod services;
mod waits;

pub use waits::MAX_UNEXPLAINED_WAIT;

use crate::evidence::Evidence;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    OnePodPerIndex,
    FinishedWorkStaysFinished,
    JobsRestartWhole,
    QuotaHolds,
    BillsAreTrue,
    NoGrantLeaks,
    NoPodIsLeftHeld,
    RetriesNeverReset,
    OnlyFailuresUseRetries,
    OutcomeIsTrue,
    OutcomeIsFinal,
    WaitsSayWhy,
    DeletionFinishes,
    WorkOutlastsOutages,
    OneOutcomePerBuild,
    BuildOutcomeIsTrue,
    OneRayHead,
    TrafficHasACluster,
    RayServesLatestEdit,
    EntrypointRunsAreCounted,
    RayJobOutcomeIsTrue,
    RayJobsLeaveNothing,
    EventsAreComplete,
    EventsAreWellFormed,
    RepeatsAreIdentical,
    HistoryMatchesStream,
    NotificationsArriveInOrder,
    MessagesAreSmall,
    NothingCrashes,
    LogsHoldNoObject,
}

pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
    /// No later change can fix it.
    pub is_final: bool,
}

#[derive(Default)]
struct Findings(Vec<Violation>);

impl Findings {
    /// For what must hold at every moment.
    fn always(&mut self, guarantee: Guarantee, holds: bool, detail: impl FnOnce() -> String) {
        self.0.extend((!holds).then(|| Violation { guarantee, detail: detail(), is_final: true }));
    }

    /// For what must hold once the system has settled.
    fn eventually(&mut self, guarantee: Guarantee, holds: bool, detail: impl FnOnce() -> String) {
        self.0.extend((!holds).then(|| Violation { guarantee, detail: detail(), is_final: false }));
    }
}

type Check = fn(&Evidence, &mut Findings);

/// Each with the guarantees that it checks.
const CHECKS: [(Check, &[Guarantee]); 11] = {
    use Guarantee::*;
    [
        (pods::check, &[OnePodPerIndex, QuotaHolds, NoGrantLeaks, NoPodIsLeftHeld]),
        (bills::check, &[BillsAreTrue]),
        (runs::check, &[FinishedWorkStaysFinished, JobsRestartWhole]),
        (
            jobs::check,
            &[
                RetriesNeverReset,
                OnlyFailuresUseRetries,
                OutcomeIsTrue,
                OutcomeIsFinal,
                DeletionFinishes,
                WorkOutlastsOutages,
            ],
        ),
        (waits::check, &[WaitsSayWhy]),
        (builds::check, &[OneOutcomePerBuild, BuildOutcomeIsTrue]),
        (ray::check, &[OneRayHead, TrafficHasACluster, RayServesLatestEdit]),
        (ray_jobs::check, &[EntrypointRunsAreCounted, RayJobOutcomeIsTrue, RayJobsLeaveNothing]),
        (
            events::check,
            &[EventsAreComplete, EventsAreWellFormed, RepeatsAreIdentical, HistoryMatchesStream],
        ),
        (notifications::check, &[NotificationsArriveInOrder]),
        (services::check, &[MessagesAreSmall, NothingCrashes, LogsHoldNoObject]),
    ]
};

pub fn guarantees() -> impl Iterator<Item = Guarantee> {
    CHECKS.into_iter().flat_map(|(_, guarantees)| guarantees).copied()
}

pub fn violations(evidence: &Evidence) -> Vec<Violation> {
    let mut findings = Findings::default();
    CHECKS.iter().for_each(|(check, _)| check(evidence, &mut findings));
    findings.0
}

pub fn is_violated(evidence: &Evidence, guarantee: Guarantee) -> bool {
    let mut findings = Findings::default();
    let checks = CHECKS.iter().filter(|(_, guarantees)| guarantees.contains(&guarantee));
    checks.for_each(|(check, _)| check(evidence, &mut findings));
    findings.0.iter().any(|found| found.guarantee == guarantee)
}
