//! What reaches the cluster, and what may be read from it. No controller runs here.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Private, Shape, eventually};

use super::{KUBEDL, KUBEFLOW, assert_has, assert_refused, job, submit};

fn core(kind: &str, name: &str, field: &str, value: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: value})
}

#[tokio::test]
async fn a_file_is_applied_whole_or_not_at_all() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let settings = core("ConfigMap", "settings", "data", json!({"a": "1"}));
    let first = job(KUBEFLOW, "first", 1, "true");
    let everything = async || {
        cluster
            .kubectl(&["get", "cm,tfjobs.kubeflow.org", "-l", "!x", "-o", "name"])
            .await
            .success()
    };

    let mut elsewhere = job(KUBEFLOW, "second", 1, "true");
    elsewhere["metadata"]["namespace"] = "absent".into();
    let file = [
        settings.clone(),
        first.clone(),
        core("Service", "web", "spec", json!({"ports": [{"port": 99_999}]})),
        core("ConfigMap", "typo", "dtaa", json!({})),
        core("Secert", "slip", "data", json!({})),
        elsewhere.clone(),
        first.clone(),
    ];
    assert_refused(
        &submit(&cluster, &file, &[]).await,
        &[
            "<stdin>:3: error: spec.ports[0].port: Invalid value: 99999",
            "<stdin>:4: error: dtaa: ",
            r#"<stdin>:5: error: kind: the cluster does not serve Secert in v1; did you mean "Secret"?"#,
            r#"<stdin>:6: error: metadata.namespace: namespaces "absent" not found"#,
            "<stdin>:7: error: metadata.name: tfjob.kubeflow.org/first is also defined at <stdin>:2",
            "nothing was applied",
        ],
    );
    let file = [
        elsewhere,
        first.clone(),
        settings.clone(),
        core("Namespace", "absent", "spec", json!({})),
    ];
    assert_has(
        &submit(&cluster, &file, &["--dry-run"]).await.success(),
        &["second passed the dry run"],
    );
    assert_refused(
        &submit(&cluster, &file, &["-n", "default"]).await,
        &["but --namespace is default"],
    );
    assert_eq!(everything().await, "");

    assert_eq!(
        submit(&cluster, &file, &[]).await.success(),
        "namespace/absent created\nconfigmap/settings created\n\
         tfjob.kubeflow.org/second created\ntfjob.kubeflow.org/first created\n"
    );
    let changed = core("ConfigMap", "settings", "data", json!({"a": "2"}));
    assert_refused(
        &submit(&cluster, &[changed.clone(), first], &[]).await,
        &["first already exists"],
    );
    assert_eq!(cluster.get("cm/settings").await.unwrap()["data"], settings["data"]);

    let mut generated = job(KUBEDL, "", 1, "true");
    generated["metadata"] = json!({"generateName": "run-"});
    let output = submit(&cluster, &[changed, generated], &[]).await.success();
    assert_has(&output, &["configmap/settings configured", "tfjob.training.kubedl.io/run-"]);
}

#[tokio::test]
async fn a_refusal_that_no_dry_run_shows_undoes_what_was_created() {
    let cluster = Private::start(Shape::ApiOnly).await;
    // Either job fits alone. No controller runs, so the quota's status is written here.
    let jobs = |count: &str| json!({"count/tfjobs.kubeflow.org": count});
    cluster
        .apply(&core("ResourceQuota", "one", "spec", json!({"hard": jobs("1")})).to_string())
        .await;
    let status = json!({"status": {"hard": jobs("1"), "used": jobs("0")}}).to_string();
    cluster.kubectl(&["patch", "quota/one", "--subresource=status", "-p", &status]).await.success();
    let kept = core("ConfigMap", "kept", "data", json!({}));
    cluster.apply(&kept.to_string()).await;

    let fresh = core("ConfigMap", "fresh", "data", json!({}));
    let file = [kept, fresh, job(KUBEFLOW, "a", 1, "true"), job(KUBEFLOW, "b", 1, "true")];
    let parts =
        ["<stdin>:4: cannot apply tfjob.kubeflow.org/b", "exceeded quota", "a deleted again"];
    assert_refused(&submit(&cluster, &file, &[]).await, &parts);
    let left = cluster.kubectl(&["get", "cm,tfjobs.kubeflow.org", "-o", "name"]).await.success();
    assert_eq!(left, "configmap/kept\n");
}

#[tokio::test]
async fn namesakes_are_told_apart_and_forbidden_kinds_are_passed_over() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let file = [
        job(KUBEFLOW, "twin", 1, "true"),
        job(KUBEDL, "twin", 1, "true"),
        job(KUBEDL, "only", 1, "true"),
    ];
    submit(&cluster, &file, &[]).await.success();

    let both = ["tfjob.kubeflow.org/twin", "tfjob.training.kubedl.io/twin"];
    assert_refused(&cluster.slipway(&["delete", "only", "tfjob/twin"]).await, &both);
    assert_refused(&cluster.slipway(&["delete", "only", "absent"]).await, &["no job absent"]);
    let listed = cluster.slipway(&["list", "-A", "-l", "test=only", "-o", "json"]).await.success();
    let listed: Value = serde_json::from_str(&listed).unwrap();
    assert_eq!(
        Vec::from_iter(listed["items"].as_array().unwrap().iter().map(|it| &it["apiVersion"])),
        [KUBEDL]
    );

    cluster
        .kubectl(&["create", "role", "r", "--verb=get,list", "--resource=tfjobs.kubeflow.org"])
        .await
        .success();
    cluster.kubectl(&["create", "rolebinding", "r", "--role=r", "--user=reader"]).await.success();
    let reader = cluster.kubeconfig_of(|user| user["as"] = "reader".into());
    let reader = format!("--kubeconfig={}", reader.path().display());
    let listed = eventually("the role to apply", async || {
        let output = cluster.slipway(&[&reader, "list"]).await;
        ensure!(output.code == Some(0), "{output:?}");
        Ok(output)
    })
    .await;
    assert_eq!(listed.stdout.lines().count(), 2, "{listed:?}");
    assert_has(&listed.stderr, &["you may not read", "tfjob.training.kubedl.io"]);
    assert_has(
        &cluster.slipway(&[&reader, "describe", "twin"]).await.success(),
        &["TFJob.kubeflow.org"],
    );
    assert_refused(&cluster.slipway(&[&reader, "list", "-A"]).await, &["forbidden"]);

    assert_refused(
        &cluster.slipway(&["wait", "only", "--timeout=1s"]).await,
        &["gave up after 1s"],
    );
    let deleted =
        cluster.slipway(&["delete", "tfjob.kubedl/twin", "absent", "--ignore-not-found"]).await;
    assert_eq!(deleted.success(), "tfjob.training.kubedl.io/twin deleted\n");
}
