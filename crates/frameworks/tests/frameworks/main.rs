//! What each kind accepts and what it gets, with no cluster.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cron;
mod environment;
mod gang;
mod kinds;
mod kubedl;
mod mpi;
mod mpi_ssh;
mod mutation;
mod network;
mod outcome;
mod sample;
mod trainer;
mod validation;
mod warnings;
