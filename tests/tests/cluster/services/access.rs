//! Kubernetes RBAC decides who reads what.

use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_tests::{Cluster, Private, Shape};

use super::rig::{LIFE, Rig, new_job, object_in, probe};
use super::stream::Events;

/// The token of an account that may read PyTorchJobs in the cluster's namespace.
async fn tenant(cluster: &Cluster) -> String {
    for command in [
        "create serviceaccount tenant",
        "create role reader --verb=get,list,watch --resource=pytorchjobs.kubeflow.org",
        &format!(
            "create rolebinding reader --role=reader --serviceaccount={}:tenant",
            cluster.namespace
        ),
    ] {
        cluster.kubectl(&Vec::from_iter(command.split(' '))).await.success();
    }
    cluster.kubectl(&["create", "token", "tenant"]).await.success().trim().to_owned()
}

fn names(page: &Value) -> Vec<&str> {
    page["items"].as_array().unwrap().iter().map(|job| job["name"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_tenant_reads_only_its_own_kinds_in_its_own_namespace() {
    let rig = Rig::start().await;
    let other = Cluster::join(rig.cluster.access.clone()).await;
    let (token, other_token) = tokio::join!(tenant(&rig.cluster), tenant(&other));
    let ours = rig.job("ours", &LIFE);
    let theirs = new_job(&object_in(&other).await, "theirs", &LIFE);
    let mut other_kind = rig.job("other-kind", &LIFE);
    other_kind.object.kind = "JAXJob".into();
    let mut predecessor = rig.job("predecessor", &LIFE);
    predecessor.object.namespace_uid = "an-earlier-namespace-of-this-name".into();
    for report in [&theirs, &other_kind, &predecessor, &ours] {
        rig.store(report).await;
    }
    rig.published(12).await;
    let status = async |token, path: String| rig.ask(token, &path).await.0;
    let at = |report: &Report, route| format!("jobs/{}{route}", report.object.uid);
    let (here, there) = (&rig.cluster.namespace, &other.namespace);

    assert_eq!(names(&rig.ask(&token, &format!("jobs?namespace={here}")).await.1), ["ours"]);
    assert_eq!(
        names(&rig.ask(&other_token, &format!("jobs?namespace={there}")).await.1),
        ["theirs"]
    );
    for route in ["", "/events", "/attempts"] {
        assert_eq!(status(&token, at(&ours, route)).await, 200);
        assert_eq!(status(&other_token, at(&ours, route)).await, 404);
    }
    let unknown = rig.ask(&token, "jobs/unknown").await;
    for hidden in [&theirs, &other_kind, &predecessor] {
        for route in ["", "/events", "/attempts", "/manifest"] {
            assert_eq!(rig.ask(&token, &at(hidden, route)).await, unknown);
        }
    }
    for route in ["jobs", "events"] {
        for query in
            [String::new(), format!("namespace={there}"), format!("namespace={here}&kind=JAXJob")]
        {
            assert_eq!(status(&token, format!("{route}?{query}")).await, 403, "{route}?{query}");
        }
    }
    let replay = rig.request(&token, &format!("events?namespace={here}&cursor=0&follow=false"));
    let seen = Events::open(replay).await.rest().await;
    assert_eq!(Vec::from_iter(seen.iter().map(|event| &event.data.name)), ["ours"; 3]);

    assert_eq!(rig.job_names("").await.len(), 4);
    assert_eq!(
        rig.job_names(&format!("namespace={here}")).await,
        ["predecessor", "other-kind", "ours"]
    );
    for bad in ["", "not-a-token"] {
        assert_eq!(rig.ask(bad, "jobs").await.0, 401);
        assert_eq!(rig.ask(bad, &at(&ours, "")).await.0, 401);
    }
}

#[tokio::test]
async fn only_a_flag_turns_authentication_off() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let server = cluster.serve("server", &["--insecure-no-auth"]).await;
    assert_eq!(probe(&server, "/api/v1/jobs").await.unwrap(), (200, r#"{"items":[]}"#.to_owned()));
    let (_, document) = probe(&server, "/openapi.json").await.unwrap();
    assert!(document.contains("/api/v1/jobs/{uid}/attempts"), "{document}");
}
