//! Mars: schedulers, web services, and workers that are told their own CPU and memory.

use serde_json::{Map, Value, json};
use slipway_resources::demand;
use slipway_resources::quantity::Quantity;
use slipway_resources::status::JobStatus;

use super::{Adapter, OnFailure, PodContext, Profile, Purpose, RoleProfile, WORKER};
use crate::extra::{Extra, ExtraKind, JobState, ingress};
use crate::job::{Job, Replica, Role};
use crate::options::Options;
use crate::pod::Pod;
use crate::policy::RestartPolicy::{Always, ExitCode, Never};
use crate::progress::Progress;
use crate::read::{Field, JobReader};

const SCHEDULER: &str = "Scheduler";
const WEB_SERVICE: &str = "WebService";

pub(super) static KUBEDL: Profile = Profile {
    roles: &[
        RoleProfile::new(SCHEDULER, Never),
        RoleProfile::new(WEB_SERVICE, Always).purpose(Purpose::Serves).after(SCHEDULER),
        RoleProfile::new(WORKER, ExitCode).purpose(Purpose::Serves).after(SCHEDULER),
    ],
    owned_kinds: &[ExtraKind::INGRESS],
    ..Profile::kubedl("mars", "mars-port", 11111)
};

#[derive(Debug)]
struct Mars {
    web_host: Option<String>,
    tuning: MemoryTuning,
}

#[derive(Debug)]
struct MemoryTuning {
    plasma_store: String,
    lock_free_file_io: bool,
    spill_dirs: Vec<String>,
    cache_size: Option<Quantity>,
    cache_percent: Option<u32>,
}

pub(super) fn read(reader: &mut JobReader) -> Box<dyn Adapter> {
    reader.require_role(SCHEDULER);
    let policy = reader.spec.get("workerMemoryTuningPolicy");
    let tuning = MemoryTuning {
        plasma_store: policy.get("plasmaStore").text().unwrap_or("/dev/shm").to_owned(),
        lock_free_file_io: policy.get("lockFreeFileIO").flag().unwrap_or(true),
        spill_dirs: policy.get("spillDirs").items().filter_map(|dir| Field::string(&dir)).collect(),
        cache_size: Quantity::from_json(policy.get("workerCacheSize").value).ok(),
        cache_percent: policy.get("workerCachePercentage").count(&mut reader.problems),
    };
    Box::new(Mars { web_host: reader.spec.get("webHost").string(), tuning })
}

/// The main container's request, or else its limit, in whole cores or bytes.
fn request_or_limit(role: &Role, resource: &str) -> i64 {
    let given = |bound: &str| Quantity::from_json(&role.main()["resources"][bound][resource]).ok();
    given("requests").or_else(|| given("limits")).map_or(0, |amount| amount.ceil())
}

fn cluster_detail(context: PodContext) -> Value {
    let role = context.replica.role;
    let listed = context.job.roles.iter().filter(|role| role.name != WORKER);
    let cluster = Map::from_iter(listed.map(|it| (it.lower_name.clone(), context.addresses(it))));
    let mut task = context.task();
    if role.name == WORKER {
        let requests = demand::of_pod(role.pod_spec()).requests;
        let amount = |resource: &str| requests.get(resource).map_or(0, |q| q.ceil());
        task["resources"] = json!({"cpu_procs": amount("cpu"), "phy_mem": amount("memory")});
    }
    json!({"cluster": cluster, "task": task})
}

impl MemoryTuning {
    /// Adds the volumes, and returns the variables that name them.
    fn apply(&self, pod: &mut Pod, memory: i64) -> Vec<(&'static str, String)> {
        let mut variables = vec![
            ("MARS_PLASMA_DIRS", self.plasma_store.clone()),
            ("MARS_LOCK_FREE_FILEIO", u8::from(self.lock_free_file_io).to_string()),
        ];
        for (position, directory) in self.spill_dirs.iter().enumerate() {
            let name = format!("mars-empty-dir-{position}");
            pod.volume(json!({"name": name, "emptyDir": {}}));
            pod.main().mount(&name, directory);
        }
        if !self.spill_dirs.is_empty() {
            // Mars splits it as it would `PATH`, and reads KubeDL's commas as part of one name.
            variables.push(("MARS_SPILL_DIRS", self.spill_dirs.join(":")));
        }
        let share =
            self.cache_percent.map(|percent| memory.saturating_mul(percent.min(100).into()) / 100);
        if let Some(bytes) = self.cache_size.map(|size| size.ceil()).or(share) {
            let source = json!({"medium": "Memory", "sizeLimit": bytes.to_string()});
            pod.volume(json!({"name": "mars-shared-cache", "emptyDir": source}));
            pod.main().mount("mars-shared-cache", &self.plasma_store);
            variables.push(("MARS_CACHE_MEM_SIZE", bytes.to_string()));
        }
        variables
    }
}

impl Mars {
    /// Each web service's name, port and path under the web host.
    fn routes(&self, job: &Job) -> Vec<(String, u16, String)> {
        let role = job.role(WEB_SERVICE).filter(|_| self.web_host.is_some());
        let route = |replica| {
            let name = job.pod_name(replica);
            let path = format!("/mars/{}/{name}", job.namespace);
            (name, replica.role.port, path)
        };
        role.into_iter().flat_map(Role::replicas).map(route).collect()
    }
}

impl Adapter for Mars {
    fn configure(&self, pod: &mut Pod, context: PodContext) {
        let role = context.replica.role;
        let memory = request_or_limit(role, "memory");
        let mut variables = vec![
            ("MARS_CPU_TOTAL", request_or_limit(role, "cpu").to_string()),
            ("MARS_MEMORY_TOTAL", memory.to_string()),
            ("MARS_CPU_USE_PROCESS_STAT", "1".to_owned()),
            ("MARS_MEM_USE_CGROUP_STAT", "1".to_owned()),
            ("MARS_BIND_PORT", context.job.own_port(context.replica).to_string()),
            ("MARS_K8S_GROUP_LABELS", context.job.kind.labels().job_name.to_owned()),
            ("MARS_CLUSTER_DETAIL", cluster_detail(context).to_string()),
        ];
        if role.name == WORKER {
            variables.extend(self.tuning.apply(pod, memory));
        }
        let mut main = pod.main();
        for (name, value) in variables {
            main.unset_env(name);
            main.env(name, value);
        }
        for (name, field) in [
            ("MARS_CONTAINER_IP", "status.podIP"),
            ("MARS_K8S_POD_NAME", "metadata.name"),
            ("MARS_K8S_POD_NAMESPACE", "metadata.namespace"),
        ] {
            main.unset_env(name);
            main.env_from_field(name, field);
        }
    }

    fn is_leader(&self, _: &Job, _: Replica) -> bool {
        false
    }

    fn is_running(&self, progress: &Progress) -> bool {
        progress.leading(&[WORKER]).active > 0
    }

    fn has_succeeded(&self, progress: &Progress) -> bool {
        progress.of(SCHEDULER).all_succeeded()
    }

    fn on_failure(&self, role: &Role) -> OnFailure {
        if role.name == SCHEDULER { OnFailure::Fail } else { OnFailure::RetryOrContinue }
    }

    fn extras(&self, job: &Job, _: &JobState, _: &Options) -> Vec<Extra> {
        let expose = |(name, port, path): (String, u16, String)| {
            let rewrite = json!({"nginx.ingress.kubernetes.io/rewrite-target": "/$1"});
            let paths = [format!("{path}/(.*)"), path];
            let host = self.web_host.as_deref();
            let body = ingress(host, (&paths, "ImplementationSpecific"), (&name, port), rewrite);
            job.owned(ExtraKind::INGRESS, &name, body)
        };
        self.routes(job).into_iter().map(expose).collect()
    }

    fn describe(&self, job: &Job, status: &mut JobStatus) {
        // Enough to find the service by, while status stays small.
        const MAX_LISTED: usize = 50;
        let host = self.web_host.as_deref().unwrap_or_default();
        let routes = self.routes(job).into_iter().take(MAX_LISTED);
        status.web_service_addresses = routes.map(|(.., path)| format!("{host}{path}")).collect();
    }
}
