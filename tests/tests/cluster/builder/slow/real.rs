//! Bentos made by BentoML itself, whose images must answer a prediction.

use std::process::Command;

use anyhow::Context;
use serde_json::json;
use slipway_sandbox::Environment;
use slipway_tests::bento::{BentoMl, TIMEOUT};
use slipway_tests::{
    Cluster, Private, Shape, eventually, eventually_within, example, run, unique_name,
};

use crate::builder::BuildFixture;
use crate::builder::image::Image;
use crate::builder::lineage::{describes, read};

const S3: &str = "http://10.200.0.2:8333";

async fn curl(cluster: &Cluster, arguments: &[&str]) -> anyhow::Result<String> {
    let mut curl = cluster.access.command_inside("curl");
    curl.args(["--silent", "--show-error", "--fail-with-body", "--noproxy", "*"]).args(arguments);
    run(curl, "").await.ok()
}

/// Starts the image as yatai-deployment does, and asks it for one flower of each species.
async fn assert_predicts(cluster: &Cluster, image: &str) {
    let name = unique_name();
    let container = json!({
        "name": "main",
        "image": image,
        "command": ["sh", "-c", "./env/docker/entrypoint.sh"],
        "env": [{"name": "BENTOML_DO_NOT_TRACK", "value": "True"}],
        "securityContext": {"runAsUser": 1034, "runAsNonRoot": true},
    });
    let spec = json!({"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0});
    cluster
        .apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
                .to_string(),
        )
        .await;
    let flowers =
        json!({"flowers": [[5.1, 3.5, 1.4, 0.2], [5.7, 2.8, 4.1, 1.3], [7.7, 3.0, 6.1, 2.3]]});
    let answer = eventually_within(TIMEOUT, "a prediction", async || {
        let status = cluster.get(&format!("pod/{name}")).await?["status"].take();
        assert_ne!(status["phase"], "Failed", "{}", cluster.kubectl(&["logs", &name]).await.stdout);
        let url =
            format!("http://{}:3000/predict", status["podIP"].as_str().context("no address")?);
        curl(
            cluster,
            &["--header", "content-type: application/json", "--data", &flowers.to_string(), &url],
        )
        .await
    })
    .await;
    assert_eq!(answer.replace(' ', ""), "[0,1,2]");
    cluster.kubectl(&["delete", "pod", &name]).await.success();
}

#[tokio::test]
async fn a_current_bento_serves_from_http_and_from_s3_in_every_format_and_both_ways() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    cluster.serve("builder", &[]).await;
    let files = ["iris.bento", "iris.tar", "iris.gz", "iris.bz2", "iris.zip"];
    BentoMl::current(&cluster).await.export(&cluster, &fixture.file_server, 0, &files).await;
    let spec = |file| json!({"bentoTag": "iris:v1", "downloadUrl": fixture.file_server.url(file)});
    fixture.ask("iris", spec(files[0])).await;
    let image = fixture.built("iris", "NewEnvironment").await;
    assert_predicts(&cluster, &image).await;
    for file in &files[1..4] {
        fixture.ask(file, spec(file)).await;
        assert_eq!(fixture.built(file, "Existing").await, image, "{file} holds the same files");
    }

    let weed = Environment::programs("seaweedfs", &["seaweedfs"]).await.unwrap().join("bin/weed");
    let keys = json!([{"accessKey": "id", "secretKey": "word"}]);
    let users = json!({"identities": [{"name": "a", "credentials": keys, "actions": ["Admin", "Read", "Write"]}]});
    std::fs::write(fixture.file_server.path("s3.json"), users.to_string()).unwrap();
    let mut server = Command::new(weed);
    server.args(["server", "-dir=.", "-ip=10.200.0.2", "-s3", "-s3.config=s3.json"]);
    server
        .args(["-master.volumeSizeLimitMB=16", "-volume.max=20"])
        .current_dir(fixture.file_server.path(""));
    cluster.sandbox.spawn("seaweedfs", &server).unwrap();
    let (object, zip) = (format!("{S3}/bentos/team/iris"), fixture.file_server.path("iris.zip"));
    let put = [
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "--user",
        "id:word",
        "--request",
        "PUT",
        "--header",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ];
    eventually("a bucket", async || {
        curl(&cluster, &[&put[..], &[&format!("{S3}/bentos")]].concat()).await
    })
    .await;
    let upload = [&put[..], &["--upload-file", zip.to_str().unwrap(), &object]].concat();
    eventually("the upload", async || curl(&cluster, &upload).await).await;

    let secret = |word| json!({"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": word, "AWS_ENDPOINT_URL": S3});
    fixture.put_secret("s3", secret("wrong")).await;
    let from_s3 = json!({
        "bentoTag": "iris:v1",
        "downloadUrl": "s3://bentos/team/iris",
        "downloaderContainerEnvFrom": [{"secretRef": {"name": "s3"}}],
        "image": format!("{}/from-s3:1", fixture.registry()),
    });
    fixture.ask("s3", from_s3).await;
    fixture.waiting("s3", &["s3://bentos/team/iris", "403"]).await;
    fixture.put_secret("s3", secret("word")).await;
    fixture.annotate("s3", &["slipway.dev/retry=1"]).await;
    assert_predicts(&cluster, &fixture.built("s3", "FastPath").await).await;

    fixture.annotate("iris", &["slipway.dev/fast-path=false"]).await;
    let full = fixture.built("iris", "FullBuild").await;
    Image::pull(&image).await.assert_same_as(&Image::pull(&full).await).await;
}

#[tokio::test]
async fn a_bento_with_runners_serves() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    BentoMl::with_runners(&cluster)
        .await
        .export(&cluster, &fixture.file_server, 0, &["iris.bento"])
        .await;
    fixture
        .ask(
            "iris",
            json!({"bentoTag": "iris:v1", "downloadUrl": fixture.file_server.url("iris.bento")}),
        )
        .await;
    assert_predicts(&cluster, &fixture.built("iris", "NewEnvironment").await).await;
    let spec = fixture.get("bento/iris").await.unwrap()["spec"].take();
    assert_eq!(spec["context"]["bentomlVersion"], "1.1.11");
    let runner = json!({"name": "iris", "runnableType": "SklearnRunnable", "modelTags": [spec["models"][0]["tag"]]});
    assert_eq!(spec["runners"], json!([runner]));
}

#[tokio::test]
async fn the_example_goes_from_training_to_a_prediction() {
    let cluster = Cluster::shared().await;
    cluster.provide("bentoml").await;
    for file in ["bento-train.yaml", "bento-request.yaml"] {
        let submitted = cluster
            .slipway_with_input(&["submit", "-f", "-", "--wait", "--timeout=15m"], &example(file))
            .await;
        assert_eq!(submitted.code, Some(0), "{submitted:?}");
    }
    assert_predicts(&cluster, &cluster.built("iris", "NewEnvironment").await).await;
}

#[tokio::test]
async fn one_file_trains_builds_and_serves_and_leaves_its_lineage() {
    let cluster = Cluster::shared().await;
    cluster.provide("bentoml").await;
    let file =
        example("train-to-serve.yaml").replace("/default:", &format!("/{}:", cluster.namespace));
    let submitted =
        cluster.slipway_with_input(&["submit", "-f", "-", "--wait", "--timeout=20m"], &file).await;
    assert_eq!(submitted.code, Some(0), "{submitted:?}");
    let flowers = "--post-data=[[5.1,3.5,1.4,0.2],[5.7,2.8,4.1,1.3],[7.7,3.0,6.1,2.3]]";
    let ask =
        format!("until wget -qO- '{flowers}' species-serve-svc:8000 2>/dev/null; do sleep 1; done");
    cluster
        .kubectl(&["run", "ask", "--restart=Never", "--image=busybox", "--", "sh", "-c", &ask])
        .await
        .success();
    assert_eq!(cluster.log_of_succeeded("ask").await.replace(' ', ""), "[0,1,2]");

    let image = cluster.built("build-species", "NewEnvironment").await;
    let digest = image.split_once('@').unwrap().1;
    let mut uids = Vec::new();
    for object in [
        "rayservice/species",
        "bentorequest/build-species",
        "pytorchjobs.kubeflow.org/train-species",
    ] {
        uids.push(
            cluster.get(object).await.unwrap()["metadata"]["uid"].as_str().unwrap().to_owned(),
        );
        cluster.kubectl(&["delete", object]).await.success();
    }
    for what in ["rayservice/species", "bento/build-species", digest] {
        describes(&cluster, what, &[digest, &uids[2]]).await;
    }
    let lineage = read(&cluster, &format!("jobs/{}/lineage", uids[0])).await.unwrap();
    let steps = lineage["steps"].as_array().unwrap();
    assert_eq!(Vec::from_iter(steps.iter().filter_map(|it| it["job"]["uid"].as_str())), uids);
    assert!(steps[0]["job"]["details"]["image"].as_str().unwrap().ends_with(digest), "{lineage}");
}
