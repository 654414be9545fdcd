//! `slipway demo --context`: runs Slipway on this machine, against the user's own cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::api::{DeleteParams, DynamicObject, ListParams, PostParams, Preconditions};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::wait::{await_condition, conditions};
use kube::{Api, Client, Resource, ResourceExt};
use slipway_reconcile::{Kube, Rival, keeps_our_status};
use slipway_resources::kinds::{Framework, Group, JobKind};

use crate::progress::{Spinner, say};
use crate::{Access, Options, Sandbox, Shape, host};

const KIND: JobKind = JobKind { group: Group::Kubeflow, framework: Framework::PyTorch };
const TIMEOUT: Duration = Duration::from_secs(180);

/// Tracks what it creates in the cluster, so that [`Self::clean_up`] removes only that.
pub struct ClusterDemo {
    client: Client,
    kubeconfig: Kubeconfig,
    name: String,
    namespace: Option<Namespace>,
    crd: Option<Crd>,
    sandbox: Option<Sandbox>,
}

impl ClusterDemo {
    /// Connects to the cluster, and changes nothing in it.
    pub async fn connect(context: &str) -> Result<Self> {
        let name = format!("slipway-demo-{}", &uuid::Uuid::new_v4().simple().to_string()[..6]);
        let mut kubeconfig = Kubeconfig::read().context("cannot read your kubeconfig")?;
        let known: Vec<_> = kubeconfig.contexts.iter().map(|it| it.name.clone()).collect();
        let chosen = kubeconfig.contexts.iter_mut().find(|it| it.name == context);
        let chosen = chosen.and_then(|it| it.context.as_mut()).with_context(|| {
            format!("your kubeconfig has no context {context:?}; it has: {}", known.join(", "))
        })?;
        chosen.namespace = Some(name.clone());
        kubeconfig.current_context = Some(context.to_owned());
        let options = KubeConfigOptions::default();
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig.clone(), &options).await?;
        config.connect_timeout = Some(Duration::from_secs(10));
        if matches!(config.cluster_url.host(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            config.proxy_url = None;
        }
        let client = Client::try_from(config)?;
        client.apiserver_version().await.with_context(|| format!("cannot reach {context}"))?;
        Ok(Self { client, kubeconfig, name, namespace: None, crd: None, sandbox: None })
    }

    /// Starts NATS and Postgres on this machine. It is safe to cancel.
    pub async fn start_stores(&mut self) -> Result<()> {
        let options = Options::new(self.name.clone(), Shape::StoresOnly, std::env::current_exe()?);
        let sandbox = Sandbox::start(options).await?;
        let kubeconfig = serde_json::to_vec(&self.kubeconfig)?;
        host::write_file(&sandbox.access().kubeconfig, 0o600, kubeconfig)?;
        self.sandbox = Some(sandbox);
        Ok(())
    }

    /// Creates a namespace, and the CRD if there is none. Cancelling it could leak either.
    pub async fn create_resources(&mut self) -> Result<()> {
        let mut namespace = Namespace::default();
        let options = PostParams::default();
        namespace.metadata.name = Some(self.name.clone());
        self.namespace = Some(Api::all(self.client.clone()).create(&options, &namespace).await?);
        say(format!("Made the namespace {}.", self.name));

        let crds = Api::<Crd>::all(self.client.clone());
        let name = KIND.to_string();
        if crds.get_opt(&name).await?.is_some() {
            say(format!("Using your CRD {name} as it is."));
            return Ok(());
        }
        self.crd = Some(crds.create(&options, &slipway_resources::job_crd(&KIND)).await?);
        say(format!("Made the CRD {name}."));
        let established = await_condition(crds, &name, conditions::is_crd_established());
        tokio::time::timeout(TIMEOUT, established).await??;
        Ok(())
    }

    /// Starts the services, confined to the demo's namespace.
    pub async fn serve(&self) -> Result<&Access> {
        let sandbox = self.sandbox.as_ref().context("the stores have not been started")?;
        let confined = format!("--namespaces={}", self.name);
        let kinds = format!("--kinds={KIND}");
        let mut training = vec![&*confined, &kinds];
        if self.has_slipway().await? {
            say("Slipway already runs in this cluster, so the demo only observes its job.");
            training.push("--observe");
        }
        let _spinner = Spinner::start("Starting Slipway");
        let services = [
            sandbox.serve("training", &training)?,
            sandbox.serve("status", &[])?,
            // It listens on loopback, and its history holds only the demo's job.
            sandbox.serve("server", &[&confined, "--insecure-no-auth"])?,
        ];
        futures::future::try_join_all(services.iter().map(|service| service.ready())).await?;
        Ok(sandbox.access())
    }

    async fn has_slipway(&self) -> Result<bool> {
        let named = ListParams::default().fields(&format!("metadata.name=slipway-{KIND}"));
        let leases = Api::<Lease>::all(self.client.clone()).list(&named).await?;
        // Another demo serves only its own namespace.
        let is_demo =
            |lease: &Lease| lease.namespace().is_some_and(|it| it.starts_with("slipway-demo-"));
        let is_held = |lease: &Lease| {
            let spec = lease.spec.clone().unwrap_or_default();
            let age = spec.renew_time.map(|time| jiff::Timestamp::now().duration_since(time.0));
            spec.holder_identity.is_some() && age.is_some_and(|age| age.as_secs() < 120)
        };
        for lease in leases.iter().filter(|lease| !is_demo(lease) && is_held(lease)) {
            if !self.is_confined(&lease.namespace().unwrap_or_default()).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the install there serves only some namespaces, and so not the demo's new one.
    async fn is_confined(&self, namespace: &str) -> Result<bool> {
        let ours = ListParams::default().labels("app.kubernetes.io/name=slipway");
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace).list(&ours).await?;
        let containers = pods.into_iter().flat_map(|pod| pod.spec).flat_map(|spec| spec.containers);
        let mut variables = containers.flat_map(|container| container.env).flatten();
        Ok(variables
            .any(|it| it.name == "SLIPWAY_NAMESPACES" && it.value.is_some_and(|it| !it.is_empty())))
    }

    pub async fn clean_up(self) -> Result<()> {
        let _spinner = Spinner::start("Removing what the demo made");
        let advice =
            format!("run `slipway release-pods -n {0}; kubectl delete namespace {0}`", self.name);
        let removed = tokio::time::timeout(TIMEOUT, self.remove()).await;
        let removed = removed.unwrap_or_else(|late| Err(late.into()));
        removed.with_context(|| format!("cannot clean up; {advice}"))
    }

    async fn remove(&self) -> Result<()> {
        let Some(namespace) = &self.namespace else { return Ok(()) };
        delete(&Api::all(self.client.clone()), namespace).await?;
        // The services must run until the pods are gone, to remove their finalizers.
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        while !pods.list_metadata(&ListParams::default()).await?.items.is_empty() {
            tokio::time::sleep(crate::wait::POLL * 10).await;
        }
        let Some(crd) = &self.crd else { return Ok(()) };
        let jobs = Api::<DynamicObject>::all_with(self.client.clone(), &KIND.api_resource());
        let others = ListParams::default().fields(&format!("metadata.namespace!={}", self.name));
        if jobs.list_metadata(&others).await?.items.is_empty() {
            return delete(&Api::all(self.client.clone()), crd).await;
        }
        say(format!("The CRD {KIND} stays, because other jobs have come to use it."));
        Ok(())
    }

    /// Fails if nothing would run the job: its CRD is not ours, and no operator is there for it.
    pub async fn check_crd(&self) -> Result<()> {
        let crds = Api::<Crd>::all(self.client.clone());
        let Some(crd) = crds.get_opt(&KIND.to_string()).await? else {
            return Ok(());
        };
        let spec = serde_json::to_value(&crd.spec)?;
        let kube = Kube::new(self.client.clone(), 1).confined_to(std::slice::from_ref(&self.name));
        let mut has_operator = false;
        for rival in Rival::list(&kube).await? {
            has_operator |= rival.contests(&kube, &KIND.api_resource()).await?;
        }
        if has_operator {
            say("Another operator runs PyTorchJobs here, so the demo only observes its job.");
        }
        ensure!(
            has_operator || keeps_our_status(&spec, KIND.group.version()),
            "the cluster has another operator's CRD {KIND}, which the demo will not overwrite, \
             and that operator is not running. Start it, or name another cluster"
        );
        Ok(())
    }
}

/// Deletes the object, on condition that its UID is unchanged.
async fn delete<K>(api: &Api<K>, object: &K) -> Result<()>
where
    K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug,
{
    let preconditions = Some(Preconditions { uid: object.uid(), resource_version: None });
    api.delete(&object.name_any(), &DeleteParams { preconditions, ..DeleteParams::default() })
        .await?;
    Ok(())
}
