//! Why a pod is not running, and the trace that a long wait leaves among a job's transitions.
//!
//! The texts of [`blocked`] and [`pending`] complete a sentence "Pod NAME ...".

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, PodCondition, PodStatus};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::reason;
use slipway_resources::time::Saturating;

use crate::journal;

/// A wait that ends sooner than this needed nobody.
const TRACE_AFTER: SignedDuration = SignedDuration::from_secs(10);
/// The most waits that are traced between two other transitions.
const MAX_TRACES: usize = 4;
const TRACE_BYTES: usize = 1024;

/// The message, followed by what to do about a wait with this reason, if that is known.
pub fn with_advice(reason: &str, message: &str) -> String {
    // A message that knows more than its reason has advice of its own.
    let advice = reason::advice(reason).filter(|_| !message.contains(". Check that "));
    let Some(advice) = advice else { return message.to_owned() };
    let message = journal::head(message, TRACE_BYTES - advice.len() - 2);
    format!("{}. {advice}", message.trim_end_matches(['.', ' ']))
}

/// Appends a `waiting` transition once work has been blocked for a while, and returns when to call
/// again. `wait` is the reason and message of a wait that may need a person. `since` belongs in
/// the work's record. Each reason is traced once until the next real step, however often it flaps.
pub fn trace(
    log: &mut Vec<Transition>,
    since: &mut Option<Timestamp>,
    phase: Phase,
    wait: Option<(&str, &str)>,
    now: Timestamp,
) -> Option<Timestamp> {
    let Some((reason, message)) = wait.filter(|_| !phase.is_finished()) else {
        *since = None;
        return None;
    };
    let time = Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now);
    let due = since.get_or_insert(time).plus(TRACE_AFTER);
    let traces = log.iter().rev().take_while(|it| it.event == EventName::Waiting).count();
    // The step that began the wait may have given its reason already.
    let is_told = log.iter().rev().take(traces + 1).any(|it| it.reason == reason);
    if is_told || traces >= MAX_TRACES {
        return None;
    }
    if now < due {
        return Some(due);
    }
    let (reason, message) = (reason.to_owned(), journal::head(message, TRACE_BYTES));
    let event = EventName::Waiting;
    journal::append(log, Transition { number: 0, event, phase, reason, message, time });
    None
}

/// The reason under which [`trace`] keeps a wait for a pod that is [`blocked`].
pub const POD_BLOCKED: &str = "PodBlocked";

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
    fn a_flapping_wait_leaves_a_bounded_trace_and_a_short_one_none() {
        let mut log = vec![journal::created(Timestamp::UNIX_EPOCH)];
        let (mut since, mut now) = (None, Timestamp::UNIX_EPOCH);
        let mut wait = |log: &mut Vec<Transition>, reason: Option<&str>, seconds| {
            for _ in 0..seconds {
                trace(log, &mut since, Phase::Running, reason.map(|it| (it, "why")), now);
                now += SignedDuration::from_secs(1);
            }
        };
        wait(&mut log, Some("Short"), 9);
        for reason in [None, Some("A"), None, Some("A"), Some("B")].repeat(20) {
            wait(&mut log, reason, 11);
        }
        assert_eq!(Vec::from_iter(log.iter().map(|it| &*it.reason)), ["Created", "A", "B"]);
        (0..20).for_each(|number| wait(&mut log, Some(&number.to_string()), 11));
        assert_eq!(log.len(), 1 + MAX_TRACES);
    }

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
