//! Who may read what. Kubernetes RBAC is the one permission system.

mod cache;
mod ray;
mod reviews;

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::core::{ApiResource, GroupVersionKind};
use slipway_kinds::Kind;
use slipway_runtime::bearer_token;
use slipway_store::{Filter, Record, Visible};

pub use self::reviews::Reviews;
use self::reviews::{NamespaceRef, ResourceAccess, User};
use crate::Server;
use crate::caller_client::CallerClient;
use crate::problem::{Failure, Result};

/// The sender of a request. Extracting it refuses a request with no valid token.
pub struct Caller {
    /// `None` when authentication is off, and everything is allowed.
    reviews: Option<Arc<Reviews>>,
    token: String,
    /// Empty when authentication is off.
    pub name: String,
}

impl FromRequestParts<Arc<Server>> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let Some(reviews) = &server.reviews else {
            return Ok(Self { reviews: None, token: String::new(), name: String::new() });
        };
        let header = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = header.and_then(bearer_token).ok_or_else(|| {
            let detail = "Send a Kubernetes token as `Authorization: Bearer TOKEN`. \
                          `kubectl create token SERVICE_ACCOUNT` makes one.";
            Failure::new(StatusCode::UNAUTHORIZED, detail)
        })?;
        let name = reviews.user(token).await?.name().to_owned();
        Ok(Self { reviews: Some(reviews.clone()), token: token.to_owned(), name })
    }
}

impl Caller {
    /// `None` when authentication is off, and so there is no token to act with.
    pub fn client(&self) -> Result<Option<CallerClient>> {
        self.reviews.as_ref().map(|reviews| reviews.anonymous.with_token(&self.token)).transpose()
    }

    pub fn client_for_changes(&self) -> Result<CallerClient> {
        let detail =
            "Authentication is off, so this server changes no job. Use kubectl or slipway.";
        self.client()?.ok_or_else(|| Failure::forbidden(detail))
    }

    /// Those of `kinds` that the caller may `verb`, in one namespace or in all. Never empty.
    pub async fn visible(
        &self,
        verb: &str,
        kinds: &[Kind],
        namespace: Option<&str>,
    ) -> Result<Vec<Visible>> {
        let Some(reviews) = &self.reviews else {
            return Ok(kinds.iter().map(|&kind| Visible { kind, namespace_uid: None }).collect());
        };
        let user = reviews.user(&self.token).await?;
        let within = match namespace {
            Some(name) => reviews.namespace(name).await?,
            None => None,
        };
        let (user, namespace_ref) = (&user, within.as_ref());
        let review = |kind: Kind| async move {
            let resource = &kind.resource();
            let access =
                ResourceAccess { verb, kind: resource, name: None, namespace: namespace_ref };
            let reach = reach(reviews, user, access).await?;
            Result::Ok(reach.map(|it| Visible { kind, namespace_uid: it.namespace_uid() }))
        };
        let answers = try_join_all(kinds.iter().copied().map(review)).await?;
        let visible: Vec<_> = answers.into_iter().flatten().collect();
        if visible.is_empty() {
            return Err(forbidden(user, verb, namespace));
        }
        Ok(visible)
    }

    /// Whether the caller may list a cluster-wide kind.
    pub async fn may_list(&self, kind: &ApiResource) -> Result<bool> {
        let Some(reviews) = &self.reviews else { return Ok(true) };
        let access = ResourceAccess { verb: "list", kind, name: None, namespace: None };
        reviews.allows(&reviews.user(&self.token).await?, access).await
    }

    pub async fn may_get(&self, record: &Record) -> Result<bool> {
        let job = &record.job;
        let kind = Kind::of(job);
        // A Workload does not have its top owner's name.
        let (verb, name) =
            if kind == Kind::Workload { ("list", None) } else { ("get", Some(&*job.name)) };
        self.may_in_namespace_of(verb, record, &kind.resource(), name).await
    }

    pub async fn may_read_logs(&self, record: &Record) -> Result<bool> {
        self.may_in_namespace_of("get", record, &pod_logs(), None).await
    }

    pub async fn may_list_pods(&self, record: &Record) -> Result<bool> {
        self.may_in_namespace_of("list", record, &ApiResource::erase::<Pod>(&()), None).await
    }

    /// A snapshot of code is made of ConfigMaps, so history shows it to those who may read them.
    pub async fn may_read_code(&self, record: &Record) -> Result<bool> {
        self.may_on_config_maps("get", record).await
    }

    pub async fn may_on_config_maps(&self, verb: &str, record: &Record) -> Result<bool> {
        self.may_in_namespace_of(verb, record, &ApiResource::erase::<ConfigMap>(&()), None).await
    }

    /// Whether Kubernetes would take this change to the job from the caller. `create` is about
    /// another job of its kind.
    pub async fn may_change(&self, verb: &str, record: &Record) -> Result<bool> {
        let name = (verb != "create").then_some(&*record.job.name);
        let kind = Kind::of(&record.job).resource();
        Ok(self.reviews.is_some() && self.may_in_namespace_of(verb, record, &kind, name).await?)
    }

    /// Whether the caller may read the logs of every job that the filter lets through.
    pub async fn may_read_all_logs(&self, filter: &Filter) -> Result<bool> {
        let Some(reviews) = &self.reviews else { return Ok(true) };
        // For a caller with access to one namespace, `visible` already holds that namespace's UID.
        let uid = filter.visible.first().and_then(|first| first.namespace_uid.clone());
        let uid = uid
            .filter(|uid| filter.visible.iter().all(|it| it.namespace_uid.as_ref() == Some(uid)));
        let within =
            filter.namespace.clone().zip(uid).map(|(name, uid)| NamespaceRef { name, uid });
        let kind = &pod_logs();
        let access = ResourceAccess { verb: "get", kind, name: None, namespace: within.as_ref() };
        Ok(reach(reviews, &reviews.user(&self.token).await?, access).await?.is_some())
    }

    /// Reviews `delete` on `history.slipway.dev`. No such resource exists, but RBAC accepts any
    /// name.
    pub async fn may_erase(&self, record: &Record) -> Result<bool> {
        let kind = GroupVersionKind::gvk("slipway.dev", "v1alpha1", "History");
        let history = ApiResource::from_gvk_with_plural(&kind, "history");
        self.may_in_namespace_of("delete", record, &history, None).await
    }

    /// Reviews access in the job's namespace. A later namespace of the same name grants nothing.
    async fn may_in_namespace_of(
        &self,
        verb: &str,
        record: &Record,
        kind: &ApiResource,
        name: Option<&str>,
    ) -> Result<bool> {
        let Some(reviews) = &self.reviews else { return Ok(true) };
        let user = reviews.user(&self.token).await?;
        let current = reviews.namespace(&record.job.namespace).await?;
        let same = current.filter(|current| current.uid == record.namespace_uid);
        let access = ResourceAccess { verb, kind, name, namespace: same.as_ref() };
        Ok(reach(reviews, &user, access).await?.is_some())
    }
}

fn pod_logs() -> ApiResource {
    ApiResource { plural: "pods/log".into(), ..ApiResource::erase::<Pod>(&()) }
}

/// How much of history a right covers.
enum Reach {
    /// Every namespace, deleted ones included.
    Cluster,
    /// Only the namespace with this UID.
    Namespace(String),
}

impl Reach {
    fn namespace_uid(self) -> Option<String> {
        match self {
            Self::Cluster => None,
            Self::Namespace(uid) => Some(uid),
        }
    }
}

async fn reach(
    reviews: &Reviews,
    user: &User,
    access: ResourceAccess<'_>,
) -> Result<Option<Reach>> {
    if reviews.allows(user, ResourceAccess { namespace: None, ..access }).await? {
        return Ok(Some(Reach::Cluster));
    }
    let Some(namespace) = access.namespace else { return Ok(None) };
    Ok(reviews.allows(user, access).await?.then(|| Reach::Namespace(namespace.uid.clone())))
}

fn forbidden(user: &User, verb: &str, namespace: Option<&str>) -> Failure {
    let place = match namespace {
        Some(name) => format!("in the namespace {name:?}. Ask for a Role that allows it"),
        None => "in all namespaces. Name a namespace".to_owned(),
    };
    Failure::forbidden(format!("{} may not {verb} these jobs {place}.", user.name()))
}
