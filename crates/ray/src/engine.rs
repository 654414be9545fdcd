//! The caches and work queues that the reconcilers of services, clusters and jobs share.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use slipway_reconcile::{
    ApiError, Cache, Controller, Driver, Key, Kube, KubeEvent, Meta, View, WorkQueue,
};
use slipway_resources::ray::{self, RayJobStatus, RayServiceStatus, RayStatus, label};

use crate::memory::{LastWarning, PodFactsByCluster};
use crate::observe::{
    ChildKind, ChildView, ClusterView, JobView, POD_SELECTOR, PodView, RayObject, ServiceView,
    SubmitterView,
};
use crate::plan::Children;
use crate::users::ClusterUsers;

/// For one cluster. It bounds memory on a standby, which never looks them up.
const MAX_UNWATCHED_PODS: usize = 1000;

pub struct Engine {
    pub kube: Kube,
    pub services: Arc<Controller<ServiceView>>,
    pub clusters: Arc<Controller<ClusterView>>,
    pub jobs: Arc<Controller<JobView>>,
    pub users: ClusterUsers,
    pub pods: Cache<PodView>,
    pub submitters: Cache<SubmitterView>,
    pub pod_facts: PodFactsByCluster,
    /// Clusters whose head's dashboard is to be polled.
    pub poll_queue: WorkQueue<Key>,
    /// Jobs that Ray is to be asked about.
    pub job_poll_queue: WorkQueue<Key>,
    /// Clusters that wait for a pod whose warnings are to be looked up.
    pub warning_queue: WorkQueue<Key>,
    children: BTreeMap<ChildKind, Cache<ChildView>>,
}

impl Engine {
    pub fn new(driver: &Arc<Driver>) -> Self {
        let services = Controller::new(driver, ray::service_resource(), "rayservices");
        Self {
            kube: driver.kube.clone(),
            clusters: services.dependent(ray::cluster_resource(), "rayclusters"),
            services,
            jobs: Controller::new(driver, ray::job_resource(), "rayjobs"),
            users: ClusterUsers::default(),
            pods: Cache::new(ApiResource::erase::<Pod>(&())),
            submitters: Cache::new(ApiResource::erase::<Pod>(&())),
            job_poll_queue: WorkQueue::new(driver.metrics.queue("job-dashboards")),
            pod_facts: PodFactsByCluster::default(),
            poll_queue: WorkQueue::new(driver.metrics.queue("dashboards")),
            warning_queue: WorkQueue::new(driver.metrics.queue("warnings")),
            children: ChildKind::ALL.map(|kind| (kind, Cache::new(kind.resource()))).into(),
        }
    }

    pub fn on_cluster(&self, view: &ClusterView) {
        self.clusters.enqueue(view.object.key.clone());
        self.poll_queue.enqueue(view.object.key.clone());
        self.enqueue_users_of(view);
    }

    pub fn on_pod(&self, pod: &PodView) {
        if let Some(cluster) = self.clusters.get(&pod.cluster).filter(|_| pod.has_crashed()) {
            let now = jiff::Timestamp::now();
            self.pod_facts.edit(&cluster.object, |facts| facts.crashes.note(pod, now));
        }
        self.clusters.enqueue(pod.cluster.clone());
        if pod.is_head {
            self.poll_queue.enqueue(pod.cluster.clone());
        }
        self.enqueue_users_of_pod(pod);
    }

    pub fn add_unwatched_pod(&self, pod: &Arc<PodView>) {
        let Some(cluster) = self.clusters.get(&pod.cluster) else { return };
        self.pod_facts.edit(&cluster.object, |facts| {
            if facts.unwatched_pods.len() < MAX_UNWATCHED_PODS
                && pod.meta.is_owned_by(&cluster.object.meta.uid)
            {
                facts.unwatched_pods.push(pod.clone());
            }
        });
    }

    /// Has the kubelet's warnings about the pod looked up. The last one found is kept meanwhile.
    pub fn request_warning_lookup(&self, cluster: &RayObject, pod: Meta) {
        self.pod_facts.edit(cluster, |facts| {
            let last = facts.last_warning.take().filter(|last| last.pod.uid == pod.uid);
            let warning = last.and_then(|last| last.warning);
            let looked_up_at = jiff::Timestamp::now();
            facts.last_warning = Some(LastWarning { pod, looked_up_at, warning });
        });
        self.warning_queue.enqueue(cluster.key.clone());
    }

    pub fn enqueue_users_of_pod(&self, pod: &PodView) {
        match self.clusters.get(&pod.cluster) {
            Some(view) => self.enqueue_users_of(&view),
            None => {
                self.users.of(&pod.cluster).into_iter().for_each(|key| self.jobs.enqueue(key));
                // A service holds quota until the pods of its deleted cluster have gone.
                let Key { namespace, name } = &pod.cluster;
                let stems =
                    name.match_indices('-').map(|(end, _)| Key::new(namespace, &name[..end]));
                let services = stems.filter(|key| self.services.get(key).is_some());
                services.for_each(|key| self.services.enqueue(key));
            }
        }
    }

    /// The clusters that a service or a job owns.
    pub fn clusters_of(&self, owner: &RayObject) -> Vec<Arc<ClusterView>> {
        let prefix = Key::new(&owner.key.namespace, &format!("{}-", owner.key.name));
        let mut clusters = self.clusters.cache.starting_with(&prefix);
        clusters.retain(|cluster| cluster.object.meta.is_owned_by(&owner.meta.uid));
        clusters
    }

    /// For when the owner's grant may have changed.
    pub fn enqueue_clusters_of(&self, owner: &RayObject) {
        self.clusters_of(owner).iter().for_each(|it| self.clusters.enqueue(it.object.key.clone()));
    }

    /// The pods of a cluster, from an uncached list.
    pub async fn list_pods(&self, cluster: &Key) -> Result<Vec<Arc<PodView>>, ApiError> {
        let selector = format!("{POD_SELECTOR},{}={}", label::CLUSTER, cluster.name);
        let pods = self.kube.objects(self.pods.resource(), &cluster.namespace);
        let listed: ObjectList<_> = pods.list(&ListParams::default().labels(&selector)).await?;
        Ok(listed.into_iter().filter_map(|pod| Some(PodView::read(pod)?.1.into())).collect())
    }

    /// Enqueues the service or the jobs that run on the cluster.
    pub fn enqueue_users_of(&self, view: &ClusterView) {
        view.service.iter().for_each(|key| self.services.enqueue(key.clone()));
        let jobs = self.users.of(&view.object.key).into_iter().chain(view.job.clone());
        jobs.for_each(|key| self.jobs.enqueue(key));
    }

    pub fn children(&self, kind: ChildKind) -> &Cache<ChildView> {
        &self.children[&kind]
    }

    pub fn children_of(&self, owner: &RayObject) -> Children {
        let all =
            self.children.iter().flat_map(|(kind, cache)| repeat(*kind).zip(cache.get(&owner.key)));
        all.filter(|(_, view)| view.meta.is_owned_by(&owner.meta.uid)).collect()
    }

    pub fn pods_of(&self, cluster: &RayObject) -> Vec<Arc<PodView>> {
        let mut pods = self.pods.get(&cluster.key);
        pods.retain(|pod| pod.meta.is_owned_by(&cluster.meta.uid));
        pods
    }

    pub fn record(&self, about: &RayObject, event: KubeEvent) {
        match about.kind {
            RayServiceStatus::KIND => self.services.record(&about.key, &about.meta, event),
            RayJobStatus::KIND => self.jobs.record(&about.key, &about.meta, event),
            _ => self.clusters.record(&about.key, &about.meta, event),
        }
    }
}
