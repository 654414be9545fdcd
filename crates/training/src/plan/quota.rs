//! Whether the whole job fits the namespace's ResourceQuotas, asked before any pod is made.
//!
//! This is only a forecast: it knows nothing of LimitRanges or injected sidecars, and learns of
//! scopes from refusals. The API server has the last word, and scheduling gates keep a partial set
//! from running.

use std::collections::BTreeMap;

use slipway_frameworks::{Launch, Network};
use slipway_resources::demand;
use slipway_resources::quantity::Quantity;

use super::conditions::QUOTA_REASON;
use super::{Pass, Slot};
use crate::observe::QuotaView;

impl Pass<'_> {
    /// If so, status names the quota and the numbers.
    pub(super) fn lacks_quota(&mut self, missing: &[Slot]) -> bool {
        self.exceeds(missing, |quota| !quota.scoped)
    }

    /// A quota that refused one pod covers those like it. Without this, the job would make and
    /// delete them again and again, since one pod alone always fits.
    pub(super) fn lacks_scoped_quota(&mut self, missing: &[Slot], slot: Slot, why: &str) -> bool {
        let alike: Vec<Slot> = missing.iter().copied().filter(|other| other.0 == slot.0).collect();
        let named = |quota: &QuotaView| why.contains(&format!("quota: {},", quota.meta.name));
        self.job.roles[slot.0].is_uniform() && self.exceeds(&alike, named)
    }

    fn exceeds(&mut self, missing: &[Slot], applies: impl Fn(&QuotaView) -> bool) -> bool {
        let mut quotas = self.seen.children.quotas.iter().filter(|q| applies(q)).peekable();
        if quotas.peek().is_none() {
            return false;
        }
        let needs = self.needs(missing);
        for quota in quotas {
            let shortfalls = quota.hard.iter().filter_map(|(resource, hard)| {
                let needed = *needs.get(resource).filter(|needed| **needed > Quantity::ZERO)?;
                let used = quota.used.get(resource).copied().unwrap_or_default();
                (used + needed > *hard)
                    .then(|| format!("{needed} {resource} ({used} of {hard} in use)"))
            });
            let shortfalls = shortfalls.collect::<Vec<_>>().join(" and ");
            if !shortfalls.is_empty() {
                let name = &quota.meta.name;
                let message = format!(
                    "ResourceQuota {name} has no room for the whole job, which needs {shortfalls}."
                );
                self.draft.trouble(QUOTA_REASON, message);
                return true;
            }
        }
        false
    }

    /// By the names that a ResourceQuota uses.
    fn needs(&self, missing: &[Slot]) -> BTreeMap<String, Quantity> {
        let mut needs = BTreeMap::<String, Quantity>::new();
        let mut add = |name: String, each: Quantity, count: usize| {
            *needs.entry(name).or_default() += each.checked_mul(count as u32).unwrap_or(each);
        };
        let (one, mut services) = (Quantity::from_units(1), 0);
        for slots in missing.chunk_by(|a, b| a.0 == b.0) {
            let (replica, count) = (self.replica(slots[0]), slots.len());
            let pod = self.job.pod(replica, &Launch::default(), &self.seen.rules.options);
            let demand = demand::of_pod(&pod["spec"]);
            for (resource, each) in demand.requests {
                add(format!("requests.{resource}"), each, count);
                add(resource, each, count);
            }
            for (resource, each) in demand.limits {
                add(format!("limits.{resource}"), each, count);
            }
            services += if replica.role.has_services() { count } else { 0 };
        }
        if self.job.network == Network::Shared {
            services = services.min(1);
        }
        let own =
            self.seen.children.services.iter().filter(|service| self.seen.owns(&service.meta));
        for (name, count) in
            [("pods", missing.len()), ("services", services.saturating_sub(own.count()))]
        {
            add(name.to_owned(), one, count);
            add(format!("count/{name}"), one, count);
        }
        needs
    }
}
