//! What must hold for the extreme objects themselves.

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_tests::extreme::{ExtremeTenant, ObjectOutline, Stored, TestObject, name};
use slipway_tests::{Cluster, RawApi, eventually, http};

use super::services::Services;

const LARGEST_STATUS: usize = 256 * 1024;
/// A job, a Ray service and a build, with the service that reconciles each.
const DEEP: [(&str, &str); 3] =
    [("JAXJob", "training"), ("RayService", "ray"), ("BentoRequest", "builder")];

pub struct Checks<'a> {
    pub cluster: &'a Cluster,
    extremes: &'a ExtremeTenant,
    api: RawApi,
}

/// The status fields of the kinds that we reconcile.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    slipway: Option<Record>,
    conditions: Vec<Condition>,
    state: Option<IgnoredAny>,
    reason: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Record {
    phase: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Condition {
    #[serde(rename = "type", default)]
    type_: Option<Box<serde_json::value::RawValue>>,
}

impl Status {
    fn speaks(&self) -> bool {
        let phase = self.slipway.as_ref().and_then(|record| record.phase);
        phase.or(self.state).or(self.reason).is_some() || !self.conditions.is_empty()
    }

    fn is_set_aside(&self) -> bool {
        let mut types = self.conditions.iter().filter_map(|condition| condition.type_.as_ref());
        types.any(|type_| type_.get() == r#""SetAside""#)
    }
}

/// Work that has a history. Objects that name another manager are excluded.
fn is_work(test_object: &TestObject) -> bool {
    let kind = test_object.resource.kind.as_str();
    (kind.ends_with("Job") || ["RayService", "BentoRequest"].contains(&kind))
        && is_ours(test_object)
}

fn is_reconciled(test_object: &TestObject) -> bool {
    let others = ["RayCluster", "Queue", "Notification"];
    is_work(test_object) || (others.contains(&&*test_object.resource.kind) && is_ours(test_object))
}

fn is_ours(test_object: &TestObject) -> bool {
    !test_object.mutations.iter().any(|mutation| mutation.contains(".managedBy:"))
}

impl<'a> Checks<'a> {
    pub fn new(cluster: &'a Cluster, extremes: &'a ExtremeTenant) -> Self {
        Self { cluster, extremes, api: RawApi(cluster.client.clone()) }
    }

    /// Waits until `check` passes for each chosen specimen, and names all for which it does not.
    async fn each(
        &self,
        what: &str,
        is_chosen: impl Fn(&TestObject) -> bool,
        check: impl AsyncFn(&Stored) -> Result<()>,
    ) {
        let mut left = Vec::from_iter(self.extremes.stored.iter());
        left.retain(|stored| is_chosen(&stored.test_object));
        assert!(!left.is_empty());
        eventually(what, async || {
            let tries =
                stream::iter(left.clone()).map(async |it| Some((it, check(it).await.err()?)));
            let failed = tries.buffered(4).collect::<Vec<_>>().await.into_iter().flatten();
            let show = |(it, error): (&'a Stored, _)| {
                (it, format!("\n{}\n    {:.600}", it.test_object, format!("{error:#}")))
            };
            let faults: String;
            (left, faults) = failed.map(show).unzip();
            ensure!(left.is_empty(), "{faults}");
            Ok(())
        })
        .await;
    }

    /// `None` if it has gone, as by its time to live.
    async fn status(&self, stored: &Stored) -> Result<Option<Status>> {
        let Some(ObjectOutline { status, .. }) = self.extremes.get_outline(stored).await? else {
            return Ok(None);
        };
        let text = status.as_ref().map_or("{}", |status| status.get());
        let own = stored.test_object.status.as_ref().map_or(0, |own| own.to_string().len());
        ensure!(text.len() < LARGEST_STATUS + own, "its status has {} bytes", text.len());
        Ok(Some(serde_json::from_str(text)?))
    }

    pub fn most_were_stored(&self, rounds: usize) {
        let tally = &self.extremes.tally;
        assert_eq!(tally.len(), self.extremes.kinds());
        assert!(tally.values().all(|kind| kind.stored == rounds), "{tally:#?}");
        let (stored, refused) =
            (tally.len() * rounds, tally.values().map(|kind| kind.refused).sum::<usize>());
        println!("the API server stored {stored} mutated objects, and refused {refused}");
        assert!(refused < 3 * stored, "it should store a quarter at least: {tally:?}");
    }

    pub async fn succeeds(&self, name: &str) {
        let uid = &self.extremes.known("JAXJob", name).uid;
        eventually(&format!("history to show that {name} has succeeded"), async || {
            let job = self.cluster.server().job(uid).await?.context("it is not there")?;
            ensure!(job.phase == Phase::Succeeded, "{}: {}", job.phase, job.message);
            Ok(())
        })
        .await;
    }

    pub async fn each_speaks(&self) {
        self.each("a phase or a condition, in a small status", is_reconciled, async |stored| {
            ensure!(
                self.status(stored).await?.is_none_or(|status| status.speaks()),
                "it is silent"
            );
            Ok(())
        })
        .await;
        let job = self.extremes.known("JAXJob", name::LONG_GRACE);
        let status = self.api.get(&job.test_object.path()).await.unwrap()["status"].take();
        assert_eq!(status["slipway"]["phase"], "Running", "{status}");
    }

    pub async fn history_has_each(&self) {
        let server = self.cluster.server();
        self.each("all work to be in history, or set aside", is_work, async |stored| {
            let is_set_aside = self.status(stored).await?.is_some_and(|it| it.is_set_aside());
            ensure!(is_set_aside || server.job(&stored.uid).await?.is_some(), "it is neither");
            Ok(())
        })
        .await;
    }

    pub async fn the_deep_are_set_aside(&self, services: &Services) {
        for (kind, service) in DEEP {
            eventually(&format!("the deep {kind} to be set aside and counted"), async || {
                let status = self.status(self.extremes.known(kind, name::DEEP)).await?;
                ensure!(status.is_some_and(|it| it.is_set_aside()), "it lacks the condition");
                let count = services.metric(service, "slipway_set_aside_objects").await?;
                ensure!(count >= 1.0, "{service} counts {count}");
                Ok(())
            })
            .await;
        }
    }

    pub async fn labels_are_cut_with_a_mark(&self) {
        for name in [name::MANY_LABELS, name::HEAVY_LABELS] {
            self.succeeds(name).await;
            let (server, uid) = (self.cluster.server(), &self.extremes.known("JAXJob", name).uid);
            let labels = server.job(uid).await.unwrap().unwrap().labels;
            assert!(labels.contains_key("slipway.dev/truncated"), "{name}: {}", labels.len());
            assert!(labels.len() > 1, "{name} keeps some of its labels");
        }
    }

    async fn rest(&self, path: &str) -> Result<String> {
        let access = &self.cluster.access;
        let reply = http().get(format!("{}{path}", access.url)).bearer_auth(&access.token).send();
        let reply = reply.await?;
        let (code, text) = (reply.status(), reply.text().await?);
        ensure!(code == 200, "{path} answers {code}: {text:.300}");
        Ok(text)
    }

    pub async fn lists_work(&self) {
        let listed = self.cluster.slipway(&["list", "-A"]).await.success();
        let has = |kind, name| listed.lines().any(|row| row.contains(kind) && row.contains(name));
        assert!(has("JAXJob", "work-0") && has("JAXJob", name::DEEP), "{listed:.9000}");
        let queues = self.cluster.slipway(&["queues", "-A"]).await.success();
        assert!(queues.contains("bystander"), "{queues:.9000}");
        for command in ["list -A -o json", "history -A", "usage -A"] {
            self.cluster.slipway(&Vec::from_iter(command.split(' '))).await.success();
        }
        for (path, word) in [
            ("/api/v1/jobs?pageSize=500", "work-0"),
            ("/api/v1/events?cursor=0&follow=false", "work-0"),
            ("/api/v1/queues", "bystander"),
            ("/api/v1/usage", "bystander"),
            ("/api/v1/stats", "{"),
            ("/apis/v1/services", "services"),
            ("/apis/v1/compute_templates", "computeTemplates"),
        ] {
            let text = self.rest(path).await.unwrap();
            assert!(text.contains(word), "{path} lacks {word}: {text:.300}");
        }
        let server = self.cluster.server();
        self.each(
            "each piece of work to be described",
            is_work,
            async |Stored { uid, test_object }| {
                let resource = &test_object.resource;
                let target =
                    format!("{}.{}/{}", resource.plural, resource.group, test_object.name());
                let describe = ["describe", &target, "-n", test_object.namespace().unwrap()];
                self.cluster.slipway(&describe).await.ok()?;
                if server.job(uid).await?.is_some() {
                    server.job_events(uid).await?;
                    server.attempts(uid).await?;
                }
                Ok(())
            },
        )
        .await;
    }

    /// Offers each object again, in a dry run, to an API server that needs the webhook's answer.
    pub async fn the_webhook_answers(&self) {
        let strict = r#"[{"op": "replace", "path": "/webhooks/0/failurePolicy", "value": "Fail"}]"#;
        let patch =
            ["patch", "validatingwebhookconfiguration/slipway", "--type=json", "-p", strict];
        self.cluster.kubectl(&patch).await.success();
        let offer = async |test_object: &TestObject| {
            let request = http::Request::post(format!("{}?dryRun=All", test_object.collection()));
            let request = request.header("content-type", "application/json");
            let answer = self.api.0.request_text(request.body(test_object.body().into()).unwrap());
            answer.await.map_or_else(|error| error.to_string(), |_| String::new())
        };
        let bad = [name::DEEP, name::LONG_RESOURCE, name::NEGATIVE_MEMORY];
        self.each(
            "a denial",
            |it| bad.contains(&it.name()),
            async |stored| {
                let answer = offer(&stored.test_object).await;
                ensure!(answer.contains("denied the request"), "{answer}");
                Ok(())
            },
        )
        .await;
        self.each("an answer from the webhook", is_reconciled, async |stored| {
            let answer = offer(&stored.test_object).await;
            ensure!(!answer.contains("failed calling webhook"), "{answer}");
            Ok(())
        })
        .await;
    }

    pub async fn all_can_be_deleted(&self) {
        let (extremes, namespaces) = (self.extremes, self.extremes.tenant.namespaces());
        extremes.delete_objects().await.unwrap();
        // Kubernetes would wait out a pod's whole grace period before it looked at its namespace again.
        eventually("their pods to go", async || {
            #[derive(Deserialize)]
            struct List {
                items: Vec<ObjectOutline>,
            }
            for namespace in &namespaces {
                let path = format!("/api/v1/namespaces/{namespace}/pods");
                let list: List =
                    serde_json::from_str(&self.api.send("GET", &path, &Value::Null).await?)?;
                let names = Vec::from_iter(list.items.into_iter().map(|pod| pod.metadata.name));
                ensure!(names.is_empty(), "{namespace} has {}", json!(names));
            }
            Ok(())
        })
        .await;
        extremes.delete_namespaces().await.unwrap();
        eventually("the objects to go", async || extremes.ensure_gone().await).await;
        eventually("their namespaces to go", async || {
            for namespace in &namespaces {
                let found = self.api.get(&format!("/api/v1/namespaces/{namespace}")).await;
                let is_gone = matches!(&found, Err(kube::Error::Api(status)) if status.code == 404);
                ensure!(is_gone, "{found:?}");
            }
            Ok(())
        })
        .await;
    }
}
