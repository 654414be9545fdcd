//! Why a pod is slow to start. A volume that cannot be mounted, or a network that cannot be set up,
//! shows only in the kubelet's Events.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Event;
use kube::api::{ListParams, ObjectList};
use kube::core::ApiResource;
use slipway_resources::json::Lenient;
use slipway_resources::time::Saturating;

use crate::{Kube, Meta, journal};

const FIRST_LOOK: SignedDuration = SignedDuration::from_secs(5);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq)]
pub struct KubeletWarning {
    pub reason: String,
    pub message: String,
}

impl fmt::Display for KubeletWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

/// When to look at a pod's Events: soon after it was made, and each time that its age has doubled.
pub fn next_look(created: Timestamp, last_look: Option<Timestamp>) -> Timestamp {
    let last = last_look.unwrap_or(created);
    last.plus(last.duration_since(created).clamp(FIRST_LOOK, LONGEST_PAUSE))
}

/// The kubelet's latest warning about the pod, if there is one and it can be read. One that the
/// kubelet has got past, as it pulls an image, does not count.
pub async fn last_warning(kube: &Kube, namespace: &str, pod: &Meta) -> Option<KubeletWarning> {
    let Meta { name, uid, .. } = pod;
    let fields = format!("involvedObject.name={name},involvedObject.uid={uid}");
    let resource = ApiResource::erase::<Event>(&());
    let query = ListParams::default().fields(&fields);
    let events: ObjectList<Lenient<Event>> =
        kube.objects(&resource, namespace).list(&query).await.ok()?;
    let events = events.into_iter().map(|it| it.object);
    let by_kubelet = events.filter(|it| it.reason.as_deref() != Some("FailedScheduling"));
    let is_pull = |event: &Event| event.reason.as_deref() == Some("Pulling");
    let telling = by_kubelet.filter(|it| it.type_.as_deref() == Some("Warning") || is_pull(it));
    let latest = telling.max_by_key(|event| (event.last_timestamp.clone(), is_pull(event)));
    let latest = latest.filter(|event| !is_pull(event))?;
    Some(KubeletWarning {
        reason: journal::head(&latest.reason?, 100),
        message: journal::head(&latest.message?, 1024),
    })
}
