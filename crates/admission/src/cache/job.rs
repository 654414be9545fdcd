//! One job: its last reported claim, its open ledger entries, and what its pods request.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use slipway_kinds::Kind;
use slipway_messages::internal::Identity;
use slipway_resources::claim::{Claim, Grant, MAX_NODE_BYTES, Request};
use slipway_resources::demand::Resources;
use slipway_resources::placement::{RolePlacement, truncate_nodes};
use slipway_resources::queue::Placement;
use slipway_store::LedgerEntry;

use super::decisions::SentDecision;
use super::pods::{self, JobPods};
use super::{Labels, QueueRef, sanitize};
use crate::placement::flavor_of;
use crate::schedule::{AdmittedJob, End, Flavors, Pool, Shares, SortKey, Stopping, Uid};

/// How long past its grace period a job may take to stop before it counts as stuck.
const STOP_MARGIN: SignedDuration = SignedDuration::from_secs(15);
/// Caps a job's own grace period, so that a long one cannot block its queue.
const MAX_GRACE_SECONDS: i64 = 600;

#[derive(Default)]
pub struct Job {
    pub identity: Identity,
    pub labels: Labels,
    pub created: Timestamp,
    pub finished_at: Option<Timestamp>,
    pub claim: Claim,
    /// By grant number. Boxed, because most jobs have one and a `BTreeMap` node has room for
    /// eleven.
    pub entries: BTreeMap<u64, Box<LedgerEntry>>,
    pub pods: JobPods,
    /// Its last grant has just ended, and until then its pods may only seem to be there.
    pub releasing_until: Option<Timestamp>,
    pub gone: Option<Deletion>,
    pub rejection: Option<Rejection>,
    pub sent: Option<SentDecision>,
    pub waiting_in: Option<(QueueRef, SortKey)>,
    pub admitted_in: BTreeSet<QueueRef>,
}

/// Why the request with this number can never be granted.
pub struct Rejection {
    pub number: u64,
    pub message: String,
}

/// The job was deleted, or ended without a claim, so no reconciler will report that its pods have
/// stopped. Admission checks for them itself.
pub struct Deletion {
    pub noticed_at: Timestamp,
    pub deleted_at: Option<Timestamp>,
    pub had_pods: bool,
    pub next_check_at: Timestamp,
}

impl Job {
    pub fn new(identity: Identity) -> Self {
        Self { identity, ..Self::default() }
    }

    /// The job's name for a message to `reader`. Names in other namespaces are hidden.
    pub fn name_shown_to(&self, reader: &Self) -> String {
        let Identity { kind, namespace, name, .. } = &self.identity;
        if *namespace != reader.identity.namespace {
            return "another namespace's job".to_owned();
        }
        format!("{kind} {namespace}/{name}")
    }

    pub fn open_entries(&self) -> impl Iterator<Item = &LedgerEntry> {
        self.entries.values().map(AsRef::as_ref)
    }

    pub fn has_claim(&self) -> bool {
        !self.entries.is_empty() || self.request().is_some()
    }

    pub fn has_pods(&self) -> bool {
        !self.pods.total.is_empty()
    }

    /// Whether its pods may be those of a grant that has ended, which a watch shows late. Only a
    /// Workload can gain pods between grants, so any other job's are stale however long they stay.
    pub fn may_have_stale_pods(&self) -> bool {
        self.releasing_until.is_some()
            || (self.claim.returned.is_some() && !is_workload(&self.identity))
    }

    /// What its pods request beyond its grants.
    pub fn excess(&self) -> Resources {
        let mut excess = self.pods.total.clone();
        self.open_entries().for_each(|entry| pods::add(&mut excess, &entry.resources, -1));
        excess
    }

    pub fn request(&self) -> Option<&Request> {
        self.claim.request.as_ref().filter(|_| self.gone.is_none())
    }

    /// Why the open request can never be granted, however much quota is free.
    pub fn rejection(&self) -> Option<&str> {
        let Rejection { number, message } = self.rejection.as_ref()?;
        (self.request()?.number == *number).then_some(message)
    }

    pub fn is_revoked(&self) -> bool {
        self.open_entries().any(|entry| entry.revocation.is_some())
    }

    /// The request that has yet to be granted.
    pub fn pending_request(&self) -> Option<&Request> {
        self.request().filter(|it| !self.is_revoked() && !self.entries.contains_key(&it.number))
    }

    pub fn grant(
        &mut self,
        flavors: Flavors,
        mut roles: BTreeMap<String, RolePlacement>,
        now: Timestamp,
    ) -> Option<LedgerEntry> {
        let Request { number, queue, pods, .. } = self.pending_request()?;
        let held = self.claim.grant.as_ref().map(|held| &held.pods);
        for (name, role) in &mut roles {
            // Replicas that serve are safer spread out, and pods that request nothing would all be
            // packed onto one node. The scheduler does better with both.
            if self.claim.terms.is_protected || pods.0[name].each.is_empty() {
                role.nodes.clear();
            }
        }
        truncate_nodes(&mut roles, MAX_NODE_BYTES);
        roles.retain(|_, role| *role != RolePlacement::default());
        let entry = LedgerEntry {
            job: self.identity.clone(),
            number: *number,
            labels: self.labels.clone(),
            queue: Some(queue.clone()),
            resources: held.map_or_else(|| pods.total(), |held| pods.beyond(held)),
            other_flavors: other_flavors(&flavors, flavors.shares(pods, held)),
            roles: with_flavors(roles, &flavors),
            flavor: flavors.main,
            started_at: now,
            ..LedgerEntry::default()
        };
        self.entries.insert(entry.number, entry.clone().into());
        self.releasing_until = None;
        Some(entry)
    }

    /// Updates the entries to match the claim. Returns those that it ended or added.
    pub fn sync_entries(&mut self, now: Timestamp) -> Vec<LedgerEntry> {
        let claim = &self.claim;
        // A claim says nothing about numbers above its `last`, which were issued after it.
        let is_over =
            |number: &u64, _: &mut Box<LedgerEntry>| *number <= claim.last && !claim.names(*number);
        let over = Vec::from_iter(self.entries.extract_if(.., is_over).map(|(_, entry)| *entry));
        let end = |entry| self.ended(self.end_of(&entry, now), entry);
        let mut changed = Vec::from_iter(over.into_iter().map(end));
        let unrecorded = claim.grant.as_ref().filter(|it| !self.entries.contains_key(&it.number));
        if let Some(grant) = unrecorded {
            let entry = entry_for_grant(&self.identity, &self.labels, grant);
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
        let deleted_at = self.gone.as_ref().filter(|it| !it.had_pods).and_then(|it| it.deleted_at);
        let entries = std::mem::take(&mut self.entries).into_values().map(|entry| *entry);
        let end = |entry: LedgerEntry| {
            let was_taken = self.claim.grant.as_ref().is_some_and(|it| it.number == entry.number);
            let until = deleted_at.map_or(now, |at| if was_taken { at } else { entry.started_at });
            self.ended(until, entry)
        };
        entries.map(end).collect()
    }

    fn ended(&self, until: Timestamp, entry: LedgerEntry) -> LedgerEntry {
        // The entry for pods left running starts after the job's end, and is not a completed run.
        let completed = self.finished_at.is_some_and(|end| entry.started_at < end && end <= until);
        LedgerEntry { ended_at: Some(until.max(entry.started_at)), completed, ..entry }
    }

    pub fn as_admitted<'a>(
        &self,
        uid: &Uid,
        pool: &Pool,
        queue_id: usize,
        entries: impl Iterator<Item = &'a LedgerEntry>,
        excess: &Resources,
    ) -> AdmittedJob {
        let queue = &pool.queues[queue_id];
        let mut shares = Vec::new();
        let mut since = Timestamp::MAX;
        let mut is_protected =
            self.claim.terms.is_protected || queue.object.spec.bypass.contains(&self.identity.uid);
        let mut flavor = None;
        for entry in entries {
            shares.extend(entry.shares());
            flavor = flavor.or(entry.flavor.as_deref());
            since = since.min(entry.started_at);
            is_protected |= entry.queue.is_none();
        }
        let of_node = || flavor_of(&queue.object, self.pods.node_labels.as_ref()?, None);
        let shares = shares.iter().map(|(flavor, share)| (*flavor, share));
        let needs = pool.needs(queue_id, shares.chain([(flavor.or_else(of_node), excess)]));
        // With no grant to revoke, nothing could stop its pods.
        is_protected |= since == Timestamp::MAX;
        AdmittedJob {
            uid: uid.clone(),
            queue_id,
            priority: queue.capped_priority(self.claim.terms.priority),
            since,
            needs,
            is_finished: self.finished_at.is_some(),
            is_protected,
            stopping: self.stopping(),
        }
    }

    /// When its pods will leave their nodes.
    pub fn end(&self) -> End {
        match self.stopping() {
            Some(stopping) => End::By(stopping.overdue_at),
            None if self.entries.is_empty() || self.claim.terms.is_protected => End::Never,
            None => End::Someday,
        }
    }

    fn stopping(&self) -> Option<Stopping> {
        if self.entries.is_empty() {
            return Some(Stopping { overdue_at: self.releasing_until?, is_acknowledged: true });
        }
        let closed_at = self.claim.grant.as_ref().and_then(|grant| grant.closed_at);
        let acknowledged_at = closed_at.or(self.gone.as_ref().map(|gone| gone.noticed_at));
        let revoked_at = self.open_entries().find_map(|it| Some(it.revocation.as_ref()?.at));
        let grace = self.claim.terms.grace_seconds.clamp(0, MAX_GRACE_SECONDS);
        let timeout = SignedDuration::from_secs(grace) + STOP_MARGIN;
        let overdue_at = acknowledged_at.or(revoked_at)?.checked_add(timeout).ok()?;
        Some(Stopping { overdue_at, is_acknowledged: acknowledged_at.is_some() })
    }
}

/// The entry for a grant that the reconciler made itself: for a job that was adopted, bypassed its
/// queue, was resized, or is under no queue.
pub fn entry_for_grant(job: &Identity, labels: &Labels, grant: &Grant) -> LedgerEntry {
    let flavors = Flavors::of_grant(grant);
    LedgerEntry {
        job: job.clone(),
        number: grant.number,
        labels: labels.clone(),
        queue: grant.queue.clone(),
        other_flavors: other_flavors(&flavors, flavors.shares(&grant.pods, None)),
        roles: with_flavors(BTreeMap::new(), &flavors),
        flavor: flavors.main,
        resources: sanitize::chargeable(grant.pods.total()),
        started_at: grant.since,
        ..LedgerEntry::default()
    }
}

pub fn is_workload(job: &Identity) -> bool {
    Kind::of_work(&job.api_version, &job.kind) == Kind::Workload
}

fn other_flavors(flavors: &Flavors, shares: Shares) -> BTreeMap<String, Resources> {
    let others = shares.into_iter().filter(|(it, share)| *it != flavors.main && !share.is_empty());
    others
        .map(|(flavor, share)| (flavor.unwrap_or_default(), sanitize::chargeable(share)))
        .collect()
}

/// The ledger keeps only the name of a role's flavor.
fn with_flavors(
    mut roles: BTreeMap<String, RolePlacement>,
    flavors: &Flavors,
) -> BTreeMap<String, RolePlacement> {
    for (role, flavor) in &flavors.others {
        let flavor = Placement { name: flavor.clone().unwrap_or_default(), ..Placement::default() };
        roles.entry(role.clone()).or_default().flavor = Some(flavor);
    }
    roles
}
