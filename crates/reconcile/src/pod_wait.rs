//! Why a pod is not running, from its status. Each text completes a sentence "Pod NAME ...".

use k8s_openapi::api::core::v1::{ContainerStatus, PodCondition, PodStatus};

/// What may keep the pod from running until someone acts.
pub fn blocked(status: &PodStatus) -> Option<String> {
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    if let Some(unplaced) = condition(status, "PodScheduled", "False") {
        let (reason, message) = (text(&unplaced.reason), text(&unplaced.message));
        return Some(format!("cannot be scheduled ({reason}): {message}"));
    }
    if let Some(unreachable) = node_unreachable(status) {
        return Some(unreachable);
    }
    if let Some(reason) = &status.reason {
        return Some(format!("has stopped ({reason}): {}", text(&status.message)));
    }
    // The kubelet gives no other reason if the containers exit with 0 when it stops them.
    let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    if let Some(mark) = condition(status, "DisruptionTarget", "True").filter(|_| has_ended) {
        return Some(format!("has stopped ({}): {}", text(&mark.reason), text(&mark.message)));
    }
    let mut containers =
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    containers.find_map(|ContainerStatus { name, state, last_state, .. }| {
        let state = state.as_ref()?;
        let waiting = state.waiting.as_ref();
        let exit = match waiting.and_then(|it| it.reason.as_deref()) {
            None => state.terminated.as_ref().filter(|exit| exit.exit_code != 0)?,
            Some("ContainerCreating" | "PodInitializing") => return None,
            Some("CrashLoopBackOff") => last_state.as_ref()?.terminated.as_ref()?,
            Some(reason) => {
                let message = text(&waiting?.message);
                return Some(format!("cannot start container {name} ({reason}): {message}"));
            }
        };
        let (code, reason) = (exit.exit_code, text(&exit.reason));
        Some(format!("lost container {name}: it exited with code {code} ({reason})."))
    })
}

/// Only the node controller calls a pod unready while the kubelet last reported that its
/// containers are ready.
pub fn node_unreachable(status: &PodStatus) -> Option<String> {
    let unready = condition(status, "Ready", "False")?;
    let by_controller = matches!(unready.reason.as_deref(), None | Some("" | "NodeNotReady"));
    let since = unready.last_transition_time.as_ref().filter(|_| by_controller)?.0;
    condition(status, "ContainersReady", "True")?;
    Some(format!("is on a node that has been silent since {since}."))
}

/// What a pod that is still pending is waiting for.
pub fn pending(status: &PodStatus) -> Option<String> {
    if status.phase.as_deref() != Some("Pending") {
        return None;
    }
    // A native sidecar keeps running, so the last running init container is the current one.
    let mut init = status.init_container_statuses.iter().flatten();
    let running = init.rfind(|it| it.state.as_ref().is_some_and(|state| state.running.is_some()));
    Some(match running {
        Some(container) => format!("is running its init container {}.", container.name),
        None if status.container_statuses.is_some() => {
            "is waiting for its volumes, its network or its images.".to_owned()
        }
        None if condition(status, "PodScheduled", "True").is_some() => {
            "has a node, whose kubelet has not taken it up.".to_owned()
        }
        None => "is waiting for a scheduler.".to_owned(),
    })
}

fn condition<'a>(status: &'a PodStatus, name: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|it| it.type_ == name && it.status == value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_wait_has_words() {
        let is = |name, value| json!({"type": name, "status": value, "lastTransitionTime": "2030-01-01T00:00:00Z"});
        let fetch = |state| json!([{"name": "fetch", "state": state}]);
        let unpulled = json!({"waiting": {"reason": "ErrImagePull"}});
        let stopped = json!({"type": "DisruptionTarget", "status": "True", "reason": "Pressure"});
        let silent = [is("Ready", "False"), is("ContainersReady", "True")];
        for (mut status, words) in [
            (json!({}), "waiting for a scheduler"),
            (json!({"conditions": [is("PodScheduled", "False")]}), "cannot be scheduled"),
            (json!({"conditions": [is("PodScheduled", "True")]}), "has not taken it up"),
            (json!({"containerStatuses": fetch(json!({}))}), "its volumes"),
            (json!({"initContainerStatuses": fetch(unpulled)}), "fetch (ErrImagePull)"),
            (
                json!({"initContainerStatuses": fetch(json!({"running": {}}))}),
                "init container fetch",
            ),
            (json!({"phase": "Running", "conditions": silent}), "silent since 2030"),
            (json!({"phase": "Succeeded", "conditions": [stopped]}), "has stopped (Pressure)"),
        ] {
            status.as_object_mut().unwrap().entry("phase").or_insert("Pending".into());
            let status = serde_json::from_value(status).unwrap();
            let why = blocked(&status).or(pending(&status)).unwrap();
            assert!(why.contains(words), "{why}");
        }
    }
}
