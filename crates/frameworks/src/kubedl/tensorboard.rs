//! TensorBoard beside a TFJob: a pod, a Service and perhaps an Ingress, which outlive the job a while.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_resources::problem::Problems;

use super::{TENSORBOARD, json_annotation};
use crate::extra::{Extra, ExtraKind, JobState, Stage, ingress};
use crate::framework::{MASTER, WORKER};
use crate::job::Job;
use crate::pod::{Container, Pod};
use crate::read::Field;

const PORT: u16 = 6006;
const VISIBLE_GPUS: &str = "NVIDIA_VISIBLE_DEVICES";
const KEYS: [&str; 5] =
    ["logDir", "ttlSecondsAfterJobFinished", "image", "updateTimestamp", "ingressSpec"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct TensorBoard {
    log_dir: String,
    ttl_seconds_after_job_finished: u32,
    image: Option<String>,
    update_timestamp: Option<Timestamp>,
    ingress_spec: Option<IngressSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IngressSpec {
    host: Option<String>,
    path_prefix: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

pub(super) fn read(field: &Field, problems: &mut Problems) -> Option<TensorBoard> {
    let board: TensorBoard = json_annotation(field, &KEYS, problems)?;
    if board.log_dir.is_empty() {
        field.warn(problems, "has no \"logDir\", so TensorBoard will have nothing to show");
    }
    Some(board)
}

impl TensorBoard {
    pub fn name(&self, job: &Job) -> String {
        format!("{}-tensorboard-0", job.name)
    }

    pub fn ends_at(&self, stage: Stage) -> Option<Timestamp> {
        let Stage::Finished { at, .. } = stage else { return None };
        let from = self.update_timestamp.map_or(at, |updated| updated.max(at));
        let time_to_live = SignedDuration::from_secs(self.ttl_seconds_after_job_finished.into());
        Some(from.checked_add(time_to_live).unwrap_or(Timestamp::MAX))
    }

    pub(super) fn objects(&self, job: &Job, state: &JobState) -> Vec<Extra> {
        let ended = self.ends_at(state.stage).is_some_and(|end| state.now >= end);
        let Some(pod) = self.pod(job).filter(|_| !ended) else { return Vec::new() };
        let name = self.name(job);
        let port = json!({"name": "tensorboard", "port": PORT});
        let spec = json!({"clusterIP": "None", "selector": labels(job), "ports": [port]});
        let service = json!({"metadata": {"labels": labels(job)}, "spec": spec});
        let mut pod = job.owned(ExtraKind::POD, &name, pod);
        // After a migration back to KubeDL, it would replace a pod without this annotation. The
        // digest excludes it, so that a new time to live does not replace the pod.
        pod.object["metadata"]["annotations"][TENSORBOARD] =
            json!(job.annotations.get(TENSORBOARD));
        // The digest excludes this too, so that a pod which lacks it runs on.
        for containers in ["initContainers", "containers"] {
            let containers = pod.object["spec"].get_mut(containers).and_then(Value::as_array_mut);
            containers.into_iter().flatten().for_each(|it| Container(it).job_uid(&job.uid));
        }
        let mut objects = vec![pod, job.owned(ExtraKind::SERVICE, &name, service)];
        if let Some(spec) = &self.ingress_spec {
            let mut annotations = spec.annotations.clone().unwrap_or_default();
            annotations.entry("kubernetes.io/ingress.class".into()).or_insert("nginx".into());
            let host = spec.host.as_deref().filter(|host| !host.is_empty());
            let mut body =
                ingress(host, (&[self.path(job)], "Prefix"), (&name, PORT), json!(annotations));
            body["metadata"]["labels"] = json!(labels(job));
            objects.push(job.owned(ExtraKind::INGRESS, &name, body));
        }
        objects
    }

    fn path(&self, job: &Job) -> String {
        let prefix = self.ingress_spec.as_ref().and_then(|spec| spec.path_prefix.as_deref());
        let parts = prefix.unwrap_or_default().split('/').chain([&*job.namespace, &*job.name]);
        parts.filter(|part| !part.is_empty()).map(|part| format!("/{part}")).collect()
    }

    /// A copy of the leader's pod, so that it mounts the same volumes.
    fn pod(&self, job: &Job) -> Option<Value> {
        let role = ["Chief", MASTER, WORKER].into_iter().find_map(|name| job.role(name))?;
        let mut pod = Pod::from_template(&role.template, &role.main_container);
        job.kubedl.configure_storage(&mut pod);
        // It asks for no GPU, and a CUDA image would otherwise be given all of its node's.
        pod.main().unset_env(VISIBLE_GPUS);
        pod.main().env(VISIBLE_GPUS, "");
        let container = pod.main().0;
        for field in ["resources", "args", "livenessProbe", "readinessProbe", "startupProbe"] {
            container.as_object_mut()?.remove(field);
        }
        container["name"] = json!("tensorboard");
        container["ports"] = json!([{"name": "tensorboard", "containerPort": PORT}]);
        container["command"] = json!([
            "python",
            "-m",
            "tensorboard.main",
            format!("--logdir={}", self.log_dir),
            format!("--path_prefix={}", self.path(job)),
            "--host=0.0.0.0",
            format!("--port={PORT}"),
        ]);
        if let Some(image) = self.image.as_deref().filter(|image| !image.is_empty()) {
            container["image"] = json!(image);
        }
        pod.spec()["restartPolicy"] = json!("Always");
        for (key, value) in labels(job) {
            pod.label(key, value);
        }
        Some(pod.into_json())
    }
}

/// Without the operator's label, so that it is never taken for a replica.
fn labels(job: &Job) -> BTreeMap<&'static str, &str> {
    let keys = job.kind.labels();
    [(keys.job_name, &*job.name), (keys.replica_type, "tensorboard"), (keys.replica_index, "0")]
        .into()
}
