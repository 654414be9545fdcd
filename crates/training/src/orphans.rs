//! What is left to do for a job that is gone or going: its last report, and letting its pods go.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use slipway_frameworks::Job;
use slipway_reconcile::{Key, Meta};
use slipway_resources::lifecycle::{Attempt, Outcome};

use crate::observe::{JobView, PodView};
use crate::plan::Edit;
use crate::reason::Reason;
use crate::reconciler::JobReconciler;
use crate::tails::TailRequest;
use crate::{apply, tails};

/// A standby runs no passes, so it forgets a deleted job by itself.
const UNREAD_FOR: SignedDuration = SignedDuration::from_mins(1);

#[derive(Default)]
pub struct Orphans {
    /// Jobs that are gone, until their pods' logs have been read.
    unread: Mutex<HashMap<Key, Vec<DeletedJob>>>,
    /// The UIDs of jobs that are going, and whose pods' logs have been read.
    read: Mutex<HashSet<String>>,
}

/// What history is yet to get of a job that was deleted.
struct DeletedJob {
    view: JobView,
    /// `None` while a finalizer of Kubernetes' keeps the job.
    gone_at: Option<Timestamp>,
    attempts: Vec<Attempt>,
    tails: Vec<TailRequest>,
}

impl JobReconciler {
    /// Takes the last view of a job that is gone, and returns the attempts that were cut short.
    pub fn note_deleted(&self, key: &Key, job: &JobView) -> Vec<Attempt> {
        let now = Timestamp::now();
        let pods = self.replicas().pods.get(key);
        let was_read = self.orphans.read.lock().remove(&job.meta.uid);
        // A pass that still sees the job may be about to read such a pod's log, or have just done so.
        let may_read = was_read
            || pods.iter().any(|pod| pod.has_finalizer)
            || self.log_reads.has_tails(key, &job.meta.uid);
        let pods = if self.jobs.observe_only().is_none() && !was_read { &pods[..] } else { &[] };
        let deleted = self.deleted_job(job, pods, Some(now));
        let attempts = deleted.attempts.clone();
        if may_read || !deleted.tails.is_empty() {
            let mut unread = self.orphans.unread.lock();
            unread.retain(|_, earlier| {
                earlier.retain(|it| it.gone_at > Some(now - UNREAD_FOR));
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
        let (mut attempts, mut tails) = (Vec::new(), Vec::new());
        if view.record().is_some()
            && !pods.is_empty()
            && let Some(job) = &self.check(view).job
        {
            let cut_short =
                pods.iter().filter_map(|pod| Some((&**pod, cut_short(job, view, pod)?)));
            let cut_short = Vec::from_iter(cut_short);
            tails = tails::of_deleted(job, &cut_short);
            attempts.extend(cut_short.into_iter().map(|(_, attempt)| attempt));
        }
        DeletedJob { view: view.clone(), gone_at, attempts, tails }
    }

    fn keep_tails(&self, key: &Key, mut deleted: DeletedJob) {
        let (uid, wanted) = (&deleted.view.meta.uid, std::mem::take(&mut deleted.tails));
        self.read_tails(key, uid, wanted);
        self.jobs.report(self, key, &deleted.view, &deleted.attempts, deleted.gone_at);
        if deleted.gone_at.is_some() && self.log_reads.has_tails(key, uid) {
            self.orphans.unread.lock().entry(key.clone()).or_default().push(deleted);
        }
    }

    /// Takes our finalizer off the pods that have no job left to report to, once their logs are read.
    pub async fn release_orphans(&self, key: &Key, job: Option<&JobView>) -> anyhow::Result<()> {
        let engine = &self.engine;
        let pods = &self.replicas().pods.get(key);
        let gone = self.orphans.unread.lock().remove(key).unwrap_or_default();
        for deleted in &gone {
            self.orphans.read.lock().remove(&deleted.view.meta.uid);
        }
        // A namespace's pods go before its jobs, and the kubelet drops their logs as they stop.
        let is_swept = engine.driver.namespaces.is_deleting(&key.namespace)
            && pods.iter().any(|it| it.meta.deleting);
        let going = job.filter(|job| {
            (job.meta.deleting || is_swept) && pods.iter().any(|it| it.has_finalizer)
        });
        let going = going.filter(|job| self.orphans.read.lock().insert(job.meta.uid.clone()));
        for deleted in gone.into_iter().chain(going.map(|it| self.deleted_job(it, pods, None))) {
            self.keep_tails(key, deleted);
        }
        let is_orphan = |pod: &Meta, job: Option<&Meta>| {
            let has_job = job.is_some_and(|job| !job.deleting && pod.is_owned_by(&job.uid));
            pod.owner.is_none() || (self.jobs.owns(pod) && !has_job)
        };
        let held = pods.iter().filter(|pod| pod.has_finalizer).map(|pod| &pod.meta);
        let held = held.filter(|pod| !self.log_reads.is_reading(key, pod));
        let mut orphans: Vec<Meta> =
            held.filter(|pod| is_orphan(pod, job.map(|job| &job.meta))).cloned().collect();
        if !orphans.is_empty() {
            // The pods' watch may be ahead of the jobs'.
            let actual = self.jobs.latest(key).await?;
            orphans.retain(|pod| is_orphan(pod, actual.as_ref()));
        }
        let pods = &self.replicas().pods;
        let release =
            async |pod| apply::edit_pod(engine, pods, key, &pod, Edit::RemoveFinalizer).await;
        let answers: Vec<_> = engine.shares.run(orphans.into_iter().map(release)).await;
        answers.into_iter().collect::<Result<(), _>>()?;
        Ok(())
    }
}

/// The attempt that a pod was making when its job was deleted, unless that is on record.
fn cut_short(job: &Job, view: &JobView, pod: &PodView) -> Option<Attempt> {
    // A deletion that leaves orphans takes their owner away first, and we may have let them go.
    let runs_on = pod.meta.owner.is_none() && pod.created >= view.created && !pod.is_terminal();
    let is_open = runs_on || (pod.has_finalizer && pod.meta.is_owned_by(&job.uid));
    let role = job.roles.iter().find(|role| role.lower_name == pod.role).filter(|_| is_open)?;
    let number = tails::present_attempt(job, pod);
    let recorded = &view.record()?.attempts;
    if pod.node.is_none()
        || recorded.iter().any(|it| it.pod == pod.meta.name && it.number >= number)
    {
        return None;
    }
    let mut init = pod.init_containers();
    let unfinished = init.find(|container| container.exit().is_none_or(|exit| exit.code != 0));
    let container = unfinished.or(pod.main(&role.main_container))?;
    let exit = container.exit();
    Some(Attempt {
        role: role.name.clone(),
        index: pod.index,
        number,
        pod: pod.meta.name.clone(),
        container: Some(container.name.clone()),
        node: pod.node.clone(),
        outcome: Outcome::Stopped,
        exit_code: exit.map(|exit| exit.code),
        reason: Reason::JobDeleted.into(),
        message: exit.map(|exit| exit.message.clone()).unwrap_or_default(),
        started_at: container.started_at(),
        finished_at: exit.and_then(|exit| exit.finished_at).unwrap_or_else(Timestamp::now),
    })
}
