//! TrainJobs on a real node, with programs that need no framework.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_tests::{Cluster, JobManifest, Private, Shape, eventually};

use super::{FOREVER, events_through, without_node};

fn runtime(script: &str) -> String {
    let container = json!({"name": "node", "image": "busybox", "command": ["sh", "-c", script]});
    let pod = json!({"spec": {"containers": [container], "terminationGracePeriodSeconds": 1}});
    let metadata = json!({"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}});
    let template = json!({"metadata": metadata, "spec": {"backoffLimit": 1, "template": pod}});
    let set = json!({"spec": {"replicatedJobs": [{"name": "node", "template": template}]}});
    let runtime = json!({
        "apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainingRuntime",
        "metadata": {"name": "mine"}, "spec": {"mlPolicy": {"torch": {}}, "template": set},
    });
    runtime.to_string()
}

fn of_own_runtime(name: &str) -> JobManifest {
    let mut job = JobManifest::train_job(name, 1, "");
    job.json["spec"] = json!({"runtimeRef": {"kind": "TrainingRuntime", "name": "mine"}});
    job
}

async fn conditions(cluster: &Cluster, job: &str) -> Vec<Value> {
    let job = cluster.get(&format!("trainjob/{job}")).await.unwrap();
    let all = job["status"]["conditions"].as_array().into_iter().flatten();
    all.map(|it| json!([it["type"], it["reason"]])).collect()
}

#[tokio::test]
async fn ranks_find_each_other_and_every_command_knows_the_job() {
    let cluster = Cluster::shared().await;
    let script = "until nslookup $PET_MASTER_ADDR.$NS.svc.cluster.local >/dev/null; do sleep 1; done; \
                  echo rank $PET_NODE_RANK of $PET_NNODES";
    let job = JobManifest::train_job("sum", 2, &script.replace("$NS", &cluster.namespace));
    let submit = ["submit", "--wait", "-f", "-"];
    let said = cluster.slipway_with_input(&submit, &job.json.to_string()).await.success();
    assert!(said.ends_with("trainjob.trainer.kubeflow.org/sum succeeded\n"), "{said}");
    assert_eq!(conditions(&cluster, "sum").await, [json!(["Complete", "AllJobsCompleted"])]);
    let logs = cluster.slipway(&["logs", "sum"]).await.success();
    assert_eq!(logs, "[node-0] rank 0 of 2\n[node-1] rank 1 of 2\n");
    assert!(cluster.slipway(&["list"]).await.success().contains("TrainJob"));

    eventually("history to have the job", async || {
        ensure!(cluster.slipway(&["events", "sum"]).await.ok()?.contains("succeeded"));
        Ok(())
    })
    .await;
    cluster.slipway(&["delete", "sum", "--cascade=foreground"]).await.success();
    cluster.slipway(&["rerun", "sum", "--wait"]).await.success();
}

#[tokio::test]
async fn a_job_keeps_its_runtime_and_fails_with_its_programs_last_words() {
    let cluster = Cluster::shared().await;
    cluster
        .apply(&runtime(&format!("[ $SLIPWAY_ATTEMPT = 1 ] && {FOREVER}; echo first; exit 3")))
        .await;
    let job = of_own_runtime("kept").create(&cluster).await;
    job.reaches(Phase::Running).await;
    cluster.slipway(&["suspend", "kept"]).await.success();
    job.has_pods(&[]).await;
    assert_eq!(conditions(&cluster, "kept").await, [json!(["Suspended", "Suspended"])]);

    cluster.kubectl(&["delete", "trainingruntime", "mine"]).await.success();
    let pod = json!({"spec": {"tolerations": [{"key": "late", "operator": "Exists"}]}});
    let jobs = json!([{"name": "node", "template": {"spec": {"template": pod}}}]);
    let patch = json!({"manager": "a.io/a", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}});
    job.patch(json!({"spec": {"suspend": false, "runtimePatches": [patch]}})).await;
    assert_eq!(job.reaches(Phase::Failed).await.retries, 1);
    assert_eq!(conditions(&cluster, "kept").await, [json!(["Failed", "FailedJobs"])]);
    assert_eq!(
        cluster.get("pod/kept-node-0-0").await.unwrap()["spec"]["tolerations"][0]["key"],
        "late"
    );
    let events = events_through(&cluster, &job, "failed").await;
    assert_eq!(events[..4], ["created", "running", "suspended", "resumed"]);
    let described = cluster.slipway(&["describe", "kept"]).await.success();
    assert!(described.contains("first") && described.contains("code 3"), "{described}");
}

#[tokio::test]
async fn with_no_webhook_a_job_waits_for_its_runtime_and_says_so_where_the_sdk_looks() {
    let (cluster, _training) = without_node(&[]).await;
    let job = of_own_runtime("early").create(&cluster).await;
    assert!(job.says("RuntimeNotFound").await.contains("no TrainingRuntime mine"));
    eventually("an Event with a first timestamp", async || {
        let events = cluster.get("events").await?;
        let mut events = events["items"].as_array().into_iter().flatten();
        ensure!(
            events.any(|it| it["reason"] == "RuntimeNotFound" && it["firstTimestamp"].is_string())
        );
        Ok(())
    })
    .await;
    assert_eq!(conditions(&cluster, "early").await, [Value::Null; 0]);
    cluster.apply(&runtime("true")).await;
    job.has_pods(&["node-0-0"]).await;

    let dataset = json!({"dataset": {"storageUri": "hf://a/b"}});
    let bad = of_own_runtime("bad").spec("initializer", dataset).create(&cluster).await;
    assert!(bad.reaches(Phase::Failed).await.message.contains("has no dataset-initializer job"));
}

#[tokio::test]
async fn the_webhook_checks_a_job_with_its_runtime_unless_that_comes_in_the_same_file() {
    let cluster = Cluster::shared().await;
    let submit =
        async |input: &str| cluster.slipway_with_input(&["submit", "-f", "-"], input).await;
    let job = of_own_runtime("job").json.to_string();
    let refused = submit(&job).await;
    assert!(
        refused.stderr.contains("spec.runtimeRef: there is no TrainingRuntime mine"),
        "{refused:?}"
    );
    submit(&format!("{job}\n---\n{}", runtime("true"))).await.success();

    let dataset = json!({"dataset": {"storageUri": "hf://a/b"}});
    let refused =
        submit(&of_own_runtime("bad").spec("initializer", dataset).json.to_string()).await;
    assert!(refused.stderr.contains("has no dataset-initializer job"), "{refused:?}");
}

/// Plays Kubeflow Trainer and JobSet, which leave a suspended job with a claim and a snapshot.
#[tokio::test]
async fn a_suspended_job_of_kubeflow_trainer_keeps_its_claim_and_its_runtime() {
    let cluster = Private::start(Shape::Controllers).await;
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1alpha2", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "jobsets.jobset.x-k8s.io"},
        "spec": {"group": "jobset.x-k8s.io", "scope": "Namespaced", "names": {"kind": "JobSet", "plural": "jobsets"}, "versions": [version]},
    });
    cluster.apply(&crd.to_string()).await;
    cluster
        .kubectl(&["wait", "--for=condition=Established", "crd/jobsets.jobset.x-k8s.io"])
        .await
        .success();
    let job = of_own_runtime("held").spec("suspend", true.into()).create(&cluster).await;
    let status = json!({"status": {"jobsStatus": [{"name": "node", "suspended": 1}]}}).to_string();
    cluster
        .kubectl(&["patch", "trainjob/held", "--subresource=status", "--type=merge", "-p", &status])
        .await
        .success();

    let create =
        async |owner: &str, api_version: &str, kind: &str, name: &str, mut object: Value| {
            let owner = cluster.get(owner).await.unwrap();
            let reference = json!({
                "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": "held",
                "uid": owner["metadata"]["uid"], "controller": true,
            });
            (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
            object["metadata"] = json!({"name": name, "ownerReferences": [reference]});
            cluster.apply(&object.to_string()).await;
        };
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let mut frozen: Value = serde_json::from_str(&runtime("echo frozen")).unwrap();
    frozen["spec"]["template"]["spec"]["volumeClaimPolicies"] =
        json!([{"templates": [{"metadata": {"name": "work"}, "spec": claim}]}]);
    create(
        "trainjob/held",
        "v1",
        "ConfigMap",
        "held-runtime-snapshot",
        json!({"data": {"runtime": frozen.to_string()}}),
    )
    .await;
    create(
        "trainjob/held",
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        "held",
        json!({"spec": {"suspend": true}}),
    )
    .await;
    create("jobset/held", "v1", "PersistentVolumeClaim", "work-held", json!({"spec": claim})).await;
    let before = cluster.get("pvc/work-held").await.unwrap();

    let _training = cluster.serve("training", &[]).await;
    job.reaches(Phase::Suspended).await;
    assert_eq!(cluster.get("jobsets").await.unwrap()["items"], json!([]));
    job.patch(json!({"spec": {"suspend": false}})).await;
    assert!(json!(job.has_pods(&["node-0-0"]).await).to_string().contains("echo frozen"));
    let after = cluster.get("pvc/work-held").await.unwrap()["metadata"].take();
    assert_eq!(
        (&after["uid"], &after["deletionTimestamp"]),
        (&before["metadata"]["uid"], &Value::Null)
    );
    assert_eq!(after["ownerReferences"][0]["uid"], *job.uid);
}
