//! Admission under a load of the shape of Kueue's baseline: its rate, how well it fills quota, how
//! its decisions scale, and how good its estimates are. Also how well it fills nodes, and how
//! long it holds a plain pod.

mod bare;
mod live;
mod load;
mod nodes;
mod offline;
mod pods;
mod rate;
mod reconcilers;

use std::process::ExitCode;

use clap::Parser;
use slipway_tests::bench::{Flags, Scorecard, is_quick, percentile};
use slipway_tests::{Private, Shape};

use crate::load::Load;

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    Flags::parse();
    let mut card = Scorecard::default();
    let load = Load::baseline(if is_quick() { 10 } else { 1 });
    let jobs = load.jobs.len();

    let few = offline::decision_time(jobs / 10);
    let many = offline::decision_time(jobs);
    card.note(format!(
        "one decision: {few:.1?} with {} jobs waiting, {many:.1?} with {jobs}",
        jobs / 10
    ));
    card.at_most("decision time for 10 times the waiting jobs", many.div_duration_f64(few), 15.0);

    let errors = offline::estimate_errors(&load);
    card.note(format!(
        "median error of the estimated wait: {:.1}%; position times mean run time: {:.1}%; \
         the same over the jobs that run at once: {:.1}%",
        errors.ours * 100.0,
        errors.naive * 100.0,
        errors.naive_in_parallel * 100.0,
    ));
    let best_naive = errors.naive.min(errors.naive_in_parallel);
    card.at_most("estimate's error over the better naive one's", errors.ours / best_naive, 1.0);

    let ideal = offline::quota_use(&load);
    card.note(format!("quota in use while jobs wait, if messages took no time: {ideal:.2}"));

    nodes::score(&mut card);

    let starts = pods::starts(if is_quick() { 30 } else { 500 }).await?;
    let [held, plain] = [&starts.held, &starts.plain].map(|it| [50, 99].map(|p| percentile(it, p)));
    card.note(format!(
        "until a pod may be bound, at p50 and p99: {held:.1?} under a queue, {plain:.1?} under none"
    ));
    let added = held[1].saturating_sub(plain[1]).as_secs_f64() * 1e3;
    card.at_most("milliseconds that a queue adds to a pod's start, at p99", added, 50.0);

    rate::score(&mut card, &load).await?;

    let cluster = Private::start(Shape::ApiOnly).await;
    live::apply_queues(&cluster, "tight", load::QUOTA).await;
    let _admission = cluster.serve("admission", &[]).await;
    let replay = live::replay(&cluster, "tight", &load).await?;
    card.note(format!(
        "{jobs} jobs ran in {:.1?}, with {} preemptions",
        replay.took, replay.preemptions
    ));
    card.at_least("quota in use while jobs wait", replay.quota_use, 0.9);
    Ok(card.finish())
}
