//! Devices that pods claim through dynamic resource allocation (DRA).

mod snapshot;
#[cfg(test)]
mod tests;
mod view;

use std::sync::OnceLock;
use std::time::Duration;

use kube::core::{ApiResource, GroupVersion};
use slipway_runtime::Backoff;
use tokio::sync::watch;

pub use self::snapshot::{ClaimRef, Claimed, DeviceSnapshot};
use self::view::{ClaimView, DeviceClassView};
use crate::{ApiError, Cache, Driver, Key, Kube};

const GROUP: &str = "resource.k8s.io";
/// Those of Kubernetes 1.34 down to 1.31.
const VERSIONS: [&str; 4] = ["v1", "v1beta2", "v1beta1", "v1alpha3"];
/// A cluster may gain the API in an upgrade.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(30);

/// Watches of ResourceClaimTemplates, ResourceClaims and DeviceClasses.
#[derive(Default)]
pub struct Devices {
    /// Set once the cluster is known to serve them.
    caches: OnceLock<Caches>,
    is_synced: watch::Sender<bool>,
}

struct Caches {
    templates: Cache<ClaimView>,
    claims: Cache<ClaimView>,
    classes: Cache<DeviceClassView>,
}

/// A change that no pod's own shows. A claim that is generated for a pod comes with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChange<'a> {
    /// To a template or a shared claim in this namespace.
    Namespace(&'a str),
    /// The same, by which a shared claim is [billed](DeviceSnapshot::billed) to another pod.
    Handover(&'a str),
    Class,
}

impl Devices {
    /// Watches forever. `notify` must not block.
    pub async fn watch(&self, kube: &Kube, notify: impl Fn(DeviceChange) + Sync) {
        self.run(kube, None, notify).await;
    }

    /// Makes the driver's service unready while a watch does not work.
    pub(crate) async fn run(
        &self,
        kube: &Kube,
        driver: Option<&Driver>,
        notify: impl Fn(DeviceChange) + Sync,
    ) {
        let version = self.discover(kube).await;
        let resource = |kind, plural| {
            let kind = GroupVersion::gv(GROUP, version).with_kind(kind);
            ApiResource::from_gvk_with_plural(&kind, plural)
        };
        let Caches { templates, claims, classes } = self.caches.get_or_init(|| Caches {
            templates: Cache::new(resource("ResourceClaimTemplate", "resourceclaimtemplates")),
            claims: Cache::new(resource("ResourceClaim", "resourceclaims")),
            classes: Cache::new(resource("DeviceClass", "deviceclasses")),
        });
        if let Some(driver) = driver {
            driver.require(templates);
            driver.require(claims);
            driver.require(classes);
        }
        let synced = async {
            tokio::join!(templates.synced(), claims.synced(), classes.synced());
            self.is_synced.send_replace(true);
        };
        let on_claim = |namespace: &str, claim: &ClaimView| {
            if claim.has_changed_hands {
                notify(DeviceChange::Handover(namespace));
            } else if claim.meta.owner.as_ref().is_none_or(|owner| owner.kind != "Pod") {
                notify(DeviceChange::Namespace(namespace));
            }
        };
        tokio::join!(
            synced,
            templates.watch(kube, "", |it| notify(DeviceChange::Namespace(&it.key.namespace))),
            claims.watch(kube, "", |it| on_claim(&it.key.namespace, &it.object)),
            classes.watch(kube, "", |_| notify(DeviceChange::Class)),
        );
    }

    /// Waits for the first lists, or until the cluster is known to have no DRA.
    pub async fn synced(&self) {
        let _ = self.is_synced.subscribe().wait_for(|is_synced| *is_synced).await;
    }

    pub fn snapshot(&self, namespace: &str) -> DeviceSnapshot {
        let Some(caches) = self.caches.get() else { return DeviceSnapshot::default() };
        let key = Key::new(namespace, "");
        DeviceSnapshot {
            is_served: true,
            templates: caches.templates.get(&key),
            claims: caches.claims.get(&key),
            classes: caches.classes.get(&Key::default()),
        }
    }

    /// Waits until the cluster serves claims, and returns the newest version that it does.
    async fn discover(&self, kube: &Kube) -> &'static str {
        let mut backoff = Backoff::default();
        loop {
            match served_version(kube).await {
                Ok(Some(version)) => return version,
                Ok(None) => {
                    self.is_synced.send_replace(true);
                    tokio::time::sleep(DISCOVERY_INTERVAL).await;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot tell whether the cluster serves {GROUP}");
                    backoff.wait().await;
                }
            }
        }
    }
}

async fn served_version(kube: &Kube) -> Result<Option<&'static str>, ApiError> {
    let client = kube.client();
    for version in VERSIONS {
        let api_version = format!("{GROUP}/{version}");
        let listed = client.list_api_group_resources(&api_version);
        let listed = tokio::time::timeout(crate::api::TIMEOUT, listed).await;
        match listed.map_err(ApiError::unanswered)?.map_err(ApiError::from) {
            Ok(list) if list.resources.iter().any(|it| it.name == "resourceclaims") => {
                return Ok(Some(version));
            }
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}
