//! The book, driven by simulated reconcilers and a simulated ledger.

mod simulation;
mod stories;
mod world;
