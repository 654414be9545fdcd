//! The example, and the Ray manifests in the folder that `SLIPWAY_TEST_MANIFESTS` names.

use std::path::PathBuf;

use serde_json::{Value, json};
use slipway_resources::manifest;
use slipway_tests::ray::{LiveService, config};
use slipway_tests::{Private, Shape, example, run};

use super::clients::Client;

fn further_files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let roots = slipway_tests::manifest_folders();
    let found = roots.iter().find_map(|root| root.join(folder).read_dir().ok());
    assert!(roots.is_empty() || found.is_some(), "no folder has {folder}");
    let entries = found.into_iter().flatten();
    entries
        .map(|it| it.unwrap().path())
        .filter(|it| it.extension().is_some_and(|it| it == extension))
        .collect()
}

/// Waits until Kubernetes has taken every pod of the service's first cluster.
async fn gets_its_pods(service: &LiveService<'_>) {
    let status = service
        .until("to get a head", |status| {
            let cluster = &status.pending_service_status.ray_cluster_status;
            assert!(
                cluster.conditions.iter().all(|it| it.type_ != "ReplicaFailure"),
                "{cluster:#?}"
            );
            !cluster.head.pod_name.is_empty()
        })
        .await;
    let pending = status.pending_service_status;
    let workers = pending.ray_cluster_status.desired_worker_replicas as usize;
    service.has_pods(&pending.ray_cluster_name, 1 + workers).await;
}

#[tokio::test]
async fn each_manifest_gets_its_pods_or_is_refused_for_an_incremental_upgrade() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let [listen, certificate] = cluster.sandbox.register_webhook().await.unwrap();
    let _all = cluster.serve("all", &[&listen, &certificate]).await;
    let create = async |object: &Value| {
        run(cluster.command(cluster.access.kubectl(), &["create", "-f", "-"]), &object.to_string())
            .await
    };

    let example = example("ray-service.yaml");
    let incremental = example.replace(
        "\nspec:\n",
        "\nspec:\n  upgradeStrategy: {type: NewClusterWithIncrementalUpgrade}\n",
    );
    let further =
        further_files("ray", "yaml").into_iter().map(|it| std::fs::read_to_string(it).unwrap());
    for (number, text) in [example, incremental].into_iter().chain(further).enumerate() {
        // A file may leave the name of its account for its user to fill in.
        let text = text.replace("$KSA_NAME", "default");
        let mut objects = manifest::read(text.as_bytes()).unwrap().into_iter().map(|it| it.object);
        let mut service = objects.find(|object| object["kind"] == "RayService").unwrap();
        let name = format!("file-{number}");
        (service["metadata"]["name"], service["metadata"]["namespace"]) =
            (json!(name), json!(cluster.namespace));
        let (created, rendered) = (
            create(&service).await,
            cluster.slipway_with_input(&["render", "-f", "-"], &text).await,
        );
        if text.contains("NewClusterWithIncrementalUpgrade") {
            for refusal in [created, rendered] {
                let words =
                    "spec.upgradeStrategy.type: NewClusterWithIncrementalUpgrade is not supported";
                assert!(refusal.code == Some(1) && refusal.stderr.contains(words), "{refusal:?}");
            }
            continue;
        }
        created.success();
        assert!(rendered.success().contains("ray start --head"));
        gets_its_pods(&LiveService::named(&cluster, &name)).await;
    }

    // Bodies for the API. One for a bare cluster becomes a service.
    let read =
        |file: PathBuf| serde_json::from_slice::<Value>(&std::fs::read(file).unwrap()).unwrap();
    let mut bodies = Vec::from_iter(further_files("ray/api", "json").into_iter().map(read));
    bodies.sort_by_key(|body| body.get("clusterSpec").is_some());
    let (curl, namespace) = (Client::curl(&cluster).await, &cluster.namespace);
    for (number, mut body) in bodies.into_iter().enumerate() {
        body["namespace"] = json!(namespace);
        if body.get("clusterSpec").is_none() {
            curl.ok(
                "CreateComputeTemplate",
                json!({"namespace": namespace, "computeTemplate": body}),
            )
            .await;
            continue;
        }
        let name = format!("body-{number}");
        body["name"] = json!(name);
        body.as_object_mut().unwrap().entry("serveConfigV2").or_insert(config("a").into());
        curl.ok("CreateRayService", json!({"namespace": namespace, "service": body})).await;
        gets_its_pods(&LiveService::named(&cluster, &name)).await;
    }
}
