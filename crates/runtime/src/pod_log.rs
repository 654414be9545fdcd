//! Reading the end of a container's output, in bounded memory and time.

use std::time::Duration;

use futures::AsyncReadExt;
use kube::api::LogParams;
use slipway_messages::rest::Log;

const TIMEOUT: Duration = Duration::from_secs(8);
/// More than a [`Log`] keeps, so that truncation can be detected.
const KEPT_BYTES: usize = 2 * Log::MAX_BYTES;

/// Requests one line more than a [`Log`] keeps, so that truncation can be detected.
pub fn tail_of(container: &str) -> LogParams {
    let container = Some(container.to_owned());
    let lines = Log::MAX_LINES as i64 + 1;
    LogParams { container, tail_lines: Some(lines), ..LogParams::default() }
}

/// Returns the last 64 KiB of the log. `limitBytes` would keep its beginning instead.
pub async fn read(
    client: &kube::Client,
    namespace: &str,
    pod: &str,
    params: &LogParams,
) -> anyhow::Result<String> {
    let request = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    let read = async {
        let mut stream = std::pin::pin!(client.request_stream(request.logs(pod, params)?).await?);
        let mut kept = Vec::new();
        let mut chunk = vec![0; KEPT_BYTES];
        loop {
            match stream.read(&mut chunk).await? {
                0 => return anyhow::Ok(String::from_utf8_lossy(&kept).into_owned()),
                length => kept.extend_from_slice(&chunk[..length]),
            }
            kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
        }
    };
    let text = tokio::time::timeout(TIMEOUT, read).await;
    let text = text.map_err(|_| anyhow::anyhow!("the node gave no answer in {TIMEOUT:?}"))??;
    // The kubelet reports this failure only as text, with status 200.
    anyhow::ensure!(!text.starts_with("unable to retrieve container logs for "), "{text}");
    Ok(text)
}
