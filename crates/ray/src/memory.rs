//! What one pass over an object leaves for the next. Losing it costs a pause that starts again, or
//! a repeated request, and nothing more.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use slipway_reconcile::Meta;

use crate::backoff::Backoffs;
use crate::observe::{PodView, RayObject};

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub backoffs: Backoffs,
    pub last_warning: Option<LastWarning>,
    /// Pods that left the watch with no sign of being deleted.
    pub unwatched_pods: Vec<Arc<PodView>>,
}

/// The latest warning that the kubelet gave about a pod which is slow to start.
#[derive(Clone, Debug)]
pub struct LastWarning {
    pub pod: Meta,
    pub looked_up_at: Timestamp,
    pub warning: Option<String>,
}

/// By the object's UID.
#[derive(Default)]
pub struct Memories(Mutex<HashMap<String, Memory>>);

impl Memories {
    /// Lends the pauses and the clue to a plan, which changes only the pauses.
    pub fn lend<T>(&self, object: &RayObject, plan: impl FnOnce(&mut Memory) -> T) -> T {
        let mut lent = Memory::default();
        self.edit(object, |kept| {
            (lent.backoffs, lent.last_warning) =
                (std::mem::take(&mut kept.backoffs), kept.last_warning.clone());
        });
        let outcome = plan(&mut lent);
        self.edit(object, |kept| kept.backoffs = lent.backoffs);
        outcome
    }

    pub fn edit(&self, object: &RayObject, edit: impl FnOnce(&mut Memory)) {
        edit(self.0.lock().entry(object.meta.uid.clone()).or_default());
    }

    pub fn last_warning(&self, object: &RayObject) -> Option<LastWarning> {
        self.0.lock().get(&object.meta.uid)?.last_warning.clone()
    }

    pub fn unwatched_pods(&self, object: &RayObject) -> Vec<Arc<PodView>> {
        self.0.lock().get(&object.meta.uid).map(|it| it.unwatched_pods.clone()).unwrap_or_default()
    }

    pub fn forget(&self, object: &RayObject) {
        self.0.lock().remove(&object.meta.uid);
    }
}
