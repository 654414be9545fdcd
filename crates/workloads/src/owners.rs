//! Reads chains of owners from the API server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kube::core::{ApiResource, GroupVersionKind};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use slipway_kinds::Kind;
use slipway_reconcile::{ApiError, Kube, RawObject};
use slipway_resources::ray::is_object_name;
use slipway_resources::workload::Subject;

use crate::ancestry::{Link, own_kind};

/// The kinds of others that Slipway has the right to read, by group. A chain ends at any other.
pub(crate) const READABLE: [(&str, &str); 11] = [
    ("", "Pod"),
    ("", "ReplicationController"),
    ("apps", "DaemonSet"),
    ("apps", "Deployment"),
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
    ("batch", "CronJob"),
    ("batch", "Job"),
    ("jobset.x-k8s.io", "JobSet"),
    ("kubeflow.org", "Notebook"),
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
];
/// Owner references may form a cycle.
const MAX_DEPTH: usize = 8;
/// The pods of one owner come in bursts, so an owner need not be remembered for long.
const FRESH_FOR: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 4096;

pub(crate) struct Owners {
    kube: Kube,
    /// By namespace and UID.
    recent: Mutex<HashMap<String, (Instant, Link)>>,
}

pub(crate) struct Chain {
    pub links: Vec<Link>,
    /// Its last link is gone, so whatever owned that is unknown.
    pub is_broken: bool,
}

impl Owners {
    pub fn new(kube: Kube) -> Self {
        Self { kube, recent: Mutex::default() }
    }

    /// The chain from `first` up. It ends at work that Slipway runs.
    pub async fn chain(&self, namespace: &str, first: Link) -> Result<Chain, ApiError> {
        let mut chain = Chain { links: vec![first], is_broken: false };
        while let Some(owner) = chain.links.last().and_then(next_owner).cloned() {
            let link = match resource_of(&owner) {
                Some(_) => self.remembered(namespace, &owner).await?,
                None => Some(unverified(namespace, &owner)),
            };
            chain.is_broken = link.is_none();
            chain.links.push(link.unwrap_or(Link { subject: owner, ..Link::default() }));
            if chain.links.len() == MAX_DEPTH {
                break;
            }
        }
        Ok(chain)
    }

    pub fn forget_all(&self) {
        self.recent.lock().clear();
    }

    async fn remembered(&self, namespace: &str, owner: &Subject) -> Result<Option<Link>, ApiError> {
        // With the namespace, so that a forged reference finds nothing of another tenant's.
        let key = format!("{namespace}/{}", owner.uid);
        let is_fresh = |since: &Instant| since.elapsed() < FRESH_FOR;
        if let Some((_, link)) = self.recent.lock().get(&key).filter(|it| is_fresh(&it.0)) {
            return Ok(Some(link.clone()));
        }
        let link = self.latest(namespace, owner).await?;
        let mut recent = self.recent.lock();
        if recent.len() >= MAX_REMEMBERED
            || recent.values().next().is_some_and(|it| !is_fresh(&it.0))
        {
            recent.clear();
        }
        recent.extend(link.clone().map(|link| (key, (Instant::now(), link))));
        Ok(link)
    }

    /// An uncached read. `None` if the owner is gone. One that cannot be read is taken to exist.
    pub async fn latest(&self, namespace: &str, owner: &Subject) -> Result<Option<Link>, ApiError> {
        let unread = || Ok(Some(Link { subject: owner.clone(), ..Link::default() }));
        let Some(resource) = resource_of(owner) else { return unread() };
        let objects = self.kube.objects(&resource, namespace);
        match objects.get_metadata::<RawObject<IgnoredAny, IgnoredAny>>(&owner.name).await {
            Err(error) if error.code() == Some(403) || is_webhook_failure(&error) => unread(),
            found => {
                let same = found?.filter(|it| it.metadata.uid.as_ref() == Some(&owner.uid));
                Ok(same.map(|it| Link::new(owner.clone(), &it.metadata)))
            }
        }
    }
}

/// Such a failure may last, and concerns only some objects, so the others must not wait for it.
pub(crate) fn is_webhook_failure(error: &ApiError) -> bool {
    error.code() == Some(500) && error.to_string().contains("webhook")
}

/// A reference that cannot be checked may have any UID, such as another job's. So its owner gets a
/// UID that is made from all of it.
fn unverified(namespace: &str, owner: &Subject) -> Link {
    let hash = slipway_resources::bento::hash(&serde_json::json!([namespace, owner]).to_string());
    let uid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hash[part]).join("-");
    let claimed_uid = Some(owner.uid.clone());
    Link { subject: Subject { uid, ..owner.clone() }, claimed_uid, ..Link::default() }
}

fn next_owner(link: &Link) -> Option<&Subject> {
    let owner = link.owner.as_ref()?;
    match own_kind(&link.subject) {
        None => Some(owner),
        Some(Kind::RayCluster) => {
            matches!(own_kind(owner), Some(Kind::RayJob | Kind::RayService)).then_some(owner)
        }
        Some(_) => None,
    }
}

/// `None` unless the kind is one to read. Users write owner references, and these go into a URL.
pub(crate) fn resource_of(owner: &Subject) -> Option<ApiResource> {
    let (group, version) = owner.api_version.rsplit_once('/').unwrap_or(("", &owner.api_version));
    let is_readable = READABLE.contains(&(group, &owner.kind)) || own_kind(owner).is_some();
    (is_readable && is_object_name(version) && is_object_name(&owner.name))
        .then(|| ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &owner.kind)))
}
