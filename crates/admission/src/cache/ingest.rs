//! Taking in what reconcilers report and what the API server lists, in any order and any number of
//! times.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use slipway_kinds::Kind;
use slipway_messages::bounds::TRUNCATED;
use slipway_messages::internal::{Identity, Report};
use slipway_store::{LedgerEntry, trim_labels};

use super::job::{Gone, Job, entry_of};
use super::{Book, sanitize};
use crate::schedule::Uid;

/// The pods of a deleted job are looked for at first often, and then less so.
const SHORTEST_LOOK_PAUSE: SignedDuration = SignedDuration::from_millis(500);
const LONGEST_LOOK_PAUSE: SignedDuration = SignedDuration::from_secs(30);

/// Every job of one kind.
pub struct Listing {
    pub kind: Kind,
    /// The list's own `resourceVersion`.
    pub version: u64,
    pub jobs: Vec<Report>,
}

pub struct Seen {
    kind: Kind,
    version: u64,
    /// The number of the last returned grant that is known to be in the ledger.
    charged: u64,
    is_gone: bool,
}

impl Book {
    pub fn hear(&mut self, report: Report, now: Timestamp) {
        let kind = Kind::find(&report.object.api_version, &report.object.kind);
        let Some(kind) = kind.filter(|kind| kind.properties().can_queue) else { return };
        let was_passed_over = self.listed.get(&kind).is_some_and(|list| report.version <= *list);
        self.note(kind, report, was_passed_over, now);
    }

    /// Compares the book with a fresh list of every kind.
    pub fn audit(&mut self, listings: Vec<Listing>, now: Timestamp) {
        let mut present = HashSet::<Uid>::new();
        for Listing { kind, version, jobs } in listings {
            self.listed.insert(kind, version);
            for report in jobs {
                present.insert(report.object.uid.as_str().into());
                self.note(kind, report, false, now);
            }
        }
        let may_exist = |uid: &Uid, seen: &Seen| {
            present.contains(uid) || self.listed.get(&seen.kind).is_none_or(|it| seen.version > *it)
        };
        self.seen.retain(|uid, seen| {
            let may_exist = may_exist(uid, seen);
            seen.is_gone |= !may_exist;
            may_exist || self.jobs.contains_key(uid)
        });
        let absent = self.jobs.keys().filter(|uid| self.seen.get(*uid).is_none_or(|it| it.is_gone));
        for uid in Vec::from_iter(absent.cloned()) {
            self.mark_gone(&uid, None, now);
        }
    }

    pub fn is_listed(&self) -> bool {
        !self.listed.is_empty()
    }

    /// The deleted jobs whose pods should be looked for now.
    pub fn due_looks(&mut self, now: Timestamp) -> Vec<Identity> {
        let due = self.jobs.values_mut().filter_map(|job| {
            let gone = job.gone.as_mut().filter(|gone| gone.look_at <= now)?;
            let pause = now.duration_since(gone.noticed_at) / 8;
            gone.look_at = now + pause.clamp(SHORTEST_LOOK_PAUSE, LONGEST_LOOK_PAUSE);
            Some(job.identity.clone())
        });
        due.collect()
    }

    pub fn looked(&mut self, uid: &str, has_pods: bool, now: Timestamp) {
        self.change(&uid.into(), |job| match &mut job.gone {
            Some(_) if !has_pods => job.end_all(now),
            gone => {
                gone.iter_mut().for_each(|gone| gone.left_pods = true);
                Vec::new()
            }
        });
    }

    fn note(&mut self, kind: Kind, report: Report, is_gone: bool, now: Timestamp) {
        let (uid, deleted_at) = (Uid::from(report.object.uid.as_str()), report.deleted_at);
        let unseen = Seen { kind, version: 0, charged: 0, is_gone };
        let seen = self.seen.entry(uid.clone()).or_insert(unseen);
        seen.is_gone |= report.deleting || deleted_at.is_some();
        let (is_gone, is_news) = (seen.is_gone, report.version > seen.version);
        seen.version = seen.version.max(report.version);

        let Report { object, mut labels, claim, created_at, finished_at, .. } = report;
        // Its claim was erased, or another operator ended it, so nobody will give its grant back.
        let is_abandoned = is_news && claim.is_none() && finished_at.is_some();
        // The ledger could not hold a larger number, and no reconciler gives one.
        let fits_ledger = |number: u64| i64::try_from(number).is_ok();
        let claim = claim.filter(|claim| is_news && claim.numbers().all(fits_ledger));
        if let Some(mut claim) = claim {
            sanitize::temper(&mut claim, created_at, now);
            let is_cut = labels.get(TRUNCATED).is_some_and(|parts| parts.contains("claim"));
            trim_labels(&mut labels);
            let job = self.jobs.entry(uid.clone()).or_insert_with(|| Job::new(object.clone()));
            if let Some(returned) = &claim.returned {
                let number = returned.grant.number;
                let is_known = std::mem::replace(&mut seen.charged, number) == number;
                if !is_known && !job.entries.contains_key(&number) {
                    let ended_at = Some(returned.until.max(returned.grant.since));
                    let entry =
                        LedgerEntry { ended_at, ..entry_of(&object, &labels, &returned.grant) };
                    self.accounts.charge(&entry, true);
                    self.unsaved.entry((uid.clone(), number)).or_insert(entry);
                }
            }
            self.change(&uid, |job| {
                (job.labels, job.claim) = (labels, claim);
                (job.created, job.finished_at) = (created_at, finished_at);
                let fault = job.request().and_then(|request| {
                    let of_size = is_cut.then(|| "it is too large to be reported whole".to_owned());
                    Some((request.number, sanitize::fault(&request.pods).or(of_size)?))
                });
                job.objection = fault.or(job.objection.take());
                job.follow_claim(now)
            });
        }
        if is_gone || is_abandoned {
            self.mark_gone(&uid, deleted_at, now);
        }
    }

    fn mark_gone(&mut self, uid: &Uid, deleted_at: Option<Timestamp>, now: Timestamp) {
        self.change(uid, |job| {
            let new = Gone { noticed_at: now, deleted_at, left_pods: false, look_at: now };
            let gone = job.gone.get_or_insert(new);
            gone.deleted_at = gone.deleted_at.or(deleted_at);
            Vec::new()
        });
    }
}
