//! Judges the evidence. It knows only what the documentation promises.

mod events;
mod jobs;
mod pods;

use crate::evidence::Evidence;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    OnePodPerIndex,
    FinishedWorkStaysFinished,
    QuotaHolds,
    NoGrantLeaks,
    NoPodIsLeftHeld,
    RetriesNeverReset,
    OnlyFailuresUseRetries,
    OutcomeIsTrue,
    OutcomeIsFinal,
    WaitsSayWhy,
    DeletionFinishes,
    WorkOutlastsOutages,
    EventsAreComplete,
    EventsAreWellFormed,
    RepeatsAreIdentical,
    HistoryMatchesStream,
    MessagesAreSmall,
    NothingCrashes,
}

pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
}

#[derive(Default)]
struct Findings(Vec<Violation>);

impl Findings {
    fn require(&mut self, guarantee: Guarantee, holds: bool, detail: impl FnOnce() -> String) {
        if !holds {
            self.0.push(Violation { guarantee, detail: detail() });
        }
    }
}

pub fn violations(evidence: &Evidence) -> Vec<Violation> {
    let mut findings = Findings::default();
    pods::check(evidence, &mut findings);
    jobs::check(evidence, &mut findings);
    events::check(evidence, &mut findings);
    for line in &evidence.stalled {
        findings.require(Guarantee::WorkOutlastsOutages, false, || line.clone());
    }
    for line in &evidence.crashes {
        findings.require(Guarantee::NothingCrashes, false, || line.clone());
    }
    findings.0
}
