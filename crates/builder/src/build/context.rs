//! The settings, clients and limits that all builds share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use slipway_reconcile::Kube;
use tokio::time::timeout;

use crate::error::{BuildError, ErrorKind, Result};
use crate::network::Network;
use crate::pod::PodManager;
use crate::progress::{BuildStage, PodNeed, ProgressTracker};
use crate::registry::Ecr;
use crate::request::BuildRequest;
use crate::scratch::Scratch;
use crate::semaphore::{FairSemaphore, Permit};
use crate::settings::Settings;

/// How often a build that waits for quota looks whether it holds up others.
const CONTENTION_CHECK: Duration = Duration::from_secs(2);

pub struct BuilderContext {
    pub settings: Settings,
    pub network: Network,
    pub ecr: Ecr,
    pub kube: Kube,
    pub cluster: String,
    pub pods: PodManager,
    /// Limits the number of unpacked bentos, because their file names are held in memory.
    pub(super) bento_semaphore: Arc<FairSemaphore>,
    pub scratch: Arc<Scratch>,
    environment_locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// One build of a request.
#[derive(Clone, Copy)]
pub struct Build<'a> {
    pub context: &'a BuilderContext,
    pub request: &'a BuildRequest,
    pub tracker: &'a ProgressTracker,
}

impl BuilderContext {
    pub fn new(
        settings: Settings,
        network: Network,
        kube: Kube,
        cluster: &str,
    ) -> anyhow::Result<Self> {
        let pods = usize::from(settings.max_build_pods).max(4);
        Ok(Self {
            // Well above the limit on pods, so that builds that wait for a pod do not block builds
            // on the fast path, which need none.
            bento_semaphore: FairSemaphore::new(8 * pods, 2 * pods),
            scratch: Scratch::new(std::env::temp_dir(), settings.scratch_size()),
            ecr: Ecr::new(&settings, &network)?,
            pods: PodManager::new(&settings, kube.clone()),
            environment_locks: Mutex::default(),
            cluster: cluster.to_owned(),
            settings,
            network,
            kube,
        })
    }

    /// The lock that a build holds while it builds the environment with this key.
    pub(super) fn environment_lock(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.environment_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.to_owned(), Arc::downgrade(&lock));
        lock
    }
}

impl Build<'_> {
    /// Waits until the build may have a pod with this spec. It keeps its download meanwhile, unless
    /// that holds up other builds, which may need no quota at all.
    ///
    /// It also gives up the `environment` lock that it holds, since a waiter may have the quota.
    pub(super) async fn wait_for_quota(
        &self,
        spec: Value,
        environment: Option<&Arc<tokio::sync::Mutex<()>>>,
    ) -> Result<()> {
        let Self { context, tracker, .. } = self;
        tracker.set_pod_need(PodNeed::Wanted(spec.into()));
        while timeout(CONTENTION_CHECK, tracker.wait_for_pod_permit()).await.is_err() {
            let is_awaited = environment.is_some_and(|lock| Arc::strong_count(lock) > 1);
            if is_awaited || context.bento_semaphore.has_waiters() || context.scratch.has_waiters()
            {
                return Err(BuildError::new(ErrorKind::Queued, "its pod waits for quota"));
            }
        }
        Ok(())
    }

    /// Shows `message` in the request's status if the build has to wait for the permit.
    pub(super) async fn acquire(&self, semaphore: &Arc<FairSemaphore>, message: &str) -> Permit {
        let namespace = &self.request.key.namespace;
        if let Some(permit) = semaphore.try_acquire(namespace) {
            return permit;
        }
        self.tracker.begin(BuildStage::Waiting, message);
        semaphore.acquire(namespace).await
    }
}
