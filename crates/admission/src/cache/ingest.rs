//! Ingests reconcilers' reports and the API server's lists. Both may be repeated or out of order.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use slipway_kinds::Kind;
use slipway_messages::bounds::TRUNCATED;
use slipway_messages::internal::{Identity, Inventory, Report, Scope};
use slipway_store::trim_labels;

use super::job::{Deletion, Job, Rejection, entry_for_grant, is_workload};
use super::{QuotaCache, sanitize};
use crate::schedule::Uid;

/// A deleted job's pods are checked often at first, and less often as time passes.
const MIN_POD_CHECK_INTERVAL: SignedDuration = SignedDuration::from_millis(500);
const MAX_POD_CHECK_INTERVAL: SignedDuration = SignedDuration::from_secs(30);

/// Every job of one kind.
pub struct JobList {
    pub kind: Kind,
    /// The list's own `resourceVersion`.
    pub version: u64,
    pub jobs: Vec<Report>,
}

/// The little that is remembered of every job, so that stale reports can be ignored.
pub struct KnownJob {
    kind: Kind,
    version: u64,
    /// The number of the job's last released grant that is known to be in the ledger.
    charged: u64,
    is_gone: bool,
}

impl QuotaCache {
    pub fn ingest(&mut self, report: Report, now: Timestamp) {
        let kind = Kind::of_work(&report.object.api_version, &report.object.kind);
        if !kind.properties().can_queue {
            return;
        }
        // If the last list lacked the job and is newer than this report, the job is gone.
        let is_absent_from_list =
            self.list_versions.get(&kind).is_some_and(|list| report.version <= *list);
        self.apply_report(kind, report, is_absent_from_list, now);
    }

    /// Applies a fresh list of every kind, and marks the jobs that it lacks as gone.
    pub fn resync(&mut self, lists: Vec<JobList>, now: Timestamp) {
        let mut present = HashSet::<Uid>::new();
        for JobList { kind, version, jobs } in lists {
            self.list_versions.insert(kind, version);
            for report in jobs {
                present.insert(report.object.uid.as_str().into());
                self.apply_report(kind, report, false, now);
            }
        }
        let may_exist = |uid: &Uid, known: &KnownJob| {
            present.contains(uid)
                || self.list_versions.get(&known.kind).is_none_or(|it| known.version > *it)
        };
        self.known.retain(|uid, known| {
            let may_exist = may_exist(uid, known);
            known.is_gone |= !may_exist;
            may_exist || self.jobs.contains_key(uid)
        });
        let claiming = self.jobs.iter().filter(|(_, job)| job.has_claim()).map(|(uid, _)| uid);
        let absent = claiming.filter(|uid| self.known.get(*uid).is_none_or(|it| it.is_gone));
        for uid in Vec::from_iter(absent.cloned()) {
            self.mark_gone(&uid, None, now);
        }
    }

    /// Whether a job that asks for quota, or holds it, was deleted while its reconciler was away.
    pub fn has_claim_missing_from(&self, inventory: &Inventory) -> bool {
        let Inventory { api_version, kind, scope, version, after, through, uids, .. } = inventory;
        let is_listed_kind = |it: &Kind| it.api_version() == api_version && it.name() == kind;
        let present = HashSet::<&String>::from_iter(uids);
        self.jobs.iter().filter(|(_, job)| job.has_claim()).any(|(key, job)| {
            let Identity { namespace, uid, .. } = &job.identity;
            let is_in_scope = match scope {
                Some(Scope::Namespace(name)) => name == namespace,
                whole => whole.is_some(),
            };
            let is_expected =
                |it: &KnownJob| is_listed_kind(&it.kind) && !it.is_gone && it.version <= *version;
            is_in_scope
                && after.as_ref().is_none_or(|after| after < uid)
                && through.as_ref().is_none_or(|through| uid <= through)
                && !present.contains(uid)
                && self.known.get(key).is_some_and(is_expected)
        })
    }

    pub fn is_synced(&self) -> bool {
        !self.list_versions.is_empty() && self.has_listed_pods
    }

    /// Whether every grant that ended before the first list of jobs has been ended, but for
    /// Workloads', which wait for the list of pods.
    pub fn has_caught_up(&self) -> bool {
        let is_unchecked = |job: &Job| {
            job.gone.as_ref().is_some_and(|gone| !gone.had_pods)
                && !job.entries.is_empty()
                && !is_workload(&job.identity)
        };
        !self.list_versions.is_empty() && !self.jobs.values().any(|job| is_unchecked(job))
    }

    /// Returns the deleted jobs whose pods are due for a check, and schedules their next one.
    /// Those of Workloads are checked here, since no selector finds them.
    pub fn take_due_pod_checks(&mut self, now: Timestamp) -> Vec<Identity> {
        let holders = self.jobs.values_mut().filter(|job| !job.entries.is_empty());
        let due = holders.filter_map(|job| {
            let gone = job.gone.as_mut().filter(|gone| gone.next_check_at <= now)?;
            let interval = now.duration_since(gone.noticed_at) / 8;
            gone.next_check_at =
                now + interval.clamp(MIN_POD_CHECK_INTERVAL, MAX_POD_CHECK_INTERVAL);
            Some(job.identity.clone())
        });
        let (workloads, others): (Vec<_>, _) = due.partition(is_workload);
        workloads
            .iter()
            .for_each(|job| self.release_stopped_workload(&job.uid.as_str().into(), now));
        others
    }

    pub(super) fn release_stopped_workload(&mut self, uid: &Uid, now: Timestamp) {
        let Some(job) = self.jobs.get(uid).filter(|job| job.gone.is_some()) else { return };
        if self.has_listed_pods && is_workload(&job.identity) {
            self.record_pod_check(uid, job.has_pods(), now);
        }
    }

    pub fn record_pod_check(&mut self, uid: &str, has_pods: bool, now: Timestamp) {
        self.release(&uid.into(), now, |job| match &mut job.gone {
            Some(_) if !has_pods => job.end_all(now),
            gone => {
                gone.iter_mut().for_each(|gone| gone.had_pods = true);
                Vec::new()
            }
        });
    }

    fn apply_report(&mut self, kind: Kind, report: Report, is_gone: bool, now: Timestamp) {
        let uid = Uid::from(report.object.uid.as_str());
        let deleted_at = report.deleted_at;
        let new = KnownJob { kind, version: 0, charged: 0, is_gone };
        let known = self.known.entry(uid.clone()).or_insert(new);
        let is_deleted = report.deleting || deleted_at.is_some();
        let is_newer = report.version > known.version;
        // A Workload goes by its owner's UID, so it can be deleted and come back.
        match kind {
            Kind::Workload if is_newer => known.is_gone = is_deleted || is_gone,
            Kind::Workload if report.version < known.version => {}
            _ => known.is_gone |= is_deleted,
        }
        let is_gone = known.is_gone;
        known.version = known.version.max(report.version);

        let Report { object, mut labels, claim, created_at, finished_at, .. } = report;
        // A finished job without a claim will never release its grant: its status was erased, or
        // another operator ended it.
        let is_abandoned = is_newer && claim.is_none() && finished_at.is_some();
        // The ledger stores numbers as `bigint`. No reconciler writes a larger one.
        let fits_ledger = |number: u64| i64::try_from(number).is_ok();
        let claim = claim.filter(|claim| is_newer && claim.numbers().all(fits_ledger));
        if let Some(mut claim) = claim {
            sanitize::clamp_claim(&mut claim, created_at, now);
            let is_truncated = labels.get(TRUNCATED).is_some_and(|parts| parts.contains("claim"));
            trim_labels(&mut labels);
            let job =
                self.jobs.entry(uid.clone()).or_insert_with(|| Job::new(object.clone()).into());
            if let Some(returned) = &claim.returned {
                let number = returned.grant.number;
                let is_known = std::mem::replace(&mut known.charged, number) == number;
                if !is_known && !job.entries.contains_key(&number) {
                    let mut entry = entry_for_grant(&object, &labels, &returned.grant);
                    entry.ended_at = Some(returned.until.max(returned.grant.since));
                    self.unsaved.entry((uid.clone(), number)).or_insert(entry);
                }
            }
            self.release(&uid, now, |job| {
                job.gone.take_if(|_| kind == Kind::Workload && !is_gone);
                job.labels = labels;
                job.claim = claim;
                job.created = created_at;
                job.finished_at = finished_at;
                let rejection = job.request().and_then(|request| {
                    let size_error =
                        is_truncated.then(|| "it is too large to be reported whole".to_owned());
                    let message = sanitize::pods_error(&request.pods).or(size_error)?;
                    Some(Rejection { number: request.number, message })
                });
                job.rejection = rejection.or(job.rejection.take());
                job.sync_entries(now)
            });
        }
        if is_gone || is_abandoned {
            self.mark_gone(&uid, deleted_at, now);
        }
    }

    fn mark_gone(&mut self, uid: &Uid, deleted_at: Option<Timestamp>, now: Timestamp) {
        self.update_job(uid, |job| {
            let new = Deletion { noticed_at: now, deleted_at, had_pods: false, next_check_at: now };
            let gone = job.gone.get_or_insert(new);
            gone.deleted_at = gone.deleted_at.or(deleted_at);
            Vec::new()
        });
        self.release_stopped_workload(uid, now);
    }
}
