//! The operators that Slipway replaces, as known by their Deployments.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_resources::kueue;

use crate::api::{ApiError, Kube};
use crate::object::{Key, Meta, RawObject, View};

/// An operator's image, without registry, path or tag, so that a mirror's copy is known too.
/// Then the API group that it serves, and its one kind if it has only one.
const OPERATORS: &[(&str, &str, Option<&str>)] = &[
    ("training-operator", "kubeflow.org", None),
    ("pytorch-operator", "kubeflow.org", Some("PyTorchJob")),
    ("tf_operator", "kubeflow.org", Some("TFJob")),
    ("tf-operator", "kubeflow.org", Some("TFJob")),
    ("mpi-operator", "kubeflow.org", Some("MPIJob")),
    ("trainer-controller-manager", "trainer.kubeflow.org", None),
    ("kubedl", "training.kubedl.io", None),
    ("kuberay-operator", "ray.io", None),
    ("yatai-image-builder", "resources.yatai.ai", None),
    // Kueue runs none of our kinds, but it holds work.
    ("kueue", kueue::GROUP, None),
    ("kueue-rhel9", kueue::GROUP, None),
];

/// Any Deployment.
#[derive(Clone, Debug)]
pub struct DeploymentView {
    meta: Meta,
    /// Set if it runs a known operator, or is about to.
    pub rival: Option<Box<Rival>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rival {
    pub deployment: Key,
    account: String,
    pub(crate) group: &'static str,
    /// In lower case. Empty if it serves all of its group.
    kinds: Vec<String>,
    /// Empty if it serves the whole cluster.
    namespaces: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeploymentPart {
    replicas: u32,
    template: Value,
}

impl View for DeploymentView {
    type Spec = DeploymentPart;
    type Status = DeploymentPart;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<DeploymentPart, DeploymentPart>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let pod = &raw.spec.template["spec"];
        let key = raw.key(&meta.name);
        let runs = raw.spec.replicas > 0 || raw.status.replicas > 0;
        let mut containers = pod["containers"].as_array().into_iter().flatten().filter(|_| runs);
        let rival = containers.find_map(|container| Rival::read(&key, pod, container));
        Some((key, Self { meta, rival: rival.map(Box::new) }))
    }

    crate::meta_field!();
}

impl Rival {
    /// Running operators, from an uncached list.
    pub async fn list(kube: &Kube) -> Result<Vec<Self>, ApiError> {
        let deployments = ApiResource::erase::<Deployment>(&());
        let all: ObjectList<_> =
            kube.objects(&deployments, "").list(&ListParams::default()).await?;
        Ok(all.into_iter().filter_map(|it| Some(*DeploymentView::read(it)?.1.rival?)).collect())
    }

    fn read(deployment: &Key, pod: &Value, container: &Value) -> Option<Self> {
        let image = container["image"].as_str()?.replace("kuberay/operator", "kuberay-operator");
        let name = image.rsplit('/').next()?.split([':', '@']).next()?;
        let &(_, group, only) = OPERATORS.iter().find(|(known, ..)| *known == name)?;
        // KubeDL's variable wins over its flag.
        let mut kinds = variable_values(container, "WORKLOADS_ENABLE")
            .unwrap_or_else(|| flag_values(container, &["enable-scheme", "workloads"]));
        // KubeDL's syntax for all kinds, and for all but some.
        if kinds.iter().any(|kind| kind == "auto" || kind.starts_with(['*', '-', '$'])) {
            kinds.clear();
        }
        let mut namespaces = flag_values(container, &["namespace", "watch-namespace"]);
        if namespaces.iter().any(|namespace| namespace.contains('$')) {
            namespaces.clear();
        }
        Some(Self {
            deployment: deployment.clone(),
            account: pod["serviceAccountName"].as_str().unwrap_or("default").to_owned(),
            group,
            kinds: only.map_or(kinds, |kind| vec![kind.to_ascii_lowercase()]),
            namespaces,
        })
    }

    /// Whether it runs that kind in any namespace that `kube` serves. Its account must have the
    /// right to, or else any tenant could halt Slipway with a Deployment of that image.
    pub async fn contests(&self, kube: &Kube, kind: &ApiResource) -> Result<bool, ApiError> {
        for namespace in self.contested_scopes(kind, kube.scopes()) {
            if self.may_write_status(kube, kind, namespace).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// With an empty namespace, in the whole cluster.
    pub(crate) async fn may_write_status(
        &self,
        kube: &Kube,
        kind: &ApiResource,
        namespace: &str,
    ) -> Result<bool, ApiError> {
        let reviews = ApiResource::erase::<SubjectAccessReview>(&());
        let home = &self.deployment;
        let groups = [
            "system:authenticated",
            "system:serviceaccounts",
            &format!("system:serviceaccounts:{}", home.namespace),
        ];
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:{}", home.namespace, self.account),
            "groups": groups,
            "resourceAttributes": {
                "verb": "update",
                "group": kind.group,
                "resource": kind.plural,
                "subresource": "status",
                "namespace": namespace,
            },
        }});
        let response: Value = kube.objects(&reviews, "").create(&review).await?;
        Ok(response["status"]["allowed"] == true)
    }

    /// Namespaces that both serve, by its flags.
    fn contested_scopes<'a>(&'a self, kind: &ApiResource, ours: &'a [String]) -> Vec<&'a str> {
        let has_kind =
            self.kinds.is_empty() || self.kinds.contains(&kind.kind.to_ascii_lowercase());
        let is_ours = |theirs: &&String| ours.iter().any(|our| our.is_empty() || our == *theirs);
        match &*self.namespaces {
            _ if self.group != kind.group || !has_kind => Vec::new(),
            [] => ours.iter().map(String::as_str).collect(),
            theirs => theirs.iter().filter(is_ours).map(String::as_str).collect(),
        }
    }
}

/// The values of Go flags, given as `--a=b,c`, `-a=b` or `--a b`, in lower case.
fn flag_values(container: &Value, flags: &[&str]) -> Vec<String> {
    let lists = ["command", "args"].map(|field| container[field].as_array());
    let mut words = lists.into_iter().flatten().flatten().filter_map(Value::as_str);
    let mut values = Vec::new();
    while let Some(word) = words.next() {
        let (flag, value) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
        if flag.starts_with('-') && flags.contains(&flag.trim_start_matches('-')) {
            let list = value.or_else(|| words.next()).unwrap_or_default().split(',');
            values.extend(list.map(|item| item.trim().to_ascii_lowercase()));
        }
    }
    values.retain(|value| !value.is_empty());
    values
}

/// The list in a variable, in lower case, if that is set. It is empty if its value is kept elsewhere.
fn variable_values(container: &Value, name: &str) -> Option<Vec<String>> {
    let variable = container["env"].as_array()?.iter().rfind(|it| it["name"] == name)?;
    let Some(list) = variable["value"].as_str().filter(|list| !list.is_empty()) else {
        return variable["valueFrom"].is_object().then(Vec::new);
    };
    Some(list.split(',').map(|item| item.trim().to_ascii_lowercase()).collect())
}

#[cfg(test)]
mod tests {
    use slipway_resources::kinds::JOB_KINDS;

    use super::*;

    fn rival(image: &str, args: &[&str], replicas: u32) -> Option<Box<Rival>> {
        let containers = json!([{"image": "envoy"}, {"image": image, "args": args}]);
        let spec = json!({"replicas": replicas, "template": {"spec": {"containers": containers}}});
        DeploymentView::read(serde_json::from_value(json!({"spec": spec})).unwrap())?.1.rival
    }

    #[test]
    fn an_operator_is_known_from_any_registry_while_it_has_replicas() {
        let group = |image, replicas| rival(image, &[], replicas).map(|rival| rival.group);
        assert_eq!(group("mirror:5000/a/training-operator@sha256:1", 1), Some("kubeflow.org"));
        assert_eq!(group("quay.io/kuberay/operator:v1.4.0", 1), Some("ray.io"));
        assert_eq!(group("kubedl/kubedl:0.5.0", 0), None);
        assert_eq!(group("kubedl/dashboard", 1), None);
        assert_eq!(group("cilium/operator", 1), None);
    }

    #[test]
    fn kubedls_variable_wins_over_its_flag() {
        let kinds = |mut variable: Value| {
            variable["name"] = "WORKLOADS_ENABLE".into();
            let container =
                json!({"image": "kubedl", "args": ["--workloads=Cron"], "env": [variable]});
            Rival::read(&Key::new("a", "b"), &Value::Null, &container).unwrap().kinds.join(",")
        };
        assert_eq!(kinds(json!({"value": "TFJob, Notebook"})), "tfjob,notebook");
        assert_eq!(kinds(json!({"value": "auto"})), "");
        assert_eq!(kinds(json!({"valueFrom": {"configMapKeyRef": {"key": "kinds"}}})), "");
        assert_eq!(kinds(json!({"value": ""})), "cron");
    }

    #[test]
    fn its_flags_narrow_the_kinds_and_namespaces_that_it_contests() {
        let pytorch = JOB_KINDS[0].api_resource();
        let contested = |image, args: &[&str], ours: &str| {
            let ours = [ours.to_owned()];
            let rival = rival(image, args, 1).unwrap();
            let scopes = rival.contested_scopes(&pytorch, &ours);
            (!scopes.is_empty()).then(|| scopes.join(","))
        };
        let operator = "kubeflow/training-operator";
        assert_eq!(contested(operator, &[], "").as_deref(), Some(""));
        assert_eq!(contested(operator, &["--enable-scheme", "PyTorchJob"], "a").unwrap(), "a");
        assert_eq!(contested(operator, &["--enable-scheme=tfjob"], ""), None);
        assert_eq!(contested(operator, &["-namespace=b"], "").unwrap(), "b");
        assert_eq!(contested(operator, &["--namespace=b"], "a"), None);
        assert_eq!(contested("mpioperator/mpi-operator", &[], ""), None);
        assert_eq!(contested("kubedl/kubedl", &[], ""), None);
    }
}
