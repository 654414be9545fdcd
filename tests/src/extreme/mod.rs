//! A tenant whose objects are extreme, but valid enough for Kubernetes to store.
//!
//! A [`Generator`] starts from a valid object of each kind that Slipway watches, walks it and its
//! schema, and sets numbers, lengths, counts, nesting and text to edge values. [`ExtremeTenant`]
//! submits the results to an API server, which decides what can be stored. Run it without the
//! webhook.
//!
//! Every address in them is on loopback or in `.invalid`. A mutated pod has no rights on a node,
//! and names a scheduler that does not exist.

mod edges;
mod generator;
mod isolation;
mod known;
mod mutate;
mod samples;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

pub use generator::{Generator, TestObject};
pub use isolation::{LOOPBACK, SCHEDULER};
pub use known::name;

use crate::RawApi;

/// On the tenant's namespaces and on each mutated object. It holds the tenant's name.
pub const TENANT_LABEL: &str = "extreme.invalid/tenant";
/// How many refusals in a row mean that a sample is not valid to begin with.
const MAX_TRIES: u64 = 40;

#[derive(Clone)]
pub struct Tenant {
    /// Starts the name of each of its namespaces, Queues and other cluster-wide objects.
    pub name: String,
    /// The value of a variable in each of its pods, which no service may log.
    pub canary: String,
}

impl Tenant {
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), canary: format!("canary-of-{name}") }
    }

    /// A namespace under no queue.
    pub fn plain(&self) -> String {
        format!("{}-plain", self.name)
    }

    /// A namespace under a valid Queue, which has the tenant's name.
    pub fn queued(&self) -> String {
        format!("{}-queued", self.name)
    }

    /// A namespace under extreme Queues, ResourceQuotas and LimitRanges.
    pub fn limited(&self) -> String {
        format!("{}-limited", self.name)
    }

    pub fn namespaces(&self) -> [String; 3] {
        [self.plain(), self.queued(), self.limited()]
    }
}

/// An object that the API server accepted.
pub struct Stored {
    pub uid: String,
    pub test_object: TestObject,
}

/// As much of an object as can be read however deep the rest is.
#[derive(Deserialize)]
pub struct ObjectOutline {
    pub metadata: OutlineMetadata,
    pub status: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OutlineMetadata {
    pub name: String,
    pub uid: String,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub stored: usize,
    pub refused: usize,
}

/// The tenant's objects in a cluster. `Display` gives the seed and each object's mutations.
pub struct ExtremeTenant {
    pub tenant: Tenant,
    pub stored: Vec<Stored>,
    /// By each object's title.
    pub tally: BTreeMap<String, Counts>,
    api: RawApi,
    seed: u64,
    generator: Generator,
    /// The valid objects that the extreme ones need.
    fixtures: Vec<Stored>,
    /// How many objects of each kind have been stored.
    created_per_kind: Vec<u64>,
}

impl ExtremeTenant {
    /// Makes the tenant's namespaces, its valid Queue, and parents for extreme children.
    pub async fn new(api: &RawApi, seed: u64, name: &str) -> Result<Self> {
        let api = api.clone();
        let tenant = Tenant::named(name);
        for name in tenant.namespaces() {
            let metadata = json!({"name": name, "labels": {TENANT_LABEL: tenant.name}});
            api.send("POST", "/api/v1/namespaces", &json!({"metadata": metadata})).await?;
        }
        let mut queue = TestObject::valid(&samples::queue(&tenant), None, name);
        queue.object["spec"] =
            json!({"namespaces": [tenant.queued()], "default": true, "quota": {"cpu": "1000"}});
        let job = samples::job(&samples::PARENT_KIND, &tenant);
        let parents = [job, samples::ray_cluster(&tenant), samples::bento_request(&tenant)];
        let parents = parents.iter().map(|sample| {
            let mut parent = TestObject::valid(sample, Some(&tenant.plain()), samples::PARENT);
            isolation::confine(&mut parent.object, name);
            parent
        });
        let mut fixtures = Vec::new();
        for test_object in parents.chain([queue]) {
            fixtures.push(try_create(&api, test_object).await?.map_err(|why| anyhow!(why))?);
        }
        let generator = Generator::new(seed, tenant.clone());
        let stored = Vec::new();
        let tally = BTreeMap::new();
        let created_per_kind = vec![0; generator.kinds()];
        Ok(Self { tenant, stored, tally, api, seed, generator, fixtures, created_per_kind })
    }

    /// Stores the objects that [`name`] lists. Call it once.
    pub async fn create_known(&mut self) -> Result<()> {
        for test_object in known::all(&self.tenant) {
            self.stored
                .push(try_create(&self.api, test_object).await?.map_err(|why| anyhow!(why))?);
        }
        Ok(())
    }

    /// Stores one more object of every kind.
    pub async fn create_one_of_each(&mut self) -> Result<()> {
        self.create(0..self.kinds()).await
    }

    pub fn kinds(&self) -> usize {
        self.generator.kinds()
    }

    /// Stores one more object of each of these kinds, which count from 0. After an error, as when
    /// the API server is down, it can be called again.
    pub async fn create(&mut self, kinds: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut rounds = Vec::new();
        for kind in kinds {
            rounds.push((kind, self.created_per_kind[kind]));
            self.created_per_kind[kind] += 1;
        }
        let tries = stream::iter(rounds).map(|(kind, round)| self.first_storable(kind, round));
        let results: Vec<_> = tries.buffered(4).collect().await;
        let (done, failed): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        for (stored, refused) in done.into_iter().flatten() {
            let tally = self.tally.entry(stored.test_object.title.clone()).or_default();
            *tally = Counts { stored: tally.stored + 1, refused: tally.refused + refused };
            self.stored.push(stored);
        }
        failed.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Stores the first object of this round that is accepted, and returns how many were refused.
    async fn first_storable(&self, kind: usize, round: u64) -> Result<(Stored, usize)> {
        let mut refusals = Vec::new();
        for number in round * MAX_TRIES..(round + 1) * MAX_TRIES {
            let mut test_object = self.generator.test_object(kind, number);
            self.give_owner(&mut test_object);
            match try_create(&self.api, test_object).await? {
                Ok(stored) => return Ok((stored, refusals.len())),
                Err(why) => refusals.push(why),
            }
        }
        bail!("the API server refused each of:\n{}", refusals.join("\n"))
    }

    fn give_owner(&self, child: &mut TestObject) {
        let is_parent = |it: &&Stored| Some(&*it.test_object.resource.kind) == child.parent;
        let Some(Stored { uid, test_object }) = self.fixtures.iter().find(is_parent) else {
            return;
        };
        let api_version = &test_object.resource.api_version;
        let kind = &test_object.resource.kind;
        let mut owner = json!({"apiVersion": api_version, "kind": kind, "name": test_object.name(), "uid": uid});
        if child.resource.kind == "Event" {
            owner["namespace"] = json!(test_object.namespace());
            child.object["involvedObject"] = owner;
        } else {
            owner["controller"] = true.into();
            child.object["metadata"]["ownerReferences"] = json!([owner]);
        }
    }

    /// A known object, by its kind and [`name`].
    pub fn known(&self, kind: &str, name: &str) -> &Stored {
        let is_it =
            |it: &&Stored| it.test_object.resource.kind == kind && it.test_object.name() == name;
        self.stored.iter().find(is_it).expect("the known objects are created")
    }

    /// `None` once it is gone.
    pub async fn get_outline(&self, stored: &Stored) -> Result<Option<ObjectOutline>> {
        match self.api.send("GET", &stored.test_object.path(), &Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => Ok(Some(serde_json::from_str(&answer?)?)),
        }
    }

    /// Asks for every object to be deleted. It can be called again.
    pub async fn delete_objects(&self) -> Result<()> {
        let paths = self.stored.iter().chain(&self.fixtures).map(|it| it.test_object.path());
        self.delete(paths.collect()).await
    }

    /// Asks for the tenant's namespaces to be deleted. It can be called again.
    pub async fn delete_namespaces(&self) -> Result<()> {
        let path = |name| format!("/api/v1/namespaces/{name}");
        self.delete(self.tenant.namespaces().map(path).into()).await
    }

    async fn delete(&self, paths: Vec<String>) -> Result<()> {
        let delete = async |path: String| match self.api.send("DELETE", &path, &Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            answer => answer.map(drop).with_context(|| format!("cannot delete {path}")),
        };
        stream::iter(paths).map(Ok).try_for_each_concurrent(4, delete).await
    }

    /// Fails, naming what is left, until every object that was stored is gone.
    pub async fn ensure_gone(&self) -> Result<()> {
        for stored in self.stored.iter().chain(&self.fixtures) {
            ensure!(
                self.get_outline(stored).await?.is_none(),
                "still there: {}",
                stored.test_object
            );
        }
        Ok(())
    }
}

impl fmt::Display for ExtremeTenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "the extreme objects of seed {}:", self.seed)?;
        self.stored.iter().try_for_each(|it| writeln!(f, "  {} {}", it.uid, it.test_object))
    }
}

/// Stores the object and its status, or says why the API server would not.
async fn try_create(api: &RawApi, test_object: TestObject) -> Result<Result<Stored, String>> {
    let created = match write(api, "POST", &test_object.collection(), test_object.body()).await? {
        Ok(created) => created,
        Err(why) => return Ok(Err(format!("{test_object}: {why:.300}"))),
    };
    let uid = serde_json::from_str::<ObjectOutline>(&created)?.metadata.uid;
    let mut stored = Stored { uid, test_object };
    if let Some(status) = &stored.test_object.status {
        let path = stored.test_object.path() + "/status";
        let patch = json!({"status": status});
        if write(api, "PATCH", &path, edges::render(&patch)).await?.is_err() {
            stored.test_object.status = None;
            stored.test_object.mutations.push("but its status was refused".into());
        }
    }
    Ok(Ok(stored))
}

/// The inner error is a refusal; the outer one, any other failure.
async fn write(
    api: &RawApi,
    method: &str,
    path: &str,
    body: String,
) -> Result<Result<String, String>> {
    let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
    let request = http::Request::builder().method(method);
    let request = request.uri(format!("{path}?fieldValidation=Ignore"));
    let request = request.header("content-type", format!("application/{format}"));
    match api.0.request_text(request.body(body.into_bytes())?).await {
        Ok(answer) => Ok(Ok(answer)),
        // etcd's refusal of a large object comes as an internal error.
        Err(kube::Error::Api(status)) if status.code <= 500 => Ok(Err(status.message)),
        Err(error) => Err(error.into()),
    }
}
