//! Faults that hurt only at one moment of a job's life, which chance would seldom hit.
//!
//! They come after the others, so that no later restart repairs what they have broken.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use slipway_tests::Signal;
use tokio::time::{sleep, timeout};

use crate::evidence::{Evidence, Fate, OWNER, Span, Struck, Work, has_ended, present, text};
use crate::faults::{delete, pods};
use crate::load::jobs::Order;
use crate::relay::Hindrance;
use crate::rig::{Backend, Rig, first};
use crate::witness::Witness;

/// Longer than a job's last attempt, its clean-up and a change of leader.
const LONG_LAG: Duration = Duration::from_secs(12);
/// So many are seldom all on one node.
const RANKS: u32 = 4;
/// Time for a report to reach `status`.
const DELIVERY: Duration = Duration::from_secs(2);

pub struct Ambush<'a> {
    pub rig: &'a Rig,
    pub witness: &'a Witness,
    pub patience: Duration,
}

impl Ambush<'_> {
    pub async fn run(&self) {
        self.strike("LoseNodeUnderRank", self.lose_node_under_rank()).await;
        self.strike("SweepUnwatched", self.sweep_unwatched()).await;
        self.strike("UsurpFromThePast", self.usurp_from_the_past()).await;
        self.strike("KillWithTheOutcome", self.kill_with_the_outcome()).await;
    }

    async fn strike(&self, harm: &str, fault: impl Future<Output = ()>) {
        let since = Timestamp::now();
        fault.await;
        let (harm, span) = (harm.to_owned(), Span { since, until: Timestamp::now() });
        let struck = Struck { harm, span, delays_requests: false };
        self.witness.record.edit(|all| all.faults.push(struck));
    }

    /// The peers crash long before the node is marked, and the job has no retry to spend on them.
    async fn lose_node_under_rank(&self) {
        let order = Order::kept("bereft", Fate::SucceedsAfter(0)).with_ranks(RANKS).held();
        let job = order.create(self.rig, &self.witness.record).await;
        self.until(|all| all.runs_of(&job).count() >= RANKS as usize).await;
        let node = self.witness.record.edit(|all| all.runs_of(&job).next().map(|run| run.node));
        if let Some(node) = node {
            self.rig.nodes.power_off(node, Duration::ZERO).await;
        }
        self.release(&job);
    }

    /// A pod finishes and is deleted while no `training` runs. Only its finalizer keeps the outcome.
    async fn sweep_unwatched(&self) {
        let job = self.start_held("swept").await;
        let both = replicas("training");
        self.kill(&both).await;
        self.release(&job);
        let is_done = |pod: &serde_json::Value| text(pod, OWNER) == job && has_ended(pod);
        self.until(|all| present(&all.pods).into_iter().any(|pod| is_done(pod))).await;
        join_all(pods(self.witness, is_done).iter().map(|pod| delete(self.rig, pod))).await;
        self.revive(&both).await;
        self.until(|all| has_reached(all, &job, "Succeeded")).await;
    }

    /// The standby takes over with caches in which finished jobs still lack their last pod. Only a
    /// read past the cache keeps it from making them again.
    async fn usurp_from_the_past(&self) {
        let [one, other] = replicas("training");
        let leads = self.rig.leads(&*self.rig.services[one].lock().await, "jaxjob").await;
        let (leader, standby) = if leads { (one, other) } else { (other, one) };
        let lag = Hindrance::Lag(u64::MAX, LONG_LAG);
        let _lag = self.rig.hinder(Some(standby), Backend::ApiServer, lag);
        let orders = ["past0", "past1", "past2"].map(|it| Order::kept(it, Fate::SucceedsAfter(1)));
        let jobs = join_all(orders.map(|it| it.create(self.rig, &self.witness.record))).await;
        self.until(|all| {
            let pods = present(&all.pods);
            let has_pod = |job: &String| pods.iter().any(|pod| text(pod, OWNER) == job);
            jobs.iter().all(|job| has_reached(all, job, "Succeeded") && !has_pod(job))
        })
        .await;
        self.kill(&[leader]).await;
        sleep(LONG_LAG).await;
        self.revive(&[leader]).await;
    }

    /// Both replicas of `status` die with a job's last report in hand, and not yet in Postgres.
    async fn kill_with_the_outcome(&self) {
        let job = self.start_held("unwritten").await;
        let is_its = |body: &serde_json::Value| body["data"]["uid"] == job;
        self.until(|all| {
            all.heard.iter().any(|it| is_its(&it.body) && it.body["data"]["phase"] == "Running")
        })
        .await;
        let _stall = self.rig.hinder(None, Backend::Postgres, Hindrance::Stall);
        self.release(&job);
        self.until(|all| has_reached(all, &job, "Succeeded")).await;
        sleep(DELIVERY).await;
        let both = replicas("status");
        self.kill(&both).await;
        self.revive(&both).await;
    }

    /// The UID of a job whose program runs until it is released.
    async fn start_held(&self, name: &str) -> String {
        let order = Order::kept(name, Fate::SucceedsAfter(0)).held();
        let job = order.create(self.rig, &self.witness.record).await;
        self.until(|all| has_reached(all, &job, "Running")).await;
        job
    }

    fn release(&self, job: &str) {
        self.witness.record.edit(|all| {
            if let Some(Work::Training(job)) = all.submitted.get_mut(job).map(|it| &mut it.work) {
                job.is_held = false;
            }
        });
    }

    /// What never comes is left for the checker to name.
    async fn until(&self, holds: impl Fn(&Evidence) -> bool) {
        let _ = timeout(self.patience, self.witness.record.until(holds)).await;
    }

    async fn kill(&self, services: &[usize]) {
        for service in services {
            let process = self.rig.services[*service].lock().await;
            self.witness.stop(&process, Signal::KILL).await;
            self.rig.expire_leases(&process).await;
        }
    }

    async fn revive(&self, services: &[usize]) {
        for service in services {
            *self.rig.services[*service].lock().await = self.rig.serve(*service).await;
        }
    }
}

fn replicas(service: &str) -> [usize; 2] {
    [first(service), first(service) + 1]
}

fn has_reached(all: &Evidence, job: &str, phase: &str) -> bool {
    all.changes_of(job).iter().any(|it| it.record()["phase"] == phase)
}
