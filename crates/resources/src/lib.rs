//! The Kubernetes resources that Slipway serves, and the reading and checking of their manifests.
//! Nothing here does I/O.

pub mod kinds;
pub mod lifecycle;
pub mod problem;
pub mod ranges;
pub mod status;
