//! Listens for output that never reaches the log.
//!
//! The container runtime logs a line only when it ends or passes 16 KiB, so a progress bar that
//! redraws itself can leave the log silent for hours. An attached client gets each byte at once.

use std::time::Duration;

use futures::future::select_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, AttachParams};
use slipway_resources::time::Saturating;
use slipway_runtime::{Backoff, pod_log};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::tails::{last_lines, last_time};

/// A running main container.
#[derive(Clone, Debug, PartialEq)]
pub struct Speaker {
    pub pod: String,
    pub container: String,
    pub has_tty: bool,
}

/// Waits until one of them prints, and returns when it did. If the first has logged a line within
/// `recent`, that is the answer, and nothing is attached to.
pub async fn next_output(
    client: kube::Client,
    namespace: String,
    speakers: Vec<Speaker>,
    recent: SignedDuration,
) -> Timestamp {
    let Some(Speaker { pod, container, .. }) = speakers.first() else {
        return std::future::pending().await;
    };
    let last_line = pod_log::read(&client, &namespace, pod, &last_lines(container, 1)).await;
    let now = Timestamp::now();
    if let Some(at) = last_line.ok().and_then(|it| last_time(&it))
        && now < at.plus(recent)
    {
        return at.min(now);
    }
    let pods = Api::namespaced(client, &namespace);
    // Leaving at the first byte matters: a client that fell behind would block the program's writes.
    select_all(speakers.iter().map(|speaker| Box::pin(listen(&pods, speaker)))).await;
    Timestamp::now()
}

async fn listen(pods: &Api<Pod>, Speaker { pod, container, has_tty }: &Speaker) {
    let params = AttachParams::default().container(container).tty(*has_tty).stderr(!has_tty);
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(10));
    let mut has_warned = false;
    loop {
        match pods.attach(pod, &params).await {
            Ok(mut attached) => tokio::select! {
                true = has_byte(attached.stdout()) => return,
                true = has_byte(attached.stderr()) => return,
                else => {}
            },
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(pod, %error, "cannot attach, so only the log can show that it prints");
            }
            Err(_) => {}
        }
        backoff.wait().await;
    }
}

async fn has_byte(stream: Option<impl AsyncRead + Unpin>) -> bool {
    let Some(mut stream) = stream else { return false };
    stream.read_u8().await.is_ok()
}
