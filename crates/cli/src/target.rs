//! Finds the job that a user means by `NAME` or `KIND/NAME`.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use kube::api::{DynamicObject, ListParams, ObjectMeta, TypeMeta};
use kube::{Api, ResourceExt};
use serde_json::json;
use slipway_client::{Error, Job, JobFilter, Server};
use slipway_kinds::{JobDetails, Kind, external, qualified_kind};
use slipway_resources::json::Lenient;

use crate::connection::{Cluster, INSTALL_CRDS, explain_server, status_code};
use crate::kinds::Kinds;
use crate::{details, terminal};

const PAGE_SIZE: u32 = 500;

/// A job as it is named on the command line.
#[derive(Clone, Debug)]
pub struct Target {
    pub kinds: Kinds,
    pub name: String,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kinds, name) = match text.split_once('/') {
            Some((kind, name)) => (Kinds::parse(kind)?, name),
            None => (Kinds::all(), text),
        };
        Ok(Self { kinds, name: parse_name(name)? })
    }
}

/// Names become parts of URLs and selectors, so only what Kubernetes allows gets through.
pub fn parse_name(name: &str) -> Result<String, String> {
    let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = name.len() <= 253
        && name.starts_with(alphanumeric)
        && name.chars().all(|c| alphanumeric(c) || c == '-' || c == '.');
    let rule = "a name has up to 253 lower-case letters, digits, '-' and '.'";
    if valid { Ok(name.to_owned()) } else { Err(rule.to_owned()) }
}

/// An unset shell variable must not select every job.
pub fn parse_selector(selector: &str) -> Result<String, &'static str> {
    if selector.trim().is_empty() { Err("it is empty") } else { Ok(selector.to_owned()) }
}

/// One version of a job, or an error that is worth retrying.
type Version = anyhow::Result<Lenient<DynamicObject>>;

/// A job that is in the cluster. For external work, the object is its Workload.
pub struct LiveJob {
    pub kind: Kind,
    pub object: Lenient<DynamicObject>,
}

impl LiveJob {
    pub fn api(&self, cluster: &Cluster) -> Api<Lenient<DynamicObject>> {
        cluster.api(self.kind, &self.object.namespace().unwrap_or_default())
    }

    pub fn details(&self) -> JobDetails {
        self.kind.details(&self.object, Timestamp::now())
    }

    /// The job's versions until it is gone. It fails at an error that is not worth retrying.
    pub fn watch(&self, cluster: &Cluster) -> impl Stream<Item = anyhow::Result<Version>> + Unpin {
        let explain = |error| match error {
            Error::Kubernetes(error) => cluster.explain(*error),
            other => other.into(),
        };
        let versions = slipway_client::watch(&self.api(cluster), &self.object).boxed();
        versions.map(move |version| match version {
            Err(error) if !error.is_transient() => Err(explain(error)),
            version => Ok(version.map_err(explain)),
        })
    }

    /// The object, with a warning if a part of it is missing. Of external work, it is the top
    /// owner's identity with Slipway's status.
    pub fn into_printable(self) -> DynamicObject {
        if let Some(why) = &self.object.unreadable {
            terminal::note(&format!("warning: {self} is not shown whole: {why}"));
        }
        if self.kind != Kind::Workload {
            return self.object.object;
        }
        let Job { api_version, kind, name, uid, labels, .. } = self.details().job;
        let DynamicObject { metadata, mut data, .. } = self.object.object;
        DynamicObject {
            types: Some(TypeMeta { api_version, kind }),
            metadata: ObjectMeta {
                name: Some(name),
                uid: Some(uid),
                labels: Some(labels),
                namespace: metadata.namespace,
                creation_timestamp: metadata.creation_timestamp,
                ..ObjectMeta::default()
            },
            data: json!({"status": data["status"].take()}),
        }
    }
}

impl fmt::Display for LiveJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = self.details().job;
        write!(f, "{}/{}", qualified_kind(&job).to_lowercase(), job.name)
    }
}

impl Target {
    pub async fn find(&self, cluster: &Cluster) -> anyhow::Result<Option<LiveJob>> {
        let get = async |kind| {
            let api = cluster.api(kind, &cluster.namespace);
            if kind == Kind::Workload {
                let is_named = |it: &DynamicObject| it.data["spec"]["owner"]["name"] == self.name;
                return list_pages(&api, None, is_named).await;
            }
            match api.get(&self.name).await {
                // A kind that is not served is "not found" too, but without the name.
                Err(kube::Error::Api(status))
                    if status.code == 404
                        && status.details.as_ref().is_some_and(|it| it.name == self.name) =>
                {
                    Ok(Vec::new())
                }
                answer => Ok(vec![answer?]),
            }
        };
        let (named, forbidden) = query_each_kind(cluster, &self.kinds, get).await?;
        let mut found = Vec::new();
        for job in named {
            if !is_replaced(cluster, &job.details().job).await {
                found.push(job);
            }
        }
        if found.len() > 1 {
            let names = Vec::from_iter(found.iter().map(LiveJob::to_string)).join("\n  ");
            let count = found.len();
            bail!("{count} jobs are named {}; say which one you mean:\n  {names}", self.name);
        }
        if found.is_empty() {
            warn_of_forbidden(&forbidden);
        }
        Ok(found.pop())
    }

    /// The latest job of this name that history holds, for one that is no longer in the cluster.
    pub async fn find_in_history(&self, cluster: &Cluster) -> anyhow::Result<JobDetails> {
        let not_found = self.not_found(&cluster.namespace);
        if cluster.connection.url.is_none() {
            bail!("{not_found}; to look in history too, set --url or SLIPWAY_URL");
        }
        let lookup = async {
            let (server, namespace) = cluster.connection.server().await?;
            let Some(job) = self.list_in_history(&server, &namespace, 1).await?.pop() else {
                return Ok(None);
            };
            anyhow::Ok(Some(details::from_history(&server, job).await.map_err(explain_server)?))
        };
        let details = lookup.await.context(format!("{not_found}, and history cannot be read"))?;
        let details = details.context(format!("{not_found}, now or in history"))?;
        let Job { kind, name, .. } = &details.job;
        ensure!(
            !is_replaced(cluster, &details.job).await,
            "Slipway has not taken up the present {kind} {name}: no queue holds it, or the \
             admission service has yet to see it; `slipway history {name}` shows earlier ones"
        );
        Ok(details)
    }

    /// Up to `limit` of the jobs that have had this name, newest first.
    pub async fn list_in_history(
        &self,
        server: &Server,
        namespace: &str,
        limit: u32,
    ) -> anyhow::Result<Vec<Job>> {
        let mut filter = JobFilter::default();
        filter.namespace = Some(namespace.to_owned());
        filter.name = Some(self.name.clone());
        filter.kind = self.kinds.query();
        filter.page_size = Some(limit);
        Ok(server.jobs(&filter).await.map_err(explain_server)?.items)
    }

    pub fn not_found(&self, namespace: &str) -> String {
        format!("there is no job {} in the namespace {namespace}", self.name)
    }
}

/// Whether another object has taken the name of this external work. Its Workload and its history
/// outlast it, and its outcome must not pass for the new object's.
async fn is_replaced(cluster: &Cluster, job: &Job) -> bool {
    let resource = external::resource(job).filter(|_| Kind::of(job) == Kind::Workload);
    let Some(resource) = resource else { return false };
    let api =
        Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &job.namespace, &resource);
    api.get_metadata(&job.name).await.is_ok_and(|it| it.uid().is_some_and(|uid| uid != job.uid))
}

/// The jobs of these kinds in one namespace or all, by namespace and name.
pub async fn list(
    cluster: &Cluster,
    kinds: &Kinds,
    all_namespaces: bool,
    selector: Option<&str>,
) -> anyhow::Result<Vec<LiveJob>> {
    let list = async |kind: Kind| {
        let resource = kind.resource();
        let api = if all_namespaces {
            Api::all_with(cluster.client.clone(), &resource)
        } else {
            cluster.api(kind, &cluster.namespace)
        };
        list_pages(&api, selector, |_| true).await
    };
    let (mut found, forbidden) = query_each_kind(cluster, kinds, list).await?;
    warn_of_forbidden(&forbidden);
    found.sort_by_cached_key(|job| (job.object.namespace(), job.details().job.name));
    Ok(found)
}

/// The jobs with these labels. That there are none is an error, so that a typo cannot pass for
/// success.
pub async fn select(cluster: &Cluster, selector: &str) -> anyhow::Result<Vec<LiveJob>> {
    let jobs = list(cluster, &Kinds::all(), false, Some(selector)).await?;
    ensure!(
        !jobs.is_empty(),
        "no job in the namespace {} matches {selector}; `slipway history -l` lists deleted ones",
        cluster.namespace
    );
    Ok(jobs)
}

async fn list_pages(
    api: &Api<Lenient<DynamicObject>>,
    selector: Option<&str>,
    keep: impl Fn(&DynamicObject) -> bool,
) -> kube::Result<Vec<Lenient<DynamicObject>>> {
    let mut params = ListParams::default().limit(PAGE_SIZE);
    params.label_selector = selector.map(str::to_owned);
    let mut objects = Vec::new();
    loop {
        let page = api.list(&params).await?;
        objects.extend(page.items.into_iter().filter(|it| keep(it)));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(objects);
        }
    }
}

/// Queries every kind concurrently. Kinds that are not installed are skipped, and those that are
/// forbidden are returned. It fails if no kind can be read.
async fn query_each_kind(
    cluster: &Cluster,
    kinds: &Kinds,
    query: impl AsyncFn(Kind) -> kube::Result<Vec<Lenient<DynamicObject>>>,
) -> anyhow::Result<(Vec<LiveJob>, Vec<Kind>)> {
    let answers = join_all(kinds.registered.iter().map(|kind| query(*kind))).await;
    let mut found = Vec::new();
    let mut forbidden = Vec::new();
    let mut answered = false;
    let mut first_forbidden = None;
    for (&kind, answer) in kinds.registered.iter().zip(answers) {
        match answer {
            Ok(objects) => {
                answered = true;
                let standalone = objects.into_iter().filter(|object| kind.is_standalone(object));
                let jobs = standalone.map(|object| LiveJob { kind, object });
                found.extend(
                    jobs.filter(|job| kind != Kind::Workload || kinds.includes(&job.details().job)),
                );
            }
            Err(error) if status_code(&error) == Some(404) => {}
            Err(error) if status_code(&error) == Some(403) => {
                forbidden.push(kind);
                first_forbidden.get_or_insert(error);
            }
            Err(error) => return Err(cluster.explain(error)),
        }
    }
    match first_forbidden {
        _ if answered => Ok((found, forbidden)),
        Some(error) => Err(cluster.explain(error)),
        None => bail!("the cluster lacks the CRDs for these jobs; {INSTALL_CRDS}"),
    }
}

fn warn_of_forbidden(kinds: &[Kind]) {
    let mut seen = HashSet::new();
    let names =
        Vec::from_iter(kinds.iter().map(Kind::to_string).filter(|it| seen.insert(it.clone())));
    if !names.is_empty() {
        terminal::note(&format!("warning: you may not read {}", names.join(", ")));
    }
}
