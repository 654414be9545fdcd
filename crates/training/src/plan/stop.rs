//! Which pods and Services must go, and which pods no longer need our finalizer.

use std::collections::HashSet;

use jiff::SignedDuration;
use slipway_resources::lifecycle::{Outcome, Phase};
use slipway_resources::time::Saturating;

use super::nodes::OVERDUE;
use super::outcomes::never_started;
use super::verdict::Verdict;
use super::{Action, Edit, Pass, Slot, Target};
use crate::observe::PodView;

/// A kubelet looks for exits once a second.
const REPORT_LAG: SignedDuration = SignedDuration::from_millis(1500);

impl Pass<'_> {
    pub(super) fn stop_pods(&mut self) {
        let is_suspended = self.draft.record.phase == Phase::Suspended;
        if self.draft.record.draining && self.draft.record.interrupted_at.is_none() {
            self.interrupt(self.draft.time().0);
        }
        let pods: Vec<_> = self.pods.iter().map(|(slot, pod)| (*slot, *pod)).collect();
        for (slot, pod) in pods {
            let (is_spent, is_finished) = (self.is_spent(slot, pod), self.is_finished(slot));
            let must_go = is_spent
                || is_suspended
                || self.is_excess(slot)
                || (self.must_vacate() && !pod.is_terminal())
                || if is_finished {
                    self.is_late(slot, pod)
                } else {
                    self.draft.record.draining && !self.is_spared(slot, pod)
                };
            if must_go {
                self.draft.delete(Target::Pod, &pod.meta);
            }
            let may_count = self.may_finish_late(slot, pod)
                && !matches!(self.verdict(slot, pod), Verdict::Ended(_));
            let is_settled = (is_spent && !may_count)
                || is_finished
                || (never_started(pod) && pod.deletion.is_some());
            match (pod.has_finalizer, is_settled) {
                (true, true) => {
                    self.draft.act(Action::Edit(pod.meta.clone(), Edit::RemoveFinalizer))
                }
                (false, false) if !self.draft.is_going(&pod.meta) && !self.draft.is_finished() => {
                    self.draft.act(Action::Edit(pod.meta.clone(), Edit::AddFinalizer));
                }
                _ => {}
            }
            self.mind_deletion(slot, pod);
        }
        for pod in std::mem::take(&mut self.misfits) {
            self.draft.delete(Target::Pod, &pod.meta);
            if pod.has_finalizer {
                self.draft.act(Action::Edit(pod.meta.clone(), Edit::RemoveFinalizer));
            }
        }
        self.delete_unwanted_services(is_suspended);
    }

    /// Whether a drain passes the pod by for now, while an exit waits to be judged.
    fn is_spared(&mut self, slot: Slot, pod: &PodView) -> bool {
        let crash_seen_at = self.draft.record.settling_since;
        // A deleted pod's log is gone, and is read only once its ending is on record.
        if self.main_container(slot, pod).is_some_and(|it| it.exit().is_some()) {
            return self.is_judging || crash_seen_at.is_some();
        }
        // The master may have finished, and the rank have crashed only on its closed connection.
        crash_seen_at
            .is_some_and(|at| self.completes_job(slot) && !self.draft.has_come(at.plus(REPORT_LAG)))
    }

    /// Whether a deposed leader made the pod after its replica had finished.
    fn is_late(&self, slot: Slot, pod: &PodView) -> bool {
        if pod.is_terminal() {
            return false;
        }
        match self.verdict(slot, pod) {
            Verdict::Ended(ending) => {
                self.role_record(slot.0).succeeded.contains(slot.1)
                    && ending.outcome != Outcome::Succeeded
            }
            Verdict::AwaitsKubelet(_) | Verdict::AwaitsEvents(_) => false,
            // The pod that used up the last retry in place is still there, and may be up again.
            _ => !(self.draft.is_finished() && self.role_record(slot.0).failed.contains(slot.1)),
        }
    }

    /// A pod that outstays its grace period keeps its name, and may still be running.
    fn mind_deletion(&mut self, slot: Slot, pod: &PodView) {
        let Some(deletion) = pod.deletion else { return };
        let (name, node) = (&pod.meta.name, pod.node.as_deref().unwrap_or("(none)"));
        let force_after = self.job.policy.force_replace_after;
        let is_forced = deletion.grace.is_zero();
        let is_due = force_after.is_some_and(|wait| self.draft.has_come(deletion.deadline + wait));
        if !is_forced && (is_due || self.is_abandoned(slot, pod)) {
            self.draft.act(Action::Delete(Target::PodByForce, pod.meta.clone()));
        }
        let overdue_at = deletion.deadline + OVERDUE;
        // The API server marks a pod and then removes it. A request cut off between leaves it there.
        if is_forced
            && !pod.has_finalizer
            && pod.other_finalizers.is_empty()
            && self.draft.has_come(overdue_at)
        {
            self.draft.act(Action::Delete(Target::PodByForce, pod.meta.clone()));
        }
        if is_forced && pod.other_finalizers.is_empty() || !self.draft.has_come(overdue_at) {
            if !self.draft.is_finished() {
                self.draft
                    .wait("PodStopping", format!("Waiting for pod {name} on node {node} to stop."));
            }
            return;
        }
        let advice = match force_after {
            _ if is_forced => {
                format!("It is held by the finalizers {}.", pod.other_finalizers.join(", "))
            }
            Some(wait) => format!("It will be replaced by force at {}.", deletion.deadline + wait),
            None => "The node may be down: if it is, delete the node or the pod by force, or set \
                     the annotation slipway.dev/force-replace-after."
                .to_owned(),
        };
        self.draft
            .trouble("PodStuck", format!("Pod {name} on node {node} has not stopped. {advice}"));
    }

    fn delete_unwanted_services(&mut self, is_suspended: bool) {
        let own =
            self.seen.children.services.iter().filter(|service| self.seen.owns(&service.meta));
        let names: HashSet<String> =
            self.job.replicas().map(|r| self.job.service_name(r)).collect();
        for service in own.filter(|service| service.role != "tensorboard") {
            if is_suspended || !names.contains(&service.meta.name) {
                self.draft.delete(Target::Service, &service.meta);
            }
        }
    }
}
