//! From an image back to the job that it came after.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::after::AFTER;
use slipway_tests::bento::{Sample, request};
use slipway_tests::{Cluster, JobManifest, eventually, http};

use super::{BuildFixture, assert_has};

/// Waits until `slipway describe` prints all these words.
pub(super) async fn describes(cluster: &Cluster, what: &str, words: &[&str]) {
    eventually(&format!("the description of {what}"), async || {
        let text = cluster.slipway(&["describe", what]).await.ok()?;
        ensure!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in:\n{text}");
        Ok(())
    })
    .await;
}

pub(super) async fn read(cluster: &Cluster, route: &str) -> anyhow::Result<Value> {
    let request = http().get(format!("{}/api/v1/{route}", cluster.access.url));
    Ok(request.bearer_auth(&cluster.access.token).send().await?.error_for_status()?.json().await?)
}

#[tokio::test]
async fn each_image_leads_back_to_its_own_training_after_all_are_deleted() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let mut manifest = request("iris", fixture.file_server.offer(&Sample::new("v1")));
    manifest["metadata"]["annotations"] = json!({AFTER: "iris"});
    let mut runs = Vec::new();
    for (retry, reason) in [("1", "NewEnvironment"), ("2", "FastPath")] {
        let job = JobManifest::workers("iris", 1, "Never", "true").policy("suspend", true);
        let job = job.create(&cluster).await;
        manifest["metadata"]["annotations"]["slipway.dev/retry"] = retry.into();
        cluster.apply(&manifest.to_string()).await;
        cluster
            .kubectl(&[
                "wait",
                "bentorequest/iris",
                "--for=jsonpath={.status.slipway.phase}=Pending",
                "--timeout=3m",
            ])
            .await
            .success();
        fixture.waiting("iris", &["Waiting for JAXJob iris to succeed."]).await;
        job.patch(json!({"spec": {"runPolicy": {"suspend": false}}})).await;
        job.reaches(Phase::Succeeded).await;
        runs.push((fixture.built("iris", reason).await, job.uid));
        cluster.kubectl(&["delete", "jaxjob", "iris", "--cascade=foreground"]).await.success();
    }
    let build = cluster.get("bentorequest/iris").await.unwrap()["metadata"]["uid"].take();
    let build = build.as_str().unwrap();
    cluster.kubectl(&["delete", "bentorequest", "iris", "--cascade=foreground"]).await.success();

    for (image, job) in &runs {
        let digest = image.split_once('@').unwrap().1;
        let steps = eventually("the image's lineage", async || {
            let lineage = read(&cluster, &format!("lineage?image={digest}")).await?;
            let steps = lineage["steps"].as_array().context("it has no steps")?.clone();
            ensure!(steps.iter().all(|step| step["job"]["deletedAt"].is_string()), "{lineage}");
            Ok(steps)
        })
        .await;
        assert_eq!(Vec::from_iter(steps.iter().map(|it| &it["job"]["uid"])), [build, job]);
        describes(&cluster, digest, &[job, steps[1]["job"]["submitter"].as_str().unwrap()]).await;

        let (repository, _) = image.split_once('/').unwrap().1.split_once(':').unwrap();
        let url = format!("http://{}/v2/{repository}/manifests/{digest}", cluster.registry());
        let stored = http().get(url).header("accept", "application/vnd.oci.image.manifest.v1+json");
        assert_has(&stored.send().await.unwrap().text().await.unwrap(), &[job]);
    }
    let events = cluster.server().job_events(build).await.unwrap();
    let images = Vec::from_iter(events.iter().filter_map(|event| event.data.image.as_ref()));
    assert_eq!(images, [&runs[0].0, &runs[1].0]);
    describes(&cluster, "bento/iris", &[&runs[1].1]).await;
    let digests = Vec::from_iter(runs.iter().map(|(image, _)| image.split_once('@').unwrap().1));
    describes(&cluster, "bentorequest/iris", &digests).await;
}
