//! The book, driven by simulated reconcilers and a simulated ledger.

mod invalid;
mod scenarios;
mod simulation;
mod world;
