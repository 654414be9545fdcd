//! Real Ray. It runs only in a sandbox's pods, from an image that turns its outbound calls off.

mod jobs;

use std::pin::pin;

use anyhow::ensure;
use futures::StreamExt;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::manifest;
use slipway_sandbox::Environment;
use slipway_tests::ray::{LiveService, TIMEOUT, has_events};
use slipway_tests::{Cluster, Private, Shape, eventually, eventually_within, example, run};

use super::clients::{Client, Program};
use super::{GROUP, HEAD, first_group};

const IMAGE: &str = "rayproject/ray:2.61.0";
const ADDRESS: &str = "http://greeter-serve-svc:8000/";

/// Returns the example's service. Its code is in place, and so is a pod to send requests from.
pub async fn prepare(cluster: &Cluster) -> Value {
    cluster.provide("ray").await;
    let caller = [
        "run",
        "caller",
        "--image",
        IMAGE,
        "--overrides",
        r#"{"spec": {"terminationGracePeriodSeconds": 0}}"#,
        "--",
        "sleep",
        "100000",
    ];
    cluster.kubectl(&caller).await.success();
    let settings = eventually("the caller", async || {
        in_caller(cluster, "env; cat ~/ray_bootstrap_config.yaml").await
    })
    .await;
    for line in ["RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL=", "TPU_NAME=none", "{}"]
    {
        assert!(settings.lines().any(|it| it == line), "Ray must not start without {line}");
    }
    let mut documents = manifest::read(example("ray-service.yaml").as_bytes()).unwrap();
    cluster.apply(&documents[0].object.to_string()).await;
    documents.remove(1).object
}

async fn in_caller(cluster: &Cluster, script: &str) -> anyhow::Result<String> {
    cluster.kubectl(&["exec", "caller", "--", "sh", "-c", script]).await.ok()
}

pub async fn answers(cluster: &Cluster, expected: &str) {
    eventually_within(TIMEOUT, expected, async || {
        let answer = in_caller(cluster, &format!("timeout 20 wget -qO- {ADDRESS}")).await?;
        ensure!(answer == expected, "{answer}");
        Ok(())
    })
    .await;
}

/// A compute template asks for whole CPUs, and four such pods would not fit a small node.
async fn lower_requests(cluster: &Cluster) {
    let (name, api_version) = (&cluster.namespace, "admissionregistration.k8s.io/v1beta1");
    let patch = "[JSONPatch{op: 'replace', path: '/spec/containers/0/resources/requests', value: {'cpu': '200m', 'memory': '1Gi'}}]";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let policy = json!({
        "apiVersion": api_version, "kind": "MutatingAdmissionPolicy", "metadata": {"name": name},
        "spec": {
            "reinvocationPolicy": "Never",
            "matchConstraints": {
                "resourceRules": [rule],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
            },
            "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
        },
    });
    let binding = json!({"apiVersion": api_version, "kind": "MutatingAdmissionPolicyBinding", "metadata": {"name": name}, "spec": {"policyName": name}});
    cluster.apply(&format!("{policy}\n{binding}")).await;
    let large = r#"{"spec": {"containers": [{"name": "a", "image": "a", "resources": {"limits": {"cpu": "1"}}}]}}"#;
    eventually("the policy", async || {
        let trial =
            ["run", "a", "--image=a", "--overrides", large, "--dry-run=server", "-o", "json"];
        ensure!(cluster.kubectl(&trial).await.ok()?.contains("200m"), "it is not in force");
        Ok(())
    })
    .await;
}

fn request(namespace: &str, config: &str, release: &str) -> Value {
    let pod = |cpus: &str| {
        json!({
            "computeTemplate": "small",
            "rayStartParams": {"num-cpus": cpus, "node-ip-address": "$MY_POD_IP"},
            "environment": {"values": {"RELEASE": release, "PYTHONPATH": "/srv/code"}},
            "volumes": [{"name": "code", "mountPath": "/srv/code", "volumeType": "CONFIGMAP", "source": "greeter-code"}],
        })
    };
    let mut group = pod("2");
    (group["groupName"], group["replicas"], group["maxReplicas"]) =
        ("small".into(), 1.into(), 1.into());
    json!({"namespace": namespace, "service": {
        "name": "greeter", "namespace": namespace, "user": "tester", "version": "2.61.0", "serveConfigV2": config,
        "clusterSpec": {"headGroupSpec": pod("0"), "workerGroupSpec": [group]},
    }})
}

/// The grace periods with which the cluster's head and worker are deleted.
async fn grace_periods(cluster: &Cluster, old: &str) -> [Option<i64>; 2] {
    let own = watcher::Config::default().labels(&format!("ray.io/cluster={old}"));
    let mut changes = pin!(watcher(cluster.pods(), own).default_backoff().touched_objects());
    let (mut periods, mut gone) = ([None; 2], [false; 2]);
    while gone != [true; 2] {
        let change = tokio::time::timeout(TIMEOUT, changes.next()).await;
        let Some(Ok(pod)) = change.expect("the old pods go") else { continue };
        let role = usize::from(pod.labels()["ray.io/node-type"] == "worker");
        match pod.metadata.deletion_grace_period_seconds {
            // The kubelet's own deletion, once the pod has stopped.
            Some(0) => gone[role] = true,
            period => periods[role] = period,
        }
    }
    periods
}

#[tokio::test]
async fn a_service_made_through_grpc_is_changed_and_upgraded_with_no_request_failing() {
    let cluster = Cluster::shared().await;
    let config = prepare(&cluster).await["spec"]["serveConfigV2"].as_str().unwrap().to_owned();
    lower_requests(&cluster).await;
    let (grpc, curl) =
        (Client::new(&cluster, Program::Grpcurl).await, Client::curl(&cluster).await);
    let namespace = &cluster.namespace;
    let template = json!({"name": "small", "namespace": namespace, "cpu": 2, "memory": 4});
    grpc.ok("CreateComputeTemplate", json!({"namespace": namespace, "computeTemplate": template}))
        .await;
    grpc.ok("CreateRayService", request(namespace, &config, "1")).await;
    let service = LiveService::named(&cluster, "greeter");
    let (old, uid) = (service.serves().await, service.uid().await);
    answers(&cluster, "Hello from release 1").await;
    let pods = service.has_pods(&old, 2).await;
    let log = cluster.slipway(&["logs", "greeter", "--replica=head"]).await.success();
    assert!(log.contains("Usage stats collection is disabled"), "{log}");

    let named = json!({"namespace": namespace, "name": "greeter"});
    eventually("the same status over gRPC and REST", async || {
        let status = grpc.ok("GetRayService", named.clone()).await["rayServiceStatus"].take();
        ensure!(status == curl.ok("GetRayService", named.clone()).await["rayServiceStatus"]);
        let deployment = json!({"deploymentName": "Greeter", "status": "HEALTHY"});
        let application =
            json!({"name": "greeter", "status": "RUNNING", "serveDeploymentStatus": [deployment]});
        ensure!(status["serveApplicationStatus"] == json!([application]), "{status}");
        ensure!(
            status["rayClusterName"] == old && status["rayClusterState"] == "ready",
            "{status}"
        );
        ensure!(status["serviceEndpoint"]["serve"] == "8000", "{status}");
        for reason in ["CreatedRayCluster", "UpdatedServeApplications", "CreatedWorkerPod"] {
            ensure!(status["rayServiceEvents"].to_string().contains(reason), "{status}");
        }
        Ok(())
    })
    .await;

    // Two callers, with no retries. Each request leaves one line.
    let caller = format!(
        "while [ ! -e /tmp/stop ]; do echo \"$(timeout 60 wget -qO- {ADDRESS} 2>&1)\"; sleep 0.2; done >>/tmp/answers 2>&1 &"
    );
    in_caller(&cluster, &caller.repeat(2)).await.unwrap();
    let update = async |release| {
        let mut update = request(namespace, &config.replace("Hello", "Welcome"), release);
        update["name"] = "greeter".into();
        grpc.ok("UpdateRayService", update).await;
        let active = service.serves().await;
        answers(&cluster, &format!("Welcome from release {release}")).await;
        active
    };
    assert_eq!(update("1").await, old);
    assert_eq!(service.has_pods(&old, 2).await, pods);
    let (new, periods) = tokio::join!(update("2"), grace_periods(&cluster, &old));
    assert_ne!(new, old);
    // The API gives workers a `preStop` hook.
    assert_eq!(periods, [Some(1), Some(30)]);
    service.has_pods(&old, 0).await;
    let lines = in_caller(&cluster, "touch /tmp/stop; sort /tmp/answers | uniq -c").await.unwrap();
    println!("{lines}");
    let counted = Vec::from_iter(
        lines.lines().map(|line| line.trim().split_once(' ').unwrap_or((line, "")).1),
    );
    assert_eq!(
        counted,
        ["Hello from release 1", "Welcome from release 1", "Welcome from release 2"],
        "{lines}"
    );

    grpc.ok("DeleteRayService", named).await;
    eventually("nothing to be left", async || {
        let kinds =
            "rayservices,rayclusters,pods,services,endpointslices,secrets,roles,rolebindings";
        let left = cluster.kubectl(&["get", kinds, "-o", "name"]).await.ok()?;
        ensure!(left == "pod/caller\n", "{left}");
        Ok(())
    })
    .await;
    has_events(&cluster, &uid, "created running upgrading running upgrading running deleted").await;
}

#[tokio::test]
async fn rays_autoscaler_adds_a_worker_and_removes_it_under_the_default_token() {
    let cluster = Cluster::shared().await;
    let mut file = prepare(&cluster).await;
    let one = file["spec"]["serveConfigV2"].as_str().unwrap().to_owned();
    file["spec"]["serveConfigV2"] = one.replace("num_replicas: 1", "num_replicas: 2").into();
    let spec = &mut file["spec"]["rayClusterConfig"];
    spec["enableInTreeAutoscaling"] = true.into();
    spec["autoscalerOptions"] =
        json!({"idleTimeoutSeconds": 10, "resources": {"requests": {"cpu": "100m"}}});
    let service = LiveService::create(&cluster, file).await;

    // It starts with one worker, and can serve only once the autoscaler has added another.
    let first = service.pending().await;
    assert_eq!(service.serves().await, first);
    let pods = service.has_pods(&first, 3).await;
    assert_eq!(first_group(&cluster, &first).await["replicas"], 2);
    answers(&cluster, "Hello from release 1").await;
    let anonymous =
        in_caller(&cluster, "wget -qO- greeter-head-svc:8265/api/serve/applications/").await;
    assert!(anonymous.unwrap_err().to_string().contains("401"));

    service.set(&[(&format!("{GROUP}/maxReplicas"), json!(10))]).await;
    service
        .until("to get the bound", |it| {
            it.active_service_status.ray_cluster_status.max_worker_replicas == 10
        })
        .await;
    assert_eq!(first_group(&cluster, &first).await["replicas"], 2);
    assert_eq!(service.has_pods(&first, 3).await, pods);

    service
        .set(&[("serveConfigV2", json!(one.replace("num_replicas: 1", "num_replicas: -1")))])
        .await;
    let message = service.says("ServeConfigRejected").await;
    assert!(message.contains("num_replicas"), "{message}");
    answers(&cluster, "Hello from release 1").await;

    service.set(&[("serveConfigV2", json!(one))]).await;
    assert!(service.has_pods(&first, 2).await.iter().all(|pod| pods.contains(pod)));
    assert_eq!(first_group(&cluster, &first).await["replicas"], 1);
    assert_eq!(service.serves().await, first);
    answers(&cluster, "Hello from release 1").await;
}

#[tokio::test]
async fn the_example_answers_again_after_losing_its_worker_and_then_its_head() {
    let cluster = Private::start(Shape::Node).await;
    // The other tests reach Ray through the API server.
    let _all = cluster.serve("all", &["--dashboard-route=direct"]).await;
    prepare(&cluster).await;
    let submit = ["submit", "-f", "-", "--wait", "--timeout=9m"];
    cluster.slipway_with_input(&submit, &example("ray-service.yaml")).await.success();
    let service = LiveService::named(&cluster, "greeter");
    let active = service.serves().await;
    for pod in service.has_pods(&active, 2).await.iter().rev() {
        answers(&cluster, "Hello from release 1").await;
        // Or the pod could be replaced before Ray has missed it.
        cluster.kubectl(&["create", "quota", "none", "--hard=pods=0"]).await.success();
        cluster
            .kubectl(&["wait", "quota/none", "--for=jsonpath={.status.hard.pods}=0"])
            .await
            .success();
        cluster
            .kubectl(&["delete", "pod", pod, "--grace-period=1", "--wait=false"])
            .await
            .success();
        service.reaches(Phase::Degraded).await;
        cluster.kubectl(&["delete", "quota", "none"]).await.success();
        assert_eq!(service.serves().await, active);
    }
    answers(&cluster, "Hello from release 1").await;
    has_events(&cluster, &service.uid().await, "created running degraded running degraded running")
        .await;
}

#[tokio::test]
async fn a_clusters_keys_leave_redis_with_it_and_no_others_do() {
    let cluster = Private::start(Shape::Node).await;
    let _ray = cluster.serve("ray", &["--dashboard-route=direct"]).await;
    let programs = Environment::programs("valkey", &["valkey-server"]).await.unwrap().join("bin");
    let mut server = std::process::Command::new(programs.join("valkey-server"));
    server.args(["--bind", "10.200.0.2", "--requirepass", "a word", "--save", ""]);
    cluster.sandbox.spawn("valkey", &server).unwrap();
    let redis = async |command: &[&str]| {
        let mut client = cluster.access.command_inside(programs.join("valkey-cli"));
        client.args(["-e", "-h", "10.200.0.2", "--no-auth-warning", "-a", "a word"]).args(command);
        run(client, "").await.ok()
    };
    eventually("Redis", async || redis(&["set", "other", "1"]).await).await;
    let keys = async || redis(&["keys", "*"]).await.unwrap();

    let mut file = prepare(&cluster).await;
    file["spec"]["rayClusterDeletionDelaySeconds"] = 1.into();
    let spec = &mut file["spec"]["rayClusterConfig"];
    spec["workerGroupSpecs"] = json!([]);
    spec["headGroupSpec"]["rayStartParams"]["num-cpus"] = "1".into();
    spec["gcsFaultToleranceOptions"] =
        json!({"redisAddress": "10.200.0.2:6379", "redisPassword": {"value": "a word"}});
    let service = LiveService::create(&cluster, file).await;
    let uid = async |name: &str| {
        let object = cluster.get(&format!("raycluster/{name}")).await.unwrap();
        object["metadata"]["uid"].as_str().unwrap().to_owned()
    };
    let old = uid(&service.serves().await).await;
    assert!(keys().await.contains(&old));
    let anonymous = "wget -qO- greeter-head-svc:8265/api/serve/applications/";
    eventually("the dashboard to want its token", async || {
        let answer = format!("{:?}", in_caller(&cluster, anonymous).await);
        ensure!(answer.contains("401"), "{answer}");
        Ok(())
    })
    .await;

    service.set(&[(&format!("{HEAD}/spec/containers/0/env/0/value"), json!("2"))]).await;
    let active = service.serves().await;
    service.has_clusters(&[&active]).await;
    let left = keys().await;
    assert!(!left.contains(&old) && left.contains(&uid(&active).await), "{left}");
    answers(&cluster, "Hello from release 2").await;

    let delete = ["delete", "rayservice/greeter", "--cascade=foreground", "--timeout=8m"];
    cluster.kubectl(&delete).await.success();
    service.has_clusters(&[]).await;
    assert_eq!(keys().await, "other\n");
}
