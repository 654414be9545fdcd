//! When quota comes back, and when it does not.

use futures::future::join_all;
use kube::api::DeleteParams;
use serde_json::json;
use slipway_client::Phase;
use slipway_tests::{Cluster, JobManifest, Kubelet, Private, RawApi, Shape, Signal, soon};
use tokio::net::TcpListener;

use super::{
    GPU, UNTIL_TOLD, apply_queue, cpus, end, gpus, has_events, has_pods, uses, without_node,
};

#[tokio::test]
async fn a_job_that_fails_for_good_frees_its_quota() {
    let cluster = Cluster::shared().await;
    apply_queue(&cluster, json!({"quota": {"pods": 1}})).await;
    let job = JobManifest::workers("doomed", 1, "ExitCode", UNTIL_TOLD).create(&cluster).await;
    job.reaches(Phase::Running).await;
    let next = JobManifest::workers("next", 1, "Never", "true").create(&cluster).await;
    next.says("WaitingForQuota").await;
    end(&cluster, "doomed-worker-0", 1).await;
    next.reaches(Phase::Succeeded).await;
    has_events(&cluster, &job, "created queued admitted running failed").await;
    let status = job.status().await.unwrap();
    assert!(status.completion_time.is_some());
    assert!(status.conditions.iter().all(|it| it.type_ != "Restarting" || it.status != "True"));
    uses(&cluster, "0").await;
}

#[tokio::test]
async fn pods_that_outlive_a_failed_job_stay_charged_unless_its_policy_stops_them() {
    let cluster = Cluster::shared().await;
    apply_queue(&cluster, json!({"quota": {"cpu": "60m"}})).await;
    let create = |policy: &str| {
        cpus(&policy.to_lowercase(), 2).policy("cleanPodPolicy", policy).create(&cluster)
    };
    let jobs = join_all(["None", "Running", "All"].map(create)).await;
    join_all(jobs.iter().map(|job| job.has_active(2))).await;
    uses(&cluster, "60m").await;
    for (job, survivors) in jobs.iter().zip([1, 0, 0]) {
        end(&cluster, &format!("{}-worker-0", job.name), 1).await;
        job.reaches(Phase::Failed).await;
        job.has_active(survivors).await;
    }
    uses(&cluster, "10m").await;
    jobs[0].has_active(1).await;
    end(&cluster, "none-worker-1", 0).await;
    uses(&cluster, "0").await;
}

#[tokio::test]
async fn pods_are_listed_before_a_release_only_if_someone_else_has_written_to_the_job() {
    let (cluster, _services) = without_node().await;
    let (kubelet, api) = (Kubelet::new(&cluster), RawApi(cluster.client.clone()));
    apply_queue(&cluster, json!({"quota": {GPU: 1}})).await;
    let lists = async || api.request_counts().await.unwrap()["LIST pods"];
    // The first job also shows that the services have made the lists with which they start.
    for (name, is_listed) in [("first", None), ("alone", Some(false)), ("edited", Some(true))] {
        let job = gpus(name, 1).create(&cluster).await;
        let pod = format!("{name}-worker-0");
        kubelet.start(&pod).await;
        job.reaches(Phase::Running).await;
        if name == "edited" {
            job.patch(json!({"metadata": {"labels": {"team": "a"}}})).await;
        }
        let before = lists().await;
        kubelet.exit(&pod, 0).await;
        job.reaches(Phase::Succeeded).await;
        uses(&cluster, "0").await;
        let after = lists().await;
        assert!(is_listed.is_none_or(|it| it == (after > before)), "{name}: {before}, {after}");
    }
}

#[tokio::test]
async fn jobs_that_are_deleted_while_training_is_down_give_way_as_soon_as_it_is_back() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let others = join_all(["status", "server", "admission"].map(|it| cluster.serve(it, &[])));
    let (_others, training) = tokio::join!(others, cluster.serve("training", &[]));
    apply_queue(&cluster, json!({"quota": {GPU: 1}})).await;
    gpus("holds", 1).create(&cluster).await.has_pods(&["worker-0"]).await;
    gpus("waits", 1).create(&cluster).await.says("WaitingForQuota").await;
    training.stop(Signal::TERM).await;
    cluster.kubectl(&["delete", "jaxjob,pods", "--all", "--wait=false"]).await.success();

    let next = gpus("next", 1).create(&cluster).await;
    let _training = cluster.serve("training", &[]).await;
    next.has_pods(&["worker-0"]).await;
}

#[tokio::test]
async fn a_job_that_is_deleted_as_it_launches_stops_launching_and_keeps_its_quota_for_late_pods() {
    // The most requests that one job has in flight.
    const IN_FLIGHT: usize = 32;
    let (cluster, _services) = without_node().await;
    // A standby reports the deletion too, and knows nothing of the leader's requests.
    let _standby = cluster.serve("training", &[]).await;
    apply_queue(&cluster, json!({"quota": {GPU: 50}})).await;
    let webhook = delay_pods_of(&cluster, "late").await;
    let late = gpus("late", 50).create(&cluster).await;
    let mut held = Vec::new();
    while held.len() < IN_FLIGHT {
        held.push(soon("a create to reach the webhook", webhook.accept()).await.unwrap());
    }
    cluster.kubectl(&["delete", "jaxjob", "late", "--wait=false"]).await.success();
    let next = gpus("next", 50).create(&cluster).await;

    has_pods(&cluster, IN_FLIGHT).await;
    assert_eq!(next.pods().await.unwrap().len(), 0);
    cluster.pods().delete_collection(&Default::default(), &Default::default()).await.unwrap();
    has_pods(&cluster, 50).await;
    assert_eq!(next.pods().await.unwrap().len(), 50);
    assert_eq!(late.pods().await.unwrap().len(), 0);
}

/// Registers a webhook that never answers, so each of the job's pods is stored only after a timeout.
async fn delay_pods_of(cluster: &Cluster, job: &str) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let label = "training.kubeflow.org/job-name";
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "silent"},
        "webhooks": [{
            "name": "silent.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "failurePolicy": "Ignore", "timeoutSeconds": 10,
            "clientConfig": {"url": format!("https://{}", listener.local_addr().unwrap())},
            "objectSelector": {"matchLabels": {label: job}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        }],
    });
    cluster.apply(&configuration.to_string()).await;
    let labels = format!("--labels={label}={job}");
    let probe = ["run", "probe", "--image=busybox", "--dry-run=server", &labels];
    let probes = async {
        loop {
            cluster.kubectl(&probe).await.success();
        }
    };
    tokio::select! {
        called = soon("the webhook to be called", listener.accept()) => drop(called.unwrap()),
        never = probes => never,
    }
    listener
}

#[tokio::test]
async fn a_job_that_restarts_whole_keeps_its_quota() {
    let (cluster, _services) = without_node().await;
    let kubelet = Kubelet::new(&cluster);
    apply_queue(&cluster, json!({"quota": {GPU: 100}})).await;
    let job =
        gpus("big", 100).annotation("slipway.dev/restart-scope", "job").create(&cluster).await;
    let names = Vec::from_iter((0..100).map(|index| format!("big-worker-{index}")));
    join_all(names.iter().map(|name| kubelet.start(name))).await;
    job.has_active(100).await;
    let grant = |record: slipway_client::JobRecord| record.claim.unwrap().grant.unwrap().number;
    let before = grant(job.reaches(Phase::Running).await);
    let rival = gpus("rival", 1).create(&cluster).await;
    rival.says("WaitingForQuota").await;

    kubelet.exit(&names[0], 137).await;
    join_all(names[1..99].iter().map(|name| kubelet.terminate(name))).await;
    job.has_pods(&["worker-99"]).await;
    kubelet.terminate(&names[99]).await;
    join_all(names.iter().map(|name| kubelet.start(name))).await;
    let record = job.reaches(Phase::Running).await;
    assert_eq!((record.retries, grant(record)), (1, before));
    has_events(&cluster, &rival, "created queued").await;
}

#[tokio::test]
async fn a_victim_that_never_stops_is_named_and_another_is_taken() {
    let (cluster, _services) = without_node().await;
    let kubelet = Kubelet::new(&cluster);
    for (name, value) in [("normal", "--value=1"), ("urgent", "--value=2")] {
        cluster.kubectl(&["create", "priorityclass", name, value]).await.success();
    }
    let ranked =
        |name, class| gpus(name, 1).policy("schedulingPolicy", json!({"priorityClass": class}));
    apply_queue(&cluster, json!({"quota": {GPU: 2}, "preemption": {"withinQueue": true}})).await;
    let stuck = gpus("stuck", 1).create(&cluster).await;
    let other = ranked("other", "normal").create(&cluster).await;
    join_all(["stuck-worker-0", "other-worker-0"].map(|pod| kubelet.start(pod))).await;
    other.reaches(Phase::Running).await;

    let urgent = ranked("urgent", "urgent").create(&cluster).await;
    stuck.reaches(Phase::Queued).await;
    urgent.says("WaitingForPreemption").await;
    kubelet.terminate("other-worker-0").await;
    urgent.has_pods(&["worker-0"]).await;
    assert!(other.says("BlockedByStuckJob").await.contains("/stuck was told to stop"));
    assert!(stuck.says("PodStuck").await.contains("stuck-worker-0"));

    kubelet.terminate("stuck-worker-0").await;
    other.has_pods(&["worker-0"]).await;
    has_events(&cluster, &other, "created queued admitted running preempted admitted").await;

    // With no garbage collector here, the pod of a deleted job never stops either.
    kubelet.start("urgent-worker-0").await;
    urgent.api.delete("urgent", &DeleteParams::default()).await.unwrap();
    assert!(stuck.says("BlockedByStuckJob").await.contains("/urgent was told to stop"));
    kubelet.exit("urgent-worker-0", 0).await;
    stuck.has_pods(&["worker-0"]).await;
}

#[tokio::test]
async fn a_job_whose_pod_its_kubelet_always_rejects_says_so_and_lets_the_next_one_in() {
    let cluster = Cluster::shared().await;
    apply_queue(&cluster, json!({"quota": {"cpu": 1000}, "checkNodes": false})).await;
    let huge = |name| {
        JobManifest::workers(name, 1, "Never", "true").pod("Worker", |pod| {
            pod["containers"][0]["resources"] = json!({"requests": {"cpu": 900}});
        })
    };
    let pinned = huge("pinned").pod("Worker", |pod| pod["nodeName"] = json!("node"));
    let pinned = pinned.create(&cluster).await;
    assert!(pinned.says("PodRejected").await.contains("OutOfcpu"));
    huge("next").create(&cluster).await.says("Unschedulable").await;
    assert_eq!(pinned.reaches(Phase::Queued).await.retries, 0);
}
