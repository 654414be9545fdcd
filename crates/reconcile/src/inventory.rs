//! Tells history which objects exist, so that it learns of those deleted while nobody watched.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use serde::Deserialize;
use slipway_messages::internal::{Inventory, Scope};
use slipway_resources::workload;
use slipway_runtime::{Backoff, Context};

use crate::coverage::Labels;
use crate::{Controller, Driver, Kube, Objects, Work};

/// Well under the limit on a message's size.
const UIDS_PER_MESSAGE: usize = 5000;

/// Only the UID is read, so an object that is unreadable otherwise is listed too.
#[derive(Clone, Deserialize)]
struct Listed {
    metadata: Identified,
}

#[derive(Clone, Deserialize)]
struct Identified {
    uid: String,
    #[serde(default)]
    labels: Labels,
}

impl<T: Work> Controller<T> {
    /// At every resync, publishes an inventory and enqueues each object, so that it is reported
    /// again. It never returns.
    pub(crate) async fn resync(&self) {
        let Driver { context, kube, reporter, .. } = &*self.driver;
        let resource = self.cache.resource();
        let mut resyncs = reporter.resyncs.subscribe();
        loop {
            let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
            let inventory = async {
                while let Err(error) = publish_inventory(context, kube, resource).await {
                    tracing::debug!(kind = resource.kind, %error, "the inventory must wait");
                    backoff.wait().await;
                }
                std::future::pending().await
            };
            tokio::select! {
                () = inventory => {}
                _ = resyncs.changed() => self.enqueue_all(|_| true),
            }
        }
    }
}

/// One inventory for each namespace that is served, or one for the whole cluster.
pub async fn publish_inventory(
    context: &Context,
    kube: &Kube,
    resource: &ApiResource,
) -> anyhow::Result<()> {
    context.bus().check()?;
    let mut outcome = Ok(());
    for namespace in kube.scopes() {
        // One that cannot be listed must not hold up the rest.
        outcome = outcome.and(publish_inventory_in(context, kube, resource, namespace).await);
    }
    outcome
}

/// Uses an uncached list, since only a list's own version says up to when it is complete.
async fn publish_inventory_in(
    context: &Context,
    kube: &Kube,
    resource: &ApiResource,
    namespace: &str,
) -> anyhow::Result<()> {
    let (uids, version) = match list(&kube.objects(resource, namespace), "").await {
        // Deleting a namespace deletes our right to list in it, and all of its objects.
        Err(error) if !namespace.is_empty() => {
            let namespaces = ApiResource::erase::<Namespace>(&());
            let named = format!("metadata.name={namespace}");
            let found = list(&kube.objects(&namespaces, ""), &named).await;
            found.ok().filter(|(uids, _)| uids.is_empty()).ok_or(error)?
        }
        listed => listed?,
    };
    let scope = match namespace {
        "" => Scope::Cluster,
        name => Scope::Namespace(name.to_owned()),
    };
    let whole = Inventory {
        cluster: context.cluster_name().to_owned(),
        api_version: resource.api_version.clone(),
        kind: resource.kind.clone(),
        scope: Some(scope),
        version,
        time: Timestamp::now(),
        after: None,
        through: None,
        uids: Vec::new(),
    };
    for part in split(&whole, uids, UIDS_PER_MESSAGE) {
        context.bus().publish(&part).await?;
    }
    Ok(())
}

/// The UIDs that history knows the objects by, and the list's version.
async fn list(objects: &Objects<'_>, fields: &str) -> anyhow::Result<(Vec<String>, u64)> {
    let mut query = ListParams::default().fields(fields).limit(500);
    let mut uids = Vec::new();
    let are_workloads = *objects.resource == workload::api_resource();
    loop {
        let page: ObjectList<Listed> = objects.list_metadata(&query).await?;
        uids.extend(page.items.into_iter().map(|Listed { metadata: mut it }| {
            it.labels.remove(workload::OWNER_UID_LABEL).filter(|_| are_workloads).unwrap_or(it.uid)
        }));
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok((uids, page.metadata.resource_version.unwrap_or_default().parse()?));
        }
    }
}

/// Ranges that together cover every possible UID.
fn split(whole: &Inventory, mut uids: Vec<String>, size: usize) -> Vec<Inventory> {
    uids.sort_unstable();
    let (mut parts, mut after) = (Vec::new(), None);
    while uids.len() > size {
        let part: Vec<String> = uids.drain(..size).collect();
        let through = part.last().cloned();
        let after = std::mem::replace(&mut after, through.clone());
        parts.push(Inventory { after, through, uids: part, ..whole.clone() });
    }
    parts.push(Inventory { after, uids, ..whole.clone() });
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_join_up_and_both_ends_are_open() {
        let whole = serde_json::from_value(serde_json::json!({
            "cluster": "", "apiVersion": "", "kind": "", "version": 1,
            "time": Timestamp::UNIX_EPOCH, "uids": [],
        }));
        let parts = split(&whole.unwrap(), ["e", "a", "c", "b", "d"].map(Into::into).into(), 2);
        let ranges: Vec<_> = parts
            .iter()
            .map(|p| (p.after.as_deref(), p.through.as_deref(), p.uids.concat()))
            .collect();
        let expected =
            [(None, Some("b"), "ab"), (Some("b"), Some("d"), "cd"), (Some("d"), None, "e")];
        assert_eq!(
            ranges,
            expected.map(|(after, through, uids)| (after, through, uids.to_owned()))
        );
    }
}
