//! TokenReviews and SubjectAccessReviews, whose results are cached for a few seconds.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    core::v1 as core,
};
use kube::api::{ObjectMeta, PostParams};
use kube::core::ApiResource;
use kube::{Api, Client};
use sha2::{Digest, Sha256};

use super::cache::TtlCache;
use crate::caller_client::{AnonymousClient, fits_namespace_name};
use crate::problem::{Failure, Result};

const CACHE_TTL: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(8);

/// The caches hold only the hash of a token.
type TokenHash = [u8; 32];

#[derive(Clone)]
pub struct User {
    token: TokenHash,
    info: Arc<UserInfo>,
}

impl User {
    pub fn name(&self) -> &str {
        self.info.username.as_deref().unwrap_or_default()
    }
}

pub struct NamespaceRef {
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Copy)]
pub struct ResourceAccess<'a> {
    pub verb: &'a str,
    pub kind: &'a ApiResource,
    pub name: Option<&'a str>,
    /// `None` asks about the whole cluster.
    pub namespace: Option<&'a NamespaceRef>,
}

pub struct Reviews {
    client: Client,
    pub anonymous: AnonymousClient,
    users: TtlCache<TokenHash, Option<Arc<UserInfo>>>,
    answers: TtlCache<(TokenHash, [String; 5]), bool>,
}

impl Reviews {
    pub fn new(client: Client, anonymous: AnonymousClient) -> Self {
        Self {
            client,
            anonymous,
            users: TtlCache::new(CACHE_TTL),
            answers: TtlCache::new(CACHE_TTL),
        }
    }

    pub async fn user(&self, token: &str) -> Result<User> {
        let hash = Sha256::digest(token).into();
        let review = async {
            let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
            let review = TokenReview { spec, ..TokenReview::default() };
            let api = Api::<TokenReview>::all(self.client.clone());
            let status = with_timeout(api.create(&PostParams::default(), &review)).await?.status;
            let status = status.filter(|status| status.authenticated == Some(true));
            Ok(status.and_then(|status| status.user).map(Arc::new))
        };
        let info = self.users.get_or(hash, review).await?.ok_or_else(|| {
            let detail =
                "Kubernetes does not accept this token. It may have expired; get a new one.";
            Failure::new(StatusCode::UNAUTHORIZED, detail)
        })?;
        Ok(User { token: hash, info })
    }

    pub async fn allows(&self, user: &User, access: ResourceAccess<'_>) -> Result<bool> {
        let ResourceAccess { verb, kind, name, namespace } = access;
        // By UID, so that an answer about a deleted namespace is not reused for a new one of its
        // name.
        let namespace_uid = namespace.map_or("", |namespace| &namespace.uid);
        let key = [verb, &kind.group, &kind.plural, name.unwrap_or_default(), namespace_uid];
        let review = async {
            let UserInfo { extra, groups, uid, username } = (*user.info).clone();
            let mut resource = kind.plural.split('/').map(str::to_owned);
            let resource_attributes = Some(ResourceAttributes {
                verb: Some(verb.to_owned()),
                group: Some(kind.group.clone()),
                version: Some(kind.version.clone()),
                resource: resource.next(),
                subresource: resource.next(),
                name: name.map(str::to_owned),
                namespace: namespace.map(|namespace| namespace.name.clone()),
                ..ResourceAttributes::default()
            });
            let spec = SubjectAccessReviewSpec {
                extra,
                groups,
                uid,
                user: username,
                resource_attributes,
                non_resource_attributes: None,
            };
            let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
            let api = Api::<SubjectAccessReview>::all(self.client.clone());
            let status = with_timeout(api.create(&PostParams::default(), &review)).await?.status;
            Ok(status.is_some_and(|status| status.allowed))
        };
        self.answers.get_or((user.token, key.map(str::to_owned)), review).await
    }

    /// The namespace that has this name now. Never cached, since its UID decides whose history
    /// a tenant sees.
    pub async fn namespace(&self, name: &str) -> Result<Option<NamespaceRef>> {
        let uid = self.namespace_metadata(name).await?.and_then(|found| found.uid);
        Ok(uid.map(|uid| NamespaceRef { name: name.to_owned(), uid }))
    }

    pub async fn namespace_metadata(&self, name: &str) -> Result<Option<ObjectMeta>> {
        if !fits_namespace_name(name) {
            return Ok(None);
        }
        let api = Api::<core::Namespace>::all(self.client.clone());
        Ok(with_timeout(api.get_metadata_opt(name)).await?.map(|found| found.metadata))
    }
}

async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let cause = match tokio::time::timeout(TIMEOUT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {TIMEOUT:?}"),
    };
    Err(Failure::unavailable(format!(
        "The Kubernetes API server cannot check your access ({cause}); check that it is reachable, \
         and that Slipway may create TokenReviews and SubjectAccessReviews and get Namespaces."
    )))
}
