//! Whose pod is whose, and links to a log store. The test plays the reconcilers, and no pod runs.

use serde_json::{Value, json};
use slipway_messages::internal::LogTail;
use slipway_messages::rest::Log;
use slipway_resources::bento::{self, origin};
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_resources::workload::{self, Subject};
use slipway_tests::Cluster;

use super::{Caller, each};
use crate::services::rig::{LIFE, Rig};

fn pod(name: &str, mut metadata: Value) -> String {
    metadata["name"] = name.into();
    let spec = json!({"containers": [{"name": "main", "image": "none"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}).to_string()
}

fn owned_by(uid: &str, labels: &Value) -> Value {
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Owner", "name": "o", "uid": uid});
    json!({"labels": labels, "ownerReferences": [owner]})
}

#[tokio::test]
async fn only_a_jobs_own_pods_are_listed_and_each_has_its_link() {
    let rig = Rig::start().await;
    let (cluster, builds) = (&rig.cluster, Cluster::join(rig.cluster.access.clone()).await);
    let flags = [
        &format!("--build-namespace={}", builds.namespace),
        "--log-url-template=https://logs.example/{namespace}/{pod}/{container}?node={node}&to={to}",
    ];
    let port = cluster.sandbox.port().unwrap();
    let server = cluster.sandbox.serve_on(port, "server", &flags).unwrap();
    server.ready().await.unwrap();
    let admin = Caller::administrator(cluster, &server.url);

    // A finished job that still has a pod, beside one of an earlier job of its name.
    let mut job = rig.job("j", &LIFE);
    job.attempts.push(Attempt {
        role: "Master".into(),
        index: 0,
        number: 1,
        pod: "gone".into(),
        container: None,
        node: Some("n1".into()),
        outcome: Outcome::Succeeded,
        exit_code: Some(0),
        reason: String::new(),
        message: String::new(),
        started_at: None,
        finished_at: "2020-01-01T00:00:00Z".parse().unwrap(),
        diagnosis: None,
    });
    let uid = &job.object.uid;
    let [role, gone, container] = ["Master", "gone", "main"].map(String::from);
    let log = Log { role, attempt: 1, pod: gone, container, ..Log::default() };
    rig.publish(&LogTail::new("default", uid, true, log)).await;
    rig.store(&job).await;
    let labels = json!({
        "training.kubeflow.org/operator-name": "pytorchjob-controller",
        "training.kubeflow.org/job-name": "j", "training.kubeflow.org/replica-type": "worker",
    });
    cluster.apply(&pod("own", owned_by(uid, &labels))).await;
    cluster.apply(&pod("earlier", owned_by("earlier", &labels))).await;
    let replicas = admin.ok(&format!("jobs/{uid}/replicas")).await;
    assert_eq!(each(&replicas["items"], "/pod"), ["own"]);
    let store = format!("https://logs.example/{}", cluster.namespace);
    assert!(
        each(&replicas["items"], "/logUrl")[0].starts_with(&format!("{store}/own/main?node=&"))
    );
    let logs = admin.page(&format!("jobs/{uid}/logs"), |all| all.len() == 1).await;
    assert_eq!(
        logs["items"][0]["url"],
        format!("{store}/gone/main?node=n1&to=2020-01-01T00%3A05%3A00Z")
    );

    // A tenant has no right in the build namespace, where other requests have the same name.
    let mut build = rig.job("b", &LIFE[..2]);
    (build.object.api_version, build.object.kind) =
        (bento::API_VERSION.into(), "BentoRequest".into());
    rig.store(&build).await;
    let uid = &build.object.uid;
    let of_request = |uid: &str| {
        let labels =
            json!({bento::label::REQUEST: "b", origin::NAMESPACE_LABEL: cluster.namespace});
        json!({"labels": labels, "annotations": {origin::UID_ANNOTATION: uid}})
    };
    builds
        .apply(&[pod("own", of_request(uid)), pod("other", of_request("other"))].join("\n"))
        .await;
    cluster.apply(&pod("imitation", of_request(uid))).await;
    let tenant = admin.with_role(cluster, "tenant", "get,list", "bentorequests,pods").await;
    let replicas = tenant.ok(&format!("jobs/{uid}/replicas")).await;
    assert_eq!(each(&replicas["items"], "/pod"), ["own"]);
    let reader = admin.with_role(cluster, "reader", "get,list", "bentorequests").await;
    assert_eq!(reader.get(&format!("jobs/{uid}/replicas")).await.0, 403);

    // External work with more pods than its Workload names.
    let mut external = rig.job("o", &LIFE[..2]);
    (external.object.api_version, external.object.kind) = ("example.com/v1".into(), "Owner".into());
    rig.store(&external).await;
    let it = external.object;
    let owner = Subject { api_version: it.api_version, kind: it.kind, name: it.name, uid: it.uid };
    let labels = json!({"app": "o"});
    let names = Vec::from_iter((10..45).map(|number| format!("o-{number}")));
    let mut objects = Vec::from_iter(names.iter().map(|it| pod(it, owned_by(&owner.uid, &labels))));
    objects.push(pod("alike", owned_by("other", &labels)));
    let workload = json!({
        "apiVersion": workload::API_VERSION, "kind": workload::KIND,
        "metadata": {"name": owner.workload_name()},
        "spec": {"owner": owner}, "status": {"slipway": {"podNames": names[..32]}},
    });
    cluster.apply(&format!("{}\n{workload}", objects.join("\n"))).await;
    let replicas = admin.ok(&format!("jobs/{}/replicas", owner.uid)).await;
    assert_eq!(each(&replicas["items"], "/pod"), names);
    let rights = json!({"suspend": false, "delete": false, "rerun": false, "logs": true});
    assert_eq!(admin.ok(&format!("jobs/{}/rights", owner.uid)).await, rights);
}
