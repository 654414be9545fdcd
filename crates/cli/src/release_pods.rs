//! `slipway release-pods`: removes Slipway's finalizers and scheduling gates, which would otherwise
//! block objects while Slipway is down or uninstalled.

use std::process::ExitCode;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use slipway_kinds::Kind;
use slipway_resources::json::Lenient;
use slipway_resources::ray;

use crate::connection::{Cluster, Connection, status_code};
use crate::terminal;

const OWN_PREFIX: &str = "slipway.dev/";

#[derive(clap::Args)]
pub struct Args {
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only list what would be released
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.cluster().await?;
    let pods = release_all(args, &cluster, &ApiResource::erase::<Pod>(&()), release_pod).await;
    let mut all_released = pods.map_err(|error| cluster.explain(error))?;
    for kind in Kind::all() {
        let Some(finalizer) = kind.properties().finalizer else { continue };
        let release = |object: &DynamicObject| release_object(object, finalizer);
        all_released &= match release_all(args, &cluster, &kind.resource(), release).await {
            // The CRD is not installed, or the caller may not list the kind.
            Err(error) if matches!(status_code(&error), Some(403 | 404)) => true,
            released => released.map_err(|error| cluster.explain(error))?,
        };
    }
    Ok(if all_released { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether every patch went through.
async fn release_all(
    args: &Args,
    cluster: &Cluster,
    resource: &ApiResource,
    release: impl Fn(&DynamicObject) -> Option<Patch<Value>>,
) -> kube::Result<bool> {
    let within = |namespace: &str| {
        Api::<Lenient<DynamicObject>>::namespaced_with(cluster.client.clone(), namespace, resource)
    };
    let all = Api::all_with(cluster.client.clone(), resource);
    let listed = if args.all_namespaces { all } else { within(&cluster.namespace) };
    let mut query = ListParams::default().limit(250);
    let mut all_released = true;
    let options = PatchParams { dry_run: args.dry_run, ..PatchParams::default() };
    let done = if args.dry_run { "would be released" } else { "released" };
    let kind = resource.kind.to_ascii_lowercase();
    loop {
        let page = listed.list(&query).await?;
        for (object, patch) in page.iter().filter_map(|it| Some((it, release(it)?))) {
            let namespace = object.namespace().unwrap_or_default();
            let name = object.name_any();
            match within(&namespace).patch(&name, &options, &patch).await {
                Err(error) if status_code(&error) != Some(404) => {
                    let why = cluster.explain(error);
                    terminal::note(&format!("error: {namespace}/{name}: {why}"));
                    all_released = false;
                }
                _ => terminal::print_status(&format!("{kind} {namespace}/{name} {done}")),
            }
        }
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok(all_released);
        }
    }
}

/// The patch that takes off our finalizers and scheduling gates, and nobody else's.
fn release_pod(pod: &DynamicObject) -> Option<Patch<Value>> {
    let finalizers: Vec<_> =
        pod.finalizers().iter().filter(|name| name.starts_with(OWN_PREFIX)).collect();
    let gates = pod.data["spec"]["schedulingGates"].as_array().into_iter().flatten();
    let gates =
        gates.filter_map(|gate| gate["name"].as_str()).filter(|it| it.starts_with(OWN_PREFIX));
    let gates: Vec<_> = gates.map(|name| json!({"$patch": "delete", "name": name})).collect();
    let mut patch = Value::Null;
    if !finalizers.is_empty() {
        patch["metadata"]["$deleteFromPrimitiveList/finalizers"] = json!(finalizers);
    }
    if !gates.is_empty() {
        patch["spec"]["schedulingGates"] = gates.into();
    }
    // The API server ignores this for the stored status. Without it, a timestamp in the status that
    // the API server cannot parse would make every patch fail.
    patch.as_object_mut()?.insert("status".into(), Value::Null);
    Some(Patch::Strategic(patch))
}

/// The patch that removes `finalizer` from an object that Slipway has reconciled. The upstream
/// operator uses the same finalizer, so an object without Slipway's annotation is left alone.
fn release_object(object: &DynamicObject, finalizer: &str) -> Option<Patch<Value>> {
    let (ours, others): (Vec<_>, Vec<_>) =
        object.finalizers().iter().partition(|name| *name == finalizer);
    let metadata = json!({"finalizers": others, "resourceVersion": object.resource_version()});
    (!ours.is_empty() && object.annotations().contains_key(ray::FORMAT_ANNOTATION))
        .then(|| Patch::Merge(json!({"metadata": metadata})))
}
