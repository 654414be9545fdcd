//! No service ends, panics or logs an object, and none writes more than the stated sizes.

use super::{Findings, Guarantee};
use crate::evidence::Evidence;

const LARGEST_MESSAGE: usize = 512 << 10;
const LARGEST_STATUS: usize = 256 << 10;

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    for exit in &evidence.exits {
        findings.always(Guarantee::NothingCrashes, exit.signal.is_some(), || {
            format!("{} ended by itself, with {}", exit.service, exit.status)
        });
    }
    // Rust writes this before anything can catch the panic.
    for (service, log) in &evidence.end.logs {
        let panic = log.find(" panicked at ").map(|at| log[at..].lines().take(2));
        findings.always(Guarantee::NothingCrashes, panic.is_none(), || {
            format!("{service}{}", Vec::from_iter(panic.into_iter().flatten()).join(" "))
        });
        let leak = log.lines().find(|line| line.contains(&evidence.extreme_tenant.canary));
        findings.always(Guarantee::LogsHoldNoObject, leak.is_none(), || {
            format!("{service}: {leak:.500?}")
        });
    }
    // A message that is refused for its size never shows on NATS, so its absence must count too.
    let mut events = evidence.end.stream.iter();
    let has_event = events.any(|it| it.body["data"]["uid"] == evidence.extreme_tenant.large_job);
    findings.eventually(Guarantee::MessagesAreSmall, has_event, || {
        "the large job has no event".to_owned()
    });
    for (subject, size) in &evidence.traffic {
        findings.always(Guarantee::MessagesAreSmall, *size <= LARGEST_MESSAGE, || {
            format!("{subject} had {size} bytes")
        });
    }
    for (uid, job) in &evidence.submitted {
        let last = evidence.changes_of(uid).last();
        let size = last.map_or(0, |it| it.object["status"].to_string().len());
        findings.always(Guarantee::MessagesAreSmall, size <= LARGEST_STATUS, || {
            format!("the status of {} has {size} bytes", job.name)
        });
    }
}
