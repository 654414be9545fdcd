//! Where build pods run and with what rights, and where bentos are unpacked.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::bento::Sample;
use slipway_tests::{Cluster, Private, Shape, Signal, eventually};

use super::Builder;
use crate::builder::{BuildFixture, assert_has};

/// A kubeconfig for a user who may do anything with pods in `pods_in`, and nothing elsewhere.
async fn confined_user(fixture: &BuildFixture<'_>, pods_in: &Cluster) -> String {
    let rule = |groups: Value, resources: Value| json!({"apiGroups": groups, "resources": resources, "verbs": ["*"]});
    let everywhere = json!([
        rule(json!([""]), json!(["namespaces", "secrets", "configmaps", "services", "events"])),
        rule(json!(["resources.yatai.ai", "coordination.k8s.io", "apps"]), json!(["*"])),
        rule(json!([""]), json!(["limitranges"])),
        rule(json!(["slipway.dev", "scheduling.k8s.io", "node.k8s.io"]), json!(["*"])),
        rule(json!(["resource.k8s.io"]), json!(["*"])),
        rule(json!(["apiextensions.k8s.io", "authorization.k8s.io"]), json!(["*"])),
    ]);
    let there =
        json!([rule(json!([""]), json!(["pods", "pods/exec", "pods/log", "serviceaccounts"]))]);
    for (kind, rules) in [("ClusterRole", everywhere), ("Role", there)] {
        let role = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind,
            "metadata": {"name": "builder"}, "rules": rules,
        });
        pods_in.apply(&role.to_string()).await;
        let kind = kind.to_lowercase();
        let (binding, role) = (format!("{kind}binding"), format!("--{kind}=builder"));
        pods_in.kubectl(&["create", &binding, "builder", &role, "--user=builder"]).await.success();
    }
    let config = fixture.kubectl(&["config", "view", "--flatten", "--minify", "-o=json"]).await;
    let mut config: Value = serde_json::from_str(&config.success()).unwrap();
    config["users"][0]["user"]["as"] = "builder".into();
    std::fs::write(fixture.file_server.path("kubeconfig"), config.to_string()).unwrap();
    fixture.file_server.path("kubeconfig").display().to_string()
}

async fn no_pods(fixture: &BuildFixture<'_>) {
    eventually("the pods to go", async || {
        ensure!(fixture.build_pods().await.is_empty());
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_build_namespace_passes_pod_security_lends_tenants_nothing_and_is_kept_clean() {
    let cluster = Private::start(Shape::Node).await;
    let builds = Cluster::join(cluster.access.clone()).await;
    let (fixture, builds) = (BuildFixture::new(&cluster).await, BuildFixture::new(&builds).await);
    let level = "pod-security.kubernetes.io/enforce=baseline";
    fixture.kubectl(&["label", "namespace", &fixture.namespace, level]).await.success();
    fixture.put_secret("index", json!({"word": "it's $(own)\n"})).await;
    builds.put_secret("index", json!({"word": "the operator's"})).await;
    builds.kubectl(&["create", "serviceaccount", "admin"]).await.success();
    let word = json!({"secretKeyRef": {"name": "index", "key": "word"}});
    let fields = json!({
        "imageBuilderExtraContainerEnv": [{"name": "WORD", "valueFrom": word}],
        "imageBuilderExtraPodSpec": {"serviceAccountName": "admin", "nodeSelector": {"kubernetes.io/os": "linux"}},
        "imageBuilderExtraPodMetadata": {"annotations": {"example.com/inject-role": "admin"}},
    });
    fixture.kubectl(&["create", "serviceaccount", "admin"]).await.success();
    let step = "--mount=type=secret,id=WORD tr '\\n' . </run/secrets/WORD >/installed";
    let bento = Sample::new("v1").running(step);

    let mut builder = Builder::new(&cluster);
    builder.restart(&[], &[]).await;
    fixture.ask_for(&bento, fields.clone()).await;
    let refused = format!("Pod Security level of the namespace {} refuses", fixture.namespace);
    fixture.waiting("v1", &[&refused, "--build-namespace", "seccompProfile"]).await;
    fixture.kubectl(&["delete", "bentorequest", "v1"]).await.success();

    let kubeconfig = confined_user(&fixture, &builds).await;
    let flags = [format!("--build-namespace={}", builds.namespace)];
    builder.restart(&flags, &[("KUBECONFIG", &kubeconfig)]).await;
    fixture.ask_for(&bento, fields).await;
    let image = fixture.built("v1", "NewEnvironment").await;
    assert_eq!(fixture.output_of(&image).await, "1034 it's $(own). code weights");
    let pod = builds.build_pods().await.remove(0);
    let text = pod.to_string();
    assert!(
        !["admin", "secretKeyRef", "ownerRef", "$(own)"].iter().any(|it| text.contains(it)),
        "{pod}"
    );
    assert_eq!(pod["spec"]["nodeSelector"]["kubernetes.io/os"], "linux");
    let warnings = fixture.ended_build("v1").await["status"]["slipway"]["warnings"].to_string();
    assert_has(&warnings, &["PodSpec.serviceAccountName", "PodMetadata.annotations", "not used"]);
    fixture.kubectl(&["delete", "bentorequest", "v1"]).await.success();
    no_pods(&builds).await;

    fixture.ask_for(&Sample::new("bad").running("exit 78"), Value::Null).await;
    let failed = fixture.failed("bad", "BuildFailed", &["exited with"]).await;
    assert!(failed["status"]["imageBuilderPodStatus"]["phase"].is_string(), "{failed}");
    builder.stop(Signal::TERM).await;
    fixture.kubectl(&["delete", "bentorequest", "bad"]).await.success();
    assert_eq!(builds.build_pods().await.len(), 1);
    builder.restart(&flags, &[("KUBECONFIG", &kubeconfig)]).await;
    no_pods(&builds).await;
}

#[tokio::test]
async fn a_node_that_denies_user_namespaces_is_named_until_the_security_context_suits_it() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let mut builder = Builder::new(&cluster);
    let flag = |context: Value| [format!("--build-security-context={context}")];
    fixture.ask_for(&Sample::new("v1"), Value::Null).await;

    // The runtime's own profile forbids making one.
    builder.restart(&flag(json!({"seccompProfile": {"type": "RuntimeDefault"}})), &[]).await;
    let words = ["the node node cannot build", "--build-security-context"];
    fixture.waiting("v1", &[words[0], words[1], "unshare"]).await;
    eventually("the next pod to prefer other nodes, and to take this one", async || {
        let spec = fixture.build_pods().await.pop().unwrap_or_default()["spec"].take();
        let affinity = spec["affinity"].to_string();
        ensure!(affinity.contains(r#""NotIn","values":["node"]"#), "{affinity}");
        ensure!(spec["nodeName"] == "node");
        Ok(())
    })
    .await;
    // CRI-O's default capabilities, with which root cannot be mapped into one.
    let usual =
        ["CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "SETGID", "SETUID", "SETPCAP", "KILL"];
    let only = |more: &[&str]| {
        flag(json!({"capabilities": {"drop": ["ALL"], "add": ([&usual, more].concat())}}))
    };
    builder.restart(&only(&[]), &[]).await;
    fixture.waiting("v1", &[words[0], "id_map"]).await;

    builder.restart(&only(&["SETFCAP"]), &[]).await;
    fixture.built("v1", "NewEnvironment").await;
    assert_eq!(fixture.ended_build("v1").await["status"]["slipway"]["retries"], 0);
}

#[tokio::test]
async fn scratch_files_are_seen_capped_waited_for_and_swept_after_a_crash() {
    let cluster = Private::start(Shape::Node).await;
    let fixture = BuildFixture::new(&cluster).await;
    let scratch = tempfile::tempdir().unwrap();
    let files = || {
        let entries = std::fs::read_dir(scratch.path()).unwrap();
        Vec::from_iter(entries.filter_map(|it| Some(it.ok()?.metadata().ok()?.len() >> 20)))
    };
    let flags = ["--max-scratch-size=5Mi".to_owned()];
    let directory = [("TMPDIR", scratch.path().to_str().unwrap())];
    let sized = |name, mib: usize| Sample::new(name).with("src/data", &"x".repeat(mib << 20));
    let mut builder = Builder::new(&cluster);
    builder.restart(&flags, &directory).await;

    let nowhere = json!({"imageBuilderExtraPodSpec": {"nodeSelector": {"pool": "none"}}});
    let hold = async || {
        fixture.ask_for(&sized("holder", 3).running("true"), nowhere.clone()).await;
        fixture.waiting("holder", &["Unschedulable"]).await;
    };
    hold().await;
    assert_eq!(files(), [3]);
    builder.stop(Signal::KILL).await;
    fixture.kubectl(&["delete", "bentorequest", "holder"]).await.success();
    assert_eq!(files(), [3]);
    builder.restart(&flags, &directory).await;
    hold().await;
    assert_eq!(files(), [3], "the killed builder's file is gone");

    fixture.ask_for(&sized("large", 3), Value::Null).await;
    fixture
        .waiting("large", &["Waiting for other builds to free 3.0 MiB", "--max-scratch-size"])
        .await;
    fixture.build(&sized("small", 1), "NewEnvironment").await;
    fixture.ask_for(&sized("huge", 6), Value::Null).await;
    fixture.failed("huge", "DownloadFailed", &["5.0 MiB of scratch space"]).await;
    fixture.kubectl(&["delete", "bentorequest", "holder"]).await.success();
    fixture.built("large", "FastPath").await;
    assert_eq!(files(), [0; 0]);
}
