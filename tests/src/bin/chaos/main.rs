//! Runs a mixed load of jobs under random faults, and checks every guarantee afterwards.
//!
//! `witness` gathers evidence and `check` judges it, with none of the product's code or types.

mod check;
mod drill;
mod evidence;
mod faults;
mod load;
mod node;
mod relay;
mod rig;
mod sabotage;
mod witness;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use fastrand::Rng;
use futures::future::join_all;

use crate::evidence::Evidence;
use crate::rig::Rig;
use crate::witness::Witness;

#[derive(Parser)]
struct Args {
    /// Chooses the jobs, the faults and their times
    #[arg(long)]
    seed: u64,
    #[arg(long, default_value_t = 200)]
    jobs: usize,
    /// They come a second apart on average, and overlap
    #[arg(long, default_value_t = 60)]
    faults: u64,
    /// For how many seconds nothing may happen before a run is judged as it stands
    #[arg(long, default_value_t = 150)]
    patience: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Args { seed, jobs, faults, patience } = Args::parse();
    let patience = Duration::from_secs(patience);
    let mut random = Rng::with_seed(seed);
    let span = Duration::from_secs(faults);
    let orders = load::orders(&mut random, jobs, span);
    let schedule = faults::schedule(&mut random, faults, span);

    let rig = Rig::start().await;
    load::prepare(&rig.api).await;
    let witness = Witness::start(&rig).await;
    node::start(&rig.api, witness.record()).await;
    drill::run(&rig, &witness, patience).await;
    let submitting = orders.into_iter().map(|order| load::submit(&rig.api, &witness, order));
    let striking = schedule.into_iter().map(|fault| fault.strike(&rig, &witness));
    tokio::join!(join_all(submitting), join_all(striking));

    let evidence = settle(&rig, &witness, patience).await;
    let violations = check::violations(&evidence);
    println!("seed {seed}: {}", evidence.summary());
    for violation in &violations {
        println!("VIOLATED {:?}: {}", violation.guarantee, violation.detail);
    }
    if !violations.is_empty() {
        println!("the evidence and the logs are in {}", rig.keep(&evidence).await.display());
        return ExitCode::FAILURE;
    }
    let unnoticed = sabotage::unnoticed(&evidence);
    if !unnoticed.is_empty() {
        println!("the checker is blind to forged breaches of {unnoticed:?}");
        return ExitCode::FAILURE;
    }
    println!("every guarantee held, and a forged breach of each was noticed");
    ExitCode::SUCCESS
}

/// Gathers evidence until it is clean, or the cluster has long been still.
async fn settle(rig: &Rig, witness: &Witness, patience: Duration) -> Evidence {
    let give_up = Instant::now() + 4 * patience;
    loop {
        let is_over = witness.last_change().elapsed() > patience || Instant::now() > give_up;
        if is_over || witness.last_change().elapsed() > Duration::from_secs(2) {
            let evidence = witness.gather(rig).await;
            if is_over || check::violations(&evidence).is_empty() {
                return evidence;
            }
        }
        tokio::time::sleep(Duration::from_secs(4)).await;
    }
}
