//! Size limits for grants, charges and usage events.

use std::collections::BTreeMap;

use slipway_messages::bounds::{MAP_BYTES, mark_truncated, truncate_map, truncate_text};
use slipway_messages::queues::UsageSpan;

const RESOURCE_BYTES: usize = 128 << 10;
const NAME_BYTES: usize = 253;

/// Truncates a job's labels to what the ledger stores, and marks them as truncated.
pub fn trim_labels(labels: &mut BTreeMap<String, String>) {
    if truncate_map(labels, MAP_BYTES) {
        mark_truncated(labels, "labels");
    }
}

/// Applies the limits again, because older rows may have been written without them.
pub(crate) fn trim_usage(held: &mut UsageSpan) {
    trim_labels(&mut held.labels);
    if truncate_map(&mut held.resources, RESOURCE_BYTES) {
        mark_truncated(&mut held.labels, "resources");
    }
    for name in held.queue.iter_mut().chain(&mut held.flavor) {
        truncate_text(name, NAME_BYTES);
    }
}
