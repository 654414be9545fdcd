//! Work that Slipway only queues, as users see it. The test plays the Workloads' controller.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_messages::internal::{Inventory, Report};
use slipway_messages::rest::{Job, Viewer};
use slipway_resources::lifecycle::EventName::{Created, Queued};
use slipway_resources::workload::{self, Subject};
use slipway_tests::{Cluster, eventually};

use super::{account, call};
use crate::services::rig::{LIFE, Rig, empty_inventory};

fn pod_spec() -> Value {
    json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]})
}

async fn create(cluster: &Cluster, object: Value) -> Subject {
    cluster.apply(&object.to_string()).await;
    let [api_version, kind, name] =
        [&object["apiVersion"], &object["kind"], &object["metadata"]["name"]]
            .map(|text| text.as_str().unwrap().to_owned());
    let stored = cluster.get(&format!("{kind}/{name}")).await.unwrap();
    Subject { api_version, kind, name, uid: stored["metadata"]["uid"].as_str().unwrap().into() }
}

async fn suspended_job(cluster: &Cluster, name: &str, annotations: Value) -> Subject {
    let metadata = json!({"name": name, "annotations": annotations});
    let spec = json!({"suspend": true, "template": {"spec": pod_spec()}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec});
    create(cluster, job).await
}

/// Makes the owner's Workload, and reports it.
async fn hold(rig: &Rig, owner: Subject, record: Value) -> Report {
    let workload = json!({
        "apiVersion": workload::API_VERSION, "kind": workload::KIND,
        "metadata": {"name": owner.workload_name(), "labels": {"team": "a"}},
        "spec": {"owner": owner}, "status": {"slipway": record},
    });
    rig.cluster.apply(&workload.to_string()).await;
    let mut report = rig.job(&owner.name, &[Created, Queued]);
    let object = &mut report.object;
    (object.api_version, object.kind, object.uid) = (owner.api_version, owner.kind, owner.uid);
    rig.store(&report).await;
    report
}

#[tokio::test]
async fn it_shows_as_its_top_owner_and_only_release_pods_changes_it() {
    let rig = Rig::start().await;
    let cluster = &rig.cluster;
    let namespace = &cluster.namespace;
    let slipway = async |line: &str| cluster.slipway(&Vec::from_iter(line.split(' '))).await;

    suspended_job(cluster, "paused", json!({})).await;
    let owner =
        suspended_job(cluster, "etl", json!({workload::SUSPENDED_ANNOTATION: "true"})).await;
    let waits = json!({"phase": "Queued", "reason": "WaitingForQuota", "message": "needs a GPU"});
    let etl = hold(&rig, owner, waits).await.object.uid;
    let mut spec = pod_spec();
    spec["schedulingGates"] = json!([{"name": workload::GATE}]);
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec});
    let ended = json!({"phase": "Succeeded", "podNames": ["probe"]});
    let probe = hold(&rig, create(cluster, pod.clone()).await, ended).await.object.uid;
    let own = rig.job("own", &LIFE);
    rig.store(&own).await;

    for (line, wanted, unwanted) in [
        ("list", "Job.batch   Queued", "Workload"),
        ("list --kind=pods", "probe   Pod ", "etl"),
        ("list -o json", &etl, "Workload"),
        ("describe etl", "Queued (WaitingForQuota): needs a GPU", "Workload"),
        ("describe pod/probe", "probe   Pending", "Workload"),
        ("wait probe", "pod/probe succeeded", "Workload"),
        ("history --kind=job.batch", "etl", "probe"),
        ("history --kind=workload", "probe", "own"),
        ("delete -l team=a", "", "deleted"),
    ] {
        let output = slipway(line).await.success();
        assert!(output.contains(wanted) && !output.contains(unwanted), "{line}: {output}");
    }
    eventually("its events", async || {
        ensure!(slipway("events job/etl").await.ok()?.contains("job/etl  queued"));
        Ok(())
    })
    .await;
    for (line, advice) in [
        ("delete etl", "delete job.batch/etl"),
        ("resume job/etl", "patch job.batch/etl"),
        ("rerun etl", "create -f"),
    ] {
        let refused = slipway(line).await;
        let command = format!("kubectl -n {namespace} {advice}");
        assert!(refused.code == Some(1) && refused.stderr.contains(&command), "{refused:?}");
    }
    let admin = &cluster.access.token;
    for (method, route) in [("DELETE", ""), ("POST", "/suspend"), ("DELETE", "/record")] {
        let (status, body) =
            call(&rig.server.url, admin, method, &format!("jobs/{etl}{route}")).await;
        assert_eq!(status, 409, "{body}");
    }
    assert_eq!(rig.job_names("apiVersion=v1").await, ["probe"]);

    let sees = account(cluster, "sees", "list", "workloads.slipway.dev").await;
    let blind = account(cluster, "blind", "get,list", "pytorchjobs.kubeflow.org,jobs.batch").await;
    for (token, names, status) in
        [(&sees, json!(["probe", "etl"]), 200), (&blind, json!(["own"]), 404)]
    {
        let page = rig.ask(token, &format!("jobs?namespace={namespace}")).await.1;
        let listed = page["items"].as_array().unwrap().iter().map(|job| job["name"].clone());
        assert_eq!(Value::from_iter(listed), names);
        assert_eq!(rig.ask(token, &format!("jobs/{etl}")).await.0, status);
        let viewer: Viewer = serde_json::from_value(rig.ask(token, "me").await.1).unwrap();
        let has_jobs = viewer.kinds.iter().any(|it| it.kind == "Job" && it.external);
        assert_eq!(has_jobs, status == 200);
    }

    let (api_version, kind) = (workload::API_VERSION.into(), workload::KIND.into());
    let uids = vec![etl.clone()];
    rig.publish(&Inventory { api_version, kind, uids, ..empty_inventory(100) }).await;
    let is_gone =
        async |uid: &str| rig.get::<Job>(&format!("jobs/{uid}")).await.deleted_at.is_some();
    eventually("the unlisted pod to be gone", async || {
        ensure!(is_gone(&probe).await);
        Ok(())
    })
    .await;
    assert!(!is_gone(&etl).await && !is_gone(&own.object.uid).await);

    // The outcome of the first pod is not that of a second one with its name.
    cluster.kubectl(&["delete", "pod", "probe"]).await.success();
    create(cluster, pod).await;
    let early = slipway("wait probe").await;
    assert!(early.code == Some(1) && early.stderr.contains("present Pod probe"), "{early:?}");

    assert_eq!(slipway("release-pods --keep-queued").await.success(), "");
    slipway("release-pods").await.success();
    let get = async |name| cluster.get(name).await.unwrap();
    let (resumed, paused, pod, workloads) = tokio::join!(
        get("job/etl"),
        get("job/paused"),
        get("pod/probe"),
        get("workloads.slipway.dev")
    );
    assert_eq!([&resumed["spec"]["suspend"], &paused["spec"]["suspend"]], [false, true]);
    assert!(resumed["metadata"]["annotations"][workload::SUSPENDED_ANNOTATION].is_null());
    assert_eq!((&pod["spec"]["schedulingGates"], &workloads["items"]), (&Value::Null, &json!([])));
}
