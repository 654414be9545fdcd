use anyhow::ensure;
use serde_json::json;
use slipway_tests::{Private, Shape, eventually, run};

use super::{KUBEDL, KUBEFLOW, assert_has, assert_refused, job, submit};

#[tokio::test]
async fn the_crds_install_either_way_and_their_absence_is_explained() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let crds = cluster.slipway(&["crds"]).await.success();
    let kubectl = async |args: &[&str], input: &str| {
        run(cluster.command(cluster.access.kubectl(), args), input).await
    };
    let tiny = job(KUBEFLOW, "tiny", 1, "true");

    for how in ["--server-side=false", "--server-side=true"] {
        kubectl(&["delete", "-f", "-"], &crds).await.success();
        eventually("the kinds to be gone", async || {
            let listed = cluster.slipway(&["list"]).await;
            let submitted = submit(&cluster, std::slice::from_ref(&tiny), &[]).await;
            for output in [listed, submitted] {
                ensure!(
                    output.stderr.contains("`slipway crds | kubectl apply -f -`"),
                    "{output:?}"
                );
            }
            Ok(())
        })
        .await;
        let applied = kubectl(&["apply", how, "-f", "-"], &crds).await;
        assert_eq!(applied.stderr, "");
        assert_eq!(applied.success().lines().count(), slipway_kinds::crds().len());
        kubectl(&["wait", "--for=condition=Established", "-f", "-"], &crds).await.success();
    }

    // One kind that is not served does not hide the others.
    cluster.kubectl(&["delete", "crd", "jaxjobs.kubeflow.org"]).await.success();
    eventually("the job", async || submit(&cluster, std::slice::from_ref(&tiny), &[]).await.ok())
        .await;
    assert_has(
        &cluster.slipway(&["list"]).await.success(),
        &["tiny", "TFJob.kubeflow.org", "Pending"],
    );
    assert_has(
        &cluster.slipway(&["describe", "tiny"]).await.success(),
        &["no controller has picked"],
    );
}

#[tokio::test]
async fn the_api_server_stores_jobs_as_it_does_upstreams() {
    let cluster = Private::start(Shape::ApiOnly).await;
    for (api_version, stored, run_policy) in [
        (KUBEFLOW, "tfjob.kubeflow.org/a", json!({"suspend": false})),
        (KUBEDL, "tfjob.training.kubedl.io/a", json!(null)),
    ] {
        let mut job = job(api_version, "a", 1, "true");
        job["spec"]["tfReplicaSpecs"]["Worker"]["template"]["spec"]["newerField"] = true.into();
        cluster.apply(&job.to_string()).await;
        let spec = cluster.get(stored).await.unwrap()["spec"].take();
        assert_eq!(spec["tfReplicaSpecs"], job["spec"]["tfReplicaSpecs"]);
        assert_eq!(spec["runPolicy"], run_policy);

        job["spec"]["tfReplicaSpecs"]["Worker"]["template"]["apiVersion"] = "v1".into();
        let create = cluster.command(cluster.access.kubectl(), &["create", "-f", "-"]);
        assert_refused(
            &run(create, &job.to_string()).await,
            &["unknown field", "template.apiVersion"],
        );
    }

    let spec = json!({"jaxReplicaSpecs": {"Worker": {"replicas": 1}}});
    let jax =
        json!({"apiVersion": KUBEFLOW, "kind": "JAXJob", "metadata": {"name": "b"}, "spec": spec});
    cluster.apply(&jax.to_string()).await;
    cluster.kubectl(&["scale", "jaxjob/b", "--replicas=3"]).await.success();
    assert_eq!(
        cluster.get("jaxjob/b").await.unwrap()["spec"]["jaxReplicaSpecs"]["Worker"]["replicas"],
        3
    );
}
