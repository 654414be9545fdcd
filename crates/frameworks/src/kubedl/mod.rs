//! KubeDL's features that belong to no one framework.

pub(crate) mod cron;
mod git_sync;
mod host_network;
pub(crate) mod spot;
pub(crate) mod storage;
mod tensorboard;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use slipway_resources::kinds::Framework;
use slipway_resources::problem::{Problems, suggestion};

use crate::extra::{Extra, JobState};
use crate::framework::PodContext;
use crate::job::Job;
use crate::pod::Pod;
use crate::read::{Field, JobReader};

const GIT_SYNC: &str = "kubedl.io/git-sync-config";
const TENSORBOARD: &str = "kubedl.io/tensorboard-config";
const NETWORK_MODE: &str = "kubedl.io/network-mode";
const TENANCY: &str = "kubedl.io/tenancy";
const ELASTIC_TRAINING: &str = "kubedl.io/enable-elastic-training";
const ANNOTATIONS: [&str; 5] = [GIT_SYNC, TENSORBOARD, NETWORK_MODE, TENANCY, ELASTIC_TRAINING];

#[derive(Debug, Default)]
pub(crate) struct Features {
    git_sync: Option<git_sync::GitSync>,
    pub host_network: bool,
    model: Option<storage::Model>,
    cache: Option<storage::Cache>,
    pub tensorboard: Option<tensorboard::TensorBoard>,
    pub cron: Option<cron::Cron>,
    pub tenancy: BTreeMap<String, String>,
}

pub(crate) fn read(reader: &mut JobReader) -> Features {
    let kind = reader.kind;
    let kubedl = reader.is_kubedl();
    let JobReader { spec, annotations, problems, .. } = reader;
    for (key, field) in annotations.entries().filter(|(key, _)| key.starts_with("kubedl.io/")) {
        let hint = suggestion(key, ANNOTATIONS);
        if !kubedl {
            field.warn(problems, "has no effect on a kubeflow.org job");
        } else if key == TENSORBOARD && kind.framework != Framework::TensorFlow {
            field.warn(problems, "has no effect on any kind but TFJob");
        } else if !ANNOTATIONS.contains(&key) && !hint.is_empty() {
            field.warn(problems, format!("is not an annotation that Slipway knows{hint}"));
        }
    }
    if !kubedl {
        return Features::default();
    }
    let elastic = annotations.get(ELASTIC_TRAINING);
    if elastic.text() == Some("true") {
        let advice = "remove this annotation, or use a kubeflow.org PyTorchJob with elasticPolicy";
        elastic
            .refuse(problems, format!("OpenKruise in-place resizing is not supported: {advice}"));
    }
    let board =
        Some(annotations.get(TENSORBOARD)).filter(|_| kind.framework == Framework::TensorFlow);
    let run_policy = spec.run_policy();
    let cron = spec.get("cronPolicy").if_set().or(run_policy.get("cronPolicy").if_set());
    Features {
        git_sync: git_sync::read(&annotations.get(GIT_SYNC), problems),
        host_network: host_network::read(&annotations.get(NETWORK_MODE), problems),
        model: spec.get("modelVersion").if_set().map(|field| storage::model(&field, problems)),
        cache: spec.get("cacheBackend").if_set().and_then(|field| storage::cache(&field, problems)),
        tensorboard: board.and_then(|field| tensorboard::read(&field, problems)),
        cron: cron.and_then(|field| cron::read(&field, problems)),
        tenancy: tenancy(&annotations.get(TENANCY), problems),
    }
}

impl Features {
    pub fn configure(&self, pod: &mut Pod, context: PodContext) {
        self.configure_storage(pod);
        host_network::configure(pod, context);
        spot::configure(pod, context.replica);
        self.git_sync.iter().for_each(|git_sync| git_sync.configure(pod));
    }

    fn configure_storage(&self, pod: &mut Pod) {
        self.model.iter().for_each(|model| model.configure(pod));
        self.cache.iter().for_each(|cache| cache.configure(pod));
    }

    pub fn extras(&self, job: &Job, state: &JobState) -> Vec<Extra> {
        let mut extras = Vec::new();
        extras.extend(self.cache.as_ref().and_then(|cache| cache.object(job, state)));
        extras.extend(self.model.as_ref().and_then(|model| model.object(job, state)));
        extras.extend(self.tensorboard.iter().flat_map(|board| board.objects(job, state)));
        extras
    }
}

/// A manifest as history may keep it: without status, bookkeeping or known credentials.
pub fn redacted(object: &Value) -> Value {
    let mut object = object.clone();
    let mut remove = |parent: &str, field: &str| {
        object.pointer_mut(parent).and_then(Value::as_object_mut).map(|map| map.remove(field))
    };
    remove("", "status");
    remove("/metadata", "managedFields");
    // It repeats the whole manifest, password and all.
    remove("/metadata/annotations", "kubectl.kubernetes.io/last-applied-configuration");
    if let Some(config) = object.pointer_mut("/metadata/annotations/kubedl.io~1git-sync-config") {
        *config = git_sync::redacted(config.as_str().unwrap_or_default()).into();
    }
    crate::framework::trainer::redact(&mut object);
    object
}

fn tenancy(field: &Field, problems: &mut Problems) -> BTreeMap<String, String> {
    const KEYS: [&str; 4] = ["tenant", "user", "idc", "region"];
    // KubeDL runs a job whose tenancy it cannot read.
    let mut found = Problems::default();
    let tenancy: BTreeMap<String, Value> =
        json_annotation(field, &KEYS, &mut found).unwrap_or_default();
    found.iter().for_each(|problem| field.warn(problems, &problem.message));
    let text =
        |key: &str| Some((key.to_owned(), tenancy.get(key)?.as_str()?.chars().take(253).collect()));
    KEYS.into_iter().filter_map(text).collect()
}

/// An annotation that holds a JSON object with the given keys, which match in any case as in Go.
fn json_annotation<T: DeserializeOwned>(
    field: &Field,
    keys: &[&str],
    problems: &mut Problems,
) -> Option<T> {
    let object = match serde_json::from_str(field.text()?) {
        Ok(Value::Object(object)) => object,
        Ok(_) => return refuse(field, problems, "must be a JSON object".to_owned()),
        Err(error) => return refuse(field, problems, format!("is not valid JSON: {error}")),
    };
    let mut known = serde_json::Map::new();
    for (typed, value) in object.into_iter().filter(|(_, value)| !value.is_null()) {
        let Some(key) = keys.iter().find(|key| key.eq_ignore_ascii_case(&typed)) else {
            let hint = suggestion(&typed, keys.iter().copied());
            field.warn(problems, format!("has the unknown key {typed:?}{hint}"));
            continue;
        };
        // Each key is parsed alone, so that the error names it without quoting a secret value.
        if <T as Deserialize>::deserialize(serde_json::json!({*key: value})).is_err() {
            return refuse(field, problems, format!("has a value of the wrong type for {key:?}"));
        }
        known.insert((*key).to_owned(), value);
    }
    serde_json::from_value(known.into()).ok()
}

fn refuse<T>(field: &Field, problems: &mut Problems, message: String) -> Option<T> {
    field.refuse(problems, message);
    None
}
