//! What all runs share.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slipway_reconcile::{ApiError, Cache, Key, Kube, Meta, Objects};
use tokio::sync::watch;

use crate::network::Network;
use crate::pod::{PodView, build_namespace};
use crate::registry::Ecr;
use crate::scratch::Scratch;
use crate::semaphore::FairSemaphore;
use crate::settings::Settings;

const MAX_UNFIT_NODES: usize = 32;

pub struct BuilderContext {
    pub settings: Settings,
    pub network: Network,
    pub ecr: Ecr,
    pub kube: Kube,
    pub cluster: String,
    pub pods: Cache<PodView>,
    pub pod_changes: watch::Sender<()>,
    /// Bounds the bentos whose names lie in memory.
    pub(super) bento_semaphore: Arc<FairSemaphore>,
    pub pod_semaphore: Arc<FairSemaphore>,
    pub scratch: Arc<Scratch>,
    /// The latest nodes on which buildah could not run.
    unfit_nodes: Mutex<VecDeque<String>>,
    environments: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl BuilderContext {
    pub fn new(
        settings: Settings,
        network: Network,
        kube: Kube,
        cluster: &str,
    ) -> anyhow::Result<Self> {
        let pods = usize::from(settings.max_build_pods);
        Ok(Self {
            // Well above the pods, so that those who wait for one do not hold up the fast path.
            bento_semaphore: FairSemaphore::new(8 * pods.max(4), 2 * pods.max(4)),
            pod_semaphore: FairSemaphore::new(pods, pods),
            scratch: Scratch::new(std::env::temp_dir(), settings.scratch_size()),
            ecr: Ecr::new(&settings, &network)?,
            pods: Cache::new(crate::pod::resource()),
            pod_changes: watch::Sender::new(()),
            unfit_nodes: Mutex::default(),
            environments: Mutex::default(),
            cluster: cluster.to_owned(),
            settings,
            network,
            kube,
        })
    }

    /// The pods of any request that has had this name.
    pub fn pods_of(&self, request: &Key) -> Vec<Arc<PodView>> {
        self.pods.get(&build_namespace::cache_key(&self.settings, request))
    }

    pub fn pod_api<'a>(&'a self, request: &'a Key) -> Objects<'a> {
        self.kube.objects(self.pods.resource(), build_namespace::namespace(&self.settings, request))
    }

    pub async fn delete_pod(&self, request: &Key, pod: &Meta) -> Result<(), ApiError> {
        self.pod_api(request).delete(pod, None).await?;
        self.pods.mark_deleting(
            &build_namespace::cache_key(&self.settings, request),
            &pod.name,
            &pod.uid,
        );
        Ok(())
    }

    pub fn unfit_nodes(&self) -> Vec<String> {
        self.unfit_nodes.lock().iter().cloned().collect()
    }

    pub fn note_unfit(&self, node: &str) {
        let mut nodes = self.unfit_nodes.lock();
        nodes.retain(|known| known != node);
        nodes.push_front(node.to_owned());
        nodes.truncate(MAX_UNFIT_NODES);
    }

    /// Held by whoever builds the environment with this key.
    pub(super) fn environment_lock(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.environments.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.to_owned(), Arc::downgrade(&lock));
        lock
    }
}
