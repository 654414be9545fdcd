//! A failed program's last lines: who gets them, and how they are erased.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_tests::{Cluster, JobManifest, eventually};

use super::{account, call, readings};

const JOBS: &str = "jaxjobs.kubeflow.org";

#[tokio::test]
async fn they_need_the_right_to_logs_and_go_when_an_administrator_erases_the_job() {
    let cluster = Cluster::shared().await;
    let (namespace, url, admin) = (&cluster.namespace, &cluster.access.url, &cluster.access.token);
    let reader = account(&cluster, "reader", "get,list,watch", JOBS).await;
    let owner = account(&cluster, "owner", "*", &format!("{JOBS},pods/log")).await;
    let job = JobManifest::workers("leak", 1, "Never", "echo hush-$((6 * 7)); exit 3")
        .policy("backoffLimit", 0)
        .pod("Worker", |pod| {
            pod["containers"][0]["resources"] = json!({"requests": {"cpu": "1m"}})
        });
    let job = job.create(&cluster).await;
    job.reaches(Phase::Failed).await;
    let routes = readings(namespace, &job.uid);
    for (path, quotes) in routes.iter().zip([true, true, true, false, false]) {
        eventually(&format!("{path} to tell the owner"), async || {
            let (_, body) = call(url, &owner, "GET", path).await;
            ensure!(body.contains("Failed") && body.contains("hush-42") == quotes, "{body}");
            Ok(())
        })
        .await;
        let (status, body) = call(url, &reader, "GET", path).await;
        assert!(status == 200 && body.contains("Failed") && !body.contains("hush-42"), "{body}");
    }
    let objects = cluster.kubectl(&["get", "jaxjobs,events", "-o=json"]).await.success();
    assert!(objects.contains("exited with code 3") && !objects.contains("hush-42"), "{objects}");
    // With a server and without one.
    let mut alone = cluster.command(slipway_tests::slipway_binary(), &["describe", "leak"]);
    alone.env_remove("SLIPWAY_URL");
    for described in
        [cluster.slipway(&["describe", "leak"]).await, slipway_tests::run(alone, "").await]
    {
        assert!(described.stdout.contains("| hush-42"), "{described:?}");
    }

    let submitter = ["auth", "whoami", "-o=jsonpath={.status.userInfo.username}"];
    let submitter = cluster.kubectl(&submitter).await.success();
    let described = cluster.slipway(&["describe", "leak"]).await.success();
    assert!(described.contains(&format!("Submitter:     {submitter}\n")), "{described}");

    let record = format!("jobs/{}/record", job.uid);
    assert_eq!(call(url, admin, "DELETE", &record).await.0, 409);
    cluster.slipway(&["delete", "leak"]).await.success();
    let (status, body) = call(url, &owner, "DELETE", &record).await;
    assert!(status == 403 && body.contains("history.slipway.dev"), "{body}");
    let rule = json!({"apiGroups": ["slipway.dev"], "resources": ["history"], "verbs": ["delete"]});
    let patch = json!([{"op": "add", "path": "/rules/-", "value": rule}]).to_string();
    cluster.kubectl(&["patch", "role/owner", "--type=json", "-p", &patch]).await.success();
    eventually("the new right to count", async || {
        cluster.slipway(&["erase", "leak", "--token", &owner]).await.ok()
    })
    .await;

    for path in routes.iter().chain([&format!("jobs/{}/logs", job.uid)]) {
        let (status, body) = call(url, admin, "GET", path).await;
        assert_eq!(status, if path.contains(&job.uid) { 404 } else { 200 }, "{path}");
        assert!(!body.contains(&job.uid), "{body}");
    }
    let read = async |route: &str| {
        let (_, body) = call(url, admin, "GET", &format!("{route}?namespace={namespace}")).await;
        serde_json::from_str::<Value>(&body).unwrap()
    };
    assert_eq!(read("stats").await["total"]["failed"], 1);
    let (_, usage) =
        call(url, admin, "GET", &format!("usage?namespace={namespace}&groupBy=user")).await;
    let row = &usage.parse::<Value>().unwrap()["items"][0];
    assert!(row["hours"].as_f64() > Some(0.0) && row["group"]["user"] == *submitter, "{usage}");
}
