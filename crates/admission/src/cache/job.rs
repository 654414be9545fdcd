//! One job: what it last said of itself, and the ledger's open entries for it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use slipway_messages::internal::Identity;
use slipway_resources::claim::{Claim, Grant, Request};
use slipway_store::LedgerEntry;

use super::decisions::Sent;
use super::{Labels, Place, sanitize};
use crate::schedule::{Ask, Holder, Leaving, Pool, Turn, Uid};

/// Beyond its grace period, how long a job has to stop before its queue looks elsewhere.
const STOPPING_TIME: SignedDuration = SignedDuration::from_secs(15);
/// A job chooses its own grace period, so it must not be able to hold up a queue with it.
const LONGEST_GRACE_SECONDS: i64 = 600;

#[derive(Default)]
pub struct Job {
    pub identity: Identity,
    pub labels: Labels,
    pub created: Timestamp,
    pub finished_at: Option<Timestamp>,
    pub claim: Claim,
    /// Boxed, since most jobs have one and a map makes room for eleven.
    pub entries: BTreeMap<u64, Box<LedgerEntry>>,
    pub gone: Option<Gone>,
    /// The number of a request that cannot be granted, and why.
    pub objection: Option<(u64, String)>,
    pub sent: Option<Sent>,
    pub waits_in: Option<(Place, Turn)>,
    pub holds_in: BTreeSet<Place>,
}

/// The job is deleted, or has ended without a claim, so no reconciler will say when its pods have stopped.
pub struct Gone {
    pub noticed_at: Timestamp,
    pub deleted_at: Option<Timestamp>,
    pub left_pods: bool,
    pub look_at: Timestamp,
}

impl Job {
    pub fn new(identity: Identity) -> Self {
        Self { identity, ..Self::default() }
    }

    /// A tenant is not told the names of another's jobs.
    pub fn title_for(&self, reader: &Self) -> String {
        let Identity { kind, namespace, name, .. } = &self.identity;
        if *namespace != reader.identity.namespace {
            return "another namespace's job".to_owned();
        }
        format!("{kind} {namespace}/{name}")
    }

    pub fn open_entries(&self) -> impl Iterator<Item = &LedgerEntry> {
        self.entries.values().map(AsRef::as_ref)
    }

    pub fn request(&self) -> Option<&Request> {
        self.claim.request.as_ref().filter(|_| self.gone.is_none())
    }

    /// Why the open request cannot be granted, whatever is free.
    pub fn objection(&self) -> Option<&str> {
        let (number, cause) = self.objection.as_ref()?;
        (self.request()?.number == *number).then_some(cause)
    }

    /// The request that has yet to be granted, with its queue.
    pub fn ask(&self) -> Option<(&str, Ask<'_>)> {
        let request = self.request().filter(|it| !self.entries.contains_key(&it.number))?;
        if self.open_entries().any(|entry| entry.revocation.is_some()) {
            return None;
        }
        let (held, whole) = (self.claim.grant.as_ref(), request.pods.total());
        let ask = Ask {
            more: held.map_or_else(|| whole.clone(), |held| request.pods.beyond(&held.pods)),
            whole,
            node_selector: &request.node_selector,
            flavor: held.and_then(|held| held.flavor.as_ref()).map(|flavor| flavor.name.as_str()),
        };
        Some((&request.queue, ask))
    }

    pub fn grant(&mut self, flavor: Option<String>, now: Timestamp) -> Option<LedgerEntry> {
        let (queue, ask) = self.ask()?;
        let entry = LedgerEntry {
            job: self.identity.clone(),
            number: self.request()?.number,
            labels: self.labels.clone(),
            queue: Some(queue.to_owned()),
            flavor,
            resources: ask.more,
            started_at: now,
            ..LedgerEntry::default()
        };
        self.entries.insert(entry.number, entry.clone().into());
        Some(entry)
    }

    /// Brings the entries in line with the claim. Returns those that it has ended or added.
    pub fn follow_claim(&mut self, now: Timestamp) -> Vec<LedgerEntry> {
        let claim = &self.claim;
        // A report from before a number was given says nothing of it.
        let is_over =
            |number: &u64, _: &mut Box<LedgerEntry>| *number <= claim.last && !claim.names(*number);
        let over = Vec::from_iter(self.entries.extract_if(.., is_over).map(|(_, entry)| *entry));
        let mut changed = Vec::from_iter(over.into_iter().map(|entry| {
            let until = self.end_of(&entry, now);
            self.ended(entry, until)
        }));
        if let Some(grant) =
            claim.grant.as_ref().filter(|it| !self.entries.contains_key(&it.number))
        {
            let entry = entry_of(&self.identity, &self.labels, grant);
            self.entries.insert(grant.number, entry.clone().into());
            changed.push(entry);
        }
        changed
    }

    fn end_of(&self, entry: &LedgerEntry, now: Timestamp) -> Timestamp {
        let Claim { returned, grant, first, .. } = &self.claim;
        if let Some(returned) = returned.as_ref().filter(|it| it.grant.number == entry.number) {
            return returned.until;
        }
        let mut known = returned.iter().map(|returned| &returned.grant).chain(grant);
        match known.find(|later| later.number > entry.number) {
            Some(successor) => successor.since,
            // The job's status was erased.
            None if *first > entry.number => now,
            // The job withdrew its request before the grant reached it.
            None => entry.started_at,
        }
    }

    /// Ends every entry of a deleted job, whose pods have now stopped.
    pub fn end_all(&mut self, now: Timestamp) -> Vec<LedgerEntry> {
        let deleted_at = self.gone.as_ref().filter(|it| !it.left_pods).and_then(|it| it.deleted_at);
        let entries = std::mem::take(&mut self.entries).into_values().map(|entry| *entry);
        let end = |entry: LedgerEntry| {
            let was_taken = self.claim.grant.as_ref().is_some_and(|it| it.number == entry.number);
            let until = deleted_at.map_or(now, |at| if was_taken { at } else { entry.started_at });
            self.ended(entry, until)
        };
        entries.map(end).collect()
    }

    fn ended(&self, entry: LedgerEntry, until: Timestamp) -> LedgerEntry {
        // What the job left running has an entry that starts after its end, and is no run.
        let completed = self.finished_at.is_some_and(|end| entry.started_at < end && end <= until);
        LedgerEntry { ended_at: Some(until.max(entry.started_at)), completed, ..entry }
    }

    pub fn holder<'a>(
        &self,
        uid: &Uid,
        pool: &Pool,
        line: usize,
        entries: impl Iterator<Item = &'a LedgerEntry>,
    ) -> Holder {
        let queue = &pool.lines[line];
        let (mut needs, mut since) = (BTreeMap::new(), Timestamp::MAX);
        let mut is_protected = queue.queue.spec.bypass.contains(&self.identity.uid);
        for entry in entries {
            for (at, amount) in pool.needs(line, &entry.resources, entry.flavor.as_deref()) {
                *needs.entry(at).or_default() += amount;
            }
            since = since.min(entry.started_at);
            is_protected |= entry.queue.is_none();
        }
        Holder {
            uid: uid.clone(),
            priority: queue.capped(self.claim.terms.priority),
            since,
            needs: needs.into_iter().collect(),
            is_finished: self.finished_at.is_some(),
            is_protected,
            leaving: self.leaving(),
        }
    }

    fn leaving(&self) -> Option<Leaving> {
        let closed_at = self.claim.grant.as_ref().and_then(|grant| grant.closed_at);
        let heard_at = closed_at.or(self.gone.as_ref().map(|gone| gone.noticed_at));
        let revoked_at = self.open_entries().find_map(|it| Some(it.revocation.as_ref()?.at));
        let grace = self.claim.terms.grace_seconds.clamp(0, LONGEST_GRACE_SECONDS);
        let patience = SignedDuration::from_secs(grace) + STOPPING_TIME;
        let overdue_at = heard_at.or(revoked_at)?.checked_add(patience).ok()?;
        Some(Leaving { overdue_at, is_heard: heard_at.is_some() })
    }
}

/// The entry for a grant that a job holds without having been given it: one that was adopted, let
/// by or resized, or one under no queue.
pub fn entry_of(job: &Identity, labels: &Labels, grant: &Grant) -> LedgerEntry {
    LedgerEntry {
        job: job.clone(),
        number: grant.number,
        labels: labels.clone(),
        queue: grant.queue.clone(),
        flavor: grant.flavor.as_ref().map(|flavor| flavor.name.clone()),
        resources: sanitize::chargeable(grant.pods.total()),
        started_at: grant.since,
        ..LedgerEntry::default()
    }
}
