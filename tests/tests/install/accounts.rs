//! What the chart's accounts may and may not do, on a real API server.

use anyhow::{Context, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::bad_node;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::ray::{self, Behaviour, LiveService, StandIn};
use slipway_tests::{Cluster, JobManifest, Private, RawApi, Shape, bento, eventually, run};

use crate::manual::shell;
use crate::tools::{HOME, SERVICES, render, serve_with};

/// A cluster with the chart's accounts, roles, policies and FlowSchema, and none of its pods.
struct Accounts(Private);

impl Accounts {
    async fn install() -> Self {
        let (mut objects, cluster) = tokio::join!(render(""), Private::start(Shape::ApiOnly));
        let kinds = ["ServiceAccount", "Role", "ClusterRole", "ValidatingAdmission", "FlowSchema"];
        objects
            .retain(|it| kinds.iter().any(|kind| it["kind"].as_str().unwrap().starts_with(kind)));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        // It would conflict if the sandbox's roles for users were not the chart's.
        let apply = ["apply", "--server-side", "--field-manager=chart", "-f", "-"];
        run(cluster.command(cluster.access.kubectl(), &apply), &list.to_string()).await.success();
        Self(cluster)
    }

    /// The path of a kubeconfig that is the service's account.
    async fn kubeconfig(&self, service: &str) -> String {
        let account = format!("slipway-{service}");
        let token = self.0.kubectl(&["-n", HOME, "create", "token", &account]).await.success();
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(&self.0.access.kubeconfig).unwrap()).unwrap();
        config["users"][0]["user"]["token"] = token.trim().into();
        let path = self.0.access.dir.join("private").join(account);
        std::fs::write(&path, config.to_string()).unwrap();
        path.display().to_string()
    }

    async fn api(&self, service: &str) -> RawApi {
        let (file, options) = (self.kubeconfig(service).await, KubeConfigOptions::default());
        let config =
            kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(file).unwrap(), &options);
        let mut config = config.await.unwrap();
        config.proxy_url = None;
        RawApi(config.try_into().unwrap())
    }

    async fn serve(&self, service: &str, variables: &[(&str, &str)]) {
        let kubeconfig = self.kubeconfig(service).await;
        serve_with(&self.0, service, &[variables, &[("KUBECONFIG", &kubeconfig)]].concat()).await;
    }

    /// Waits until the status has a command in it, and runs that.
    async fn do_as_told(&self, object: &str) {
        let command = eventually(&format!("{object} to say what to bind"), async || {
            let status = self.0.get(object).await?["status"].to_string();
            let command = status.split('`').find(|text| text.starts_with("kubectl "));
            command.map(str::to_owned).context(status)
        })
        .await;
        shell(&self.0, &self.0.access.dir, &command).await.success();
    }

    async fn status_has(&self, object: &str, text: &str) {
        eventually(&format!("{object} to say {text}"), async || {
            let status = self.0.get(object).await?["status"].to_string();
            ensure!(status.contains(text), "{status}");
            Ok(())
        })
        .await;
    }
}

/// The code with which a call that has no body is refused.
async fn refusal(api: &RawApi, method: &str, path: &str) -> u16 {
    match api.send(method, path, &Value::Null).await {
        Err(kube::Error::Api(status)) => status.code,
        other => panic!("{method} {path}: {other:?}"),
    }
}

/// The API server takes a moment to load a policy.
async fn is_refused_by(policy: &str, call: impl AsyncFn() -> kube::Result<String>) {
    eventually(&format!("{policy} to refuse"), async || {
        let said = format!("{:?}", call().await);
        ensure!(said.contains(&format!("ValidatingAdmissionPolicy '{policy}'")), "{said}");
        assert!(!said.contains("resulted in error"), "{said}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn the_services_work_with_their_rights_and_are_refused_more() {
    let accounts = Accounts::install().await;
    for service in SERVICES {
        let api = accounts.api(service).await;
        no_secret_is_readable_at_first(service, &api, &accounts.0.namespace).await;
        only_build_pods_take_commands(service, &api, &accounts.0.namespace).await;
    }
    training_writes_only_launchers_roles(&accounts).await;
    training_creates_only_ssh_keys_and_deletes_only_launchers(&accounts).await;
    admission_changes_only_its_own_taint(&accounts).await;
    leases_have_their_own_flow(&accounts).await;
    tokio::join!(
        a_launcher_gets_its_role(&accounts),
        ray_waits_for_the_binding_and_runs_a_service_and_a_job(&accounts),
        a_notification_waits_for_the_binding(&accounts),
        a_build_waits_for_the_binding(&accounts),
    );
    jobs_over_ssh_get_their_keys(&accounts.0).await;
    each_service_can_look_for_a_predecessor(&accounts.0).await;
    training_only_listens_to_pods(&accounts).await;
    training_changes_jobs_only_to_resume_them(&accounts).await;
    // The bindings hold in their own namespace alone.
    for service in ["builder", "notifier", "ray"] {
        let path = format!("/api/v1/namespaces/{HOME}/secrets/slipway-passwords");
        assert_eq!(refusal(&accounts.api(service).await, "GET", &path).await, 403);
    }
}

async fn no_secret_is_readable_at_first(service: &str, api: &RawApi, namespace: &str) {
    for (method, name) in [("GET", "/any"), ("GET", ""), ("POST", ""), ("GET", "/yatai-regcred")] {
        let code =
            refusal(api, method, &format!("/api/v1/namespaces/{namespace}/secrets{name}")).await;
        // The two that get past RBAC name no Secret that exists, and have no body.
        let expected = match (service, method, name) {
            ("builder", _, "/yatai-regcred") => 404,
            ("training", "POST", _) => 400,
            _ => 403,
        };
        assert_eq!(code, expected, "{service} {method} {name}");
    }
}

async fn training_creates_only_ssh_keys_and_deletes_only_launchers(accounts: &Accounts) {
    let (api, namespace) = (accounts.api("training").await, &*accounts.0.namespace);
    let secrets = format!("/api/v1/namespaces/{namespace}/secrets?dryRun=All");
    for (name, kind) in [("a-ssh", "Opaque"), ("other", "kubernetes.io/ssh-auth")] {
        let data = json!({"ssh-privatekey": "a"});
        let secret = json!({"metadata": {"name": name}, "type": kind, "stringData": data});
        is_refused_by("slipway-training-secrets", async || {
            api.send("POST", &secrets, &secret).await
        })
        .await;
    }
    let pod =
        json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}});
    let spec = json!({"suspend": true, "template": pod});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a-launcher"}, "spec": spec});
    accounts.0.apply(&job.to_string()).await;
    let path = format!("/apis/batch/v1/namespaces/{namespace}/jobs/a-launcher");
    is_refused_by("slipway-training-launchers", async || {
        api.send("DELETE", &path, &json!({})).await
    })
    .await;
}

async fn training_changes_jobs_only_to_resume_them(accounts: &Accounts) {
    let (api, cluster) = (accounts.api("training").await, &accounts.0);
    let mut job = JobManifest::workers("kueue", 1, "Never", "").policy("suspend", true);
    job.json["metadata"]["labels"][slipway_resources::queue::KUEUE_LABEL] = json!("any");
    job.create(cluster).await.reaches(slipway_client::Phase::Suspended).await;
    let path = format!("/apis/kubeflow.org/v1/namespaces/{}/jaxjobs/kueue", cluster.namespace);
    let change = async |pointer: &str, value: Value| {
        let mut job = cluster.get("jaxjob/kueue").await.unwrap();
        // It has marked the job, as no queue covers the namespace.
        assert_eq!(job["metadata"]["annotations"]["slipway.dev/resume-when-queued"], "true");
        *job.pointer_mut(pointer).unwrap() = value;
        api.send("PATCH", &format!("{path}?dryRun=All"), &job).await
    };
    for (pointer, value) in [
        ("/spec/jaxReplicaSpecs/Worker/replicas", json!(2)),
        ("/spec/runPolicy", json!({"suspend": false, "backoffLimit": 9})),
        ("/metadata/labels", json!({"a": "b"})),
        ("/metadata/annotations", json!({"a": "b"})),
    ] {
        is_refused_by("slipway-training-jobs", async || change(pointer, value.clone()).await).await;
    }
    change("/spec/runPolicy/suspend", json!(false)).await.unwrap();
}

async fn admission_changes_only_its_own_taint(accounts: &Accounts) {
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "guarded"}});
    accounts.0.apply(&node.to_string()).await;
    let api = accounts.api("admission").await;
    let patch =
        async |patch: &Value| api.send("PATCH", "/api/v1/nodes/guarded?dryRun=All", patch).await;
    let taints = accounts.0.get("node/guarded").await.unwrap()["spec"]["taints"].take();
    let taints: Vec<_> = serde_json::from_value::<Option<_>>(taints).unwrap().unwrap_or_default();
    let mut ours = bad_node::taint_patch(&taints, "", jiff::Timestamp::now());
    ours["metadata"].as_object_mut().unwrap().remove("resourceVersion");
    let evicting = ours.to_string().replace("NoSchedule", "NoExecute");
    for change in [
        serde_json::from_str(&evicting).unwrap(),
        json!({"spec": {"taints": [{"key": "other", "effect": "NoSchedule"}]}}),
        json!({"spec": {"unschedulable": true}}),
        json!({"metadata": {"labels": {"a": "b"}}}),
        json!({"metadata": {"annotations": {"a": "b"}}}),
    ] {
        is_refused_by("slipway-admission-nodes", async || patch(&change).await).await;
    }
    patch(&ours).await.unwrap();
    accounts.0.kubectl(&["delete", "node", "guarded"]).await.success();
}

/// Pods are made only once the keys, the hostfile and the runtime are there.
async fn jobs_over_ssh_get_their_keys(cluster: &Cluster) {
    let mpi = JobManifest::new(Group::MpiOperator, Framework::Mpi, "keyed");
    let mpi = mpi.role("Launcher", 1, "Never", "").role("Worker", 1, "Never", "");
    mpi.create(cluster).await.has_pods(&["worker-0"]).await;
    let runtime = json!({"name": "deepspeed-distributed"});
    let train_job = JobManifest::train_job("tuned", 2, "").spec("runtimeRef", runtime);
    train_job.create(cluster).await.has_pods(&["node-0-0"]).await;
}

/// No such pod exists, so a call that passes ends in 404.
async fn only_build_pods_take_commands(service: &str, api: &RawApi, namespace: &str) {
    let build = "yatai-bento-image-builder-0";
    for (pod, container) in [("other", "builder"), (build, "other"), (build, "builder")] {
        let query = format!("command=true&stdout=1&container={container}");
        let path = format!("/api/v1/namespaces/{namespace}/pods/{pod}/exec?{query}");
        for method in ["POST", "GET"] {
            match service {
                "builder" if (pod, container) == (build, "builder") => {
                    assert_eq!(refusal(api, method, &path).await, 404);
                }
                "builder" | "training" => {
                    let exec = async || api.send(method, &path, &Value::Null).await;
                    is_refused_by(&format!("slipway-{service}-exec"), exec).await;
                }
                _ => assert_eq!(refusal(api, method, &path).await, 403, "{service}"),
            }
        }
    }
}

/// No such pod exists, so a call that passes ends in 404.
async fn training_only_listens_to_pods(accounts: &Accounts) {
    let api = accounts.api("training").await;
    let path = format!("/api/v1/namespaces/{}/pods/other/attach?stdout=1", accounts.0.namespace);
    let write = async || api.send("GET", &format!("{path}&stdin=1"), &Value::Null).await;
    is_refused_by("slipway-training-attach", write).await;
    assert_eq!(refusal(&api, "GET", &path).await, 404);
}

/// A service says that work is not there only once it has listed every kind.
async fn each_service_can_look_for_a_predecessor(cluster: &Cluster) {
    for mut work in [
        JobManifest::workers("later", 1, "Never", "").json,
        slipway_tests::ray::job_manifest("later", "HTTPMode", "true"),
        slipway_tests::bento::request("later", json!({"bentoTag": "a:1"})),
    ] {
        work["metadata"]["annotations"]["slipway.dev/after"] = "absent".into();
        cluster.apply(&work.to_string()).await;
        let name = format!("{}/later", work["kind"].as_str().unwrap());
        eventually(&format!("{name} to say what it waits for"), async || {
            let record = cluster.get(&name).await?["status"]["slipway"].to_string();
            ensure!(record.contains("absent, which is not in this namespace"), "{record}");
            Ok(())
        })
        .await;
        cluster.kubectl(&["delete", &name]).await.success();
    }
}

async fn training_writes_only_launchers_roles(accounts: &Accounts) {
    let (api, namespace) = (accounts.api("training").await, &*accounts.0.namespace);
    let root = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}");
    let dry_run = async |method, path: &str, object: &Value| {
        api.send(method, &format!("{root}/{path}?dryRun=All"), object).await
    };
    let role = |name: &str, resource: &str, pods: &[&str]| {
        let rule = json!({"apiGroups": [""], "resources": [resource], "resourceNames": pods, "verbs": ["create"]});
        json!({"metadata": {"name": name}, "rules": [rule]})
    };
    let wide = role("a-launcher", "pods/exec", &[]);
    for role in [
        &wide,
        &role("b", "pods/exec", &["b-worker-0"]),
        &role("a-launcher", "pods/exec", &["a-worker-0", "b-worker-0"]),
        &role("a-launcher", "pods", &[]),
    ] {
        is_refused_by("slipway-training-roles", async || dry_run("POST", "roles", role).await)
            .await;
    }
    let own = role("a-launcher", "pods/exec", &["a-worker-0"]);
    api.send("POST", &format!("{root}/roles"), &own).await.unwrap();
    for (kind, name) in [("role", "theirs"), ("clusterrole", "a-launcher")] {
        accounts
            .0
            .kubectl(&["create", kind, name, "--verb=get", "--resource=pods"])
            .await
            .success();
    }
    for (method, path, body) in
        [("PATCH", "roles/a-launcher", &wide), ("DELETE", "roles/theirs", &Value::Null)]
    {
        is_refused_by("slipway-training-roles", async || dry_run(method, path, body).await).await;
    }
    for (kind, role, home) in [
        ("ClusterRole", "a-launcher", namespace),
        ("Role", "theirs", namespace),
        ("Role", "a-launcher", HOME),
    ] {
        let binding = json!({
            "metadata": {"name": "a-launcher"},
            "roleRef": {"kind": kind, "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": "a", "namespace": home}],
        });
        let create = async || dry_run("POST", "rolebindings", &binding).await;
        is_refused_by("slipway-training-bindings", create).await;
    }
    dry_run("DELETE", "roles/a-launcher", &Value::Null).await.unwrap();
}

async fn leases_have_their_own_flow(accounts: &Accounts) {
    let RawApi(client) = accounts.api("training").await;
    let flow_of = async |path: String| {
        let request = http::Request::get(path).body(kube::client::Body::empty()).unwrap();
        let answer = client.send(request).await.unwrap();
        ["flowschema", "prioritylevel"].map(|it| {
            json!(answer.headers()[format!("x-kubernetes-pf-{it}-uid")].to_str().unwrap())
        })
    };
    let uid = async |what| accounts.0.get(what).await.unwrap()["metadata"]["uid"].take();
    let own = [
        uid("flowschema/slipway-leases").await,
        uid("prioritylevelconfiguration/leader-election").await,
    ];
    let lease = |namespace| format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/a");
    eventually("the FlowSchema to apply", async || {
        ensure!(flow_of(lease(HOME)).await == own);
        Ok(())
    })
    .await;
    for other in [format!("/api/v1/namespaces/{HOME}/pods"), lease("kube-node-lease")] {
        assert_ne!(flow_of(other).await[1], own[1]);
    }
}

async fn a_launcher_gets_its_role(accounts: &Accounts) {
    accounts.serve("training", &[]).await;
    let job = JobManifest::new(Group::Kubeflow, Framework::Mpi, "ring");
    let job = job.role("Launcher", 1, "Never", "true").role("Worker", 1, "Never", "true");
    let job = job.create(&accounts.0).await;
    job.has_pods(&["worker-0"]).await;
    job.patch(json!({"spec": {"mpiReplicaSpecs": {"Worker": {"replicas": 2}}}})).await;
    let launcher = format!("--as=system:serviceaccount:{}:ring-launcher", accounts.0.namespace);
    let may_enter =
        ["auth", "can-i", "create", "pods/ring-worker-1", "--subresource=exec", &launcher];
    eventually("the role to grow", async || accounts.0.kubectl(&may_enter).await.ok()).await;
}

async fn ray_waits_for_the_binding_and_runs_a_service_and_a_job(accounts: &Accounts) {
    accounts.serve("ray", &[("SLIPWAY_DASHBOARD_ROUTE", "direct")]).await;
    let _ray = StandIn::start(&accounts.0);
    let service = LiveService::create(&accounts.0, ray::manifest("web", Behaviour::Healthy)).await;
    accounts.do_as_told("rayservice/web").await;
    service.reaches(Phase::Running).await;

    let job =
        ray::job_manifest("sum", "K8sJobMode", &ray::entrypoint("sum", Default::default(), 0));
    let record = ray::LiveRayJob::create(&accounts.0, job).await.has_cleaned_up().await;
    assert_eq!(record.phase, Phase::Succeeded);
}

async fn a_notification_waits_for_the_binding(accounts: &Accounts) {
    accounts.serve("notifier", &[]).await;
    let metadata = json!({"name": "hook", "labels": {"slipway.dev/notification": "hook"}});
    let data = json!({"url": format!("http://127.0.0.1:{}", accounts.0.sandbox.port().unwrap())});
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
    // It selects no job, so nothing is posted.
    let spec =
        json!({"selector": {"matchLabels": {"a": "b"}}, "urlFrom": {"name": "hook", "key": "url"}});
    let notification = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Notification", "metadata": metadata, "spec": spec});
    accounts.0.apply(&format!("{secret}\n{notification}")).await;
    accounts.do_as_told("notification/hook").await;
    accounts.status_has("notification/hook", r#""state":"Ready""#).await;
}

/// The Secret is read before any address is called, and it is missing.
async fn a_build_waits_for_the_binding(accounts: &Accounts) {
    let nowhere = format!("http://127.0.0.1:{}", accounts.0.sandbox.port().unwrap());
    accounts.serve("builder", &[("SLIPWAY_REGISTRY", &nowhere)]).await;
    let spec = json!({"bentoTag": "iris:v1", "downloadUrl": nowhere, "dockerConfigJsonSecretName": "login"});
    accounts.0.apply(&bento::request("iris", spec).to_string()).await;
    accounts.do_as_told("bentorequest/iris").await;
    accounts.status_has("bentorequest/iris", "the Secret login does not exist").await;
}
