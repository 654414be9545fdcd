//! What the builder keeps of a build pod, and what it makes of its status.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use slipway_reconcile::{Key, Meta, View, Wire};

use super::manifest::{CONTAINER, REVISION};

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub meta: Meta,
    /// The edit of the request that it builds.
    pub revision: String,
    pub status: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodState {
    Waiting(String),
    Running,
    /// It is of no more use, through no fault of the build.
    Lost(String),
    Failed(String),
}

impl View for PodView {
    type Spec = IgnoredAny;
    type Status = Map<String, Value>;

    fn read(wire: Wire<IgnoredAny, Self::Status>) -> Option<(Key, Self)> {
        let mut owners = wire.metadata.owner_references.iter().flatten();
        let key = wire.key(&owners.find(|owner| owner.kind == "BentoRequest")?.name);
        let revision = wire.annotation(REVISION).unwrap_or_default().to_owned();
        Some((key, Self { meta: wire.meta(), revision, status: wire.status }))
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.meta
    }
}

impl PodView {
    pub fn state(&self) -> PodState {
        let status = Value::Object(self.status.clone());
        let find = |list: &str, field: &str, wanted: &str| {
            let mut items = status[list].as_array().into_iter().flatten();
            items.find(|item| item[field] == wanted).unwrap_or(&Value::Null)
        };
        let condition = |name| find("conditions", "type", name);
        let container = &find("containerStatuses", "name", CONTAINER)["state"];
        let (ended, pod_account) = (&container["terminated"], account(&status));
        let passed_limit = pod_account.contains("exceeds the")
            || pod_account.contains("local ephemeral storage limit");
        if passed_limit || status["reason"] == "DeadlineExceeded" {
            PodState::Failed(format!("was stopped: {pod_account}"))
        } else if condition("DisruptionTarget")["status"] == "True" {
            PodState::Lost(account(condition("DisruptionTarget")))
        } else if self.meta.deleting {
            PodState::Lost("it was deleted".into())
        } else if status["phase"] == "Failed" && !pod_account.is_empty() {
            PodState::Lost(pod_account)
        } else if ended["reason"] == "ContainerStatusUnknown" || ended["reason"] == "Unknown" {
            PodState::Lost("its node lost the container".into())
        } else if ended["exitCode"] == 0 {
            PodState::Lost("it has already ended".into())
        } else if ended["reason"] == "OOMKilled" || ended["exitCode"] == 137 {
            let remedy = "raise imageBuilderContainerResources.limits.memory";
            PodState::Failed(format!("ran out of memory (OOMKilled); {remedy}"))
        } else if ended.is_object() {
            PodState::Failed(format!("exited with {} ({})", ended["exitCode"], account(ended)))
        } else if container["running"].is_object() {
            PodState::Running
        } else {
            let reasons = [account(&container["waiting"]), account(condition("PodScheduled"))];
            PodState::Waiting(
                reasons.into_iter().find(|it| !it.is_empty()).unwrap_or("Pending".into()),
            )
        }
    }
}

fn account(of: &Value) -> String {
    let parts = ["reason", "message"].into_iter().filter_map(|field| of[field].as_str());
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join(": ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_builds_own_faults_fail_it() {
        let ended =
            |code: i32| json!([{"name": CONTAINER, "state": {"terminated": {"exitCode": code}}}]);
        let drained = json!([{"type": "DisruptionTarget", "status": "True", "reason": "Drain"}]);
        let unfit =
            json!([{"type": "PodScheduled", "reason": "Unschedulable", "message": "no GPU"}]);
        let full = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.";
        for (status, expected) in [
            (json!({"conditions": unfit}), r#"Waiting("Unschedulable: no GPU"#),
            (json!({"containerStatuses": ended(1)}), r#"Failed("exited with 1"#),
            (json!({"containerStatuses": ended(137)}), r#"Failed("ran out of memory"#),
            (json!({"containerStatuses": ended(137), "conditions": drained}), r#"Lost("Drain"#),
            (json!({"phase": "Failed", "reason": "OutOfcpu"}), r#"Lost("OutOfcpu"#),
            (
                json!({"phase": "Failed", "reason": "Evicted", "message": full}),
                r#"Failed("was stopped"#,
            ),
        ] {
            let pod =
                PodView { status: serde_json::from_value(status).unwrap(), ..PodView::default() };
            assert!(format!("{:?}", pod.state()).starts_with(expected), "{:?}", pod.state());
        }
    }
}
