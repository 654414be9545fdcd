//! Sends one object of any kind to the cluster.

use std::collections::HashMap;
use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::{GroupVersion, Status};
use kube::{Api, ResourceExt};
use slipway_resources::problem::{Path, Problems, Segment, suggestion};

use crate::connection::{Cluster, INSTALL_CRDS, is_denied_by_webhook, status_code};
use crate::manifests::input::Input;
use crate::target::parse_name;

const FIELD_MANAGER: &str = "slipway-submit";

pub fn is_namespace(input: &Input) -> bool {
    (input.text("/apiVersion"), input.text("/kind")) == ("v1", "Namespace")
}

/// The kinds that the cluster serves, by API version.
#[derive(Default)]
pub struct Discovery(HashMap<String, Vec<APIResource>>);

impl Discovery {
    async fn served(&mut self, cluster: &Cluster, version: &str) -> anyhow::Result<&[APIResource]> {
        if !self.0.contains_key(version) {
            let listed = match version.split_once('/') {
                _ if version.splitn(2, '/').any(|part| parse_name(part).is_err()) => return Ok(&[]),
                Some(_) => cluster.client.list_api_group_resources(version).await,
                None => cluster.client.list_core_api_resources(version).await,
            };
            let mut resources = match listed {
                Ok(list) => list.resources,
                Err(error) if status_code(&error) == Some(404) => Vec::new(),
                Err(error) => return Err(cluster.explain(error)),
            };
            resources.retain(|resource| !resource.name.contains('/'));
            self.0.insert(version.to_owned(), resources);
        }
        Ok(&self.0[version])
    }
}

pub struct Submission<'a> {
    pub input: &'a Input,
    /// Whether the dry run showed that the object does not exist yet.
    pub is_new: bool,
    api: Api<DynamicObject>,
    resource: ApiResource,
    object: DynamicObject,
}

impl<'a> Submission<'a> {
    /// Works out where the object goes, or adds to `problems` why it cannot be sent.
    pub async fn plan(
        cluster: &Cluster,
        discovery: &mut Discovery,
        input: &'a Input,
        problems: &mut Problems,
    ) -> anyhow::Result<Option<Self>> {
        let version = input.text("/apiVersion");
        let kind = input.text("/kind");
        let served = discovery.served(cluster, version).await?;
        let Some(found) = served.iter().find(|resource| resource.kind == kind) else {
            let advice = match input.kind {
                Some(_) => format!("; its CRDs are missing: {INSTALL_CRDS}"),
                None => suggestion(kind, served.iter().map(|resource| resource.kind.as_str())),
            };
            let message = format!("the cluster does not serve {kind} in {version}{advice}");
            problems.error(Path::of(["kind"]), message);
            return Ok(None);
        };
        let Some(mut object) = read_object(input, problems) else { return Ok(None) };
        let gvk = version.parse::<GroupVersion>()?.with_kind(kind);
        let resource = ApiResource::from_gvk_with_plural(&gvk, &found.name);
        let client = cluster.client.clone();
        let own = object.metadata.namespace.take().filter(|namespace| !namespace.is_empty());
        let api = if found.namespaced {
            let namespace = own.unwrap_or_else(|| cluster.namespace.clone());
            let other = cluster.connection.namespace.as_ref().filter(|asked| **asked != namespace);
            let conflict = other.map(|asked| format!("is {namespace}, but --namespace is {asked}"));
            if let Some(message) = parse_name(&namespace).err().or(conflict) {
                problems.error(Path::of(["metadata", "namespace"]), message);
                return Ok(None);
            }
            Api::namespaced_with(client, object.metadata.namespace.insert(namespace), &resource)
        } else {
            Api::all_with(client, &resource)
        };
        Ok(Some(Self { input, is_new: true, api, resource, object }))
    }

    /// The namespace and name, which must be unique in the input. `None` for a generated name.
    pub fn identity(&self) -> Option<(Option<String>, String)> {
        self.object.metadata.name.as_ref().map(|_| (self.object.namespace(), self.to_string()))
    }

    pub fn creates_namespace_of(&self, other: &Self) -> bool {
        is_namespace(self.input)
            && self.is_new
            && self.object.metadata.name == other.object.metadata.namespace
    }

    /// Adds what the cluster would refuse to `problems`.
    pub async fn dry_run(
        &mut self,
        cluster: &Cluster,
        namespace_is_new: bool,
        problems: &mut Problems,
    ) -> anyhow::Result<()> {
        if let Some(name) = self.applied_name() {
            // After an error the object is assumed to exist, so that a rollback never deletes it.
            self.is_new = matches!(self.api.get_metadata_opt(name).await, Ok(None));
        }
        match self.send(true).await {
            Ok(_) => {}
            // A dry run cannot succeed in a namespace that this input has yet to create.
            Err(kube::Error::Api(status)) if namespace_is_new && status.code == 404 => {}
            // The webhook cannot see a runtime of this input yet. The job has been checked with it.
            Err(error) if self.input.runtime.is_some() && is_denied_by_webhook(&error) => {}
            Err(kube::Error::Api(status)) if status.code != 401 => self.explain(&status, problems),
            Err(error) => return Err(cluster.explain(error)),
        }
        Ok(())
    }

    /// The name to use for server-side apply. `None` means that the object is created instead: it
    /// has a generated name, or its kind ends once, so applying to one that has run would start
    /// nothing.
    fn applied_name(&self) -> Option<&str> {
        let ends_once = self.input.kind.is_some_and(|kind| kind.properties().ends_once);
        self.object.metadata.name.as_deref().filter(|_| !ends_once)
    }

    pub async fn send(&self, dry_run: bool) -> kube::Result<DynamicObject> {
        if let Some(name) = self.applied_name() {
            let params = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).force() };
            let patch = Patch::Apply(&self.object);
            return self.api.patch(name, &params.validation_strict(), &patch).await;
        }
        let params = PostParams { dry_run, field_manager: Some(FIELD_MANAGER.to_owned()) };
        self.api.create(&params, &self.object).await
    }

    /// Deletes the object if this submission created it, and returns the result in words.
    pub async fn roll_back(&self, cluster: &Cluster, object: &DynamicObject) -> String {
        if !self.is_new {
            return "existed before, and stays as configured".to_owned();
        }
        let same = Preconditions { uid: object.uid(), resource_version: None };
        let params = DeleteParams::background().preconditions(same);
        match self.api.delete(&object.name_any(), &params).await {
            Ok(_) => "deleted again".to_owned(),
            Err(error) => format!("could not be deleted again: {}", cluster.explain(error)),
        }
    }

    /// Such as `pytorchjob.kubeflow.org/mnist` or `configmap/settings`.
    pub fn reference(&self, object: &DynamicObject) -> String {
        let kind = format!("{}.{}", self.resource.kind.to_lowercase(), self.resource.group);
        format!("{}/{}", kind.trim_end_matches('.'), object.name_any())
    }

    fn explain(&self, status: &Status, problems: &mut Problems) {
        let details = status.details.as_ref();
        let causes = details.iter().flat_map(|it| &it.causes);
        let causes = Vec::from_iter(causes.filter(|it| !it.field.is_empty()));
        if status.is_already_exists() {
            let advice = "delete it first, rename this one, or use generateName";
            problems
                .error(Path::of(["metadata", "name"]), format!("{self} already exists; {advice}"));
        } else if details.is_some_and(|details| details.kind == "namespaces") && status.code == 404
        {
            let message = format!("{}; create it first", status.message);
            problems.error(Path::of(["metadata", "namespace"]), message);
        } else if causes.is_empty() {
            problems.error(field_in(&status.message), &status.message);
        } else {
            for cause in causes {
                problems.error(parse_path(&cause.field), &cause.message);
            }
        }
    }
}

impl fmt::Display for Submission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reference(&self.object))
    }
}

/// The object without what the cluster set, so that the output of `get -o yaml` can be submitted.
fn read_object(input: &Input, problems: &mut Problems) -> Option<DynamicObject> {
    let metadata = Path::of(["metadata"]);
    let read = serde_json::from_value::<DynamicObject>(input.document.object.clone());
    let mut object =
        read.map_err(|error| problems.error(metadata.clone(), error.to_string())).ok()?;
    let meta = &mut object.metadata;
    meta.uid = None;
    meta.resource_version = None;
    meta.managed_fields = None;
    meta.name.take_if(|name| name.is_empty());
    let problem = match &meta.name {
        None if meta.generate_name.is_none() => "is required",
        Some(name) if name.contains(['/', '%', '?', '#', ' ']) => {
            "may not hold a space or any of / % ? #"
        }
        _ => return Some(object),
    };
    problems.error(metadata.field("name"), problem);
    None
}

/// Server-side apply gives no cause for a bad field, and names it only in its message:
/// `...: .spec.replica: field not ...`.
fn field_in(message: &str) -> Path {
    message.split(": ").find(|part| part.starts_with('.')).map(parse_path).unwrap_or_default()
}

/// Reads a path as the API server writes it: `spec.containers[0].resources.limits[a.io/b]`.
fn parse_path(mut text: &str) -> Path {
    let mut segments = Vec::new();
    while !text.is_empty() {
        let (name, rest) = match text.strip_prefix('[') {
            Some(inside) => inside.split_once(']').unwrap_or((inside, "")),
            None => text.split_at(text.find(['.', '[']).unwrap_or(text.len())),
        };
        match name.parse() {
            Ok(index) if text.starts_with('[') => segments.push(Segment::Index(index)),
            _ if name.is_empty() => {}
            _ => segments.push(Segment::Field(name.to_owned())),
        }
        text = rest.strip_prefix('.').unwrap_or(rest);
    }
    segments.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_servers_paths_are_understood() {
        let expected = Path::of(["spec", "containers"]).index(1).field("limits").field("a.io/b");
        assert_eq!(parse_path("spec.containers[1].limits[a.io/b]"), expected);
        let message = "failed to create typed patch object (a/b): .spec.port: field not declared";
        assert_eq!(field_in(message), Path::of(["spec", "port"]));
        assert_eq!(field_in("quota exceeded: cpu"), Path::default());
    }
}
