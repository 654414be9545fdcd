//! Jobs that cannot start yet say why, and never start in part.

use kube::ResourceExt;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, Kubelet, eventually};

use super::{FOREVER, events_through, without_node};

#[tokio::test]
async fn each_obstacle_is_named_in_plain_words() {
    let cluster = Cluster::shared().await;
    type Obstacle = (&'static str, &'static str, fn(&mut Value));
    let obstacles: [Obstacle; 5] = [
        ("ImagePullFailed", "no-such-image", |pod| {
            pod["containers"][0]["image"] = json!("no-such-image")
        }),
        ("Unschedulable", "Insufficient cpu", |pod| {
            pod["containers"][0]["resources"] = json!({"requests": {"cpu": 9999}});
        }),
        ("ContainerCannotStart", "secret \"key\" not found", |pod| {
            pod["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "key"}}]);
        }),
        ("FailedMount", "secret \"key\" not found", |pod| {
            pod["volumes"] = json!([{"name": "key", "secret": {"secretName": "key"}}]);
            pod["containers"][0]["volumeMounts"] = json!([{"name": "key", "mountPath": "/key"}]);
        }),
        ("CreateRefused", "serviceaccount \"trainer\" not found", |pod| {
            pod["serviceAccountName"] = json!("trainer");
        }),
    ];
    let mut jobs = Vec::new();
    for (reason, _, obstruct) in obstacles {
        let job = JobManifest::workers(&reason.to_lowercase(), 1, "Never", "true");
        jobs.push(job.pod("Worker", obstruct).create(&cluster).await);
    }
    for (job, (reason, words, _)) in jobs.iter().zip(obstacles) {
        job.until(&format!("to say {words}"), |r| r.reason == reason && r.message.contains(words))
            .await;
    }
    cluster.kubectl(&["create", "secret", "generic", "key"]).await.success();
    cluster.kubectl(&["create", "serviceaccount", "trainer"]).await.success();
    for job in &jobs[2..] {
        assert_eq!(job.reaches(Phase::Succeeded).await.retries, 0);
    }
    events_through(&cluster, &jobs[0], "waiting").await;
    let events = cluster.server().job_events(&jobs[0].uid).await.unwrap();
    let [_, wait] = &events[..] else { panic!("{events:#?}") };
    let names_it = wait.data.message.starts_with("Pod imagepullfailed-worker-0 cannot pull");
    assert!(names_it && wait.data.message.ends_with("imagePullSecrets."), "{wait:?}");
}

#[tokio::test]
async fn a_pod_that_the_api_server_refuses_fails_the_job_before_any_other_runs() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::new(Group::KubeDl, Framework::PyTorch, "refused");
    let job = job.role("Master", 1, "Never", FOREVER).role("Worker", 1, "Never", FOREVER).pod(
        "Worker",
        |pod| {
            pod["containers"][0]["volumeMounts"] =
                json!([{"name": "absent", "mountPath": "/data"}]);
        },
    );
    let job = job.create(&cluster).await;
    let complaint = "spec.containers[0].volumeMounts[0].name: Not found";
    assert!(job.reaches(Phase::Failed).await.message.contains(complaint));
    assert!(job.pods().await.unwrap().is_empty());
    assert_eq!(events_through(&cluster, &job, "failed").await, ["created", "failed"]);
    assert!(cluster.server().job(&job.uid).await.unwrap().unwrap().message.contains(complaint));
    eventually("the Kubernetes Event", async || {
        let events = cluster.kubectl(&["events"]).await.ok()?;
        anyhow::ensure!(events.contains("JobFailed") && events.contains(complaint), "{events}");
        Ok(())
    })
    .await;
}

/// Slipway can foresee a plain quota. It learns of a scoped one only from the refusal.
#[tokio::test]
async fn a_quota_with_room_for_three_pods_of_four_runs_none_until_it_is_raised() {
    for scopes in [json!(null), json!(["BestEffort"])] {
        let cluster = Cluster::shared().await;
        let quota = |pods: u32| {
            let spec = json!({"hard": {"pods": pods}, "scopes": scopes});
            json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": spec})
        };
        cluster.apply(&quota(3).to_string()).await;
        cluster
            .kubectl(&["wait", "quota/team", "--for=jsonpath={.status.hard.pods}"])
            .await
            .success();
        let job = JobManifest::workers("four", 4, "Never", "true").create(&cluster).await;
        let message = job.says("QuotaExceeded").await;
        assert!(message.contains("team") && message.contains('3'), "{message}");
        let conditions = job.status().await.unwrap().conditions;
        assert!(conditions.iter().any(|c| c.type_ == "Waiting" && c.message.contains("team")));
        job.has_pods(&[]).await;
        assert!(!cluster.kubectl(&["events"]).await.success().contains("Scheduled"));

        cluster.apply(&quota(4).to_string()).await;
        let record = job.reaches(Phase::Succeeded).await;
        assert_eq!((record.retries, record.attempts.len()), (0, 4));
    }
}

#[tokio::test]
async fn workers_outwait_a_master_that_is_late_and_whose_name_is_later_still() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, "late")
        .role("Master", 1, "Never", "echo hello | nc -l -p $MASTER_PORT; sleep 2")
        .role("Worker", 1, "Never", "nc $MASTER_ADDR $MASTER_PORT </dev/null")
        .pod("Master", |pod| {
            pod["initContainers"] = json!([{"name": "slow", "image": "busybox", "command": ["sleep", "6"]}]);
            pod["containers"][0]["readinessProbe"] =
                json!({"exec": {"command": ["true"]}, "initialDelaySeconds": 3, "periodSeconds": 1});
        });
    let job = job.create(&cluster).await;
    assert_eq!(job.reaches(Phase::Succeeded).await.retries, 0);
    cluster.log_of_succeeded("late-worker-0").await;
}

#[tokio::test]
async fn the_launcher_starts_only_once_every_worker_is_ready() {
    let (cluster, _training) = without_node(&[]).await;
    let kubelet = Kubelet::new(&cluster);
    let job = JobManifest::new(Group::Kubeflow, Framework::Mpi, "mpi");
    let job =
        job.role("Launcher", 1, "Never", "").role("Worker", 2, "Never", "").create(&cluster).await;
    kubelet.start("mpi-worker-0").await;
    kubelet.bind("mpi-worker-1").await;
    kubelet.set_status("mpi-worker-1", json!({"phase": "Running"})).await;
    job.has_active(2).await;
    assert_eq!(job.says("StartOrder").await, "Launcher starts once every Worker pod is up.");
    assert_eq!(job.pods().await.unwrap().len(), 2);

    kubelet
        .set_status("mpi-worker-1", json!({"conditions": [{"type": "Ready", "status": "True"}]}))
        .await;
    let pods = job.has_pods(&["launcher", "worker-0", "worker-1"]).await;
    let config = cluster.get("configmap/mpi-config").await.unwrap();
    let hosts =
        config["data"]["hostfile"].as_str().unwrap().lines().filter_map(|l| l.split(' ').next());
    assert!(hosts.eq(pods[1..].iter().map(ResourceExt::name_any)));

    let launcher = format!("--as=system:serviceaccount:{}:mpi-launcher", cluster.namespace);
    for (pod, answer) in [("pods/mpi-worker-1", "yes"), ("pods/other", "no")] {
        let asked = cluster
            .kubectl(&["auth", "can-i", "create", pod, "--subresource=exec", &launcher])
            .await;
        assert_eq!(asked.stdout.trim(), answer, "{pod}");
    }
}

#[tokio::test]
async fn a_pod_that_an_admission_policy_denies_waits_until_the_policy_goes() {
    let (cluster, _training) = without_node(&[]).await;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let object = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "closed"}, "spec": spec});
    let denial = json!({"expression": "false", "message": "closed for the night"});
    let policy = object(
        "ValidatingAdmissionPolicy",
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [denial]}),
    );
    let binding = object(
        "ValidatingAdmissionPolicyBinding",
        json!({"policyName": "closed", "validationActions": ["Deny"]}),
    );
    cluster.apply(&format!("{policy}\n{binding}")).await;
    eventually("the policy to take effect", async || {
        let dry_run = cluster.kubectl(&["run", "a", "--image=a", "--dry-run=server"]).await.ok();
        anyhow::ensure!(dry_run.is_err());
        Ok(())
    })
    .await;

    let job = JobManifest::workers("night", 1, "Never", "").create(&cluster).await;
    assert!(job.says("CreateRefused").await.contains("closed for the night"));
    cluster.kubectl(&["delete", "validatingadmissionpolicybinding", "closed"]).await.success();
    job.has_pods(&["worker-0"]).await;
}

#[tokio::test]
async fn our_init_container_starts_in_a_pod_that_must_not_run_as_root() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, "plain")
        .role("Master", 1, "Never", FOREVER)
        .role("Worker", 1, "Never", FOREVER)
        .pod("Worker", |pod| pod["securityContext"] = json!({"runAsNonRoot": true}));
    // BusyBox names no user either, so the kubelet's first complaint shows how far the pod got.
    let message = job.create(&cluster).await.says("ContainerCannotStart").await;
    assert!(message.contains("container pytorch:"), "{message}");
}

#[tokio::test]
async fn a_worker_behind_a_master_that_is_never_ready_says_why() {
    let cluster = Cluster::shared().await;
    let probe = json!({"exec": {"command": ["sh", "-c", "echo no data yet; false"]}});
    let job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, "stuck")
        .role("Master", 1, "Never", FOREVER)
        .role("Worker", 1, "Never", FOREVER)
        .pod("Master", |pod| pod["containers"][0]["readinessProbe"] = probe);
    let job = job.create(&cluster).await;
    let names_it = |it: &str| it.contains("stuck-master-0") && it.contains("no data yet");
    job.until("to name the probe", |it| it.reason == "PodNotReady" && names_it(&it.message)).await;
}
