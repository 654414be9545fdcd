//! An outage of both NATS and Postgres. Work that needs neither must go on, and the rest must say
//! why it waits.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tokio::time::timeout;

use crate::evidence::{Script, TimeRange};
use crate::load::jobs::JobSpec;
use crate::load::{QUEUED, UNQUEUED};
use crate::observer::SharedEvidence;
use crate::proxy::NetworkFault;
use crate::system::{Backend, System};

/// The phase that each job must be in when the outage ends. Each has a TTL of 0, which must not
/// take effect before history has the job.
pub const JOBS: [(&str, &str); 5] = [
    ("retries", "Succeeded"),
    ("restarts", "Succeeded"),
    ("regroups", "Succeeded"),
    ("overruns", "Failed"),
    ("waits", "Queued"),
];

pub async fn run(system: &System, evidence_log: &SharedEvidence, idle_limit: Duration) {
    let _cuts = [Backend::Nats, Backend::Postgres]
        .map(|to| system.inject_network_fault(None, to, NetworkFault::Cut));
    let since = Timestamp::now();
    let [retries, restarts, regroups, overruns, waits] = JOBS;
    let workloads = [
        JobSpec::simple(retries.0, UNQUEUED, Script::SucceedsAfter(1), false),
        JobSpec::simple(restarts.0, UNQUEUED, Script::SucceedsAfter(1), true),
        JobSpec::collective(regroups.0),
        JobSpec::simple(overruns.0, UNQUEUED, Script::Hangs, false),
        JobSpec::simple(waits.0, QUEUED[0], Script::SucceedsAfter(0), false),
    ];
    let follow = async |(workload, (_, phase)): (JobSpec, (&str, &str))| {
        let uid = workload.create(system, evidence_log).await;
        evidence_log
            .until(|all| all.changes_of(&uid).iter().any(|it| it.record()["phase"] == phase))
            .await;
    };
    let _ = timeout(idle_limit, join_all(workloads.into_iter().zip(JOBS).map(follow))).await;
    evidence_log.edit(|all| all.outage = TimeRange { since, until: Timestamp::now() });
}
