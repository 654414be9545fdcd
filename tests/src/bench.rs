//! What the benchmarks share: their flags, and the comparison of results with targets.

use std::process::ExitCode;
use std::time::Duration;

// What `is_quick` and `Scorecard` read. As a doc comment, this would head each benchmark's help.
#[derive(clap::Parser)]
pub struct Flags {
    /// Exit 1 if a target is missed
    #[arg(long)]
    check: bool,
    /// Use a small size, which only shows that the benchmark works
    #[arg(long)]
    quick: bool,
}

/// Whether to run at a small size, which only shows that the benchmark works.
pub fn is_quick() -> bool {
    has_flag("--quick")
}

fn has_flag(flag: &str) -> bool {
    std::env::args().any(|argument| argument == flag)
}

/// The sample that `percent` percent of the samples do not exceed.
pub fn percentile(samples: &[Duration], percent: usize) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

/// Prints each result beside its target, and remembers the worst.
#[derive(Default)]
pub struct Scorecard {
    /// The highest ratio of a result to its limit, and its line. Above 1, the target is missed.
    worst: Option<(f64, String)>,
}

impl Scorecard {
    pub fn note(&self, text: impl AsRef<str>) {
        println!("       {}", text.as_ref());
    }

    pub fn at_most(&mut self, what: &str, measured: f64, limit: f64) {
        self.record(measured / limit, format!("{what}: {measured:.2} (at most {limit})"));
    }

    pub fn at_least(&mut self, what: &str, measured: f64, limit: f64) {
        self.record(limit / measured, format!("{what}: {measured:.2} (at least {limit})"));
    }

    fn record(&mut self, used: f64, line: String) {
        // NaN means that nothing was measured, which misses the target.
        let used = if used.is_nan() { f64::INFINITY } else { used };
        println!("{} {line}", if used <= 1.0 { "met   " } else { "MISSED" });
        if self.worst.as_ref().is_none_or(|(worst, _)| used > *worst) {
            self.worst = Some((used, line));
        }
    }

    /// Prints the worst ratio. Under `--check`, fails if it misses its target.
    pub fn finish(self) -> ExitCode {
        let Some((used, line)) = self.worst else {
            println!("nothing that was measured has a target");
            return if has_flag("--check") { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        };
        println!("worst: {line}");
        if used > 1.0 && has_flag("--check") { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}
