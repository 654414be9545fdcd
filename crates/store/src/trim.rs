//! Size limits for grants and their usage events.

use std::collections::BTreeMap;

use slipway_messages::bounds::{MAP_BYTES, cut, fit_map, mark};
use slipway_messages::queues::Held;

const RESOURCE_BYTES: usize = 128 << 10;
const NAME_BYTES: usize = 253;

/// Truncates a job's labels to what the ledger stores, and marks them as truncated.
pub fn trim_labels(labels: &mut BTreeMap<String, String>) {
    if fit_map(labels, MAP_BYTES) {
        mark(labels, "labels");
    }
}

/// Applies the limits again, because older rows may have been written without them.
pub(crate) fn trim_usage(held: &mut Held) {
    trim_labels(&mut held.labels);
    if fit_map(&mut held.resources, RESOURCE_BYTES) {
        mark(&mut held.labels, "resources");
    }
    for name in held.queue.iter_mut().chain(&mut held.flavor) {
        cut(name, NAME_BYTES);
    }
}
