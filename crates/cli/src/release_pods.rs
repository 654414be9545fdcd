//! `slipway release-pods`: undoes Slipway's finalizers, scheduling gates and suspensions, which would
//! otherwise block objects while Slipway is down or uninstalled.

use std::process::ExitCode;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use slipway_kinds::Kind;
use slipway_resources::json::Lenient;
use slipway_resources::{ray, workload};

use crate::connection::{Cluster, Connection, status_code};
use crate::terminal;

const OWN_PREFIX: &str = "slipway.dev/";

#[derive(clap::Args)]
pub struct Args {
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Leave the Jobs and pods that wait for quota as they are, since Slipway will be back
    #[arg(long)]
    keep_queued: bool,
    /// Only list what would be released
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

enum Release {
    Patch(Box<Patch<Value>>),
    Delete,
}

impl From<Patch<Value>> for Release {
    fn from(patch: Patch<Value>) -> Self {
        Self::Patch(Box::new(patch))
    }
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.cluster().await?;
    let if_served = |released: kube::Result<bool>| match released {
        // The CRD is not installed, or the caller may not list the kind.
        Err(error) if matches!(status_code(&error), Some(403 | 404)) => Ok(true),
        released => released.map_err(|error| cluster.explain(error)),
    };
    let mut all_released = true;
    if !args.keep_queued {
        let job_sets = GroupVersionKind::gvk("jobset.x-k8s.io", "v1alpha2", "JobSet");
        for jobs in [ApiResource::erase::<Job>(&()), ApiResource::from_gvk(&job_sets)] {
            all_released &= if_served(release_all(args, &cluster, &jobs, resume).await)?;
        }
    }
    let release = |pod: &DynamicObject| release_pod(pod, args.keep_queued);
    let pods = release_all(args, &cluster, &ApiResource::erase::<Pod>(&()), release).await;
    all_released &= pods.map_err(|error| cluster.explain(error))?;
    for kind in Kind::all() {
        let Some(finalizer) = kind.properties().finalizer else { continue };
        let release = |object: &DynamicObject| release_object(object, finalizer);
        all_released &= if_served(release_all(args, &cluster, &kind.resource(), release).await)?;
    }
    if !args.keep_queued {
        let (workloads, delete) = (workload::api_resource(), |_: &_| Some(Release::Delete));
        all_released &= if_served(release_all(args, &cluster, &workloads, delete).await)?;
    }
    Ok(if all_released { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether every change went through.
async fn release_all(
    args: &Args,
    cluster: &Cluster,
    resource: &ApiResource,
    release: impl Fn(&DynamicObject) -> Option<Release>,
) -> kube::Result<bool> {
    let within = |namespace: &str| {
        Api::<Lenient<DynamicObject>>::namespaced_with(cluster.client.clone(), namespace, resource)
    };
    let all = Api::all_with(cluster.client.clone(), resource);
    let listed = if args.all_namespaces { all } else { within(&cluster.namespace) };
    let mut query = ListParams::default().limit(250);
    let mut all_released = true;
    let options = PatchParams { dry_run: args.dry_run, ..PatchParams::default() };
    let deletion = DeleteParams { dry_run: args.dry_run, ..DeleteParams::default() };
    let tense = if args.dry_run { "would be " } else { "" };
    let kind = resource.kind.to_ascii_lowercase();
    loop {
        let page = listed.list(&query).await?;
        for (object, release) in page.iter().filter_map(|it| Some((it, release(it)?))) {
            let namespace = object.namespace().unwrap_or_default();
            let name = object.name_any();
            let api = within(&namespace);
            let (done, outcome) = match release {
                Release::Patch(patch) => {
                    ("released", api.patch(&name, &options, &patch).await.map(drop))
                }
                Release::Delete => ("deleted", api.delete(&name, &deletion).await.map(drop)),
            };
            match outcome {
                Err(error) if status_code(&error) != Some(404) => {
                    let why = cluster.explain(error);
                    terminal::note(&format!("error: {namespace}/{name}: {why}"));
                    all_released = false;
                }
                _ => terminal::print_status(&format!("{kind} {namespace}/{name} {tense}{done}")),
            }
        }
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok(all_released);
        }
    }
}

/// The patch that takes off our finalizers and scheduling gates, and nobody else's.
fn release_pod(pod: &DynamicObject, keep_queued: bool) -> Option<Release> {
    let finalizers: Vec<_> =
        pod.finalizers().iter().filter(|name| name.starts_with(OWN_PREFIX)).collect();
    let gates = pod.data["spec"]["schedulingGates"].as_array().into_iter().flatten();
    let gates =
        gates.filter_map(|gate| gate["name"].as_str()).filter(|it| it.starts_with(OWN_PREFIX));
    let gates = gates.filter(|name| !keep_queued || *name != workload::GATE);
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
    Some(Patch::Strategic(patch).into())
}

/// The patch that resumes a Job or a JobSet, unless it was a user who suspended it.
fn resume(job: &DynamicObject) -> Option<Release> {
    let metadata = json!({
        "annotations": {workload::SUSPENDED_ANNOTATION: null},
        "resourceVersion": job.resource_version(),
    });
    let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"suspend": false}}));
    job.annotations().contains_key(workload::SUSPENDED_ANNOTATION).then(|| patch.into())
}

/// The patch that removes `finalizer` from an object that Slipway has reconciled. The upstream
/// operator uses the same finalizer, so an object without Slipway's annotation is left alone.
fn release_object(object: &DynamicObject, finalizer: &str) -> Option<Release> {
    let (ours, others): (Vec<_>, Vec<_>) =
        object.finalizers().iter().partition(|name| *name == finalizer);
    let metadata = json!({"finalizers": others, "resourceVersion": object.resource_version()});
    (!ours.is_empty() && object.annotations().contains_key(ray::FORMAT_ANNOTATION))
        .then(|| Patch::Merge(json!({"metadata": metadata})).into())
}
