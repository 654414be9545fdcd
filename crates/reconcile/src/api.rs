//! Requests to the API server: bounded in number and in time, and carrying their preconditions.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{
    DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::{ApiResource, DynamicObject, Request, Resource, Status};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use slipway_runtime::{Context, Gauges};
use tokio::sync::Semaphore;

use crate::managed_fields;
use crate::object::Meta;

/// The API server's default for `terminationGracePeriodSeconds`.
pub const DEFAULT_GRACE_SECONDS: i64 = 30;
const FIELD_MANAGER: &str = "slipway";
/// Longer than the API server gives a chain of slow webhooks.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// The API server responded with an error status.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// No response came, so the request may or may not have taken effect.
    #[error("no answer from the Kubernetes API server: {0}")]
    Unanswered(String),
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(mut status) => {
                if let Some(command) = crate::secret_rights::remedy(&status.message) {
                    status.message += &format!("; to allow it, run `{command}`");
                }
                Self::Refused(status)
            }
            error => Self::unanswered(error),
        }
    }
}

impl ApiError {
    pub(crate) fn unanswered(why: impl ToString) -> Self {
        Self::Unanswered(why.to_string())
    }

    fn status(&self) -> Option<&Status> {
        match self {
            Self::Refused(status) => Some(status),
            Self::Unanswered(_) => None,
        }
    }

    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The name is taken, or a precondition no longer holds.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// The object has changed or gone since it was read.
    pub fn is_stale(&self) -> bool {
        self.is_conflict() || self.is_not_found()
    }

    pub fn is_already_exists(&self) -> bool {
        self.status().is_some_and(Status::is_already_exists)
    }

    /// A 404 that names no object, such as a namespace or a Role, is about the kind itself.
    pub fn is_unknown_kind(&self) -> bool {
        let details = self.status().and_then(|status| status.details.as_ref());
        self.is_not_found() && details.is_none_or(|details| details.name.is_empty())
    }

    /// Whether validation rejected the field at this path.
    pub fn rejects_field(&self, path: &str) -> bool {
        let details = self.status().and_then(|status| status.details.as_ref());
        details.is_some_and(|details| details.causes.iter().any(|cause| cause.field == path))
    }

    /// Whether a webhook or an admission policy denied the request. A denial may have any code and
    /// reason, so only the message identifies it.
    pub fn is_admission_denial(&self) -> bool {
        self.status().filter(|status| (400..500).contains(&status.code)).is_some_and(|status| {
            ["admission webhook", "AdmissionPolicy"].iter().any(|it| status.message.contains(it))
        })
    }

    /// The name of the ResourceQuota that has no room. The API server gives it only in the message.
    pub fn exceeded_quota(&self) -> Option<&str> {
        let status = self.status().filter(|it| it.code == 403 || self.is_admission_denial())?;
        status.message.split_once("exceeded quota: ")?.1.split(',').next()
    }
}

/// A client that keeps a bounded number of requests in flight, and starts them in order.
#[derive(Clone)]
pub struct Kube {
    client: kube::Client,
    permits: Arc<Semaphore>,
    scopes: Arc<[String]>,
    pub(crate) set_aside: Gauges,
}

impl Kube {
    pub fn new(client: kube::Client, max_in_flight: usize) -> Self {
        let permits = Arc::new(Semaphore::new(max_in_flight));
        Self { client, permits, scopes: [String::new()].into(), set_aside: Gauges::default() }
    }

    /// A service's client, whose watches and lists are confined to `--namespaces`.
    pub async fn for_service(context: &Context, max_in_flight: usize) -> anyhow::Result<Self> {
        let kube = Self::new(context.kube().await?, max_in_flight);
        Ok(Self { set_aside: context.set_aside().clone(), ..kube }
            .confined_to(context.namespaces()))
    }

    /// No namespaces means all.
    #[must_use]
    pub fn confined_to(self, namespaces: &[String]) -> Self {
        if namespaces.is_empty() { self } else { Self { scopes: namespaces.into(), ..self } }
    }

    /// The namespaces to list one by one; or a single empty name, for the whole cluster.
    pub fn scopes(&self) -> &[String] {
        &self.scopes
    }

    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// The objects of one kind in one namespace. With an empty namespace, in the whole cluster.
    pub fn objects<'a>(&'a self, resource: &'a ApiResource, namespace: &'a str) -> Objects<'a> {
        let path = DynamicObject::url_path(resource, Some(namespace).filter(|ns| !ns.is_empty()));
        Objects { kube: self, resource, namespace, request: Request::new(path) }
    }
}

pub struct Objects<'a> {
    kube: &'a Kube,
    pub(crate) resource: &'a ApiResource,
    namespace: &'a str,
    pub(crate) request: Request,
}

impl Objects<'_> {
    /// An uncached read.
    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        match self.send(self.request.get(name, &GetParams::default())).await {
            Err(error) if error.is_not_found() => Ok(None),
            response => response.map(Some),
        }
    }

    /// Like [`Self::get`], without the spec and the status.
    pub async fn get_metadata<T: DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        match self.send(self.request.get_metadata(name, &GetParams::default())).await {
            Err(error) if error.is_not_found() => Ok(None),
            response => response.map(Some),
        }
    }

    pub async fn list<T: DeserializeOwned>(&self, query: &ListParams) -> Result<T, ApiError> {
        self.send(self.request.list(query)).await
    }

    pub(crate) async fn list_metadata<T: DeserializeOwned>(
        &self,
        query: &ListParams,
    ) -> Result<T, ApiError> {
        self.send(self.request.list_metadata(query)).await
    }

    pub async fn create<T: DeserializeOwned>(&self, object: &Value) -> Result<T, ApiError> {
        self.send(self.request.create(&post(false), encode(object))).await
    }

    /// Asks whether the object would be admitted, and stores nothing.
    pub async fn try_create(&self, object: &Value) -> Result<(), ApiError> {
        let request = self.request.create(&post(true), encode(object));
        self.send::<IgnoredAny>(request).await.map(drop)
    }

    /// Fails with a conflict if the object has changed since `of` was read.
    pub async fn write_status<T: DeserializeOwned>(
        &self,
        of: &Meta,
        status: Value,
    ) -> Result<T, ApiError> {
        let object = json!({
            "apiVersion": self.resource.api_version,
            "kind": self.resource.kind,
            "metadata": {
                "name": of.name,
                "namespace": self.namespace,
                "uid": of.uid,
                "resourceVersion": of.version.to_string(),
            },
            "status": status,
        });
        let body = encode(&object);
        self.send(self.request.replace_subresource("status", &of.name, &post(false), body)).await
    }

    /// Like [`Self::write_status`], for a kind with no status subresource.
    pub async fn write_inline_status<T: DeserializeOwned>(
        &self,
        of: &Meta,
        status: Value,
    ) -> Result<T, ApiError> {
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": of.version.to_string()},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(ApiError::unanswered)?);
        self.send(self.request.patch(&of.name, &patching(), &patch)).await
    }

    /// Changes only the fields given, on the same condition as [`Self::write_status`].
    pub async fn merge_status(&self, of: &Meta, status: Value) -> Result<(), ApiError> {
        let metadata = json!({"uid": of.uid, "resourceVersion": of.version.to_string()});
        let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
        let request = self.request.patch_subresource("status", &of.name, &patching(), &patch);
        self.send::<IgnoredAny>(request).await.map(drop)
    }

    /// A strategic merge patch of a built-in object. It fails if the UID has changed.
    pub async fn patch<T: DeserializeOwned>(&self, of: &Meta, patch: Value) -> Result<T, ApiError> {
        self.patch_as(Patch::Strategic, of, patch).await
    }

    /// Like [`Self::patch`], as a JSON merge patch, which custom resources take too.
    pub async fn merge<T: DeserializeOwned>(&self, of: &Meta, patch: Value) -> Result<T, ApiError> {
        self.patch_as(Patch::Merge, of, patch).await
    }

    async fn patch_as<T: DeserializeOwned>(
        &self,
        kind: fn(Value) -> Patch<Value>,
        of: &Meta,
        mut patch: Value,
    ) -> Result<T, ApiError> {
        patch["metadata"]["uid"] = of.uid.as_str().into();
        self.send(self.request.patch(&of.name, &patching(), &kind(patch))).await
    }

    /// Makes the fields in `object` as given, by server-side apply.
    pub async fn apply<T: DeserializeOwned>(
        &self,
        name: &str,
        object: &Value,
    ) -> Result<T, ApiError> {
        let options = PatchParams::apply(FIELD_MANAGER).force();
        self.send(self.request.patch(name, &options, &Patch::Apply(object))).await
    }

    /// Applies `object` to the existing object with the UID in `of`, and removes the fields that
    /// `object` lacks from among those that `takes(manager, path)` selects.
    ///
    /// Server-side apply removes only fields that an earlier apply by the same manager set, and not
    /// those set by a create, a patch or another client. So the selected fields are first moved to
    /// our manager, as client-go's `csaupgrade` does.
    pub async fn apply_taking_over<T: DeserializeOwned>(
        &self,
        of: &Meta,
        mut object: Value,
        takes: impl Fn(&str, &[&str]) -> bool,
    ) -> Result<T, ApiError> {
        let ApiResource { api_version, kind, .. } = self.resource;
        let request = self.request.get_metadata(&of.name, &GetParams::default());
        let mut live: Value = self.send(request).await?;
        if live["metadata"]["managedFields"].is_null() {
            // An empty apply makes the API server assign all untracked fields to one manager.
            let metadata = json!({"name": of.name, "uid": of.uid});
            let empty = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
            live = self.apply(&of.name, &empty).await?;
        }
        let entries = live["metadata"]["managedFields"].as_array().cloned().unwrap_or_default();
        if let Some(entries) = managed_fields::transfer(entries, FIELD_MANAGER, api_version, takes)
        {
            let version = &live["metadata"]["resourceVersion"];
            let patch = json!({"metadata": {"resourceVersion": version, "managedFields": entries}});
            self.merge::<IgnoredAny>(of, patch).await?;
        }
        object["metadata"]["uid"] = of.uid.as_str().into();
        self.apply(&of.name, &object).await
    }

    /// Deletes the object, on condition of its UID. It is no error if it is already gone.
    pub async fn delete(
        &self,
        of: &Meta,
        grace_period_seconds: Option<u32>,
    ) -> Result<(), ApiError> {
        self.delete_as(of, DeleteParams { grace_period_seconds, ..DeleteParams::background() })
            .await
    }

    /// Like [`Self::delete`], but the object stays until all that it owns is gone.
    pub async fn delete_in_foreground(&self, of: &Meta) -> Result<(), ApiError> {
        self.delete_as(of, DeleteParams::foreground()).await
    }

    async fn delete_as(&self, of: &Meta, options: DeleteParams) -> Result<(), ApiError> {
        let options = options
            .preconditions(Preconditions { uid: Some(of.uid.clone()), resource_version: None });
        match self.send::<IgnoredAny>(self.request.delete(&of.name, &options)).await {
            Err(error) if !error.is_stale() => Err(error),
            _ => Ok(()),
        }
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, ApiError> {
        let request = request.map_err(ApiError::unanswered)?;
        let _permit = self.kube.permits.acquire().await;
        match tokio::time::timeout(TIMEOUT, self.kube.client.request(request)).await {
            Ok(response) => Ok(response?),
            Err(_) => Err(ApiError::Unanswered(format!("waited {TIMEOUT:?}"))),
        }
    }
}

fn patching() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

fn post(dry_run: bool) -> PostParams {
    PostParams { dry_run, field_manager: Some(FIELD_MANAGER.to_owned()) }
}

/// `to_string` goes through `fmt`, at twice the cost.
fn encode(object: &Value) -> Vec<u8> {
    serde_json::to_vec(object).expect("a JSON value has only text for keys")
}
