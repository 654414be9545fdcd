//! `slipway demo --context`, against a sandbox.

use serde_json::json;
use slipway_tests::{Cluster, Private, Shape};

use crate::tools::items;

const CRD: &str = "crd/pytorchjobs.kubeflow.org";

#[tokio::test]
async fn it_leaves_another_operators_crd_alone_and_names_an_unknown_context() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let ours = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/slipway";
    let patch = json!([{"op": "remove", "path": ours}]).to_string();
    cluster.kubectl(&["patch", CRD, "--type=json", "-p", &patch]).await.success();
    let before = contents(&cluster).await;
    for (context, said) in [("sandbox", "will not overwrite"), ("kind", "it has: sandbox")] {
        let refused = cluster.slipway(&["demo", "--context", context]).await;
        assert!(refused.code == Some(1) && refused.stderr.contains(said), "{refused:?}");
    }
    assert_eq!(contents(&cluster).await, before);
}

/// The CRDs and namespaces that are not on their way out.
async fn contents(cluster: &Cluster) -> Vec<String> {
    let all = cluster.get("crds,namespaces").await.unwrap();
    let staying = items(&all["items"]).iter().map(|it| &it["metadata"]);
    let staying = staying.filter(|it| it["deletionTimestamp"].is_null());
    staying.map(|it| format!("{} {}", it["name"], it["generation"])).collect()
}

mod slow {
    use super::*;

    #[tokio::test]
    async fn it_trains_with_or_without_slipway_there_and_removes_only_what_it_made() {
        let cluster = Private::start(Shape::Node).await;
        cluster.provide("pytorch").await;
        let installed = cluster.serve("training", &[]).await;
        let image = "docker.io/pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime";
        for said in ["Slipway already runs", "Made the CRD"] {
            let before = contents(&cluster).await;
            let demo = cluster.slipway(&["demo", "--context=sandbox", "--image", image]).await;
            assert!(demo.stderr.contains(said), "{demo:?}");
            let shown = demo.success();
            assert!(shown.contains("all 2 ranks hold the same 4810 weights"), "{shown}");
            assert!(shown.contains("dev.slipway.job.deleted"), "{shown}");
            assert_eq!(contents(&cluster).await, before);
            assert_eq!(cluster.kubectl(&["get", "pods", "-A", "-o=name"]).await.success(), "");

            if installed.status().is_none() {
                installed.stop(slipway_tests::Signal::TERM).await;
                cluster.kubectl(&["delete", "crds", "--all"]).await.success();
            }
        }
    }
}
