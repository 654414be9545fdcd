//! A workload's priority in its queue.

use slipway_resources::kueue::label;
use slipway_resources::queue::HIGHEST_USER_PRIORITY;

use super::{Demand, QueueSnapshot};
use crate::coverage::Labels;

/// The first that is usable of: the class in Kueue's label, the workload's own class, its number,
/// its pods' highest class, and the default class. Also a warning for each that is not.
pub(super) fn resolve(
    demand: &Demand,
    labels: &Labels,
    queues: &QueueSnapshot,
) -> (i32, Vec<String>) {
    let mut faults = Vec::new();
    let mut of_class = |name: &str| {
        let priority = queues.priority_class(name).map(|class| class.priority);
        let fault = match priority {
            None if name.is_empty() => return None,
            None => "does not exist",
            Some(priority) if priority > HIGHEST_USER_PRIORITY => "is kept for the system",
            Some(_) => return priority,
        };
        faults.push(format!("PriorityClass {name:?} {fault}"));
        None
    };
    let labelled = labels.get(label::PRIORITY_CLASS).and_then(|name| of_class(name));
    let own = demand.priority_class.and_then(&mut of_class);
    let of_pods =
        demand.pod_specs.iter().filter_map(|it| of_class(it["priorityClassName"].as_str()?));
    let of_pods = of_pods.max();
    let number = demand.priority.filter(|number| *number <= HIGHEST_USER_PRIORITY);
    if number != demand.priority {
        faults.push(format!("A priority over {HIGHEST_USER_PRIORITY} is kept for the system"));
    }
    let defaults = queues.priority_classes.iter().filter(|class| class.is_default);
    let default = defaults.map(|class| class.priority).min();
    faults.sort();
    faults.dedup();
    let warnings = faults.into_iter().map(|it| it + ", so it has no bearing on the job's turn.");
    (labelled.or(own).or(number).or(of_pods).or(default).unwrap_or_default(), warnings.collect())
}
