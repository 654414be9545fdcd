//! Finding out when a job's replicas last printed.

use futures::StreamExt;
use jiff::Timestamp;
use kube::api::LogParams;
use slipway_reconcile::{Meta, journal};
use slipway_runtime::pod_log;

use crate::memory::OutputCheck;
use crate::share::LARGEST_SHARE;
use crate::tails::last_time;

/// Reads the last line of one container in each pod.
pub async fn read(
    client: &kube::Client,
    namespace: &str,
    containers: Vec<(Meta, String)>,
) -> OutputCheck {
    let mut output = OutputCheck { asked_at: Timestamp::now(), ..OutputCheck::default() };
    let read = |(pod, container): (Meta, String)| async move {
        let (container, tail_lines) = (Some(container), Some(1));
        let params = LogParams { container, tail_lines, timestamps: true, ..Default::default() };
        (pod_log::read(client, namespace, &pod.name, &params).await, pod)
    };
    let mut answers = futures::stream::iter(containers).map(read).buffer_unordered(LARGEST_SHARE);
    while let Some((answer, pod)) = answers.next().await {
        match answer.map(|output| (last_time(&output), output.is_empty())) {
            // A node whose clock is ahead must not hide a stall for longer.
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
