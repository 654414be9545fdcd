//! Tests of the cache, driven by simulated reconcilers and a simulated ledger.

mod invalid;
mod pods;
mod scenarios;
mod simulation;
mod world;
