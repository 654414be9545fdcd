//! `cargo xtask bench recover`: how long a collective job on three nodes takes from a fault until
//! every rank runs again, beside the same job's cold start.

mod trial;

use std::process::ExitCode;
use std::time::Duration;

use slipway_tests::bench::{Scorecard, is_quick, percentile};
use slipway_tests::{Options, Private, fleet};

use self::trial::{Fault, GPUS_PER_NODE, Times};

#[tokio::main]
async fn main() -> ExitCode {
    let (ranks, rounds) = if is_quick() { (3, 1) } else { (16, 5) };
    let cluster = Private::start_with(Options { gpus: GPUS_PER_NODE, ..fleet(3, &[]) }).await;
    // Pulls the images, which a cold start should not include.
    trial::run(&cluster, ranks, Fault::DeletedPod).await;

    let mut scorecard = Scorecard::default();
    for fault in [Fault::DeletedPod, Fault::CrashedRank, Fault::PoweredOffNode] {
        let mut trials = Vec::new();
        for _ in 0..rounds {
            trials.push(trial::run(&cluster, ranks, fault).await);
            eprintln!("{fault}: {:.1?}", trials[trials.len() - 1]);
        }
        let median = |time: fn(&Times) -> Duration| {
            percentile(&Vec::from_iter(trials.iter().map(time)), 50).as_secs_f64()
        };
        let start = median(|it| it.cold_start);
        let recovery = median(|it| it.recovery);
        let summary = format!(
            "{fault}: {ranks} ranks run again after {recovery:.1} s; a cold start takes {start:.1} s"
        );
        if fault == Fault::PoweredOffNode {
            let marked = median(|it| it.node_marked);
            scorecard.note(format!("{summary}, and Kubernetes {marked:.1} s to mark the node"));
            scorecard.at_most(
                &format!("{fault}, seconds beyond those"),
                recovery - marked - start,
                20.0,
            );
        } else {
            let stop = median(|it| it.stop);
            scorecard.note(format!("{summary}, and the pods {stop:.1} s to stop"));
            scorecard.at_most(
                &format!("{fault}, less the stop, over the cold start"),
                (recovery - stop) / start,
                1.25,
            );
        }
    }
    scorecard.finish()
}
