//! Samples of one measurement, and their ratio to another contender's.

use std::fmt;
use std::time::Duration;

use slipway_tests::bench::Scorecard;

use crate::cluster::TestCluster;

#[derive(Default)]
pub struct Samples(Vec<Sample>);

struct Sample {
    seconds: f64,
    requests: f64,
    cpu: f64,
}

impl Samples {
    /// `work` returns its time, and how many requests the harness made in it.
    pub async fn take(
        &mut self,
        target: &TestCluster,
        work: impl Future<Output = (Duration, usize)>,
    ) {
        let requests = target.requests().await.0;
        let cpu = target.cpu();
        let (time, own) = work.await;
        target.wait_until_idle().await;
        let requests = target.requests().await.0 - requests - own as f64;
        self.0.push(Sample { seconds: time.as_secs_f64(), requests, cpu: target.cpu() - cpu });
    }

    fn spread(&self, of: fn(&Sample) -> f64) -> [f64; 3] {
        spread(self.0.iter().map(of))
    }

    pub fn seconds(&self) -> f64 {
        self.spread(|sample| sample.seconds)[1]
    }

    pub fn cpu(&self) -> f64 {
        self.spread(|sample| sample.cpu)[1]
    }

    /// Compares the median of the per-round ratios with the limit.
    pub fn at_most(&self, card: &mut Scorecard, what: &str, other: &Self, limit: f64) {
        let rounds = self.0.iter().zip(&other.0);
        let [low, median, high] = spread(rounds.map(|(it, other)| it.seconds / other.seconds));
        card.at_most(&format!("{what} ({low:.2} to {high:.2})"), median, limit);
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|position| values[position])
}

pub fn show(card: &Scorecard, title: &str, contenders: &[(&str, &Samples)]) {
    card.note(format!("\n{title}"));
    contenders.iter().for_each(|(contender, samples)| card.note(format!("{contender}: {samples}")));
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [least, median, most] = self.spread(|sample| sample.seconds);
        let requests = self.spread(|sample| sample.requests)[1];
        let cpu = self.cpu();
        write!(
            out,
            "{median:.2} s ({least:.2} to {most:.2}), {requests} requests, {cpu:.2} s of CPU"
        )
    }
}
