//! What one pass over an object leaves for the next. Losing it costs a pause that starts again, or
//! a repeated request, and nothing more.

use std::collections::HashMap;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::observe::Object;
use crate::pauses::Pauses;

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub pauses: Pauses,
    pub clue: Option<Clue>,
}

/// The latest warning that the kubelet gave about a pod which is slow to start.
#[derive(Clone, Debug)]
pub struct Clue {
    pub pod_uid: String,
    pub asked_at: Timestamp,
    pub warning: Option<String>,
}

/// By the object's UID.
#[derive(Default)]
pub struct Memories(Mutex<HashMap<String, Memory>>);

impl Memories {
    pub fn take(&self, object: &Object) -> Memory {
        self.0.lock().remove(&object.meta.uid).unwrap_or_default()
    }

    pub fn edit(&self, object: &Object, edit: impl FnOnce(&mut Memory)) {
        edit(self.0.lock().entry(object.meta.uid.clone()).or_default());
    }
}
