//! With NATS and Postgres both down, what needs neither must go on, and the rest must say why not.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tokio::time::timeout;

use crate::evidence::{Fate, Span};
use crate::load::jobs::Order;
use crate::load::{QUEUED, UNQUEUED};
use crate::relay::Hindrance;
use crate::rig::{Backend, Rig};
use crate::witness::Record;

/// The phase that each job must be in when the outage ends. Each has a time to live of 0, which
/// must wait for history too.
pub const JOBS: [(&str, &str); 5] = [
    ("retries", "Succeeded"),
    ("restarts", "Succeeded"),
    ("regroups", "Succeeded"),
    ("overruns", "Failed"),
    ("waits", "Queued"),
];

pub async fn run(rig: &Rig, record: &Record, patience: Duration) {
    let _cuts = [Backend::Nats, Backend::Postgres].map(|to| rig.hinder(None, to, Hindrance::Cut));
    let (since, [retries, restarts, regroups, overruns, waits]) = (Timestamp::now(), JOBS);
    let orders = [
        Order::simple(retries.0, UNQUEUED, Fate::SucceedsAfter(1), false),
        Order::simple(restarts.0, UNQUEUED, Fate::SucceedsAfter(1), true),
        Order::collective(regroups.0),
        Order::simple(overruns.0, UNQUEUED, Fate::Hangs, false),
        Order::simple(waits.0, QUEUED[0], Fate::SucceedsAfter(0), false),
    ];
    let follow = async |(order, (_, phase)): (Order, (&str, &str))| {
        let uid = order.create(rig, record).await;
        record
            .until(|all| all.changes_of(&uid).iter().any(|it| it.record()["phase"] == phase))
            .await;
    };
    let _ = timeout(patience, join_all(orders.into_iter().zip(JOBS).map(follow))).await;
    record.edit(|all| all.outage = Span { since, until: Timestamp::now() });
}
