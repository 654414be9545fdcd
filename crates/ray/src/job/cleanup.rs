//! Deletes what an attempt has made: all of it before the next attempt, and after the job's end what
//! its deletion rules say.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{Deletion, DeletionPolicy, RayJobSpec, RayJobStatus};
use slipway_resources::time::Saturating;

use super::status::Reason;
use super::submitter::exit_of;
use super::{JobPlanner, release};
use crate::cluster::{LOST_AFTER, stopping};
use crate::json::items;
use crate::observe::{ClusterView, PodView};
use crate::plan::{Action, JobAction, Patch};

/// How long after the job's end its submitter may go on printing the log.
const SUBMITTER_GRACE: SignedDuration = SignedDuration::from_secs(30);
/// In one pass. The garbage collector deletes pods that were not orphaned too.
const MAX_DELETES: usize = 100;
const USUAL_HISTORY_LAG: SignedDuration = SignedDuration::from_secs(15);

impl JobPlanner<'_> {
    /// The next attempt begins only once nothing of the last one can run.
    pub(super) fn clear_ended_attempt(&mut self) {
        if self.record.run.as_ref().is_some_and(|run| run.has_ended) {
            self.delete_cluster();
            self.children.submitters.iter().for_each(|pod| self.delete_submitter(pod));
            self.forget_attempt_if_gone();
        }
    }

    pub(super) fn clean_up(&mut self) {
        self.plan.actions.extend(release(self.job));
        let ended_at = self.plan.status.end_time.as_ref().map_or(self.job.created, |time| time.0);
        let rules = rules(self.spec, &self.plan.status, self.record.phase);
        let rules = rules.into_iter().filter(|_| self.invalid.is_none());
        let due = Vec::from_iter(rules.map(|(policy, delay)| (policy, ended_at.plus(delay))));
        let due = due.into_iter().filter(|(_, time)| self.is_due(*time)).max();
        let must_stop =
            self.lacks_grant() || self.record.run.as_ref().is_some_and(|run| run.is_unstopped);
        let has_grace = |it: &mut Self| !must_stop && !it.is_due(ended_at.plus(SUBMITTER_GRACE));
        if self.is_printing() && has_grace(self) {
            return;
        }
        for pod in self.children.submitters.iter().filter(|pod| !pod.is_terminal) {
            // A pod's phase follows its container's exit, and deleting it then would lose its log.
            if pod.ended.is_none() || !has_grace(self) {
                self.delete_submitter(pod);
            }
        }
        match due {
            Some((Deletion::DeleteCluster | Deletion::DeleteSelf, _)) => self.delete_cluster(),
            _ if must_stop || self.own_cluster().is_none() => self.delete_cluster(),
            Some((Deletion::DeleteWorkers, _)) => self.suspend_workers(),
            _ => {}
        }
        if let Some((Deletion::DeleteSelf, since)) = due {
            self.delete_self(since);
        }
        self.note_kept_quota();
        self.forget_attempt_if_gone();
    }

    /// Whether the submitter still follows the log of a job that Ray has had.
    fn is_printing(&self) -> bool {
        let Some(run) = self.record.run.as_ref().filter(|run| run.submitted_at.is_some()) else {
            return false;
        };
        self.submitter_pod(run).is_some_and(|pod| pod.is_live() && exit_of(run, pod).is_none())
    }

    /// The object is the only record of the outcome until history has it.
    fn delete_self(&mut self, due: Timestamp) {
        let was_finished = self.observed.view.record().is_some_and(|it| it.phase.is_finished());
        if was_finished && (self.children.is_stored || !self.observed.rules.keeps_history) {
            self.act(JobAction::DeleteSelf);
        } else if self.is_due(due.plus(USUAL_HISTORY_LAG)) {
            self.wait_for(Reason::WaitingForHistory, "It is deleted once history has it.");
        }
    }

    fn suspend_workers(&mut self) {
        let Some(cluster) = self.own_cluster().map(|cluster| &cluster.object) else { return };
        let mut groups = items(&cluster.spec["workerGroupSpecs"]).to_vec();
        if groups.iter().any(|group| group.is_object() && group["suspend"] != true) {
            groups.iter_mut().for_each(|group| group["suspend"] = true.into());
            let version = json!({"resourceVersion": cluster.meta.version.to_string()});
            let mut patch = Patch::metadata(&cluster.meta, version);
            patch.body["spec"] = json!({"workerGroupSpecs": groups});
            let message = format!("Suspended the workers of {}", cluster.key.name);
            self.act(Action::PatchCluster(patch.with_event("SuspendedWorkers", message)));
        }
        self.pods().for_each(|pod| self.abandon_if_stuck(pod));
    }

    fn note_kept_quota(&mut self) {
        let grant = self.record.claim.as_ref().and_then(|claim| claim.open_grant());
        let queue = grant.and_then(|grant| grant.queue.as_ref());
        let is_deleted =
            self.plan.actions.iter().any(|it| matches!(it, Action::DeleteCluster { .. }));
        let kept = self.own_cluster().filter(|it| !it.object.meta.deleting && !is_deleted);
        if let Some((queue, cluster)) = queue.zip(kept) {
            let name = &cluster.object.key.name;
            let message = format!("Cluster {name} stays, and holds its quota in queue {queue}.");
            self.wait_for(Reason::PodStopping, message);
        }
    }

    fn delete_cluster(&mut self) {
        match self.own_cluster() {
            Some(cluster) if !cluster.object.meta.deleting => {
                // Ray would drain each node for 30 s, with nothing left to run.
                let pods = self.pods().filter(|pod| !pod.has_own_shutdown && !pod.meta.deleting);
                let skip_drain = pods.map(|pod| pod.meta.clone()).collect();
                self.act(Action::DeleteCluster {
                    cluster: cluster.object.meta.clone(),
                    skip_drain,
                });
            }
            Some(cluster) => {
                self.unfinished_pods().for_each(|pod| self.abandon_if_stuck(pod));
                let ClusterView { object, status, .. } = cluster;
                let message =
                    format!("Waiting for cluster {} to go. {}", object.key.name, status.reason);
                self.wait_for(Reason::PodStopping, message.trim_end());
            }
            None => self.remove_leftovers(),
        }
    }

    /// Deletes the pods of an own cluster that has gone, which someone may have orphaned.
    pub(super) fn remove_leftovers(&mut self) {
        for pod in self.unfinished_pods().filter(|pod| !pod.cluster.name.is_empty()) {
            if pod.meta.deleting {
                self.abandon_if_stuck(pod);
            } else if self.plan.actions.len() < MAX_DELETES {
                let (cluster, pod) = (pod.cluster.name.clone(), pod.meta.clone());
                self.act(JobAction::DeleteLeftover { cluster, pod });
            }
        }
        let first =
            self.unfinished_pods().min_by_key(|pod| (pod.problem.is_none(), &pod.meta.name));
        first.into_iter().for_each(|pod| self.wait_for(Reason::PodStopping, stopping(pod)));
    }

    fn forget_attempt_if_gone(&mut self) {
        if self.record.run.is_none() {
            return;
        }
        let disowned = self.children.cluster.as_ref().filter(|_| self.cluster().is_none());
        if let Some(cluster) =
            disowned.filter(|_| self.children.pods.iter().any(|pod| !pod.is_terminal))
        {
            let name = &cluster.object.key.name;
            let message = format!(
                "Cluster {name} is no longer the job's, and may run its last attempt. Delete that cluster."
            );
            self.wait_for(Reason::PodStopping, message);
        } else if self.own_cluster().is_none() && self.unfinished_pods().next().is_none() {
            self.record.run = None;
            self.plan.max_unfinished_pods = Some(0);
        } else if !self.record.phase.is_finished() {
            self.wait_for(Reason::PodStopping, "The pods of the last attempt are stopping.");
        }
    }

    /// Deletes what a request that was delayed has made after its time, and superseded submitters.
    pub(super) fn delete_strays(&mut self) {
        let run = self.record.run.clone().unwrap_or_default();
        for ClusterView { object, .. } in self.children.owned_clusters.iter().map(|it| &**it) {
            if object.key.name != run.cluster && !object.meta.deleting {
                let cluster = object.meta.clone();
                self.act(Action::DeleteCluster { cluster, skip_drain: Vec::new() });
            }
        }
        // Once the attempt has ended, its clean-up decides.
        if run.has_ended || self.record.phase.is_finished() {
            return;
        }
        let latest = run.submitter.map(|submitter| submitter.pod);
        let strays =
            self.children.submitters.iter().filter(|it| latest.as_ref() != Some(&it.meta.name));
        strays.for_each(|pod| self.delete_submitter(pod));
    }

    /// Gives up a terminating pod whose node does not stop it.
    pub(super) fn abandon_if_stuck(&mut self, pod: &PodView) {
        let delay = if pod.is_unreachable { SignedDuration::ZERO } else { LOST_AFTER };
        if pod.grace_ends_at.is_some_and(|time| self.is_due(time.plus(delay))) {
            self.abandon(pod);
        }
    }

    pub(super) fn abandon(&mut self, pod: &PodView) {
        // A pod that has been deleted by force already stays only for its finalizers.
        if !pod.meta.deleting || pod.grace_ends_at.is_some() {
            self.act(JobAction::Abandon {
                cluster: pod.cluster.name.clone(),
                pod: pod.meta.clone(),
            });
        }
    }
}

/// The deletions that a finished job asks for, each with its delay.
fn rules(
    spec: &RayJobSpec,
    status: &RayJobStatus,
    phase: Phase,
) -> Vec<(Deletion, SignedDuration)> {
    let delay = |seconds: Option<i32>| SignedDuration::from_secs(seconds.unwrap_or(0).into());
    let ttl = delay(spec.ttl_seconds_after_finished);
    let Some(strategy) = spec.deletion_strategy.as_ref().filter(|_| spec.own_cluster().is_some())
    else {
        let shuts_down = spec.shutdown_after_job_finishes == Some(true);
        return Vec::from_iter(shuts_down.then_some((Deletion::DeleteCluster, ttl)));
    };
    let legacy =
        if phase == Phase::Succeeded { &strategy.on_success } else { &strategy.on_failure };
    let legacy = legacy.iter().map(|DeletionPolicy { policy }| (policy, ttl));
    let matching = strategy.deletion_rules.iter().filter(|rule| {
        rule.condition.job_status.as_ref() == Some(&status.job_status)
            || rule.condition.job_deployment_status.as_ref() == Some(&status.job_deployment_status)
    });
    let matching = matching.map(|rule| (&rule.policy, delay(rule.condition.ttl_seconds)));
    legacy
        .chain(matching)
        .filter_map(|(policy, delay)| Some((policy.parse().ok()?, delay)))
        .collect()
}
