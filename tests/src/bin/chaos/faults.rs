//! What can go wrong. Each fault heals by itself.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use slipway_tests::{Signal, Store};
use tokio::time::sleep;

use crate::evidence::{UID, has_ended, pod_path, text};
use crate::relay::Flow;
use crate::rig::{Backend, Rig, SERVICES};
use crate::witness::Witness;

#[derive(Clone, Copy, Debug)]
enum Harm {
    Kill(usize),
    Terminate(usize),
    Pause(usize),
    Cut(Backend),
    Stall(Backend),
    Restart(Store),
    /// The new one has no history, so the watches that were behind expire.
    RestartApiServer,
    WipeJetStream,
    /// Old internal messages come again, out of order, with one that cannot be read.
    Replay,
    DeletePod,
    EvictPod,
    DeleteJob(&'static str),
    SuspendJob,
}

pub struct Fault {
    at: Duration,
    lasts: Duration,
    harm: Harm,
    /// Chooses among the pods or jobs that are there at the time.
    pick: usize,
}

pub fn schedule(random: &mut Rng, count: u64, span: Duration) -> Vec<Fault> {
    let fault = |_| {
        let service = random.usize(..SERVICES.len());
        let backend = [Backend::Nats, Backend::Postgres, Backend::ApiServer][random.usize(..3)];
        let harm = match random.u8(..60) {
            0..11 => Harm::Kill(service),
            11..13 => Harm::Terminate(service),
            13..22 => Harm::Pause(service),
            22..27 => Harm::Cut(backend),
            27..31 => Harm::Stall(backend),
            31..33 => Harm::Restart(Store::Nats),
            33..35 => Harm::Restart(Store::Postgres),
            35..36 => Harm::RestartApiServer,
            36..38 => Harm::WipeJetStream,
            38..42 => Harm::Replay,
            42..48 => Harm::DeletePod,
            48..52 => Harm::EvictPod,
            52..57 => Harm::DeleteJob(["Background", "Foreground", "Orphan"][random.usize(..3)]),
            _ => Harm::SuspendJob,
        };
        let longest = if matches!(harm, Harm::Pause(_)) { 8000 } else { 4000 };
        let lasts = Duration::from_millis(random.u64(100..longest));
        Fault { at: span.mul_f64(random.f64()), lasts, harm, pick: random.usize(..) }
    };
    (0..count).map(fault).collect()
}

impl Fault {
    pub async fn strike(self, rig: &Rig, witness: &Witness) {
        sleep(self.at).await;
        let began = jiff::Timestamp::now();
        if self.inflict(rig, witness).await.is_some() {
            let line = format!("{began:.3} to {:.3}: {:?}", jiff::Timestamp::now(), self.harm);
            witness.record().edit(|all| all.faults.push(line));
        }
    }

    /// `None` if there was nothing to harm.
    async fn inflict(&self, rig: &Rig, witness: &Witness) -> Option<()> {
        match self.harm {
            Harm::Kill(service) => self.restart(rig, witness, service, Signal::KILL).await,
            Harm::Terminate(service) => self.restart(rig, witness, service, Signal::TERM).await,
            Harm::Pause(service) => {
                let process = rig.services[service].lock().await;
                process.signal(Signal::STOP);
                sleep(self.lasts).await;
                process.signal(Signal::CONT);
            }
            Harm::Cut(backend) => self.hinder(rig, backend, Flow::Cut).await,
            Harm::Stall(backend) => self.hinder(rig, backend, Flow::Stalled).await,
            Harm::Restart(store) => {
                let backend = if store == Store::Nats { Backend::Nats } else { Backend::Postgres };
                let _turn = rig.relay(backend).lock().await;
                rig.cluster.lock().await.sandbox.stop_store(store).await;
                sleep(self.lasts).await;
                rig.cluster.lock().await.sandbox.start_store(store).await.expect("it starts again");
            }
            Harm::RestartApiServer => {
                let _turn = rig.relay(Backend::ApiServer).lock().await;
                let mut process = rig.api_server.lock().await;
                process.stop(Signal::KILL).await;
                let started = rig.cluster.lock().await.sandbox.api_server(rig.api_port);
                *process = started.expect("it starts again");
                rig.api_server_is_ready().await;
            }
            Harm::WipeJetStream => {
                let _turn = rig.relay(Backend::Nats).lock().await;
                rig.cluster.lock().await.sandbox.wipe_jetstream().await.expect("it starts again");
            }
            Harm::Replay => witness.replay(&mut Rng::with_seed(self.pick as u64)).await?,
            Harm::DeletePod | Harm::EvictPod => self.take_pod(rig).await?,
            Harm::DeleteJob(policy) => {
                let path = self.choose_job(witness, true)?;
                rig.api.send("DELETE", &path, &json!({"propagationPolicy": policy})).await.ok()?;
            }
            Harm::SuspendJob => {
                let path = self.choose_job(witness, false)?;
                let suspend =
                    |to| json!({"metadata": {"annotations": {"slipway.dev/suspend": to}}});
                rig.api.send("PATCH", &path, &suspend("true")).await.ok()?;
                sleep(self.lasts).await;
                let _ = rig.api.send("PATCH", &path, &suspend("false")).await;
            }
        }
        Some(())
    }

    async fn restart(&self, rig: &Rig, witness: &Witness, service: usize, signal: Signal) {
        let mut process = rig.services[service].lock().await;
        witness.note_if_crashed(&process);
        process.stop(signal).await;
        sleep(self.lasts).await;
        *process = rig.serve(service).await;
    }

    async fn hinder(&self, rig: &Rig, backend: Backend, flow: Flow) {
        let relay = rig.relay(backend).lock().await;
        relay.set(flow);
        sleep(self.lasts).await;
        relay.set(Flow::Open);
    }

    /// One in three is a pod that has already ended, whose outcome may not be on record yet.
    async fn take_pod(&self, rig: &Rig) -> Option<()> {
        let pods = rig.api.get("/api/v1/pods").await.ok()?;
        let is_held = |pod: &&Value| pod["metadata"]["finalizers"].is_array();
        let mut pods: Vec<_> = pods["items"].as_array()?.iter().filter(is_held).collect();
        if self.pick.is_multiple_of(3) && pods.iter().any(|pod| has_ended(pod)) {
            pods.retain(|pod| has_ended(pod));
        }
        let pod = pods.get(self.pick.checked_rem(pods.len())?)?;
        let (path, options) = (pod_path(pod), json!({"preconditions": {"uid": text(pod, UID)}}));
        let sent = if matches!(self.harm, Harm::DeletePod) {
            rig.api.send("DELETE", &path, &options).await
        } else {
            let eviction = json!({
                "apiVersion": "policy/v1", "kind": "Eviction",
                "metadata": {"name": pod["metadata"]["name"]}, "deleteOptions": options,
            });
            rig.api.send("POST", &format!("{path}/eviction"), &eviction).await
        };
        sent.ok().map(drop)
    }

    /// The path of a job that has not ended.
    fn choose_job(&self, witness: &Witness, to_delete: bool) -> Option<String> {
        witness.record().edit(|all| {
            let is_open = |uid: &String| {
                let latest = all.jobs.get(uid).and_then(|changes| changes.last());
                latest.is_some_and(|job| job.object["status"]["completionTime"].is_null())
            };
            let open = all.submitted.iter_mut().filter(|(uid, job)| !job.deleted && is_open(uid));
            let mut open: Vec<_> = open.map(|(_, job)| job).collect();
            let job = open.swap_remove(self.pick.checked_rem(open.len())?);
            job.deleted = to_delete;
            Some(job.path.clone())
        })
    }
}
