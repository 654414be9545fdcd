//! The part of a build pod that the cache keeps, and the state that its status implies.

use k8s_openapi::api::core::v1::PodStatus;
use serde::Deserialize;
use serde_json::{Map, Value};
use slipway_reconcile::{ClaimRef, Key, Meta, Owner, RawObject, View, journal, pod_wait};
use slipway_resources::bento::origin;
use slipway_resources::demand::{self, Resources};

pub const CONTAINER: &str = "builder";
/// The annotation that holds [`PodView::revision`].
pub const REVISION: &str = "slipway.dev/revision";
/// `build.sh` exits with this code if buildah cannot run any step on the node.
const UNSUPPORTED_NODE_EXIT_CODE: i32 = 78;
const MAX_SUMMARY_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub meta: Meta,
    /// The revision of the request that the pod builds.
    pub revision: String,
    pub status: Map<String, Value>,
    pub finalizers: Vec<String>,
    pub node: String,
    pub requests: Resources,
    pub claims: Vec<ClaimRef>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodState {
    Waiting(String),
    Running,
    /// The pod is unusable for a reason other than the build, such as an eviction.
    Lost(String),
    Failed(String),
}

impl View for PodView {
    type Spec = Value;
    type Status = Map<String, Value>;

    fn read(raw: RawObject<Value, Self::Status>) -> Option<(Key, Self)> {
        let mut owners = raw.metadata.owner_references.iter().flatten();
        let mut meta = raw.meta();
        let key = match owners.find(|owner| owner.kind == "BentoRequest") {
            Some(owner) => raw.key(&owner.name),
            None => {
                let uid = raw.annotation(origin::UID_ANNOTATION)?.to_owned();
                meta.owner = Some(Owner { uid, ..Owner::default() });
                raw.key(
                    raw.annotation(origin::REQUEST_ANNOTATION).filter(|name| name.contains('/'))?,
                )
            }
        };
        let revision = raw.annotation(REVISION).unwrap_or_default().to_owned();
        let finalizers = raw.metadata.finalizers.clone().unwrap_or_default();
        let node = raw.spec["nodeName"].as_str().unwrap_or_default().to_owned();
        let requests = demand::of_pod(&raw.spec).requests;
        let claims = ClaimRef::of_pod(&raw.spec, None);
        Some((key, Self { meta, revision, status: raw.status, finalizers, node, requests, claims }))
    }

    slipway_reconcile::meta_field!();
}

impl PodView {
    /// The pod's status for `imageBuilderPodStatus`, shortened if it is too large.
    pub fn status_for_request(&self) -> Map<String, Value> {
        if Value::from(self.status.clone()).to_string().len() <= MAX_SUMMARY_BYTES {
            return self.status.clone();
        }
        let brief = |field: &str| {
            let text = journal::head(self.status.get(field)?.as_str()?, 1024);
            Some((field.to_owned(), text.into()))
        };
        ["phase", "reason", "message"].into_iter().filter_map(brief).collect()
    }

    /// Whether the pod's phase is final. Until then the kubelet may not have reported that it
    /// stopped the pod.
    pub fn has_ended(&self) -> bool {
        self.status.get("phase").is_some_and(|phase| phase == "Failed" || phase == "Succeeded")
    }

    /// Whether buildah could not run any step on the pod's node.
    pub fn is_on_unsupported_node(&self) -> bool {
        let containers = self.typed_status().container_statuses.into_iter().flatten();
        let own = containers.filter(|it| it.name == CONTAINER);
        own.filter_map(|it| it.state?.terminated)
            .any(|it| it.exit_code == UNSUPPORTED_NODE_EXIT_CODE)
    }

    /// Whether it has a node, and nothing keeps it from starting there.
    pub fn is_on_its_way(&self) -> bool {
        !self.node.is_empty() && !self.is_blocked()
    }

    pub fn is_blocked(&self) -> bool {
        pod_wait::blocked(&self.typed_status()).is_some()
    }

    pub fn unresponsive_node(&self) -> Option<String> {
        pod_wait::node_unreachable(&self.typed_status())
    }

    fn typed_status(&self) -> PodStatus {
        PodStatus::deserialize(&self.status).unwrap_or_default()
    }

    pub fn state(&self) -> PodState {
        let status = Value::Object(self.status.clone());
        let find = |list: &str, field: &str, wanted: &str| {
            let mut items = status[list].as_array().into_iter().flatten();
            items.find(|item| item[field] == wanted).unwrap_or(&Value::Null)
        };
        let condition = |name| find("conditions", "type", name);
        let container = &find("containerStatuses", "name", CONTAINER)["state"];
        let ended = &container["terminated"];
        let pod_reason = reason_and_message(&status);
        // The kubelet gives the same reason, `Evicted`, for a pod that exceeded its own storage limit
        // and for pressure on the node. Only the message distinguishes them.
        let exceeded_storage_limit = pod_reason.contains("exceeds the")
            || pod_reason.contains("local ephemeral storage limit");
        if exceeded_storage_limit || status["reason"] == "DeadlineExceeded" {
            PodState::Failed(format!("was stopped: {pod_reason}"))
        } else if condition("DisruptionTarget")["status"] == "True" {
            PodState::Lost(reason_and_message(condition("DisruptionTarget")))
        } else if self.meta.deleting {
            PodState::Lost("it was deleted".into())
        } else if status["phase"] == "Failed" && !pod_reason.is_empty() {
            PodState::Lost(pod_reason)
        } else if ended["reason"] == "ContainerStatusUnknown" || ended["reason"] == "Unknown" {
            PodState::Lost("its node lost the container".into())
        } else if ended["exitCode"] == 0 {
            PodState::Lost("it has already ended".into())
        } else if ended["exitCode"] == UNSUPPORTED_NODE_EXIT_CODE {
            let output = ended["message"].as_str().unwrap_or_default().trim();
            PodState::Lost(format!(
                "the node {} cannot build, since it denies buildah a user namespace or mounts in \
                 one. An operator can allow them there, choose other nodes, or set \
                 --build-security-context. buildah said: {output}",
                self.node
            ))
        } else if ended["reason"] == "OOMKilled" || ended["exitCode"] == 137 {
            let remedy = "raise imageBuilderContainerResources.limits.memory";
            PodState::Failed(format!("ran out of memory (OOMKilled); {remedy}"))
        } else if ended.is_object() {
            let why = reason_and_message(ended);
            PodState::Failed(format!("exited with {} ({why})", ended["exitCode"]))
        } else if container["running"].is_object() {
            PodState::Running
        } else {
            let status = self.typed_status();
            let why = pod_wait::blocked(&status).or_else(|| pod_wait::pending(&status));
            let why = why.unwrap_or_else(|| "has not started.".to_owned());
            // An init container that a webhook added has failed.
            if self.has_ended() {
                PodState::Lost(format!("it {why}"))
            } else {
                PodState::Waiting(why)
            }
        }
    }
}

fn reason_and_message(of: &Value) -> String {
    let parts = ["reason", "message"].into_iter().filter_map(|field| of[field].as_str());
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join(": ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_builds_own_errors_fail_it() {
        let ended =
            |code: i32| json!([{"name": CONTAINER, "state": {"terminated": {"exitCode": code}}}]);
        let drained = json!([{"type": "DisruptionTarget", "status": "True", "reason": "Drain"}]);
        let unschedulable = json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no GPU"}]);
        let by_kubelet = json!([{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]);
        let init = json!([{"name": "mesh", "state": {"terminated": {"exitCode": 2}}}]);
        let full = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.";
        for (status, expected) in [
            (
                json!({"conditions": unschedulable}),
                r#"Waiting("cannot be scheduled (Unschedulable): no GPU"#,
            ),
            (
                json!({"phase": "Succeeded", "containerStatuses": ended(0), "conditions": by_kubelet}),
                r#"Lost("TerminationByKubelet"#,
            ),
            (
                json!({"phase": "Failed", "initContainerStatuses": init}),
                r#"Lost("it lost container mesh"#,
            ),
            (json!({"containerStatuses": ended(1)}), r#"Failed("exited with 1"#),
            (json!({"containerStatuses": ended(78)}), r#"Lost("the node"#),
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
