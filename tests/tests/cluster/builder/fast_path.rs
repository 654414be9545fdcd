//! What is built when, and that the fast path gives what a full build gives.

use serde_json::{Value, json};
use slipway_tests::Cluster;
use slipway_tests::bento::{DOCKERFILE, Sample};

use super::image::Image;
use super::{BuildFixture, assert_has};

#[tokio::test]
async fn new_code_and_new_models_need_no_pod_and_a_new_requirement_only_its_own_steps() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let (first, twin) = (Sample::new("v1"), Sample::new("twin"));
    tokio::join!(fixture.ask_for(&first, Value::Null), fixture.ask_for(&twin, Value::Null));
    let (first, twin) = tokio::join!(fixture.ended_build("v1"), fixture.ended_build("twin"));
    let mut reasons = [first, twin].map(|it| it["status"]["slipway"]["reason"].to_string());
    reasons.sort();
    assert_eq!(reasons, [r#""FastPath""#, r#""NewEnvironment""#], "two requests share one build");

    let code = fixture.build(&Sample::new("v2").with("src/service.py", " new "), "FastPath").await;
    let own =
        format!("{}/yatai-bentos/{}:yatai.iris.v2@sha256:", fixture.registry(), fixture.namespace);
    assert!(code.starts_with(&own), "{code}");
    let retrained = Sample::new("v3").with("models/m/1/weights", "better");
    let model = fixture.build(&retrained, "FastPath").await;
    assert_eq!(fixture.build_pods().await.len(), 1);
    let outputs = tokio::join!(fixture.output_of(&code), fixture.output_of(&model));
    assert_eq!(outputs, ("1034 numpy new weights".into(), "1034 numpy code better".into()));

    let original = fixture.get("bento/v1").await.unwrap()["spec"].take();
    assert_eq!(
        (&original["context"]["bentomlVersion"], &original["models"]),
        (&json!("1.4.40"), &json!([{"tag": "m:1"}]))
    );
    let original = Image::pull(original["image"].as_str().unwrap()).await.layers;
    let new_layers = async |image: &str| {
        Image::pull(image).await.layers.iter().filter(|layer| !original.contains(layer)).count()
    };
    assert_eq!((new_layers(&code).await, new_layers(&model).await), (1, 2));

    let changed = Sample::new("v4").with("env/python/requirements.txt", "scipy");
    let image = fixture.build(&changed, "NewEnvironment").await;
    assert_eq!(fixture.output_of(&image).await, "1034 scipy code weights");
    assert_has(&fixture.slipway(&["logs", "v4"]).await.success(), &["Using cache"]);
    assert_eq!(new_layers(&image).await, 3, "the step that makes the user is kept");
}

#[tokio::test]
async fn both_ways_give_the_same_image_and_namespaces_share_nothing() {
    let (one, other) = tokio::join!(Cluster::shared(), Cluster::shared());
    let (one, other) = (BuildFixture::new(&one).await, BuildFixture::new(&other).await);
    let bento = Sample::new("v1").running("echo made >left-by-a-step").with("src/é x/.hidden", "");
    let fast = one.build(&bento, "NewEnvironment").await;

    let mut request = slipway_tests::bento::request("v1", other.file_server.offer(&bento));
    request["metadata"]["annotations"] = json!({"slipway.dev/fast-path": "false"});
    other.apply(&request.to_string()).await;
    let full = other.built("v1", "FullBuild").await;
    assert!(!other.slipway(&["logs", "v1"]).await.success().contains("Using cache"));
    Image::pull(&fast).await.assert_same_as(&Image::pull(&full).await).await;
    other.ask("again", other.file_server.offer(&bento)).await;
    other.built("again", "NewEnvironment").await;
}

#[tokio::test]
async fn a_dockerfile_that_copies_everything_first_is_built_in_full_and_says_why() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let older = Sample::new("v1").replacing(DOCKERFILE, "./env/python ./env/python/", ". ./");
    let image = fixture.build(&older, "FullBuild").await;
    assert_eq!(fixture.output_of(&image).await, "1034 numpy code weights");
    let described = fixture.slipway(&["describe", "v1"]).await.success();
    assert_has(&described, &["line 7 (RUN) of the Dockerfile comes after the code is copied"]);
}

/// buildah loses a command's last output now and then. This shell loses all of it.
#[tokio::test]
async fn lost_output_does_not_rule_out_the_fast_path() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let mute_shell = r#"rm /bin/sh && echo '#!/bin/busybox sh' >/bin/sh && \
        echo 'exec /bin/busybox sh "$@" >/dev/null' >>/bin/sh && chmod +x /bin/sh"#;
    fixture.build(&Sample::new("v1").running(mute_shell), "NewEnvironment").await;
}
