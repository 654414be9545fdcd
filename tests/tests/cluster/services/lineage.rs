//! What history keeps of where work came from: outcomes, the runs of builds, and code.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use slipway_kinds::Kind;
use slipway_messages::internal::{CodePart, Manifest, OutcomeAnswer, OutcomeQuery, Report, Stored};
use slipway_messages::lineage::{BuildRun, CODE, IMAGE, Predecessor};
use slipway_resources::code;
use slipway_resources::lifecycle::EventName::{Created, Failed, Running, Succeeded};
use slipway_resources::lifecycle::Phase;
use slipway_store::{Filter, Settings, Store, Visible};
use slipway_tests::{Private, Shape, soon};
use sqlx::PgPool;

use super::rig::{LIFE, Rig, then};

const DAY: Duration = Duration::from_hours(24);

fn named(report: &Report) -> Predecessor {
    let it = report.object.clone();
    Predecessor { api_version: it.api_version, kind: it.kind, name: it.name, uid: it.uid }
}

fn of_kind(kind: Kind, mut report: Report) -> Report {
    report.object.api_version = kind.api_version().into();
    report.object.kind = kind.name().into();
    report
}

fn elsewhere(mut report: Report) -> Report {
    report.object.namespace_uid = "another".into();
    report
}

fn long_gone(report: &Report) -> Report {
    Report { deleted_at: Some(Timestamp::now() - SignedDuration::from_hours(48)), ..report.clone() }
}

fn image(digit: char) -> String {
    format!("registry/iris:v1@sha256:{}", String::from(digit).repeat(64))
}

/// The build's next report, which holds only its new run.
fn built(build: &Report, reason: &str, digit: char) -> Report {
    let next = then(build, &[Running, Succeeded]);
    let run = BuildRun {
        phase: Phase::Succeeded,
        reason: reason.into(),
        finished_at: next.transitions.last().unwrap().time,
        image: Some(image(digit)),
        after: build.after.clone(),
        ..BuildRun::default()
    };
    Report { runs: vec![run], ..next }
}

fn builds(namespace_uid: Option<&str>) -> Filter {
    let visible =
        Visible { kind: Kind::BentoRequest, namespace_uid: namespace_uid.map(Into::into) };
    Filter { visible: vec![visible], ..Filter::default() }
}

async fn rows(database: &PgPool, table: &str) -> i64 {
    let count = sqlx::AssertSqlSafe(format!("SELECT count(*) FROM {table}"));
    sqlx::query_scalar(count).fetch_one(database).await.unwrap()
}

#[tokio::test]
async fn an_image_leads_back_to_its_job_for_as_long_as_it_is_served() {
    let rig = Rig::start().await;
    let (store, database) = rig.database().await;
    let train = rig.job("train", &LIFE);
    let request = |name| of_kind(Kind::BentoRequest, rig.job(name, &[Created]));
    let finder = built(&elsewhere(request("finder")), "Existing", 'a');
    let first = built(&Report { after: Some(named(&train)), ..request("build") }, "FullBuild", 'a');
    let edited = built(&Report { after: None, ..first.clone() }, "FastPath", 'b');
    let mut rewritten = first.clone();
    rewritten.runs[0].image = Some(image('c'));
    for report in [&train, &finder, &first, &edited, &rewritten] {
        rig.store(report).await;
    }
    let uid = &first.object.uid;
    let announced = rig.history(&first).await.into_iter().filter_map(|event| event.data.image);
    assert_eq!(Vec::from_iter(announced), [image('a'), image('b')]);
    let newest = store.build_runs(uid, None, 1).await.unwrap();
    assert_eq!((&newest.items, newest.has_more), (&edited.runs, true));
    let before = Some(newest.items[0].finished_at);
    assert_eq!(store.build_runs(uid, before, 1).await.unwrap().items, first.runs);
    assert_eq!(store.latest_image_run(uid).await.unwrap().as_ref(), edited.runs.first());

    let origin = async |image: &str, visible| {
        let found = store.image_origin(&image.parse().unwrap(), &builds(visible), None).await;
        found.unwrap().map(|(build, run)| format!("{} {}", build.job.name, run.reason))
    };
    assert_eq!(origin(&image('a'), None).await.unwrap(), "build FullBuild");
    assert_eq!(origin(&image('a'), Some("another")).await.unwrap(), "finder Existing");
    assert_eq!(origin("registry/iris:v1", None).await.unwrap(), "build FastPath");
    assert_eq!(origin(&image('b'), Some("another")).await, None);
    assert_eq!(origin(&image('c'), None).await, None);
    for (build, is_found) in [(&first, true), (&finder, false)] {
        let build = store.record(&build.object.uid).await.unwrap().unwrap();
        assert_eq!(store.predecessor(&build, &named(&train)).await.unwrap().is_some(), is_found);
    }
    assert_eq!(store.record(uid).await.unwrap().unwrap().job.after, None);

    let mut service = of_kind(Kind::RayService, rig.job("service", &LIFE[..2]));
    service.details.insert(IMAGE.into(), image('a'));
    let (awaited, foreign) = (rig.job("awaited", &LIFE), elsewhere(rig.job("foreign", &LIFE)));
    let waits = |name, other| Report { after: Some(named(other)), ..rig.job(name, &[Created]) };
    for report in [&service, &waits("waiter", &awaited), &waits("stranger", &foreign)] {
        rig.store(report).await;
    }
    for report in [&train, &edited, &awaited, &foreign] {
        rig.store(&long_gone(report)).await;
    }
    let left_after_pruning = async || {
        rig.drain_outbox(&database).await;
        store.prune(DAY, 100).await.unwrap();
        rig.job_names("sort=name").await.join(" ")
    };
    assert_eq!(left_after_pruning().await, "awaited build finder service stranger train waiter");
    rig.store(&long_gone(&service)).await;
    assert_eq!(left_after_pruning().await, "awaited finder stranger waiter");
    assert_eq!(rows(&database, "build_runs").await, 1);

    // What became of work that is gone.
    let mut failed = rig.job("awaited", &[Created, Failed]);
    failed.message = "Pod a-0 exited with code 3 (Error): hush".into();
    let asker = rig.job("awaited", &[Created]);
    for report in [&failed, &elsewhere(rig.job("awaited", &LIFE)), &asker] {
        rig.store(report).await;
    }
    let ask = async |kind: &str, uid: Option<&String>| {
        let mut answers = rig.bus.subscribe::<OutcomeAnswer>().await.unwrap();
        let query = OutcomeQuery {
            asker: asker.object.clone(),
            name: "awaited".into(),
            kinds: vec![("kubeflow.org/v1".into(), kind.into())],
            uid: uid.cloned(),
        };
        rig.bus.send(&query).await.unwrap();
        soon("history's answer", answers.next()).await.unwrap().found
    };
    let [latest] = &ask("PyTorchJob", None).await[..] else { panic!("not one answer") };
    assert_eq!(
        (&latest.work, latest.phase, latest.deleted),
        (&named(&failed), Phase::Failed, false)
    );
    assert_eq!(latest.message, "Pod a-0 exited with code 3 (Error).");
    let by_uid = ask("PyTorchJob", Some(&awaited.object.uid)).await;
    assert_eq!((by_uid[0].phase, by_uid[0].deleted), (Phase::Succeeded, true));
    assert_eq!(ask("TFJob", None).await, []);
}

#[tokio::test]
async fn equal_code_is_stored_once_and_goes_with_the_last_job_that_has_it() {
    let rig = Rig::start().await;
    let (store, database) = rig.database().await;
    let mut random = fastrand::Rng::with_seed(1);
    let archive = Vec::from_iter((0..code::PART_BYTES + 10).map(|_| random.u8(..)));
    let send = async |job: &Report, index: u32, bytes: &[u8]| {
        let mut answers = rig.bus.subscribe::<Stored>().await.unwrap();
        let (cluster, uid) = ("default".into(), job.object.uid.clone());
        let part = CodePart { cluster, uid, index, count: 2, data: BASE64_STANDARD.encode(bytes) };
        rig.publish(&part).await;
        while soon("history's answer", answers.next()).await.unwrap().logs != [part.key()] {}
    };
    let job = |name| {
        let mut job = rig.job(name, &LIFE);
        job.details.insert(CODE.into(), code::digest(&archive));
        job
    };
    let [one, two, partial, unreported] = ["one", "two", "partial", "unreported"].map(job);
    let (start, end) = archive.split_at(code::PART_BYTES);
    for job in [&one, &two] {
        send(job, 1, end).await;
        rig.store(job).await;
        send(job, 0, start).await;
    }
    send(&one, 1, b"a later edit").await;
    send(&partial, 0, start).await;
    rig.store(&partial).await;
    rig.publish(&Manifest::new("default", &unreported.object.uid, 1, "{}")).await;
    send(&unreported, 0, b"stray").await;
    let code_of = async |job: &Report| store.code(&job.object.uid).await.unwrap();
    assert!(code_of(&one).await.as_ref() == Some(&archive));
    assert!(code_of(&partial).await.is_none(), "a digest alone gives nobody another's code");
    assert_eq!((rows(&database, "code_blobs").await, rows(&database, "unreported").await), (3, 1));

    rig.store(&long_gone(&one)).await;
    rig.drain_outbox(&database).await;
    assert!(store.erase(&one.object.uid, "admin").await.unwrap());
    assert!(code_of(&two).await.as_ref() == Some(&archive));
    for job in [&two, &partial] {
        rig.store(&long_gone(job)).await;
    }
    rig.drain_outbox(&database).await;
    store.prune(DAY, 100).await.unwrap();
    assert_eq!(rows(&database, "code_blobs").await, 1);
    store.prune(Duration::ZERO, 100).await.unwrap();
    for table in ["code_blobs", "code_parts", "manifests", "unreported"] {
        assert_eq!(rows(&database, table).await, 0, "{table}");
    }
}

#[tokio::test]
async fn an_upgrade_makes_a_run_of_each_stored_image() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    sqlx::migrate!("../migrations").run_to(8, &database).await.unwrap();
    let store_old = sqlx::query(
        r#"WITH event AS (
               INSERT INTO events (cluster, id, subject, payload, uid, sequence)
               VALUES ('default', 'e', 'slipway.events.v1.a.bentorequest.old.succeeded',
                       '{"time": "2026-01-01T00:01:00Z", "data": {"reason": "FullBuild"}}', 'u', 3))
           INSERT INTO jobs (cluster, uid, namespace, namespace_uid, name, api_version, kind, phase,
                             reason, message, labels, resources, details, pods, retries, created_at,
                             started_at, version, transition, sequence)
           VALUES ('default', 'u', 'a', 'a', 'old', $1, 'BentoRequest', 'Succeeded', '', '', '{}', '{}',
                   jsonb_build_object('image', $2::text, 'bentoTag', 'iris:v1'),
                   '{"desired": 0, "active": 0, "succeeded": 0, "failed": 0}', 0, '2026-01-01Z',
                   '2026-01-01Z', 1, 3, 3)"#,
    );
    let store_old = store_old.bind(Kind::BentoRequest.api_version()).bind(image('a'));
    store_old.execute(&database).await.unwrap();

    let database_url = cluster.access.database_url.parse().unwrap();
    let store = Store::open(&Settings { database_url }, "default").unwrap();
    store.migrate().await.unwrap();
    let found = store.image_origin(&image('a').parse().unwrap(), &builds(None), None).await;
    let (build, run) = found.unwrap().unwrap();
    assert_eq!((&*build.job.name, build.job.time), ("old", None));
    let expected = BuildRun {
        phase: Phase::Succeeded,
        reason: "FullBuild".into(),
        started_at: "2026-01-01T00:00:00Z".parse().ok(),
        finished_at: "2026-01-01T00:01:00Z".parse().unwrap(),
        bento_tag: "iris:v1".into(),
        image: Some(image('a')),
        ..BuildRun::default()
    };
    assert_eq!(run, expected);
}
