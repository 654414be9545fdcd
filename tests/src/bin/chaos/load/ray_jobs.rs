//! RayJobs. Each has a fault of its own during its first run, which random faults would seldom hit.

use std::time::Duration;

use fastrand::Rng;
use kube::Api;
use serde_json::{Value, json};
use slipway_tests::ray::{EntrypointRun, entrypoint, job_manifest};
use tokio::time::{sleep, timeout};

use crate::clock::Clock;
use crate::evidence::{OWNER, Script, Work, is_ray_submitter, ray_role, text};
use crate::faults::{delete, pods};
use crate::observer::{Observer, TICK};
use crate::stand_in::evict;
use crate::system::System;

/// It crashes once and then succeeds, so the checker's self-test can always use it.
pub const FIRST: &str = "rayjob0";
const MODES: [&str; 3] = ["K8sJobMode", "HTTPMode", "SidecarMode"];
const RUN_TIME: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
enum Mishap {
    DeleteSubmitter,
    /// Ray starts again at the same address, and has forgotten the job.
    RebootHead,
    DeleteHead,
    EvictWorker,
    Suspend,
    DeleteJob,
}

pub struct RayJobSpec {
    at: Duration,
    name: String,
    mode: &'static str,
    script: Script,
    mishap: Mishap,
}

pub fn generate(random: &mut Rng, count: usize, span: Duration) -> Vec<RayJobSpec> {
    use Mishap::*;
    let workload = |number: usize| {
        let mishap =
            [DeleteSubmitter, RebootHead, DeleteHead, EvictWorker, Suspend, DeleteJob][number % 6];
        let mode = match mishap {
            DeleteSubmitter => MODES[0],
            // A head with a sidecar is never restarted in place.
            RebootHead => MODES[random.usize(..2)],
            _ => MODES[number % 3],
        };
        let script = match number % 5 {
            0 => Script::SucceedsAfter(1),
            4 => Script::FailsAfter(random.u64(..=1)),
            _ => Script::SucceedsAfter(0),
        };
        let at = span.mul_f64(random.f64() * 0.6);
        RayJobSpec { at, name: format!("rayjob{number}"), mode, script, mishap }
    };
    (0..count).map(workload).collect()
}

impl RayJobSpec {
    pub async fn submit(self, system: &System, observer: &Observer, clock: &Clock) {
        clock.sleep_until(self.at).await;
        let crashes = match self.script {
            Script::SucceedsAfter(crashes) => crashes as u32,
            _ => u32::MAX,
        };
        let mut job =
            job_manifest(&self.name, self.mode, &entrypoint(&self.name, RUN_TIME, crashes));
        job["spec"]["backoffLimit"] = json!(self.script.backoff_limit());
        let collection = super::ray::path(system, "rayjobs");
        let work = Work::RayJob(self.script);
        let (uid, path) =
            super::create(system, &observer.evidence_log, &collection, &job, work).await;
        // If it never runs, the checker reports that.
        if let Ok(run) = timeout(START_TIMEOUT, self.first_run(system)).await {
            self.strike(system, observer, &run, &uid, &path).await;
        }
    }

    async fn first_run(&self, system: &System) -> EntrypointRun {
        loop {
            if let Some(run) = system.ray.runs().into_iter().find(|run| run.name == self.name) {
                return run;
            }
            sleep(TICK).await;
        }
    }

    /// Returns `None` if a random fault has taken its target.
    async fn strike(
        &self,
        system: &System,
        observer: &Observer,
        run: &EntrypointRun,
        uid: &str,
        path: &str,
    ) -> Option<()> {
        let in_cluster = |role| {
            let is_its = |pod: &Value| pod["metadata"]["labels"]["ray.io/cluster"] == run.cluster;
            pods(observer, |pod| is_its(pod) && ray_role(pod) == Some(role)).pop()
        };
        match self.mishap {
            Mishap::DeleteSubmitter => {
                let is_its = |pod: &Value| is_ray_submitter(pod) && text(pod, OWNER) == uid;
                delete(system, &*pods(observer, is_its).pop()?).await?;
            }
            Mishap::RebootHead => {
                let api = Api::namespaced(system.api.0.clone(), &system.ray_namespace);
                system.ray.reboot_head(&api, &run.cluster).await;
            }
            Mishap::DeleteHead => delete(system, &*in_cluster("head")?).await?,
            Mishap::EvictWorker => {
                evict(&system.api, &*in_cluster("worker")?).await.then_some(())?
            }
            Mishap::Suspend => {
                let suspend = |to| json!({"spec": {"suspend": to}});
                system.api.send("PATCH", path, &suspend(true)).await.expect("it is accepted");
                sleep(RUN_TIME).await;
                system.api.send("PATCH", path, &suspend(false)).await.expect("it is accepted");
            }
            Mishap::DeleteJob => {
                system.api.send("DELETE", path, &json!({})).await.expect("it is accepted");
                observer
                    .evidence_log
                    .edit(|all| all.submitted.get_mut(uid).map(|job| job.deleted = true))?;
            }
        }
        Some(())
    }
}
