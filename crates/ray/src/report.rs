//! A service's report to history.

use jiff::Timestamp;
use slipway_messages::internal::{Identity, Manifest, Report};
use slipway_messages::rest::PodCounts;
use slipway_reconcile::Announcement;
use slipway_resources::changes::REDACTED;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{API_VERSION, ServiceRecord};

use crate::engine::Engine;
use crate::observe::{RayObject, ServiceView};
use crate::render::ParsedCluster;

/// A service whose spec is not valid is reported too.
const MAX_RESOURCE_NAME: usize = 317;
const MAX_RESOURCES: usize = 64;
const CREDENTIALS: &[&str] = &[
    "/spec/rayClusterConfig/gcsFaultToleranceOptions/redisPassword/value",
    "/spec/rayClusterConfig/headGroupSpec/rayStartParams/redis-password",
];

pub fn announce(engine: &Engine, view: &ServiceView, record: &ServiceRecord, namespace_uid: &str) {
    send(engine, view, record, namespace_uid, None);
}

/// Reports the last state of a service that is gone, unless it never was ours.
pub fn deleted(engine: &Engine, view: &ServiceView) {
    let watched = Some(engine.onlooker.last_record(view)).filter(|_| engine.only_observes());
    if let Some(record) = watched.as_ref().or(view.record()) {
        let namespace_uid = engine.namespaces.cached_uid(&view.object.key.namespace);
        send(engine, view, record, &namespace_uid, Some(Timestamp::now()));
    }
}

fn send(
    engine: &Engine,
    view: &ServiceView,
    record: &ServiceRecord,
    namespace_uid: &str,
    deleted_at: Option<Timestamp>,
) {
    let (service, cluster) = (&view.object, engine.context.cluster_name());
    let report = || {
        let (desired, active) = view.status.pod_counts();
        let config =
            RayObject { spec: service.spec["rayClusterConfig"].clone(), ..service.clone() };
        let requests =
            ParsedCluster::read(&config).map(|cluster| cluster.requests()).unwrap_or_default();
        Report {
            object: Identity {
                cluster: cluster.to_owned(),
                namespace: service.key.namespace.clone(),
                namespace_uid: namespace_uid.to_owned(),
                name: service.key.name.clone(),
                uid: service.meta.uid.clone(),
                api_version: API_VERSION.to_owned(),
                kind: service.kind.to_owned(),
            },
            version: service.meta.version,
            phase: record.phase,
            reason: record.reason.clone(),
            message: record.message.clone(),
            labels: service.labels.clone(),
            resources: requests
                .into_iter()
                .filter(|(name, _)| name.len() <= MAX_RESOURCE_NAME)
                .take(MAX_RESOURCES)
                .map(|(name, amount)| (name, amount.to_string()))
                .collect(),
            pods: PodCounts { desired, active, ..PodCounts::default() },
            created_at: service.created,
            started_at: record.started_at,
            finished_at: record
                .transitions
                .last()
                .filter(|_| record.phase == Phase::Failed)
                .map(|it| it.time),
            deleted_at,
            transitions: record.transitions.clone(),
            ..Report::default()
        }
    };
    engine.reporter.announce(Announcement {
        uid: &service.meta.uid,
        version: service.meta.version,
        generation: service.generation,
        deleted: deleted_at.is_some(),
        ended: &[],
        report: &report,
        manifest: &|| {
            Manifest::new(cluster, &service.meta.uid, service.generation, &redacted(service))
        },
    });
}

fn redacted(service: &RayObject) -> String {
    let mut manifest = service.manifest();
    let groups = crate::json::items(&service.spec["rayClusterConfig"]["workerGroupSpecs"]).len();
    let of_workers = (0..groups).map(|group| {
        format!("/spec/rayClusterConfig/workerGroupSpecs/{group}/rayStartParams/redis-password")
    });
    for pointer in CREDENTIALS.iter().map(ToString::to_string).chain(of_workers) {
        // One that starts with `$` only names a variable.
        let literal = manifest
            .pointer_mut(&pointer)
            .filter(|it| it.as_str().is_some_and(|it| !it.starts_with('$')));
        literal.into_iter().for_each(|secret| *secret = REDACTED.into());
    }
    manifest.to_string()
}
