//! Runs a mixed load under random faults, and checks every guarantee afterwards.
//!
//! `witness` gathers evidence and `check` judges it, with none of the product's code or types.

mod ambush;
mod check;
mod drill;
mod evidence;
mod faults;
mod load;
mod pace;
mod relay;
mod rig;
mod sabotage;
mod stand_in;
mod witness;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use fastrand::Rng;
use futures::future::join_all;

use crate::ambush::Ambush;
use crate::check::Violation;
use crate::evidence::Evidence;
use crate::load::stranger::Stranger;
use crate::pace::Pace;
use crate::rig::Rig;
use crate::witness::{Record, Witness};

#[derive(Parser)]
struct Args {
    /// Chooses the work, the faults and their times
    #[arg(long)]
    seed: u64,
    /// There is a build and an extreme object for every 10 of them, and a Ray service for every 30
    #[arg(long, default_value_t = 60)]
    jobs: usize,
    /// They come a second apart on average, or slower on a busy machine. The default has each kind
    #[arg(long, default_value_t = 60)]
    faults: usize,
    /// For how many seconds nothing may happen before a run is judged as it stands
    #[arg(long, default_value_t = 150)]
    patience: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Args { seed, jobs, faults, patience } = Args::parse();
    let (patience, span) = (Duration::from_secs(patience), Duration::from_secs(faults as u64));
    let mut random = Rng::with_seed(seed);
    let builds = load::builds::orders(&mut random, jobs.div_ceil(10), span);
    let services = load::ray::orders(&mut random, jobs.div_ceil(30), span);
    let extremes = jobs.div_ceil(10);
    let jobs = load::jobs::orders(&mut random, jobs, span);
    let schedule = faults::schedule(&mut random, faults, span);

    let record = Record::default();
    let mut rig = Rig::start(&record).await;
    load::prepare(&rig).await;
    let stranger = Stranger::arrive(&rig, &mut random, extremes, span).await;
    rig.start_services().await;
    let witness = Witness::start(&rig, record.clone()).await;
    drill::run(&rig, &record, patience).await;
    let pace = Pace::start(rig.services_api.clone());
    tokio::join!(
        stranger.plant(&record, &pace),
        join_all(jobs.into_iter().map(|order| order.submit(&rig, &record, &pace))),
        join_all(builds.into_iter().map(|order| order.submit(&rig, &record, &pace))),
        join_all(services.into_iter().map(|order| order.submit(&rig, &record, &pace))),
        join_all(schedule.into_iter().map(|fault| fault.strike(&rig, &witness, &pace))),
    );
    drop(pace);
    Ambush { rig: &rig, witness: &witness, patience }.run().await;

    let (evidence, violations) = settle(&rig, &witness, patience).await;
    println!("seed {seed}: {}", evidence.summary());
    for violation in &violations {
        println!("VIOLATED {:?}: {}", violation.guarantee, violation.detail);
    }
    let unnoticed = if violations.is_empty() { sabotage::unnoticed(&evidence) } else { Vec::new() };
    for forgery in &unnoticed {
        println!("BLIND to the forgery: {forgery}");
    }
    if !violations.is_empty() || !unnoticed.is_empty() {
        println!("the evidence and the logs are in {}", rig.keep(&evidence).display());
        return ExitCode::FAILURE;
    }
    println!("every guarantee held, and a forged breach of each was noticed");
    ExitCode::SUCCESS
}

/// Gathers evidence until it is clean, it shows what no wait can mend, or nothing has long happened.
async fn settle(rig: &Rig, witness: &Witness, patience: Duration) -> (Evidence, Vec<Violation>) {
    let (give_up, mut was_broken) = (Instant::now() + 4 * patience, false);
    loop {
        let still = witness.last_change().elapsed();
        let is_over = still > patience || Instant::now() > give_up;
        if is_over || was_broken || still > Duration::from_secs(3) {
            let evidence = witness.gather(rig).await;
            let mut violations = check::violations(&evidence);
            // It takes a second look, since one of the witness's watches may be behind another.
            let is_broken = violations.iter().any(|it| it.is_final);
            if is_over || violations.is_empty() || (is_broken && was_broken) {
                violations.retain(|it| is_over || it.is_final);
                return (evidence, violations);
            }
            was_broken = is_broken;
        }
        // Looking costs CPU, so a long wait is looked at less often.
        tokio::time::sleep(Duration::from_secs(2).max(still / 2).min(patience / 10)).await;
    }
}
