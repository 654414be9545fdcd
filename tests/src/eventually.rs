//! Waiting on a condition.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Generous, because only a failing test waits this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(180);
/// For a command that is a whole test. It is a little under nextest's limit, whose timeout shows no
/// output.
pub const WHOLE_TEST: Duration = Duration::from_mins(9);

/// Awaits something that has no limit of its own. Panics after three minutes.
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let ended = timeout(TIMEOUT, future).await;
    ended.unwrap_or_else(|_| panic!("waited {TIMEOUT:?} for {what}"))
}

/// Repeats `check` until it returns `Ok`. Panics with its last error after three minutes.
///
/// ```text
/// eventually("the pod to end", async || {
///     let pod = cluster.get("pod/a").await?;
///     ensure!(pod["status"]["phase"] == "Succeeded", "{}", pod["status"]);
///     Ok(())
/// })
/// .await;
/// ```
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> T {
    eventually_within(TIMEOUT, what, check).await
}

pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T>,
) -> T {
    let deadline = Instant::now() + limit;
    let mut delay = Duration::from_millis(50);
    let mut last = anyhow!("the check never returned");
    while Instant::now() < deadline {
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return value,
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(delay).await;
        delay = (delay * 2).min(Duration::from_millis(500));
    }
    panic!("waited {limit:?} for {what}: {last:#}");
}
