//! The random faults. Each one ends by itself.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_tests::{Signal, Store};
use tokio::time::{sleep, timeout};

use crate::clock::Clock;
use crate::evidence::{
    ContainerRun, Evidence, InjectedFault, Submitted, TimeRange, UID, Work, has_ended, pod_path,
    present, ray_role, text,
};
use crate::load::builds;
use crate::observer::Observer;
use crate::proxy::NetworkFault;
use crate::stand_in::{FakeServer, evict};
use crate::system::{Backend, LEASE, NATS_SERVERS, SERVICES, System, first_replica};

/// A number is a position in [`SERVICES`], unless it says otherwise.
#[derive(Clone, Copy, Debug)]
enum FaultKind {
    Kill(usize),
    Terminate(usize),
    Pause(usize),
    /// A fault on one service's connections to a backend, or on every service's.
    Network(Option<usize>, Backend, NetworkFault),
    /// A replica whose watches are behind takes over from the other, which is told to stop.
    FailOverToStale(usize),
    /// Postgres stalls, and both replicas of `status` die before it answers.
    KillMidWrite,
    /// The server answers 503, and the service that calls it is killed meanwhile.
    ServerUnavailable(FakeServer),
    Restart(Store),
    /// The new API server has an empty watch cache, so watches that were behind expire.
    RestartApiServer,
    WipeJetStream,
    /// The server that leads a stream, if one does.
    KillNatsServer(&'static str),
    StepDown(&'static str, Option<&'static str>),
    /// Old internal messages come again, out of order, with one that cannot be read.
    Replay,
    DrainNode,
    /// The node of a rank that has a peer on another node, or else of a replica that restarts
    /// alone.
    LoseNode {
        of_rank: bool,
    },
    DeletePod,
    EvictPod,
    DeleteRayHead,
    /// While no service reaches the API server, every pod that has ended is deleted.
    DeleteEndedPods,
    DeleteJob(&'static str),
    SuspendJob,
}

pub struct Fault {
    at: Duration,
    duration: Duration,
    kind: FaultKind,
    /// Chooses among the pods or jobs that are there at the time.
    pick: usize,
}

const LAG: Duration = Duration::from_secs(6);
const TARGET_TIMEOUT: Duration = Duration::from_secs(20);
const EVENTS: &str = "SLIPWAY_EVENTS";
const INTERNAL: &str = "SLIPWAY_INTERNAL";

/// A shuffled list with every kind of fault. A run with at least this many faults has each kind.
fn fault_mix(random: &mut Rng) -> Vec<FaultKind> {
    use Backend::{ApiServer, Nats, Postgres};
    use FaultKind::*;
    use NetworkFault::{Cut, Lag, Stall};
    let [training, admission, status, ray] =
        ["training", "admission", "status", "ray"].map(first_replica);
    let mut fault_mix =
        vec![Kill(training), Kill(training + 1), Pause(training), Pause(training + 1)];
    fault_mix.extend([Pause(admission), Pause(admission + 1), Pause(ray), Pause(ray + 1)]);
    for kind in [Kill, Kill, Kill, Kill, Kill, Terminate, Pause, Pause] {
        fault_mix.push(kind(random.usize(admission..SERVICES.len())));
    }
    for backend in [Nats, Postgres, ApiServer] {
        fault_mix.extend([Network(None, backend, Cut), Network(None, backend, Stall)]);
    }
    for (pair, backend) in [(training, ApiServer), (admission, Postgres), (status, Nats)] {
        fault_mix.push(Network(Some(pair + random.usize(..2)), backend, Stall));
    }
    fault_mix.push(Network(None, ApiServer, Lag(random.u64(..), LAG)));
    fault_mix.extend([
        FailOverToStale(training),
        FailOverToStale(training + 1),
        FailOverToStale(admission + random.usize(..2)),
    ]);
    fault_mix.extend([FailOverToStale(ray + random.usize(..2)), KillMidWrite]);
    fault_mix
        .extend([ServerUnavailable(FakeServer::Registry), ServerUnavailable(FakeServer::Endpoint)]);
    fault_mix.extend([
        Restart(Store::Nats),
        Restart(Store::Postgres),
        RestartApiServer,
        WipeJetStream,
    ]);
    fault_mix.extend([KillNatsServer(EVENTS), KillNatsServer(INTERNAL), Replay, Replay]);
    fault_mix.extend([StepDown(EVENTS, None), StepDown(EVENTS, None), StepDown(INTERNAL, None)]);
    fault_mix.extend([StepDown(INTERNAL, Some("status")), DrainNode, DrainNode]);
    fault_mix.extend([true, false].map(|of_rank| LoseNode { of_rank }));
    fault_mix.extend([
        DeletePod,
        DeletePod,
        EvictPod,
        DeleteRayHead,
        DeleteEndedPods,
        SuspendJob,
        SuspendJob,
    ]);
    fault_mix.extend(["Background", "Foreground", "Orphan", "Background"].map(DeleteJob));
    random.shuffle(&mut fault_mix);
    fault_mix
}

pub fn schedule(random: &mut Rng, count: usize, span: Duration) -> Vec<Fault> {
    let kinds = Vec::from_iter(std::iter::repeat_with(|| fault_mix(random)).flatten().take(count));
    let fault = |kind| {
        let millis = match kind {
            // About half of them outlast a Lease.
            FaultKind::Pause(_) | FaultKind::Network(Some(_), ..) => {
                random.u64(4000..LEASE.as_secs() * 1600)
            }
            FaultKind::FailOverToStale(_)
            | FaultKind::KillMidWrite
            | FaultKind::DeleteEndedPods
            | FaultKind::ServerUnavailable(_) => 4000,
            _ => random.u64(100..4000),
        };
        let at = span.mul_f64(0.05 + random.f64() * 0.9);
        Fault { at, duration: Duration::from_millis(millis), kind, pick: random.usize(..) }
    };
    kinds.into_iter().map(fault).collect()
}

impl Fault {
    pub async fn inject(self, system: &System, observer: &Observer, clock: &Clock) {
        clock.sleep_until(self.at).await;
        let since = Timestamp::now();
        if self.apply(system, observer).await.is_some() {
            let delays_requests = match self.kind {
                FaultKind::Pause(service) => SERVICES[service] == "training",
                kind => {
                    matches!(kind, FaultKind::Network(_, Backend::ApiServer, NetworkFault::Stall))
                }
            };
            let kind = format!("{:?}", self.kind);
            let span = TimeRange { since, until: Timestamp::now() };
            observer
                .evidence_log
                .edit(|all| all.faults.push(InjectedFault { kind, span, delays_requests }));
        }
    }

    /// Returns `None` if the fault found no target.
    async fn apply(&self, system: &System, observer: &Observer) -> Option<()> {
        let restart = async |service: usize, signal, downtime| {
            let mut process = system.services[service].lock().await;
            observer.stop(&process, signal).await;
            system.expire_leases(&process).await;
            sleep(downtime).await;
            *process = system.serve(service).await;
        };
        match self.kind {
            FaultKind::Kill(service) => restart(service, Signal::KILL, self.duration).await,
            FaultKind::Terminate(service) => restart(service, Signal::TERM, self.duration).await,
            FaultKind::Pause(service) => {
                let process = system.services[service].lock().await;
                process.signal(Signal::STOP);
                sleep(self.duration).await;
                process.signal(Signal::CONT);
            }
            FaultKind::Network(service, backend, network_fault) => {
                let _guard = system.inject_network_fault(service, backend, network_fault);
                sleep(self.duration).await;
            }
            FaultKind::FailOverToStale(service) => {
                let connections = self.pick as u64 | (self.pick as u64).rotate_left(7);
                let _lag = system.inject_network_fault(
                    Some(service),
                    Backend::ApiServer,
                    NetworkFault::Lag(connections, LAG),
                );
                sleep(LAG).await;
                restart(service ^ 1, Signal::TERM, self.duration).await;
            }
            FaultKind::KillMidWrite => {
                let _stall =
                    system.inject_network_fault(None, Backend::Postgres, NetworkFault::Stall);
                sleep(self.duration).await;
                let kill = |replica| {
                    restart(first_replica("status") + replica, Signal::KILL, Duration::ZERO)
                };
                tokio::join!(kill(0), kill(1));
            }
            FaultKind::ServerUnavailable(server) => {
                let caller = first_replica(if server == FakeServer::Registry {
                    "builder"
                } else {
                    "notifier"
                });
                let outage = async {
                    sleep(self.duration).await;
                    restart(caller, Signal::KILL, Duration::ZERO).await;
                };
                system.servers.refuse_during(server, outage).await;
            }
            FaultKind::Restart(store) => {
                let backend = if store == Store::Nats { Backend::Nats } else { Backend::Postgres };
                let _guard = system.lock_for(backend).lock().await;
                system.cluster.lock().await.sandbox.stop_store(store).await;
                sleep(self.duration).await;
                system
                    .cluster
                    .lock()
                    .await
                    .sandbox
                    .start_store(store)
                    .await
                    .expect("it starts again");
            }
            FaultKind::RestartApiServer => {
                let mut process = system.api_server.lock().await;
                process.stop(Signal::KILL).await;
                let started = system.cluster.lock().await.sandbox.api_server(system.api_port);
                *process = started.expect("it starts again");
                system.wait_for_api_server().await;
            }
            FaultKind::WipeJetStream => {
                let _guard = system.lock_for(Backend::Nats).lock().await;
                system
                    .cluster
                    .lock()
                    .await
                    .sandbox
                    .wipe_jetstream()
                    .await
                    .expect("it starts again");
            }
            FaultKind::KillNatsServer(stream) => {
                let _guard = system.lock_for(Backend::Nats).lock().await;
                let any = self.pick % usize::from(NATS_SERVERS);
                let server = system.access.stream_leader(stream).await.unwrap_or(any);
                system.cluster.lock().await.sandbox.stop_nats_server(server, Signal::KILL).await;
                sleep(self.duration).await;
                let started = system.cluster.lock().await.sandbox.start_nats_server(server).await;
                started.expect("it starts again");
            }
            FaultKind::StepDown(stream, consumer) => {
                system.access.step_down(stream, consumer).await.ok()?
            }
            FaultKind::Replay => observer.replay(&mut Rng::with_seed(self.pick as u64)).await?,
            FaultKind::DrainNode => {
                let run = self.choose_run(observer, |_, _| true).await?;
                system.nodes.drain(run.node, self.duration).await;
            }
            FaultKind::LoseNode { of_rank } => {
                let is_wanted = |all: &Evidence, run: &ContainerRun| {
                    let job = all.submitted.get(&run.job).and_then(Submitted::training);
                    let is_peer = |it: &ContainerRun| it.end.is_none() && it.node != run.node;
                    job.is_some_and(|job| job.restarts_whole == of_rank)
                        && (!of_rank || all.runs_of(&run.job).any(is_peer))
                };
                system
                    .nodes
                    .power_off(self.choose_run(observer, is_wanted).await?.node, self.duration)
                    .await;
            }
            FaultKind::DeletePod | FaultKind::EvictPod => {
                let run = self.choose_run(observer, |_, _| true).await?;
                let pod = pods(observer, |pod| text(pod, UID) == run.pod).pop()?;
                match self.kind {
                    FaultKind::DeletePod => delete(system, &pod).await?,
                    _ => evict(&system.api, &pod).await.then_some(())?,
                }
            }
            FaultKind::DeleteRayHead => {
                let heads = pods(observer, |pod| ray_role(pod) == Some("head"));
                delete(system, heads.get(self.pick.checked_rem(heads.len())?)?).await?;
            }
            FaultKind::DeleteEndedPods => {
                self.choose_run(observer, |_, _| true).await;
                let _cut = system.inject_network_fault(None, Backend::ApiServer, NetworkFault::Cut);
                sleep(self.duration).await;
                join_all(pods(observer, has_ended).iter().map(|pod| delete(system, pod))).await;
            }
            FaultKind::DeleteJob(policy) => {
                let path = self.choose_job(observer, true)?;
                system
                    .api
                    .send("DELETE", &path, &json!({"propagationPolicy": policy}))
                    .await
                    .ok()?;
            }
            FaultKind::SuspendJob => {
                let path = self.choose_job(observer, false)?;
                let suspend =
                    |to| json!({"metadata": {"annotations": {"slipway.dev/suspend": to}}});
                system.api.send("PATCH", &path, &suspend("true")).await.ok()?;
                sleep(self.duration).await;
                let _ = system.api.send("PATCH", &path, &suspend("false")).await;
            }
        }
        Some(())
    }

    /// Waits a while for a matching container to run, or the fault would often have no target.
    async fn choose_run(
        &self,
        observer: &Observer,
        is_wanted: impl Fn(&Evidence, &ContainerRun) -> bool,
    ) -> Option<ContainerRun> {
        let choose = |all: &Evidence| {
            let runs = all.runs.iter().filter(|run| run.end.is_none() && is_wanted(all, run));
            let runs = Vec::from_iter(runs);
            Some(runs[self.pick.checked_rem(runs.len())?].clone())
        };
        let _ =
            timeout(TARGET_TIMEOUT, observer.evidence_log.until(|all| choose(all).is_some())).await;
        observer.evidence_log.edit(|all| choose(all))
    }

    /// The path of a job that has not ended. With `to_delete`, it may also be a build.
    fn choose_job(&self, observer: &Observer, to_delete: bool) -> Option<String> {
        observer.evidence_log.edit(|all| {
            let is_unfinished = |uid: &String, job: &Submitted| {
                let latest = all.changes.get(uid).and_then(|changes| changes.last());
                let phase = latest.map(|it| text(it.record(), "/phase"));
                !job.deleted
                    && job.name != builds::FIRST
                    && phase.is_some_and(|phase| !matches!(phase, "Succeeded" | "Failed"))
                    && (job.training().is_some()
                        || to_delete && matches!(job.work, Work::Build { .. }))
            };
            let unfinished = all.submitted.iter_mut().filter(|(uid, job)| is_unfinished(uid, job));
            let mut unfinished: Vec<_> = unfinished.map(|(_, job)| job).collect();
            let job = unfinished.swap_remove(self.pick.checked_rem(unfinished.len())?);
            job.deleted = to_delete;
            Some(job.path.clone())
        })
    }
}

pub fn pods(observer: &Observer, is_wanted: impl Fn(&Value) -> bool) -> Vec<Arc<Value>> {
    let wanted = |pod: &&Arc<Value>| is_wanted(pod);
    observer
        .evidence_log
        .edit(|all| present(&all.pods).into_iter().filter(wanted).cloned().collect())
}

pub async fn delete(system: &System, pod: &Value) -> Option<()> {
    let options = json!({"preconditions": {"uid": text(pod, UID)}});
    system.api.send("DELETE", &pod_path(pod), &options).await.ok().map(drop)
}
