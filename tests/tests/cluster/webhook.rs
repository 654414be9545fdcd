//! The validating webhook, as kubectl meets it.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, Output, Private, Shape, Signal, Store, eventually, run};

fn job(name: &str, role: &str, container: Value) -> Value {
    json!({
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": name},
        "spec": {"pytorchReplicaSpecs": {role: {"template": {"spec": {"containers": [container]}}}}},
    })
}

async fn create(cluster: &Cluster, job: &Value, flags: &[&str]) -> Output {
    let args = [&["create", "-f", "-"], flags].concat();
    run(cluster.command(cluster.access.kubectl(), &args), &job.to_string()).await
}

#[tokio::test]
async fn the_webhook_and_the_reconciler_refuse_alike_with_nats_and_postgres_down() {
    let mut cluster = Private::start(Shape::ApiOnly).await;
    cluster.sandbox.stop_store(Store::Nats).await;
    cluster.sandbox.stop_store(Store::Postgres).await;
    let [listen, certificate] = cluster.sandbox.register_webhook().await.unwrap();
    let admission = cluster.sandbox.serve("admission", &[&listen, &certificate]).unwrap();
    eventually("the webhook alone to be ready", async || {
        let check = |path| crate::services::rig::probe(&admission, path);
        let (own, all) = (check("/readyz/webhook").await?, check("/readyz").await?);
        anyhow::ensure!((own.0, all.0) == (200, 503), "{own:?} {all:?}");
        Ok(())
    })
    .await;

    let bad = job(&"a".repeat(60), "Master", json!({"name": "pytorch"}));
    let refusal = eventually("the API server to call the webhook", async || {
        let reply = create(&cluster, &bad, &["--dry-run=server"]).await;
        let refusal = reply.stderr.split_once("denied the request: ");
        Ok(refusal.ok_or_else(|| anyhow::anyhow!("{reply:?}"))?.1.trim().to_owned())
    })
    .await;
    for error in ["metadata.name: is too long", "Master.template.spec.containers[0].image: "] {
        assert!(refusal.contains(error), "{refusal}");
    }

    let typo = job("typo", "Master", json!({"name": "pytorch", "image": "a", "comand": ["b"]}));
    let reply = create(&cluster, &typo, &[]).await;
    assert!(reply.stderr.starts_with("Warning: "), "{reply:?}");
    assert!(reply.stderr.contains(r#"did you mean "command"?"#), "{reply:?}");
    reply.success();

    let manager = r#"{"spec": {"runPolicy": {"managedBy": "kueue.x-k8s.io/multikueue"}}}"#;
    let edit = ["patch", "pytorchjobs.kubeflow.org/typo", "--type=merge", "-p", manager];
    let reply = cluster.kubectl(&edit).await;
    assert!(reply.stderr.contains("spec.runPolicy.managedBy: cannot be changed"), "{reply:?}");

    admission.stop(Signal::KILL).await;
    let _training = cluster.serve("training", &["--kinds=pytorchjobs.kubeflow.org"]).await;
    create(&cluster, &bad, &[]).await.success();
    let record = eventually("the job to fail", async || {
        let mut job = cluster.get(&format!("pytorchjobs.kubeflow.org/{}", "a".repeat(60))).await?;
        ensure!(job["status"]["slipway"]["phase"] == "Failed", "{}", job["status"]);
        Ok(job["status"]["slipway"].take())
    })
    .await;
    assert_eq!(record["message"], refusal);
}

#[tokio::test]
async fn the_longest_name_that_is_admitted_runs() {
    let cluster = Cluster::shared().await;
    let container = json!({"name": "pytorch", "image": "busybox", "command": ["hostname"]});
    let longest = "a".repeat(63 - "-master-0".len());

    let too_long = job(&format!("{longest}a"), "Master", container.clone());
    let reply = create(&cluster, &too_long, &[]).await;
    assert!(reply.stderr.contains("this job's name may have at most 54"), "{reply:?}");

    create(&cluster, &job(&longest, "Master", container), &[]).await.success();
    let pod = format!("{longest}-master-0");
    assert_eq!(cluster.log_of_succeeded(&pod).await.trim(), pod);
    cluster.get(&format!("service/{pod}")).await.unwrap();
}
