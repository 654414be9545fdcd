//! Which pods count against a quota, and whose they are.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;
use slipway_reconcile::{
    ApiError, Cache, Coverage, DeviceChange, Devices, Key, Kube, Namespaces, QueueView, RawObject,
};
use slipway_resources::demand::{self, Resources};
use slipway_resources::workload::{self, Subject};
use tokio::sync::{broadcast, watch};

use crate::ancestry::Link;
use crate::owners::{Owners, is_webhook_failure};
use crate::{Ancestry, PodView};

/// For each covered namespace, its default queue.
pub(crate) type Covered = BTreeMap<String, Arc<QueueView>>;

/// One for each process, whose [`Self::run`] must be polled for as long as it is used.
pub struct Tracker {
    pub(crate) kube: Kube,
    pub(crate) owners: Owners,
    /// The builder's `--build-namespace`.
    pub build_namespace: Option<String>,
    pub queues: Cache<QueueView>,
    pub namespaces: Namespaces,
    pub devices: Devices,
    /// The namespaces in which a shared claim has passed from one pod to another.
    pub(crate) handovers: broadcast::Sender<String>,
    /// `None` until the Queues and the namespaces have been listed.
    pub(crate) covered: watch::Sender<Option<Covered>>,
}

#[derive(Clone, Debug, Default)]
pub struct TrackedPod {
    pub view: PodView,
    pub ancestry: Arc<Ancestry>,
    /// What it is billed for, with the devices that it claims. A claim that pods share is in the
    /// requests of only one of them, so a grant goes by [`slipway_reconcile::DeviceSnapshot::with_own`].
    pub requests: Resources,
}

impl Deref for TrackedPod {
    type Target = PodView;

    fn deref(&self) -> &PodView {
        &self.view
    }
}

impl Tracker {
    pub fn new(kube: Kube, build_namespace: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            build_namespace,
            owners: Owners::new(kube.clone()),
            kube,
            queues: QueueView::cache(),
            namespaces: Namespaces::default(),
            devices: Devices::default(),
            handovers: broadcast::Sender::new(256),
            covered: watch::Sender::new(None),
        })
    }

    /// Watches the Queues and the namespaces, and calls `notify` when any changes. It never returns.
    pub async fn run(&self, notify: impl Fn()) {
        let changed = tokio::sync::Notify::new();
        let on_change = || {
            changed.notify_one();
            notify();
        };
        let update = async {
            tokio::join!(
                self.queues.synced_or_absent(),
                self.namespaces.synced(),
                self.devices.synced()
            );
            loop {
                self.update_covered();
                changed.notified().await;
            }
        };
        tokio::join!(
            self.queues.watch(&self.kube, "", |_| on_change()),
            self.namespaces.watch(&self.kube, |_| on_change()),
            self.devices.watch(&self.kube, |change| {
                if let DeviceChange::Handover(namespace) = change {
                    let _ = self.handovers.send(namespace.to_owned());
                }
            }),
            update,
        );
    }

    fn update_covered(&self) {
        let is_served =
            |name: &String| self.kube.scopes().iter().any(|it| it.is_empty() || it == name);
        let with_queue = |name: String| {
            let queue = self.coverage(&name).covering.first()?.clone();
            Some((name, queue))
        };
        let new = Covered::from_iter(
            self.namespaces.names().into_iter().filter(is_served).filter_map(with_queue),
        );
        self.covered.send_if_modified(|old| {
            let is_same = old.as_ref().is_some_and(|old| {
                old.keys().eq(new.keys())
                    && old.values().zip(new.values()).all(|(a, b)| a.spec == b.spec)
            });
            *old = Some(new);
            !is_same
        });
    }

    pub fn coverage(&self, namespace: &str) -> Coverage {
        let labels = self.namespaces.cached_labels(namespace).unwrap_or_default();
        Coverage::new(&self.queues.get(&Key::default()), namespace, &labels)
    }

    /// Waits until it is known which namespaces are covered.
    pub(crate) async fn synced(&self) {
        let _ = self.covered.subscribe().wait_for(Option::is_some).await;
    }

    pub(crate) fn is_covered(&self, namespace: &str) -> bool {
        self.covered.borrow().as_ref().is_some_and(|covered| covered.contains_key(namespace))
    }

    /// The BentoRequest that a pod of the build namespace is for, with the request's namespace.
    /// Tenants create no pods there, so only there is a pod's word taken for it.
    pub(crate) fn build_request<'a>(&self, pod: &'a PodView) -> Option<&'a (String, Subject)> {
        let request = pod.build_request.as_deref()?;
        let is_served = self.kube.scopes().iter().any(|it| it.is_empty() || *it == request.0);
        (is_served && self.build_namespace.as_ref() == Some(&pod.namespace)).then_some(request)
    }

    /// The scopes in which pods may count. The build namespace need not be one that is served.
    pub(crate) fn pod_scopes(&self) -> Vec<String> {
        let scopes = self.kube.scopes();
        let is_apart = |name: &&String| !scopes.iter().any(|it| it.is_empty() || it == *name);
        scopes.iter().chain(self.build_namespace.iter().filter(is_apart)).cloned().collect()
    }

    /// What the pod takes from its node.
    pub(crate) fn requests(&self, pod: &PodView) -> Resources {
        let devices = self.devices.snapshot(&pod.namespace);
        devices.billed(pod.requests.clone(), &pod.claims, &pod.meta.uid)
    }

    /// Whether a pod with this ancestry comes under a queue. One whose claim or template does not
    /// exist yet could ask for any device.
    pub(crate) fn needs_quota(&self, ancestry: &Ancestry, pod: &PodView) -> bool {
        let devices = self.devices.snapshot(&ancestry.namespace);
        let coverage = self.coverage(&ancestry.namespace);
        let claimed = devices.claimed(&pod.claims);
        let mut requests = devices.with_own(pod.requests.clone(), &pod.claims);
        claimed.shared.values().for_each(|shared| demand::add(&mut requests, shared));
        if let Some(queue) = coverage.default_queue().filter(|_| claimed.missing.is_some()) {
            requests.extend(
                queue.spec.limited_resources().into_iter().map(|it| (it, Default::default())),
            );
        }
        ancestry.needs_quota(&requests, &coverage)
    }

    /// The pod with its ancestry, unless it does not count. One that has counted before, with the
    /// ancestry `known`, counts to its end.
    pub(crate) async fn track(
        &self,
        pod: PodView,
        known: Option<&Arc<Ancestry>>,
        has_counted: bool,
    ) -> Result<Option<TrackedPod>, ApiError> {
        let requests = self.requests(&pod);
        // Owners go before their pods do, and ours keep theirs whatever is done to the metadata.
        if let Some(known) = known.filter(|it| it.is_ours || pod.meta.deleting) {
            return Ok(Some(TrackedPod { view: pod, ancestry: known.clone(), requests }));
        }
        let (namespace, link) = match self.build_request(&pod).cloned() {
            Some((namespace, request)) => {
                (namespace, Link { owner: Some(request), ..pod.link.clone() })
            }
            None => (pod.namespace.clone(), pod.link.clone()),
        };
        let chain = self.owners.chain(&namespace, link).await?;
        let mut ancestry = Ancestry::of(&namespace, &chain.links);
        let counts =
            has_counted || ancestry.is_ours || pod.is_gated || self.needs_quota(&ancestry, &pod);
        if !counts {
            return Ok(None);
        }
        ancestry.namespace_uid = self.namespaces.cached_uid(&namespace);
        // A new namespace may not be cached yet, and its tenant sees only charges with its UID.
        if ancestry.namespace_uid.is_empty() {
            ancestry.namespace_uid =
                Namespaces::uid_at(&self.kube, &namespace, pod.created_at).await?;
        }
        // A pod that runs stays in the grant that let it start. Otherwise each pod that is taken
        // from its owner would be adopted, and leave its room to a replacement.
        let is_moved =
            |known: &&Arc<Ancestry>| known.top.workload_name() != ancestry.top.workload_name();
        if let Some(known) = known.filter(|_| !pod.is_gated).filter(is_moved) {
            let owner = self.owners.latest(&known.namespace, &known.top).await?;
            if owner.is_some_and(|owner| !owner.is_deleting) {
                return Ok(Some(TrackedPod { view: pod, ancestry: known.clone(), requests }));
            }
        }
        if ancestry.top.is_pod_group() {
            let is_at_work = pod.ending.is_none() && !pod.meta.deleting;
            let Some(uid) = self.group_uid(&ancestry, is_at_work).await? else {
                return Ok(known.map(|it| TrackedPod {
                    view: pod,
                    ancestry: it.clone(),
                    requests,
                }));
            };
            ancestry.top.uid = uid;
        }
        let kept = known.filter(|known| chain.is_broken || ***known == ancestry).cloned();
        Ok(Some(TrackedPod {
            view: pod,
            ancestry: kept.unwrap_or_else(|| ancestry.into()),
            requests,
        }))
    }

    /// A pod group is no object, so it goes by the UID of its Workload.
    async fn group_uid(
        &self,
        group: &Ancestry,
        may_create: bool,
    ) -> Result<Option<String>, ApiError> {
        type Found = RawObject<IgnoredAny, IgnoredAny>;
        let resource = workload::api_resource();
        let workloads = self.kube.objects(&resource, &group.namespace);
        let mut found = workloads.get_metadata::<Found>(&group.top.workload_name()).await;
        if may_create && matches!(found, Ok(None)) {
            found = workloads.create(&new_workload(group)).await.map(Some);
        }
        match found {
            Ok(found) => Ok(found.and_then(|it| it.metadata.uid)),
            // The namespace is being deleted, or the CRD or a right is missing. A conflict is
            // tried again.
            Err(error)
                if matches!(error.code(), Some(400 | 403 | 404 | 413 | 422))
                    || is_webhook_failure(&error) =>
            {
                tracing::warn!(group.namespace, group.top.name, %error, "a pod group has no Workload");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// The Workload of a top owner, with no status.
pub(crate) fn new_workload(of: &Ancestry) -> serde_json::Value {
    let mut owner = of.top.clone();
    let mut metadata = json!({"name": owner.workload_name(), "labels": of.labels});
    if owner.is_pod_group() {
        owner.uid.clear();
    } else {
        metadata["labels"][workload::OWNER_UID_LABEL] = json!(owner.uid);
        metadata["ownerReferences"] = json!([owner]);
        if let Some(uid) = &of.claimed_uid {
            metadata["ownerReferences"][0]["uid"] = json!(uid);
        }
        metadata["ownerReferences"][0]["controller"] = true.into();
    }
    json!({"apiVersion": workload::API_VERSION, "kind": workload::KIND, "metadata": metadata, "spec": {"owner": owner}})
}
