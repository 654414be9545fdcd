//! KubeRay's API: every call and every error, by each client.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::ray::{Behaviour, LiveService, config, manifest};
use slipway_tests::{Cluster, Private, Shape, eventually};

use super::clients::{Client, Program};

const INVALID: i32 = 3;
const NOT_FOUND: i32 = 5;
const TAKEN: i32 = 6;
const FORBIDDEN: i32 = 7;
const UNREADABLE: i32 = 9;
const UNIMPLEMENTED: i32 = 12;
const UNAUTHENTICATED: i32 = 16;

/// The requests of one namespace.
struct Requests<'a>(&'a str);

impl Requests<'_> {
    fn named(&self, name: &str) -> Value {
        json!({"namespace": self.0, "name": name})
    }

    fn list(&self) -> Value {
        json!({"namespace": self.0})
    }

    fn template(&self, name: &str) -> Value {
        json!({"namespace": self.0, "computeTemplate": {"name": name, "namespace": self.0, "cpu": 1, "memory": 2}})
    }

    fn create(&self, name: &str) -> Value {
        let volume = json!({"name": "v", "mountPath": "/v", "volumeType": "EMPTY_DIR"});
        json!({"namespace": self.0, "service": {
            "name": name, "namespace": self.0, "user": "u", "version": "2.61.0", "serveConfigV2": config("first"),
            "clusterSpec": {
                "headGroupSpec": {"computeTemplate": "small", "rayStartParams": {"num-cpus": "0"}, "volumes": [volume]},
                "workerGroupSpec": [{"groupName": "g", "computeTemplate": "small", "replicas": 1, "maxReplicas": 2}],
            },
        }})
    }

    fn update(&self, name: &str) -> Value {
        with(self.create(name), "/name", json!(name))
    }
}

fn with(mut request: Value, pointer: &str, value: Value) -> Value {
    let (parent, field) = pointer.rsplit_once('/').unwrap();
    request.pointer_mut(parent).unwrap()[field] = value;
    request
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().map(|it| it["name"].as_str().unwrap()).collect()
}

async fn refuses(client: &Client, method: &str, request: Value, code: i32, words: &str) {
    let answer = client.call(method, request.clone()).await;
    let is_it =
        answer.as_ref().is_err_and(|refusal| refusal.0 == code && refusal.1.contains(words));
    assert!(
        is_it,
        "{method} {request} by {:?} gave {answer:?}, not {code} {words:?}",
        client.program
    );
}

async fn makes_every_call(cluster: &Cluster, client: &Client) {
    let to = Requests(&cluster.namespace);
    let template = client.ok("CreateComputeTemplate", to.template("small")).await;
    assert_eq!(
        template,
        json!({"name": "small", "namespace": to.0, "cpu": 1, "memory": 2, "memoryUnit": "Gi"})
    );
    assert_eq!(client.ok("GetComputeTemplate", to.named("small")).await, template);
    assert_eq!(
        client.ok("ListComputeTemplates", to.list()).await,
        json!({"computeTemplates": [template]})
    );
    let everywhere = client.ok("ListAllComputeTemplates", json!({})).await;
    assert!(everywhere["computeTemplates"].as_array().unwrap().contains(&template));

    client.ok("CreateRayService", to.create("c")).await;
    client.ok("CreateRayService", to.create("b")).await;
    let created = client.ok("CreateRayService", to.create("a")).await;
    assert_eq!(created["deleteAt"], "1969-12-31T23:59:59Z");
    let head = &created["clusterSpec"]["headGroupSpec"];
    let empty_dir = if client.program == Program::Curl { json!(5) } else { json!("EMPTY_DIR") };
    assert_eq!((&head["volumes"][0]["volumeType"], &head["environment"]), (&empty_dir, &json!({})));
    assert_eq!(client.ok("GetRayService", to.named("a")).await, created);

    let page = client.ok("ListRayServices", with(to.list(), "/pageSize", json!(2))).await;
    assert_eq!((names(&page["services"]), &page["totalSize"]), (vec!["a", "b"], &json!(3)));
    let page = client
        .ok("ListRayServices", with(to.list(), "/pageToken", page["nextPageToken"].clone()))
        .await;
    assert_eq!(
        (names(&page["services"]), &page["totalSize"], page.get("nextPageToken")),
        (vec!["c"], &json!(3), None)
    );
    let everywhere = client.ok("ListAllRayServices", json!({})).await;
    assert!(everywhere["services"].as_array().unwrap().contains(&created));

    // Neither the same request nor the answer sent back is a change.
    let stored = cluster.get("rayservice/a").await.unwrap();
    client.ok("UpdateRayService", to.update("a")).await;
    client.ok("UpdateRayService", with(to.update("a"), "/service", created)).await;
    assert_eq!(cluster.get("rayservice/a").await.unwrap(), stored);
    client
        .ok(
            "UpdateRayService",
            with(to.update("a"), "/service/serveConfigV2", json!(config("second"))),
        )
        .await;
    assert_eq!(client.ok("GetRayService", to.named("a")).await["serveConfigV2"], config("second"));

    assert_eq!(client.ok("DeleteRayService", to.named("c")).await, json!({}));
    assert_eq!(names(&client.ok("ListRayServices", to.list()).await["services"]), ["a", "b"]);
    client.ok("CreateComputeTemplate", to.template("gone")).await;
    assert_eq!(client.ok("DeleteComputeTemplate", to.named("gone")).await, json!({}));
}

async fn meets_every_error(cluster: &Cluster, client: &Client) {
    let to = Requests(&cluster.namespace);
    LiveService::create(cluster, manifest("foreign", Behaviour::Healthy)).await;
    cluster.kubectl(&["create", "configmap", "plain"]).await.success();
    let (head, group) = ("clusterSpec/headGroupSpec", "clusterSpec/workerGroupSpec/0");
    for (field, value, words) in [
        ("namespace".into(), json!(""), "namespace must be"),
        ("user".into(), json!(""), "user is required"),
        ("name".into(), json!("a".repeat(48)), "1 to 47"),
        ("version".into(), json!(""), "image is required"),
        ("serveConfigV2".into(), json!("applications:\n- name: a"), "line 2"),
        (format!("{head}/rayStartParams"), json!({}), "at least one entry"),
        (format!("{head}/computeTemplate"), json!("unknown"), "was not found"),
        (format!("{group}/maxReplicas"), json!(0), "maxReplicas"),
        ("user".into(), json!("no label value"), "metadata.labels"),
    ] {
        let request = with(to.create("new"), &format!("/service/{field}"), value);
        refuses(client, "CreateRayService", request, INVALID, words).await;
    }
    let template =
        |field: &str, value| with(to.template("new"), &format!("/computeTemplate/{field}"), value);
    for (method, request, code, words) in [
        ("CreateRayService", to.list(), INVALID, "ervice"),
        ("CreateRayService", to.create("a"), TAKEN, "already exists"),
        ("UpdateRayService", with(to.update("a"), "/name", json!("b")), INVALID, "name must be"),
        (
            "UpdateRayService",
            with(to.update("a"), &format!("/service/{head}/computeTemplate"), json!("unknown")),
            INVALID,
            "was not found",
        ),
        ("UpdateRayService", to.update("c"), NOT_FOUND, "was not found"),
        ("GetRayService", to.named("c"), NOT_FOUND, "was not found"),
        ("GetRayService", to.named(""), INVALID, "name is required"),
        ("GetRayService", to.named("foreign"), NOT_FOUND, "not made through this API"),
        ("DeleteRayService", to.named("c"), NOT_FOUND, "was not found"),
        ("DeleteRayService", to.named("foreign"), NOT_FOUND, "not made through this API"),
        ("ListRayServices", with(to.list(), "/pageToken", json!("stale")), INVALID, "pageToken"),
        ("CreateComputeTemplate", to.list(), INVALID, "omputeTemplate"),
        ("CreateComputeTemplate", to.template("small"), TAKEN, "already exists"),
        ("CreateComputeTemplate", template("cpu", json!(0)), INVALID, "above 0"),
        ("CreateComputeTemplate", template("memoryUnit", json!("GB")), INVALID, "memoryUnit"),
        ("GetComputeTemplate", to.named("gone"), NOT_FOUND, "was not found"),
        ("DeleteComputeTemplate", to.named("plain"), NOT_FOUND, "was not found"),
    ] {
        refuses(client, method, request, code, words).await;
    }
    let stranger = client.sending("Bearer unknown");
    refuses(&stranger, "ListRayServices", to.list(), UNAUTHENTICATED, "token").await;
    refuses(&stranger, "DeleteRayService", to.named("a"), UNAUTHENTICATED, "token").await;
    assert_eq!(names(&client.ok("ListRayServices", to.list()).await["services"]), ["a", "b"]);
}

#[tokio::test]
async fn grpcurl_python_and_curl_each_make_every_call_and_meet_every_error() {
    let sandbox = Private::start(Shape::ApiOnly).await;
    let _server = sandbox.serve("server", &[]).await;
    for program in [Program::Curl, Program::Grpcurl, Program::Python] {
        let cluster = Cluster::join(sandbox.access.clone()).await;
        let client = Client::new(&cluster, program).await;
        makes_every_call(&cluster, &client).await;
        meets_every_error(&cluster, &client).await;
    }
    let curl = Client::curl(&sandbox).await;
    for (verb, path, body, code) in [
        ("POST", "namespaces/default/services", "{", INVALID),
        ("GET", "services?page_size=many", "", INVALID),
        ("GET", "namespaces//services", "", NOT_FOUND),
        ("GET", "clusters", "", NOT_FOUND),
        ("PATCH", "namespaces/default/services/a", "{}", UNIMPLEMENTED),
    ] {
        assert_eq!(curl.rest(verb, path, body).await.unwrap_err().0, code, "{verb} {path}");
    }
    let too_much = " ".repeat((3 << 20) + 1);
    let refusal = curl.rest("POST", "namespaces/default/services", &too_much).await.unwrap_err();
    assert!(refusal.1.contains("over 3 MiB"), "{refusal:?}");
    let grpcurl = Client::new(&sandbox, Program::Grpcurl).await;
    let refusal = grpcurl.call("GetRayService", json!({"name": too_much})).await.unwrap_err();
    assert!(refusal.1.contains("too large"), "{refusal:?}");
}

#[tokio::test]
async fn a_caller_and_the_shared_token_may_do_what_their_accounts_may() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let (to, namespace) = (Requests(&cluster.namespace), &cluster.namespace);
    for (account, verbs) in [("reader", "get,list"), ("shared", "*")] {
        for command in [
            format!("create serviceaccount {account}"),
            format!("create role {account} --verb={verbs} --resource=rayservices,configmaps"),
            format!(
                "create rolebinding {account} --role={account} --serviceaccount={namespace}:{account}"
            ),
        ] {
            cluster.kubectl(&Vec::from_iter(command.split(' '))).await.success();
        }
    }
    let account = format!("--ray-api-account={namespace}/shared");
    let _all = cluster.serve("all", &["--ray-api-token=open-sesame", &account]).await;
    let admin = Client::curl(&cluster).await;
    let shared = admin.sending("open-sesame");
    let reader = admin.sending(&format!(
        "Bearer {}",
        cluster.kubectl(&["create", "token", "reader"]).await.success()
    ));

    admin.ok("CreateComputeTemplate", Requests("default").template("small")).await;
    admin.ok("CreateRayService", Requests("default").create("a")).await;
    shared.ok("CreateComputeTemplate", to.template("small")).await;
    shared.ok("CreateRayService", to.create("a")).await;
    eventually("the service's events", async || {
        let service = reader.ok("GetRayService", to.named("a")).await;
        ensure!(
            service["rayServiceStatus"]["rayServiceEvents"]
                .to_string()
                .contains("CreatedRayCluster")
        );
        Ok(())
    })
    .await;
    refuses(&reader, "CreateRayService", to.create("b"), FORBIDDEN, "reader").await;
    refuses(&reader, "DeleteRayService", to.named("a"), FORBIDDEN, "reader").await;
    for client in [&reader, &shared] {
        assert_eq!(names(&client.ok("ListRayServices", to.list()).await["services"]), ["a"]);
        refuses(client, "ListAllRayServices", json!({}), FORBIDDEN, "all namespaces").await;
        refuses(client, "ListAllComputeTemplates", json!({}), FORBIDDEN, "all namespaces").await;
        let other = Requests("default");
        for (method, request) in [
            ("CreateRayService", other.create("b")),
            ("UpdateRayService", other.update("a")),
            ("GetRayService", other.named("a")),
            ("ListRayServices", other.list()),
            ("DeleteRayService", other.named("a")),
            ("CreateComputeTemplate", other.template("large")),
            ("GetComputeTemplate", other.named("small")),
            ("ListComputeTemplates", other.list()),
            ("DeleteComputeTemplate", other.named("small")),
        ] {
            refuses(client, method, request, FORBIDDEN, "default").await;
        }
    }
    for wrong in ["", "open-sesam", "Bearer open-sesam"] {
        refuses(&admin.sending(wrong), "GetRayService", to.named("a"), UNAUTHENTICATED, "token")
            .await;
    }
}

#[tokio::test]
async fn a_service_that_cannot_be_read_fails_no_list_is_not_overwritten_and_can_be_deleted() {
    let cluster = Cluster::shared().await;
    let (curl, requests) = (Client::curl(&cluster).await, Requests(&cluster.namespace));
    cluster.kubectl(&["create", "quota", "none", "--hard=pods=0"]).await.success();
    curl.ok("CreateComputeTemplate", requests.template("small")).await;
    curl.ok("CreateRayService", requests.create("deep")).await;
    let deep = (0..130).fold(json!(1), |inner, _| json!({"a": inner}));
    super::merge(&cluster, "rayservice/deep", json!({"status": {"slipway": {"a": deep}}})).await;
    let wait = ["wait", "rayservice/deep", "--for=condition=SetAside", "--timeout=3m"];
    cluster.kubectl(&wait).await.success();

    curl.ok("CreateRayService", requests.create("plain")).await;
    let listed = curl.ok("ListRayServices", requests.list()).await;
    assert_eq!(names(&listed["services"]), ["deep", "plain"]);
    refuses(&curl, "UpdateRayService", requests.update("deep"), UNREADABLE, "is nested more").await;
    curl.ok("DeleteRayService", requests.named("deep")).await;
    assert_eq!(
        cluster.kubectl(&["get", "rayservices", "-o", "name"]).await.success(),
        "rayservice.ray.io/plain\n"
    );
}
