//! What a user is told when something is wrong, and what is left behind.

use anyhow::ensure;
use reqwest::StatusCode;
use serde_json::{Value, json};
use slipway_tests::bento::{DOCKERFILE, Sample, condition};
use slipway_tests::{Cluster, eventually};

use super::{BuildFixture, http};

#[tokio::test]
async fn a_bad_archive_is_named_and_leaves_nothing() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let good = || Sample::new("v1");
    let whole = good().tar();
    let top_level =
        good().replacing("bento.yaml", "services:", "models: [{tag: 'top:2'}]\nservices:");
    let cases: [(&str, &[u8], &str); 6] = [
        ("cut", &whole[..whole.len() / 2], "truncated or corrupt"),
        ("page", b"<html>Sign in</html>", "not a tar, gzip, bzip2, xz or zip archive"),
        ("escape", &good().with("../x", "").tar(), r#""../x" leads out of the archive"#),
        ("other", &Sample::new("v2").tar(), "holds iris:v2, not iris:v1"),
        ("no-model", &good().split().0.tar(), "lacks the model m:1"),
        ("no-top-model", &top_level.tar(), "lacks the model top:2"),
    ];
    fixture
        .ask(
            "absent",
            json!({"bentoTag": "iris:v1", "downloadUrl": fixture.file_server.url("absent")}),
        )
        .await;
    for (name, content, words) in cases {
        fixture.ask(
            name,
            json!({"bentoTag": "iris:v1", "downloadUrl": fixture.file_server.put(name, content)}),
        )
        .await;
        fixture.failed(name, "DownloadFailed", &[words]).await;
    }
    // The sandbox's own registry is there, so the guard is all that stands in the way.
    let loopback = format!("http://{}/v2/", fixture.registry());
    fixture.ask("loopback", json!({"bentoTag": "iris:v1", "downloadUrl": loopback})).await;
    fixture.failed("loopback", "DownloadFailed", &["refused", "--allow-hosts"]).await;
    fixture.failed("absent", "DownloadFailed", &["cannot download the bento iris:v1", "404"]).await;

    assert_eq!(fixture.build_pods().await, [Value::Null; 0]);
    let tags = format!("{loopback}yatai-bentos/{}/tags/list", fixture.namespace);
    assert_eq!(http().get(tags).send().await.unwrap().status(), StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn a_passing_fault_clears_by_itself_and_a_model_comes_from_its_own_url() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let (bento, model) = Sample::new("v1").split();
    let models =
        json!([{"tag": "m:1", "downloadUrl": fixture.file_server.put("model", &model.tar())}]);
    fixture.file_server.fail("iris:v1", Some(StatusCode::INTERNAL_SERVER_ERROR));
    fixture.ask_for(&bento, json!({"models": models})).await;
    fixture.waiting("v1", &["cannot download the bento", "500"]).await;
    fixture.file_server.fail("iris:v1", None);
    let image = fixture.built("v1", "NewEnvironment").await;
    assert_eq!(fixture.output_of(&image).await, "1034 numpy code weights");
    assert!(!fixture.get("bento/v1").await.unwrap().to_string().contains("hush"));
}

#[tokio::test]
async fn a_failed_step_is_named_with_the_end_of_its_log() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let broken = Sample::new("v1").running("echo no such package $((6 * 7)); exit 3");
    let request =
        slipway_tests::bento::request("v1", fixture.file_server.offer(&broken)).to_string();
    let waited = fixture.slipway_with_input(&["submit", "-f", "-", "--wait"], &request).await;
    assert!(waited.code == Some(1) && waited.stderr.contains("package 42"), "{waited:?}");
    let request = fixture.failed("v1", "BuildFailed", &["exited with"]).await;
    let uid = request["metadata"]["uid"].as_str().unwrap();
    let kept = fixture.server().logs(uid, &Default::default()).await.unwrap();
    super::assert_has(&kept[0].text, &["no such package 42", "building at STEP"]);
    let events = fixture.kubectl(&["get", "events"]).await.success();
    let told =
        json!([request, events, fixture.server().job_events(uid).await.unwrap()]).to_string();
    assert!(!told.contains("package 42"), "{told}");
    eventually("the pod's phase to be shown", async || {
        let columns = fixture.kubectl(&["get", "bentorequests"]).await.ok()?;
        ensure!(
            columns.contains("IMAGE-BUILDER-POD-PHASE") && columns.contains("Failed"),
            "{columns}"
        );
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_build_that_runs_out_of_memory_says_so_and_runs_again_with_more() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let hungry = Sample::new("v1").running("dd if=/dev/zero of=/dev/null bs=400M count=1");
    let limit = |memory| json!({"imageBuilderContainerResources": {"limits": {"memory": memory}}});
    fixture.ask_for(&hungry, limit("200Mi")).await;
    fixture.failed("v1", "BuildFailed", &["OOMKilled", "imageBuilderContainerResources"]).await;
    fixture.ask_for(&hungry, limit("1Gi")).await;
    fixture.built("v1", "NewEnvironment").await;
}

#[tokio::test]
async fn the_requests_fields_reach_an_unprivileged_pod_that_waits_until_the_timeout() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let toleration = json!({"key": "builds", "operator": "Exists"});
    let fields = json!({
        "imageBuildTimeout": 25_000_000_000_i64,
        "imageBuilderExtraPodSpec": {"nodeSelector": {"pool": "none"}, "tolerations": [toleration]},
        "imageBuilderExtraPodMetadata": {"labels": {"team": "a"}},
    });
    fixture.ask_for(&Sample::new("v1"), fields).await;
    fixture.waiting("v1", &["Unschedulable", "selector"]).await;
    let pod = fixture.build_pods().await.remove(0);
    let (labels, spec) = (&pod["metadata"]["labels"], &pod["spec"]);
    let expected = [("team", "a"), ("yatai.ai/bento-repository", "iris"), ("yatai.ai/bento", "v1")];
    assert!(expected.iter().all(|(name, value)| labels[name] == *value), "{labels}");
    assert_eq!(
        (&spec["tolerations"][0], &spec["activeDeadlineSeconds"]),
        (&toleration, &json!(25))
    );
    let security = &spec["containers"][0]["securityContext"];
    assert!(security["privileged"] == false && security["capabilities"].is_null(), "{security}");
    assert!(spec["automountServiceAccountToken"] == false && !pod.to_string().contains("hush"));

    let request =
        fixture.failed("v1", "Timeout", &["imageBuildTimeout of 25s", "Unschedulable"]).await;
    assert_eq!(condition(&request, "ImageBuilding")["reason"], "Timeout");
    eventually("the pod to go", async || {
        ensure!(fixture.build_pods().await.is_empty());
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_base_image_that_does_not_exist_is_named() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    fixture
        .ask_for(&Sample::new("v1").replacing(DOCKERFILE, "busybox", "busybox:no"), Value::Null)
        .await;
    fixture.waiting("v1", &["the base image busybox:no", "does not have it"]).await;
}
