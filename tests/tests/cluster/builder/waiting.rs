//! A build whose pod is refused, kept from starting or taken away says why, and goes on.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::bento::Sample;
use slipway_tests::{Cluster, eventually};

use super::BuildFixture;

/// A ValidatingAdmissionPolicy that denies every pod of a test's namespace, with the code 422.
pub struct PodBan<'a>(&'a Cluster);

impl<'a> PodBan<'a> {
    pub const WORDS: &'static str = "no pods today";

    pub async fn impose(cluster: &'a Cluster) -> Self {
        let name = &cluster.namespace;
        let object = |kind: &str, spec: Value| {
            let version = "admissionregistration.k8s.io/v1";
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
        };
        let rule = json!({
            "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"],
        });
        let here = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
        let policy = json!({
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "validations": [{"expression": "false", "message": Self::WORDS}],
        });
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        cluster.apply(&object("ValidatingAdmissionPolicy", policy).to_string()).await;
        cluster.apply(&object("ValidatingAdmissionPolicyBinding", binding).to_string()).await;
        eventually("the policy to hold", async || {
            let probe = cluster.kubectl(&["run", "a", "--image=busybox", "--dry-run=server"]).await;
            ensure!(probe.stderr.contains(Self::WORDS), "{probe:?}");
            Ok(())
        })
        .await;
        Self(cluster)
    }

    pub async fn lift(self) {
        let kinds = "validatingadmissionpolicybinding,validatingadmissionpolicy";
        self.0.kubectl(&["delete", kinds, &self.0.namespace]).await.success();
    }
}

#[tokio::test]
async fn a_pod_that_a_policy_denies_is_made_once_the_policy_has_gone() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    let ban = PodBan::impose(&cluster).await;
    fixture.ask_for(&Sample::new("v1"), Value::Null).await;
    fixture.waiting("v1", &["cannot create the build pod", PodBan::WORDS]).await;
    ban.lift().await;
    fixture.built("v1", "NewEnvironment").await;
}

#[tokio::test]
async fn a_pod_that_is_taken_away_uses_no_retry_and_one_that_lingers_is_named() {
    let cluster = Cluster::shared().await;
    let fixture = BuildFixture::new(&cluster).await;
    fixture.ask_for(&Sample::new("v1").running("sleep 900"), Value::Null).await;
    fixture.waiting("v1", &["is building"]).await;
    let pod = fixture.build_pods().await.remove(0);
    let pod = format!("pod/{}", pod["metadata"]["name"].as_str().unwrap());
    let hold = async |finalizers: &[&str]| {
        let patch = json!({"metadata": {"finalizers": finalizers}}).to_string();
        fixture.kubectl(&["patch", &pod, "--type=merge", "-p", &patch]).await.success();
    };
    hold(&["example.com/audit"]).await;
    fixture.kubectl(&["delete", &pod, "--wait=false"]).await.success();
    fixture.waiting("v1", &["its finalizer example.com/audit", "was lost"]).await;
    hold(&[]).await;
    fixture.waiting("v1", &["is building"]).await;
    assert_eq!(fixture.get("bentorequest/v1").await.unwrap()["status"]["slipway"]["retries"], 0);
}
