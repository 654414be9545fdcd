//! Submitting a script with its folder, reading the folder back, and running it again.

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use slipway_resources::code;
use slipway_tests::{Cluster, eventually};

use super::Caller;

const JOBS: &str = "pytorchjobs.kubeflow.org";

/// A script that is so many random bytes long.
fn archive(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
    let mut header = tar::Header::new_gnu();
    header.set_size(length as u64);
    header.set_mode(0o644);
    tar.append_data(&mut header, "train.py", &*bytes).unwrap();
    tar.into_inner().unwrap().finish().unwrap()
}

async fn download(caller: &Caller, uid: &str) -> Vec<u8> {
    let request = caller.request(reqwest::Method::GET, &format!("jobs/{uid}/code"));
    let reply = request.send().await.unwrap();
    assert_eq!(reply.headers()["content-type"], "application/gzip");
    reply.bytes().await.unwrap().into()
}

async fn part_count(cluster: &Cluster) -> usize {
    let list = ["get", "configmaps", "-o=name", "-l", code::PART_LABEL];
    cluster.kubectl(&list).await.success().lines().count()
}

#[tokio::test]
async fn a_run_keeps_its_code_for_those_who_may_read_config_maps_and_runs_again_once_deleted() {
    let (cluster, other) = tokio::join!(Cluster::shared(), Cluster::shared());
    let admin = Caller::administrator(&cluster, &cluster.access.url);
    let (verbs, both) = ("get,create,patch,delete", format!("{JOBS},configmaps"));
    let owner = admin.with_role(&cluster, "owner", verbs, &both).await;
    let only_jobs = admin.with_role(&cluster, "only-jobs", verbs, JOBS).await;
    let stranger = admin.with_role(&other, "stranger", verbs, &both).await;
    let run = |archive: &[u8]| {
        json!({
            "namespace": cluster.namespace, "name": "r", "script": "train.py", "image": "busybox",
            "archive": BASE64_STANDARD.encode(archive),
        })
    };

    // It is larger than any other route's body may be.
    let (status, manifests) = owner.post("runs?dryRun=true", &run(&archive(2500 << 10))).await;
    assert_eq!((status, &manifests["job"]["kind"]), (200, &json!("PyTorchJob")), "{manifests}");
    let folder = archive(code::PART_BYTES);
    for (caller, body, refusal) in
        [(&stranger, run(&folder), 403), (&only_jobs, run(&folder), 403), (&owner, run(b"no"), 400)]
    {
        assert_eq!(caller.post("runs", &body).await.0, refusal);
    }
    assert_eq!(part_count(&cluster).await, 0);

    let (status, submitted) = owner.post("runs", &run(&folder)).await;
    assert_eq!((status, part_count(&cluster).await), (201, 2), "{submitted}");
    assert_eq!((owner.post("runs", &run(&folder)).await.0, part_count(&cluster).await), (409, 2));
    let uid = submitted["uid"].as_str().unwrap();
    let at = |route: &str| format!("jobs/{uid}/{route}");
    eventually("the manifest", async || {
        ensure!(owner.get(&at("manifest")).await.0 == 200);
        Ok(())
    })
    .await;
    assert!(download(&owner, uid).await == folder);
    assert!(owner.ok(&format!("jobs/{uid}")).await["submitter"].to_string().contains(":owner"));
    assert_eq!((stranger.get(&at("code")).await.0, only_jobs.get(&at("code")).await.0), (404, 403));
    assert_eq!(only_jobs.ok(&at("rights")).await["rerun"], false);
    assert_eq!(only_jobs.post(&at("rerun"), &Value::Null).await.0, 403);

    // Its name is taken, so the copy gets another.
    let (status, copy) = owner.post(&at("rerun"), &Value::Null).await;
    assert_eq!((status, part_count(&cluster).await), (201, 4), "{copy}");
    assert!(copy["name"].as_str().unwrap().starts_with("r-"));
    eventually("history to have the code", async || {
        let job = cluster.get("pytorchjob/r").await?;
        ensure!(job["status"]["slipway"]["code"] == "Stored", "{job:#}");
        Ok(())
    })
    .await;
    cluster.kubectl(&["delete", JOBS, "--all"]).await.success();
    eventually("the parts to go with their jobs", async || {
        ensure!(part_count(&cluster).await == 0);
        Ok(())
    })
    .await;
    assert!(download(&owner, uid).await == folder);
    let (status, again) = owner.post(&at("rerun"), &Value::Null).await;
    assert_eq!((status, &again["name"], part_count(&cluster).await), (201, &json!("r"), 2));
}
