//! Keeping grants and their usage events small.

use std::collections::BTreeMap;

use slipway_messages::bounds::{TRUNCATED, fit_map};
use slipway_messages::queues::Held;

const LABEL_BYTES: usize = 16 << 10;
const RESOURCE_BYTES: usize = 128 << 10;
const NAME_BYTES: usize = 253;

/// Cuts a job's labels to what the ledger keeps, with a mark.
pub fn trim_labels(labels: &mut BTreeMap<String, String>) {
    if fit_map(labels, LABEL_BYTES) {
        labels.insert(TRUNCATED.to_owned(), "labels".to_owned());
    }
}

/// The ledger may have rows that are older than its limits.
pub(crate) fn trim_usage(held: &mut Held) {
    trim_labels(&mut held.labels);
    if fit_map(&mut held.resources, RESOURCE_BYTES) {
        let mark = held.labels.entry(TRUNCATED.to_owned());
        mark.and_modify(|parts| *parts += ".resources").or_insert_with(|| "resources".to_owned());
    }
    for name in held.queue.iter_mut().chain(&mut held.flavor) {
        name.truncate(name.floor_char_boundary(NAME_BYTES));
    }
}
