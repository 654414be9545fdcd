//! A request's report to history, made from the status that was written.

use serde_json::Value;
use slipway_messages::internal::{LogTail, Report};
use slipway_messages::lineage;
use slipway_messages::rest::{Log, PodCounts};
use slipway_reconcile::{Key, journal};
use slipway_resources::bento::{self, public_url};
use slipway_resources::changes::REDACTED;
use slipway_resources::claim::Claim;

use super::observe::RequestView;

pub fn of(request: &RequestView) -> Option<Report> {
    let record = request.record()?;
    let [active, succeeded, failed] =
        bento::pod_counts(&request.last_status().image_builder_pod_status);
    let image = record.bento.as_ref().map(|bento| bento.image.clone());
    let tag = request.spec["bentoTag"].as_str().map(|tag| journal::head(tag, 256));
    let details = [
        ("bentoTag", tag),
        (lineage::IMAGE, image),
        ("sourceDigest", record.source_digest.clone()),
    ];
    let details = details.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    Some(Report {
        phase: record.phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        labels: request.labels.clone(),
        queue: record.claim.as_ref().and_then(Claim::queue).map(str::to_owned),
        claim: record.claim.clone(),
        deleting: request.meta.deleting,
        details: details.collect(),
        pods: PodCounts { desired: active + succeeded + failed, active, succeeded, failed },
        retries: record.retries,
        created_at: request.created,
        started_at: record.started_at,
        finished_at: record.finished_at,
        transitions: record.transitions.clone(),
        after: record.after.clone(),
        runs: record.runs.clone(),
        ..Report::default()
    })
}

/// The end of a failed pod's log. Its attempt number rises with each build that fails.
pub fn log_tail(cluster: &str, request: &RequestView, pod: String, text: &str) -> Option<LogTail> {
    let log = Log {
        role: "Builder".to_owned(),
        attempt: request.record()?.transitions.last()?.number / 2,
        pod,
        container: crate::pod::CONTAINER.to_owned(),
        cut: true,
        ..Log::default()
    };
    let log = log.ending_with(text);
    (!text.is_empty()).then(|| LogTail::new(cluster, &request.meta.uid, true, log))
}

/// The manifest without its URLs' passwords and signatures.
pub fn redacted(key: &Key, request: &RequestView) -> Value {
    let redact = |holder: &mut Value| {
        if let Some(Value::String(url)) = holder.get_mut("downloadUrl").filter(|url| *url != "") {
            let public = public_url(url);
            // `rerun` refuses a URL that is marked as redacted.
            *url = if public == *url { public } else { format!("{public}?{REDACTED}") };
        }
    };
    let mut manifest = request.manifest();
    manifest["metadata"]["namespace"] = key.namespace.as_str().into();
    redact(&mut manifest["spec"]);
    let models = manifest.pointer_mut("/spec/models").and_then(Value::as_array_mut);
    models.into_iter().flatten().for_each(redact);
    manifest
}
