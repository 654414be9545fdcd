//! What one object, one node or one missing right can do to the training service.

use anyhow::ensure;
use kube::ResourceExt;
use serde_json::{Value, json};
use slipway_client::{Outcome, Phase};
use slipway_tests::{
    Cluster, JobManifest, Kubelet, Private, RawApi, Shape, Signal, Store, eventually, http,
    slipway_binary,
};

use super::{QUICK_LEASE, outcomes, without_node};

const FLAGS: [&str; 2] = ["--kinds=JAXJob", QUICK_LEASE];

fn path_of(cluster: &Cluster, job: &str) -> String {
    format!("/apis/kubeflow.org/v1/namespaces/{}/jaxjobs/{job}", cluster.namespace)
}

async fn page(url: &str, path: &str) -> anyhow::Result<String> {
    Ok(http().get(format!("{url}{path}")).send().await?.text().await?)
}

async fn shows(url: &str, path: &str, wanted: &str) {
    eventually(&format!("{path} to show {wanted}"), async || {
        let text = page(url, path).await?;
        ensure!(text.contains(wanted), "{text}");
        Ok(())
    })
    .await;
}

/// Waits until the job is set aside, and returns why.
async fn set_aside(cluster: &Cluster, job: &str) -> String {
    let query = r#"-o=jsonpath={.status.conditions[?(@.type=="SetAside")].message}"#;
    eventually(&format!("{job} to be set aside"), async || {
        let message = cluster.kubectl(&["get", "jaxjob", job, query]).await.ok()?;
        ensure!(!message.is_empty(), "it is not");
        Ok(message)
    })
    .await
}

#[tokio::test]
async fn a_job_that_cannot_be_read_says_so_and_goes_on_once_it_is_mended() {
    let (cluster, training) = without_node(&FLAGS).await;
    let (raw, kubelet) = (RawApi(cluster.client.clone()), Kubelet::new(&cluster));
    let job = |name| JobManifest::workers(name, 1, "Never", "canary");
    let grace = |pod: &mut Value| pod["terminationGracePeriodSeconds"] = json!(9_999_999_999_i64);
    let patient = job("patient").pod("Worker", grace).create(&cluster).await;
    let (later, deep) = (job("later").create(&cluster).await, job("deep").create(&cluster).await);
    for (job, pod) in [(&patient, "patient"), (&later, "later"), (&deep, "deep")] {
        kubelet.start(&format!("{pod}-worker-0")).await;
        job.reaches(Phase::Running).await;
    }
    training.stop(Signal::TERM).await;

    let status = format!("{}/status", path_of(&cluster, "later"));
    let record = |record: Value| json!({"status": {"slipway": record}});
    raw.send("PATCH", &status, &record(json!({"version": 99, "novel": 1}))).await.unwrap();
    let written = raw.get(&status).await.unwrap()["status"]["slipway"].take();
    let nested = (0..130).fold(json!(1), |inner, _| json!({"x": inner}));
    let nested = json!({"jaxReplicaSpecs": {"Worker": {"template": {"spec": nested}}}});
    raw.send("PATCH", &path_of(&cluster, "deep"), &json!({"spec": nested})).await.unwrap();
    kubelet.exit("later-worker-0", 0).await;

    let training = cluster.serve("training", &FLAGS).await;
    assert!(
        set_aside(&cluster, "later").await.contains("a later release of Slipway wrote version 99")
    );
    assert!(set_aside(&cluster, "deep").await.ends_with("is nested more than 100 deep"));
    let gauge = r#"slipway_set_aside_objects{kind="jaxjobs.kubeflow.org"}"#;
    shows(&training.url, "/metrics", &format!("{gauge} 2")).await;
    cluster.pods().delete("patient-worker-0", &Default::default()).await.unwrap();
    kubelet.terminate("patient-worker-0").await;
    kubelet.start("patient-worker-0").await;
    kubelet.exit("patient-worker-0", 0).await;
    let ended = patient.reaches(Phase::Succeeded).await;
    assert_eq!(outcomes(&ended), [Outcome::Disrupted, Outcome::Succeeded]);

    assert_eq!(raw.get(&status).await.unwrap()["status"]["slipway"], written);
    let listed = cluster.slipway(&["list", "-A"]).await.success();
    assert_eq!((listed.matches("SetAside").count(), listed.lines().count()), (2, 4), "{listed}");
    raw.send("PATCH", &status, &record(json!({"version": slipway_resources::record::VERSION})))
        .await
        .unwrap();
    eventually("the record to be taken up", async || later.status().await).await;
    assert_eq!(outcomes(&later.reaches(Phase::Succeeded).await), [Outcome::Succeeded]);
    assert!(later.status().await.unwrap().conditions.iter().all(|it| it.type_ != "SetAside"));

    cluster.slipway(&["delete", "deep"]).await.success();
    is_released(&cluster, "deep-worker-0").await;
    shows(&training.url, "/metrics", &format!("{gauge} 0")).await;
}

#[tokio::test]
async fn a_pod_whose_status_kubernetes_cannot_parse_is_still_let_go() {
    let (cluster, training) = without_node(&FLAGS).await;
    let (raw, kubelet) = (RawApi(cluster.client.clone()), Kubelet::new(&cluster));
    let path = |job| format!("/api/v1/namespaces/{}/pods/{job}-worker-0", cluster.namespace);
    for name in ["deleted", "left"] {
        JobManifest::workers(name, 1, "Never", "true").create(&cluster).await;
        kubelet.start(&format!("{name}-worker-0")).await;
        // In UTC it falls in the year 10000.
        let status = json!({"status": {"startTime": "9999-12-31T23:59:59-23:59"}});
        raw.send("PATCH", &format!("{}/status", path(name)), &status).await.unwrap();
    }
    let is_free = async |job| {
        let pod = raw.get(&path(job)).await?;
        ensure!(pod["metadata"]["finalizers"].is_null(), "{}", pod["metadata"]);
        ensure!(pod["status"]["phase"] == "Running", "{}", pod["status"]);
        Ok(())
    };
    cluster.slipway(&["delete", "deleted"]).await.success();
    eventually("the deleted job's pod to be let go", async || is_free("deleted").await).await;

    training.stop(Signal::TERM).await;
    cluster.slipway(&["release-pods"]).await.success();
    is_free("left").await.unwrap();
}

async fn is_released(cluster: &Cluster, pod: &str) {
    eventually(&format!("pod {pod} to be let go"), async || {
        let pod = cluster.pods().get_opt(pod).await?;
        ensure!(pod.is_none_or(|pod| pod.finalizers().is_empty()), "it is held");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_node_that_never_gives_a_log_holds_back_only_that_pod() {
    let (cluster, _training) = without_node(&FLAGS).await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let node = json!({"metadata": {"name": Kubelet::NODE}, "status": {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": silent.local_addr().unwrap().port()}},
    }});
    RawApi(cluster.client.clone()).send("POST", "/api/v1/nodes", &node).await.unwrap();
    // The log of a tenth replica that succeeds is not kept.
    let job = JobManifest::workers("j", 10, "Never", "").create(&cluster).await;
    let kubelet = Kubelet::new(&cluster);
    kubelet.start("j-worker-0").await;
    kubelet.start("j-worker-9").await;

    kubelet.exit("j-worker-0", 0).await;
    let read = slipway_tests::soon("the leader's log to be asked for", silent.accept()).await;
    kubelet.exit("j-worker-9", 0).await;
    job.until("to record both", |record| record.attempts.len() == 2).await;
    is_released(&cluster, "j-worker-9").await;
    assert!(!cluster.pods().get("j-worker-0").await.unwrap().finalizers().is_empty());
    drop((read, silent));
    is_released(&cluster, "j-worker-0").await;
}

#[tokio::test]
async fn a_job_first_reported_by_a_replica_with_no_namespaces_cached_belongs_to_its_namespace() {
    let mut cluster = Private::start(Shape::ApiOnly).await;
    let leader = cluster.serve("training", &FLAGS[..1]).await;
    cluster.sandbox.stop_store(Store::Nats).await;
    let job = JobManifest::workers("j", 1, "Never", "").create(&cluster).await;
    job.has_pods(&["worker-0"]).await;
    leader.stop(Signal::KILL).await;
    cluster.sandbox.start_store(Store::Nats).await.unwrap();
    let _status = cluster.serve("status", &[]).await;

    // With these rights it follows jobs, but never lists the namespaces and never leads.
    let rules = json!([
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get"]},
        {"apiGroups": ["*"], "resources": ["jaxjobs"], "verbs": ["list", "watch"]},
    ]);
    let api = RawApi(cluster.client.clone());
    let lists = async || api.request_counts().await.unwrap()["LIST jaxjobs"];
    let before = lists().await;
    let _standby = cluster.serve_with_rights("training", &FLAGS[..1], rules).await;
    eventually("it to list the jobs", async || {
        ensure!(lists().await > before);
        Ok(())
    })
    .await;

    cluster.kubectl(&["delete", "jaxjob/j"]).await.success();
    let database = sqlx::PgPool::connect(&cluster.access.database_url).await.unwrap();
    let stored: String = eventually("the job in history", async || {
        Ok(sqlx::query_scalar("SELECT namespace_uid FROM jobs").fetch_one(&database).await?)
    })
    .await;
    let namespace = cluster.get(&format!("namespace/{}", cluster.namespace)).await.unwrap();
    assert_eq!(stored, namespace["metadata"]["uid"]);
}

#[tokio::test]
async fn a_right_that_is_missing_makes_a_service_unready_and_a_namespace_that_is_gone_does_not() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let grant = async |watched: &[&str]| {
        let rules = json!([
            {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "create", "update", "patch"]},
            {"apiGroups": ["*"], "resources": watched, "verbs": ["watch"]},
        ]);
        let (api_version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "narrow"}));
        let role = json!({"apiVersion": api_version, "kind": "Role", "metadata": metadata, "rules": rules});
        cluster.apply(&role.to_string()).await;
    };
    let quotas = ["resourcequotas", "limitranges", "resourceclaims", "resourceclaimtemplates"];
    grant(&[&["jaxjobs", "services"][..], &quotas].concat()).await;
    let everywhere = "--resource=namespaces,nodes,queues,priorityclasses,runtimeclasses,\
                      customresourcedefinitions,deployments,*.resource.k8s.io";
    for command in [
        &["create", "rolebinding", "narrow", "--role=narrow", "--user=narrow"][..],
        &["create", "clusterrole", "narrow", "--verb=get,list,watch", everywhere],
        &["create", "clusterrolebinding", "narrow", "--clusterrole=narrow", "--user=narrow"],
    ] {
        cluster.kubectl(command).await.success();
    }
    let file = cluster.kubeconfig_of(|user| user["as"] = "narrow".into());
    let address = format!("127.0.0.1:{}", cluster.sandbox.port().unwrap());
    let served = format!("--namespaces={},gone", cluster.namespace);
    let leases = format!("--lease-namespace={}", cluster.namespace);
    let flags = ["serve", "training", FLAGS[0], &served, &leases, "--listen", &address];
    let mut serve = cluster.command(slipway_binary(), &flags);
    let _training =
        cluster.sandbox.spawn("slipway-training", serve.env("KUBECONFIG", file.path())).unwrap();

    let url = format!("http://{address}");
    shows(&url, "/readyz", "training: cannot watch pods in Kubernetes: pods is forbidden").await;
    shows(&url, "/metrics", r#"slipway_ready{check="training"} 0"#).await;
    let job = JobManifest::workers("j", 1, "Never", "").create(&cluster).await;
    Kubelet::new(&cluster).start("j-worker-0").await;
    grant(&["*"]).await;
    job.reaches(Phase::Running).await;
    shows(&url, "/metrics", r#"slipway_ready{check="training"} 1"#).await;
}
