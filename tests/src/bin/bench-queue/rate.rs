//! Admissions a second while quota is free, beside two bare loops.

use anyhow::Result;
use slipway_tests::bench::{Scorecard, is_quick};
use slipway_tests::{Private, Shape};

use crate::bare::{self, Writes};
use crate::live;
use crate::load::Load;

/// The sides take turns, each time on an empty stream and ledger.
pub async fn score(card: &mut Scorecard, load: &Load) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..if is_quick() { 1 } else { 5 } {
        let mut cluster = Private::start(Shape::ApiOnly).await;
        let one_by_one = bare::rate(&cluster, load, Writes::OneByOne).await?;
        cluster.sandbox.wipe_jetstream().await?;
        let batched = bare::rate(&cluster, load, Writes::Batched).await?;
        cluster.sandbox.wipe_jetstream().await?;
        live::apply_queues(&cluster, "roomy", 1_000_000).await;
        let _admission = cluster.serve("admission", &[]).await;
        let ours = live::admission_rate(&cluster, "roomy", load).await?;
        card.note(format!(
            "admissions a second: {ours:.0}; a bare loop that writes in batches: {batched:.0}; \
             one that writes row by row: {one_by_one:.0}"
        ));
        rounds.push(ours / batched);
    }
    rounds.sort_by(f64::total_cmp);
    card.at_least("admission rate over the batched loop's", rounds[rounds.len() / 2], 0.8);
    Ok(())
}
