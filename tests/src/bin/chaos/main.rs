//! Runs a mixed load under random faults, and checks every guarantee afterwards.
//!
//! `system` runs the services, `load` submits work, and `faults`, `store_outage` and `timed_faults`
//! break things. `observer` records `evidence`, and `check` looks for violations in it, using none
//! of the product's code or types.

mod check;
mod check_self_test;
mod clock;
mod evidence;
mod faults;
mod load;
mod observer;
mod proxy;
mod stand_in;
mod store_outage;
mod system;
mod timed_faults;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use fastrand::Rng;
use futures::future::join_all;

use crate::check::Violation;
use crate::clock::Clock;
use crate::evidence::Evidence;
use crate::load::extreme_tenant::ExtremeLoad;
use crate::observer::{Observer, SharedEvidence};
use crate::system::System;
use crate::timed_faults::TimedFaults;

#[derive(Parser)]
struct Args {
    /// Chooses the work, the faults and their times
    #[arg(long)]
    seed: u64,
    /// There is work that is only queued for every 5 of them; a build, a RayJob and an extreme object for every 10; and a Ray service for every 30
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
    let idle_limit = Duration::from_secs(patience);
    let span = Duration::from_secs(faults as u64);
    let mut random = Rng::with_seed(seed);
    let builds = load::builds::generate(&mut random, jobs.div_ceil(10), span);
    let services = load::ray::generate(&mut random, jobs.div_ceil(30), span);
    let extremes = jobs.div_ceil(10);
    let ray_jobs = load::ray_jobs::generate(&mut random.clone(), jobs.div_ceil(10), span);
    let external = load::external::generate(&mut random.clone().fork(), jobs.div_ceil(5), span);
    let jobs = load::jobs::generate(&mut random, jobs, span);
    let schedule = faults::schedule(&mut random, faults, span);

    let evidence_log = SharedEvidence::default();
    let mut system = System::start(&evidence_log).await;
    load::prepare(&system).await;
    let extreme_tenant = ExtremeLoad::start(&system, &mut random, extremes, span).await;
    system.start_services().await;
    let observer = Observer::start(&system, evidence_log.clone()).await;
    tokio::join!(system.wait_for_meter(), load::external::wait_for_webhook(&system));
    store_outage::run(&system, &evidence_log, idle_limit).await;
    let clock = Clock::start(system.services_api.clone());
    tokio::join!(
        extreme_tenant.create(&evidence_log, &clock),
        join_all(jobs.into_iter().map(|workload| workload.submit(&system, &evidence_log, &clock))),
        join_all(builds.into_iter().map(|workload| workload.submit(
            &system,
            &evidence_log,
            &clock
        ))),
        join_all(services.into_iter().map(|workload| workload.submit(
            &system,
            &evidence_log,
            &clock
        ))),
        join_all(ray_jobs.into_iter().map(|workload| workload.submit(&system, &observer, &clock))),
        join_all(external.into_iter().map(|it| it.submit(&system, &evidence_log, &clock))),
        join_all(schedule.into_iter().map(|fault| fault.inject(&system, &observer, &clock))),
    );
    drop(clock);
    TimedFaults { system: &system, observer: &observer, idle_limit }.run().await;

    let (evidence, violations) = wait_for_verdict(&system, &observer, idle_limit).await;
    println!("seed {seed}: {}", evidence.summary());
    for violation in &violations {
        println!("VIOLATED {:?}: {}", violation.guarantee, violation.detail);
    }
    let undetected =
        if violations.is_empty() { check_self_test::undetected(&evidence) } else { Vec::new() };
    for violation in &undetected {
        println!("UNDETECTED injected violation: {violation}");
    }
    if !violations.is_empty() || !undetected.is_empty() {
        println!("the evidence and the logs are in {}", system.save(&evidence).display());
        return ExitCode::FAILURE;
    }
    println!("every guarantee held, and an injected violation of each was detected");
    ExitCode::SUCCESS
}

/// Checks the evidence repeatedly, until it has no violation, it has one that waiting cannot fix,
/// or nothing has changed for `idle_limit`.
async fn wait_for_verdict(
    system: &System,
    observer: &Observer,
    idle_limit: Duration,
) -> (Evidence, Vec<Violation>) {
    let deadline = Instant::now() + 4 * idle_limit;
    let mut was_broken = false;
    loop {
        let idle = observer.last_change().elapsed();
        let is_over = idle > idle_limit || Instant::now() > deadline;
        if is_over || was_broken || idle > Duration::from_secs(3) {
            let evidence = observer.gather(system).await;
            let mut violations = check::violations(&evidence);
            // A violation must be seen twice, since one of the observer's watches may lag behind
            // another.
            let is_broken = violations.iter().any(|it| it.is_final);
            if is_over || violations.is_empty() || (is_broken && was_broken) {
                violations.retain(|it| is_over || it.is_final);
                return (evidence, violations);
            }
            was_broken = is_broken;
        }
        // Checking costs CPU, so it is done less often during a long wait.
        tokio::time::sleep(Duration::from_secs(2).max(idle / 2).min(idle_limit / 10)).await;
    }
}
