//! A fake scheduler and kubelet for a sandbox with no node. It can cause states that a real kubelet
//! cannot be made to, and handle more pods.

use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::{Cluster, Pod, eventually};

pub struct Kubelet(Api<Pod>);

impl Kubelet {
    /// The node that every pod is bound to.
    pub const NODE: &str = "stand-in";

    pub fn new(cluster: &Cluster) -> Self {
        Self(cluster.pods())
    }

    /// Waits for a pod of that name which no node has yet, binds it and starts it.
    pub async fn start(&self, name: &str) -> Pod {
        let pod = self.bind(name).await;
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let containers = containers(&pod, json!({"running": {"startedAt": now()}}));
        let status =
            json!({"phase": "Running", "conditions": ready, "containerStatuses": containers});
        self.set_status(name, status).await;
        pod
    }

    pub async fn bind(&self, name: &str) -> Pod {
        let pod = eventually(&format!("a new pod {name}"), async || {
            let pod = self.0.get(name).await?;
            anyhow::ensure!(
                pod.spec.iter().all(|spec| spec.node_name.is_none()),
                "it is the old one"
            );
            Ok(pod)
        })
        .await;
        let binding = json!({"metadata": {"name": name}, "target": {"name": Self::NODE}});
        let options = PostParams::default();
        let bound = self.0.create_subresource::<_, Value>("binding", name, &options, &binding);
        bound.await.expect("the pod can be bound");
        pod
    }

    /// Every container exits with `code`. `more` holds further fields of the pod's status.
    pub async fn exit_with(&self, name: &str, code: i32, mut more: Value) {
        let pod = self.0.get(name).await.expect("the pod exists");
        let reason = if code == 0 { "Completed" } else { "Error" };
        let ended = json!({
            "exitCode": code, "reason": reason, "message": format!("last words of {name}"),
            "startedAt": now(), "finishedAt": now(),
        });
        more["phase"] = json!(if code == 0 { "Succeeded" } else { "Failed" });
        more["containerStatuses"] = containers(&pod, json!({"terminated": ended}));
        self.set_status(name, more).await;
    }

    pub async fn exit(&self, name: &str, code: i32) {
        self.exit_with(name, code, json!({})).await;
    }

    /// Waits until the pod is being deleted, and then stops it as a kubelet would.
    pub async fn terminate(&self, name: &str) {
        let uid = eventually(&format!("pod {name} to be deleted"), async || {
            let pod = self.0.get(name).await?;
            anyhow::ensure!(pod.metadata.deletion_timestamp.is_some(), "it is not");
            Ok(pod.uid())
        })
        .await;
        self.exit(name, 143).await;
        let preconditions = Some(kube::api::Preconditions { uid, resource_version: None });
        let options = DeleteParams { preconditions, ..DeleteParams::default().grace_period(0) };
        self.0.delete(name, &options).await.expect("only this delete ends a grace period");
    }

    pub async fn set_status(&self, name: &str, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.0
            .patch_status(name, &PatchParams::default(), &patch)
            .await
            .expect("the status is valid");
    }
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

fn containers(pod: &Pod, state: Value) -> Value {
    let status = |name: &str| json!({"name": name, "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
    pod.spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .map(|container| status(&container.name))
        .collect()
}
