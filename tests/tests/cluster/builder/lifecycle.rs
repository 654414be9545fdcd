//! Edits, deletions, images that exist, secrets, and what history records of them.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::bento::{DOCKERFILE, Sample, condition};
use slipway_tests::{Cluster, eventually};

use super::image::Image;
use super::{BuildFixture, assert_has, http};

#[tokio::test]
async fn an_existing_image_and_a_hand_written_bento_need_no_build() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let image = format!("{}/busybox:latest", fixture.registry());
    fixture.ask_for(&Sample::new("v1"), json!({"image": image})).await;
    assert!(fixture.built("v1", "Existing").await.starts_with(&format!("{image}@sha256:")));
    assert_eq!(condition(&fixture.ended_build("v1").await, "ImageExists")["message"], image);
    assert_eq!((fixture.file_server.requests(), fixture.build_pods().await.len()), (0, 0));

    let spec = json!({"bentoTag": "mine:1", "image": "mine"});
    let bento = json!({"apiVersion": "resources.yatai.ai/v1alpha1", "kind": "Bento", "metadata": {"name": "mine"}, "spec": spec});
    fixture.apply(&bento.to_string()).await;
    let completed = eventually("the Bento to be ready", async || {
        let bento = fixture.get("bento/mine").await?;
        ensure!(bento["status"]["ready"] == true);
        Ok(bento)
    })
    .await;
    assert_eq!(completed["spec"], json!({"tag": "mine:1", "bentoTag": "mine:1", "image": "mine"}));
    fixture.ask("mine", json!({"bentoTag": "mine:1", "image": image})).await;
    fixture.waiting("mine", &["is not this request's"]).await;
    fixture
        .kubectl(&["delete", "bentorequest", "mine", "v1", "--cascade=foreground"])
        .await
        .success();
    eventually("the generated Bento alone to go", async || {
        let left = fixture.get("bentoes").await?;
        ensure!(left["items"] == json!([completed]), "{left}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn edits_deletions_and_force_are_acted_on_and_reach_history() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let bento = Sample::new("v1").running("cat /proc/sys/kernel/random/uuid >/installed");
    fixture.ask_for(&bento, json!({"serviceName": "old"})).await;
    let first = fixture.built("v1", "NewEnvironment").await;

    fixture.kubectl(&["delete", "bento", "v1"]).await.success();
    let again = eventually("the Bento to come back", async || fixture.get("bento/v1").await).await;
    assert_eq!(again["spec"]["image"], first);

    fixture.ask_for(&bento, Value::Null).await;
    assert_eq!(fixture.built("v1", "Existing").await, first);
    assert_eq!(fixture.get("bento/v1").await.unwrap()["spec"]["serviceName"], Value::Null);

    let moved = fixture.file_server.put("moved", &bento.with("src/service.py", " fixed ").tar());
    fixture.ask("v1", json!({"bentoTag": "iris:v1", "downloadUrl": moved})).await;
    let fixed = fixture.output_of(&fixture.built("v1", "FastPath").await).await;
    let status = async || fixture.ended_build("v1").await["status"].take();
    let (before, downloads) = (status().await, fixture.file_server.requests());
    for erased in [r#"{"status": {"slipway": null}}"#, r#"{"status": null}"#] {
        let patch = ["patch", "bentorequest/v1", "--subresource=status", "--type=merge", "-p"];
        fixture.kubectl(&[&patch[..], &[erased]].concat()).await.success();
        assert_eq!((status().await, fixture.file_server.requests()), (before.clone(), downloads));
    }
    fixture.annotate("v1", &["yatai.ai/force-build-image=true"]).await;
    let forced = fixture.output_of(&fixture.built("v1", "NewEnvironment").await).await;
    assert!(fixed != forced && [&fixed, &forced].iter().all(|it| it.ends_with("fixed weights")));
    assert_has(&fixture.slipway(&["list"]).await.success(), &["BentoRequest", "Succeeded"]);

    let uid = fixture.ended_build("v1").await["metadata"]["uid"].take();
    fixture.kubectl(&["delete", "bentorequest", "v1"]).await.success();
    let history = async |part: &str| {
        let url = format!("{}/api/v1/jobs/{}/{part}", fixture.access.url, uid.as_str().unwrap());
        http()
            .get(url)
            .bearer_auth(&fixture.access.token)
            .send()
            .await?
            .error_for_status()?
            .text()
            .await
    };
    let expected = format!("created {}deleted ", "running succeeded ".repeat(4));
    eventually("history to have every run", async || {
        let events: Value = serde_json::from_str(&history("events").await?)?;
        let types =
            events["items"].as_array().unwrap().iter().map(|it| it["type"].as_str().unwrap());
        let names = String::from_iter(types.map(|it| it.replace("dev.slipway.job.", "") + " "));
        ensure!(names == expected, "{names}");
        Ok(())
    })
    .await;
    let manifest = history("manifest").await.unwrap();
    assert!(manifest.contains("/moved") && !manifest.contains("hush"), "{manifest}");
    assert_has(&fixture.slipway(&["history"]).await.success(), &["v1", "Succeeded"]);
}

#[tokio::test]
async fn a_rebuild_replaces_the_bentos_spec_whoever_wrote_it_and_keeps_its_metadata() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let spec =
        json!({"bentoTag": "a:1", "image": format!("{}/busybox:latest", fixture.registry())});
    let mut first = spec.clone();
    first["context"] = json!({"bentomlVersion": "1"});
    let foreign = json!({
        "metadata": {"labels": {"team": "a"}},
        "spec": {"serviceName": "old", "manifest": {"livezEndpoint": "/up"}},
    });
    let untracked = json!({"metadata": {"managedFields": [{}]}});
    for (name, patches) in [("tracked", vec![&foreign]), ("untracked", vec![&foreign, &untracked])]
    {
        fixture.ask(name, first.clone()).await;
        let image = fixture.built(name, "Existing").await;
        for round in 0..2 {
            for patch in &patches {
                let command =
                    ["patch", "bento", name, "--type=merge", "--field-manager=manager", "-p"];
                fixture.kubectl(&[&command[..], &[&patch.to_string()]].concat()).await.success();
            }
            let before = fixture.get(&format!("bento/{name}")).await.unwrap();
            let runners = json!([{"name": format!("r{round}")}]);
            let mut edited = spec.clone();
            edited["runners"] = runners.clone();
            fixture.ask(name, edited).await;
            fixture.built(name, "Existing").await;
            let after = fixture.get(&format!("bento/{name}")).await.unwrap();
            assert_eq!(after["spec"], json!({"tag": "a:1", "image": image, "runners": runners}));
            for kept in
                ["/metadata/uid", "/metadata/labels", "/metadata/ownerReferences", "/status"]
            {
                assert_eq!(after.pointer(kept).unwrap(), before.pointer(kept).unwrap(), "{kept}");
            }
        }
    }
}

#[tokio::test]
async fn arguments_and_secrets_reach_the_steps_and_a_secret_stays_out_of_the_image() {
    const PASSWORD: &str = "open-sesame";
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let package = async |headers: axum::http::HeaderMap| {
        let is_known =
            headers.get("authorization").is_some_and(|it| it == "Basic bWU6b3Blbi1zZXNhbWU=");
        is_known.then_some("private-").ok_or(reqwest::StatusCode::UNAUTHORIZED)
    };
    let index = slipway_tests::bento::serve_inside(&fixture, axum::Router::new().fallback(package));
    let install = format!(
        "--mount=type=secret,id=WORD wget -qO /installed http://me:$(cat /run/secrets/WORD)@{index}/ \
         && echo \"$FLAVOUR\" >>/installed"
    );
    let bento = Sample::new("v1").running(&install).replacing(
        DOCKERFILE,
        "WORKDIR",
        "ARG FLAVOUR\nWORKDIR",
    );
    let variable =
        json!({"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "index", "key": "word"}}});
    let fields =
        json!({"imageBuilderExtraContainerEnv": [variable], "buildArgs": ["FLAVOUR=a'b; $c"]});
    fixture.ask_for(&bento, fields).await;
    fixture.waiting("v1", &["the Secret index does not exist"]).await;
    fixture.put_secret("index", json!({"word": PASSWORD})).await;
    let name = fixture.built("v1", "NewEnvironment").await;
    assert_eq!(fixture.output_of(&name).await, "1034 private-a'b; $c code weights");

    let image = Image::pull(&name).await;
    let mut texts =
        vec![image.config.to_string(), fixture.slipway(&["logs", "v1"]).await.success()];
    texts.push(fixture.get("pods,events,bentorequests,bentoes").await.unwrap().to_string());
    for layer in &image.layers {
        texts.push(String::from_utf8_lossy(&image.tar(layer).await).into_owned());
    }
    assert!(texts.iter().all(|text| !text.is_empty() && !text.contains(PASSWORD)));
}
