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
