//! Reviews the reads of KubeRay's API. Writes use the caller's token, so Kubernetes authorizes
//! them.

use axum::http::StatusCode;
use futures::future::{BoxFuture, FutureExt};
use slipway_ray_api::{AccessRequest, Authorizer, Status};

use super::reviews::{ResourceAccess, Reviews};
use crate::problem::{Failure, Result};

impl Authorizer for Reviews {
    fn review<'a>(
        &'a self,
        token: &'a str,
        question: AccessRequest<'a>,
    ) -> BoxFuture<'a, std::result::Result<(), Status>> {
        self.require(token, question).map(|answer| answer.map_err(status)).boxed()
    }

    fn client_for(&self, token: &str) -> Option<kube::Client> {
        self.anonymous.with_token(token).ok().map(|caller_client| caller_client.0)
    }
}

impl Reviews {
    async fn require(&self, token: &str, question: AccessRequest<'_>) -> Result<()> {
        let AccessRequest { verb, kind, namespace, name } = question;
        let user = self.user(token).await?;
        let everywhere = ResourceAccess { verb, kind, name, namespace: None };
        if self.allows(&user, everywhere).await? {
            return Ok(());
        }
        if let Some(name) = namespace
            && let Some(within) = &self.namespace(name).await?
            && self.allows(&user, ResourceAccess { namespace: Some(within), ..everywhere }).await?
        {
            return Ok(());
        }
        let place =
            namespace.map_or("all namespaces".into(), |name| format!("the namespace {name:?}"));
        let detail = format!("{} may not {verb} {} in {place}", user.name(), kind.plural);
        Err(Failure::forbidden(detail))
    }
}

fn status(failure: Failure) -> Status {
    let problem = failure.into_problem();
    match StatusCode::from_u16(problem.status) {
        Ok(StatusCode::UNAUTHORIZED) => Status::unauthenticated(problem.detail),
        Ok(StatusCode::FORBIDDEN) => Status::permission_denied(problem.detail),
        _ => Status::unavailable(problem.detail),
    }
}
