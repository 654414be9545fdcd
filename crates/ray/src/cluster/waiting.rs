//! Describes what a cluster waits for.

use serde_json::Value;
use slipway_reconcile::slow_start;

use super::ClusterPlanner;
use crate::memory::LastWarning;
use crate::observe::PodView;
use crate::plan::Action;

/// Each message is `None` if there is nothing to wait for.
pub(super) struct Waits<'a> {
    pub head: Option<String>,
    pub cluster: Option<String>,
    /// The pod whose start the messages describe.
    pub starting_pod: Option<&'a PodView>,
}

impl<'a> ClusterPlanner<'a> {
    /// The replica counts in the planned status must be up to date.
    pub(super) fn waits(&self) -> Waits<'a> {
        let backoff = self.memory.backoffs.next(self.observed.now).map(|it| it.message.clone());
        let head = match self.head() {
            Some(head) if head.is_ready() => None,
            Some(head) if head.is_live() => Some(self.why_not_running(head).unwrap_or_else(|| {
                format!("Waiting for the head pod {} to be ready.", head.meta.name)
            })),
            Some(head) if head.meta.deleting && self.cluster.is_fault_tolerant() => {
                Some(stopping(head) + " If its node is gone for good, delete it with --force.")
            }
            Some(head) if head.meta.deleting => Some(stopping(head)),
            Some(head) => backoff.clone().or(Some(super::why_ended(head))),
            None => {
                backoff.clone().or(self.withheld.clone()).or(Some("There is no head pod.".into()))
            }
        };
        let mut starting_pod = self.head().filter(|head| head.is_live() && !head.ready);
        let refusal = self.memory.refusal.as_ref().map(|refusal| refusal.message.clone());
        let mut cluster = refusal.or(head.clone()).or_else(|| self.service_wait());
        let ready = self.plan.status.ready_worker_replicas;
        let desired = self.plan.status.desired_worker_replicas;
        if cluster.is_none() && ready < desired {
            starting_pod = self.worst_unready_pod().filter(|_| backoff.is_none());
            let why =
                backoff.or(self.withheld.clone()).or_else(|| self.why_not_running(starting_pod?));
            cluster = why.or_else(|| Some(format!("{ready} of {desired} workers are ready.")));
        }
        Waits { head, cluster, starting_pod }
    }

    /// Why the head Service does not select the head. Workers and clients can reach it no other
    /// way.
    pub(super) fn service_wait(&self) -> Option<String> {
        let head = self.head()?;
        let name = self.cluster.head_service_name();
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

    /// Looks up the kubelet's Warning Events about a pod from time to time, while its status does
    /// not explain why it is slow to start.
    pub(super) fn schedule_warning_lookup(&mut self, pod: &PodView) {
        if !needs_warning(pod) {
            return;
        }
        let last_lookup = self.last_warning(pod).map(|it| it.looked_up_at);
        match slow_start::next_look(pod.created, last_lookup) {
            time if time > self.observed.now => self.plan.requeue_at(time),
            _ => self.plan.actions.push(Action::LookUpWarning(pod.meta.clone())),
        }
    }

    fn worst_unready_pod(&self) -> Option<&'a PodView> {
        let unready = self.pods().filter(|pod| !pod.meta.deleting && !pod.is_ready());
        unready.min_by_key(|it| (it.problem.is_none(), it.delay.is_none(), it.created))
    }

    fn why_not_running(&self, pod: &PodView) -> Option<String> {
        let why = pod.problem.as_ref().or(pod.delay.as_ref())?;
        let last = self.last_warning(pod).filter(|_| needs_warning(pod));
        Some(match last.and_then(|last| last.warning.as_ref()) {
            Some(warning) => format!("{why} Its last warning was {warning}"),
            None => why.clone(),
        })
    }

    fn last_warning(&self, pod: &PodView) -> Option<&LastWarning> {
        self.memory.last_warning.as_ref().filter(|it| it.pod.uid == pod.meta.uid)
    }
}

fn needs_warning(pod: &PodView) -> bool {
    pod.is_initializing && pod.problem.is_none()
}

pub fn stopping(pod: &PodView) -> String {
    let name = &pod.meta.name;
    match (pod.finalizers.first(), &pod.problem) {
        (Some(finalizer), _) => {
            format!("Waiting for pod {name} to lose its finalizer {finalizer}.")
        }
        (None, Some(problem)) => format!("Waiting for pod {name} to stop. {problem}"),
        (None, None) => format!("Waiting for pod {name} to stop."),
    }
}
