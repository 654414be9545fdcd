//! From a seed to extreme objects. Nothing here does I/O.

use std::fmt;

use fastrand::Rng;
use kube::core::ApiResource;
use serde_json::{Value, json};

use super::samples::{self, Home, Sample};
use super::{TENANT_LABEL, Tenant, edges, harmless, mutate};

/// One object, and how it came to be.
#[derive(Clone)]
pub struct Specimen {
    /// Its kind, or its part where a kind has several, such as `Ray's pods`.
    pub title: String,
    pub resource: ApiResource,
    /// Deep nesting is only marked in here. [`Self::body`] has it written out.
    pub object: Value,
    /// To be written over the object's status, once it is stored.
    pub status: Option<Value>,
    /// The kind of its owner, if it is a child.
    pub(super) parent: Option<&'static str>,
    pub mutations: Vec<String>,
}

impl Specimen {
    pub(super) fn sound(sample: &Sample, namespace: Option<&String>, name: &str) -> Self {
        let (title, resource) = (sample.title.clone(), sample.resource.clone());
        let mut object = sample.object.clone();
        object.as_object_mut().expect("a sample is an object").remove("status");
        (object["apiVersion"], object["kind"]) =
            (json!(resource.api_version), json!(resource.kind));
        object["metadata"]["name"] = name.into();
        object["metadata"]["labels"]["team"] = "a".into();
        object["metadata"]["annotations"]["note"] = "a".into();
        if let Some(namespace) = namespace {
            object["metadata"]["namespace"] = json!(namespace);
        }
        let parent = if let Home::WithParent(kind) = sample.home { Some(kind) } else { None };
        Self { title, resource, object, status: None, parent, mutations: Vec::new() }
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.object["metadata"]["namespace"].as_str()
    }

    pub fn body(&self) -> String {
        edges::render(&self.object)
    }

    /// Where objects of its kind and namespace are in the API.
    pub fn collection(&self) -> String {
        let ApiResource { group, api_version, plural, .. } = &self.resource;
        let root = if group.is_empty() { "api" } else { "apis" };
        let scope = self.namespace().map(|name| format!("namespaces/{name}/")).unwrap_or_default();
        format!("/{root}/{api_version}/{scope}{plural}")
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.name())
    }
}

impl fmt::Display for Specimen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (namespace, name) = (self.namespace().unwrap_or_default(), self.name());
        write!(f, "{} {namespace}/{name:.70} with {}", self.title, self.mutations.join("; "))
    }
}

pub struct Generator {
    tenant: Tenant,
    samples: Vec<Sample>,
    seed: u64,
}

impl Generator {
    pub fn new(seed: u64, tenant: Tenant) -> Self {
        Self { samples: samples::all(&tenant), tenant, seed }
    }

    /// How many kinds there are to pick from.
    pub fn kinds(&self) -> usize {
        self.samples.len()
    }

    /// The same seed, kind and number give the same specimen, whatever came before.
    pub fn specimen(&self, kind: usize, number: u64) -> Specimen {
        let (sample, tenant) = (&self.samples[kind], &self.tenant);
        let stream = Rng::with_seed(self.seed).u64(..) ^ ((kind as u64) << 32) ^ number;
        let random = &mut Rng::with_seed(Rng::with_seed(stream).u64(..));
        let namespace = match sample.home {
            Home::Cluster => None,
            Home::Anywhere => Some(edges::pick(random, &tenant.namespaces())),
            Home::WithParent(_) => Some(tenant.plain()),
            Home::Limited => Some(tenant.limited()),
        };
        let prefix = if namespace.is_some() { "x" } else { &tenant.name };
        let name = format!("{prefix}-{kind}-{number}");
        let mut specimen = Specimen::sound(sample, namespace.as_ref(), &name);
        // A pod that has no status shows little.
        specimen.status =
            sample.object.get("status").filter(|_| sample.resource.kind == "Pod").cloned();
        for _ in 0..random.u8(1..=3) {
            let mutation = mutate_once(&mut specimen, sample, random);
            specimen.mutations.push(mutation);
        }
        specimen.object["metadata"]["labels"][TENANT_LABEL] = json!(tenant.name);
        harmless::confine(&mut specimen.object, &tenant.name);
        specimen
    }
}

fn mutate_once(specimen: &mut Specimen, sample: &Sample, random: &mut Rng) -> String {
    let fields = &sample.schema["properties"];
    match (random.u8(..10), sample.object.get("status")) {
        (0..3, _) => format!("metadata {}", mutate::metadata(&mut specimen.object, random)),
        (3..5, Some(sound)) => {
            let status = specimen.status.get_or_insert_with(|| sound.clone());
            format!("status{}", mutate::anywhere(status, &fields["status"], false, random))
        }
        _ if fields["spec"].is_object() => {
            let spec = &mut specimen.object["spec"];
            *spec = if spec.is_null() { json!({}) } else { spec.take() };
            format!("spec{}", mutate::anywhere(spec, &fields["spec"], false, random))
        }
        // Such kinds as a ConfigMap have their content beside their metadata.
        _ => {
            let mut schema = sample.schema.clone();
            schema["properties"].as_object_mut().expect("a kind has fields").remove("metadata");
            let object = specimen.object.as_object_mut().expect("it is an object");
            let metadata = object.remove("metadata").unwrap_or_default();
            let how = mutate::anywhere(&mut specimen.object, &schema, false, random);
            specimen.object["metadata"] = metadata;
            how
        }
    }
}
