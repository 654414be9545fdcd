//! Finds the pods that belong to one job, of any kind.

use std::collections::{HashMap, HashSet};

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, ListParams};
use kube::core::{ObjectList, Request};
use kube::{Api, Resource, ResourceExt};
use serde_json::value::RawValue;
use slipway_kinds::{Kind, ReplicaId, external};
use slipway_messages::rest::Job;
use slipway_resources::bento::origin;
use slipway_resources::ray;
use slipway_resources::workload::{POD_GROUP_LABEL, WorkloadRecord};
use slipway_store::AttemptKey;

use super::JobPod;
use crate::jobs::JobRequest;
use crate::problem::Result;

/// Only one page of whole pods is in memory at a time.
const PAGE_SIZE: u32 = 250;
const MAX_PODS: u32 = 20_000;
const ATTEMPTS_PER_PAGE: u32 = 1000;

/// The pods, and how many were read to find them.
type Listing = (Vec<JobPod>, u32);

pub struct PodLister<'a> {
    pub request: &'a JobRequest,
    pub client: &'a kube::Client,
    pub namespace: &'a str,
    pub in_build_namespace: bool,
}

impl PodLister<'_> {
    pub async fn list(&self) -> Result<Listing> {
        let kind = Kind::of(self.request.job());
        let listed =
            if kind == Kind::Workload { self.external().await } else { self.own(kind).await };
        let (mut pods, read) = match listed {
            Ok(listed) => listed,
            // The name is too long for a label, and so is on no pod.
            Err(kube::Error::Api(status)) if status.code == 400 => Listing::default(),
            Err(error) => return Err(error.into()),
        };
        if matches!(kind, Kind::Training(_)) && !pods.is_empty() {
            let manifest = self.request.manifest().await?.unwrap_or_default();
            for JobPod { replica, .. } in &mut pods {
                if let Some(role) = kind.role_in_manifest(&manifest, &replica.role) {
                    replica.role = role;
                }
            }
        }
        self.add_outcomes(&mut pods).await?;
        Ok((pods, read))
    }

    async fn add_outcomes(&self, pods: &mut [JobPod]) -> Result<()> {
        let ended = pods.iter_mut().filter(|pod| pod.has_ended());
        let mut ended = HashMap::<_, _>::from_iter(ended.map(|it| (it.replica.pod.clone(), it)));
        if ended.is_empty() {
            return Ok(());
        }
        let (store, uid) = (&self.request.server.store, &self.request.job().uid);
        let mut after = AttemptKey::default();
        for _ in 0..MAX_PODS / ATTEMPTS_PER_PAGE {
            let page = store.attempts(uid, &after, ATTEMPTS_PER_PAGE).await?;
            for (key, attempt) in page.items {
                after = key;
                if let Some(attempt) = attempt
                    && let Some(pod) = ended.get_mut(&attempt.pod)
                {
                    pod.take_outcome(&attempt);
                }
            }
            if !page.has_more {
                break;
            }
        }
        Ok(())
    }

    async fn own(&self, kind: Kind) -> kube::Result<Listing> {
        let job = self.request.job();
        let mut selector = kind.pod_selector(&job.name);
        if self.in_build_namespace {
            selector += &format!(",{}={}", origin::NAMESPACE_LABEL, job.namespace);
        }
        let clusters = if kind == Kind::RayService { self.ray_clusters().await? } else { None };
        if let Some(clusters) = &clusters {
            if clusters.is_empty() {
                return Ok(Listing::default());
            }
            let names = Vec::from_iter(clusters.iter().map(|(name, _)| name.as_str()));
            selector += &format!(",{} in ({})", ray::label::CLUSTER, names.join(","));
        }
        let belongs = |pod: &Pod| match &clusters {
            Some(clusters) => clusters.iter().any(|(_, uid)| is_owned_by(pod, uid)),
            None if self.in_build_namespace => {
                pod.annotations().get(origin::UID_ANNOTATION) == Some(&job.uid)
            }
            None => belongs_to(kind, job, pod),
        };
        let view = |pod: Pod| {
            let mut view = JobPod::of(kind.replica(&pod).filter(|_| belongs(&pod))?, &pod)?;
            if self.in_build_namespace {
                view.keep_only_main_container();
            }
            Some(view)
        };
        self.pods(ListParams::default().labels(&selector), view).await
    }

    /// The names and UIDs of a Ray service's clusters. `None` if the caller may not list them.
    async fn ray_clusters(&self) -> kube::Result<Option<Vec<(String, String)>>> {
        let job = self.request.job();
        let selector = format!("{}={}", ray::label::ORIGIN_NAME, job.name);
        let api = self.api(Kind::RayCluster);
        match api.list_metadata(&ListParams::default().labels(&selector)).await {
            Ok(clusters) => {
                let own = clusters.iter().filter(|cluster| is_owned_by(*cluster, &job.uid));
                Ok(Some(own.filter_map(|it| Some((it.name_any(), it.uid()?))).collect()))
            }
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The pods that its Workload names, which are only the oldest, and those like them. They have
    /// no roles, so they are numbered by age.
    async fn external(&self) -> kube::Result<Listing> {
        let job = self.request.job();
        let subject = external::subject(job);
        let named = |name: &str| ListParams::default().fields(&format!("metadata.name={name}"));
        let workloads = self.api(Kind::Workload).list(&named(&subject.workload_name())).await?;
        let is_its =
            |it: &&DynamicObject| Kind::Workload.details(it, Timestamp::now()).job.uid == job.uid;
        let names = workloads.iter().find(is_its).map(external::pod_names).unwrap_or_default();
        let found = try_join_all(names.iter().map(|name| self.pods(named(name), Some))).await?;
        // The names outlast the pods, and other work may have taken them since.
        let is_not_later = |pod: &Pod| job.finished_at.is_none_or(|end| created_at(pod) <= end);
        let oldest = Vec::from_iter(found.into_iter().flat_map(|it| it.0).filter(is_not_later));

        let view = |pod: &Pod| JobPod::of(ReplicaId { role: "pod".to_owned(), index: 0 }, pod);
        let (mut pods, read) = if names.len() < WorkloadRecord::MAX_POD_NAMES || oldest.is_empty() {
            (oldest.iter().filter_map(view).collect(), names.len() as u32)
        } else {
            let owners = oldest.iter().flat_map(|pod| pod.owner_references());
            let owners = HashSet::<_>::from_iter(owners.map(|owner| &owner.uid));
            let belongs = |pod: &Pod| match subject.is_pod_group() {
                true => pod.labels().get(POD_GROUP_LABEL) == Some(&job.name),
                false => pod.owner_references().iter().any(|owner| owners.contains(&owner.uid)),
            };
            let alike = ListParams::default().labels(&shared_labels(&oldest));
            self.pods(alike, |pod| view(&pod).filter(|_| belongs(&pod))).await?
        };
        pods.sort_by_cached_key(|it| (it.replica.created_at, it.replica.pod.clone()));
        (0..).zip(&mut pods).for_each(|(index, pod)| pod.replica.index = index);
        Ok((pods, read))
    }

    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), self.namespace, &kind.resource())
    }

    async fn pods<T>(
        &self,
        params: ListParams,
        keep: impl Fn(Pod) -> Option<T>,
    ) -> kube::Result<(Vec<T>, u32)> {
        let request = Request::new(Pod::url_path(&(), Some(self.namespace)));
        let mut params = params.limit(PAGE_SIZE);
        let (mut kept, mut read) = (Vec::new(), 0);
        loop {
            let list = request.list(&params).map_err(kube::Error::BuildRequest)?;
            let page = self.client.request::<ObjectList<Box<RawValue>>>(list).await?;
            // One at a time, so that a pod that cannot be read hides no other.
            kept.extend(page.iter().filter_map(|it| keep(serde_json::from_str(it.get()).ok()?)));
            read += page.items.len() as u32;
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() || read >= MAX_PODS {
                return Ok((kept, read));
            }
        }
    }
}

/// Where an owner stands in between, the kind knows it only by name. Such a pod must also date from
/// the time in which this job had that name.
fn belongs_to(kind: Kind, job: &Job, pod: &Pod) -> bool {
    let has_uid = kind.uid_label().is_some() || is_owned_by(pod, &job.uid);
    let lifetime = job.created_at..=job.deleted_at.unwrap_or(Timestamp::MAX);
    kind.owns_pod(&job.name, &job.uid, pod) && (has_uid || lifetime.contains(&created_at(pod)))
}

fn is_owned_by(object: &impl ResourceExt, uid: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.uid == uid)
}

fn created_at(pod: &Pod) -> Timestamp {
    pod.creation_timestamp().map(|time| time.0).unwrap_or_default()
}

/// A selector of the labels that all of the pods have.
fn shared_labels(pods: &[Pod]) -> String {
    let first = pods.first().into_iter().flat_map(|pod| pod.labels());
    let shared =
        first.filter(|(key, it)| pods.iter().all(|pod| pod.labels().get(*key) == Some(it)));
    Vec::from_iter(shared.map(|(key, value)| format!("{key}={value}"))).join(",")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_of_an_earlier_or_later_namesake_is_not_the_jobs() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let (name, uid) = ("a".into(), "u".into());
        let job = Job { name, uid, created_at: at(10), deleted_at: Some(at(20)), ..Job::default() };
        let belongs = |kind, owner: &str, uid: &str, created| {
            let owner = json!({"apiVersion": "", "kind": owner, "name": "a-x1y2z", "uid": uid});
            let metadata = json!({"ownerReferences": [owner], "creationTimestamp": at(created)});
            belongs_to(kind, &job, &serde_json::from_value(json!({"metadata": metadata})).unwrap())
        };
        let of_service = [9, 10, 21].map(|time| belongs(Kind::RayService, "RayCluster", "c", time));
        assert_eq!(of_service, [false, true, false]);
        assert!(belongs(Kind::BentoRequest, "BentoRequest", "u", 5));
        assert!(!belongs(Kind::BentoRequest, "BentoRequest", "other", 15));
    }
}
