//! What one pod's status says, in plain words.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodCondition, PodStatus};
use kube::ResourceExt;
use slipway_kinds::ReplicaId;
use slipway_messages::replicas::{Replica, ReplicaState};
use slipway_reconcile::pod_wait;
use slipway_resources::kinds::annotation;
use slipway_resources::lifecycle::{Attempt, Outcome};

const MAX_MESSAGE_BYTES: usize = 1024;
/// A pod that outlasts its grace period by this long is stuck.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(1);
/// A pod that has had its node for this long and has run nothing may need help.
const SLOW_AFTER: SignedDuration = SignedDuration::from_mins(2);

const STOPPED: &str = "was stopped by Slipway.";
const GATED: &str = "SchedulingGated";
const NODE_UNREACHABLE: &str = "NodeUnreachable";
const STUCK_TERMINATING: &str = "StuckTerminating";

/// A pod, without all that no route needs.
pub struct JobPod {
    pub replica: Replica,
    /// The containers that have run, and so have a log. Init containers come first.
    pub runs: Vec<ContainerRun>,
}

/// A container's latest run.
pub struct ContainerRun {
    pub container: String,
    pub started_at: Option<Timestamp>,
    pub is_running: bool,
}

impl JobPod {
    pub fn of(ReplicaId { role, index }: ReplicaId, pod: &Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        let names = |all: &[Container]| Vec::from_iter(all.iter().map(|it| it.name.clone()));
        let mut containers = names(&spec.containers);
        let named = pod.annotations().get(annotation::MAIN_CONTAINER);
        containers.sort_by_key(|name| Some(name) != named);
        let main = statuses(status).find(|it| Some(&it.name) == containers.first());

        let first = pod.annotations().get(annotation::ATTEMPT).and_then(|it| it.parse().ok());
        let restarted = status.init_container_statuses.iter().flatten().chain(main);
        let attempt = restarted.fold(first.unwrap_or(1), |attempt: u32, container| {
            attempt.saturating_add_signed(container.restart_count)
        });
        let state = state(pod, status, main);
        let (reason, mut message) = explain(pod, status, state);
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let runs = Vec::from_iter(statuses(status).filter_map(latest_run));
        let is_slow = state == ReplicaState::Starting && runs.is_empty() && is_long_placed(status);
        let advice = advice(&reason, state).or(is_slow.then_some("Its Events may say why."));
        let replica = Replica {
            role,
            index,
            attempt,
            pod: pod.name_any(),
            node: spec.node_name.clone(),
            state,
            advice: advice.map(str::to_owned),
            reason,
            message,
            created_at: pod.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            started_at: main.and_then(latest_run).and_then(|run| run.started_at),
            containers,
            init_containers: names(spec.init_containers.as_deref().unwrap_or_default()),
            log_url: None,
        };
        Some(Self { replica, runs })
    }

    /// The main container, or until that has run, the init container that the pod is at.
    pub fn current_run(&self) -> Option<&ContainerRun> {
        let Replica { containers, init_containers, .. } = &self.replica;
        let main = self.runs.iter().find(|run| Some(&run.container) == containers.first());
        main.or_else(|| self.runs.iter().rfind(|run| init_containers.contains(&run.container)))
    }

    pub(super) fn has_ended(&self) -> bool {
        use ReplicaState::{Failed, Stopped, Succeeded};
        matches!(self.replica.state, Succeeded | Failed | Stopped)
    }

    /// Takes the outcome from history if this is the pod's last attempt. The reconciler saw why the
    /// pod ended, which its status may no longer show. The attempt's message may hold output.
    pub(super) fn take_outcome(&mut self, attempt: &Attempt) {
        let has_ended = self.has_ended();
        let replica = &mut self.replica;
        let is_its = attempt.pod == replica.pod
            && attempt.number == replica.attempt
            && attempt.finished_at >= replica.created_at;
        let (state, words) = match attempt.outcome {
            Outcome::Succeeded => (ReplicaState::Succeeded, "has finished its work."),
            Outcome::Stopped => (ReplicaState::Stopped, STOPPED),
            Outcome::Disrupted => (ReplicaState::Failed, "was disrupted before it had finished."),
            _ => (ReplicaState::Failed, "has failed."),
        };
        if has_ended && is_its && state != replica.state {
            replica.state = state;
            replica.reason.clone_from(&attempt.reason);
            replica.message = format!("The pod {words}");
            replica.advice = advice(&attempt.reason, state).map(str::to_owned);
        }
    }

    /// In the build namespace, any other container is the operator's own.
    pub(super) fn keep_only_main_container(&mut self) {
        self.replica.containers.truncate(1);
        self.replica.init_containers.clear();
        self.runs.retain(|run| self.replica.containers.contains(&run.container));
    }
}

fn statuses(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

fn condition<'a>(status: &'a PodStatus, name: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|it| it.type_ == name && it.status == value)
}

fn is_long_placed(status: &PodStatus) -> bool {
    let placed = condition(status, "PodScheduled", "True");
    let since = placed.and_then(|it| it.last_transition_time.as_ref());
    since.is_some_and(|since| Timestamp::now().duration_since(since.0) > SLOW_AFTER)
}

/// While a container waits to restart, the kubelet serves the log of its last run.
fn latest_run(status: &ContainerStatus) -> Option<ContainerRun> {
    let running = status.state.as_ref().and_then(|state| state.running.as_ref());
    let exit =
        || status.state.iter().chain(&status.last_state).find_map(|it| it.terminated.as_ref());
    let started_at = running.map(|it| &it.started_at).or_else(|| Some(&exit()?.started_at))?;
    Some(ContainerRun {
        container: status.name.clone(),
        // The kubelet gives the epoch for a container that could not start.
        started_at: started_at.as_ref().map(|time| time.0).filter(|time| time.as_second() > 0),
        is_running: running.is_some(),
    })
}

fn state(pod: &Pod, status: &PodStatus, main: Option<&ContainerStatus>) -> ReplicaState {
    let main = main.and_then(|main| main.state.as_ref());
    let exit_code = main.and_then(|main| Some(main.terminated.as_ref()?.exit_code));
    let spec = pod.spec.as_ref();
    let policy = spec.and_then(|spec| spec.restart_policy.as_deref());
    // The training service stops a pod by this deadline, which keeps its logs.
    let is_halted = spec.is_some_and(|spec| spec.active_deadline_seconds == Some(1))
        && status.reason.as_deref() == Some("DeadlineExceeded");
    let is_disrupted = condition(status, "DisruptionTarget", "True").is_some();
    match (status.phase.as_deref(), exit_code, policy) {
        // A program that is told to stop may exit with any code, which is then no outcome.
        _ if pod.metadata.deletion_timestamp.is_some() => ReplicaState::Terminating,
        (Some("Succeeded" | "Failed"), ..) if is_halted => ReplicaState::Stopped,
        (Some("Succeeded" | "Failed"), ..) if is_disrupted || status.reason.is_some() => {
            ReplicaState::Failed
        }
        // Sidecars may outlast the main container, and may fail when it has succeeded.
        (Some("Succeeded"), ..) | (_, Some(0), Some("Never" | "OnFailure")) => {
            ReplicaState::Succeeded
        }
        (Some("Failed"), ..) | (_, Some(_), Some("Never")) => ReplicaState::Failed,
        _ if main.is_some_and(|main| main.running.is_some()) => ReplicaState::Running,
        _ if spec.is_some_and(|spec| spec.node_name.is_some()) => ReplicaState::Starting,
        _ => ReplicaState::Pending,
    }
}

/// The reason and the message. Both are empty for a pod that simply runs.
fn explain(pod: &Pod, status: &PodStatus, state: ReplicaState) -> (String, String) {
    let said = |reason: &str, words: &str| (reason.to_owned(), format!("The pod {words}"));
    if let Some(deadline) = &pod.metadata.deletion_timestamp {
        return if Timestamp::now().duration_since(deadline.0) > STUCK_AFTER {
            said(STUCK_TERMINATING, &format!("should have been gone by {}.", deadline.0))
        } else {
            said("Terminating", "has been deleted, and is stopping.")
        };
    }
    let gates = pod.spec.iter().filter_map(|spec| spec.scheduling_gates.as_ref()).flatten();
    let gates = Vec::from_iter(gates.map(|gate| gate.name.as_str()));
    if !gates.is_empty() {
        return said(GATED, &format!("is held back from the scheduler by {}.", gates.join(", ")));
    }
    if state == ReplicaState::Succeeded {
        return said("Completed", "has finished its work.");
    }
    if state == ReplicaState::Stopped {
        return said("Stopped", STOPPED);
    }
    if let Some(words) = pod_wait::blocked(status) {
        return said(blocking_reason(status).unwrap_or("Error"), &words);
    }
    let waiting = || statuses(status).find_map(|it| it.state.as_ref()?.waiting.as_ref());
    let reason = waiting().and_then(|it| it.reason.as_deref()).unwrap_or("Pending");
    match (pod_wait::pending(status), state) {
        (_, ReplicaState::Running) if condition(status, "ContainersReady", "False").is_some() => {
            said("ContainersNotReady", "runs, but not all of its containers are ready.")
        }
        (_, ReplicaState::Running) => Default::default(),
        (Some(words), _) => said(reason, &words),
        (None, ReplicaState::Failed) => {
            said("Error", "has failed, and Kubernetes gives no reason.")
        }
        (None, _) => said("Restarting", "is about to start its container again."),
    }
}

/// Kubernetes' word for what [`pod_wait::blocked`] describes.
fn blocking_reason(status: &PodStatus) -> Option<&str> {
    if let Some(unplaced) = condition(status, "PodScheduled", "False") {
        return unplaced.reason.as_deref();
    }
    if pod_wait::node_unreachable(status).is_some() {
        return Some(NODE_UNREACHABLE);
    }
    let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    let disruption = condition(status, "DisruptionTarget", "True").filter(|_| has_ended);
    let of_pod = status.reason.as_deref().or_else(|| disruption?.reason.as_deref());
    of_pod.or_else(|| {
        statuses(status).filter_map(|it| it.state.as_ref()).find_map(|state| {
            let waiting = state.waiting.as_ref().and_then(|it| it.reason.as_deref());
            let exit = state.terminated.as_ref().filter(|exit| exit.exit_code != 0);
            let waiting =
                waiting.filter(|it| !["ContainerCreating", "PodInitializing"].contains(it));
            waiting.or_else(|| exit?.reason.as_deref())
        })
    })
}

fn advice(reason: &str, state: ReplicaState) -> Option<&'static str> {
    match reason {
        _ if matches!(state, ReplicaState::Succeeded | ReplicaState::Stopped) => None,
        NODE_UNREACHABLE => Some("Ask an administrator to check that node."),
        STUCK_TERMINATING => Some("Check that its node answers, and look at its finalizers."),
        "OOMKilled" => Some("Raise its memory limit, or make it use less."),
        "Error" => Some("Its log may say why."),
        _ => slipway_resources::reason::advice(reason)
            .or((state == ReplicaState::Failed).then_some("Its Events may say more.")),
    }
}

#[cfg(test)]
mod tests {
    use ReplicaState::*;
    use serde_json::{Value, json};

    use super::*;

    fn view(change: Value) -> JobPod {
        let containers = json!([{"name": "proxy"}, {"name": "main"}]);
        let mut pod = json!({
            "metadata": {"annotations": {annotation::MAIN_CONTAINER: "main", annotation::ATTEMPT: "3"}},
            "spec": {
                "containers": containers, "initContainers": [{"name": "fetch"}],
                "restartPolicy": "Never", "nodeName": "n",
            },
            "status": {"phase": "Pending"},
        });
        for (path, value) in change.as_object().unwrap() {
            let (part, field) = path.split_once('.').unwrap_or(("status", path));
            pod[part][field] = value.clone();
        }
        let id = ReplicaId { role: "worker".into(), index: 0 };
        JobPod::of(id, &serde_json::from_value(pod).unwrap()).unwrap()
    }

    fn exit(code: i32, reason: &str) -> Value {
        json!({"terminated": {"exitCode": code, "reason": reason, "message": "private"}})
    }

    #[test]
    fn each_state_has_its_reason_and_trouble_has_advice() {
        let main = |phase: &str, state: Value| json!({"phase": phase, "containerStatuses": [{"name": "main", "state": state}]});
        let with = |mut change: Value, path: &str, value: Value| {
            change[path] = value;
            change
        };
        let is = |name, value, reason| json!([{"type": name, "status": value, "reason": reason}]);
        let waiting = |reason| main("Pending", json!({"waiting": {"reason": reason}}));
        let unplaced = json!({
            "spec.nodeName": null, "conditions": is("PodScheduled", "False", "Unschedulable"),
        });
        let gated = with(unplaced.clone(), "spec.schedulingGates", json!([{"name": "gate"}]));
        let (done, runs) =
            (main("Succeeded", exit(0, "")), main("Running", json!({"running": {}})));
        let evicted = with(done.clone(), "conditions", is("DisruptionTarget", "True", "Preempted"));
        let deleted = |time| with(done.clone(), "metadata.deletionTimestamp", json!(time));
        let again = with(main("Running", exit(1, "Error")), "spec.restartPolicy", json!("Always"));
        let unready = with(runs.clone(), "conditions", is("ContainersReady", "False", ""));
        let mut slow =
            with(waiting("ContainerCreating"), "conditions", is("PodScheduled", "True", ""));
        slow["conditions"][0]["lastTransitionTime"] = json!(Timestamp::UNIX_EPOCH);
        let late = with(main("Failed", exit(143, "Error")), "reason", json!("DeadlineExceeded"));
        let halted = with(late.clone(), "spec.activeDeadlineSeconds", json!(1));
        for (change, state, reason, has_advice) in [
            (json!({"spec.nodeName": null}), Pending, "Pending", false),
            (unplaced, Pending, "Unschedulable", true),
            (gated, Pending, GATED, false),
            (waiting("ContainerCreating"), Starting, "ContainerCreating", false),
            (waiting("ImagePullBackOff"), Starting, "ImagePullBackOff", true),
            (slow, Starting, "ContainerCreating", true),
            (unready, Running, "ContainersNotReady", false),
            (runs, Running, "", false),
            (again, Starting, "Error", true),
            (main("Running", exit(0, "Completed")), Succeeded, "Completed", false),
            (main("Running", exit(137, "OOMKilled")), Failed, "OOMKilled", true),
            (late, Failed, "DeadlineExceeded", true),
            (halted, Stopped, "Stopped", false),
            (evicted, Failed, "Preempted", true),
            (deleted(Timestamp::now()), Terminating, "Terminating", false),
            (deleted(Timestamp::UNIX_EPOCH), Terminating, STUCK_TERMINATING, true),
        ] {
            let replica = view(change).replica;
            let found = (replica.state, &*replica.reason, replica.advice.is_some());
            assert_eq!(found, (state, reason, has_advice), "{replica:?}");
            assert_eq!(replica.message.is_empty(), reason.is_empty(), "{replica:?}");
            assert!(!replica.message.contains("private"));
        }
    }

    #[test]
    fn history_says_what_an_exit_code_of_zero_meant() {
        for (phase, number, outcome, state) in [
            ("Succeeded", 3, "Stopped", Stopped),
            ("Succeeded", 3, "Disrupted", Failed),
            ("Succeeded", 2, "Failed", Succeeded),
            ("Pending", 3, "Failed", Starting),
        ] {
            let attempt = json!({
                "role": "", "index": 0, "number": number, "pod": "", "outcome": outcome,
                "message": "private", "finishedAt": Timestamp::UNIX_EPOCH,
            });
            let mut pod = view(json!({"phase": phase}));
            pod.take_outcome(&serde_json::from_value(attempt).unwrap());
            assert_eq!(pod.replica.state, state, "{outcome}");
            assert!(!pod.replica.message.contains("private"));
        }
    }

    #[test]
    fn a_pod_that_is_initializing_shows_the_log_of_its_init_container() {
        let waiting = |reason| json!({"waiting": {"reason": reason}});
        let pod = view(json!({
            "initContainerStatuses": [{
                "name": "fetch", "restartCount": 2,
                "state": waiting("CrashLoopBackOff"), "lastState": exit(1, "Error"),
            }],
            "containerStatuses": [{"name": "main", "state": waiting("PodInitializing")}],
        }));
        assert_eq!((&*pod.current_run().unwrap().container, pod.runs.len()), ("fetch", 1));
        assert_eq!((pod.replica.attempt, &*pod.replica.reason), (5, "CrashLoopBackOff"));
        assert_eq!(pod.replica.containers, ["main", "proxy"]);
    }
}
