//! Of ranks that crashed together, the one that brought down the rest is judged first, so that the
//! job's message names it.

use jiff::SignedDuration;
use slipway_messages::cause;
use slipway_resources::lifecycle::{Attempt, Outcome};

use super::Pass;
use super::outcomes::Ended;

impl Pass<'_> {
    pub(super) fn put_first_crash_first(&self, ended: &mut [Ended]) {
        let is_crash = |it: &Ended| {
            it.ending.outcome == Outcome::Failed && !it.in_place && self.is_rank(it.slot)
        };
        let crashes = Vec::from_iter((0..ended.len()).filter(|&at| is_crash(&ended[at])));
        let reports = Vec::from_iter(crashes.iter().map(|&at| self.as_reported(&ended[at])));
        let first = cause::first_failure(&Vec::from_iter(&reports), None);
        if let Some(place) = reports.iter().position(|report| Some(report) == first) {
            ended[crashes[0]..=crashes[place]].rotate_right(1);
        }
    }

    /// The attempt, as if it had ended when it reported its trouble.
    fn as_reported(&self, ended: &Ended) -> Attempt {
        let Ended { pod, ending, .. } = ended;
        let container =
            pod.containers.iter().find(|it| Some(&it.name) == ending.container.as_ref());
        let reported_at = container.and_then(|container| container.exit()?.reported_at);
        // Kubernetes rounds the end down to a second.
        let latest = ending.finished_at.checked_add(SignedDuration::from_secs(1)).ok();
        let finished_at = reported_at.or(latest).unwrap_or(ending.finished_at);
        Attempt { finished_at, ..self.attempt(ended, 0) }
    }
}
