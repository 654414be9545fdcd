//! A tenant whose objects are extreme, yet such as Kubernetes stores.
//!
//! A [`Generator`] starts from a valid object of each kind that Slipway watches, walks it and its
//! schema, and pushes numbers, lengths, counts, nesting and text to their edges. [`Extremes`] offers
//! the results to an API server, which decides what is storable. No webhook should stand in the way.
//!
//! Every address in them is on loopback or in `.invalid`. A mutated pod has no rights on a node, and
//! names a scheduler that does not exist.

mod edges;
mod generator;
mod harmless;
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

pub use generator::{Generator, Specimen};
pub use harmless::{LOOPBACK, SCHEDULER};
pub use known::name;

use crate::RawApi;

/// On the tenant's namespaces and on each mutated object. It holds the tenant's name.
pub const TENANT_LABEL: &str = "extreme.invalid/tenant";
/// How many refusals in a row mean that a sample is not valid to begin with.
const MOST_TRIES: u64 = 40;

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

    /// A namespace under a sound Queue, which has the tenant's name.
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

/// A specimen that the API server took.
pub struct Stored {
    pub uid: String,
    pub specimen: Specimen,
}

/// As much of an object as can be read however deep the rest is.
#[derive(Deserialize)]
pub struct Outline {
    pub metadata: Identity,
    pub status: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub name: String,
    pub uid: String,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub stored: usize,
    pub refused: usize,
}

/// The tenant in a cluster. It shows as its seed and every stored specimen, with its mutations.
pub struct Extremes {
    pub tenant: Tenant,
    pub stored: Vec<Stored>,
    /// By each specimen's title.
    pub tally: BTreeMap<String, Tally>,
    api: RawApi,
    seed: u64,
    generator: Generator,
    /// The sound objects that the extreme ones need.
    groundwork: Vec<Stored>,
    /// How many specimens of each kind have been stored.
    planted: Vec<u64>,
}

impl Extremes {
    /// Makes the tenant's namespaces, its sound Queue, and parents for extreme children.
    pub async fn new(api: &RawApi, seed: u64, name: &str) -> Result<Self> {
        let (api, tenant) = (api.clone(), Tenant::named(name));
        for name in tenant.namespaces() {
            let metadata = json!({"name": name, "labels": {TENANT_LABEL: tenant.name}});
            api.send("POST", "/api/v1/namespaces", &json!({"metadata": metadata})).await?;
        }
        let mut queue = Specimen::sound(&samples::queue(&tenant), None, name);
        queue.object["spec"] =
            json!({"namespaces": [tenant.queued()], "default": true, "quota": {"cpu": "1000"}});
        let job = samples::job(&samples::PARENT_KIND, &tenant);
        let parents = [job, samples::ray_cluster(&tenant), samples::bento_request(&tenant)];
        let parents = parents.iter().map(|sample| {
            let mut parent = Specimen::sound(sample, Some(&tenant.plain()), samples::PARENT);
            harmless::confine(&mut parent.object, name);
            parent
        });
        let mut groundwork = Vec::new();
        for specimen in parents.chain([queue]) {
            groundwork.push(offer(&api, specimen).await?.map_err(|why| anyhow!(why))?);
        }
        let generator = Generator::new(seed, tenant.clone());
        let (stored, tally, planted) = (Vec::new(), BTreeMap::new(), vec![0; generator.kinds()]);
        Ok(Self { tenant, stored, tally, api, seed, generator, groundwork, planted })
    }

    /// Stores the specimens that [`name`] lists. Call it once.
    pub async fn plant_known(&mut self) -> Result<()> {
        for specimen in known::all(&self.tenant) {
            self.stored.push(offer(&self.api, specimen).await?.map_err(|why| anyhow!(why))?);
        }
        Ok(())
    }

    /// Stores one more specimen of every kind.
    pub async fn plant_round(&mut self) -> Result<()> {
        self.plant(0..self.kinds()).await
    }

    pub fn kinds(&self) -> usize {
        self.generator.kinds()
    }

    /// Stores one more specimen of each of these kinds, which count from 0. After an error, as when
    /// the API server is away, it can be called again.
    pub async fn plant(&mut self, kinds: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut turns = Vec::new();
        for kind in kinds {
            turns.push((kind, self.planted[kind]));
            self.planted[kind] += 1;
        }
        let tries = stream::iter(turns).map(|(kind, turn)| self.first_storable(kind, turn));
        let results: Vec<_> = tries.buffered(4).collect().await;
        let (done, failed): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        for (stored, refused) in done.into_iter().flatten() {
            let tally = self.tally.entry(stored.specimen.title.clone()).or_default();
            *tally = Tally { stored: tally.stored + 1, refused: tally.refused + refused };
            self.stored.push(stored);
        }
        failed.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Also returns how many were refused before it.
    async fn first_storable(&self, kind: usize, turn: u64) -> Result<(Stored, usize)> {
        let mut refusals = Vec::new();
        for number in turn * MOST_TRIES..(turn + 1) * MOST_TRIES {
            let mut specimen = self.generator.specimen(kind, number);
            self.give_owner(&mut specimen);
            match offer(&self.api, specimen).await? {
                Ok(stored) => return Ok((stored, refusals.len())),
                Err(why) => refusals.push(why),
            }
        }
        bail!("the API server refused each of:\n{}", refusals.join("\n"))
    }

    fn give_owner(&self, child: &mut Specimen) {
        let is_parent = |it: &&Stored| Some(&*it.specimen.resource.kind) == child.parent;
        let Some(Stored { uid, specimen }) = self.groundwork.iter().find(is_parent) else { return };
        let (api_version, kind) = (&specimen.resource.api_version, &specimen.resource.kind);
        let mut owner =
            json!({"apiVersion": api_version, "kind": kind, "name": specimen.name(), "uid": uid});
        if child.resource.kind == "Event" {
            owner["namespace"] = json!(specimen.namespace());
            child.object["involvedObject"] = owner;
        } else {
            owner["controller"] = true.into();
            child.object["metadata"]["ownerReferences"] = json!([owner]);
        }
    }

    /// A known specimen, by its kind and [`name`].
    pub fn known(&self, kind: &str, name: &str) -> &Stored {
        let is_it = |it: &&Stored| it.specimen.resource.kind == kind && it.specimen.name() == name;
        self.stored.iter().find(is_it).expect("the known specimens are planted")
    }

    /// `None` once it is gone.
    pub async fn look_at(&self, stored: &Stored) -> Result<Option<Outline>> {
        match self.api.send("GET", &stored.specimen.path(), &Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => Ok(Some(serde_json::from_str(&answer?)?)),
        }
    }

    /// Asks for every object to be deleted. It can be called again.
    pub async fn delete_objects(&self) -> Result<()> {
        let paths = self.stored.iter().chain(&self.groundwork).map(|it| it.specimen.path());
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
    pub async fn are_gone(&self) -> Result<()> {
        for stored in self.stored.iter().chain(&self.groundwork) {
            ensure!(self.look_at(stored).await?.is_none(), "still there: {}", stored.specimen);
        }
        Ok(())
    }
}

impl fmt::Display for Extremes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "the extreme objects of seed {}:", self.seed)?;
        self.stored.iter().try_for_each(|it| writeln!(f, "  {} {}", it.uid, it.specimen))
    }
}

/// Stores the specimen and its status, or says why the API server would not.
async fn offer(api: &RawApi, specimen: Specimen) -> Result<Result<Stored, String>> {
    let created = match write(api, "POST", &specimen.collection(), specimen.body()).await? {
        Ok(created) => created,
        Err(why) => return Ok(Err(format!("{specimen}: {why:.300}"))),
    };
    let uid = serde_json::from_str::<Outline>(&created)?.metadata.uid;
    let mut stored = Stored { uid, specimen };
    if let Some(status) = &stored.specimen.status {
        let (path, patch) = (stored.specimen.path() + "/status", json!({"status": status}));
        if write(api, "PATCH", &path, edges::render(&patch)).await?.is_err() {
            stored.specimen.status = None;
            stored.specimen.mutations.push("but its status was refused".into());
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
