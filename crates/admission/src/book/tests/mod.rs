//! The book, driven by simulated reconcilers and a simulated ledger.

mod nonsense;
mod simulation;
mod stories;
mod world;
