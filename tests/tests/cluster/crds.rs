//! Every CRD installs and upgrades in each way that clusters are managed.

use std::fs;

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_resources::manifest;
use slipway_tests::{Cluster, Private, Shape, eventually, run};

const JOB: &str = "jaxjobs.kubeflow.org/kept";

/// Installs an earlier release's CRDs and then the current ones, both through `apply`.
async fn upgrade_keeps_jobs(apply: impl AsyncFn(&Cluster, &str)) {
    let cluster = Private::start(Shape::ApiOnly).await;
    let current = cluster.slipway(&["crds"]).await.success();
    let documents = manifest::read(current.as_bytes()).unwrap();
    let crds = Vec::from_iter(documents.into_iter().map(|document| document.object));
    run(cluster.command(cluster.access.kubectl(), &["delete", "-f", "-"]), &current)
        .await
        .success();

    let earlier = crds.iter().cloned().map(|mut crd| {
        let version = &mut crd["spec"]["versions"][0];
        version["additionalPrinterColumns"] = json!([]);
        let fields = &mut version["schema"]["openAPIV3Schema"]["properties"];
        fields["status"] = json!({"type": "object", "properties": {"retired": {"type": "string"}}});
        format!("---\n{crd}\n")
    });
    apply(&cluster, &String::from_iter(earlier)).await;
    let spec = json!({"jaxReplicaSpecs": {"Worker": {"replicas": 2}}});
    let job = json!({
        "apiVersion": "kubeflow.org/v1", "kind": "JAXJob", "metadata": {"name": "kept"}, "spec": spec,
    });
    eventually("the kind to be served", async || {
        let create = cluster.command(cluster.access.kubectl(), &["create", "-f", "-"]);
        run(create, &job.to_string()).await.ok()
    })
    .await;
    let before = cluster.get(JOB).await.unwrap();

    apply(&cluster, &current).await;
    let stored = cluster.get("crds").await.unwrap();
    for crd in &crds {
        let name = &crd["metadata"]["name"];
        let named = |stored: &&Value| stored["metadata"]["name"] == *name;
        let stored = stored["items"].as_array().unwrap().iter().find(named).unwrap();
        assert!(stored["spec"]["versions"] == crd["spec"]["versions"], "{name} is not current");
    }
    eventually("the new columns", async || {
        let table = cluster.kubectl(&["get", JOB]).await.ok()?;
        ensure!(table.contains("STATE"), "{table}");
        Ok(())
    })
    .await;
    assert_eq!(cluster.get(JOB).await.unwrap(), before);
}

async fn kubectl_apply(cluster: &Cluster, how: &str, crds: &str) {
    let apply = cluster.command(cluster.access.kubectl(), &["apply", how, "-f", "-"]);
    run(apply, crds).await.success();
}

#[tokio::test]
async fn client_side_apply_upgrades_them() {
    upgrade_keeps_jobs(async |c, crds| kubectl_apply(c, "--server-side=false", crds).await).await;
}

#[tokio::test]
async fn server_side_apply_upgrades_them() {
    upgrade_keeps_jobs(async |c, crds| kubectl_apply(c, "--server-side=true", crds).await).await;
}

/// As templates, since Helm never upgrades a chart's `crds/`. The release must fit in one Secret.
#[tokio::test]
async fn helm_upgrades_them() {
    let (helm, chart) =
        (slipway_sandbox::deploying::program("helm").await.unwrap(), tempfile::tempdir().unwrap());
    let chart = chart.path();
    fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: crds, version: 1.0.0}").unwrap();
    fs::create_dir(chart.join("templates")).unwrap();
    upgrade_keeps_jobs(async |cluster, crds| {
        fs::write(chart.join("templates/crds.yaml"), crds).unwrap();
        let mut upgrade = cluster.command(&helm, &["upgrade", "--install", "crds"]);
        upgrade.arg(chart);
        run(upgrade, "").await.success();
    })
    .await;
}
