//! Jobs, pods and other work that Slipway holds but does not run.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, Kubelet, Private, Shape, Signal, eventually, run};

use super::manifests::{NVIDIA, group_member, job, pod, replicated};
use super::{apply_queue, uses};

async fn would_be_gated(cluster: &Cluster, flag: &str, pod: &Value) -> anyhow::Result<bool> {
    let args = ["create", flag, "--dry-run=server", "-o", "json", "-f", "-"];
    let created = run(cluster.command(cluster.access.kubectl(), &args), &pod.to_string()).await;
    Ok(created.ok()?.contains("slipway.dev/admission"))
}

/// Waits until the webhook gates a pod that asks for a GPU.
pub async fn holds_pods(cluster: &Cluster) {
    eventually("the webhook to hold pods", async || {
        ensure!(would_be_gated(cluster, "--v=0", &pod("probe")).await?, "the pod has no gate");
        Ok(())
    })
    .await;
}

/// Waits until the line of `slipway list` for the work with this name has all these words.
pub async fn is_listed(cluster: &Cluster, name: &str, words: &[&str]) {
    eventually(&format!("{name} to be listed as {words:?}"), async || {
        let listed = cluster.slipway(&["list"]).await.ok()?;
        let has = |line: &str, word: &str| {
            line.split_whitespace().any(|it| it.split('.').next() == Some(word))
        };
        ensure!(
            listed.lines().any(|line| has(line, name) && words.iter().all(|it| has(line, it))),
            "{listed}"
        );
        Ok(())
    })
    .await;
}

/// Waits until this many pods that match the selector have no gate and have not finished.
pub async fn has_ungated(cluster: &Cluster, selector: &str, count: usize) -> Vec<String> {
    eventually(&format!("{count} ungated pods with {selector}"), async || {
        let query = kube::api::ListParams::default().labels(selector);
        let pods = cluster.pods().list(&query.fields("status.phase!=Succeeded")).await?.items;
        let ungated =
            pods.into_iter().filter(|pod| pod.spec.iter().all(|it| it.scheduling_gates.is_none()));
        let names = Vec::from_iter(ungated.filter_map(|pod| pod.metadata.name));
        ensure!(names.len() == count, "{names:?}");
        Ok(names)
    })
    .await
}

async fn patch(cluster: &Cluster, what: &str, patch: Value) {
    cluster.kubectl(&["patch", what, "--type=merge", "-p", &patch.to_string()]).await.success();
}

#[tokio::test]
async fn no_manifest_walks_around_a_quota() {
    let cluster = Private::start(Shape::Controllers).await;
    let [listen, certificate] = cluster.sandbox.register_webhook().await.unwrap();
    let services = cluster.serve("all", &[&listen, &certificate, "--lease-seconds=5"]).await;
    let kubelet = Kubelet::new(&cluster);
    let toleration = json!({"key": "gpu", "operator": "Exists"});
    let flavor = json!({"name": "big", "nodeLabels": {"size": "big"}, "tolerations": [toleration], "quota": {NVIDIA: 3}});
    apply_queue(&cluster, json!({"flavors": [flavor]})).await;
    holds_pods(&cluster).await;

    // As written for Kueue. Applying it again does not suspend it.
    let mut first = job("first", 2);
    first["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "theirs".into();
    first["spec"]["suspend"] = true.into();
    cluster.apply(&first.to_string()).await;
    let started = has_ungated(&cluster, "app=first", 2).await;
    cluster.apply(&first.to_string()).await;
    assert_eq!(cluster.get("job/first").await.unwrap()["spec"]["suspend"], false);
    let spec = cluster.get(&format!("pod/{}", started[0])).await.unwrap()["spec"].take();
    assert_eq!(spec["nodeSelector"], json!({"size": "big"}));
    assert_eq!(spec["tolerations"].as_array().unwrap().last(), Some(&toleration));

    // One GPU is left: enough for one replica, and not for a Job or a group of two.
    cluster.apply(&job("second", 2).to_string()).await;
    is_listed(&cluster, "second", &["Job", "Queued"]).await;
    cluster.apply(&group_member("pair", 0, 2).to_string()).await;
    is_listed(&cluster, "pair", &["PodGroup", "Queued"]).await;
    cluster.apply(&replicated("Deployment", "serve", 2).to_string()).await;
    let serving = has_ungated(&cluster, "app=serve", 1).await.remove(0);
    let mut pinned = pod("pinned");
    pinned["spec"]["nodeName"] = Kubelet::NODE.into();
    cluster.apply(&pinned.to_string()).await;
    let mut light = pod("light");
    light["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": 1}});
    cluster.apply(&light.to_string()).await;
    // A pod that is taken from its owner leaves no room for its replacement.
    cluster.kubectl(&["label", "pod", &serving, "app-"]).await.success();
    eventually("the replacement", async || {
        let pods = cluster.kubectl(&["get", "pods", "-l", "app=serve", "-o", "name"]).await.ok()?;
        ensure!(pods.lines().count() == 2, "{pods}");
        Ok(())
    })
    .await;
    is_listed(&cluster, "pinned", &["Pod", "Queued"]).await;
    uses(&cluster, "3").await;
    has_ungated(&cluster, "", 4).await;
    assert_eq!(cluster.get("job/second").await.unwrap()["spec"]["suspend"], true);
    eventually("the Job's own Events to say why it waits", async || {
        let events = cluster.kubectl(&["events", "--for=job/second"]).await.ok()?;
        ensure!(events.contains("WaitingForQuota"), "{events}");
        Ok(())
    })
    .await;

    // A tenant can neither take the gate off, nor pass a pod off as one that Slipway runs.
    let role = ["create", "role", "tenant", "--verb=*", "--resource=pods"];
    cluster.kubectl(&role).await.success();
    cluster
        .kubectl(&["create", "rolebinding", "tenant", "--role=tenant", "--user=tenant"])
        .await
        .success();
    let ungate = json!({"spec": {"schedulingGates": null}}).to_string();
    eventually("the tenant to be refused by the webhook", async || {
        let patched = cluster.kubectl(&["patch", "pod/pinned", "--as=tenant", "-p", &ungate]).await;
        let refusal = patched.ok().expect_err("the gate stays").to_string();
        ensure!(refusal.contains("comes off when the pod has quota"), "{refusal}");
        Ok(())
    })
    .await;
    let mut forged = pod("forged");
    forged["metadata"]["ownerReferences"] = json!([{"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "name": "a", "uid": "a", "controller": true}]);
    for (user, is_gated) in [("--as=tenant", true), ("--v=0", false)] {
        assert_eq!(would_be_gated(&cluster, user, &forged).await.unwrap(), is_gated, "{user}");
    }

    // The user's own suspension holds, and its quota goes to the oldest that waits.
    patch(&cluster, "job/first", json!({"spec": {"suspend": true}})).await;
    for name in has_ungated(&cluster, "app=second", 2).await {
        kubelet.start(&name).await;
        kubelet.exit(&name, 0).await;
    }
    is_listed(&cluster, "first", &["Suspended"]).await;
    is_listed(&cluster, "second", &["Succeeded"]).await;
    cluster.kubectl(&["delete", "pod", &serving]).await.success();
    has_ungated(&cluster, "app=serve", 2).await;
    is_listed(&cluster, "pinned", &["Starting"]).await;

    // With the webhook down a pod starts, and counts.
    services.stop(Signal::KILL).await;
    cluster.apply(&pod("unheld").to_string()).await;
    let _services = cluster.serve("all", &[&listen, &certificate, "--unheld-work=refuse"]).await;
    uses(&cluster, "4").await;
    is_listed(&cluster, "unheld", &["Pod", "Starting"]).await;

    // With no queue nothing waits, and the webhook goes.
    cluster.kubectl(&["delete", "queue", &cluster.namespace]).await.success();
    has_ungated(&cluster, "kueue.x-k8s.io/pod-group-name", 1).await;
    eventually("the webhook to go", async || {
        let left = cluster.get("mutatingwebhookconfigurations").await?["items"].take();
        ensure!(left == json!([]), "{left}");
        Ok(())
    })
    .await;
    assert_eq!(cluster.get("job/first").await.unwrap()["spec"]["suspend"], true);
}
