//! A RayCluster's status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;
use slipway_reconcile::{KubeEvent, journal};
use slipway_resources::quantity::Quantity;
use slipway_resources::ray::{HeadInfo, RayClusterStatus, WorkerGroupSpec};

use super::waiting::Waits;
use super::{ClusterPlanner, Observed, phase, queue, waiting};
use crate::json::items;
use crate::observe::PodView;
use crate::plan::{Plan, set_condition};
use crate::record::{Reason, State};
use crate::render::is_gpu;

pub const SUSPENDING: &str = "RayClusterSuspending";
const SUSPENDED: &str = "RayClusterSuspended";
pub const PROVISIONED: &str = "RayClusterProvisioned";
const REPLICA_FAILURE: &str = "ReplicaFailure";
/// More ports than a valid spec can have. Others may add ports to the Service.
const MAX_ENDPOINTS: usize = 256;

/// Reports an invalid spec. The cluster's pods are left as they are.
pub fn set_invalid(plan: &mut Plan<RayClusterStatus>, observed: &Observed, refusal: &str) {
    let before = plan.status.reason.clone();
    let state = phase::invalid(observed, queue::is_queued(&plan.status), refusal);
    phase::enter(plan, observed, state);
    set_not_ready(plan, observed, &format!("The spec is not valid: {refusal}"));
    if plan.status.reason != before {
        plan.events.push(KubeEvent::warning("InvalidRayClusterSpec", refusal));
    }
}

/// Marks the cluster as not ready, with this reason. The rest of its status is unchanged.
pub fn set_not_ready(plan: &mut Plan<RayClusterStatus>, observed: &Observed, why: &str) {
    plan.status.reason = journal::head(why, journal::MAX_MESSAGE_BYTES);
    plan.status.state.clear();
    set_generation_and_time(&mut plan.status, observed);
}

impl ClusterPlanner<'_> {
    pub(super) fn write_status(&mut self, suspends: bool) {
        self.set_counts(suspends);
        self.set_head_info();
        let now = self.observed.now;
        let is_empty = self.observed.pods.is_empty();
        let Waits { head: head_wait, cluster: wait, starting_pod } = self.waits();
        if let Some(pod) = starting_pod {
            self.schedule_warning_lookup(pod);
        }
        if let Some(backoff) = self.memory.backoffs.next(now) {
            self.plan.requeue_at(backoff.until);
        }
        let stopping = self.observed.pods.first().map(|pod| waiting::stopping(pod));
        let is_queued = !suspends && queue::is_queued(&self.plan.status);
        let record = self.plan.status.slipway.as_ref().filter(|_| is_queued);
        let queued = record.map(|it| State::queued(it, self.queue_wait.clone(), stopping.clone()));
        let wait = queued.as_ref().map(|state| state.message.clone()).or(wait);
        let status = &mut self.plan.status;
        let is_provisioned =
            !suspends && !is_queued && (wait.is_none() || status.holds(PROVISIONED));
        let refusal = self.memory.refusal.as_ref();
        status.conditions.retain(|it| it.type_ != REPLICA_FAILURE || refusal.is_some());
        let mut set = |type_, is_true, reason: &str, message: &str| {
            set_condition(&mut status.conditions, type_, is_true, reason, message, now)
        };
        match &head_wait {
            None => set("HeadPodReady", true, "HeadPodRunningAndReady", ""),
            Some(why) if self.observed.pods.iter().any(|pod| pod.is_head) => {
                set("HeadPodReady", false, "ContainersNotReady", why)
            }
            Some(why) => set("HeadPodReady", false, "HeadPodNotFound", why),
        };
        match is_provisioned {
            true => set(PROVISIONED, true, "AllPodRunningAndReadyFirstTime", ""),
            false => set(PROVISIONED, false, "RayClusterPodsProvisioning", ""),
        }
        set(SUSPENDING, suspends && !is_empty, SUSPENDING, "");
        set(SUSPENDED, suspends && is_empty, SUSPENDED, "");
        if let Some(refusal) = refusal {
            set(REPLICA_FAILURE, true, Reason::RequestRefused.as_str(), &refusal.message);
        }

        let (state, reason) = match (suspends, wait) {
            (true, _) if is_empty => ("suspended", String::new()),
            (true, _) => ("", stopping.unwrap_or_default()),
            (false, None) => ("ready", String::new()),
            (false, Some(why)) => ("", why),
        };
        if status.state != state && !state.is_empty() {
            status.state_transition_times.insert(state.into(), Time(now));
        }
        status.state = state.into();
        status.reason = reason;
        let state = queued.unwrap_or_else(|| self.state(suspends));
        phase::enter(&mut self.plan, self.observed, state);
        set_generation_and_time(&mut self.plan.status, self.observed);
    }

    fn set_counts(&mut self, suspends: bool) {
        let spec = &self.cluster.spec;
        let workers = |is: fn(&PodView) -> bool| {
            self.pods().filter(|pod| !pod.is_head && is(pod)).count() as i32
        };
        let ready = workers(PodView::is_ready);
        let available = workers(|pod| pod.is_live() && pod.running);
        let groups = || spec.worker_group_specs.iter().filter(|group| group.suspend != Some(true));
        let pods = |replicas: fn(&WorkerGroupSpec) -> i32| {
            let each = groups().map(|group| replicas(group).saturating_mul(group.hosts() as i32));
            each.fold(0, i32::saturating_add)
        };
        let requests = self.cluster.requests();
        let total = |is: fn(&str) -> bool| -> Option<Quantity> {
            Some(requests.iter().filter(|(name, _)| is(name)).map(|(_, amount)| *amount).sum())
        };
        let status = &mut self.plan.status;
        status.ready_worker_replicas = ready;
        status.available_worker_replicas = available;
        status.desired_worker_replicas =
            if suspends { 0 } else { pods(|group| group.desired_replicas() as i32) };
        status.min_worker_replicas = pods(|group| group.min_replicas.unwrap_or(0));
        status.max_worker_replicas = pods(|group| group.max_replicas.unwrap_or(i32::MAX));
        status.desired_cpu = total(|name| name == "cpu");
        status.desired_memory = total(|name| name == "memory");
        status.desired_gpu = total(is_gpu);
        status.desired_tpu = total(|name| name == "google.com/tpu");
    }

    fn set_head_info(&mut self) {
        let (pod_name, pod_ip) =
            self.head().map(|pod| (pod.meta.name.clone(), pod.ip.clone())).unwrap_or_default();
        let service_name = self.cluster.head_service_name();
        let spec = self.head_service().map_or(&Value::Null, |view| &view.spec);
        let service_ip = match spec["clusterIP"].as_str().unwrap_or_default() {
            "None" => pod_ip.clone(),
            ip => ip.to_owned(),
        };
        let endpoint = |port: &Value| {
            let number = port.get("nodePort").or(port.get("targetPort"))?;
            let number = number.as_str().map_or_else(|| number.to_string(), str::to_owned);
            Some((port["name"].as_str()?.to_owned(), number))
        };
        self.plan.status.endpoints =
            items(&spec["ports"]).iter().filter_map(endpoint).take(MAX_ENDPOINTS).collect();
        self.plan.status.head = HeadInfo { pod_name, pod_ip, service_name, service_ip };
    }
}

fn set_generation_and_time(status: &mut RayClusterStatus, observed: &Observed) {
    status.observed_generation = observed.view.object.generation;
    if *status != observed.view.status {
        status.last_update_time = Some(Time(observed.now));
    }
}
