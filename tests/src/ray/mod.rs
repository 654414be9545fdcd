//! Ray for tests: a short manifest, and waits on a service's status.

mod job;
mod stand_in;
mod stand_in_jobs;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use kube::api::{DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::ray::{self, RayServiceStatus, label};

pub use job::{LiveRayJob, attempts, job_manifest};
pub use stand_in::{Behaviour, StandIn};
pub use stand_in_jobs::{EntrypointRun, RunEnd, entrypoint};

use crate::{Cluster, Pod, eventually, eventually_within};

/// Real Ray starts some thirty Python processes, perhaps on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(540);

/// A Serve config that differs from others by its application's name.
pub fn config(application: &str) -> String {
    format!("applications: [{{name: {application}, import_path: 'a:b'}}]")
}

/// A service with one worker, for a [`StandIn`] to run.
pub fn manifest(name: &str, behaviour: Behaviour) -> Value {
    let template = behaviour.template();
    json!({
        "apiVersion": ray::API_VERSION,
        "kind": "RayService",
        "metadata": {"name": name},
        "spec": {
            "serveConfigV2": config("first"),
            "rayClusterDeletionDelaySeconds": 1,
            "rayClusterConfig": {
                "rayVersion": "2.61.0",
                "headGroupSpec": {"template": template},
                "workerGroupSpecs": [{"groupName": "small", "replicas": 1, "maxReplicas": 5, "template": template}],
            },
        },
    })
}

/// A RayService in a test's namespace.
pub struct LiveService<'a> {
    pub name: String,
    pub api: Api<DynamicObject>,
    cluster: &'a Cluster,
}

impl<'a> LiveService<'a> {
    pub fn named(cluster: &'a Cluster, name: &str) -> Self {
        let api = Api::default_namespaced_with(cluster.client.clone(), &ray::service_resource());
        Self { name: name.to_owned(), api, cluster }
    }

    pub async fn create(cluster: &'a Cluster, manifest: Value) -> Self {
        let object: DynamicObject = serde_json::from_value(manifest).expect("it is an object");
        let service = Self::named(cluster, &object.name_any());
        service.api.create(&PostParams::default(), &object).await.expect("the service is accepted");
        service
    }

    /// Waits until the status is that of the latest edit, and passes `check`.
    pub async fn until(
        &self,
        what: &str,
        check: impl Fn(&RayServiceStatus) -> bool,
    ) -> RayServiceStatus {
        eventually_within(TIMEOUT, &format!("service {} {what}", self.name), async || {
            let mut object = self.api.get(&self.name).await?;
            let status: RayServiceStatus = serde_json::from_value(object.data["status"].take())?;
            let is_current = Some(status.observed_generation) == object.metadata.generation;
            ensure!(is_current && check(&status), "{:#}", json!(status));
            Ok(status)
        })
        .await
    }

    pub async fn reaches(&self, phase: Phase) -> RayServiceStatus {
        let is_there =
            |status: &RayServiceStatus| status.slipway.as_ref().is_some_and(|it| it.phase == phase);
        self.until(&format!("to be {phase}"), is_there).await
    }

    /// Waits until the service gives this reason, and returns its message.
    pub async fn says(&self, reason: &str) -> String {
        let says = |status: &RayServiceStatus| {
            status.slipway.as_ref().is_some_and(|it| it.reason == reason)
        };
        self.until(&format!("to say {reason}"), says).await.slipway.unwrap_or_default().message
    }

    /// Waits until one cluster serves every application, and returns its name.
    pub async fn serves(&self) -> String {
        let serves = |status: &RayServiceStatus| {
            status.slipway.as_ref().is_some_and(|it| it.reason == "Serving")
        };
        self.until("to serve", serves).await.active_service_status.ray_cluster_name
    }

    /// Waits until a pending cluster has a head, and returns its name.
    pub async fn pending(&self) -> String {
        let has_head = |it: &RayServiceStatus| {
            !it.pending_service_status.ray_cluster_status.head.pod_ip.is_empty()
        };
        self.until("to have a pending cluster", has_head)
            .await
            .pending_service_status
            .ray_cluster_name
    }

    /// Sets fields in one edit. Each is given by a JSON pointer below `spec`.
    pub async fn set(&self, fields: &[(&str, Value)]) {
        let add = |(path, value): &(&str, Value)| json!({"op": "add", "path": format!("/spec/{path}"), "value": value});
        let patch =
            serde_json::from_value(fields.iter().map(add).collect()).expect("it is a patch");
        let patch = Patch::<()>::Json(patch);
        self.api
            .patch(&self.name, &PatchParams::default(), &patch)
            .await
            .expect("the edit is accepted");
    }

    /// The cluster that the serve Service selects.
    pub async fn selected(&self) -> Result<Value> {
        let service = self.cluster.get(&format!("service/{}-serve-svc", self.name)).await;
        Ok(service?["spec"]["selector"][label::CLUSTER].take())
    }

    /// Waits until the service has exactly these clusters.
    pub async fn has_clusters(&self, wanted: &[&str]) {
        let api = Api::<DynamicObject>::default_namespaced_with(
            self.cluster.client.clone(),
            &ray::cluster_resource(),
        );
        let query = ListParams::default().labels(&format!("{}={}", label::ORIGIN_NAME, self.name));
        eventually(&format!("the clusters {wanted:?}"), async || {
            let names =
                BTreeSet::from_iter(api.list(&query).await?.iter().map(ResourceExt::name_any));
            ensure!(names == wanted.iter().map(|&name| name.to_owned()).collect(), "{names:?}");
            Ok(())
        })
        .await;
    }

    /// Waits until the cluster has so many pods, and returns their names, the head's first.
    pub async fn has_pods(&self, cluster: &str, count: usize) -> Vec<String> {
        let query = ListParams::default().labels(&format!("{}={cluster}", label::CLUSTER));
        eventually_within(TIMEOUT, &format!("{count} pods in {cluster}"), async || {
            let names =
                Vec::from_iter(self.cluster.pods().list(&query).await?.iter().map(Pod::name_any));
            ensure!(names.len() == count, "{names:?}");
            Ok(names)
        })
        .await
    }

    pub async fn uid(&self) -> String {
        self.api.get(&self.name).await.expect("the service exists").uid().unwrap_or_default()
    }
}

/// Waits until an object's events in history are these, which are separated by spaces.
pub async fn has_events(cluster: &Cluster, uid: &str, wanted: &str) {
    eventually(&format!("the events {wanted:?}"), async || {
        let events = cluster.server().job_events(uid).await?;
        let names = Vec::from_iter(events.iter().map(|event| event.name())).join(" ");
        ensure!(names == wanted, "{events:#?}");
        Ok(())
    })
    .await;
}
