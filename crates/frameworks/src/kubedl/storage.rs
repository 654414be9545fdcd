//! `modelVersion` and `cacheBackend`: volumes for the pods, and objects for KubeDL's other
//! controllers to act on.

use serde_json::{Value, json};
use slipway_resources::problem::Problems;
use slipway_resources::status::JobStatus;

use crate::extra::{Extra, ExtraKind, JobState, Stage};
use crate::framework::{MASTER, WORKER};
use crate::job::Job;
use crate::pod::Pod;
use crate::read::Field;

const MODEL_VERSION: ExtraKind =
    ExtraKind::new("model.kubedl.io/v1alpha1", "ModelVersion", "modelversions");
const CACHE_BACKEND: ExtraKind =
    ExtraKind::new("cache.kubedl.io/v1alpha1", "CacheBackend", "cachebackends");
const DEFAULT_MODEL_PATH: &str = "/kubedl-model";

#[derive(Debug)]
pub(super) struct Model {
    spec: Value,
    /// The volume without its name, and where it is mounted.
    volume: Option<(Value, String)>,
}

#[derive(Debug)]
pub(super) struct Cache {
    name: String,
    mount_path: String,
    /// Present if the manifest says enough to make the CacheBackend.
    spec: Option<Value>,
}

pub(super) fn model(field: &Field, problems: &mut Problems) -> Model {
    let storage = field.get("storage");
    if storage.entries().count() > 1 {
        storage.refuse(problems, "must have only one of localStorage, nfs and AWSEfs");
    }
    let volume = storage.entries().next().map(|(kind, store)| {
        let mut text = |name: &str| store.get(name).required_text(problems);
        let source = match kind {
            "nfs" => json!({"nfs": {"server": text("server"), "path": text("path")}}),
            "AWSEfs" => efs_volume(text("volumeHandle").unwrap_or_default()),
            _ => json!({"hostPath": {"path": text("path")}}),
        };
        (source, store.get("mountPath").text().unwrap_or(DEFAULT_MODEL_PATH).to_owned())
    });
    if storage.get("AWSEfs").is_set() {
        let message = "is mounted from the claim named after its volumeHandle, which must exist";
        storage.get("AWSEfs").warn(problems, message);
    }
    Model { spec: field.value.clone(), volume }
}

/// EFS's driver takes no inline volume, so a pod can reach a file system only through a claim.
fn efs_volume(handle: &str) -> Value {
    let file_system = handle.split(':').next().unwrap_or(handle);
    json!({"persistentVolumeClaim": {"claimName": file_system}})
}

pub(super) fn cache(field: &Field, problems: &mut Problems) -> Option<Cache> {
    let [name, mount_path] = ["name", "mountPath"].map(|f| field.get(f).required_text(problems));
    let described = field.get("dataset").is_set() && field.get("cacheEngine").is_set();
    Some(Cache {
        name: name?.to_owned(),
        mount_path: mount_path?.to_owned(),
        spec: described.then(|| field.value.clone()),
    })
}

impl Model {
    pub fn configure(&self, pod: &mut Pod) {
        let Some((source, path)) = &self.volume else { return };
        let mut volume = source.clone();
        volume["name"] = json!("modelvolume");
        pod.volume(volume);
        pod.mount("modelvolume", path);
        pod.containers().for_each(|mut c| c.env_unless_set("KUBEDL_MODEL_PATH", path));
    }

    pub fn object(&self, job: &Job, state: &JobState) -> Option<Extra> {
        let Stage::Finished { succeeded: true, .. } = state.stage else { return None };
        let mut spec = self.spec.clone();
        spec["createdBy"] = json!(job.name);
        let writers = match job.kind.framework {
            slipway_resources::kinds::Framework::TensorFlow => &[WORKER, MASTER, "Chief"][..],
            _ => &[MASTER],
        };
        let node = writers.iter().find_map(|role| state.first_nodes.get(role));
        if let (Some(node), Some(named)) =
            (node, spec.pointer_mut("/storage/localStorage/nodeName"))
            && *named != ""
        {
            *named = json!(node);
        }
        let name = format!("mv-{}-{}", job.name, job.uid.get(..5).unwrap_or_default());
        Some(job.shared(MODEL_VERSION, &name, json!({"spec": spec})))
    }
}

impl Cache {
    /// The scheduler holds the pods until the claim exists.
    pub fn configure(&self, pod: &mut Pod) {
        let claim = json!({"claimName": self.name});
        pod.volume(json!({"name": "cachevolume", "persistentVolumeClaim": claim}));
        pod.mount("cachevolume", &self.mount_path);
        pod.env("KUBEDL_CACHE_NAME", &self.name);
    }

    pub fn object(&self, job: &Job, state: &JobState) -> Option<Extra> {
        let spec = self.spec.as_ref().filter(|_| state.stage == Stage::Active)?;
        Some(job.shared(CACHE_BACKEND, &self.name, json!({"spec": spec})))
    }
}

pub(crate) fn describe(job: &Job, existing: &[&Extra], status: &mut JobStatus) {
    status.cache_backend_name = job.kubedl.cache.as_ref().map(|cache| cache.name.clone());
    if let Some(model) = existing.iter().find(|extra| extra.kind == MODEL_VERSION) {
        status.model_version_name = Some(model.name().to_owned());
    }
}

impl Extra {
    /// Whether the status shows that the object was created before. If it is missing now, a user
    /// may have deleted it on purpose.
    pub fn was_made(&self, status: &JobStatus) -> bool {
        self.kind == MODEL_VERSION && status.model_version_name.is_some()
    }
}
