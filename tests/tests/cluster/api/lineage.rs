//! Lineage, runs and progress as different readers get them. The test plays the reconcilers.

use jiff::Timestamp;
use serde_json::json;
use slipway_kinds::Kind;
use slipway_messages::internal::Report;
use slipway_messages::lineage::{BuildRun, IMAGE, Predecessor};
use slipway_messages::progress::Progress;
use slipway_resources::lifecycle::Phase;
use slipway_tests::Cluster;

use super::{Caller, each};
use crate::services::rig::{LIFE, Rig, object_in};

fn named(report: &Report) -> Option<Predecessor> {
    let it = report.object.clone();
    Some(Predecessor { api_version: it.api_version, kind: it.kind, name: it.name, uid: it.uid })
}

fn digest(digit: &str) -> String {
    format!("sha256:{}", digit.repeat(64))
}

/// A run that came after this work, and whose digest is made of this digit.
fn run(digit: &str, after: &Report) -> BuildRun {
    BuildRun {
        phase: Phase::Succeeded,
        reason: "FastPath".into(),
        finished_at: format!("2020-01-01T00:00:0{digit}Z").parse().unwrap(),
        image: Some(format!("registry/iris:v1@{}", digest(digit))),
        after: named(after),
        ..BuildRun::default()
    }
}

#[tokio::test]
async fn a_chain_leads_back_from_deleted_work_as_far_as_its_reader_may_see() {
    let rig = Rig::start().await;
    let (cluster, other) = (&rig.cluster, Cluster::join(rig.cluster.access.clone()).await);
    let admin = Caller::administrator(cluster, &rig.server.url);
    let deleted = |kind: Kind, name: &str| {
        let mut report = rig.job(name, &LIFE);
        (report.object.api_version, report.object.kind) =
            (kind.api_version().into(), kind.name().into());
        Report { deleted_at: Some(Timestamp::now()), ..report }
    };
    let torch = Kind::find("kubeflow.org/v1", "PyTorchJob").unwrap();
    let prepare = deleted(torch, "prepare");
    let progress =
        Some(Progress { time: Timestamp::now(), percent: Some(40), ..Progress::default() });
    let train = Report { after: named(&prepare), progress, ..deleted(torch, "train") };
    let mut foreign = deleted(torch, "foreign");
    let theirs = object_in(&other).await;
    (foreign.object.namespace, foreign.object.namespace_uid) =
        (theirs.namespace, theirs.namespace_uid);
    // The request has been edited twice since it made the image that the service runs.
    let runs = vec![run("1", &train), run("2", &foreign), run("3", &prepare)];
    let build = Report { after: named(&prepare), runs, ..deleted(Kind::BentoRequest, "build") };
    let mut service = deleted(Kind::RayService, "serve");
    service.details.insert(IMAGE.into(), format!("registry/iris@{}", digest("1")));
    let mut plain = Report { after: named(&train), ..deleted(Kind::RayService, "plain") };
    plain.details.insert(IMAGE.into(), "rayproject/ray:2".into());
    // These name only the tag. One started after the first run, and one before any.
    let by_tag = |name, second| {
        let details = [(IMAGE.into(), "registry/iris:v1".into())].into();
        let started_at = format!("2020-01-01T00:00:0{second}Z").parse().ok();
        Report { details, started_at, ..deleted(Kind::RayService, name) }
    };
    let (tagged, early) = (by_tag("tagged", 1), by_tag("early", 0));
    let (mut egg, mut hen) = (deleted(torch, "egg"), deleted(torch, "hen"));
    (egg.after, hen.after) = (named(&hen), named(&egg));
    for report in
        [&prepare, &train, &foreign, &build, &service, &plain, &tagged, &early, &egg, &hen]
    {
        rig.store(report).await;
    }

    let (read, services) = ("get,list", "rayservices");
    let builder = admin.with_role(cluster, "builder", read, "rayservices,bentorequests").await;
    let server = admin.with_role(cluster, "server", read, services).await;
    let stranger = admin.with_role(&other, "stranger", read, "rayservices,bentorequests").await;
    let of = |report: &Report| format!("jobs/{}/lineage", report.object.uid);
    let image = |image: &str| format!("lineage?image={image}&namespace={}", cluster.namespace);
    for (caller, path, names, incomplete) in [
        (&admin, of(&service), "serve build train prepare", false),
        (&admin, of(&plain), "plain train prepare", false),
        (&admin, of(&tagged), "tagged build train prepare", false),
        (&admin, of(&early), "early", false),
        (&admin, of(&build), "build prepare", false),
        (&admin, of(&egg), "egg hen", true),
        (&admin, image(&digest("1")), "build train prepare", false),
        (&admin, image(&digest("2")), "build", true),
        (&admin, image("registry/iris:v1"), "build prepare", false),
        (&builder, of(&service), "serve build", true),
        (&builder, image(&digest("1")), "build", true),
        (&server, of(&service), "serve", true),
    ] {
        let chain = caller.ok(&path).await;
        let found = (each(&chain["steps"], "/job/name").join(" "), &chain["incomplete"]);
        assert_eq!(found, (names.to_owned(), &json!(incomplete)), "{path}");
        for hidden in [&train, &foreign].iter().filter(|it| !names.contains(&it.object.name)) {
            assert!(!chain.to_string().contains(&hidden.object.uid), "{chain}");
        }
    }
    let own = format!("lineage?image={}&namespace={}", digest("1"), other.namespace);
    for (path, status) in
        [(of(&service), 404), (image(&digest("1")), 403), (own, 404), (image("sha256:1"), 400)]
    {
        assert_eq!(stranger.get(&path).await.0, status, "{path}");
    }

    let runs = format!("jobs/{}/runs", build.object.uid);
    assert_eq!(each(&admin.ok(&runs).await["items"], "/after/name"), ["prepare", "", "train"]);
    let first = builder.ok(&format!("{runs}?pageSize=2")).await;
    assert_eq!(each(&first["items"], "/after/name"), ["prepare", ""]);
    let token = first["nextPageToken"].as_str().unwrap();
    let last = builder.ok(&format!("{runs}?pageToken={token}")).await;
    assert_eq!(last, json!({"items": [BuildRun { after: None, ..run("1", &train) }]}));
    let progress = admin.ok(&format!("jobs/{}/progress", train.object.uid)).await;
    assert_eq!(progress["items"][0]["percent"], 40);
}
