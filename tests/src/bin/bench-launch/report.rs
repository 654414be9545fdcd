//! Samples of one measurement, and their ratio to another contender's.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use slipway_tests::bench::Scorecard;

use crate::cluster::TestCluster;

#[derive(Default)]
pub struct Samples(Vec<Sample>);

struct Sample {
    seconds: f64,
    /// The harness's own among them.
    requests: BTreeMap<String, f64>,
    /// The controllers', the control plane's, and that of NATS and Postgres.
    cpu: [f64; 3],
}

impl Samples {
    /// `work` returns its time. Requests and CPU time count until the controllers are idle again.
    pub async fn take(&mut self, target: &TestCluster, work: impl Future<Output = Duration>) {
        let cpu =
            || [target.controllers.cpu(), target.control_plane().cpu(), target.stores().cpu()];
        let earlier_requests = target.requests().await;
        let earlier_cpu = cpu();
        let seconds = work.await.as_secs_f64();
        target.wait_until_idle().await;
        let later_cpu = cpu();
        let mut requests = target.requests().await;
        requests.retain(|what, count| {
            *count -= earlier_requests.get(what).unwrap_or(&0.0);
            *count > 0.0
        });
        let cpu = std::array::from_fn(|part| later_cpu[part] - earlier_cpu[part]);
        self.0.push(Sample { seconds, requests, cpu });
    }

    fn spread(&self, of: impl Fn(&Sample) -> f64) -> [f64; 3] {
        spread(self.0.iter().map(of))
    }

    pub fn seconds(&self) -> f64 {
        self.spread(|sample| sample.seconds)[1]
    }

    pub fn cpu(&self) -> f64 {
        self.spread(|sample| sample.cpu[0])[1]
    }

    /// Compares the median of the per-round ratios with the limit. Without one, only shows it.
    pub fn compare(&self, card: &mut Scorecard, what: &str, other: &Self, limit: Option<f64>) {
        if other.0.is_empty() {
            return;
        }
        let rounds = self.0.iter().zip(&other.0);
        let [low, median, high] = spread(rounds.map(|(it, other)| it.seconds / other.seconds));
        let what = format!("{what} ({low:.2} to {high:.2})");
        match limit {
            Some(limit) => card.at_most(&what, median, limit),
            None => card.note(format!("{what}: {median:.3}")),
        }
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|position| values[position])
}

/// Leaves out a contender that did not take part.
pub fn show(card: &Scorecard, title: &str, contenders: &[(&str, &Samples)]) {
    card.note(format!("\n{title}"));
    for (contender, samples) in contenders {
        let Some(Sample { requests, .. }) = samples.0.last() else { continue };
        let all: f64 = requests.values().sum();
        let common = requests.iter().filter(|(_, count)| **count >= all / 100.0);
        let common = Vec::from_iter(common.map(|(what, count)| format!("{count} {what}")));
        card.note(format!("{contender}: {samples}"));
        card.note(format!("    in the last round: {}", common.join(", ")));
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [least, median, most] = self.spread(|sample| sample.seconds);
        let requests = self.spread(|sample| sample.requests.values().sum())[1];
        let [own, control_plane, stores] = [0, 1, 2].map(|part| self.spread(|it| it.cpu[part])[1]);
        write!(
            out,
            "{median:.2} s ({least:.2} to {most:.2}), {requests} requests; seconds of CPU: \
             {own:.2} its own, {control_plane:.2} the API server's and etcd's, {stores:.2} the stores'"
        )
    }
}
