//! Finds out when a job's replicas last printed.

use futures::StreamExt;
use jiff::Timestamp;
use slipway_reconcile::{Meta, journal};
use slipway_runtime::pod_log;

use crate::memory::OutputCheck;
use crate::share::LARGEST_SHARE;
use crate::tails::{last_lines, last_time};

/// Reads the last line of one container in each pod.
pub async fn read(
    client: &kube::Client,
    namespace: &str,
    containers: Vec<(Meta, String)>,
) -> OutputCheck {
    let mut output = OutputCheck { asked_at: Timestamp::now(), ..OutputCheck::default() };
    let read = |(pod, container): (Meta, String)| async move {
        (pod_log::read(client, namespace, &pod.name, &last_lines(&container, 1)).await, pod)
    };
    let mut answers = futures::stream::iter(containers).map(read).buffer_unordered(LARGEST_SHARE);
    while let Some((answer, pod)) = answers.next().await {
        match answer.map(|output| (last_time(&output), output.is_empty())) {
            // The time is capped, so that a node whose clock is ahead does not hide a stall.
            Ok((Some(time), _)) => {
                output.last_output = output.last_output.max(time.min(Timestamp::now()))
            }
            Ok((None, true)) => drop(output.blank.insert(pod.uid)),
            // The line is so long that its time was cut off, as a progress bar's is.
            Ok((None, false)) => output.last_output = Timestamp::now(),
            Err(error) => {
                let why = format!("the log of pod {} cannot be read ({error}).", pod.name);
                output.unreadable = Some(journal::head(&why, 1024));
                break;
            }
        }
    }
    output
}
