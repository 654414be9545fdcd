//! Generates extreme objects from a seed, with no I/O.

use std::fmt;

use fastrand::Rng;
use kube::core::ApiResource;
use serde_json::{Value, json};

use super::samples::{self, Placement, Sample};
use super::{TENANT_LABEL, Tenant, edges, isolation, mutate};

/// A generated object, with the mutations that made it.
#[derive(Clone)]
pub struct TestObject {
    /// Its kind, or a narrower name if the kind has several samples, such as `Ray's pods`.
    pub title: String,
    pub resource: ApiResource,
    /// Deep nesting is only a placeholder here. [`Self::body`] expands it.
    pub object: Value,
    /// To be written over the object's status, once it is stored.
    pub status: Option<Value>,
    /// The kind of its owner, if it is a child.
    pub(super) parent: Option<&'static str>,
    pub mutations: Vec<String>,
}

impl TestObject {
    pub(super) fn valid(sample: &Sample, namespace: Option<&String>, name: &str) -> Self {
        let title = sample.title.clone();
        let resource = sample.resource.clone();
        let mut object = sample.object.clone();
        object.as_object_mut().expect("a sample is an object").remove("status");
        object["apiVersion"] = json!(resource.api_version);
        object["kind"] = json!(resource.kind);
        object["metadata"]["name"] = name.into();
        object["metadata"]["labels"]["team"] = "a".into();
        object["metadata"]["annotations"]["note"] = "a".into();
        if let Some(namespace) = namespace {
            object["metadata"]["namespace"] = json!(namespace);
        }
        let parent =
            if let Placement::WithParent(kind) = sample.placement { Some(kind) } else { None };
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

impl fmt::Display for TestObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace().unwrap_or_default();
        let name = self.name();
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

    /// The same seed, kind and number always give the same object.
    pub fn test_object(&self, kind: usize, number: u64) -> TestObject {
        let sample = &self.samples[kind];
        let tenant = &self.tenant;
        let stream = Rng::with_seed(self.seed).u64(..) ^ ((kind as u64) << 32) ^ number;
        let random = &mut Rng::with_seed(Rng::with_seed(stream).u64(..));
        let namespace = match sample.placement {
            Placement::Cluster => None,
            Placement::Anywhere => Some(edges::pick(random, &tenant.namespaces())),
            Placement::WithParent(_) => Some(tenant.plain()),
            Placement::Limited => Some(tenant.limited()),
        };
        let prefix = if namespace.is_some() { "x" } else { &tenant.name };
        let name = format!("{prefix}-{kind}-{number}");
        let mut test_object = TestObject::valid(sample, namespace.as_ref(), &name);
        // A pod without a status exercises little of a reconciler.
        test_object.status =
            sample.object.get("status").filter(|_| sample.resource.kind == "Pod").cloned();
        for _ in 0..random.u8(1..=3) {
            let mutation = mutate_once(&mut test_object, sample, random);
            test_object.mutations.push(mutation);
        }
        test_object.object["metadata"]["labels"][TENANT_LABEL] = json!(tenant.name);
        isolation::confine(&mut test_object.object, &tenant.name);
        test_object
    }
}

fn mutate_once(test_object: &mut TestObject, sample: &Sample, random: &mut Rng) -> String {
    let fields = &sample.schema["properties"];
    match (random.u8(..10), sample.object.get("status")) {
        (0..3, _) => format!("metadata {}", mutate::metadata(&mut test_object.object, random)),
        (3..5, Some(valid)) => {
            let status = test_object.status.get_or_insert_with(|| valid.clone());
            format!("status{}", mutate::anywhere(status, &fields["status"], false, random))
        }
        _ if fields["spec"].is_object() => {
            let spec = &mut test_object.object["spec"];
            *spec = if spec.is_null() { json!({}) } else { spec.take() };
            format!("spec{}", mutate::anywhere(spec, &fields["spec"], false, random))
        }
        // Such kinds as a ConfigMap have their content beside their metadata.
        _ => {
            let mut schema = sample.schema.clone();
            schema["properties"].as_object_mut().expect("a kind has fields").remove("metadata");
            let object = test_object.object.as_object_mut().expect("it is an object");
            let metadata = object.remove("metadata").unwrap_or_default();
            let how = mutate::anywhere(&mut test_object.object, &schema, false, random);
            test_object.object["metadata"] = metadata;
            how
        }
    }
}
