//! A job's code snapshot reaches history.

use k8s_openapi::ByteString;
use serde_json::json;
use slipway_client::Phase;
use slipway_resources::code;
use slipway_resources::status::CodeState;
use slipway_tests::{Cluster, JobManifest};

#[tokio::test]
async fn parts_that_come_after_a_held_job_are_stored_and_then_belong_to_it() {
    let cluster = Cluster::shared().await;
    let archive = Vec::from_iter((0..code::PART_BYTES + 9).map(|at| (at % 251) as u8));
    let job = JobManifest::workers("coded", 1, "Never", "true")
        .annotation(code::DIGEST, &code::digest(&archive))
        .annotation(code::PARTS, "part-0,part-1")
        .policy("suspend", true);
    let job = job.create(&cluster).await;
    job.reaches(Phase::Suspended).await;
    for (index, bytes) in archive.chunks(code::PART_BYTES).enumerate() {
        let part = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "immutable": true,
            "metadata": {"name": format!("part-{index}"), "labels": {code::PART_LABEL: "true"}},
            "binaryData": {code::KEY: ByteString(bytes.to_vec())},
        });
        cluster.apply(&part.to_string()).await;
    }
    job.until("to store its code", |record| record.code == Some(CodeState::Stored)).await;
    let part = cluster.get("configmap/part-1").await.unwrap();
    assert_eq!(part["metadata"]["ownerReferences"][0]["uid"], json!(job.uid));
    assert!(cluster.server().code(&job.uid).await.unwrap() == archive);
}
