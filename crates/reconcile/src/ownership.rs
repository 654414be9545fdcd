//! Whether a reconciler may run a kind, or must only observe it.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::core::{ApiResource, DynamicObject};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::Value;
use slipway_resources::json::{Lenient, items};
use slipway_resources::kinds::JobKind;
use slipway_resources::training::mpi;
use slipway_runtime::{Backoff, Context, Gauges};
use tokio::sync::watch;

use crate::api::{ApiError, Kube};
use crate::cache::Cache;
use crate::contents::Change;
use crate::health::WatchState;
use crate::object::Key;
use crate::rivals::{DeploymentView, Rival};

const REPLACE_CRD: &str =
    "To take over: `slipway crds | kubectl apply --server-side --force-conflicts -f -`.";

/// Why a kind is only observed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObserveOnly {
    /// By `--observe`.
    Flag,
    /// This Deployment runs the kind.
    Rival(Key),
    /// The kind's CRD would drop `status.slipway`.
    PruningCrd,
    /// The kind's CRD does not record which of its versions an object was created in.
    AmbiguousCrd,
}

impl fmt::Display for ObserveOnly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Slipway only observes this kind, because ")?;
        match self {
            Self::Flag => f.write_str("it runs with --observe."),
            Self::Rival(Key { namespace, name }) => write!(
                f,
                "another operator runs it. To take over: \
                 `kubectl -n {namespace} scale deployment/{name} --replicas=0`."
            ),
            Self::PruningCrd => write!(f, "its CRD would drop status.slipway. {REPLACE_CRD}"),
            Self::AmbiguousCrd => write!(
                f,
                "its CRD serves v1 and v2beta1, and a job's version cannot be told. Slipway's CRD \
                 takes each job to be of the version that it is stored in. {REPLACE_CRD}"
            ),
        }
    }
}

/// Whether Slipway runs one kind. It is kept up to date for as long as the service runs.
#[derive(Clone)]
pub struct Ownership(watch::Receiver<Mode>);

#[derive(Clone, PartialEq)]
enum Mode {
    Undecided,
    Run,
    Observe(ObserveOnly),
}

impl Ownership {
    /// Waits for the first decision, before which nothing may be written.
    pub async fn decided(&self) {
        if self.0.clone().wait_for(|mode| *mode != Mode::Undecided).await.is_err() {
            std::future::pending().await
        }
    }

    /// `None` if the kind is ours to run.
    pub fn observe_only(&self) -> Option<ObserveOnly> {
        match &*self.0.borrow() {
            Mode::Undecided => Some(ObserveOnly::Flag),
            Mode::Run => None,
            Mode::Observe(why) => Some(why.clone()),
        }
    }

    /// Calls `notify` whenever the decision changes. It never returns.
    pub async fn watch(&self, notify: impl Fn()) {
        let mut decisions = self.0.clone();
        while decisions.changed().await.is_ok() {
            notify();
        }
        std::future::pending().await
    }
}

/// Decides for each of a service's kinds, from one watch of Deployments.
pub struct OwnershipChecks {
    context: Context,
    kube: Kube,
    /// `None` until they are known.
    pub rivals: watch::Receiver<Option<Vec<Rival>>>,
    observing: Gauges,
}

impl OwnershipChecks {
    pub fn start(context: &Context, kube: &Kube, service: &str) -> Arc<Self> {
        let help = "1 while a rival operator or its CRD keeps Slipway from running the kind";
        let observing = context.new_metric(&format!("{service}_held_back"), help);
        let (found, rivals) = watch::channel(None);
        if context.only_observes() || context.ignores_rivals() {
            found.send_replace(Some(Vec::new()));
        } else {
            let search = find_rivals(kube.clone(), found);
            tokio::spawn(context.shutdown().clone().run_until_cancelled_owned(search));
        }
        Arc::new(Self { context: context.clone(), kube: kube.clone(), rivals, observing })
    }

    pub fn of(self: &Arc<Self>, kind: ApiResource) -> Ownership {
        let (decision, decisions) = watch::channel(Mode::Undecided);
        if self.context.only_observes() {
            tracing::info!(kind = kind.kind, group = kind.group, "{}", ObserveOnly::Flag);
            decision.send_replace(Mode::Observe(ObserveOnly::Flag));
        } else {
            let task = self.clone().keep_deciding(kind, decision);
            tokio::spawn(self.context.shutdown().clone().run_until_cancelled_owned(task));
        }
        Ownership(decisions)
    }

    async fn keep_deciding(self: Arc<Self>, kind: ApiResource, decision: watch::Sender<Mode>) {
        let name = format!("{}.{}", kind.plural, kind.group);
        let label = JobKind::find(&kind.api_version, &kind.kind).map(JobKind::unique_name);
        let gauge = self.observing.get_or_create_owned(&[("kind", label.unwrap_or(name.clone()))]);
        let definitions = ApiResource::erase::<CustomResourceDefinition>(&());
        let api = Api::<Lenient<DynamicObject>>::all_with(self.kube.client(), &definitions);
        let mut crds = pin!(watcher::watch_object(api, &name).default_backoff());
        let objection = |crd: Lenient<DynamicObject>| match &crd.data["spec"] {
            spec if mpi::is_ambiguous(spec) => Some(ObserveOnly::AmbiguousCrd),
            spec => (!keeps_our_status(spec, &kind.version)).then_some(ObserveOnly::PruningCrd),
        };
        let mut rivals = self.rivals.clone();
        let mut of_crd = None;
        loop {
            tokio::select! {
                Some(crd) = crds.next() => match crd {
                    Ok(crd) => of_crd = Some(crd.and_then(objection)),
                    Err(error) => tracing::warn!(crd = name, %error, "cannot read the CRD"),
                },
                Ok(()) = rivals.changed() => {}
                else => return,
            }
            let (Some(of_crd), Some(found)) = (of_crd.clone(), rivals.borrow_and_update().clone())
            else {
                continue;
            };
            let rival = self.first_contesting(&found, &kind).await.map(ObserveOnly::Rival);
            let observe_only = rival.or(of_crd);
            gauge.set(observe_only.is_some().into());
            let mode = observe_only.map_or(Mode::Run, Mode::Observe);
            let before = decision.borrow().clone();
            match (&mode, before) {
                (mode, before) if *mode == before => continue,
                (Mode::Observe(why), _) => tracing::warn!(kind = name, "{why}"),
                (_, Mode::Observe(_)) => tracing::info!(kind = name, "taking over this kind"),
                _ => {}
            }
            decision.send_replace(mode);
        }
    }

    async fn first_contesting(&self, rivals: &[Rival], kind: &ApiResource) -> Option<Key> {
        for rival in rivals {
            let mut backoff = Backoff::default();
            loop {
                match rival.contests(&self.kube, kind).await {
                    Ok(false) => break,
                    Ok(true) => return Some(rival.deployment.clone()),
                    // Without the right to review access, assume that the rival has its rights.
                    Err(ApiError::Refused(status)) if status.code == 403 => {
                        return Some(rival.deployment.clone());
                    }
                    Err(error) => tracing::warn!(%error, "cannot review a rival's rights"),
                }
                backoff.wait().await;
            }
        }
        None
    }
}

async fn find_rivals(kube: Kube, found: watch::Sender<Option<Vec<Rival>>>) {
    let cache = Cache::<DeploymentView>::new(ApiResource::erase::<Deployment>(&()));
    let all = || {
        let deployments = cache.keys().into_iter().flat_map(|key| cache.get(&key));
        Some(deployments.filter_map(|deployment| deployment.rival.as_deref().cloned()).collect())
    };
    let on_change = |change: Change<DeploymentView>| {
        let was_rival = found.borrow().iter().flatten().any(|it| it.deployment == change.key);
        if was_rival || change.object.rival.is_some() {
            found.send_replace(all());
        }
    };
    let first_list = async {
        if matches!(cache.first_attempt().await, WatchState::Failing { code: Some(403), .. }) {
            tracing::warn!("rival operators cannot be found without the right to list Deployments");
        } else {
            cache.synced().await;
        }
        found.send_replace(all());
    };
    tokio::join!(cache.watch(&kube, "", on_change), first_list);
}

/// Whether a CRD with this `spec` stores `status.slipway` in objects of that version.
pub fn keeps_our_status(spec: &Value, version: &str) -> bool {
    let mut versions = items(&spec["versions"]).iter();
    let Some(version) = versions.find(|served| served["name"] == version) else { return false };
    let mut schema = &version["schema"]["openAPIV3Schema"];
    for field in ["status", "slipway"] {
        match schema["properties"].get(field) {
            Some(inner) => schema = inner,
            None => return schema["x-kubernetes-preserve-unknown-fields"] == true,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_crd_keeps_our_status_by_naming_it_or_by_keeping_everything() {
        let keeps = |status: Value| {
            let schema = json!({"openAPIV3Schema": {"properties": {"status": status}}});
            keeps_our_status(&json!({"versions": [{"name": "v1", "schema": schema}]}), "v1")
        };
        assert!(keeps(json!({"properties": {"slipway": {}}})));
        assert!(keeps(json!({"x-kubernetes-preserve-unknown-fields": true})));
        assert!(!keeps(json!({"properties": {"conditions": {}}})));
    }
}
