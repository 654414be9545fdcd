//! An inventory covers only the namespaces listed.

use anyhow::ensure;
use serde_json::json;
use slipway_client::Phase;
use slipway_messages::internal::{Inventory, Report};
use slipway_messages::rest::Job;
use slipway_messages::stats::Stats;
use slipway_reconcile::{Kube, publish_inventory};
use slipway_resources::kinds::JobKind;
use slipway_tests::{Cluster, JobManifest, Signal, eventually};
use sqlx::PgPool;

use crate::history::account;
use crate::services::rig::{LIFE, Rig, context, empty_inventory, names, new_job, object_in, then};

async fn tells(rig: &Rig, uid: &str, story: &[&str]) {
    eventually(&format!("the events {story:?}"), async || {
        let (_, page) = rig.ask(&rig.cluster.access.token, &format!("jobs/{uid}/events")).await;
        let events: Vec<_> = serde_json::from_value(page["items"].clone())?;
        ensure!(names(&events) == story, "{:?}", names(&events));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn narrower_namespaces_delete_nothing_outside_them() {
    let rig = Rig::start().await;
    let (cluster, other) = (&rig.cluster, Cluster::join(rig.cluster.access.clone()).await);
    let training = cluster.serve("training", &["--kinds=JAXJob"]).await;
    let manifest = || JobManifest::workers("a", 1, "Never", "true");
    let (inside, outside) = (manifest().create(cluster).await, manifest().create(&other).await);
    for job in [&inside, &outside] {
        tells(&rig, &job.uid, &["created"]).await;
    }
    training.stop(Signal::TERM).await;
    cluster.slipway(&["delete", "a"]).await.success();
    // As an earlier release left it on the stream.
    rig.publish(&Inventory { kind: "JAXJob".into(), scope: None, ..empty_inventory(1 << 40) })
        .await;
    let narrower = format!("--namespaces={}", cluster.namespace);
    let training = cluster.serve("training", &["--kinds=JAXJob", &narrower]).await;
    tells(&rig, &inside.uid, &["created", "deleted"]).await;
    tells(&rig, &outside.uid, &["created"]).await;
    training.stop(Signal::TERM).await;

    // An account that may list jobs in neither: one namespace exists, and the other is gone.
    let token = account(cluster, "narrow", "list", "configmaps").await;
    let user = format!("--serviceaccount={}:narrow", cluster.namespace);
    cluster
        .kubectl(&["create", "clusterrole", "n", "--verb=list", "--resource=namespaces"])
        .await
        .success();
    cluster
        .kubectl(&["create", "clusterrolebinding", "n", "--clusterrole=n", &user])
        .await
        .success();
    let kubeconfig = kube::config::Kubeconfig::read_from(&cluster.access.kubeconfig).unwrap();
    let mut config =
        kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    (config.auth_info, config.proxy_url) =
        (serde_json::from_value(json!({"token": token})).unwrap(), None);
    let scopes = [other.namespace.clone(), "gone".to_owned()];
    let kube = Kube::new(config.try_into().unwrap(), 1).confined_to(&scopes);
    let mut orphan = new_job(&object_in(&other).await, "orphan", &LIFE[..1]);
    let barred = new_job(&orphan.object, "barred", &LIFE[..1]);
    "gone".clone_into(&mut orphan.object.namespace);
    tokio::join!(rig.store(&orphan), rig.store(&barred));
    let kind = JobKind::find("kubeflow.org/v1", "PyTorchJob").unwrap().api_resource();
    let context = context(cluster, &[]).await;
    eventually("NATS", async || Ok(context.bus().check()?)).await;
    let refusal = publish_inventory(&context, &kube, &kind).await.unwrap_err();
    assert!(refusal.to_string().contains("forbidden"), "{refusal}");
    tells(&rig, &orphan.object.uid, &["created", "deleted"]).await;
    tells(&rig, &barred.object.uid, &["created"]).await;
}

#[tokio::test]
async fn a_job_that_an_earlier_release_took_for_deleted_goes_on_and_counts_once() {
    let rig = Rig::start().await;
    let (running, ended) = (rig.job("running", &LIFE[..2]), rig.job("ended", &LIFE));
    tokio::join!(rig.store(&running), rig.store(&ended));
    rig.publish(&empty_inventory(100)).await;
    rig.published(7).await;
    assert!(rig.store(&running).await.deleted, "this release's inventory is to be believed");
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    sqlx::query("UPDATE jobs SET missing_version = NULL").execute(&database).await.unwrap();

    for job in [&running, &ended] {
        assert!(!rig.store(job).await.deleted);
    }
    let job: Job = rig.get(&format!("jobs/{}", running.object.uid)).await;
    assert_eq!((job.phase, job.deleted_at), (Phase::Running, None));
    let last = Report { deleted_at: Some(jiff::Timestamp::now()), ..then(&running, &LIFE[2..]) };
    rig.store(&last).await;
    assert!(rig.store(&then(&running, &[LIFE[1]; 5])).await.deleted);
    let story = ["created", "running", "deleted", "found", "succeeded", "deleted"];
    tells(&rig, &running.object.uid, &story).await;
    tells(&rig, &ended.object.uid, &["created", "running", "succeeded", "deleted", "found"]).await;
    let total = rig.get::<Stats>("stats").await.total;
    assert_eq!((total.created, total.succeeded, total.deleted), (2, 2, 0));
    assert_eq!(rig.published(11).await.len(), 11);
}
