//! The services that the chart has installed, and what they say of themselves.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use slipway_kinds::{Kind, Reconciler};

use super::Finding;
use crate::connection::Cluster;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Install(pub Vec<Service>);

pub struct Service {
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
        let services = deployments.iter().map(|deployment| Service::read(cluster, deployment));
        Ok(Self(join_all(services).await.into_iter().flatten().collect()))
    }

    pub fn named(&self, name: &str) -> Option<&Service> {
        self.0.iter().find(|service| service.name == name)
    }

    pub fn observes(&self) -> bool {
        self.0.iter().any(|service| service.flag("OBSERVE").is_some())
    }

    /// The namespaces that it is confined to.
    pub fn namespaces(&self) -> Vec<&str> {
        self.0.first().map(|service| service.list("NAMESPACES")).unwrap_or_default()
    }

    /// Whether a service works on the kind with this CRD. With nothing installed, any may come to.
    pub fn serves(&self, crd: &str) -> bool {
        // A kind that is not work, such as Bento, goes with the work of its API group.
        let group = crd.split_once('.').map_or("", |(_, group)| group);
        let kind = Kind::all().find(|kind| kind.group() == group);
        let serves = |service: &Service| match kind.map(|kind| kind.properties().reconciler) {
            Some(Reconciler::Training) => {
                service.name == Reconciler::Training.name() && service.list("KINDS").contains(&crd)
            }
            Some(reconciler) => service.name == reconciler.name(),
            None => Kind::all().all(|kind| kind.properties().reconciler.name() != service.name),
        };
        self.0.is_empty() || self.0.iter().any(serves)
    }

    pub(super) fn health(&self) -> Vec<Finding> {
        if self.0.is_empty() {
            let remedy =
                "Install deploy/helm/slipway, unless the services run outside the cluster.";
            return vec![Finding::doubtful("none runs in this cluster", remedy)];
        }
        let unwell = self.0.iter().filter(|service| service.is_unwell());
        let findings: Vec<_> = unwell.map(Service::complaint).collect();
        match findings.is_empty() {
            true => vec![Finding::fine(format!("{} Deployments are ready", self.0.len()))],
            false => findings,
        }
    }
}

impl Service {
    async fn read(cluster: &Cluster, deployment: &Deployment) -> Option<Self> {
        let spec = deployment.spec.as_ref()?;
        let (pod, labels) =
            (spec.template.spec.as_ref()?, spec.template.metadata.as_ref()?.labels.as_ref()?);
        let variables = pod.containers.first()?.env.iter().flatten();
        let namespace = deployment.namespace()?;
        let selector = kube::core::Selector::try_from(spec.selector.clone()).ok()?;
        let readiness =
            ask_readiness(cluster, &namespace, ListParams::default().labels_from(&selector));
        Some(Self {
            name: labels.get("slipway.dev/service")?.clone(),
            deployment: deployment.name_any(),
            account: pod.service_account_name.clone()?,
            variables: variables
                .filter_map(|it| Some((it.name.clone(), it.value.clone()?)))
                .collect(),
            ready: deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0),
            wanted: spec.replicas.unwrap_or(1),
            readiness: tokio::time::timeout(ANSWER_TIMEOUT, readiness)
                .await
                .ok()
                .flatten()
                .unwrap_or_default(),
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

    /// What it says of one thing that it needs: `ok`, or the trouble.
    pub fn says_of(&self, need: &str) -> Option<&str> {
        self.readiness.lines().find_map(|line| line.strip_prefix(need)?.strip_prefix(": "))
    }

    /// The pods of `admission` are ready for as long as their webhook is.
    fn is_unwell(&self) -> bool {
        self.ready < self.wanted.max(1) || self.says_of("queues").is_some_and(|said| said != "ok")
    }

    fn complaint(&self) -> Finding {
        let Self { deployment, namespace, ready, wanted, .. } = self;
        let troubles = self.readiness.lines().filter(|line| !line.ends_with(": ok"));
        let troubles: String = troubles.map(|line| format!("; {line}")).collect();
        let what = format!("{deployment} has {ready} of {wanted} replicas ready{troubles}");
        let remedy = format!(
            "See `kubectl -n {namespace} logs deployment/{deployment}`, and describe its pods."
        );
        if *ready == 0 { Finding::broken(what, remedy) } else { Finding::doubtful(what, remedy) }
    }
}

async fn ask_readiness(cluster: &Cluster, namespace: &str, its_own: ListParams) -> Option<String> {
    let pods =
        Api::<Pod>::namespaced(cluster.client.clone(), namespace).list(&its_own).await.ok()?;
    let is_ready = |pod: &&Pod| {
        let mut containers =
            pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
        containers.all(|container| container.ready)
    };
    let staying = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let pod = staying.min_by_key(is_ready)?.name_any();
    let path = format!("/api/v1/namespaces/{namespace}/pods/{pod}:8080/proxy/readyz");
    // `send`, because the client's other calls discard the body of a 503.
    let request = http::Request::get(path).body(kube::client::Body::empty()).ok()?;
    let body = cluster.client.send(request).await.ok()?.into_body().collect_bytes().await.ok()?;
    Some(String::from_utf8_lossy(&body).into_owned())
}
