//! Follows services that KubeRay runs, by their conditions, and writes nothing.

use std::collections::HashMap;

use parking_lot::Mutex;
use slipway_resources::ray::ServiceRecord;

use crate::observe::ServiceView;

#[derive(Default)]
pub struct Onlooker(Mutex<HashMap<String, ServiceRecord>>);

impl Onlooker {
    pub fn record(&self, view: &ServiceView) -> ServiceRecord {
        let mut records = self.0.lock();
        let record = records.entry(view.object.meta.uid.clone()).or_default();
        view.follow_conditions(record);
        record.clone()
    }

    pub fn last_record(&self, view: &ServiceView) -> ServiceRecord {
        let mut record = self.0.lock().remove(&view.object.meta.uid).unwrap_or_default();
        view.follow_conditions(&mut record);
        record
    }
}
