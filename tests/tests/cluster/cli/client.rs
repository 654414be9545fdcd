//! The Rust client.

use std::fmt::Debug;
use std::pin::pin;

use futures::TryStreamExt;
use kube::api::{Patch, PostParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use slipway_client::training::{kubedl, kubeflow};
use slipway_client::{Credentials, Error, EventFilter, JobFilter, Outcome, Phase, Server};
use slipway_tests::{Cluster, Private, Shape, example};

use super::{KUBEDL, KUBEFLOW, job};

#[tokio::test]
async fn a_typed_job_is_run_waited_for_and_found_in_history() {
    let cluster = Cluster::shared().await;
    let jobs = Api::<kubeflow::TFJob>::default_namespaced(cluster.client.clone());
    let typed = serde_json::from_value(job(KUBEFLOW, "typed", 1, "true")).unwrap();
    let created = jobs.create(&PostParams::default(), &typed).await.unwrap();
    let finished = slipway_client::wait(&jobs, &created).await.unwrap();
    assert_eq!(finished.status.unwrap().slipway.unwrap().phase, Phase::Succeeded);

    let credentials = Credentials::token(&cluster.access.token).unwrap();
    let server = Server::new(&cluster.access.url, credentials).unwrap();
    let uid = created.uid().unwrap();
    let mut filter = EventFilter::default();
    (filter.uid, filter.follow) = (Some(uid.clone()), true);
    let mut events = pin!(server.events(filter).await.unwrap());
    while events.try_next().await.unwrap().unwrap().1.name() != "succeeded" {}

    let mut filter = JobFilter::default();
    filter.namespace = Some(cluster.namespace.clone());
    assert_eq!(server.jobs(&filter).await.unwrap().items[0].uid, uid);
    assert_eq!(server.attempts(&uid).await.unwrap()[0].outcome, Outcome::Succeeded);
    assert_eq!(server.manifest(&uid).await.unwrap()["spec"], json!(created.spec));
    assert_eq!(server.job("no/such?uid").await.unwrap(), None);
}

#[tokio::test]
async fn waiting_is_for_one_job_and_not_for_its_namesake() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let jobs = Api::<kubedl::TFJob>::default_namespaced(cluster.client.clone());
    let manifest = job(KUBEDL, "a", 1, "true");
    let typed = serde_json::from_value(manifest.clone()).unwrap();
    let first = jobs.create(&PostParams::default(), &typed).await.unwrap();
    assert_eq!(json!(first.spec), manifest["spec"]);

    let mut versions = pin!(slipway_client::watch(&jobs, &first));
    assert_eq!(versions.try_next().await.unwrap().as_ref(), Some(&first));
    jobs.delete("a", &Default::default()).await.unwrap();
    assert_eq!(versions.try_collect::<Vec<_>>().await.unwrap().len(), 1);
    assert!(matches!(slipway_client::wait(&jobs, &first).await, Err(Error::Deleted)));

    let second = jobs.create(&PostParams::default(), &typed).await.unwrap();
    let failed = json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}});
    let failed = jobs.patch_status("a", &Default::default(), &Patch::Merge(failed)).await.unwrap();
    assert!(matches!(slipway_client::wait(&jobs, &first).await, Err(Error::Deleted)));
    assert_eq!(slipway_client::wait(&jobs, &second).await.unwrap(), failed);
}

#[tokio::test]
async fn a_typed_job_is_updated_patched_listed_and_deleted_with_its_kind() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let jobs = Api::<kubeflow::TFJob>::default_namespaced(cluster.client.clone());
    let (post, all) = (PostParams::default(), kube::api::ListParams::default());
    let typed = serde_json::from_value(job(KUBEFLOW, "a", 1, "true")).unwrap();
    let mut job = jobs.create(&post, &typed).await.unwrap();
    job.labels_mut().insert("updated".into(), "yes".into());
    let mut job = jobs.replace("a", &post, &job).await.unwrap();
    job.status.get_or_insert_default().model_version_name = Some("m".into());
    jobs.replace_status("a", &post, &job).await.unwrap();
    let patch = Patch::Merge(json!({"spec": {"runPolicy": {"backoffLimit": 9}}}));
    jobs.patch("a", &Default::default(), &patch).await.unwrap();

    let stored = jobs.get("a").await.unwrap();
    assert_eq!(
        (&stored.status, &json!(stored.spec)["runPolicy"]["backoffLimit"]),
        (&job.status, &json!(9))
    );
    assert_eq!(jobs.list(&all.clone().labels("updated")).await.unwrap().items, [stored]);
    jobs.delete_collection(&Default::default(), &all).await.unwrap();
    assert_eq!(jobs.list(&all).await.unwrap().items, []);
}

/// Creates the kind's first object in an example, and finds it again with the same spec.
async fn round_trip<K>(api: Api<K>, file: &str)
where
    K: kube::Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    let documents = slipway_resources::manifest::read(example(file).as_bytes()).unwrap();
    let mut object =
        documents.into_iter().find(|it| it.object["kind"] == *K::kind(&())).unwrap().object;
    object["metadata"]["namespace"].take();
    let typed: K = serde_json::from_value(object).unwrap();
    let created = api.create(&PostParams::default(), &typed).await.unwrap();
    let listed = api.list(&Default::default()).await.unwrap().items;
    assert_eq!(json!(listed), json!([created]));
    assert!(json!(created)["spec"].as_object().is_some_and(|spec| !spec.is_empty()));
}

#[tokio::test]
async fn the_other_kinds_have_types_too() {
    use slipway_client::{bento, notification, queue, ray};
    let cluster = Private::start(Shape::ApiOnly).await;
    let client = || cluster.client.clone();
    round_trip(Api::<queue::Queue>::all(client()), "queues.yaml").await;
    round_trip(Api::<ray::RayService>::default_namespaced(client()), "ray-service.yaml").await;
    round_trip(Api::<ray::RayJob>::default_namespaced(client()), "ray-job.yaml").await;
    let requests = Api::<bento::BentoRequest>::default_namespaced(client());
    round_trip(requests, "bento-request.yaml").await;
    let notifications = Api::<notification::Notification>::default_namespaced(client());
    round_trip(notifications, "notification.yaml").await;

    let spec =
        bento::BentoSpec { tag: Some("a:1".into()), image: "a".into(), ..Default::default() };
    let bentos = Api::<bento::Bento>::default_namespaced(client());
    let created =
        bentos.create(&PostParams::default(), &bento::Bento::new("a", spec.clone())).await;
    assert_eq!(created.unwrap().spec, spec);
}
