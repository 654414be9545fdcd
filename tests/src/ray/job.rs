//! RayJobs for tests: a short manifest, and waits on a job's status.

use anyhow::ensure;
use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use slipway_client::{Outcome, Phase};
use slipway_resources::ray::{self, RayJobRecord, RayJobStatus};

use super::{Behaviour, TIMEOUT};
use crate::{Cluster, eventually_within};

/// A job with one worker, for a [`super::StandIn`] to run.
pub fn job_manifest(name: &str, mode: &str, entrypoint: &str) -> Value {
    let cluster = super::manifest(name, Behaviour::Healthy)["spec"]["rayClusterConfig"].take();
    json!({
        "apiVersion": ray::API_VERSION,
        "kind": "RayJob",
        "metadata": {"name": name},
        "spec": {
            "submissionMode": mode,
            "entrypoint": entrypoint,
            "shutdownAfterJobFinishes": true,
            "rayClusterSpec": cluster,
        },
    })
}

/// The number, outcome and reason of each attempt that has ended.
pub fn attempts(record: &RayJobRecord) -> Vec<(u32, Outcome, &str)> {
    record.attempts.iter().map(|it| (it.number, it.outcome, &*it.reason)).collect()
}

/// A RayJob in a test's namespace.
pub struct LiveRayJob {
    pub name: String,
    pub uid: String,
    pub api: Api<DynamicObject>,
}

impl LiveRayJob {
    pub async fn named(cluster: &Cluster, name: &str) -> Self {
        let api = Api::default_namespaced_with(cluster.client.clone(), &ray::job_resource());
        let object: DynamicObject = api.get(name).await.expect("the job exists");
        Self { name: name.to_owned(), uid: object.uid().unwrap_or_default(), api }
    }

    pub async fn create(cluster: &Cluster, manifest: Value) -> Self {
        let object: DynamicObject = serde_json::from_value(manifest).expect("it is an object");
        let api = Api::default_namespaced_with(cluster.client.clone(), &ray::job_resource());
        let made = api.create(&PostParams::default(), &object).await.expect("the job is accepted");
        Self { name: made.name_any(), uid: made.uid().unwrap_or_default(), api }
    }

    pub async fn until(
        &self,
        what: &str,
        check: impl Fn(&RayJobStatus, &RayJobRecord) -> bool,
    ) -> (RayJobStatus, RayJobRecord) {
        eventually_within(TIMEOUT, &format!("job {} {what}", self.name), async || {
            let json = self.api.get(&self.name).await?.data["status"].take();
            let mut status: RayJobStatus = serde_json::from_value(json.clone())?;
            let record = status.slipway.take().unwrap_or_default();
            ensure!(check(&status, &record), "{json:#}");
            Ok((status, record))
        })
        .await
    }

    /// Like [`Self::until`], but it panics at once if the job ends without passing `check`.
    async fn before_end(
        &self,
        what: &str,
        check: impl Fn(&RayJobStatus, &RayJobRecord) -> bool,
    ) -> (RayJobStatus, RayJobRecord) {
        let (status, record) =
            self.until(what, |status, it| check(status, it) || it.phase.is_finished()).await;
        assert!(check(&status, &record), "job {} was {what}: {record:#?}", self.name);
        (status, record)
    }

    pub async fn reaches(&self, phase: Phase) -> (RayJobStatus, RayJobRecord) {
        self.before_end(&format!("to be {phase}"), |_, record| record.phase == phase).await
    }

    /// Waits until Ray runs the attempt with this number.
    pub async fn runs(&self, attempt: u32) -> RayJobStatus {
        let runs = |status: &RayJobStatus, record: &RayJobRecord| {
            status.job_status == "RUNNING"
                && record.run.iter().any(|run| run.number == attempt && !run.has_ended)
        };
        self.before_end(&format!("to run attempt {attempt}"), runs).await.0
    }

    /// Waits until the job gives this reason, and returns its message.
    pub async fn says(&self, reason: &str) -> String {
        self.before_end(&format!("to say {reason}"), |_, record| record.reason == reason)
            .await
            .1
            .message
    }

    /// Waits until the job has ended, and its cluster and its running pods have gone.
    pub async fn has_cleaned_up(&self) -> RayJobRecord {
        self.until("to clean up", |_, it| it.phase.is_finished() && it.run.is_none()).await.1
    }

    pub async fn edit(&self, spec: Value) {
        let patch = Patch::Merge(json!({"spec": spec}));
        self.api.patch(&self.name, &PatchParams::default(), &patch).await.expect("it is accepted");
    }
}
