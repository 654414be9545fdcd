//! Says in plain words what a cluster waits for.

use serde_json::Value;
use slipway_reconcile::slow_start;

use super::ClusterPlanner;
use crate::observe::PodView;
use crate::plan::Action;

impl ClusterPlanner<'_> {
    /// What the head waits for, and what the whole cluster does.
    pub(super) fn waits(&mut self) -> (Option<String>, Option<String>) {
        let backoff = self.memory.backoffs.next(self.observed.now).cloned();
        let backoff = backoff.filter(|it| !self.plan.has_come(it.until, self.observed.now));
        let backoff = backoff.map(|backoff| backoff.message);
        let head = match self.head() {
            Some(head) if head.is_ready() => None,
            Some(head) if head.is_live() => Some(self.why_not_running(head).unwrap_or_else(|| {
                format!("Waiting for the head pod {} to be ready.", head.meta.name)
            })),
            Some(head) if head.meta.deleting && self.cluster.is_fault_tolerant() => Some(format!(
                "{} If its node is gone for good, delete it with --force.",
                stopping(head)
            )),
            Some(head) if head.meta.deleting => Some(stopping(head)),
            Some(head) => backoff.clone().or(Some(super::why_ended(head))),
            None => backoff.clone().or(Some("There is no head pod.".into())),
        };
        let refusal = self.observed.refusal.map(str::to_owned);
        let whole = refusal.or(head.clone()).or_else(|| self.service_wait());
        (head, whole.or_else(|| self.workers_wait(backoff)))
    }

    /// Workers and callers reach the head only through its Service.
    pub(super) fn service_wait(&self) -> Option<String> {
        let (head, name) = (self.head()?, self.cluster.head_service_name());
        let Some(service) = self.head_service() else {
            return Some(format!("Waiting for the Service {name}."));
        };
        let selector = service.spec["selector"].as_object().filter(|it| !it.is_empty());
        let has =
            |(key, value): (&String, &Value)| head.labels.get(key).is_some_and(|it| value == it);
        let selects = selector.is_some_and(|selector| selector.iter().all(has));
        (!selects)
            .then(|| format!("The Service {name} does not select the head {}.", head.meta.name))
    }

    fn workers_wait(&mut self, backoff: Option<String>) -> Option<String> {
        let status = &self.plan.status;
        let (ready, desired) = (status.ready_worker_replicas, status.desired_worker_replicas);
        if ready >= desired {
            return None;
        }
        let late = self.pods().filter(|pod| !pod.meta.deleting && !pod.is_ready());
        let worst = late.min_by_key(|it| (it.problem.is_none(), it.delay.is_none(), it.created));
        let why = backoff.or_else(|| self.why_not_running(worst?));
        Some(why.unwrap_or_else(|| format!("{ready} of {desired} workers are ready.")))
    }

    fn why_not_running(&mut self, pod: &PodView) -> Option<String> {
        if pod.problem.is_some() || !pod.is_being_set_up {
            return pod.problem.clone().or(pod.delay.clone());
        }
        let last_warning = self
            .memory
            .last_warning
            .as_ref()
            .filter(|last_warning| last_warning.pod.uid == pod.meta.uid);
        let due = slow_start::next_look(
            pod.created,
            last_warning.map(|last_warning| last_warning.looked_up_at),
        );
        if self.plan.has_come(due, self.observed.now) {
            self.plan.actions.push(Action::LookUpWarning(pod.meta.clone()));
        }
        let delay = pod.delay.clone()?;
        Some(match last_warning.and_then(|last_warning| last_warning.warning.as_ref()) {
            Some(warning) => format!("{delay} Its last warning was {warning}"),
            None => delay,
        })
    }
}

pub(super) fn stopping(pod: &PodView) -> String {
    let name = &pod.meta.name;
    match (pod.finalizers.first(), &pod.problem) {
        (Some(finalizer), _) => {
            format!("Waiting for pod {name} to lose its finalizer {finalizer}.")
        }
        (None, Some(problem)) => format!("Waiting for pod {name} to stop. {problem}"),
        (None, None) => format!("Waiting for pod {name} to stop."),
    }
}
