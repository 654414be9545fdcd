//! What is kept in memory between passes. Losing it restarts a back-off or repeats a request.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use slipway_reconcile::{Meta, State};
use slipway_resources::ray::RayRecord;

use crate::backoff::Backoffs;
use crate::observe::{Exit, PodView, RayObject};
use crate::plan::Refusal;

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub backoffs: Backoffs,
    /// Why the API server refused an action of the last plan.
    pub refusal: Option<Refusal>,
    /// A copy of [`PodFacts::last_warning`], taken at the start of the pass.
    pub last_warning: Option<LastWarning>,
    /// The CRD dropped this cluster's record, so none is written until then.
    pub omit_record_until: Option<Timestamp>,
    /// The record of an object that KubeRay runs, whose status cannot hold it.
    pub observed_record: RayRecord,
}

impl State for Memory {
    fn is_empty(&self) -> bool {
        false
    }
}

/// The latest warning that the kubelet gave about a pod which is slow to start.
#[derive(Clone, Debug)]
pub struct LastWarning {
    pub pod: Meta,
    pub looked_up_at: Timestamp,
    pub warning: Option<String>,
}

/// What is learned about a cluster's pods outside its passes.
#[derive(Clone, Default)]
pub struct PodFacts {
    pub last_warning: Option<LastWarning>,
    /// Pods that left the watch with no sign of being deleted.
    pub unwatched_pods: Vec<Arc<PodView>>,
    pub crashes: Crashes,
}

/// A pod that has crashed may be replaced before a job's next pass, which would then take the crash
/// for a deletion.
#[derive(Clone, Default)]
pub struct Crashes {
    /// The UID of the last head that crashed, and its exit.
    pub head: Option<(String, Exit)>,
    /// When a worker was last seen to have crashed.
    pub worker_at: Option<Timestamp>,
}

impl Crashes {
    pub fn note(&mut self, crashed: &PodView, now: Timestamp) {
        let exit = crashed.exit.as_deref().cloned().unwrap_or_default();
        match crashed.is_head {
            true => self.head = Some((crashed.meta.uid.clone(), exit)),
            false => self.worker_at = Some(now),
        }
    }
}

/// By the cluster's UID.
#[derive(Default)]
pub struct PodFactsByCluster(Mutex<HashMap<String, PodFacts>>);

impl PodFactsByCluster {
    pub fn get(&self, cluster: &RayObject) -> PodFacts {
        self.0.lock().get(&cluster.meta.uid).cloned().unwrap_or_default()
    }

    pub fn edit(&self, cluster: &RayObject, edit: impl FnOnce(&mut PodFacts)) {
        edit(self.0.lock().entry(cluster.meta.uid.clone()).or_default());
    }

    pub fn forget(&self, cluster: &RayObject) {
        self.0.lock().remove(&cluster.meta.uid);
    }
}
