//! The REST routes, with the statuses and bodies of KubeRay's gateway.

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use http::{HeaderValue, Method, StatusCode, Uri, header};
use prost::Message;
use serde::Deserialize;
use serde_json::json;
use slipway_reconcile::Key;
use tonic::{Code, Status};

use crate::caller::Caller;
use crate::services::Page;
use crate::{Api, MAX_REQUEST_BYTES, Result, invalid, json, proto};

const PREFIX: &str = "/apis/v1/";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Services,
    Templates,
}

/// The scope that a request's path selects.
enum Target<'a> {
    Everywhere,
    Namespace(&'a str),
    One(Key),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Paging {
    #[serde(alias = "page_token")]
    page_token: String,
    #[serde(alias = "page_size")]
    page_size: String,
}

pub fn router(api: Arc<Api>) -> Router {
    Router::new().route(&format!("{PREFIX}{{*path}}"), any(handle)).with_state(api)
}

async fn handle(State(api): State<Arc<Api>>, request: Request) -> Response {
    let (status, body) = match dispatch(&api, request).await {
        Ok(body) => (StatusCode::OK, body),
        Err(error) => {
            let body = json!({"code": i32::from(error.code()), "message": error.message()});
            (http_status(error.code()), body.to_string())
        }
    };
    let mut response = (status, [(header::CONTENT_TYPE, "application/json")], body).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

async fn dispatch(api: &Api, request: Request) -> Result<String> {
    let (request, body) = request.into_parts();
    let path = request.uri.path();
    let (kind, target) = locate(path).ok_or_else(|| Status::not_found("Not Found"))?;
    let caller = &api.caller(&request.headers).await?;
    let template = |template| json::write("ComputeTemplate", &template);
    Ok(match (kind, request.method, target) {
        (_, Method::GET, Target::Everywhere) => list(caller, kind, None, &request.uri).await?,
        (_, Method::GET, Target::Namespace(namespace)) => {
            list(caller, kind, Some(namespace), &request.uri).await?
        }
        (Kind::Services, Method::POST, Target::Namespace(namespace)) => {
            caller.create_service(namespace, read("RayService", body).await?).await?.json().into()
        }
        (Kind::Services, Method::PUT, Target::One(key)) => {
            caller.update_service(&key, read("RayService", body).await?).await?.json().into()
        }
        (Kind::Services, Method::GET, Target::One(key)) => {
            caller.get_service(&key).await?.json().into()
        }
        (Kind::Services, Method::DELETE, Target::One(key)) => {
            caller.delete_service(&key).await.map(|()| "{}".into())?
        }
        (Kind::Templates, Method::POST, Target::Namespace(namespace)) => {
            template(caller.create_template(namespace, read("ComputeTemplate", body).await?).await?)
        }
        (Kind::Templates, Method::GET, Target::One(key)) => {
            template(caller.get_template(&key).await?)
        }
        (Kind::Templates, Method::DELETE, Target::One(key)) => {
            caller.delete_template(&key).await.map(|()| "{}".into())?
        }
        _ => return Err(Status::unimplemented("Method Not Allowed")),
    })
}

fn locate(path: &str) -> Option<(Kind, Target<'_>)> {
    let (kind, target) = match path.strip_prefix(PREFIX)?.split('/').collect::<Vec<_>>()[..] {
        [kind] => (kind, Target::Everywhere),
        ["namespaces", "", ..] => return None,
        ["namespaces", namespace, kind] => (kind, Target::Namespace(namespace)),
        ["namespaces", namespace, kind, name] => (kind, Target::One(Key::new(namespace, name))),
        _ => return None,
    };
    match kind {
        "services" => Some((Kind::Services, target)),
        "compute_templates" => Some((Kind::Templates, target)),
        _ => None,
    }
}

async fn read<T: Message + Default>(name: &str, body: Body) -> Result<Option<T>> {
    let too_large =
        |_| invalid(format!("the body is cut short, or is over {} MiB", MAX_REQUEST_BYTES >> 20));
    json::read(name, &to_bytes(body, MAX_REQUEST_BYTES).await.map_err(too_large)?).map(Some)
}

async fn list(
    caller: &Caller<'_>,
    kind: Kind,
    namespace: Option<&str>,
    uri: &Uri,
) -> Result<String> {
    if kind == Kind::Templates {
        let compute_templates = caller.list_templates(namespace).await?;
        let response = proto::ListComputeTemplatesResponse { compute_templates };
        return Ok(json::write("ListComputeTemplatesResponse", &response));
    }
    let Query(Paging { page_token, page_size }) =
        Query::try_from_uri(uri).map_err(|error| invalid(error.body_text()))?;
    let size = if page_size.is_empty() { Ok(0) } else { page_size.parse() };
    let size = size.map_err(|_| invalid("pageSize must be a whole number"))?;
    Ok(page_json(caller.list_services(namespace, &page_token, size).await?))
}

/// Each service's JSON is cached, so a list response is built by joining them.
fn page_json(Page { services, total_size, next_page_token }: Page) -> String {
    let rest = proto::ListRayServicesResponse { services: Vec::new(), total_size, next_page_token };
    let rest = json::write("ListRayServicesResponse", &rest);
    if services.is_empty() {
        return rest;
    }
    let services = Vec::from_iter(services.iter().map(|service| service.json())).join(",");
    format!("{{\"services\":[{services}],{}", &rest[1..])
}

fn http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
