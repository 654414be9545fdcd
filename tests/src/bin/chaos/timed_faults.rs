//! Faults that matter only at one moment of a job's life, which random faults would seldom hit.
//!
//! They come after the random ones, so that no later restart hides what they break.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use slipway_tests::Signal;
use tokio::time::{sleep, timeout};

use crate::evidence::{
    Evidence, InjectedFault, OWNER, Script, TimeRange, Work, has_ended, present, text,
};
use crate::faults::{delete, pods};
use crate::load::jobs::JobSpec;
use crate::observer::Observer;
use crate::proxy::NetworkFault;
use crate::system::{Backend, System, first_replica};

/// Longer than a job's last attempt, its clean-up and a change of leader.
const LONG_LAG: Duration = Duration::from_secs(12);
/// Enough ranks that they are seldom all on one node.
const RANKS: u32 = 4;
/// Time for a report to reach `status`.
const DELIVERY: Duration = Duration::from_secs(2);

pub struct TimedFaults<'a> {
    pub system: &'a System,
    pub observer: &'a Observer,
    pub idle_limit: Duration,
}

impl TimedFaults<'_> {
    pub async fn run(&self) {
        self.inject("LoseNodeOfRank", self.lose_node_of_rank()).await;
        self.inject("DeletePodWhileTrainingIsDown", self.delete_pod_while_training_is_down()).await;
        self.inject("FailOverToStaleCache", self.fail_over_to_stale_cache()).await;
        self.inject("KillStatusBeforeWrite", self.kill_status_before_write()).await;
    }

    async fn inject(&self, kind: &str, fault: impl Future<Output = ()>) {
        let since = Timestamp::now();
        fault.await;
        let kind = kind.to_owned();
        let span = TimeRange { since, until: Timestamp::now() };
        let struck = InjectedFault { kind, span, delays_requests: false };
        self.observer.evidence_log.edit(|all| all.faults.push(struck));
    }

    /// The rank's peers crash long before the node is marked unreachable, and the job has no
    /// retries.
    async fn lose_node_of_rank(&self) {
        let workload =
            JobSpec::kept("lost-node", Script::SucceedsAfter(0)).with_ranks(RANKS).held();
        let job = workload.create(self.system, &self.observer.evidence_log).await;
        self.until(|all| all.runs_of(&job).count() >= RANKS as usize).await;
        let node =
            self.observer.evidence_log.edit(|all| all.runs_of(&job).next().map(|run| run.node));
        if let Some(node) = node {
            self.system.nodes.power_off(node, Duration::ZERO).await;
        }
        self.release(&job);
    }

    /// A pod finishes and is deleted while no `training` runs. Only its finalizer keeps the outcome.
    async fn delete_pod_while_training_is_down(&self) {
        let job = self.start_held("swept").await;
        let both = replicas("training");
        self.kill(&both).await;
        self.release(&job);
        let is_done = |pod: &serde_json::Value| text(pod, OWNER) == job && has_ended(pod);
        self.until(|all| present(&all.pods).into_iter().any(|pod| is_done(pod))).await;
        join_all(pods(self.observer, is_done).iter().map(|pod| delete(self.system, pod))).await;
        self.restart(&both).await;
        self.until(|all| has_reached(all, &job, "Succeeded")).await;
    }

    /// The standby takes over with caches in which finished jobs still lack their last pod. Only an
    /// uncached read keeps it from creating those pods again.
    async fn fail_over_to_stale_cache(&self) {
        let [one, other] = replicas("training");
        let leads = self.system.leads(&*self.system.services[one].lock().await, "jaxjob").await;
        let (leader, standby) = if leads { (one, other) } else { (other, one) };
        let lag = NetworkFault::Lag(u64::MAX, LONG_LAG);
        let _lag = self.system.inject_network_fault(Some(standby), Backend::ApiServer, lag);
        let workloads =
            ["past0", "past1", "past2"].map(|it| JobSpec::kept(it, Script::SucceedsAfter(1)));
        let jobs =
            join_all(workloads.map(|it| it.create(self.system, &self.observer.evidence_log))).await;
        self.until(|all| {
            let pods = present(&all.pods);
            let has_pod = |job: &String| pods.iter().any(|pod| text(pod, OWNER) == job);
            jobs.iter().all(|job| has_reached(all, job, "Succeeded") && !has_pod(job))
        })
        .await;
        self.kill(&[leader]).await;
        sleep(LONG_LAG).await;
        self.restart(&[leader]).await;
    }

    /// Both replicas of `status` die after receiving a job's last report, and before storing it.
    async fn kill_status_before_write(&self) {
        let job = self.start_held("unwritten").await;
        let is_its = |body: &serde_json::Value| body["data"]["uid"] == job;
        self.until(|all| {
            all.published_events
                .iter()
                .any(|it| is_its(&it.body) && it.body["data"]["phase"] == "Running")
        })
        .await;
        let _stall = self.system.inject_network_fault(None, Backend::Postgres, NetworkFault::Stall);
        self.release(&job);
        self.until(|all| has_reached(all, &job, "Succeeded")).await;
        sleep(DELIVERY).await;
        let both = replicas("status");
        self.kill(&both).await;
        self.restart(&both).await;
    }

    /// The UID of a job whose program runs until it is released.
    async fn start_held(&self, name: &str) -> String {
        let workload = JobSpec::kept(name, Script::SucceedsAfter(0)).held();
        let job = workload.create(self.system, &self.observer.evidence_log).await;
        self.until(|all| has_reached(all, &job, "Running")).await;
        job
    }

    fn release(&self, job: &str) {
        self.observer.evidence_log.edit(|all| {
            if let Some(Work::Training(job)) = all.submitted.get_mut(job).map(|it| &mut it.work) {
                job.is_held = false;
            }
        });
    }

    /// A timeout is ignored here, since the checker reports what is missing.
    async fn until(&self, holds: impl Fn(&Evidence) -> bool) {
        let _ = timeout(self.idle_limit, self.observer.evidence_log.until(holds)).await;
    }

    async fn kill(&self, services: &[usize]) {
        for service in services {
            let process = self.system.services[*service].lock().await;
            self.observer.stop(&process, Signal::KILL).await;
            self.system.expire_leases(&process).await;
        }
    }

    async fn restart(&self, services: &[usize]) {
        for service in services {
            *self.system.services[*service].lock().await = self.system.serve(*service).await;
        }
    }
}

fn replicas(service: &str) -> [usize; 2] {
    [first_replica(service), first_replica(service) + 1]
}

fn has_reached(all: &Evidence, job: &str, phase: &str) -> bool {
    all.changes_of(job).iter().any(|it| it.record()["phase"] == phase)
}
