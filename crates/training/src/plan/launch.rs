//! Creates the pods and Services that are missing, and never leaves a job started by half.

use std::collections::{HashMap, HashSet};

use jiff::SignedDuration;
use slipway_frameworks::{Launch, Network};
use slipway_reconcile::Meta;
use slipway_resources::lifecycle::{Outcome, Phase};
use slipway_resources::status::Rejection;

use super::conditions::QUOTA_REASON;
use super::failures::POD_REJECTED;
use super::{Action, Edit, Pass, Slot, Target};
use crate::memory::{ObjectId, Refusal, RefusalKind};
use crate::observe::ContainerState;

/// A large job writes its status, and gives way to others, between batches of this many.
const MAX_CREATES_PER_PASS: usize = 500;
/// The longest pause before something that the job needs is asked for again.
pub(super) const LONGEST_RETRY: SignedDuration = SignedDuration::from_secs(20);
const MAX_AVOIDED_NODES: usize = 3;

impl<'a> Pass<'a> {
    pub(super) fn launch(&mut self, extras_ready: bool) {
        if self.draft.record.draining {
            // A start that is being undone goes on saying why.
            if let Some((slot, refusal)) = self.first_refused(self.slots()) {
                self.heed(&self.pod_id(slot), refusal);
            }
            return self.draft.wait("Draining", "Waiting for the old pods to stop.");
        }
        if self.job.policy.suspend {
            return;
        }
        let is_missing = |slot: &Slot| {
            !self.is_finished(*slot)
                && self.pods.get(slot).is_none_or(|pod| self.is_spent(*slot, pod))
        };
        let missing: Vec<Slot> = self.slots().filter(is_missing).collect();
        self.draft.record.launched |= missing.is_empty();
        // A kubelet reports on the containers only of a pod that it has admitted.
        let is_admitted = |slot| {
            let mut containers = self.pods.get(&slot).into_iter().flat_map(|pod| &pod.containers);
            self.is_finished(slot)
                || containers.any(|it| !matches!(it.state, ContainerState::Unknown))
        };
        if self.draft.record.rejection.is_some()
            && missing.is_empty()
            && self.slots().all(is_admitted)
        {
            self.draft.record.rejection = None;
        }
        if self.draft.record.launched {
            self.ungate();
        } else if !extras_ready || !self.may_start_whole(&missing) {
            return;
        }
        self.create_services();
        let missing = self.within_grant(missing);
        if extras_ready && !missing.is_empty() && self.has_backed_off() {
            self.create_pods(&missing);
        }
    }

    /// Whether nothing is known that would keep some of the job's pods from being created.
    fn may_start_whole(&mut self, missing: &[Slot]) -> bool {
        let has_pods = !self.live_pods().is_empty();
        if let Some((slot, refusal)) = self.first_refused(missing.iter().copied()) {
            let may_ask = self.heed(&self.pod_id(slot), refusal);
            if has_pods && !self.draft.is_finished() {
                self.drain();
            } else if may_ask
                && !self.lacks_quota(missing)
                && !self.lacks_scoped_quota(missing, slot, &refusal.message)
            {
                self.draft.act(Action::DryRunPod(slot));
            }
            return false;
        }
        has_pods
            || (!self.has_predecessor()
                && !self.lacks_quota(missing)
                && self.probe_later_roles(missing))
    }

    fn first_refused(&self, mut slots: impl Iterator<Item = Slot>) -> Option<(Slot, &'a Refusal)> {
        slots.find_map(|slot| {
            let refusal = self.seen.memory.refusals.get(&self.pod_id(slot))?;
            (refusal.cause != RefusalKind::Transient).then_some((slot, refusal))
        })
    }

    /// Whether an earlier job of this name, or one in the other API group, still has its names.
    fn has_predecessor(&mut self) -> bool {
        let (pods, services) = (&self.seen.children.pods, &self.seen.children.services);
        let others = pods.iter().map(|pod| ("Pod", &pod.meta));
        let others = others.chain(services.iter().map(|service| ("Service", &service.meta)));
        let mut others = others.filter(|(_, other)| !self.seen.owns(other)).peekable();
        if others.peek().is_none() {
            return false;
        }
        let names: HashSet<String> = self.job.replicas().map(|r| self.job.pod_name(r)).collect();
        let Some((kind, other)) = others.find(|(_, other)| names.contains(&other.name)) else {
            return false;
        };
        let Meta { name, deleting, .. } = other;
        let advice =
            if *deleting { "it is being deleted" } else { "delete it, or rename this job" };
        self.draft
            .trouble("NameTaken", format!("{kind} {name} belongs to something else: {advice}."));
        true
    }

    /// A role that starts later is tried by a dry run first, so that it cannot strand the others.
    fn probe_later_roles(&mut self, missing: &[Slot]) -> bool {
        if self.uses_gates() {
            return true;
        }
        let firsts = missing.chunk_by(|a, b| a.0 == b.0).map(|role| role[0]);
        let untried = |slot: &Slot| !self.seen.memory.confirmed.contains(&self.pod_id(*slot));
        let probes: Vec<Slot> =
            firsts.filter(|slot| !self.is_in_turn(slot.0)).filter(untried).collect();
        for slot in &probes {
            if self.may_create(&self.pod_id(*slot)) {
                self.draft.act(Action::DryRunPod(*slot));
            }
        }
        probes.is_empty()
    }

    /// Under a ResourceQuota, every pod is made first and none is scheduled until all exist.
    fn uses_gates(&self) -> bool {
        let is_pinned = self.job.roles.iter().any(|role| role.pod_spec()["nodeName"].is_string());
        !self.draft.record.launched
            && !self.seen.children.quotas.is_empty()
            && self.job.total_replicas() > 1
            && !is_pinned
    }

    fn ungate(&mut self) {
        let in_turn: Vec<bool> =
            (0..self.job.roles.len()).map(|role| self.is_in_turn(role)).collect();
        for (slot, pod) in
            self.live_pods().into_iter().filter(|(_, pod)| pod.gated && !pod.meta.deleting)
        {
            if in_turn[slot.0] {
                self.draft.act(Action::Edit(pod.meta.clone(), Edit::Ungate));
            } else {
                self.wait_for_turn(slot.0);
            }
        }
    }

    /// Whether every pod of the role that this one starts after is up, or has finished.
    pub(super) fn is_in_turn(&self, role: usize) -> bool {
        let earlier = self.job.roles[role].starts_after();
        let Some(earlier) = self.job.roles.iter().position(|role| Some(&*role.name) == earlier)
        else {
            return true;
        };
        let is_ready = |slot| !self.job.waits_for_readiness() || self.pods[&slot].ready;
        let mut slots = (0..self.job.roles[earlier].replicas).map(|index| (earlier, index));
        slots.all(|slot| self.is_finished(slot) || (self.is_working(slot) && is_ready(slot)))
    }

    fn wait_for_turn(&mut self, role: usize) {
        let role = &self.job.roles[role];
        let earlier = role.starts_after().unwrap_or_default();
        self.draft
            .wait("StartOrder", format!("{} starts once every {earlier} pod is up.", role.name));
    }

    fn has_backed_off(&mut self) -> bool {
        let Some(backoff) = self.draft.record.backoff else { return true };
        let is_over = self.draft.has_come(backoff.until);
        if !is_over {
            self.wait_for_pause(format!("The next attempt starts at {}.", backoff.until));
        }
        is_over
    }

    /// Says why the job pauses, and `next`, what follows.
    pub(super) fn wait_for_pause(&mut self, next: String) {
        let record = &self.draft.record;
        if let Some(Rejection { message, .. }) = &record.rejection {
            let message = format!("{}. {next}", message.trim_end_matches(['.', ' ']));
            return self.draft.trouble(POD_REJECTED, message);
        }
        let cause = record.transitions.last().map_or("", |last| &last.message);
        self.draft.wait("BackOff", format!("{cause} {next}"));
    }

    fn create_pods(&mut self, missing: &[Slot]) {
        let (gated, mut room) = (self.uses_gates(), MAX_CREATES_PER_PASS);
        for slots in missing.chunk_by(|a, b| a.0 == b.0) {
            let role = slots[0].0;
            if !gated && !self.is_in_turn(role) {
                self.wait_for_turn(role);
                continue;
            }
            // What holds back one pod of a role holds back the rest.
            if !slots.iter().all(|slot| self.may_create(&self.pod_id(*slot))) {
                continue;
            }
            // A spent pod keeps the name until it is gone.
            let free: Vec<Slot> =
                slots.iter().copied().filter(|slot| !self.pods.contains_key(slot)).collect();
            for slot in free.into_iter().take(room) {
                let (launch, retries) = (self.next_launch(slot), self.draft.record.retries);
                self.draft.act(Action::CreatePod { slot, launch, retries, gated });
                room -= 1;
            }
        }
        if room < MAX_CREATES_PER_PASS {
            self.draft.status.start_time =
                self.draft.status.start_time.take().or(Some(self.draft.time()));
            if self.draft.record.phase == Phase::Pending {
                self.draft.record.phase = Phase::Starting;
            }
        }
    }

    fn next_launch(&self, (role, index): Slot) -> Launch {
        let name = &self.job.roles[role].name;
        let attempts = self.draft.record.attempts.iter().chain(&self.draft.plan.ended).rev();
        let own = attempts.filter(|attempt| attempt.role == *name && attempt.index == index);
        let blamed = own.filter(|attempt| match attempt.outcome {
            Outcome::Disrupted => attempt.started_at.is_none(),
            outcome => outcome == Outcome::Failed,
        });
        let mut avoid_nodes: Vec<String> =
            blamed.filter_map(|attempt| attempt.node.clone()).collect();
        avoid_nodes.dedup();
        avoid_nodes.truncate(MAX_AVOIDED_NODES);
        Launch { attempt: self.role_record(role).past_attempts.get(index) + 1, avoid_nodes }
    }

    fn create_services(&mut self) {
        let own =
            self.seen.children.services.iter().filter(|service| self.seen.owns(&service.meta));
        let own: HashMap<&str, _> = own.map(|service| (&*service.meta.name, service)).collect();
        let mut room = MAX_CREATES_PER_PASS;
        for slot in self.slots() {
            let replica = self.replica(slot);
            if !replica.role.has_services() || self.is_finished(slot) {
                continue;
            }
            let name = self.job.service_name(replica);
            match own.get(&*name) {
                // KubeDL chose another host port for the pod that it made.
                Some(service) if !self.pods.contains_key(&slot) => {
                    if self
                        .job
                        .host_port(replica)
                        .is_some_and(|port| service.target_port != Some(port))
                    {
                        self.draft.delete(Target::Service, &service.meta);
                    }
                }
                Some(_) => {}
                None if room == 0 || !self.may_create(&ObjectId::service(name)) => return,
                None => {
                    self.draft.act(Action::CreateService(slot));
                    room -= 1;
                }
            }
            if self.job.network == Network::Shared {
                return;
            }
        }
    }

    fn pod_id(&self, slot: Slot) -> ObjectId {
        ObjectId::pod(self.job.pod_name(self.replica(slot)))
    }

    /// Whether to ask for an object that the job needs. If it was refused, status says so.
    pub(super) fn may_create(&mut self, id: &ObjectId) -> bool {
        self.seen.memory.refusals.get(id).is_none_or(|refusal| self.heed(id, refusal))
    }

    /// Fails the job or says why it waits. Returns whether it is time to ask again.
    fn heed(&mut self, ObjectId { kind, name }: &ObjectId, refusal: &Refusal) -> bool {
        let message = format!("{kind} {name} cannot be created: {}", refusal.message);
        let has_run = self.draft.record.launched || self.has_run();
        if refusal.cause == RefusalKind::Invalid && !has_run && !self.draft.is_finished() {
            self.draft.fail("InvalidSpec", message);
            return false;
        }
        let reason = match refusal.cause {
            RefusalKind::Forbidden if refusal.message.contains("exceeded quota") => QUOTA_REASON,
            RefusalKind::NameTaken => "NameTaken",
            RefusalKind::NotInstalled => "NotInstalled",
            _ => "CreateRefused",
        };
        self.draft.trouble(reason, message);
        !self.draft.is_finished()
            && self.draft.has_come(self.seen.memory.retry_at(refusal, LONGEST_RETRY))
    }

    fn has_run(&self) -> bool {
        self.draft.record.transitions.iter().any(|step| step.phase == Phase::Running)
    }
}
