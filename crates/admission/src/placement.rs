//! The queue and the flavor of pods that are already running, where no grant settles them.

use std::collections::BTreeMap;

use slipway_reconcile::{Coverage, QueueView};

type Labels = BTreeMap<String, String>;

/// Work that names a queue which it may not use counts against its namespace's default.
pub fn queue_for<'a>(coverage: &'a Coverage, labels: &Labels) -> Option<&'a QueueView> {
    coverage.choose(labels, None).ok().flatten().or(coverage.default_queue())
}

/// The granted flavor if the node has its labels, or else the queue's first of which that is true.
pub fn flavor_of<'a>(
    queue: &'a QueueView,
    node: &Labels,
    granted: Option<&str>,
) -> Option<&'a str> {
    let flavors = queue.spec.flavors.iter().map(|flavor| &flavor.placement);
    let suited =
        flavors.filter(|it| it.node_labels.iter().all(|(key, value)| node.get(key) == Some(value)));
    let mut names = suited.map(|flavor| flavor.name.as_str());
    names.clone().find(|name| Some(*name) == granted).or_else(|| names.next())
}
