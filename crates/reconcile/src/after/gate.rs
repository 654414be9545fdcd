//! Decides whether work may start, as a pure function of what is known of its predecessor.

use std::time::Duration;

use slipway_messages::internal::PastWork;
use slipway_resources::after::{self, AFTER, After, Predecessor};
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;

use super::view::Ending;

/// How long work that does not exist gets to appear, before an earlier one of its name counts. The
/// objects of one file are created one by one, in any order.
pub(super) const APPEARANCE_GRACE: Duration = Duration::from_secs(10);
/// How long history gets to hear of work that has been deleted.
const HISTORY_GRACE: Duration = Duration::from_mins(2);

/// Whether work may start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gate {
    /// The record keeps it, so that later work of the same name is not taken for it.
    pub predecessor: Option<Predecessor>,
    pub state: GateState,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum GateState {
    #[default]
    Open,
    /// With the message for [`Reason::WaitingForPredecessor`].
    Waiting(String),
    Failed(Reason, String),
}

impl Gate {
    pub(super) fn waiting(predecessor: Option<&Predecessor>, message: String) -> Self {
        Self { predecessor: predecessor.cloned(), state: GateState::Waiting(message) }
    }

    pub(super) fn cycle(members: Vec<String>) -> Self {
        let state = GateState::Failed(Reason::DependencyCycle, after::describe_cycle(members));
        Self { predecessor: None, state }
    }

    fn failed(work: &Predecessor, what: &str) -> Self {
        let message = format!("It was to start after {work}, which {what}");
        let state = GateState::Failed(Reason::PredecessorFailed, message);
        Self { predecessor: Some(work.clone()), state }
    }

    fn after(work: &Predecessor, ending: Option<&Ending>) -> Self {
        match ending {
            None => Self::waiting(Some(work), format!("Waiting for {work} to succeed.")),
            Some(Ending::Succeeded) => {
                Self { predecessor: Some(work.clone()), state: GateState::Open }
            }
            Some(Ending::Failed(cause)) => Self::failed(work, &format!("failed {cause}")),
        }
    }
}

/// Work that has the name, as Kubernetes has it or last had it.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub work: Predecessor,
    pub ending: Option<Ending>,
    pub is_deleting: bool,
}

pub(super) struct Evidence<'a> {
    pub after: &'a After,
    /// The work that the annotation was found to name.
    pub bound: Option<&'a Predecessor>,
    /// The annotation has the waiter's own name.
    pub is_own_name: bool,
    /// Without the waiter itself.
    pub live: &'a [Seen],
    /// The bound work, if it had ended when the watch saw it go.
    pub gone: Option<&'a Seen>,
    /// What history has answered, and for how long it has been answering.
    pub history: Option<(&'a [PastWork], Duration)>,
}

impl Evidence<'_> {
    /// What Kubernetes says. `None` if only history can tell.
    pub fn by_cluster(&self) -> Option<Gate> {
        let is_it = |seen: &&Seen| match self.bound {
            Some(bound) => seen.work.uid == bound.uid,
            // Its successor may be on the way.
            None => !seen.is_deleting,
        };
        match Vec::from_iter(self.live.iter().chain(self.gone).filter(is_it))[..] {
            [] => None,
            [_, _, ..] if self.bound.is_none() => {
                Some(self.ambiguous(self.live.iter().filter(is_it).map(|it| &it.work)))
            }
            [seen, ..] => Some(Gate::after(self.bound.unwrap_or(&seen.work), seen.ending.as_ref())),
        }
    }

    pub fn decide(&self) -> Gate {
        self.by_cluster().unwrap_or_else(|| self.by_history())
    }

    fn by_history(&self) -> Gate {
        let after =
            format!("{}{}", if self.is_own_name { "other work named " } else { "" }, self.after);
        let wait = |rest: &str| match self.bound {
            Some(work) => {
                let message =
                    format!("{work} has been deleted. Waiting for history to say how it ended.");
                Gate::waiting(Some(work), message)
            }
            None => Gate::waiting(
                None,
                format!("Waiting for {after}, which is not in this namespace.{rest}"),
            ),
        };
        match (self.history, self.bound) {
            (None, _) => wait(" History has not said yet whether it ran earlier."),
            (Some(([], age)), Some(work)) if age >= HISTORY_GRACE => {
                Gate::failed(work, "was deleted with no known outcome.")
            }
            (Some(([], _)), _) => wait(&format!(" Submit it, or change {AFTER}.")),
            (Some(([past], _)), _) => match Ending::of(past.phase, &past.reason, &past.message) {
                Some(ending) => Gate::after(&past.work, Some(&ending)),
                None if past.deleted || past.phase == Phase::Deleted => {
                    Gate::failed(&past.work, "was deleted before it was known to have finished.")
                }
                None => wait(" History has not heard yet how it ended."),
            },
            (Some((several, _)), _) => self.ambiguous(several.iter().map(|it| &it.work)),
        }
    }

    fn ambiguous<'a>(&self, works: impl Iterator<Item = &'a Predecessor>) -> Gate {
        let qualified = |it: &Predecessor| {
            let group = it.api_version.split('/').next().unwrap_or_default();
            format!("{}.{group}/{}", it.kind, it.name)
        };
        let choices = Vec::from_iter(works.map(qualified)).join(" or ");
        Gate::waiting(
            None,
            format!("Several kinds of work have this name. Set {AFTER} to {choices}."),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work(uid: &str) -> Predecessor {
        let (api_version, kind) = ("kubeflow.org/v1".into(), "TFJob".into());
        Predecessor { api_version, kind, name: "a".into(), uid: uid.into() }
    }

    fn seen(uid: &str, phase: Phase) -> Seen {
        Seen {
            work: work(uid),
            ending: Ending::of(phase, "Error", "It broke."),
            is_deleting: false,
        }
    }

    fn past(uid: &str, phase: Phase, deleted: bool) -> PastWork {
        PastWork { work: work(uid), phase, deleted, ..PastWork::default() }
    }

    /// The state's name, and the UID that it is bound to.
    fn decide(bound: Option<&str>, live: &[Seen], history: Option<(&[PastWork], u64)>) -> String {
        let Gate { predecessor, state } = Evidence {
            after: &"a".parse().unwrap(),
            bound: bound.map(work).as_ref(),
            is_own_name: false,
            live,
            gone: None,
            history: history.map(|(found, seconds)| (found, Duration::from_secs(seconds))),
        }
        .decide();
        let state = match state {
            GateState::Open => "open",
            GateState::Waiting(_) => "waiting",
            GateState::Failed(..) => "failed",
        };
        format!("{state} {}", predecessor.unwrap_or_default().uid).trim_end().to_owned()
    }

    #[test]
    fn work_in_the_cluster_counts_and_an_earlier_one_of_its_name_does_not() {
        let earlier = Some((&[past("0", Phase::Succeeded, true)][..], 0));
        assert_eq!(decide(None, &[seen("1", Phase::Running)], earlier), "waiting 1");
        assert_eq!(decide(None, &[seen("1", Phase::Failed)], earlier), "failed 1");
        assert_eq!(decide(None, &[seen("1", Phase::Succeeded)], None), "open 1");
        let leaving = Seen { is_deleting: true, ..seen("0", Phase::Succeeded) };
        assert_eq!(decide(None, &[leaving], None), "waiting");
        let both = [seen("1", Phase::Succeeded), seen("2", Phase::Succeeded)];
        assert_eq!(decide(None, &both, None), "waiting");
    }

    #[test]
    fn later_work_of_the_same_name_does_not_stand_in() {
        let later = [seen("2", Phase::Succeeded)];
        assert_eq!(decide(Some("1"), &later, None), "waiting 1");
        let failed = [past("1", Phase::Failed, true)];
        assert_eq!(decide(Some("1"), &later, Some((&failed, 0))), "failed 1");
    }

    #[test]
    fn work_that_is_gone_is_judged_only_once_history_knows() {
        let with =
            |bound, phase, deleted| decide(bound, &[], Some((&[past("1", phase, deleted)], 999)));
        for bound in [None, Some("1")] {
            assert_eq!(with(bound, Phase::Succeeded, true), "open 1");
            assert_eq!(with(bound, Phase::Deleted, true), "failed 1");
            assert!(with(bound, Phase::Running, false).starts_with("waiting"));
        }
        assert_eq!(decide(Some("1"), &[], Some((&[], 119))), "waiting 1");
        assert_eq!(decide(Some("1"), &[], Some((&[], 120))), "failed 1");
        assert_eq!(decide(None, &[], Some((&[], 9999))), "waiting");
    }

    #[test]
    fn a_failure_carries_its_cause() {
        let Seen { work, ending, .. } = seen("1", Phase::Failed);
        let message = "It was to start after TFJob a, which failed (Error). It broke.";
        let expected = GateState::Failed(Reason::PredecessorFailed, message.into());
        assert_eq!(Gate::after(&work, ending.as_ref()).state, expected);
    }
}
