//! A job's report, made from the status that was written.

use jiff::Timestamp;
use slipway_frameworks::Job;
use slipway_messages::internal::{Identity, Manifest, Report};
use slipway_messages::rest::PodCounts;
use slipway_reconcile::{Announcement, Key};
use slipway_resources::claim::Claim;
use slipway_resources::kinds::JobKind;
use slipway_resources::lifecycle::Attempt;
use slipway_resources::status::{JobRecord, ReplicaStatus};

use crate::observe::JobView;
use crate::service::Engine;

pub struct Subject<'a> {
    pub engine: &'a Engine,
    pub kind: &'static JobKind,
    pub key: &'a Key,
    pub view: &'a JobView,
    /// `None` if the manifest is not valid.
    pub job: Option<&'a Job>,
}

impl Subject<'_> {
    /// Does nothing for a job that has no record, such as one that another controller manages.
    pub fn announce(&self, namespace_uid: &str, ended: &[Attempt], deleted_at: Option<Timestamp>) {
        let (view, cluster) = (self.view, self.engine.context.cluster_name());
        let Some(record) = view.record().filter(|_| !view.has_unknown_status()) else { return };
        let manifest = || {
            let text = slipway_frameworks::redacted(&view.manifest(self.kind)).to_string();
            Manifest::new(cluster, &view.meta.uid, view.generation, &text)
        };
        self.engine.reporter.announce(Announcement {
            uid: &view.meta.uid,
            version: view.meta.version,
            generation: view.generation,
            deleted: deleted_at.is_some(),
            ended,
            report: &|| Report { deleted_at, ..self.report(record, namespace_uid) },
            manifest: &manifest,
        });
    }

    fn report(&self, record: &JobRecord, namespace_uid: &str) -> Report {
        let Self { view, job, .. } = *self;
        let sum = |count: fn(&ReplicaStatus) -> i32| {
            view.status
                .replica_statuses
                .values()
                .map(|role| count(role).max(0) as u32)
                .fold(0, u32::saturating_add)
        };
        let requests = job.map(Job::requests).unwrap_or_default();
        Report {
            object: Identity {
                cluster: self.engine.context.cluster_name().to_owned(),
                namespace: self.key.namespace.clone(),
                namespace_uid: namespace_uid.to_owned(),
                name: self.key.name.clone(),
                uid: view.meta.uid.clone(),
                api_version: self.kind.api_version().to_owned(),
                kind: self.kind.kind().to_owned(),
            },
            version: view.meta.version,
            phase: record.phase,
            reason: record.reason.clone(),
            message: record.message.clone(),
            labels: view.labels.clone(),
            queue: record.claim.as_ref().and_then(Claim::queue).map(str::to_owned),
            claim: record.claim.clone(),
            deleting: view.meta.deleting,
            resources: requests
                .into_iter()
                .map(|(name, amount)| (name, amount.to_string()))
                .collect(),
            details: job.map(Job::details).unwrap_or_default(),
            pods: PodCounts {
                desired: job.map_or(0, Job::total_replicas),
                active: sum(|role| role.active),
                succeeded: sum(|role| role.succeeded),
                failed: sum(|role| role.failed),
            },
            retries: record.retries,
            created_at: view.created,
            started_at: view.status.start_time.as_ref().map(|time| time.0),
            finished_at: view.status.completion_time.as_ref().map(|time| time.0),
            deleted_at: None,
            transitions: record.transitions.clone(),
            attempts: record.attempts.clone(),
        }
    }
}
