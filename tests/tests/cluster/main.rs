//! Every test that needs Kubernetes, NATS or Postgres, in one program so that it links once.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod after;
mod api;
mod builder;
mod chaos;
mod cli;
mod crds;
mod demo;
mod examples;
mod extreme;
mod go;
mod hardware;
mod history;
mod mpi_over_ssh;
mod outcomes;
mod python;
mod queues;
mod ray;
mod sandbox;
mod sdk;
mod services;
mod train_jobs;
mod training;
mod upgrade;
mod webhook;
