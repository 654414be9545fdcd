//! What a tenant learns of the queues that cover it, and of no others.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_resources::lifecycle::EventName::{Created, Failed};
use slipway_tests::eventually;

use super::account;
use super::notifications::Endpoints;
use crate::services::rig::{Rig, probe};

#[tokio::test]
async fn a_tenant_with_no_job_sees_its_queue_and_hears_of_its_budget() {
    let (rig, (endpoints, port)) = tokio::join!(Rig::start(), Endpoints::start());
    let cluster = &rig.cluster;
    let namespace = &cluster.namespace;
    let apply = async |kind: &str, name: &str, spec: Value| {
        let metadata = json!({"name": name});
        let object = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec});
        cluster.apply(&object.to_string()).await;
    };
    let url = |path: &str| format!("http://127.0.0.1:{port}/{path}");
    let key = "whsec_".to_owned() + &"A".repeat(32);
    for (name, events) in [("asked", json!(["budget-spent", "failed"])), ("jobs", json!([]))] {
        apply("Notification", name, json!({"url": url(name), "events": events, "signingKey": key}))
            .await;
    }
    // A budget of no hours is spent from the start.
    let budgets = json!([{"resource": "cpu", "hours": 0, "period": "day"}]);
    for (name, covered) in [("another", "kube-public"), ("ours", namespace)] {
        let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": covered}});
        let spec = json!({"namespaces": ["rival"], "namespaceSelector": selector, "quota": {"cpu": 4}, "budgets": budgets});
        apply("Queue", name, spec).await;
    }
    let (admission, _notifier, token) = tokio::join!(
        cluster.serve("admission", &[]),
        cluster.serve("notifier", &["--allow-hosts=127.0.0.1"]),
        account(cluster, "tenant", "list", "jaxjobs.kubeflow.org"),
    );

    endpoints.requests("asked", 1).await;
    rig.store(&rig.job("later", &[Created, Failed])).await;
    let types = async |path| {
        let read = |[.., body]: [String; 4]| {
            let event: Value = body.parse().unwrap();
            json!([event["type"], event["data"]["queue"]])
        };
        Value::from_iter(endpoints.requests(path, 2).await.into_iter().map(read))
    };
    let failed = json!(["dev.slipway.job.failed", null]);
    assert_eq!(types("asked").await, json!([["dev.slipway.queue.budget-spent", "ours"], failed]));
    assert_eq!(types("jobs").await, json!([["dev.slipway.job.created", null], failed]));

    let (_, page) = rig.ask(&token, &format!("queues?namespace={namespace}")).await;
    let [ours] = &page["items"].as_array().unwrap()[..] else { panic!("{page}") };
    assert_eq!([&ours["name"], &ours["resources"][0]["quota"]], ["ours", "4"]);
    assert!(ours["budgets"][0].is_object() && !page.to_string().contains("rival"), "{page}");
    assert_eq!(rig.ask(&token, "queues?namespace=kube-public").await.0, 403);

    eventually("the budget's metric", async || {
        let metrics = probe(&admission, "/metrics").await?.1;
        ensure!(metrics.contains(r#"budget_spent_hours{queue="ours",resource="cpu""#), "{metrics}");
        Ok(())
    })
    .await;
    // This admission has no webhook, as under Compose.
    let doctor = cluster.slipway(&["doctor"]).await.stdout;
    assert!(doctor.contains("the mutating webhook is absent"), "{doctor}");
}
