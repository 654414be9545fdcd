//! What can go wrong. Each fault heals by itself.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_tests::{Signal, Store};
use tokio::time::{sleep, timeout};

use crate::evidence::{
    Evidence, Run, Span, Struck, Submitted, UID, Work, has_ended, pod_path, present, ray_role, text,
};
use crate::load::builds;
use crate::pace::Pace;
use crate::relay::Hindrance;
use crate::rig::{Backend, LEASE, NATS_SERVERS, Rig, SERVICES, first};
use crate::stand_in::{Site, evict};
use crate::witness::Witness;

/// A number is a position in [`SERVICES`], unless it says otherwise.
#[derive(Clone, Copy, Debug)]
enum Harm {
    Kill(usize),
    Terminate(usize),
    Pause(usize),
    /// One service's way to a backend, or that of all.
    Hinder(Option<usize>, Backend, Hindrance),
    /// A replica whose watches are behind takes over from the other, which is told to stop.
    Usurp(usize),
    /// Postgres stalls, and both replicas of `status` die before it answers.
    KillMidWrite,
    /// The site answers 503, and its caller dies meanwhile.
    Refuse(Site),
    Restart(Store),
    /// The new one has no history, so the watches that were behind expire.
    RestartApiServer,
    WipeJetStream,
    /// The server that leads a stream, if one does.
    KillNatsServer(&'static str),
    StepDown(&'static str, Option<&'static str>),
    /// Old internal messages come again, out of order, with one that cannot be read.
    Replay,
    DrainNode,
    /// Under a rank whose peer is on another node, or else under a replica that restarts alone.
    LoseNode {
        under_rank: bool,
    },
    DeletePod,
    EvictPod,
    DeleteRayHead,
    /// While no service reaches the API server, every pod that has ended is deleted.
    SweepPods,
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

const LAG: Duration = Duration::from_secs(6);
const WAIT_FOR_VICTIM: Duration = Duration::from_secs(20);
const EVENTS: &str = "SLIPWAY_EVENTS";
const INTERNAL: &str = "SLIPWAY_INTERNAL";

/// Faults are dealt from this, so a run of as many has each kind.
fn deck(random: &mut Rng) -> Vec<Harm> {
    use Backend::{ApiServer, Nats, Postgres};
    use Harm::*;
    use Hindrance::{Cut, Lag, Stall};
    let [training, admission, status, ray] = ["training", "admission", "status", "ray"].map(first);
    let mut deck = vec![Kill(training), Kill(training + 1), Pause(training), Pause(training + 1)];
    deck.extend([Pause(admission), Pause(admission + 1), Pause(ray), Pause(ray + 1)]);
    for harm in [Kill, Kill, Kill, Kill, Kill, Terminate, Pause, Pause] {
        deck.push(harm(random.usize(admission..SERVICES.len())));
    }
    for backend in [Nats, Postgres, ApiServer] {
        deck.extend([Hinder(None, backend, Cut), Hinder(None, backend, Stall)]);
    }
    for (pair, backend) in [(training, ApiServer), (admission, Postgres), (status, Nats)] {
        deck.push(Hinder(Some(pair + random.usize(..2)), backend, Stall));
    }
    deck.push(Hinder(None, ApiServer, Lag(random.u64(..), LAG)));
    deck.extend([Usurp(training), Usurp(training + 1), Usurp(admission + random.usize(..2))]);
    deck.extend([Usurp(ray + random.usize(..2)), KillMidWrite]);
    deck.extend([Refuse(Site::Registry), Refuse(Site::Endpoint)]);
    deck.extend([Restart(Store::Nats), Restart(Store::Postgres), RestartApiServer, WipeJetStream]);
    deck.extend([KillNatsServer(EVENTS), KillNatsServer(INTERNAL), Replay, Replay]);
    deck.extend([StepDown(EVENTS, None), StepDown(EVENTS, None), StepDown(INTERNAL, None)]);
    deck.extend([StepDown(INTERNAL, Some("status")), DrainNode, DrainNode]);
    deck.extend([true, false].map(|under_rank| LoseNode { under_rank }));
    deck.extend([DeletePod, DeletePod, EvictPod, DeleteRayHead, SweepPods, SuspendJob, SuspendJob]);
    deck.extend(["Background", "Foreground", "Orphan", "Background"].map(DeleteJob));
    random.shuffle(&mut deck);
    deck
}

pub fn schedule(random: &mut Rng, count: usize, span: Duration) -> Vec<Fault> {
    let harms = Vec::from_iter(std::iter::repeat_with(|| deck(random)).flatten().take(count));
    let fault = |harm| {
        let millis = match harm {
            // About half of them outlast a Lease.
            Harm::Pause(_) | Harm::Hinder(Some(_), ..) => random.u64(4000..LEASE.as_secs() * 1600),
            Harm::Usurp(_) | Harm::KillMidWrite | Harm::SweepPods | Harm::Refuse(_) => 4000,
            _ => random.u64(100..4000),
        };
        let at = span.mul_f64(0.05 + random.f64() * 0.9);
        Fault { at, lasts: Duration::from_millis(millis), harm, pick: random.usize(..) }
    };
    harms.into_iter().map(fault).collect()
}

impl Fault {
    pub async fn strike(self, rig: &Rig, witness: &Witness, pace: &Pace) {
        pace.reach(self.at).await;
        let since = Timestamp::now();
        if self.inflict(rig, witness).await.is_some() {
            let delays_requests = match self.harm {
                Harm::Pause(service) => SERVICES[service] == "training",
                harm => matches!(harm, Harm::Hinder(_, Backend::ApiServer, Hindrance::Stall)),
            };
            let (harm, span) =
                (format!("{:?}", self.harm), Span { since, until: Timestamp::now() });
            witness.record.edit(|all| all.faults.push(Struck { harm, span, delays_requests }));
        }
    }

    /// `None` if there was nothing to harm.
    async fn inflict(&self, rig: &Rig, witness: &Witness) -> Option<()> {
        let restart = async |service: usize, signal, pause| {
            let mut process = rig.services[service].lock().await;
            witness.stop(&process, signal).await;
            rig.expire_leases(&process).await;
            sleep(pause).await;
            *process = rig.serve(service).await;
        };
        match self.harm {
            Harm::Kill(service) => restart(service, Signal::KILL, self.lasts).await,
            Harm::Terminate(service) => restart(service, Signal::TERM, self.lasts).await,
            Harm::Pause(service) => {
                let process = rig.services[service].lock().await;
                process.signal(Signal::STOP);
                sleep(self.lasts).await;
                process.signal(Signal::CONT);
            }
            Harm::Hinder(service, backend, hindrance) => {
                let _hindered = rig.hinder(service, backend, hindrance);
                sleep(self.lasts).await;
            }
            Harm::Usurp(service) => {
                let most = self.pick as u64 | (self.pick as u64).rotate_left(7);
                let _lag = rig.hinder(Some(service), Backend::ApiServer, Hindrance::Lag(most, LAG));
                sleep(LAG).await;
                restart(service ^ 1, Signal::TERM, self.lasts).await;
            }
            Harm::KillMidWrite => {
                let _stall = rig.hinder(None, Backend::Postgres, Hindrance::Stall);
                sleep(self.lasts).await;
                let kill =
                    |replica| restart(first("status") + replica, Signal::KILL, Duration::ZERO);
                tokio::join!(kill(0), kill(1));
            }
            Harm::Refuse(site) => {
                let caller = first(if site == Site::Registry { "builder" } else { "notifier" });
                let outage = async {
                    sleep(self.lasts).await;
                    restart(caller, Signal::KILL, Duration::ZERO).await;
                };
                rig.sites.refuse_during(site, outage).await;
            }
            Harm::Restart(store) => {
                let backend = if store == Store::Nats { Backend::Nats } else { Backend::Postgres };
                let _turn = rig.turn(backend).lock().await;
                rig.cluster.lock().await.sandbox.stop_store(store).await;
                sleep(self.lasts).await;
                rig.cluster.lock().await.sandbox.start_store(store).await.expect("it starts again");
            }
            Harm::RestartApiServer => {
                let mut process = rig.api_server.lock().await;
                process.stop(Signal::KILL).await;
                let started = rig.cluster.lock().await.sandbox.api_server(rig.api_port);
                *process = started.expect("it starts again");
                rig.api_server_is_ready().await;
            }
            Harm::WipeJetStream => {
                let _turn = rig.turn(Backend::Nats).lock().await;
                rig.cluster.lock().await.sandbox.wipe_jetstream().await.expect("it starts again");
            }
            Harm::KillNatsServer(stream) => {
                let _turn = rig.turn(Backend::Nats).lock().await;
                let any = self.pick % usize::from(NATS_SERVERS);
                let server = rig.access.stream_leader(stream).await.unwrap_or(any);
                rig.cluster.lock().await.sandbox.stop_nats_server(server, Signal::KILL).await;
                sleep(self.lasts).await;
                let started = rig.cluster.lock().await.sandbox.start_nats_server(server).await;
                started.expect("it starts again");
            }
            Harm::StepDown(stream, consumer) => {
                rig.access.step_down(stream, consumer).await.ok()?
            }
            Harm::Replay => witness.replay(&mut Rng::with_seed(self.pick as u64)).await?,
            Harm::DrainNode => {
                let run = self.choose_run(witness, |_, _| true).await?;
                rig.nodes.drain(run.node, self.lasts).await;
            }
            Harm::LoseNode { under_rank } => {
                let is_wanted = |all: &Evidence, run: &Run| {
                    let job = all.submitted.get(&run.job).and_then(Submitted::training);
                    let is_peer = |it: &Run| it.end.is_none() && it.node != run.node;
                    job.is_some_and(|job| job.restarts_whole == under_rank)
                        && (!under_rank || all.runs_of(&run.job).any(is_peer))
                };
                rig.nodes
                    .power_off(self.choose_run(witness, is_wanted).await?.node, self.lasts)
                    .await;
            }
            Harm::DeletePod | Harm::EvictPod => {
                let run = self.choose_run(witness, |_, _| true).await?;
                let pod = pods(witness, |pod| text(pod, UID) == run.pod).pop()?;
                match self.harm {
                    Harm::DeletePod => delete(rig, &pod).await?,
                    _ => evict(&rig.api, &pod).await.then_some(())?,
                }
            }
            Harm::DeleteRayHead => {
                let heads = pods(witness, |pod| ray_role(pod) == Some("head"));
                delete(rig, heads.get(self.pick.checked_rem(heads.len())?)?).await?;
            }
            Harm::SweepPods => {
                self.choose_run(witness, |_, _| true).await;
                let _cut = rig.hinder(None, Backend::ApiServer, Hindrance::Cut);
                sleep(self.lasts).await;
                join_all(pods(witness, has_ended).iter().map(|pod| delete(rig, pod))).await;
            }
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

    /// Waits a while for such a program to run, or the fault would often hit nothing.
    async fn choose_run(
        &self,
        witness: &Witness,
        is_wanted: impl Fn(&Evidence, &Run) -> bool,
    ) -> Option<Run> {
        let choose = |all: &Evidence| {
            let runs = all.runs.iter().filter(|run| run.end.is_none() && is_wanted(all, run));
            let runs = Vec::from_iter(runs);
            Some(runs[self.pick.checked_rem(runs.len())?].clone())
        };
        let _ = timeout(WAIT_FOR_VICTIM, witness.record.until(|all| choose(all).is_some())).await;
        witness.record.edit(|all| choose(all))
    }

    /// The path of a job that has not ended. One to delete may be a build.
    fn choose_job(&self, witness: &Witness, to_delete: bool) -> Option<String> {
        witness.record.edit(|all| {
            let is_open = |uid: &String, job: &Submitted| {
                let latest = all.changes.get(uid).and_then(|changes| changes.last());
                let phase = latest.map(|it| text(it.record(), "/phase"));
                !job.deleted
                    && job.name != builds::FIRST
                    && phase.is_some_and(|phase| !matches!(phase, "Succeeded" | "Failed"))
                    && (job.training().is_some()
                        || to_delete && matches!(job.work, Work::Build { .. }))
            };
            let open = all.submitted.iter_mut().filter(|(uid, job)| is_open(uid, job));
            let mut open: Vec<_> = open.map(|(_, job)| job).collect();
            let job = open.swap_remove(self.pick.checked_rem(open.len())?);
            job.deleted = to_delete;
            Some(job.path.clone())
        })
    }
}

pub fn pods(witness: &Witness, is_wanted: impl Fn(&Value) -> bool) -> Vec<Arc<Value>> {
    let wanted = |pod: &&Arc<Value>| is_wanted(pod);
    witness.record.edit(|all| present(&all.pods).into_iter().filter(wanted).cloned().collect())
}

pub async fn delete(rig: &Rig, pod: &Value) -> Option<()> {
    let options = json!({"preconditions": {"uid": text(pod, UID)}});
    rig.api.send("DELETE", &pod_path(pod), &options).await.ok().map(drop)
}
