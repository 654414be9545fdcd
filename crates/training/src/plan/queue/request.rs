//! Asking a queue for a grant, and saying why there is none yet.

use jiff::SignedDuration;
use slipway_messages::internal::Verdict;
use slipway_reconcile::QueueView;
use slipway_resources::claim::{Cause, Claim, Grant, Request, Shape};
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::time::Saturating;

use crate::plan::Pass;

/// After this long with no word from admission, something is wrong.
const ANSWER_TIME: SignedDuration = SignedDuration::from_secs(15);

impl<'a> Pass<'a> {
    pub(super) fn chosen_queue(&self) -> Result<Option<&'a QueueView>, Cause> {
        let (seen, policy) = (self.seen, self.job.policy.scheduling.queue.as_deref());
        seen.children.queueing.coverage.choose(&seen.view.labels, policy)
    }

    /// `is_new` if the job has never had a claim, as when another operator has run it until now.
    pub(super) fn seek_grant(&mut self, claim: &mut Claim, is_new: bool) {
        let coverage = &self.seen.children.queueing.coverage;
        // A slip in a selector must not start the whole backlog.
        if let Some(Request { queue, .. }) =
            claim.request.as_ref().filter(|_| claim.grant.is_none())
            && let Some(fault) = coverage.doubt_about(queue)
        {
            return self
                .draft
                .trouble("QueueInvalid", format!("Queue {queue} is not valid: {fault}"));
        }
        let Some(default) = coverage.default_queue() else { return self.run_unqueued(claim) };
        claim.terms = self.terms();
        let has_pods = self.seen.busy_pods().any(|pod| !pod.meta.deleting);
        if is_new && has_pods && self.draft.record.phase != Phase::Queued {
            let queue = self.chosen_queue().ok().flatten().unwrap_or(default);
            self.adopt(claim, Some(queue), self.wanted_pods());
        }
        if let Some(queue) = claim.open_grant().and_then(|it| coverage.get(it.queue.as_ref()?)) {
            self.mind_rejections(claim);
            self.mind_start(claim, queue);
            self.grow(claim, queue);
        }
        if claim.open_grant().is_some() {
            return;
        }
        let chosen = self.chosen_queue().map(|queue| queue.unwrap_or(default));
        if self.draft.record.phase != Phase::Queued {
            let joined = |it: &QueueView| {
                Cause::new("Queued", format!("The job joined queue {}.", it.meta.name))
            };
            self.draft.requeue(EventName::Queued, &chosen.clone().map_or_else(|why| why, joined));
        }
        match chosen {
            Err(Cause { reason, message }) => {
                claim.request = None;
                self.draft.trouble(&reason, message);
            }
            // Its old pods are still stopping.
            Ok(_) if claim.grant.is_some() => {}
            Ok(queue) => self.wait_in(claim, queue),
        }
    }

    fn run_unqueued(&mut self, claim: &mut Claim) {
        claim.request = None;
        if let Err(Cause { message, .. }) = self.chosen_queue() {
            self.draft.warnings.push(format!(
                "{message} No queue covers the namespace, so the job does not wait."
            ));
        }
        if self.draft.record.phase == Phase::Queued {
            self.admit("Unqueued", "No queue covers the namespace any more.".to_owned());
        }
        // Its pods may now start again, so the old ones are metered with them.
        if let Some(closed) = claim.grant.clone().filter(|grant| grant.closed_at.is_some()) {
            self.adopt(claim, None, closed.pods);
        }
    }

    fn wait_in(&mut self, claim: &mut Claim, queue: &QueueView) {
        let name = &queue.meta.name;
        if self.is_let_by(queue) {
            let (pods, selector) = (self.wanted_pods(), self.node_selector());
            let flavor =
                queue.spec.flavors_for(&pods.total(), &selector).first().copied().flatten();
            let grant = Grant {
                queue: Some(name.clone()),
                flavor: flavor.cloned(),
                pods,
                ..Grant::default()
            };
            claim.replace(grant, self.draft.instant(), self.seen.view.meta.version);
            return self
                .admit("Bypassed", format!("An administrator let the job bypass queue {name}."));
        }
        if let Some(time) = claim.not_before.filter(|time| !self.draft.has_come(*time)) {
            let next = format!("It asks queue {name} again at {time:.0}.");
            if self.draft.record.rejection.is_some() {
                return self.wait_for_pause(next);
            }
            return self
                .draft
                .wait("BackOff", format!("The job's pods were not all scheduled in time. {next}"));
        }
        claim.not_before = None;
        if self.ask(claim, queue, self.wanted_pods())
            && let Some(grant) = &mut claim.grant
        {
            grant.schedule_by = Some(self.draft.instant().plus(queue.spec.start_timeout()));
            let flavor = grant.flavor.as_ref().map(|it| format!(" with flavor {}", it.name));
            let message = format!("Queue {name} admitted the job{}.", flavor.unwrap_or_default());
            self.admit("Admitted", message);
        }
    }

    /// Asks for a larger grant if a pod that is missing would not fit the present one.
    fn grow(&mut self, claim: &mut Claim, queue: &QueueView) {
        let Some(held) = claim.open_grant() else { return };
        let Some(larger) = self.larger_than(&held.pods) else {
            claim.request = None;
            return;
        };
        if self.is_let_by(queue) {
            self.adopt(claim, Some(queue), larger);
        } else if self.seen.busy_pods().next().is_none() {
            // Half a job is of no use, so it holds nothing while it waits.
            self.draft.give_back(self.seen, claim);
        } else {
            self.ask(claim, queue, larger);
        }
    }

    fn is_let_by(&self, queue: &QueueView) -> bool {
        queue.spec.bypass.contains(&self.seen.view.meta.uid)
    }

    fn admit(&mut self, reason: &str, message: String) {
        self.draft.transition(EventName::Admitted, Phase::Starting, reason, message);
    }

    /// Keeps a request open. Returns whether it has now been granted.
    fn ask(&mut self, claim: &mut Claim, queue: &QueueView, pods: Shape) -> bool {
        let (queue, node_selector) = (queue.meta.name.clone(), self.node_selector());
        let request = Request {
            queue,
            pods,
            node_selector,
            since: self.draft.instant(),
            ..Request::default()
        };
        claim.ask(request, self.seen.view.meta.version);
        let opening = if claim.grant.is_some() { "The job needs a larger grant. " } else { "" };
        let Some(request) = &mut claim.request else { return false };
        let decision = self.seen.children.queueing.decision.as_ref();
        match decision.filter(|it| it.number == request.number).map(|it| (it.number, &it.verdict)) {
            Some((number, Verdict::Grant { flavor, since })) => {
                return claim.accept(number, flavor.clone(), *since);
            }
            Some((_, Verdict::Wait(cause))) => request.answer = Some(cause.clone()),
            _ => {}
        }
        match &request.answer {
            Some(Cause { reason, message }) if reason.starts_with("Waiting") => {
                self.draft.wait(reason, format!("{opening}{message}"));
            }
            Some(Cause { reason, message }) => {
                self.draft.trouble(reason, format!("{opening}{message}"))
            }
            None if self.draft.has_come(request.since.plus(ANSWER_TIME)) => {
                let message = format!(
                    "{opening}The admission service has not answered. Check that it, NATS and \
                     Postgres are up. An administrator can start the job without them, by adding \
                     its UID to spec.bypass of queue {}.",
                    request.queue
                );
                self.draft.trouble("AdmissionUnavailable", message);
            }
            None => self.draft.wait(
                "WaitingForAdmission",
                format!("{opening}Asking queue {} for quota.", request.queue),
            ),
        }
        false
    }
}
