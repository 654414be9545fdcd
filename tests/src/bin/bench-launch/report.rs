//! Rounds of one piece of work, and their ratio to another side's.

use std::fmt;
use std::time::Duration;

use slipway_tests::bench::Scorecard;

use crate::stage::Stage;

#[derive(Default)]
pub struct Samples(Vec<Sample>);

struct Sample {
    seconds: f64,
    requests: f64,
    cpu: f64,
}

impl Samples {
    /// `work` returns its time, and how many requests the harness made in it.
    pub async fn take(&mut self, stage: &Stage, work: impl Future<Output = (Duration, usize)>) {
        let (requests, cpu) = (stage.requests().await.0, stage.cpu());
        let (time, own) = work.await;
        stage.rest().await;
        let requests = stage.requests().await.0 - requests - own as f64;
        self.0.push(Sample { seconds: time.as_secs_f64(), requests, cpu: stage.cpu() - cpu });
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

    /// Judges the median of the rounds' ratios, each to the other side's turn in the same round.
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

pub fn show(card: &Scorecard, title: &str, sides: &[(&str, &Samples)]) {
    card.note(format!("\n{title}"));
    sides.iter().for_each(|(side, samples)| card.note(format!("{side}: {samples}")));
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [least, median, most] = self.spread(|sample| sample.seconds);
        let (requests, cpu) = (self.spread(|sample| sample.requests)[1], self.cpu());
        write!(
            out,
            "{median:.2} s ({least:.2} to {most:.2}), {requests} requests, {cpu:.2} s of CPU"
        )
    }
}
