//! Listens for output that never reaches the log.
//!
//! The container runtime logs a line only when it ends or passes 16 KiB, so a progress bar that
//! redraws itself can leave the log silent for hours. An attached client gets each byte at once.

use std::time::Duration;

use futures::future::select_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, AttachParams};
use slipway_reconcile::journal;
use slipway_resources::time::Saturating;
use slipway_runtime::pod_log;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::tails::{last_lines, last_time};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(8);

/// A running main container.
#[derive(Clone, Debug, PartialEq)]
pub struct Speaker {
    pub pod: String,
    pub container: String,
    pub has_tty: bool,
}

/// Waits until one of them prints, and returns when it did. If the first has logged a line within
/// `recent`, that is the answer, and nothing is attached to. An error says why output may now go
/// unheard.
pub async fn next_output(
    client: kube::Client,
    namespace: String,
    speakers: Vec<Speaker>,
    recent: SignedDuration,
) -> Result<Timestamp, String> {
    let Some(Speaker { pod, container, .. }) = speakers.first() else {
        return std::future::pending().await;
    };
    let last_line = pod_log::read(&client, &namespace, pod, &last_lines(container, 1)).await;
    let now = Timestamp::now();
    if let Some(at) = last_line.ok().and_then(|it| last_time(&it))
        && now < at.plus(recent)
    {
        return Ok(at.min(now));
    }
    let pods = Api::namespaced(client, &namespace);
    // Leaving at the first byte matters: a client that fell behind would block the program's writes.
    select_all(speakers.iter().map(|speaker| Box::pin(listen(&pods, speaker)))).await.0?;
    Ok(Timestamp::now())
}

async fn listen(pods: &Api<Pod>, speaker: &Speaker) -> Result<(), String> {
    let Speaker { pod, container, has_tty } = speaker;
    let params = AttachParams::default().container(container).tty(*has_tty).stderr(!has_tty);
    let why = match tokio::time::timeout(ATTACH_TIMEOUT, pods.attach(pod, &params)).await {
        Ok(Ok(mut attached)) => tokio::select! {
            true = has_byte(attached.stdout()) => return Ok(()),
            true = has_byte(attached.stderr()) => return Ok(()),
            else => "the connection closed".to_owned(),
        },
        Ok(Err(kube::Error::Api(error))) if error.code == 403 => {
            tracing::warn!(pod, %error, "may not attach, so only the log can show that it prints");
            return std::future::pending().await;
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {ATTACH_TIMEOUT:?}"),
    };
    Err(journal::head(&format!("pod {pod} cannot be attached to ({why})."), 1024))
}

async fn has_byte(stream: Option<impl AsyncRead + Unpin>) -> bool {
    let Some(mut stream) = stream else { return false };
    stream.read_u8().await.is_ok()
}
