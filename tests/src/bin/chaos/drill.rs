//! With NATS and Postgres both down, what needs neither must go on, and the rest must say why not.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::evidence::{Fate, text};
use crate::load::{self, KINDS, Order, QUEUED, UNQUEUED};
use crate::relay::Flow;
use crate::rig::{Backend, Rig};
use crate::witness::Witness;

pub async fn run(rig: &Rig, witness: &Witness, patience: Duration) {
    let relays = [rig.relay(Backend::Nats).lock().await, rig.relay(Backend::Postgres).lock().await];
    relays.iter().for_each(|relay| relay.set(Flow::Cut));
    // Each has a time to live of 0, which must wait for history too.
    let expect = async |name: &str, namespace, fate, phase: &str| {
        let order = Order {
            at: Duration::ZERO,
            name: name.to_owned(),
            namespace,
            kind: &KINDS[0],
            workers: 1,
            fate,
            expires: true,
            clean: "All",
            restart_scope: "replica",
            network: "per-replica",
        };
        let path = load::submit(&rig.api, witness, order).await;
        let is_there = |job: Value| text(&job, "/status/slipway/phase") == phase;
        let reach = async {
            while !rig.api.get(&path).await.is_ok_and(is_there) {
                sleep(Duration::from_millis(200)).await;
            }
        };
        let _ = timeout(patience, reach).await;
        (path, phase.to_owned())
    };
    let (retried, deadline, queued) = tokio::join!(
        expect("retries", UNQUEUED, Fate::SucceedsAfter(1), "Succeeded"),
        expect("overruns", UNQUEUED, Fate::Hangs, "Failed"),
        expect("waits", QUEUED[0], Fate::SucceedsAfter(0), "Queued"),
    );
    for (path, phase) in [retried, deadline, queued] {
        let job = rig.api.get(&path).await.unwrap_or_default();
        if text(&job, "/status/slipway/phase") != phase {
            let line = format!("{path} should be {phase}, and has the status {}", job["status"]);
            witness.record().edit(|all| all.stalled.push(line));
        }
    }
    relays.iter().for_each(|relay| relay.set(Flow::Open));
}
