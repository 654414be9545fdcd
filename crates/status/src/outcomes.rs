//! Tells reconcilers what became of work that is no longer in the cluster.

use futures::StreamExt;
use slipway_messages::bounds::{MESSAGE_BYTES, truncate_text};
use slipway_messages::internal::{OutcomeAnswer, OutcomeQuery};
use slipway_runtime::{Backoff, Context};
use slipway_store::Store;

/// Queries share a pool of connections with the writing of reports, and leave it most of them.
const AT_ONCE: usize = 2;
const MAX_KINDS: usize = 64;

/// Never returns. A query that cannot be answered gets no answer, and its asker repeats it.
pub async fn answer_queries(context: &Context, store: &Store) {
    let mut backoff = Backoff::default();
    loop {
        match context.bus().subscribe::<OutcomeQuery>().await {
            Ok(queries) => {
                let answer = async |query| {
                    if let Err(error) = answer(context, store, query).await {
                        tracing::warn!(%error, "cannot say what became of past work");
                    }
                };
                queries.for_each_concurrent(AT_ONCE, answer).await;
            }
            Err(error) => tracing::warn!(%error, "cannot subscribe to queries; trying again"),
        }
        backoff.wait().await;
    }
}

async fn answer(context: &Context, store: &Store, query: OutcomeQuery) -> anyhow::Result<()> {
    let cluster = &query.asker.cluster;
    anyhow::ensure!(cluster == context.cluster_name(), "the asker is in the cluster {cluster:.64}");
    anyhow::ensure!(query.kinds.len() <= MAX_KINDS, "the query names over {MAX_KINDS} kinds");
    // It becomes part of the answer's subject.
    crate::input::check_uid(&query.asker.uid).map_err(anyhow::Error::msg)?;
    let mut found = store.past_work(&query).await?;
    // An earlier release may have stored texts of any size.
    for past in &mut found {
        truncate_text(&mut past.reason, MESSAGE_BYTES / 8);
        truncate_text(&mut past.message, MESSAGE_BYTES);
    }
    Ok(context.bus().send(&OutcomeAnswer { query, found }).await?)
}
