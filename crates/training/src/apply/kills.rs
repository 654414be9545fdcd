//! Reads the Events in which a kubelet reports that it killed a container.

use std::collections::HashMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use slipway_reconcile::{ApiError, Meta};
use slipway_resources::json::Lenient;

use super::Apply;
use crate::memory::KillCheck;
use crate::observe::Kill;

const PAGE_SIZE: u32 = 500;

impl Apply<'_> {
    /// Looks for the kubelet's kill of one container in each pod.
    pub(super) async fn read_kills(
        &self,
        up_to: Timestamp,
        containers: Vec<(Meta, String)>,
    ) -> Result<(), ApiError> {
        let wanted =
            containers.iter().map(|(pod, name)| (&pod.uid, format!("spec.containers{{{name}}}")));
        let wanted: HashMap<&String, String> = wanted.collect();
        let is_wanted = |event: &Event| {
            let uid = &event.involved_object.uid;
            let path = &event.involved_object.field_path;
            let container = uid.as_ref().and_then(|uid| wanted.get(uid));
            container.is_some() && (path.is_none() || path.as_ref() == container)
        };
        // The API server scans all of the namespace's Events for any list, so all pods share one.
        let scope = match &containers[..] {
            [(pod, _)] => format!("involvedObject.uid={}", pod.uid),
            _ => "involvedObject.kind=Pod".to_owned(),
        };
        let list =
            async |reason| self.latest_events(&format!("{scope},reason={reason}"), is_wanted).await;
        let (killings, evictions) = tokio::try_join!(list("Killing"), list("Evicted"))?;
        for (pod, _) in &containers {
            let kill = Kill::from_events(killings.get(&pod.uid), evictions.get(&pod.uid));
            let check = KillCheck { pod_uid: pod.uid.clone(), up_to, kill };
            self.memory.lock().kills.insert(pod.name.clone(), check);
        }
        Ok(())
    }

    /// The latest wanted Event of each object, by the object's UID.
    async fn latest_events(
        &self,
        fields: &str,
        is_wanted: impl Fn(&Event) -> bool,
    ) -> Result<HashMap<String, Event>, ApiError> {
        let resource = ApiResource::erase::<Event>(&());
        let events = self.kube().objects(&resource, &self.key.namespace);
        let mut query = ListParams::default().fields(fields).limit(PAGE_SIZE);
        let mut latest = HashMap::<String, Event>::new();
        loop {
            let page: ObjectList<Lenient<Event>> = events.list(&query).await?;
            for event in page.items.into_iter().map(|it| it.object).filter(&is_wanted) {
                let uid = event.involved_object.uid.clone().unwrap_or_default();
                if latest.get(&uid).is_none_or(|it| it.last_timestamp <= event.last_timestamp) {
                    latest.insert(uid, event);
                }
            }
            query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if query.continue_token.is_none() {
                return Ok(latest);
            }
        }
    }
}
