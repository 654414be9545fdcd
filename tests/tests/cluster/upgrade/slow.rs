//! The story of one upgrade, from the first release and its NATS to the present ones.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::symlink;

use anyhow::ensure;
use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_client::{Event, Phase};
use slipway_resources::kinds::{Framework, Group};
use slipway_sandbox::Nats;
use slipway_tests::bento::{FileServer, Root, Sample};
use slipway_tests::ray::{LiveService, has_events};
use slipway_tests::{
    Cluster, LiveJob, Options, Private, Shape, Signal, eventually, options, run, slipway_binary,
};

use super::readers::{Durable, Notified};
use super::record::{Answers, events_after, pods, rest};
use super::release;
use super::work::{self, job, raise};
use crate::ray::slow::{answers, prepare};

const JAX: (Group, Framework) = (Group::Kubeflow, Framework::Jax);
const PYTORCH: (Group, Framework) = (Group::Kubeflow, Framework::PyTorch);
const KUBEDL_TF: (Group, Framework) = (Group::KubeDl, Framework::TensorFlow);
const WORKER: &[&str] = &["Worker"];
const QUEUED_LIFE: &str = "created queued admitted running succeeded";

/// Both namespaces, and the work that is under way in them when the upgrade comes.
struct Scene<'a> {
    plain: &'a Cluster,
    queued: &'a Cluster,
    file_server: &'a FileServer,
    /// The UIDs of the work that has ended.
    finished: Vec<String>,
    /// Of both groups. The last has used a retry.
    running: [LiveJob; 3],
    /// It ends while no release runs.
    unwatched: LiveJob,
    /// The one that holds the quota, and the one that waits for it.
    in_queue: [LiveJob; 2],
    build: String,
    service: LiveService<'a>,
}

#[tokio::test]
async fn an_upgrade_from_the_first_release_loses_nothing_and_restarts_nothing() {
    let home = tempfile::tempdir().unwrap();
    let installed = home.path().join("slipway");
    symlink(release::binary(release::FIRST).await, &installed).unwrap();
    let first = Options { slipway: installed.clone(), nats: Nats::V2_9, ..options(Shape::Node) };
    let mut sandbox = Private::start_with(first).await;
    let [plain, queued] =
        &[Cluster::join(sandbox.access.clone()).await, Cluster::join(sandbox.access.clone()).await];
    let file_server = FileServer::start(plain);
    let [listen, certificate] = sandbox.sandbox.register_webhook().await.unwrap();
    let allow = format!("--allow-hosts={}", file_server.address.split_once(':').unwrap().0);
    let flags = [&*listen, &certificate, &allow];
    let old = sandbox.serve("all", &flags).await;

    let notified = Notified::subscribe(plain).await;
    let mut durable = Durable::create(plain).await;
    let scene = Scene::set(plain, queued, &file_server).await;
    notified.has_had(&ids_in(&plain.namespace, &events_after(plain, 0).await)).await;
    // Both readers fall behind, so that the next release must resume from their cursors.
    notified.0.lock().is_down = true;
    let unheard = job(plain, JAX, "unheard", WORKER, "true").await;
    comes_to(plain, &unheard.uid, "succeeded").await;
    Notified::is(plain, "Retrying").await;
    durable.read_until(plain, "some events", |read| read.len() == 10).await;

    let upgraded_at = Timestamp::now();
    let answered = scene.lasting_answers(upgraded_at).await;
    let (events, pods_before) = (events_after(plain, 0).await, pods(plain).await);
    let next_page = rest(plain, "jobs?sort=oldest&pageSize=2").await["nextPageToken"].take();
    let next_page =
        format!("jobs?sort=oldest&pageSize=2&pageToken={}", next_page.as_str().unwrap());
    let page = uids(&rest(plain, &next_page).await);

    // As in `helm upgrade`, the first release still runs when the CRDs and the schema change.
    let crds = plain.slipway(&["crds"]).await.success();
    let apply = plain.command(plain.access.kubectl(), &["apply", "--server-side", "-f", "-"]);
    run(apply, &crds).await.success();
    plain.slipway(&["migrate"]).await.success();
    answered.still_hold(plain).await;
    assert!(old.stop(Signal::TERM).await.success());
    raise(plain, "unwatched");
    plain.log_of_succeeded("unwatched-worker-0").await;
    sandbox.sandbox.replace_nats(Nats::CURRENT).await.unwrap();
    std::fs::remove_file(&installed).and_then(|()| symlink(slipway_binary(), &installed)).unwrap();
    notified.0.lock().is_down = false;
    let new = sandbox.serve("all", &flags).await;

    assert_eq!(uids(&rest(plain, &next_page).await), page);
    scene.goes_on().await;
    answered.still_hold(plain).await;
    let mut pods_now = pods(plain).await;
    assert!(pods_now.remove("waiting-worker-0").is_some());
    assert_eq!(pods_now, pods_before);

    let (last_cursor, _) = events.last().unwrap();
    let (since, all) = (events_after(plain, *last_cursor).await, events_after(plain, 0).await);
    assert_eq!(all, [events, since].concat());
    each_life_is_whole(&all);
    let heard = ids_in(&plain.namespace, &all);
    notified.has_had(&heard).await;
    eventually("the Notification to count on from where it was", async || {
        let status = Notified::is(plain, "Ready").await;
        ensure!(status["delivered"] == heard.len(), "{status}");
        Ok(())
    })
    .await;
    scene.the_stream_has_all_once(&mut durable, &all, upgraded_at).await;
    let log = std::fs::read_to_string(new.log()).unwrap();
    assert!(!log.contains("panicked") && new.status().is_none(), "{}", new.log_tail());
}

impl<'a> Scene<'a> {
    async fn set(plain: &'a Cluster, queued: &'a Cluster, file_server: &'a FileServer) -> Self {
        let mut manifest = prepare(plain).await;
        let ray = &mut manifest["spec"]["rayClusterConfig"];
        // One Ray node is load enough beside all the rest.
        ray["workerGroupSpecs"] = json!([]);
        ray["headGroupSpec"]["rayStartParams"]["num-cpus"] = json!("1");
        plain.provide_root(&Root::BUILDAH).await;
        work::ray_cluster(plain).await;
        work::queue(queued).await;

        let done = job(plain, JAX, "done", WORKER, "echo loss 0.1").await;
        let broken = job(plain, KUBEDL_TF, "broken", WORKER, "echo no data; exit 3").await;
        let gone = job(plain, JAX, "gone", WORKER, "wait_for ever").await;
        let served = job(queued, JAX, "served", WORKER, "sleep 2").await;
        let built = work::build(plain, file_server, &Sample::new("built")).await;
        let once = "[ -e /flags/tried ] || { touch /flags/tried; exit 137; }; wait_for running";
        let running = [
            job(plain, PYTORCH, "ranks", &["Master", "Worker"], "wait_for running").await,
            job(plain, KUBEDL_TF, "kubedl", WORKER, "wait_for running").await,
            job(plain, JAX, "retried", WORKER, once).await,
        ];
        let unwatched = job(plain, JAX, "unwatched", WORKER, "wait_for unwatched").await;
        gone.reaches(Phase::Running).await;
        gone.api.delete(&gone.name, &Default::default()).await.unwrap();
        gone.has_pods(&[]).await;
        plain.built("built", "NewEnvironment").await;
        let mut finished = Vec::new();
        for (uid, event) in [
            (done.uid, "succeeded"),
            (broken.uid, "failed"),
            (gone.uid, "deleted"),
            (served.uid, "succeeded"),
            (built, "succeeded"),
        ] {
            comes_to(plain, &uid, event).await;
            finished.push(uid);
        }

        let holding = job(queued, JAX, "holding", WORKER, "wait_for holding").await;
        holding.reaches(Phase::Running).await;
        let waiting = job(queued, JAX, "waiting", WORKER, "sleep 2").await;
        work::queue_has(queued, 1, 1).await;
        let gate = format!("until wget -qO- '{}'; do sleep 1; done", file_server.url("open"));
        let build = work::build(plain, file_server, &Sample::new("building").running(&gate)).await;
        eventually("the build to reach its gate", async || {
            let log = plain.slipway(&["logs", "building"]).await.ok()?;
            ensure!(log.contains("404"), "{log}");
            Ok(())
        })
        .await;
        running[2].until("to run again", |it| it.retries == 1 && it.phase == Phase::Running).await;
        let service = LiveService::create(plain, manifest).await;
        service.serves().await;
        answers(plain, "Hello from release 1").await;
        let started = running.iter().chain([&unwatched, &holding]).map(|job| job.uid.clone());
        for uid in started.chain([build.clone(), service.uid().await]) {
            comes_to(plain, &uid, "running").await;
        }
        comes_to(plain, &waiting.uid, "queued").await;
        eventually("every pod to have started", async || {
            let listed =
                plain.kubectl(&["get", "pods", "-A", "--field-selector=status.phase=Pending"]);
            let pending = listed.await.ok()?;
            ensure!(pending.is_empty(), "{pending}");
            Ok(())
        })
        .await;
        let in_queue = [holding, waiting];
        Self { plain, queued, file_server, finished, running, unwatched, in_queue, build, service }
    }

    /// All that history says of the finished work, and what was used until `until`.
    async fn lasting_answers(&self, until: Timestamp) -> Answers {
        let mut answers = Answers::default();
        let logs = format!("jobs/{}/logs", self.finished[1]);
        eventually("history to have the failed job's log", async || {
            let logs = rest(self.plain, &logs).await;
            ensure!(logs.to_string().contains("no data"), "{logs}");
            Ok(())
        })
        .await;
        answers.keep(self.plain, logs).await;
        for uid in &self.finished {
            for part in ["", "/events", "/attempts", "/manifest"] {
                answers.keep(self.plain, format!("jobs/{uid}{part}")).await;
            }
        }
        let from = until - jiff::SignedDuration::from_hours(1);
        let usage = answers.keep(self.plain, format!("usage?from={from:.0}&to={until:.0}")).await;
        assert!(usage.to_string().contains("research"), "{usage}");
        answers
    }

    /// Each piece of work is still where it was, and then ends as it would have.
    async fn goes_on(&self) {
        let (plain, [holding, waiting]) = (self.plain, &self.in_queue);
        has_events(plain, &self.unwatched.uid, "created running succeeded").await;

        let (cluster, uid) = (self.service.serves().await, self.service.uid().await);
        has_events(plain, &uid, "created running").await;
        let config =
            self.service.api.get("greeter").await.unwrap().data["spec"]["serveConfigV2"].take();
        let config = config.as_str().unwrap().replace("Hello", "Welcome");
        self.service.set(&[("serveConfigV2", json!(config))]).await;
        answers(plain, "Welcome from release 1").await;
        assert_eq!(self.service.serves().await, cluster);
        self.service.has_clusters(&[&cluster]).await;
        has_events(plain, &uid, "created running upgrading running").await;
        let alarms = ["get", "events", "--field-selector=reason=DashboardUnreachable"];
        let alarms = plain.kubectl(&alarms).await.success();
        assert!(!alarms.contains("Secret"), "{alarms}");
        let edit = r#"{"spec": {"headServiceAnnotations": {"seen": "yes"}}}"#;
        plain.kubectl(&["patch", "raycluster/idle", "--type=merge", "-p", edit]).await.success();
        work::ray_cluster_is_ready(plain).await;

        self.file_server.put("open", b"");
        plain.built("building", "NewEnvironment").await;
        has_events(plain, &self.build, "created running succeeded").await;
        plain.built("built", "NewEnvironment").await;

        raise(plain, "running");
        for (job, retries) in self.running.iter().zip([0, 0, 1]) {
            assert_eq!(job.reaches(Phase::Succeeded).await.retries, retries, "{}", job.name);
            comes_to(plain, &job.uid, "succeeded").await;
        }
        for job in &self.running[..2] {
            has_events(plain, &job.uid, "created running succeeded").await;
        }
        let attempts = plain.server().attempts(&self.running[2].uid).await.unwrap();
        assert_eq!(Vec::from_iter(attempts.iter().map(|it| it.exit_code)), [Some(137), Some(0)]);

        assert_eq!(waiting.status().await.unwrap().slipway.unwrap().phase, Phase::Queued);
        raise(plain, "holding");
        has_events(plain, &holding.uid, QUEUED_LIFE).await;
        has_events(plain, &waiting.uid, QUEUED_LIFE).await;
        work::queue_has(self.queued, 0, 0).await;
    }

    /// The durable consumer has had each event once, and each queued job's use is billed once.
    async fn the_stream_has_all_once(
        &self,
        durable: &mut Durable,
        all: &[(u64, Event)],
        upgraded_at: Timestamp,
    ) {
        let queued = [&self.finished[3], &self.in_queue[0].uid, &self.in_queue[1].uid];
        let is_usage = |it: &&Value| it["type"] == "dev.slipway.usage";
        let spans = |read: &[Value], uid: &String| {
            let own = read.iter().filter(is_usage).filter(|it| it["data"]["uid"] == *uid);
            let time = |value: &Value| value.as_str().unwrap().parse::<Timestamp>().unwrap();
            Vec::from_iter(own.map(|it| time(&it["data"]["start"])..time(&it["data"]["end"])))
        };
        let has_all = |read: &[Value]| {
            read.iter().filter(|it| !is_usage(it)).count() >= all.len()
                && queued.iter().all(|uid| !spans(read, uid).is_empty())
                && spans(read, queued[1]).len() > 1
                && spans(read, queued[1]).iter().any(|span| span.end > upgraded_at)
        };
        durable.read_until(self.plain, "every event, and the queued jobs' usage", has_all).await;

        let id = |it: &Value| it["id"].as_str().unwrap().to_owned();
        let steps = Vec::from_iter(durable.read.iter().filter(|it| !is_usage(it)).map(id));
        assert_eq!(steps, Vec::from_iter(all.iter().map(|(_, event)| event.id.clone())));
        assert_eq!(BTreeSet::from_iter(durable.read.iter().map(id)).len(), durable.read.len());
        for uid in queued {
            // Midnight and the cut-over from grants to pods each divide a span.
            let spans = spans(&durable.read, uid);
            assert!(spans.windows(2).all(|pair| pair[0].end == pair[1].start), "{spans:?}");
        }
        let across = spans(&durable.read, queued[1]);
        assert!(across.iter().any(|span| span.contains(&upgraded_at)), "{across:?}");
    }
}

/// Waits until this is the latest event that history has of the work.
async fn comes_to(cluster: &Cluster, uid: &str, name: &str) {
    eventually(&format!("the event {name}"), async || {
        let events = cluster.server().job_events(uid).await?;
        ensure!(events.last().map(Event::name) == Some(name), "{events:#?}");
        Ok(())
    })
    .await;
}

fn each_life_is_whole(events: &[(u64, Event)]) {
    let mut lives = BTreeMap::<_, Vec<&Event>>::new();
    events.iter().for_each(|(_, event)| lives.entry(&event.data.uid).or_default().push(event));
    for life in lives.values() {
        assert!(life.iter().zip(1..).all(|(event, n)| event.data.sequence == n), "{life:#?}");
        assert!(life.windows(2).all(|pair| pair[0].name() != pair[1].name()), "{life:#?}");
    }
}

fn ids_in(namespace: &str, events: &[(u64, Event)]) -> Vec<String> {
    let own = events.iter().filter(|(_, event)| event.data.namespace == namespace);
    own.map(|(_, event)| event.id.clone()).collect()
}

fn uids(page: &Value) -> Vec<Value> {
    page["items"].as_array().unwrap().iter().map(|job| job["uid"].clone()).collect()
}
