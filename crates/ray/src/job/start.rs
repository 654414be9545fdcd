//! Begins an attempt, and provides its cluster.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use slipway_resources::lifecycle::{Phase, last_step};
use slipway_resources::ray::{JOB_FINALIZER, Run, SubmissionMode};

use super::JobPlanner;
use super::status::{self, Reason};
use crate::cluster::PROVISIONED;
use crate::observe::own_annotation::{CURRENT_FORMAT, FORMAT};
use crate::plan::{Action, JobAction, Patch, child_actions, suffix};
use crate::render::ParsedCluster;

impl JobPlanner<'_> {
    pub(super) fn start(&mut self, may_start: bool) {
        if self.record.phase.is_held() || self.invalid.is_some() {
            return;
        }
        if self.record.run.is_none() && may_start && self.has_backed_off() {
            self.begin();
        }
        let Some(run) = self.run().filter(|run| run.stop.is_none()).cloned() else { return };
        self.add_finalizer();
        if run.head.is_some() {
            return self.provide_submitter();
        }
        if let Some(refusal) = self.observed.refusal {
            self.wait_for(Reason::RequestRefused, &refusal.message);
        }
        self.provide_cluster(&run);
        // The deadline of an attempt that has only just begun needs its timer too.
        self.stop_if_due();
    }

    fn has_backed_off(&mut self) -> bool {
        let Some(until) = self.record.backoff.map(|backoff| backoff.until) else { return true };
        let is_due = self.is_due(until);
        if !is_due {
            let last = last_step(&self.record.transitions).map_or("", |step| &step.message);
            self.wait_for(
                Reason::BackOff,
                format!("The next attempt begins at {until:.0}. {last}"),
            );
        }
        is_due
    }

    fn begin(&mut self) {
        self.inquire();
        let number = self.record.past_attempts.saturating_add(1);
        let (meta, mode) = (&self.job.meta, self.spec.mode());
        let generated = |purpose: &str| {
            format!("{}-{}", meta.name, suffix(&json!([meta.uid, meta.version, purpose])))
        };
        let shared = self.spec.selected_cluster();
        let id = match self.spec.given_id() {
            id if mode == SubmissionMode::InteractiveMode => id.unwrap_or_default().to_owned(),
            // A cluster that outlives an attempt remembers its id.
            Some(id) if shared.is_some() && number > 1 => format!("{id:.117}-{number}"),
            Some(id) => id.to_owned(),
            None => generated("id"),
        };
        self.record.run = Some(Run {
            number,
            mode,
            cluster: shared.map_or_else(|| generated("cluster"), str::to_owned),
            is_shared: shared.is_some(),
            id,
            since: self.now,
            ..Run::default()
        });
        if self.record.phase == Phase::Pending {
            self.record.phase = Phase::Starting;
        }
        status::clear_attempt(&mut self.plan.status);
        self.plan.status.start_time.get_or_insert(Time(self.now));
    }

    /// `slipway release-pods` tells our finalizer from KubeRay's by the annotation.
    fn add_finalizer(&mut self) {
        let job = self.job;
        if job.has_finalizer(JOB_FINALIZER) && job.annotation(FORMAT).is_some() {
            return;
        }
        let others = job.finalizers.iter().map(String::as_str).filter(|it| *it != JOB_FINALIZER);
        let metadata = json!({
            "finalizers": Vec::from_iter(others.chain([JOB_FINALIZER])),
            "annotations": {FORMAT: CURRENT_FORMAT},
            "resourceVersion": job.meta.version.to_string(),
        });
        self.act(JobAction::Patch(Patch::metadata(&job.meta, metadata)));
    }

    fn provide_cluster(&mut self, run: &Run) {
        let name = &run.cluster;
        let Some(cluster) = self.cluster() else {
            if run.is_shared {
                let message = format!("RayCluster {name} does not exist in this namespace.");
                return self.wait_for(Reason::ClusterNotFound, message);
            }
            // Someone deleted the cluster before it was used, and its pods still hold the quota.
            if self.unfinished_pods().next().is_some() {
                return self.remove_leftovers();
            }
            if self.spec.own_cluster().is_none() || self.spec.mode() != run.mode {
                return self.drop_unused_attempt();
            }
            if self.fits_grant(|_| true) {
                self.act(Action::CreateCluster(self.submission(run).cluster().manifest()));
            }
            return self.wait_for(Reason::ClusterNotReady, format!("Creating cluster {name}."));
        };
        if !self.is_cluster_ready() {
            let held_back = self.children.clusters_held_back.as_ref().map(ToString::to_string);
            let why = match cluster.status.reason.as_str() {
                _ if cluster.object.meta.deleting => "It is being deleted.".to_owned(),
                _ if cluster.status.state == "suspended" => "It is suspended.".to_owned(),
                "" => held_back.unwrap_or_else(|| "Its pods are starting.".to_owned()),
                reason => reason.to_owned(),
            };
            self.wait_for(Reason::ClusterNotReady, format!("Cluster {name} is not ready. {why}"));
        } else if run.mode == SubmissionMode::InteractiveMode {
            let message = match run.id.as_str() {
                "" => format!("Submit a job to cluster {name}, and set spec.jobId to its id."),
                id => {
                    format!("Submit a job with the id {id} to cluster {name}, or edit spec.jobId.")
                }
            };
            self.wait_for(Reason::WaitingForSubmission, message);
        } else {
            self.wait_for(Reason::Submitting, format!("Asking the dashboard of cluster {name}."));
        }
    }

    /// An edit has come between the attempt's beginning and its cluster, so it begins again.
    fn drop_unused_attempt(&mut self) {
        self.edit_run(|run| run.has_ended = true);
        self.wait_for(Reason::ClusterNotReady, "The job starts again from its edited spec.");
    }

    /// Whether all of its pods have been ready once, and its head is now.
    pub(super) fn is_cluster_ready(&self) -> bool {
        let Some(cluster) = self.cluster().filter(|it| !it.object.meta.deleting) else {
            return false;
        };
        (cluster.status.holds(PROVISIONED) || cluster.status.state == "ready")
            && self.pods().any(|pod| pod.is_head && pod.is_ready())
    }

    /// `<job>-head-svc` exists for as long as the job's own cluster does.
    pub(super) fn sync_service(&mut self) {
        let cluster = self.own_cluster().filter(|cluster| !cluster.object.meta.deleting);
        let cluster = cluster.and_then(|cluster| ParsedCluster::read(&cluster.object));
        let desired = cluster.zip(self.record.run.as_ref());
        let desired =
            desired.and_then(|(cluster, run)| self.submission(run).head_service(&cluster));
        self.plan.actions.extend(child_actions(desired.as_slice(), &self.children.services));
    }
}
