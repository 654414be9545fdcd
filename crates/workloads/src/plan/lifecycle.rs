//! The phases that follow from the owner and its pods, and not from the queue.

use jiff::SignedDuration;
use slipway_reconcile::{KubeEvent, journal};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::workload::{PodTally, WorkloadRecord};

use super::units::add_all;
use super::{Action, Planner, cause};
use crate::job::{JobView, Outcome};

/// An owner with no pods for this long is not just replacing one, or being deleted.
pub const IDLE_AFTER: SignedDuration = SignedDuration::from_secs(5);

impl Planner<'_> {
    pub(super) fn follow_owner(&mut self) {
        if self.record.transitions.is_empty() {
            self.record.transitions.push(journal::created(self.workload.created_at));
        }
        let phase = self.record.phase;
        let has_work = self.members.has_work();
        let is_stopped = phase == Phase::Suspended || phase.is_finished();
        self.record.idle_since = (!has_work).then(|| self.record.idle_since.unwrap_or(self.now));
        if let Some(Outcome { is_success, reason, message }) = self.outcome() {
            let (event, phase) = match is_success {
                true => (EventName::Succeeded, Phase::Succeeded),
                false => (EventName::Failed, Phase::Failed),
            };
            if !self.record.phase.is_finished() {
                self.record.finished_at = Some(self.now);
                self.transition(event, phase, Cause { reason, message });
            }
        } else if self.own_job().is_some_and(JobView::is_suspended_by_user) {
            if !is_stopped {
                let why = cause("Suspended", "It is suspended, by its own spec.suspend.");
                self.transition(EventName::Suspended, Phase::Suspended, why);
            }
        } else if has_work && is_stopped {
            self.record.finished_at = None;
            self.transition(
                EventName::Resumed,
                Phase::Pending,
                cause("Resumed", "It needs pods again."),
            );
        } else if !is_stopped && !self.lasts_as_its_pods() && self.has_been_idle() {
            let why = cause("NoPods", "It has no pod that needs quota.");
            self.transition(EventName::Suspended, Phase::Suspended, why);
        }
    }

    /// The top owner, if it is a Job or a JobSet.
    fn own_job(&self) -> Option<&JobView> {
        let mut jobs = self.members.jobs.iter().map(|job| &*job.view);
        jobs.find(|job| job.meta.uid == self.workload.subject.uid)
    }

    /// Whether the work is its pods and nothing else.
    pub(super) fn lasts_as_its_pods(&self) -> bool {
        self.workload.subject.is_pod() || self.workload.subject.is_pod_group()
    }

    /// Asks for a pass at the time when this becomes true.
    pub(super) fn has_been_idle(&mut self) -> bool {
        let Some(due) = self.record.idle_since.map(|since| since + IDLE_AFTER) else {
            return false;
        };
        if self.now < due {
            self.plan.requeue_at(due);
        }
        due <= self.now
    }

    /// Only a Job, a JobSet, a pod and a pod group have one. A pod that was deleted has none.
    fn outcome(&self) -> Option<Outcome> {
        if !self.lasts_as_its_pods() {
            return self.own_job()?.outcome.clone();
        }
        let subject = &self.workload.subject;
        let own = self.members.pods.iter();
        let own = own.filter(|pod| subject.is_pod_group() || pod.meta.uid == subject.uid);
        if own.clone().any(|pod| pod.ending.is_none()) || self.members.has_work() {
            return None;
        }
        let has_succeeded = |pod: &crate::PodView| pod.ending.is_some_and(|it| it.is_success);
        let size = own.clone().next()?.group.and_then(|group| group.size).unwrap_or(1);
        if own.clone().filter(|pod| has_succeeded(pod)).count() >= size as usize {
            let (reason, message) = ("Completed".into(), "Its pods have succeeded.".into());
            return Some(Outcome { is_success: true, reason, message });
        }
        let failed = own.clone().find(|pod| !has_succeeded(pod) && !pod.meta.deleting)?;
        let message = format!(
            "Pod {} {}",
            failed.meta.name,
            failed.trouble.as_deref().unwrap_or("has failed.")
        );
        Some(Outcome { is_success: false, reason: "PodFailed".into(), message })
    }

    pub(super) fn summarize(&mut self, may_start: bool) {
        if may_start && self.record.phase == Phase::Pending {
            let why = Cause::new(QueueReason::Adopted, "It did not wait for quota.");
            self.transition(EventName::Admitted, Phase::Starting, why);
        }
        if self.record.phase == Phase::Starting && self.live_pods().any(|pod| pod.has_started) {
            self.record.started_at.get_or_insert(self.now);
            self.transition(
                EventName::Running,
                Phase::Running,
                cause("Running", "Its pods are running."),
            );
        }
        self.count_pods();

        let is_stopped = self.record.phase.is_held() || self.record.phase.is_finished();
        let trouble = self.live_pods().filter(|_| !is_stopped).find_map(|pod| {
            Some(cause("PodBlocked", format!("Pod {} {}", pod.meta.name, pod.trouble.as_ref()?)))
        });
        if let Some(wait) = self.wait.as_ref().filter(|wait| wait.reason != self.record.reason)
            && wait.reason != QueueReason::WaitingForAdmission.to_string()
        {
            let event = KubeEvent::normal(&wait.reason, &wait.message);
            self.plan.events.push(KubeEvent { warning: wait.needs_attention(), ..event });
        }
        let last = self.record.transitions.last().map(|last| cause(&last.reason, &last.message));
        let Cause { reason, message } = self.wait.take().or(trouble).or(last).unwrap_or_default();
        self.record.reason = reason;
        self.record.message = journal::head(&message, journal::MAX_MESSAGE_BYTES);
    }

    fn count_pods(&mut self) {
        let mut all = self.live.clone();
        self.units.iter().for_each(|unit| add_all(&mut all, &unit.missing));
        let mut tally = PodTally {
            desired: all.0.values().fold(0, |sum, pods| pods.count.saturating_add(sum)),
            active: self.live.0.values().map(|pods| pods.count).sum(),
            ..PodTally::default()
        };
        for ending in self.members.pods.iter().filter_map(|pod| pod.ending) {
            *if ending.is_success { &mut tally.succeeded } else { &mut tally.failed } += 1;
        }
        if let Some(job) = self.own_job() {
            (tally.succeeded, tally.failed) = (job.succeeded, job.failed);
        }
        tally.desired = tally.desired.saturating_add(tally.succeeded);
        self.record.pods = tally;
        // Work that has stopped keeps what it last asked for.
        if !all.0.is_empty() {
            self.record.resources = all.total();
            self.record.resources.remove("pods");
        }
        if !self.members.pods.is_empty() {
            let names = self.members.pods.iter().map(|pod| pod.meta.name.clone());
            self.record.pod_names = names.take(WorkloadRecord::MAX_POD_NAMES).collect();
        }
    }

    /// The garbage collector deletes a Workload with its owner, but not one that it has orphaned.
    pub(super) fn keep_object(&mut self) {
        let is_group = self.workload.subject.is_pod_group();
        let is_orphan = !is_group && self.workload.meta.owner.is_none();
        let is_empty = self.lasts_as_its_pods() && self.members.pods.is_empty();
        if is_orphan || (is_empty && self.has_been_idle()) {
            self.plan.actions.push(Action::DeleteWorkload);
        } else if *self.labels != self.workload.labels {
            self.plan.actions.push(Action::Relabel(self.labels.clone()));
        }
    }
}
