//! Waiting for programs to become ready.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::Process;

/// Long enough for a loaded two-core machine.
pub const TIMEOUT: Duration = Duration::from_secs(180);
pub const POLL: Duration = Duration::from_millis(100);
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Polls until `probe` passes. Fails at once, with its log, if one of `needed` exits.
pub async fn until<F>(what: &str, needed: &[&Process], probe: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let deadline = Instant::now() + TIMEOUT;
    loop {
        for process in needed {
            if let Some(status) = process.status() {
                bail!("{} stopped ({status})\n{}", process.name(), process.log_tail());
            }
        }
        let Err(error) = probe().await else { return Ok(()) };
        if Instant::now() > deadline {
            let logs: Vec<_> = needed.iter().map(|process| process.log_tail()).collect();
            bail!("timed out waiting for {what}: {error:#}\n{}", logs.join("\n"));
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Waits until `url` answers with success.
pub async fn for_http(process: &Process, url: &str) -> Result<()> {
    let client = crate::http_client().timeout(PROBE_TIMEOUT).build()?;
    until(process.name(), &[process], || async {
        client.get(url).send().await?.error_for_status()?;
        Ok(())
    })
    .await
}

/// Blocks until `done`, for at most `limit`. For clean-up, which must work in `Drop`.
pub fn blocking(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}
