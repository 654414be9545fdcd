//! Builders for small manifests, and helpers to inspect the objects rendered from them.

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_frameworks::{Checked, Job, JobState, Options, Stage, check};
use slipway_resources::kinds::{JOB_KINDS, JobKind};
use slipway_resources::manifest;

pub const UID: &str = "0a1b2c3d-0000-4000-8000-000000000000";

/// Each kind, its container, and one replica of each of its roles.
pub const KINDS: [(&str, &str, &str); 13] = [
    ("kubeflow/PyTorchJob", "pytorch", "Master Worker"),
    ("kubeflow/TFJob", "tensorflow", "PS Chief Worker Evaluator"),
    ("kubeflow/MPIJob", "mpi", "Launcher Worker=1"),
    ("kubeflow/XGBoostJob", "xgboost", "Master Worker"),
    ("kubeflow/JAXJob", "jax", "Worker"),
    ("kubeflow/PaddleJob", "paddle", "Master Worker"),
    ("kubedl/PyTorchJob", "pytorch", "Master Worker"),
    ("kubedl/TFJob", "tensorflow", "PS Chief Worker Evaluator"),
    ("kubedl/MPIJob", "mpi", "Launcher Worker"),
    ("kubedl/XGBoostJob", "xgboostjob", "Master Worker"),
    ("kubedl/XDLJob", "xdl", "PS Scheduler Worker ExtendRole"),
    ("kubedl/MarsJob", "mars", "Scheduler WebService Worker"),
    ("kubedl/ElasticDLJob", "elasticdl", "Master"),
];

pub fn yaml(text: &str) -> Value {
    let text = format!("apiVersion: v1\nkind: Sample\nvalue: {text}");
    manifest::read(text.as_bytes()).unwrap().remove(0).object["value"].take()
}

/// The job `j` in the namespace `ns`.
#[derive(Clone, Debug)]
pub struct Sample {
    pub kind: &'static JobKind,
    pub object: Value,
}

/// `roles` is such as `Master Worker=2`. A role with no number leaves `replicas` out.
pub fn sample(kind: &str, roles: &str) -> Sample {
    let (_, container, _) = KINDS.iter().find(|(name, ..)| *name == kind).unwrap();
    let (group, kind) = kind.split_once('/').unwrap();
    let kind =
        JOB_KINDS.iter().find(|k| k.kind() == kind && k.api_version().contains(group)).unwrap();
    let mut specs = json!({});
    for role in roles.split_whitespace() {
        let (role, replicas) = role.split_once('=').map_or((role, None), |(r, n)| (r, Some(n)));
        specs[role] = yaml(&format!(
            "{{template: {{spec: {{containers: [{{name: {container}, image: i}}]}}}}}}"
        ));
        if let Some(replicas) = replicas {
            specs[role]["replicas"] = yaml(replicas);
        }
    }
    let object = json!({
        "apiVersion": kind.api_version(),
        "kind": kind.kind(),
        "metadata": {"name": "j", "namespace": "ns", "uid": UID},
        "spec": {kind.replica_field(): specs},
    });
    Sample { kind, object }
}

fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                merge(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (target, patch) => *target = patch,
    }
}

impl Sample {
    /// Merges in `fields`, the inside of a YAML flow mapping.
    fn patch(mut self, pointer: &str, fields: &str) -> Self {
        merge(self.object.pointer_mut(pointer).unwrap(), yaml(&format!("{{{fields}}}")));
        self
    }

    pub fn spec(self, fields: &str) -> Self {
        self.patch("/spec", fields)
    }

    pub fn role(self, role: &str, fields: &str) -> Self {
        let pointer = format!("/spec/{}/{role}", self.kind.replica_field());
        self.patch(&pointer, fields)
    }

    pub fn pod_spec(self, role: &str, fields: &str) -> Self {
        self.role(&format!("{role}/template/spec"), fields)
    }

    pub fn container(self, role: &str, fields: &str) -> Self {
        self.role(&format!("{role}/template/spec/containers/0"), fields)
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.object["metadata"]["annotations"][key] = value.into();
        self
    }

    /// An annotation that holds JSON.
    pub fn configure(self, key: &str, fields: &str) -> Self {
        self.annotate(key, &yaml(&format!("{{{fields}}}")).to_string())
    }

    pub fn named(mut self, name: &str) -> Self {
        self.object["metadata"]["name"] = name.into();
        self
    }

    pub fn check(&self) -> Checked {
        check(self.kind, &self.object)
    }

    #[track_caller]
    pub fn job(&self) -> Job {
        let Checked { job, problems, .. } = self.check();
        assert!(job.is_some(), "{} was refused: {}", self.kind, problems.refusal());
        job.unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, words: &str) {
        let Checked { job, problems, .. } = self.check();
        let refusal = problems.refusal();
        assert!(job.is_none() && refusal.contains(words), "{refusal:?} lacks {words:?}");
    }

    #[track_caller]
    pub fn render(&self) -> Objects {
        Objects(self.job().render(&Options::default()))
    }
}

pub struct Objects(pub Vec<Value>);

impl Objects {
    /// The extra objects of a job at some stage, at so many seconds into 1970.
    pub fn at(job: &Job, stage: Stage, now: i64, options: &Options) -> Self {
        let state = JobState {
            stage,
            now: Timestamp::from_second(now).unwrap(),
            pods: job.roles.iter().map(|role| (&*role.name, role.replicas)).collect(),
            running: vec!["j-worker-1"],
            first_nodes: [("Master", "master-node"), ("Worker", "worker-node")].into(),
            progress_ca: options.progress_ca_from.as_deref(),
        };
        Self(job.extras(&state, options).into_iter().map(|extra| extra.object).collect())
    }

    /// Sorted, and joined by spaces.
    pub fn names(&self, kind: &str) -> String {
        let of_kind = self.0.iter().filter(|object| object["kind"] == kind);
        let mut names = Vec::from_iter(of_kind.map(|o| o["metadata"]["name"].as_str().unwrap()));
        names.sort_unstable();
        names.join(" ")
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.0.iter().find(|o| o["kind"] == kind && o["metadata"]["name"] == name);
        assert!(found.is_some(), "no {kind} {name} among {:?}", self.names(kind));
        found.unwrap()
    }

    #[track_caller]
    pub fn pod_spec(&self, name: &str) -> &Value {
        &self.get("Pod", name)["spec"]
    }

    #[track_caller]
    pub fn container(&self, pod: &str) -> &Value {
        &self.pod_spec(pod)["containers"][0]
    }

    /// A variable that holds JSON.
    #[track_caller]
    pub fn config(&self, pod: &str, name: &str) -> Value {
        serde_json::from_str(variable(self.container(pod), name).unwrap()).unwrap()
    }
}

/// The value that wins, or the field that it comes from.
pub fn variable<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    let found = container["env"].as_array()?.iter().rfind(|variable| variable["name"] == name)?;
    found["value"].as_str().or(found["valueFrom"]["fieldRef"]["fieldPath"].as_str())
}

/// `expected` is such as `A=1 B`, where `B` must be unset.
#[track_caller]
pub fn assert_env(container: &Value, expected: &str) {
    for word in expected.split_whitespace() {
        let (name, value) = word.split_once('=').map_or((word, None), |(n, v)| (n, Some(v)));
        assert_eq!(variable(container, name), value, "{name} in {}", container["env"]);
    }
}

/// Mappings may have more fields than `fields` names. A null field must be absent.
#[track_caller]
pub fn assert_has(object: &Value, fields: &str) {
    assert!(covers(object, &yaml(&format!("{{{fields}}}"))), "{object} lacks {fields}");
}

fn covers(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, value)| covers(&actual[key], value))
        }
        (Value::Array(actual), Value::Array(items)) => {
            actual.len() == items.len() && actual.iter().zip(items).all(|(a, e)| covers(a, e))
        }
        _ => actual == expected,
    }
}
