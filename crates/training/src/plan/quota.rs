//! Whether the whole job fits the namespace's ResourceQuotas, checked before any pod is created.
//!
//! This is an estimate: it ignores LimitRanges and injected sidecars, and learns of scopes only
//! from refusals. If the API server refuses a pod anyway, scheduling gates keep the others from
//! running.

use slipway_frameworks::{Launch, Network};
use slipway_resources::demand::{self, Resources};
use slipway_resources::quantity::Quantity;
use slipway_resources::reason::Reason;

use super::Slot;
use super::effects::Wait;
use super::snapshot::Snapshot;
use crate::memory::{Refusal, RefusalKind};
use crate::observe::QuotaView;

/// The wait for the first unscoped quota that has no room for the missing pods.
pub(super) fn shortfall(job: &Snapshot, missing: &[Slot]) -> Option<Wait> {
    first_shortfall(job, missing, |quota| !quota.scoped)
}

/// A quota that refused one pod covers the others of its role, even if it is scoped. One pod alone
/// may fit, so without this check the job would create and delete them again and again.
pub(super) fn shortfall_in_refusing_quota(
    job: &Snapshot,
    missing: &[Slot],
    refused: Slot,
    refusal: &Refusal,
) -> Option<Wait> {
    let RefusalKind::QuotaExceeded(name) = &refusal.cause else { return None };
    let alike = Vec::from_iter(missing.iter().copied().filter(|slot| slot.role == refused.role));
    first_shortfall(job, &alike, |it| it.meta.name == *name && job.role(refused).is_uniform())
}

fn first_shortfall(
    job: &Snapshot,
    missing: &[Slot],
    applies: impl Fn(&QuotaView) -> bool,
) -> Option<Wait> {
    let mut quotas = job.observed.children.quotas.iter().filter(|it| applies(it)).peekable();
    quotas.peek()?;
    let needs = needs(job, missing);
    quotas.find_map(|quota| {
        let lacking = quota.hard.iter().filter_map(|(resource, hard)| {
            let needed = *needs.get(resource).filter(|needed| **needed > Quantity::ZERO)?;
            let used = quota.used.get(resource).copied().unwrap_or_default();
            (used + needed > *hard)
                .then(|| format!("{needed} {resource} ({used} of {hard} in use)"))
        });
        let lacking = lacking.reduce(|all, next| format!("{all} and {next}"))?;
        let name = &quota.meta.name;
        let message =
            format!("ResourceQuota {name} has no room for the whole job, which needs {lacking}.");
        Some(Wait::blocked(Reason::QuotaExceeded, message))
    })
}

/// What the missing pods and Services need, by the names that a ResourceQuota uses.
fn needs(job: &Snapshot, missing: &[Slot]) -> Resources {
    let mut needs = Resources::new();
    let mut add = |name: String, each: Quantity, count: usize| {
        *needs.entry(name).or_default() += each.checked_mul(count as u32).unwrap_or(each);
    };
    for slots in missing.chunk_by(|a, b| a.role == b.role) {
        let replica = slots[0].replica(job.spec);
        let pod = job.spec.pod(replica, &Launch::default(), &job.observed.rules.options);
        let demand = demand::of_pod(&pod["spec"]);
        for (resource, each) in demand.requests {
            add(format!("requests.{resource}"), each, slots.len());
            add(resource, each, slots.len());
        }
        for (resource, each) in demand.limits {
            add(format!("limits.{resource}"), each, slots.len());
        }
    }
    let services = missing.iter().filter(|slot| job.role(**slot).has_services()).count();
    let services = if job.spec.network == Network::Shared { services.min(1) } else { services };
    let services = services.saturating_sub(job.observed.own_services().count());
    for (name, count) in [("pods", missing.len()), ("services", services)] {
        add(name.to_owned(), Quantity::from_units(1), count);
        add(format!("count/{name}"), Quantity::from_units(1), count);
    }
    needs
}
