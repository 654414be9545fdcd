//! Turns a script and a snapshot of its folder into a PyTorchJob, for `slipway run` and
//! `POST runs`.

mod archive;
mod check;
mod parts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use slipway_frameworks::Options;
use slipway_resources::after::AFTER;
use slipway_resources::{code, queue};
use utoipa::ToSchema;

pub use self::parts::Manifests;

pub const DEFAULT_IMAGE: &str = "pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime";
/// Where the snapshot is unpacked, and the script's working directory.
pub const CODE_DIRECTORY: &str = "/code";
/// The size of the largest [`Run`] in JSON.
pub const MAX_BODY_BYTES: usize = code::MAX_BYTES.div_ceil(3) * 4 + (256 << 10);
const PARTS_DIRECTORY: &str = "/code-parts";
const SHARED_MEMORY: &str = "/dev/shm";
const MAX_NAME_PREFIX: usize = 36;

/// A script to run under `torchrun`, with a snapshot of its folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Run {
    pub namespace: String,
    /// By default the script's name with a random ending.
    pub name: Option<String>,
    /// Its path in the archive. Unless it ends in `.py`, it is run as a program.
    pub script: String,
    /// The script gets them as they are, with no shell and no expansion.
    #[serde(default)]
    pub args: Vec<String>,
    /// How many pods run it. The default is 1.
    pub workers: Option<u32>,
    /// For each worker. It runs one process for each, or one if it has none.
    pub gpus: Option<u32>,
    /// What each worker requests, such as `4`.
    pub cpu: Option<String>,
    /// What each worker requests and is limited to, such as `32Gi`. `/dev/shm` counts toward it.
    pub memory: Option<String>,
    /// It must have `python3` and `torchrun`. The default is PyTorch's own.
    pub image: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub volumes: Vec<ClaimMount>,
    pub queue: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Work that must succeed first, as `NAME` or `KIND/NAME`.
    pub after: Option<String>,
    /// The folder as a gzipped tar of at most 4 MiB, in base64.
    pub archive: String,
}

/// A PersistentVolumeClaim, and where each worker mounts it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ClaimMount {
    pub claim: String,
    pub path: String,
}

impl Run {
    pub fn set_archive(&mut self, archive: &[u8]) {
        self.archive = BASE64_STANDARD.encode(archive);
    }

    /// Checks the run, and gives its objects. Their names come from `seed`, so pass a random one.
    pub fn manifests(&self, seed: u64) -> Result<Manifests, String> {
        check::options(self)?;
        let archive = BASE64_STANDARD.decode(&self.archive);
        let archive = archive.map_err(|error| format!("archive: is not base64: {error}"))?;
        archive::check(&archive, &self.script)?;
        let job = self.job(&code::digest(&archive), seed);
        let mut manifests = Manifests::with_code(job, &archive, seed)?;
        let problems = crate::validate(&manifests.job, None, &Options::default());
        let problems = problems.unwrap_or_default();
        if problems.has_errors() {
            return Err(problems.refusal());
        }
        manifests.warnings = problems.warnings().map(ToString::to_string).collect();
        Ok(manifests)
    }

    fn job(&self, digest: &str, seed: u64) -> Value {
        let name = self.name.clone().unwrap_or_else(|| default_name(&self.script, seed));
        let mut metadata = json!({"name": name, "annotations": {code::DIGEST: digest}});
        if !self.namespace.is_empty() {
            metadata["namespace"] = json!(self.namespace);
        }
        if let Some(after) = &self.after {
            metadata["annotations"][AFTER] = json!(after);
        }
        let mut labels = self.labels.clone();
        labels.extend(self.queue.clone().map(|name| (queue::LABEL.to_owned(), name)));
        if !labels.is_empty() {
            metadata["labels"] = json!(labels);
        }
        // A script's own error would only come again. Slipway replaces lost pods under any policy.
        let template = json!({"spec": self.pod(digest)});
        let role = |replicas: u32| json!({"replicas": replicas, "restartPolicy": "Never", "template": template});
        let mut roles = json!({"Master": role(1)});
        if let Some(workers @ 2..) = self.workers {
            roles["Worker"] = role(workers - 1);
        }
        let processes = self.gpus.unwrap_or(0).max(1);
        json!({
            "apiVersion": "kubeflow.org/v1",
            "kind": "PyTorchJob",
            "metadata": metadata,
            "spec": {"nprocPerNode": processes.to_string(), "pytorchReplicaSpecs": roles},
        })
    }

    fn pod(&self, digest: &str) -> Value {
        let image = self.image.as_deref().unwrap_or(DEFAULT_IMAGE);
        let mount = |name: &str, path: &str| json!({"name": name, "mountPath": path});
        let mut volumes = vec![
            json!({"name": parts::VOLUME, "projected": {}}),
            json!({"name": "code", "emptyDir": {}}),
            // Data loaders pass batches through it, and a container's own has only 64 MiB.
            json!({"name": "shared-memory", "emptyDir": {"medium": "Memory"}}),
        ];
        let mut mounts = vec![mount("code", CODE_DIRECTORY), mount("shared-memory", SHARED_MEMORY)];
        for (index, ClaimMount { claim, path }) in self.volumes.iter().enumerate() {
            // The kubelet never starts a pod that has one claim as two volumes.
            let first = self.volumes.iter().position(|other| other.claim == *claim);
            let name = format!("claim-{}", first.unwrap_or(index));
            if first == Some(index) {
                volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}));
            }
            mounts.push(mount(&name, path));
        }
        let program = include_str!("run/unpack.py");
        let unpack = json!({
            "name": "unpack-code",
            "image": image,
            // With -I, nothing in the image's working directory hides a standard module.
            "command": ["python3", "-I", "-c", program, PARTS_DIRECTORY, CODE_DIRECTORY, digest],
            "resources": self.resources(0),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [mount(parts::VOLUME, PARTS_DIRECTORY), mount("code", CODE_DIRECTORY)],
        });
        let variable =
            |(name, value): (&String, &String)| json!({"name": name, "value": literal(value)});
        let main = json!({
            "name": "pytorch",
            "image": image,
            "workingDir": CODE_DIRECTORY,
            "command": self.command(),
            "args": Vec::from_iter(self.args.iter().map(|arg| argument(arg))),
            "env": Vec::from_iter(self.env.iter().map(variable)),
            "resources": self.resources(self.gpus.unwrap_or(0)),
            "volumeMounts": mounts,
        });
        json!({"initContainers": [unpack], "containers": [main], "volumes": volumes})
    }

    /// Without `--`, torchrun on older Pythons refuses a script's options that abbreviate its own.
    fn command(&self) -> Value {
        if is_python(&self.script) {
            json!(["torchrun", "--", argument(&self.script)])
        } else {
            json!(["torchrun", "--no-python", "--", format!("./{}", literal(&self.script))])
        }
    }

    fn resources(&self, gpus: u32) -> Map<String, Value> {
        let gpus = (gpus > 0).then(|| gpus.to_string());
        let mut resources = Map::new();
        for (list, name, amount) in [
            ("requests", "cpu", &self.cpu),
            ("requests", "memory", &self.memory),
            ("limits", "memory", &self.memory),
            ("limits", "nvidia.com/gpu", &gpus),
        ] {
            if let Some(amount) = amount {
                resources.entry(list).or_insert(Value::Null)[name] = json!(amount);
            }
        }
        resources
    }
}

fn is_python(script: &str) -> bool {
    script.ends_with(".py")
}

/// Keeps the kubelet from expanding `$(NAME)`, and from reading `$$` as `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// torchrun expands what it passes on once more, for `${local_rank}`.
fn argument(text: &str) -> String {
    literal(&literal(text))
}

/// Such as `train-gpt-3f9c1` for `Train_GPT.py`.
fn default_name(script: &str, seed: u64) -> String {
    let stem = std::path::Path::new(script).file_stem().unwrap_or_default().to_string_lossy();
    let stem = stem.trim_start_matches(|c: char| !c.is_ascii_alphabetic()).to_ascii_lowercase();
    let words = stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut prefix = Vec::from_iter(words).join("-");
    prefix.truncate(MAX_NAME_PREFIX);
    let prefix = if prefix.is_empty() { "run" } else { prefix.trim_end_matches('-') };
    format!("{prefix}-{:05x}", seed & 0xf_ffff)
}
