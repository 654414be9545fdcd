//! What the scheduler, the kubelet and other people do to the simulated pods, and how little of it
//! a pod's status shows.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use slipway_reconcile::View;

use super::world::World;
use crate::observe::{
    ContainerState, Deletion, Disruption, Exit, Kill, KillCause, PodPhase, PodView,
};

#[derive(Default)]
pub struct Kubelets {
    pub release: Release,
    pub reports: Reports,
    /// The latest Event of a kill, by the pod's UID.
    pub kills: BTreeMap<String, Kill>,
    /// Why the kubelet is killing a pod of its own accord, by the pod's UID.
    killing: BTreeMap<String, Killing>,
    /// The UIDs of the pods whose sandbox is down.
    torn_down: BTreeSet<String>,
    /// The pods whose program exited 0 before anyone told it to stop, with their attempts.
    pub truly_succeeded: BTreeSet<(String, u32)>,
    /// The attempts in which some pod has been stopped or lost, or has failed.
    pub broken_runs: BTreeSet<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Release {
    /// The kubelet's last delete keeps the time of the request.
    V1_30,
    /// It moves that time to the present.
    V1_33,
    /// Status also says which generation the kubelet had seen.
    #[default]
    V1_34,
}

/// A kubelet reports a container's exit, and then the pod's end.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reports {
    #[default]
    Both,
    /// A busy one sends them as one.
    Merged,
    /// The second waits for [`World::terminate`].
    Apart,
    /// One that evicts the pod removes the container before it has reported the exit.
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Killing {
    /// Preemption, node pressure or shutdown.
    ForNode,
    StorageLimit,
    /// It stops the whole pod, since no other container runs.
    Probe,
    /// It kills only the container.
    ProbeBesideSidecar,
    SandboxDied,
}

impl World {
    pub fn pod(&mut self, name: &str) -> &mut PodView {
        self.pods.get_mut(name).unwrap_or_else(|| panic!("there is no pod {name}"))
    }

    pub fn is_up(&self, name: &str) -> bool {
        matches!(self.pods[name].containers[0].state, ContainerState::Running { .. })
    }

    pub fn has_kubelet(&self, name: &str) -> bool {
        self.pods[name].node.as_ref().is_none_or(|node| self.nodes.is_up(node))
    }

    pub fn is_told_to_stop(&self, name: &str) -> bool {
        let pod = &self.pods[name];
        pod.meta.deleting || pod.halted || self.kubelets.killing.contains_key(&pod.meta.uid)
    }

    /// Writes a new version of the pod, which the watch then delivers.
    fn write(&mut self, name: &str, change: impl FnOnce(&mut PodView)) {
        let previous = self.pods[name].clone();
        let is_sandbox_up = !self.kubelets.torn_down.contains(&previous.meta.uid);
        let pod = self.pod(name);
        change(pod);
        reread(pod, is_sandbox_up);
        pod.inherit(&previous);
        self.collect_garbage();
    }

    /// The process restarts, and knows of each pod only what a list shows.
    pub fn restart_reconciler(&mut self) {
        self.memory = Default::default();
        for pod in self.pods.values_mut() {
            reread(pod, !self.kubelets.torn_down.contains(&pod.meta.uid));
        }
    }

    fn report(&mut self, name: &str, change: impl FnOnce(&mut PodView)) {
        let says_generation = self.kubelets.release == Release::V1_34;
        self.write(name, |pod| {
            change(pod);
            pod.deletion
                .iter_mut()
                .for_each(|it| it.known_to_kubelet = says_generation.then_some(true));
        });
    }

    /// Starts the main container, or restarts it in place, if the kubelet would.
    pub fn start(&mut self, name: &str) {
        let (now, node, pod) = (self.now, self.nodes.choose(name), &self.pods[name]);
        let is_done = pod.containers[0].exit().is_some_and(|exit| !restarts(pod, exit.code));
        if self.is_up(name)
            || is_done
            || pod.is_terminal()
            || pod.gated
            || self.is_told_to_stop(name)
        {
            return;
        }
        self.pod(name).node.get_or_insert(node);
        if !self.has_kubelet(name) {
            return;
        }
        self.kubelets.torn_down.remove(&self.pods[name].meta.uid);
        self.report(name, |pod| {
            (pod.phase, pod.ready, pod.sandbox_down_since) = (PodPhase::Running, true, None);
            let main = &mut pod.containers[0];
            let before =
                std::mem::replace(&mut main.state, ContainerState::Running { since: Some(now) });
            if let ContainerState::Ended(exit) = before {
                (main.restarts, main.last_exit) = (main.restarts + 1, Some(exit));
            }
        });
    }

    /// Starts every pod, and those that the job then makes.
    pub fn start_all(&mut self) {
        for _ in 0..3 {
            self.settle();
            self.pods.clone().keys().for_each(|name| self.start(name));
        }
        self.settle();
    }

    /// The running program exits. A second passes, as Kubernetes tells times apart no finer.
    pub fn exit(&mut self, name: &str, code: i32) {
        if !self.is_up(name) || !self.has_kubelet(name) {
            return;
        }
        let (is_stopping, pod) = (self.is_told_to_stop(name), &self.pods[name]);
        let (uid, attempt, will_restart) =
            (pod.meta.uid.clone(), pod.attempt.unwrap(), restarts(pod, code));
        if code == 0 && !will_restart && !is_stopping {
            self.kubelets.truly_succeeded.insert((name.to_owned(), attempt));
        } else {
            self.kubelets.broken_runs.insert(attempt);
        }
        // Any other stop takes the sandbox down before it reports.
        let killing = self.kubelets.killing.get(&uid).copied();
        let is_probe = killing == Some(Killing::ProbeBesideSidecar);
        if (is_stopping && !is_probe) || (!will_restart && self.kubelets.reports == Reports::Merged)
        {
            self.kubelets.torn_down.insert(uid);
            self.pod(name).sandbox_down_since = Some(self.now);
        }
        let is_evicted = matches!(killing, Some(Killing::ForNode | Killing::StorageLimit));
        if is_evicted && self.kubelets.reports == Reports::Removed {
            self.remove_container(name);
        } else {
            self.end_container(name, code, if code == 0 { "Completed" } else { "Error" });
        }
        if self.kubelets.reports != Reports::Apart {
            self.finish(name);
        }
        self.pass_time(1);
    }

    fn end_container(&mut self, name: &str, code: i32, reason: &str) {
        let ContainerState::Running { since } = self.pods[name].containers[0].state else { return };
        let (reason, finished_at) = (reason.to_owned(), Some(self.now));
        let exit = Exit { code, reason, started_at: since, finished_at, ..Exit::default() };
        self.report(name, |pod| {
            (pod.containers[0].state, pod.ready) = (ContainerState::Ended(Box::new(exit)), false)
        });
    }

    fn remove_container(&mut self, name: &str) {
        let reason = "ContainerStatusUnknown".to_owned();
        let exit = Box::new(Exit { code: 137, reason, ..Exit::default() });
        let pod = self.pod(name);
        let main = &mut pod.containers[0];
        if main.last_exit.is_none() {
            main.last_exit = Some(exit.clone());
            main.restarts += u32::from(!pod.meta.deleting);
        }
        (main.state, pod.ready) = (ContainerState::Ended(exit), false);
    }

    /// Reports the pod's end, if nothing in it will run again.
    fn finish(&mut self, name: &str) {
        let Some(pod) = self.pods.get(name) else { return };
        let code = pod.containers[0].exit().map(|exit| exit.code);
        let is_over = self.is_told_to_stop(name) || code.is_some_and(|code| !restarts(pod, code));
        if self.is_up(name) || pod.is_terminal() || !is_over {
            return;
        }
        let killing = self.kubelets.killing.get(&pod.meta.uid).copied();
        self.kubelets.torn_down.insert(pod.meta.uid.clone());
        self.report(name, |pod| {
            pod.phase =
                if code == Some(0) && !pod.halted { PodPhase::Succeeded } else { PodPhase::Failed };
            if killing == Some(Killing::ForNode) {
                pod.disruption = Some(Disruption {
                    reason: "TerminationByKubelet".into(),
                    message: String::new(),
                });
            }
            // The reason goes with the phase Failed, which an exit code of 0 overrules.
            (pod.reason, pod.message) = match killing {
                _ if pod.halted => ("DeadlineExceeded".into(), String::new()),
                _ if code == Some(0) => Default::default(),
                Some(Killing::ForNode) => ("Evicted".into(), "The node was low on memory.".into()),
                Some(Killing::StorageLimit) => ("Evicted".into(), "It passed its limit.".into()),
                _ => Default::default(),
            };
        });
    }

    /// The kubelet signals the program. Only an Event shows that, until the pod has stopped.
    pub fn kill(&mut self, name: &str, why: Killing) {
        let is_for_good = matches!(why, Killing::ForNode | Killing::StorageLimit)
            || !self.pods[name].restarts_on_failure;
        if !self.is_up(name)
            || !self.has_kubelet(name)
            || self.is_told_to_stop(name)
            || !is_for_good
        {
            return;
        }
        self.pod(name).containers[0].is_probed |=
            matches!(why, Killing::Probe | Killing::ProbeBesideSidecar);
        if why == Killing::SandboxDied {
            self.pod(name).sandbox_down_since = Some(self.now);
        }
        self.kubelets.killing.insert(self.pods[name].meta.uid.clone(), why);
        self.signal(
            name,
            match why {
                Killing::ForNode | Killing::SandboxDied | Killing::Probe => KillCause::Stop,
                Killing::StorageLimit => KillCause::Limit,
                Killing::ProbeBesideSidecar => KillCause::Probe,
            },
        );
    }

    fn signal(&mut self, name: &str, cause: KillCause) {
        let (pod, kill) = (&self.pods[name], Kill { at: self.now, cause, message: String::new() });
        self.kubelets.broken_runs.extend(pod.attempt);
        self.kubelets.kills.entry(pod.meta.uid.clone()).or_insert(kill);
    }

    pub fn hear_of_deletion(&mut self, name: &str) {
        if self.pods[name].meta.deleting && self.is_up(name) && self.has_kubelet(name) {
            self.signal(name, KillCause::Stop);
        }
    }

    /// After a reboot, the kubelet remembers nothing and the runtime makes up an exit.
    pub fn lose_container(&mut self, name: &str) {
        self.kubelets.killing.remove(&self.pods[name].meta.uid);
        self.end_container(name, 255, "Unknown");
        self.finish(name);
    }

    pub fn delete_pod(&mut self, name: &str, grace_seconds: i64) {
        let (now, known_to_kubelet) =
            (self.now, (self.kubelets.release == Release::V1_34).then_some(false));
        let pod = self.pod(name);
        pod.meta.deleting = true;
        let (at_once, attempt) = (pod.is_terminal() || pod.node.is_none(), pod.attempt);
        if !pod.is_terminal() {
            self.kubelets.broken_runs.extend(attempt);
        }
        self.hear_of_deletion(name);
        let grace = SignedDuration::from_secs(if at_once { 0 } else { grace_seconds });
        if self.pods[name].deletion.is_none() {
            let deletion =
                Deletion { deadline: now + grace, grace, requested_at: None, known_to_kubelet };
            self.write(name, |pod| pod.deletion = Some(deletion));
        } else if grace_seconds == 0 {
            self.end_grace(name);
        }
    }

    fn end_grace(&mut self, name: &str) {
        let (now, keeps_time) = (self.now, self.kubelets.release == Release::V1_30);
        self.write(name, |pod| {
            if let Some(deletion) = pod.deletion.as_mut().filter(|it| !it.grace.is_zero()) {
                deletion.deadline =
                    if keeps_time { deletion.deadline - deletion.grace } else { now };
                deletion.grace = SignedDuration::ZERO;
            }
        });
    }

    pub fn evict(&mut self, name: &str) {
        self.announce_eviction(name);
        self.delete_pod(name, 30);
    }

    /// The first of an eviction's two writes. The second may come later, or never.
    pub fn announce_eviction(&mut self, name: &str) {
        let mark = Disruption { reason: "EvictionByEvictionAPI".into(), message: String::new() };
        self.pod(name).disruption.get_or_insert(mark);
    }

    /// The kubelet refuses a pod that it has not started.
    pub fn reject(&mut self, name: &str) {
        let (node, pod) = (self.nodes.choose(name), &self.pods[name]);
        if pod.phase == PodPhase::Pending && pod.node.is_none() && !pod.gated && !pod.meta.deleting
        {
            self.kubelets.broken_runs.extend(pod.attempt);
            self.report(name, |pod| {
                (pod.node, pod.phase) = (Some(node), PodPhase::Failed);
                (pod.reason, pod.message) = ("OutOfcpu".into(), "Pod was rejected".into());
            });
        }
    }

    /// The kubelet takes its next step in stopping a pod. A program that it has signalled exits
    /// with `code`.
    pub fn terminate(&mut self, name: &str, code: i32) {
        if !self.has_kubelet(name) {
            return;
        }
        if !self.is_up(name) {
            self.finish(name);
        } else if self.is_told_to_stop(name) {
            self.exit(name, code);
        }
        if self.pods.get(name).is_some_and(PodView::is_terminal) {
            self.end_grace(name);
        }
    }

    pub fn terminate_all(&mut self) {
        self.pods.clone().keys().for_each(|name| self.terminate(name, 143));
    }
}

fn restarts(pod: &PodView, code: i32) -> bool {
    if code == 0 { pod.restarts_on_success } else { pod.restarts_on_failure }
}

/// Leaves only what this version of the pod shows by itself.
fn reread(pod: &mut PodView, is_sandbox_up: bool) {
    let main = &mut pod.containers[0];
    (main.ended_alone, main.ended_undeleted, main.lost_sandbox) = (false, false, false);
    if let Some(deletion) = &mut pod.deletion {
        deletion.requested_at =
            Some(deletion.deadline - deletion.grace).filter(|_| !deletion.grace.is_zero());
    }
    pod.note_exits(is_sandbox_up);
}
