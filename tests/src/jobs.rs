//! Training jobs for tests: short manifests, and waits on their status.

use anyhow::{Result, ensure};
use kube::api::{DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use slipway_client::{Credentials, JobRecord, JobStatus, Phase, Server};
use slipway_resources::kinds::{Framework, Group, JobKind};

use crate::{Cluster, eventually};

/// A manifest whose replicas run shell scripts in BusyBox.
#[derive(Clone)]
pub struct JobManifest {
    pub kind: JobKind,
    pub json: Value,
}

impl JobManifest {
    pub fn new(group: Group, framework: Framework, name: &str) -> Self {
        let kind = JobKind { group, framework };
        let json = json!({"apiVersion": kind.api_version(), "kind": kind.kind(), "metadata": {"name": name}});
        Self { kind, json }
    }

    /// A JAXJob: equal workers, all of which must succeed.
    pub fn workers(name: &str, replicas: u32, restart: &str, script: &str) -> Self {
        Self::new(Group::Kubeflow, Framework::Jax, name).role("Worker", replicas, restart, script)
    }

    /// A TrainJob of the shipped runtime `torch-distributed`.
    pub fn train_job(name: &str, nodes: u32, script: &str) -> Self {
        let command = ["sh", "-c", &format!("trap 'exit 0' TERM; ({script}) & wait $!")];
        Self::new(Group::Trainer, Framework::FromRuntime, name)
            .spec("runtimeRef", json!({"name": "torch-distributed"}))
            .spec("trainer", json!({"image": "busybox", "numNodes": nodes, "command": command}))
    }

    /// The script's shell exits 0 when told to stop, as one that saves a checkpoint would.
    #[must_use]
    pub fn role(mut self, role: &str, replicas: u32, restart: &str, script: &str) -> Self {
        let name = match (self.kind.framework, self.kind.group) {
            (Framework::TensorFlow, _) => "tensorflow".to_owned(),
            (Framework::XgBoost, Group::KubeDl) => "xgboostjob".to_owned(),
            _ => self.kind.singular().replace("job", ""),
        };
        let script = format!("trap 'exit 0' TERM; ({script}) & wait $!");
        let container = json!({
            "name": name, "image": "busybox", "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", script],
        });
        let template = json!({"spec": {"containers": [container]}});
        self.json["spec"][self.kind.replica_field()][role] =
            json!({"replicas": replicas, "restartPolicy": restart, "template": template});
        self
    }

    #[must_use]
    pub fn pod(mut self, role: &str, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self.json["spec"][self.kind.replica_field()][role]["template"]["spec"]);
        self
    }

    /// Sets a field of the run policy, wherever the group keeps that.
    #[must_use]
    pub fn policy(mut self, field: &str, value: impl Into<Value>) -> Self {
        let spec = &mut self.json["spec"];
        let policy = if matches!(self.kind.group, Group::Kubeflow | Group::MpiOperator) {
            &mut spec["runPolicy"]
        } else {
            spec
        };
        policy[field] = value.into();
        self
    }

    #[must_use]
    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.json["spec"][field] = value;
        self
    }

    #[must_use]
    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.json["metadata"]["annotations"][key] = value.into();
        self
    }

    pub async fn create(self, cluster: &Cluster) -> LiveJob {
        let api = Api::default_namespaced_with(cluster.client.clone(), &self.kind.api_resource());
        let object = serde_json::from_value(self.json).expect("a manifest is an object");
        let job: DynamicObject =
            api.create(&PostParams::default(), &object).await.expect("the job is accepted");
        let pods = Api::default_namespaced(cluster.client.clone());
        LiveJob { name: job.name_any(), uid: job.uid().unwrap_or_default(), api, pods }
    }
}

pub type Pod = k8s_openapi::api::core::v1::Pod;

/// A job that a test has created.
pub struct LiveJob {
    pub name: String,
    pub uid: String,
    pub api: Api<DynamicObject>,
    pods: Api<Pod>,
}

impl LiveJob {
    /// A job that was created some other way, in any namespace.
    pub async fn find(cluster: &Cluster, kind: &JobKind, namespace: &str, name: &str) -> Self {
        let api = Api::namespaced_with(cluster.client.clone(), namespace, &kind.api_resource());
        let job: DynamicObject = api.get(name).await.expect("the job exists");
        let pods = Api::namespaced(cluster.client.clone(), namespace);
        Self { name: job.name_any(), uid: job.uid().unwrap_or_default(), api, pods }
    }

    pub async fn status(&self) -> Result<JobStatus> {
        Ok(serde_json::from_value(self.api.get(&self.name).await?.data["status"].take())?)
    }

    /// Waits until the job's record passes `check`. Panics at once if the job ends otherwise.
    pub async fn until(&self, what: &str, check: impl Fn(&JobRecord) -> bool) -> JobRecord {
        eventually(&format!("job {} {what}", self.name), async || {
            let record = self.status().await?.slipway.unwrap_or_default();
            assert!(
                check(&record) || !record.phase.is_finished(),
                "ended before {what}: {record:#?}"
            );
            ensure!(check(&record), "{record:#?}");
            Ok(record)
        })
        .await
    }

    pub async fn reaches(&self, phase: Phase) -> JobRecord {
        self.until(&format!("to be {phase}"), |record| record.phase == phase).await
    }

    /// Waits until the job gives this reason, and returns its message.
    pub async fn says(&self, reason: &str) -> String {
        self.until(&format!("to say {reason}"), |record| record.reason == reason).await.message
    }

    pub async fn is_gone(&self) {
        eventually(&format!("job {} to go", self.name), async || {
            ensure!(self.api.get_opt(&self.name).await?.is_none(), "it is still there");
            Ok(())
        })
        .await;
    }

    pub async fn patch(&self, patch: Value) {
        let options = PatchParams::default();
        let patch = Patch::Merge(patch);
        self.api.patch(&self.name, &options, &patch).await.expect("the job can be patched");
    }

    /// The job's pods, sorted by name.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let mut pods = self.pods.list(&ListParams::default()).await?.items;
        pods.retain(|pod| pod.owner_references().iter().any(|owner| owner.uid == self.uid));
        Ok(pods)
    }

    /// Waits until the job has exactly these pods. Each is given by what follows the job's name.
    pub async fn has_pods(&self, suffixes: &[&str]) -> Vec<Pod> {
        let wanted: Vec<String> =
            suffixes.iter().map(|suffix| format!("{}-{suffix}", self.name)).collect();
        eventually(&format!("the pods {wanted:?}"), async || {
            let pods = self.pods().await?;
            let names: Vec<String> = pods.iter().map(Pod::name_any).collect();
            ensure!(names == wanted, "{names:?}");
            Ok(pods)
        })
        .await
    }

    /// Waits until the job's status counts this many active pods.
    pub async fn has_active(&self, count: i32) {
        eventually(&format!("{count} active pods"), async || {
            let roles = self.status().await?.replica_statuses;
            ensure!(roles.values().map(|role| role.active).sum::<i32>() == count, "{roles:?}");
            Ok(())
        })
        .await;
    }
}

impl Cluster {
    /// The sandbox's Slipway server, as a cluster administrator.
    pub fn server(&self) -> Server {
        let credentials = Credentials::token(&self.access.token).expect("the token is plain");
        Server::new(&self.access.url, credentials).expect("the URL is valid")
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::default_namespaced(self.client.clone())
    }
}
