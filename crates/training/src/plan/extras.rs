//! Keeps the job's extra objects as its framework asks for them.

use jiff::SignedDuration;
use slipway_frameworks::{Extra, ExtraKind, JobState, Ownership, Stage};
use slipway_resources::lifecycle::{Outcome, Phase};

use super::{Action, Pass, Target, restart};
use crate::memory::ObjectId;
use crate::observe::ExtraView;

/// The longest pause before an object that the job can do without is asked for again.
const LONGEST_OPTIONAL_RETRY: SignedDuration = SignedDuration::from_hours(1);

impl<'a> Pass<'a> {
    /// Returns whether pods may be created.
    pub(super) fn keep_extras(&mut self) -> bool {
        let situation = self.situation();
        let (stage, wanted) =
            (situation.stage, self.job.extras(&situation, &self.seen.rules.options));
        if let Some(change) = self.job.extras_change_at(stage) {
            self.draft.has_come(change);
        }
        let own = self.seen.children.extras.iter().filter(|(_, held)| self.seen.owns(&held.meta));
        for (kind, held) in own.clone() {
            if !wanted.iter().any(|extra| extra.kind == *kind && extra.name() == held.meta.name) {
                self.draft.delete(Target::Extra(*kind), &held.meta);
            }
        }
        let (mut existing, mut is_ready) = (Vec::new(), true);
        for extra in &wanted {
            let held = own
                .clone()
                .find(|(kind, held)| *kind == extra.kind && held.meta.name == extra.name());
            let is_early =
                extra.follows.is_some_and(|first| own.clone().all(|(kind, _)| *kind != first));
            let exists = match (extra.ownership, held) {
                (Ownership::Owned, Some((_, held))) => self.keep_current(extra, held),
                (Ownership::Shared, _) if self.is_known_to_exist(extra) => true,
                _ if is_early => false,
                _ => {
                    self.ask_for(extra);
                    false
                }
            };
            existing.extend(exists.then_some(extra));
            is_ready &= !extra.required
                || (exists && self.is_admitted(extra, held.map(|(_, held)| &**held)));
        }
        self.job.describe_extras(&existing, &mut self.draft.status);
        is_ready
    }

    fn situation(&self) -> JobState<'_> {
        let record = &self.draft.record;
        let stage = match (record.phase, &self.draft.status.completion_time) {
            (phase, Some(at)) if phase.is_finished() => {
                Stage::Finished { succeeded: phase == Phase::Succeeded, at: at.0 }
            }
            (Phase::Suspended | Phase::Queued, _) => Stage::Idle,
            _ => Stage::Active,
        };
        let progress =
            self.progress(|slot| !self.is_finished(slot) || self.pods.contains_key(&slot));
        let running = self.pods.iter().filter(|(slot, _)| self.is_working(**slot));
        let firsts = record.attempts.iter().chain(&self.draft.plan.ended);
        let firsts =
            firsts.filter(|attempt| attempt.index == 0 && attempt.outcome == Outcome::Succeeded);
        let present = self.pods.iter().filter(|((_, index), _)| *index == 0);
        let present = present.map(|((role, _), pod)| (&self.job.roles[*role].name, &pod.node));
        let nodes = present.chain(firsts.map(|attempt| (&attempt.role, &attempt.node)));
        JobState {
            stage,
            now: self.seen.now,
            pods: progress.0.iter().map(|(role, progress)| (*role, progress.active)).collect(),
            running: running.map(|(_, pod)| pod.meta.name.as_str()).collect(),
            first_nodes: nodes
                .filter_map(|(role, node)| Some((role.as_str(), node.as_deref()?)))
                .collect(),
        }
    }

    fn is_known_to_exist(&self, extra: &Extra) -> bool {
        self.seen.memory.confirmed.contains(&id(extra))
            || extra.was_made(&self.draft.status)
            // What a job needed in order to start, it does not need once it has ended.
            || (extra.required && self.draft.is_finished())
    }

    /// Returns whether the object is as asked for.
    fn keep_current(&mut self, extra: &Extra, held: &ExtraView) -> bool {
        let is_pod = extra.kind == ExtraKind::POD;
        let is_dead = is_pod && matches!(held.phase.as_deref(), Some("Failed" | "Succeeded"));
        let is_current = held.digest.as_deref() == extra.digest() && !is_dead;
        if is_current || held.meta.deleting {
            return !held.meta.deleting;
        }
        let again_at = held.created + restart::pause_after(self.seen.memory.extra_pod_restarts);
        if is_dead && !self.draft.has_come(again_at) {
            let name = extra.name();
            self.draft
                .warnings
                .push(format!("Pod {name} has stopped, and is made again at {again_at}."));
        } else if is_dead || (is_pod && held.digest.is_some()) {
            self.draft.delete(Target::Extra(extra.kind), &held.meta);
        } else if self.may_ask_for(extra) {
            self.draft.act(Action::UpdateExtra(extra.clone()));
        }
        false
    }

    fn ask_for(&mut self, extra: &Extra) {
        if extra.kind == ExtraKind::POD && self.draft.record.phase == Phase::Queued {
            return;
        }
        if !(extra.required && self.draft.is_finished()) && self.may_ask_for(extra) {
            self.draft.act(Action::CreateExtra(extra.clone()));
        }
    }

    fn may_ask_for(&mut self, extra: &Extra) -> bool {
        let id = id(extra);
        if extra.required && !self.draft.is_finished() {
            return self.may_create(&id);
        }
        self.may_create_optional(&id)
    }

    /// Whether to ask for an object that the job can do without. If it was refused, status warns.
    pub(super) fn may_create_optional(&mut self, id: &ObjectId) -> bool {
        let opening = format!("{} {} was not created: ", id.kind, id.name);
        let Some(refusal) = self.seen.memory.refusals.get(id) else {
            // After a restart, the warning stands until the API server has been asked again.
            let standing =
                self.draft.record.warnings.iter().find(|text| text.starts_with(&opening));
            self.draft.warnings.extend(standing.cloned());
            return true;
        };
        self.draft.warnings.push(format!("{opening}{}", refusal.message));
        self.draft.has_come(self.seen.memory.retry_at(refusal, LONGEST_OPTIONAL_RETRY))
    }

    fn is_admitted(&mut self, extra: &Extra, held: Option<&ExtraView>) -> bool {
        let phase = held.and_then(|held| held.phase.as_deref());
        let is_pending = extra.admits_pods && matches!(phase, None | Some("" | "Pending"));
        if is_pending && !self.draft.record.launched {
            let (kind, name) = (extra.kind.kind, extra.name());
            let message = format!("Waiting for the gang scheduler to admit {kind} {name}.");
            self.draft.wait("GangPending", message);
            return false;
        }
        true
    }
}

pub fn id(extra: &Extra) -> ObjectId {
    ObjectId { kind: extra.kind.kind, name: extra.name().to_owned() }
}
