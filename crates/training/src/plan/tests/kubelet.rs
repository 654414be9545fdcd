//! What the scheduler, the kubelet and other people do to the simulated pods.

use jiff::SignedDuration;

use super::world::World;
use crate::observe::{ContainerState, Deletion, Disruption, Exit, PodPhase, PodView};

impl World {
    pub fn pod(&mut self, name: &str) -> &mut PodView {
        self.pods.get_mut(name).unwrap_or_else(|| panic!("there is no pod {name}"))
    }

    pub fn is_up(&self, name: &str) -> bool {
        matches!(self.pods[name].containers[0].state, ContainerState::Running { .. })
    }

    /// Starts the main container, or restarts it in place, if the kubelet would.
    pub fn start(&mut self, name: &str) {
        let (now, is_up) = (self.now, self.is_up(name));
        let pod = self.pod(name);
        if is_up || pod.is_terminal() || pod.meta.deleting || pod.gated || pod.halted {
            return;
        }
        (pod.node, pod.phase, pod.ready) = (Some("node".into()), PodPhase::Running, true);
        let main = &mut pod.containers[0];
        let before =
            std::mem::replace(&mut main.state, ContainerState::Running { since: Some(now) });
        if let ContainerState::Ended(exit) = before {
            (main.restarts, main.last_exit) = (main.restarts + 1, Some(exit));
        }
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
        let now = self.now;
        let pod = self.pod(name);
        let ContainerState::Running { since } = pod.containers[0].state else { return };
        let reason = if code == 0 { "Completed" } else { "Error" }.to_owned();
        let exit =
            Exit { code, reason, started_at: since, finished_at: Some(now), ..Exit::default() };
        (pod.containers[0].state, pod.ready) = (ContainerState::Ended(Box::new(exit)), false);
        let restarts = if code == 0 { pod.restarts_on_success } else { pod.restarts_on_failure };
        let is_stopping = pod.meta.deleting || pod.halted;
        if !restarts || is_stopping {
            pod.phase = if code == 0 { PodPhase::Succeeded } else { PodPhase::Failed };
        }
        if code == 0 && !restarts && !is_stopping {
            self.truly_succeeded.insert(name.to_owned());
        }
        self.pass_time(1);
    }

    pub fn delete_pod(&mut self, name: &str, grace_seconds: i64) {
        let now = self.now;
        let pod = self.pod(name);
        let at_once = pod.is_terminal() || pod.node.is_none();
        let grace = SignedDuration::from_secs(if at_once { 0 } else { grace_seconds });
        if pod.deletion.is_none() || grace_seconds == 0 {
            pod.deletion =
                Some(Deletion { deadline: now + grace, grace, known_to_kubelet: Some(false) });
        }
        pod.meta.deleting = true;
        self.collect_garbage();
    }

    pub fn evict(&mut self, name: &str) {
        self.announce_eviction(name);
        self.delete_pod(name, 30);
    }

    /// The first of an eviction's two writes. The second may come later, or never.
    pub fn announce_eviction(&mut self, name: &str) {
        let (at, reason) = (self.now, "EvictionByEvictionAPI".to_owned());
        self.pod(name).disruption.get_or_insert(Disruption { at, reason, message: String::new() });
    }

    /// The kubelet refuses a pod that it has not started.
    pub fn reject(&mut self, name: &str) {
        let pod = self.pod(name);
        if pod.phase == PodPhase::Pending && !pod.gated && !pod.meta.deleting {
            (pod.node, pod.phase) = (Some("node".into()), PodPhase::Failed);
            pod.reason = "UnexpectedAdmissionError".into();
        }
    }

    /// The kubelet stops a pod that was deleted or halted. The program exits with `code`.
    pub fn terminate(&mut self, name: &str, code: i32) {
        let pod = self.pod(name);
        let was_deleted = pod.deletion.is_some_and(|deletion| !deletion.grace.is_zero());
        if !was_deleted && (!pod.halted || pod.is_terminal()) {
            return;
        }
        self.exit(name, code);
        let now = self.now;
        let pod = self.pod(name);
        if !pod.is_terminal() || pod.halted {
            pod.phase = PodPhase::Failed;
        }
        if was_deleted {
            // Its last delete moves the deletion timestamp to the present.
            let grace = SignedDuration::ZERO;
            pod.deletion = Some(Deletion { deadline: now, grace, known_to_kubelet: Some(true) });
        } else {
            pod.reason = "DeadlineExceeded".into();
        }
        self.collect_garbage();
    }

    pub fn terminate_all(&mut self) {
        self.pods.clone().keys().for_each(|name| self.terminate(name, 143));
    }
}
