//! Installing, watching and upgrading Slipway: the chart, the compose file and moving in.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod accounts;
mod backup;
mod chart;
mod demo;
mod history;
mod inbox;
mod kinds;
mod manual;
mod moving_in;
mod mpi_versions;
mod nats_logins;
mod own_stores;
mod release;
mod rights;
mod telemetry;
mod tenants;
mod tools;

mod slow {
    mod bases;
    mod compose;
    mod failover;
    mod helm;
    mod images;
    mod workloads;
}
