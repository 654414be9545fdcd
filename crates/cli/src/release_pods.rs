//! `slipway release-pods`: frees the pods that would wait for a Slipway which is down or gone.

use std::process::ExitCode;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use slipway_resources::json::Lenient;

use crate::connection::{Connection, status_code};
use crate::terminal;

const OURS: &str = "slipway.dev/";

#[derive(clap::Args)]
pub struct Args {
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only list the pods
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.cluster().await?;
    let pods_in =
        |namespace: &str| Api::<Lenient<Pod>>::namespaced(cluster.client.clone(), namespace);
    let all = Api::all(cluster.client.clone());
    let listed = if args.all_namespaces { all } else { pods_in(&cluster.namespace) };
    let (mut query, mut status) = (ListParams::default().limit(250), ExitCode::SUCCESS);
    let options = PatchParams { dry_run: args.dry_run, ..PatchParams::default() };
    let done = if args.dry_run { "would be released" } else { "released" };
    loop {
        let page = listed.list(&query).await.map_err(|error| cluster.explain(error))?;
        for (pod, patch) in page.iter().filter_map(|pod| Some((pod, release(pod)?))) {
            let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            match pods_in(&namespace).patch(&name, &options, &Patch::Strategic(patch)).await {
                Err(error) if status_code(&error) != Some(404) => {
                    terminal::note(&format!(
                        "error: {namespace}/{name}: {}",
                        cluster.explain(error)
                    ));
                    status = ExitCode::FAILURE;
                }
                _ => terminal::announce(&format!("pod {namespace}/{name} {done}")),
            }
        }
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok(status);
        }
    }
}

/// The patch that takes off our finalizers and scheduling gates, and nobody else's.
fn release(pod: &Pod) -> Option<Value> {
    let finalizers: Vec<_> =
        pod.finalizers().iter().filter(|name| name.starts_with(OURS)).collect();
    let gates = pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten());
    let gates = gates.filter(|gate| gate.name.starts_with(OURS));
    let gates: Vec<_> = gates.map(|gate| json!({"$patch": "delete", "name": gate.name})).collect();
    let mut patch = Value::Null;
    if !finalizers.is_empty() {
        patch["metadata"]["$deleteFromPrimitiveList/finalizers"] = json!(finalizers);
    }
    if !gates.is_empty() {
        patch["spec"]["schedulingGates"] = gates.into();
    }
    (!patch.is_null()).then_some(patch)
}
