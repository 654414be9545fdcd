//! The files under `/etc/mpi`, from the job's ConfigMap.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{KUBECTL_DIR, Mpi, WORKER, worker_names};
use crate::extra::{Extra, ExtraKind, JobState};
use crate::job::{Job, Role};

fn config_map_name(job: &Job) -> String {
    format!("{}-config", job.name)
}

impl Mpi {
    pub(super) fn config_volume(&self, job: &Job, is_launcher: bool) -> Value {
        let file = |name: &str, mode: u32| json!({"key": name, "path": name, "mode": mode});
        let mut files = vec![file("kubexec.sh", 0o555)];
        if is_launcher {
            files.push(file("hostfile", 0o444));
            files.extend((!self.kubedl).then(|| file("discover_hosts.sh", 0o555)));
        }
        let source = json!({"name": config_map_name(job), "items": files});
        json!({"name": self.volumes().0, "configMap": source})
    }

    pub(super) fn config_map(&self, job: &Job, launcher: &Role, state: &JobState) -> Extra {
        let first = self.launcher_is_worker(launcher).then(|| job.pod_name(launcher.replica(0)));
        let workers = worker_names(job);
        let hostfile = self.distribution.hostfile(first.iter().chain(&workers), self.slots);
        let mut data = json!({"hostfile": hostfile, "kubexec.sh": self.agent_script(job)});
        if !self.kubedl {
            let running: HashSet<&str> = state.running.iter().copied().collect();
            let running = workers.iter().filter(|worker| running.contains(worker.as_str()));
            let echo = |host: &String| format!("echo {host}:{}\n", self.slots);
            let lines: String = first.iter().chain(running).map(echo).collect();
            data["discover_hosts.sh"] = json!(format!("#!/bin/sh\n{lines}"));
        }
        let body = json!({"metadata": {"labels": {"app": job.name}}, "data": data});
        job.owned(ExtraKind::CONFIG_MAP, &config_map_name(job), body)
    }

    /// A replacement for ssh: the first argument names a pod, and the rest is the command.
    fn agent_script(&self, job: &Job) -> String {
        let workers = job.role(WORKER).map(|role| role.main_container.as_str());
        let container = self.exec_container.as_deref().or(workers).unwrap_or_default();
        let container = container.replace('\'', r"'\''");
        format!(
            "#!/bin/sh\n\
             while [ \"${{1#-}}\" != \"$1\" ]; do shift; done # options meant for ssh\n\
             pod=$1\n\
             shift\n\
             exec {KUBECTL_DIR}/kubectl exec \"$pod\" --container '{container}' -- /bin/sh -c \"$*\"\n"
        )
    }
}
