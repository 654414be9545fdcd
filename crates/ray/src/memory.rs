//! What one pass over an object leaves for the next. Losing it costs a pause that starts again, or
//! a repeated request, and nothing more.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use slipway_reconcile::Meta;

use crate::observe::{Object, PodView};
use crate::pauses::Pauses;

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub pauses: Pauses,
    pub clue: Option<Clue>,
    /// Pods that left the watch with no sign of being deleted.
    pub strays: Vec<Arc<PodView>>,
}

/// The latest warning that the kubelet gave about a pod which is slow to start.
#[derive(Clone, Debug)]
pub struct Clue {
    pub pod: Meta,
    pub asked_at: Timestamp,
    pub warning: Option<String>,
}

/// By the object's UID.
#[derive(Default)]
pub struct Memories(Mutex<HashMap<String, Memory>>);

impl Memories {
    /// Lends the pauses and the clue to a plan, which changes only the pauses.
    pub fn lend<T>(&self, object: &Object, plan: impl FnOnce(&mut Memory) -> T) -> T {
        let mut lent = Memory::default();
        self.edit(object, |kept| {
            (lent.pauses, lent.clue) = (std::mem::take(&mut kept.pauses), kept.clue.clone());
        });
        let outcome = plan(&mut lent);
        self.edit(object, |kept| kept.pauses = lent.pauses);
        outcome
    }

    pub fn edit(&self, object: &Object, edit: impl FnOnce(&mut Memory)) {
        edit(self.0.lock().entry(object.meta.uid.clone()).or_default());
    }

    pub fn clue(&self, object: &Object) -> Option<Clue> {
        self.0.lock().get(&object.meta.uid)?.clue.clone()
    }

    pub fn strays(&self, object: &Object) -> Vec<Arc<PodView>> {
        self.0.lock().get(&object.meta.uid).map(|it| it.strays.clone()).unwrap_or_default()
    }

    pub fn forget(&self, object: &Object) {
        self.0.lock().remove(&object.meta.uid);
    }
}
