//! Reading and editing a Lease, with no I/O.

use std::time::Duration;

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use tokio::time::Instant;

/// What a contender last observed of a Lease, timed by its own clock.
pub struct Observation {
    version: Option<String>,
    free_at: Instant,
    epoch: i32,
}

impl Observation {
    pub fn new(now: Instant) -> Self {
        Self { version: None, free_at: now, epoch: 0 }
    }

    pub fn observe(&mut self, lease: Option<&Lease>, identity: &str, now: Instant) {
        // The holder of a deleted Lease works until its next renewal, so keep waiting for expiry.
        let Some(lease) = lease else { return };
        if lease.metadata.resource_version == self.version {
            return;
        }
        self.version.clone_from(&lease.metadata.resource_version);
        self.epoch = self.epoch.max(epoch(lease));
        let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
        self.free_at = match holder(lease) {
            Some(holder) if holder != identity => {
                now + Duration::from_secs(seconds.unwrap_or(0).unsigned_abs().into())
            }
            _ => now,
        };
    }

    pub fn free_at(&self) -> Instant {
        self.free_at
    }

    pub fn next_epoch(&self) -> i32 {
        self.epoch.saturating_add(1)
    }
}

pub fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

pub fn epoch(lease: &Lease) -> i32 {
    lease.spec.as_ref().and_then(|spec| spec.lease_transitions).unwrap_or(0)
}

pub fn claim(lease: &mut Lease, identity: &str, duration: Duration, epoch: i32) {
    let spec = lease.spec.get_or_insert_default();
    spec.holder_identity = Some(identity.to_owned());
    spec.lease_duration_seconds = duration.as_secs().try_into().ok();
    spec.lease_transitions = Some(epoch);
    spec.acquire_time = Some(MicroTime(jiff::Timestamp::now()));
    spec.renew_time.clone_from(&spec.acquire_time);
}

pub fn renewed(mut lease: Lease) -> Lease {
    lease.spec.get_or_insert_default().renew_time = Some(MicroTime(jiff::Timestamp::now()));
    lease
}

pub fn released(mut lease: Lease) -> Lease {
    lease.spec.get_or_insert_default().holder_identity = None;
    lease
}

#[cfg(test)]
mod tests {
    use super::*;

    const DURATION: Duration = Duration::from_secs(15);

    fn held_by(identity: &str, version: &str) -> Lease {
        let mut lease = Lease::default();
        lease.metadata.resource_version = Some(version.to_owned());
        claim(&mut lease, identity, DURATION, 7);
        lease
    }

    #[test]
    fn a_lease_expires_one_duration_after_its_last_change_was_seen() {
        let start = Instant::now();
        let later = start + Duration::from_secs(5);
        let mut observation = Observation::new(start);
        observation.observe(Some(&held_by("other", "1")), "me", start);
        observation.observe(Some(&held_by("other", "1")), "me", later);
        assert_eq!(observation.free_at(), start + DURATION);
        observation.observe(Some(&held_by("other", "2")), "me", later);
        assert_eq!(observation.free_at(), later + DURATION);
    }

    #[test]
    fn deleting_a_lease_neither_frees_it_nor_resets_its_epoch() {
        let now = Instant::now();
        let mut observation = Observation::new(now);
        observation.observe(Some(&held_by("other", "1")), "me", now);
        observation.observe(None, "me", now);
        assert_eq!((observation.free_at(), observation.next_epoch()), (now + DURATION, 8));
    }

    #[test]
    fn a_released_lease_and_our_own_are_free_at_once() {
        let now = Instant::now();
        for lease in [released(held_by("other", "2")), held_by("me", "2")] {
            let mut observation = Observation::new(now);
            observation.observe(Some(&held_by("other", "1")), "me", now);
            observation.observe(Some(&lease), "me", now);
            assert_eq!(observation.free_at(), now);
        }
    }
}
