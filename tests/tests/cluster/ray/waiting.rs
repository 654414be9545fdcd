//! Services whose pods a real kubelet, or a policy, does not let start.

use serde_json::{Value, json};
use slipway_tests::Cluster;
use slipway_tests::ray::{Behaviour, LiveService, manifest};

use crate::builder::PodBan;

/// A service with no workers, whose head has these fields in its spec.
async fn with_head<'a>(cluster: &'a Cluster, name: &str, mut pod: Value) -> LiveService<'a> {
    let mut service = manifest(name, Behaviour::Healthy);
    let config = &mut service["spec"]["rayClusterConfig"];
    config["workerGroupSpecs"] = json!([]);
    pod["containers"][0]["name"] = "ray".into();
    pod["containers"][0]["image"] = "busybox".into();
    config["headGroupSpec"]["template"] = json!({"spec": pod});
    LiveService::create(cluster, service).await
}

async fn says(service: &LiveService<'_>, words: &[&str]) {
    let has_all = |message: &str| words.iter().all(|word| message.contains(word));
    service.until(words[0], |it| it.slipway.iter().any(|it| has_all(&it.message))).await;
}

#[tokio::test]
async fn a_head_says_what_keeps_it_and_one_that_is_always_rejected_is_made_ever_later() {
    let cluster = Cluster::shared().await;
    let node = cluster.get("nodes").await.unwrap()["items"][0]["metadata"]["name"].take();
    let huge = json!({"nodeName": node, "containers": [{"resources": {"requests": {"cpu": 500}}}]});
    let rejected = with_head(&cluster, "rejected", huge).await;
    let volume = json!({
        "volumes": [{"name": "keys", "secret": {"secretName": "absent"}}],
        "containers": [{"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}],
    });
    let unmounted = with_head(&cluster, "unmounted", volume).await;
    let init = json!({
        "initContainers": [{"name": "fetch", "image": "busybox", "command": ["sleep", "900"]}],
        "containers": [{}], "terminationGracePeriodSeconds": 1,
    });
    let fetching = with_head(&cluster, "fetching", init).await;

    says(&rejected, &["2 in a row did not last", "OutOfcpu"]).await;
    says(&unmounted, &["FailedMount", "absent"]).await;
    says(&fetching, &["its init container fetch"]).await;
}

#[tokio::test]
async fn a_head_that_a_policy_denies_is_made_once_the_policy_has_gone() {
    let cluster = Cluster::shared().await;
    let ban = PodBan::impose(&cluster).await;
    let pod = json!({"nodeSelector": {"pool": "none"}, "containers": [{}]});
    let service = with_head(&cluster, "a", pod).await;
    says(&service, &[PodBan::WORDS]).await;
    ban.lift().await;
    says(&service, &["cannot be scheduled"]).await;
}
