//! Two service accounts in two namespaces, and every route of the OpenAPI document.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

use super::account;
use crate::services::rig::http;

const JOBS: &str = "jaxjobs.kubeflow.org";

struct Tenant {
    cluster: Cluster,
    token: String,
    job: LiveJob,
}

impl Tenant {
    async fn new() -> Self {
        let cluster = Cluster::shared().await;
        let verbs = "get,list,watch,create,patch,delete";
        let token = account(&cluster, "owner", verbs, &format!("{JOBS},pods,pods/log")).await;
        let job = manifest("job").create(&cluster).await;
        let tenant = Self { cluster, token, job };
        eventually("the job's output", async || {
            let path = format!("/api/v1/jobs/{}/logs", tenant.job.uid);
            let (_, body) = tenant.call(&tenant.token, "get", &path).await;
            ensure!(body.contains("private"), "{body}");
            Ok(())
        })
        .await;
        tenant
    }

    async fn call(&self, token: &str, method: &str, path: &str) -> (u16, String) {
        let url = format!("{}{path}", self.cluster.access.url);
        let request =
            http().request(method.to_uppercase().parse().unwrap(), url).bearer_auth(token);
        let request = if method == "post" { request.json(&manifest("new").json) } else { request };
        let reply = request.send().await.unwrap();
        (reply.status().as_u16(), reply.text().await.unwrap())
    }

    /// The route, aimed at this tenant's job or namespace.
    fn aim(&self, path: &str, operation: &Value, with_namespace: bool) -> String {
        let takes = |name| {
            operation["parameters"].as_array().into_iter().flatten().any(|it| it["name"] == name)
        };
        let mut path = path.replace("{uid}", &self.job.uid) + "?";
        if takes("namespace") && with_namespace {
            path += &format!("namespace={}&", self.cluster.namespace);
        }
        path + if takes("follow") { "follow=false&cursor=0" } else { "" }
    }
}

fn manifest(name: &str) -> JobManifest {
    JobManifest::workers(name, 1, "Never", "echo private; sleep 900")
}

#[tokio::test]
async fn neither_of_two_accounts_reads_or_changes_the_others_jobs_by_any_route() {
    let (a, b) = tokio::join!(Tenant::new(), Tenant::new());
    let document: Value =
        serde_json::from_str(&a.call("", "get", "/openapi.json").await.1).unwrap();
    let mut routes = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        routes.extend(methods.as_object().unwrap().iter().map(|(method, it)| (method, path, it)));
    }
    // These need an image or a snapshot, and the tests in `api` try strangers on them.
    let apart = ["/api/v1/lineage", "/api/v1/runs", "/api/v1/jobs/{uid}/code"];
    routes.retain(|(_, path, _)| !apart.contains(&path.as_str()));
    routes.sort_by_key(|(method, path, _)| (*method == "delete", path.ends_with("/record")));
    assert!(routes.len() >= 16);
    let stats = format!("/api/v1/stats?namespace={}", a.cluster.namespace);
    let stats: Value = serde_json::from_str(&a.call(&a.token, "get", &stats).await.1).unwrap();
    assert_eq!((&stats["total"]["created"], &stats["nodes"]), (&json!(1), &json!([])));

    let reader = account(&a.cluster, "reader", "get,list,watch", JOBS).await;
    for (method, path, operation) in &routes {
        for (owner, stranger) in [(&a, &b), (&b, &a)] {
            for with_namespace in [true, false] {
                let aimed = owner.aim(path, operation, with_namespace);
                let (status, body) = owner.call(&stranger.token, method, &aimed).await;
                let is_refused = matches!(status, 400 | 403 | 404);
                let is_discreet = *path == "/api/v1/me" && !body.contains(&owner.cluster.namespace);
                assert!(is_refused || is_discreet, "{method} {aimed}: {status} {body}");
            }
            assert_eq!(owner.call("", method, &owner.aim(path, operation, true)).await.0, 401);
        }
        let (status, body) = a.call(&reader, method, &a.aim(path, operation, true)).await;
        let may = *method == "get" && !path.ends_with("/logs") && !path.ends_with("/replicas");
        assert_eq!(status, if may { 200 } else { 403 }, "{method} {path}: {body}");
    }
    for tenant in [&a, &b] {
        let jobs = tenant.cluster.get(JOBS).await.unwrap()["items"].take();
        assert_eq!((&jobs[0]["metadata"]["generation"], &jobs[1]), (&json!(1), &Value::Null));
    }

    // The same calls work for the owner, so it was the token that the refusals were about.
    for (method, path, operation) in &routes {
        let token = if path.ends_with("/record") { &a.cluster.access.token } else { &a.token };
        let (status, body) = a.call(token, method, &a.aim(path, operation, true)).await;
        assert!((200..300).contains(&status), "{method} {path}: {status} {body}");
        assert!(!body.contains(&b.cluster.namespace) && !body.contains(&b.job.uid), "{body}");
        if path.ends_with("/suspend") {
            a.job.reaches(slipway_client::Phase::Suspended).await;
        } else if *method == "delete" {
            a.job.is_gone().await;
        }
    }
}
