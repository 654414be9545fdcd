//! The services that the chart has installed, and their readiness.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use slipway_kinds::{Kind, Service};
use tokio::time::timeout;

use super::{Finding, or_ok};
use crate::connection::Cluster;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Install(pub Vec<InstalledService>);

pub struct InstalledService {
    /// As in `slipway serve NAME`.
    pub name: String,
    pub deployment: String,
    pub namespace: String,
    pub account: String,
    variables: BTreeMap<String, String>,
    ready: i32,
    wanted: i32,
    /// What `/readyz` of one of its pods printed, an unready one if there is any.
    readiness: String,
}

impl Install {
    pub async fn find(cluster: &Cluster, namespace: Option<&str>) -> anyhow::Result<Self> {
        let api: Api<Deployment> = match namespace {
            Some(namespace) => Api::namespaced(cluster.client.clone(), namespace),
            None => Api::all(cluster.client.clone()),
        };
        let ours = ListParams::default().labels("app.kubernetes.io/name=slipway");
        let deployments = api.list(&ours).await.map_err(|error| cluster.explain(error))?;
        let services =
            deployments.iter().map(|deployment| InstalledService::read(cluster, deployment));
        Ok(Self(join_all(services).await.into_iter().flatten().collect()))
    }

    pub fn named(&self, name: &str) -> Option<&InstalledService> {
        self.0.iter().find(|service| service.name == name)
    }

    pub fn observes(&self) -> bool {
        self.0.iter().any(|service| service.flag("OBSERVE").is_some())
    }

    /// The namespaces that it is confined to.
    pub fn namespaces(&self) -> Vec<&str> {
        self.0.first().map(|service| service.list("NAMESPACES")).unwrap_or_default()
    }

    /// Whether a service works on the kind with this CRD. If nothing is installed, every kind
    /// counts.
    pub fn serves(&self, crd: &str) -> bool {
        // A kind that is not work, such as Bento, goes with the work of its API group.
        let group = crd.split_once('.').map_or("", |(_, group)| group);
        let service_of = |kind: Kind| kind.properties().service;
        let own = Kind::all().find(|kind| kind.crd_name() == crd);
        let work = own.or_else(|| Kind::own().find(|kind| kind.group() == group));
        let (wanted, crd) = (work.map(service_of), work.map(Kind::crd_name).unwrap_or_default());
        let serves = |it: &InstalledService| match wanted {
            Some(Service::Training) if !it.list("KINDS").contains(&&*crd) => false,
            Some(service) => it.name == service.as_ref(),
            None => Kind::own().all(|kind| it.name != service_of(kind).as_ref()),
        };
        self.0.is_empty() || self.0.iter().any(serves)
    }

    pub(super) fn health(&self) -> Vec<Finding> {
        if self.0.is_empty() {
            let remedy =
                "Install deploy/helm/slipway, unless the services run outside the cluster.";
            return vec![Finding::warning("none runs in this cluster", remedy)];
        }
        let unhealthy = self.0.iter().filter(|service| service.is_unhealthy());
        let findings = unhealthy.map(InstalledService::health_finding).collect();
        or_ok(findings, format!("{} Deployments are ready", self.0.len()))
    }
}

impl InstalledService {
    async fn read(cluster: &Cluster, deployment: &Deployment) -> Option<Self> {
        let spec = deployment.spec.as_ref()?;
        let pod = spec.template.spec.as_ref()?;
        let labels = spec.template.metadata.as_ref()?.labels.as_ref()?;
        let variables = pod.containers.first()?.env.iter().flatten();
        let namespace = deployment.namespace()?;
        let selector = kube::core::Selector::try_from(spec.selector.clone()).ok()?;
        let pods = ListParams::default().labels_from(&selector);
        let readiness = timeout(ANSWER_TIMEOUT, read_readyz(cluster, &namespace, pods));
        Some(Self {
            name: labels.get("slipway.dev/service")?.clone(),
            deployment: deployment.name_any(),
            account: pod.service_account_name.clone()?,
            variables: variables
                .filter_map(|it| Some((it.name.clone(), it.value.clone()?)))
                .collect(),
            ready: deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0),
            wanted: spec.replicas.unwrap_or(1),
            readiness: readiness.await.ok().flatten().unwrap_or_default(),
            namespace,
        })
    }

    /// The variable `SLIPWAY_<name>`, unless it is unset or off.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let value = self.variables.get(&format!("SLIPWAY_{name}"));
        value.map(String::as_str).filter(|value| *value != "false")
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        self.flag(name).map(|list| list.split(',').collect()).unwrap_or_default()
    }

    /// The result of one check in `/readyz`: `ok`, or the problem.
    pub fn readiness_of(&self, check: &str) -> Option<&str> {
        self.readiness.lines().find_map(|line| line.strip_prefix(check)?.strip_prefix(": "))
    }

    /// The pods of `admission` are ready whenever their webhook is, so its `queues` check is read
    /// too.
    fn is_unhealthy(&self) -> bool {
        self.ready < self.wanted.max(1)
            || self.readiness_of("queues").is_some_and(|result| result != "ok")
    }

    fn health_finding(&self) -> Finding {
        let Self { deployment, namespace, ready, wanted, .. } = self;
        let problems = self.readiness.lines().filter(|line| !line.ends_with(": ok"));
        let problems: String = problems.map(|line| format!("; {line}")).collect();
        let what = format!("{deployment} has {ready} of {wanted} replicas ready{problems}");
        let remedy = format!(
            "See `kubectl -n {namespace} logs deployment/{deployment}`, and describe its pods."
        );
        if *ready == 0 { Finding::failure(what, remedy) } else { Finding::warning(what, remedy) }
    }
}

async fn read_readyz(cluster: &Cluster, namespace: &str, selector: ListParams) -> Option<String> {
    let pods =
        Api::<Pod>::namespaced(cluster.client.clone(), namespace).list(&selector).await.ok()?;
    let is_ready = |pod: &&Pod| {
        let mut containers =
            pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
        containers.all(|container| container.ready)
    };
    let not_terminating = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let pod = not_terminating.min_by_key(is_ready)?.name_any();
    let path = format!("/api/v1/namespaces/{namespace}/pods/{pod}:8080/proxy/readyz");
    // `send`, because the client's other calls discard the body of a 503.
    let request = http::Request::get(path).body(kube::client::Body::empty()).ok()?;
    let body = cluster.client.send(request).await.ok()?.into_body().collect_bytes().await.ok()?;
    Some(String::from_utf8_lossy(&body).into_owned())
}
