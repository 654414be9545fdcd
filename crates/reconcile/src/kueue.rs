//! Whether a Kueue runs beside Slipway, and which work is then its to hold.

use std::collections::BTreeMap;

use kube::core::{ApiResource, GroupVersion};
use slipway_resources::kueue::{GROUP, label};
use slipway_runtime::{Backoff, Context};
use tokio::sync::watch;

use crate::{ApiError, Kube, Rival};

/// What is known of Kueue at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Kueue {
    pub is_running: bool,
}

impl Kueue {
    /// Whether work with these labels is Kueue's to hold, preempt and resume.
    pub fn manages(self, labels: &BTreeMap<String, String>) -> bool {
        let has = |key: &str| labels.get(key).is_some_and(|value| !value.is_empty());
        // Kueue puts the last two on the pods that it holds, and on those of jobs that it admits.
        self.is_running && [label::QUEUE, label::MANAGED, label::POD_SET].into_iter().any(has)
    }

    /// Kueue as it bears on an object of Slipway's own kinds, which it holds only by its queue label.
    pub fn for_own_kind(self, labels: &BTreeMap<String, String>) -> Self {
        let has_queue = labels.get(label::QUEUE).is_some_and(|name| !name.is_empty());
        Self { is_running: self.is_running && has_queue }
    }
}

/// Kept up to date for as long as the service runs, from the watch that finds rival operators.
#[derive(Clone)]
pub struct KueueWatch(watch::Receiver<Option<Kueue>>);

impl KueueWatch {
    pub(crate) fn start(
        context: &Context,
        kube: &Kube,
        rivals: watch::Receiver<Option<Vec<Rival>>>,
    ) -> Self {
        let (found, receiver) = watch::channel(None);
        let task = follow(kube.clone(), rivals, found);
        tokio::spawn(context.shutdown().clone().run_until_cancelled_owned(task));
        Self(receiver)
    }

    /// Not running, until [`Self::synced`] says otherwise.
    pub fn get(&self) -> Kueue {
        self.0.borrow().unwrap_or_default()
    }

    /// Waits for the first answer.
    pub async fn synced(&self) {
        if self.0.clone().wait_for(Option::is_some).await.is_err() {
            std::future::pending().await
        }
    }

    /// Calls `notify` whenever Kueue starts or stops. It never returns.
    pub async fn watch(&self, notify: impl Fn()) {
        let mut changes = self.0.clone();
        while changes.changed().await.is_ok() {
            notify();
        }
        std::future::pending().await
    }
}

async fn follow(
    kube: Kube,
    mut rivals: watch::Receiver<Option<Vec<Rival>>>,
    found: watch::Sender<Option<Kueue>>,
) {
    loop {
        let known = rivals.borrow_and_update().clone();
        if let Some(known) = known {
            let kueue = Some(Kueue { is_running: any_is_kueue(&kube, &known).await });
            found.send_if_modified(|before| std::mem::replace(before, kueue) != kueue);
        }
        if rivals.changed().await.is_err() {
            return;
        }
    }
}

impl Rival {
    /// Any tenant can run Kueue's image, but none can give it a right over the whole cluster.
    pub async fn is_kueue(&self, kube: &Kube) -> Result<bool, ApiError> {
        let kind = GroupVersion::gv(GROUP, "v1beta1").with_kind("ClusterQueue");
        let queues = ApiResource::from_gvk_with_plural(&kind, "clusterqueues");
        Ok(self.group == GROUP && self.may_write_status(kube, &queues, "").await?)
    }
}

async fn any_is_kueue(kube: &Kube, rivals: &[Rival]) -> bool {
    for rival in rivals {
        let mut backoff = Backoff::default();
        loop {
            match rival.is_kueue(kube).await {
                Ok(true) => return true,
                Ok(false) => break,
                Err(error) => {
                    tracing::warn!(%error, "cannot review Kueue's rights");
                    if error.code() == Some(403) {
                        break;
                    }
                }
            }
            backoff.wait().await;
        }
    }
    false
}
