//! For a deleted job: reads its pods' logs for its last report, and removes their finalizers.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use slipway_frameworks::Job;
use slipway_reconcile::{Key, Meta};
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_resources::reason::Reason;

use crate::observe::{JobView, PodView};
use crate::plan::{Edit, Termination};
use crate::reconciler::JobReconciler;
use crate::tails::{self, TailRequest};

/// A standby replica runs no passes, so it drops a deleted job after this long.
const KEEP_DELETED_FOR: SignedDuration = SignedDuration::from_mins(1);

#[derive(Default)]
pub struct Orphans {
    /// Jobs that are gone, until their pods' logs have been read.
    unread: Mutex<HashMap<Key, Vec<DeletedJob>>>,
    /// The UIDs of jobs that are being deleted, and whose pods' logs have been read.
    read: Mutex<HashSet<String>>,
}

/// What history still needs of a deleted job.
struct DeletedJob {
    view: JobView,
    /// `None` while a finalizer keeps the job.
    gone_at: Option<Timestamp>,
    attempts: Vec<Attempt>,
    tails: Vec<TailRequest>,
}

impl JobReconciler {
    /// Takes the last view of a job that is gone, and returns the attempts that its deletion ended.
    pub fn note_deleted(&self, key: &Key, job: &JobView) -> Vec<Attempt> {
        let now = Timestamp::now();
        let pods = self.replicas().pods.get(key);
        let was_read = self.orphans.read.lock().remove(&job.meta.uid);
        // A pass that still sees the job may have started, or be about to start, a log read.
        let may_read = was_read
            || pods.iter().any(|pod| pod.has_finalizer)
            || self.log_reads.has_tails(key, &job.meta.uid);
        let pods = if self.jobs.observe_only().is_none() && !was_read { &pods[..] } else { &[] };
        let deleted = self.deleted_job(job, pods, Some(now));
        let attempts = deleted.attempts.clone();
        if may_read || !deleted.tails.is_empty() {
            let mut unread = self.orphans.unread.lock();
            unread.retain(|key, earlier| {
                earlier.retain(|it| {
                    it.gone_at > Some(now - KEEP_DELETED_FOR)
                        || self.log_reads.has_tails(key, &it.view.meta.uid)
                });
                !earlier.is_empty()
            });
            unread.entry(key.clone()).or_default().push(deleted);
        }
        attempts
    }

    fn deleted_job(
        &self,
        view: &JobView,
        pods: &[Arc<PodView>],
        gone_at: Option<Timestamp>,
    ) -> DeletedJob {
        let mut deleted =
            DeletedJob { view: view.clone(), gone_at, attempts: Vec::new(), tails: Vec::new() };
        if view.record().is_some()
            && !pods.is_empty()
            && let Some(job) = &self.check(view).job
        {
            let interrupted =
                pods.iter().filter_map(|pod| Some((&**pod, interrupted(job, view, pod)?)));
            let interrupted = Vec::from_iter(interrupted);
            deleted.tails = tails::of_deleted(job, &interrupted);
            deleted.attempts.extend(interrupted.into_iter().map(|(_, attempt)| attempt));
        }
        deleted
    }

    fn report_with_tails(&self, key: &Key, mut deleted: DeletedJob) {
        let uid = &deleted.view.meta.uid;
        self.read_tails(key, uid, std::mem::take(&mut deleted.tails));
        self.jobs.report(self, key, &deleted.view, &deleted.attempts, deleted.gone_at);
        if deleted.gone_at.is_some() && self.log_reads.has_tails(key, uid) {
            self.orphans.unread.lock().entry(key.clone()).or_default().push(deleted);
        }
    }

    /// Removes our finalizer from the pods whose job is deleted, once their logs have been read.
    pub async fn release_orphans(&self, key: &Key, job: Option<&JobView>) -> anyhow::Result<()> {
        let engine = &self.engine;
        let pods = &self.replicas().pods.get(key);
        let gone = self.orphans.unread.lock().remove(key).unwrap_or_default();
        for deleted in &gone {
            self.orphans.read.lock().remove(&deleted.view.meta.uid);
        }
        // In a terminating namespace, pods are deleted before jobs, and their logs go with them.
        let is_terminating = engine.driver.namespaces.is_deleting(&key.namespace)
            && pods.iter().any(|it| it.meta.deleting);
        let deleting = job.filter(|job| {
            (job.meta.deleting || is_terminating) && pods.iter().any(|it| it.has_finalizer)
        });
        let deleting = deleting.filter(|job| self.orphans.read.lock().insert(job.meta.uid.clone()));
        for deleted in gone.into_iter().chain(deleting.map(|it| self.deleted_job(it, pods, None))) {
            self.report_with_tails(key, deleted);
        }
        let is_orphan = |pod: &Meta, job: Option<&Meta>| {
            let has_job = job.is_some_and(|job| !job.deleting && pod.is_owned_by(&job.uid));
            pod.owner.is_none() || (self.jobs.owns(pod) && !has_job)
        };
        let with_finalizer = pods.iter().filter(|pod| pod.has_finalizer).map(|pod| &pod.meta);
        let orphans = with_finalizer.filter(|pod| is_orphan(pod, job.map(|job| &job.meta)));
        let mut orphans =
            Vec::from_iter(orphans.filter(|pod| !self.log_reads.is_reading(key, pod)).cloned());
        if !orphans.is_empty() {
            // The pods' watch may be ahead of the jobs'.
            let actual = self.jobs.latest(key).await?;
            orphans.retain(|pod| is_orphan(pod, actual.as_ref()));
        }
        let release = async |pod| self.edit_pod(key, &pod, Edit::RemoveFinalizer).await;
        let answers = engine.shares.run(orphans.into_iter().map(release)).await;
        Ok(answers.into_iter().collect::<Result<(), _>>()?)
    }
}

/// The attempt that a pod was making when its job was deleted, unless that is in the record.
fn interrupted(job: &Job, view: &JobView, pod: &PodView) -> Option<Attempt> {
    // An orphaning deletion removes the owner reference first, and our finalizer may be gone too.
    let runs_on = pod.meta.owner.is_none() && pod.created >= view.created && !pod.is_terminal();
    let is_live = runs_on || (pod.has_finalizer && pod.meta.is_owned_by(&job.uid));
    let role = pod.role_in(job).filter(|_| is_live)?;
    let number = tails::present_attempt(job, pod);
    let recorded = &view.record()?.attempts;
    let is_recorded = recorded.iter().any(|it| it.pod == pod.meta.name && it.number >= number);
    if pod.node.is_none() || is_recorded {
        return None;
    }
    let mut init = pod.init_containers();
    let unfinished = init.find(|container| container.exit().is_none_or(|exit| exit.code != 0));
    let container = unfinished.or(pod.main(&role.main_container))?;
    let end = Termination {
        outcome: Outcome::Stopped,
        exit_code: container.exit().map(|exit| exit.code),
        reason: Reason::JobDeleted.into(),
        ..Termination::of(Some(container), container.exit(), Timestamp::now())
    };
    Some(end.into_attempt(role.replica(pod.index), pod, number))
}
