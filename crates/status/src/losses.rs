//! Adds lost time to its totals, in the background.

use std::time::Duration;

use slipway_store::Store;

const BATCH: u32 = 200;
const INTERVAL: Duration = Duration::from_mins(1);

/// Never returns.
pub async fn roll_up(store: &Store) {
    loop {
        match store.roll_up_losses(BATCH).await {
            Ok(BATCH) => continue,
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "cannot add up lost time; trying again later"),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
