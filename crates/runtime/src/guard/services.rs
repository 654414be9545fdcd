//! Whether a private address is that of a namespace's own Service.
//!
//! A Service's name is not enough: an ExternalName Service, or one with no selector, can point
//! anywhere. The address must be one that Kubernetes assigned to the namespace's own pods.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

pub(super) async fn is_own(
    kube: &Client,
    namespace: &str,
    host: &str,
    address: IpAddr,
) -> kube::Result<bool> {
    let mut of_services = ListParams::default();
    let mut of_slices = ListParams::default();
    if host.parse::<IpAddr>().is_err() {
        let Some(name) = service_named(host, namespace) else { return Ok(false) };
        of_services = of_services.fields(&format!("metadata.name={name}"));
        of_slices = of_slices.labels(&format!("{SERVICE_LABEL}={name}"));
    }
    let services = Api::<Service>::namespaced(kube.clone(), namespace);
    if !find(&services, of_services, |it| has_cluster_ip(it, address)).await?.is_empty() {
        return Ok(true);
    }
    // The name of a headless Service, and that of a pod under it, lead straight to pods.
    let slices = Api::<EndpointSlice>::namespaced(kube.clone(), namespace);
    for slice in find(&slices, of_slices, |it| has_pod_at(it, namespace, address)).await? {
        if let Some(name) = slice.labels().get(SERVICE_LABEL).filter(|name| !name.is_empty())
            && services.get_opt(name).await?.as_ref().is_some_and(selects_pods)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A page at a time, since a large job has a Service for each pod.
async fn find<K: Clone + DeserializeOwned + std::fmt::Debug>(
    api: &Api<K>,
    query: ListParams,
    is_wanted: impl Fn(&K) -> bool,
) -> kube::Result<Vec<K>> {
    let mut query = query.limit(250);
    let mut found = Vec::new();
    loop {
        let page = api.list(&query).await?;
        found.extend(page.items.into_iter().filter(&is_wanted));
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok(found);
        }
    }
}

/// The Service in `[POD.]SERVICE.NAMESPACE[.svc[.DOMAIN]]`.
fn service_named<'a>(host: &'a str, namespace: &str) -> Option<&'a str> {
    let labels = Vec::from_iter(host.trim_end_matches('.').split('.'));
    let name = match labels[..] {
        [name, of] | [name, of, "svc", ..] if of == namespace => name,
        [_, name, of] | [_, name, of, "svc", ..] if of == namespace => name,
        _ => return None,
    };
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_plain && !name.is_empty()).then_some(name)
}

fn selects_pods(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| {
        spec.type_.as_deref() != Some("ExternalName")
            && spec.selector.as_ref().is_some_and(|selector| !selector.is_empty())
    })
}

fn has_cluster_ip(service: &Service, address: IpAddr) -> bool {
    let mut own = service.spec.iter().flat_map(|spec| spec.cluster_ips.iter().flatten());
    selects_pods(service) && own.any(|ip| ip.parse() == Ok(address))
}

fn has_pod_at(slice: &EndpointSlice, namespace: &str, address: IpAddr) -> bool {
    slice.endpoints.iter().any(|endpoint| {
        let target = endpoint.target_ref.as_ref();
        target.is_some_and(|pod| pod.namespace.as_deref() == Some(namespace))
            && endpoint.addresses.iter().any(|ip| ip.parse() == Ok(address))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_within_the_namespace_names_a_service() {
        for host in ["s.a", "s.a.svc", "s.a.svc.cluster.local.", "p.s.a", "p.s.a.svc.corp"] {
            assert_eq!(service_named(host, "a"), Some("s"), "{host}");
        }
        for host in ["s", "a", "s.b", "s.a.b.svc", "s.a.example.com", ".a", "s,x.a"] {
            assert_eq!(service_named(host, "a"), None, "{host}");
        }
    }
}
