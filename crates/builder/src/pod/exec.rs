//! Runs a script in a build pod, with its input and its output as streams.

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::AttachParams;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::view::CONTAINER;
use crate::error::{BuildError, Result, transient};
use crate::network::TIMEOUT;
use crate::streams::{CHUNK_BYTES, Chunks};

pub type Input<'a> = BoxStream<'a, Result<Bytes>>;

/// Returns once all input is sent. The output stream ends with an error unless the script
/// succeeded.
pub async fn run(
    api: &Api<Pod>,
    pod: &str,
    script: &str,
    input: Option<Input<'_>>,
) -> Result<Chunks> {
    let options = AttachParams::default()
        .container(CONTAINER)
        .stdin(input.is_some())
        .max_stdin_buf_size(CHUNK_BYTES)
        .max_stdout_buf_size(CHUNK_BYTES)
        .max_stderr_buf_size(CHUNK_BYTES);
    let started = timeout(TIMEOUT, api.exec(pod, ["sh", "-c", script], &options));
    let mut process = started.await.map_err(exec_error)?.map_err(exec_error)?;
    let pipes = process.stdout().zip(process.stderr()).zip(process.take_status());
    let ((stdout, stderr), status) = pipes.ok_or_else(|| exec_error("it has no output"))?;
    let stdin = process.stdin();
    let mut exit = Box::pin(async move {
        let mut error_output = Vec::new();
        let _ = stderr.take(1000).read_to_end(&mut error_output).await;
        let status = status.await;
        // Dropping the process any earlier would close the connection.
        drop(process);
        let status = status.ok_or_else(|| exec_error("the connection was cut"))?;
        if status.status.as_deref() == Some("Success") {
            return Ok(());
        }
        let output = String::from_utf8_lossy(&error_output);
        Err(exec_error(format!("{} {}", status.message.unwrap_or_default(), output.trim())))
    });
    if let Some((mut input, mut stdin)) = input.zip(stdin) {
        let feed = async {
            while let Some(chunk) = input.try_next().await? {
                timeout(5 * TIMEOUT, stdin.write_all(&chunk)).await.map_err(exec_error)??;
            }
            Ok::<_, BuildError>(stdin.shutdown().await?)
        };
        tokio::select! {
            fed = feed => fed?,
            ended = &mut exit => return ended.map(|()| stream::empty().boxed()),
        }
    }
    let output = ReaderStream::with_capacity(stdout, CHUNK_BYTES).map_err(BuildError::from);
    let exit_error = stream::once(exit).try_filter_map(async |()| Ok(None));
    Ok(output.chain(exit_error).boxed())
}

fn exec_error(cause: impl std::fmt::Display) -> BuildError {
    transient!("cannot run a command in the build pod: {cause}")
}
