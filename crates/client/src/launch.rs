//! Creates a job together with the ConfigMaps that hold its code.

use futures::future::join_all;
use http::header::WARNING;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams};
use kube::core::{GroupVersionKind, Request, Status, TypeMeta};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_kinds::run::Manifests;
use slipway_resources::code;
use slipway_resources::ray::is_object_name;

/// An object as Kubernetes stored it.
#[derive(Clone, Debug)]
pub struct Created {
    /// With its name and UID.
    pub object: Value,
    /// What Kubernetes and its webhooks warned of.
    pub warnings: Vec<String>,
}

/// Creates the job and its ConfigMaps, or none of them. Everything is tried as a dry run first.
///
/// Dropping the future skips the cleanup.
pub async fn create(
    client: &Client,
    namespace: &str,
    manifests: &Manifests,
    dry_run: bool,
) -> kube::Result<Created> {
    let Manifests { job, parts, .. } = manifests;
    let post_parts = async |dry_run| {
        let posts = Vec::from_iter(parts.iter().map(|part| post(client, namespace, part, dry_run)));
        // All must have ended before any is deleted.
        join_all(posts).await.into_iter().try_for_each(|outcome| outcome.map(drop))
    };
    let tried = post(client, namespace, job, true).await?;
    post_parts(true).await?;
    if dry_run {
        return Ok(tried);
    }
    // The parts go first, so that no pod waits for one.
    let outcome = match post_parts(false).await {
        Ok(()) => match post_job(client, namespace, job).await {
            Err(error) if !matches!(&error, kube::Error::Api(it) if it.code < 500) => {
                let parts = code::parts_of(job).join(" ");
                let kept =
                    format!("the job may exist all the same, so its ConfigMaps stay: {parts}");
                return Err(refusal(503, &format!("{error}; {kept}")));
            }
            outcome => outcome,
        },
        Err(error) => Err(error),
    };
    match outcome {
        Ok(mut created) => {
            if let Err(error) = adopt(client, &created.object).await {
                created.warnings.push(format!("the job does not own its ConfigMaps yet: {error}"));
            }
            Ok(created)
        }
        Err(error) => Err(remove_parts(client, namespace, job, error).await),
    }
}

/// Makes a stored job an owner of its ConfigMaps, so that they go when it does.
pub async fn adopt(client: &Client, job: &Value) -> kube::Result<()> {
    let metadata = &job["metadata"];
    let owner = json!({
        "apiVersion": job["apiVersion"], "kind": job["kind"],
        "name": metadata["name"], "uid": metadata["uid"],
    });
    let patch = Patch::Strategic(json!({"metadata": {"ownerReferences": [owner]}}));
    let api = config_maps(client, metadata["namespace"].as_str().unwrap_or_default());
    for name in code::parts_of(job) {
        // The annotation may name a ConfigMap that has other uses, and must outlive the job.
        if api.get_metadata(name).await?.labels().contains_key(code::PART_LABEL) {
            api.patch_metadata(name, &PatchParams::default(), &patch).await?;
        }
    }
    Ok(())
}

/// The job's snapshot, if the cluster still has all of it unchanged.
pub async fn live_code(
    client: &Client,
    namespace: &str,
    job: &Value,
) -> kube::Result<Option<Vec<u8>>> {
    let api = config_maps(client, namespace);
    let mut archive = Vec::new();
    for name in code::parts_of(job) {
        let part = api.get_opt(name).await?;
        let Some(bytes) = part.and_then(|part| part.binary_data?.remove(code::KEY)) else {
            return Ok(None);
        };
        archive.extend(bytes.0);
    }
    Ok((code::digest_of(job) == Some(&code::digest(&archive))).then_some(archive))
}

fn config_maps(client: &Client, namespace: &str) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), namespace)
}

/// A job may have been stored even though its answer was lost. It then needs its parts.
async fn post_job(client: &Client, namespace: &str, job: &Value) -> kube::Result<Created> {
    let outcome = post(client, namespace, job, false).await;
    if outcome.is_err()
        && let Some(name) = job["metadata"]["name"].as_str()
        && let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind(job)?)
        && let Ok(stored) = api.get(name).await
        && let object = json!(stored)
        && code::parts_of(&object) == code::parts_of(job)
    {
        return Ok(Created { object, warnings: Vec::new() });
    }
    outcome
}

/// Deletes the job's ConfigMaps, and adds those that may be left to the error.
async fn remove_parts(
    client: &Client,
    namespace: &str,
    job: &Value,
    error: kube::Error,
) -> kube::Error {
    let api = config_maps(client, namespace);
    let mut left = Vec::new();
    for name in code::parts_of(job) {
        match api.delete(name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            Err(_) => left.push(name),
            Ok(_) => {}
        }
    }
    let (code, message) = match &error {
        _ if left.is_empty() => return error,
        kube::Error::Api(status) => (status.code, status.message.clone()),
        error => (503, error.to_string()),
    };
    refusal(code, &format!("{message}; these ConfigMaps may be left: {}", left.join(" ")))
}

fn kind(object: &Value) -> kube::Result<ApiResource> {
    let types = TypeMeta::deserialize(object).map_err(kube::Error::SerdeError)?;
    let kind = GroupVersionKind::try_from(types).map_err(|it| refusal(400, &it.to_string()))?;
    Ok(ApiResource::from_gvk(&kind))
}

/// Unlike `Api::create`, it keeps the webhooks' warnings.
async fn post(
    client: &Client,
    namespace: &str,
    object: &Value,
    dry_run: bool,
) -> kube::Result<Created> {
    if !is_object_name(namespace) {
        return Err(refusal(400, "namespace: is not a namespace's name"));
    }
    let params = kube::api::PostParams { dry_run, field_manager: Some("slipway-run".to_owned()) };
    let request = Request::new(DynamicObject::url_path(&kind(object)?, Some(namespace)));
    let request = request.create(&params, object.to_string().into_bytes());
    let request = request.map_err(kube::Error::BuildRequest)?;
    let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
    let body = body.collect_bytes().await?;
    if !head.status.is_success() {
        let unexplained = |_| refusal(head.status.as_u16(), &head.status.to_string());
        return Err(serde_json::from_slice(&body).map_or_else(unexplained, kube::Error::Api));
    }
    let object = serde_json::from_slice(&body).map_err(kube::Error::SerdeError)?;
    Ok(Created { object, warnings: head.headers.get_all(WARNING).iter().map(warning).collect() })
}

/// The text of a `Warning` header, such as `299 - "text"`.
pub fn warning(header: &http::HeaderValue) -> String {
    let header = String::from_utf8_lossy(header.as_bytes());
    let quoted = &header[header.find('"').unwrap_or(0)..];
    serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned())
}

fn refusal(code: u16, message: &str) -> kube::Error {
    kube::Error::Api(Box::new(Status { code, message: message.to_owned(), ..Status::default() }))
}
