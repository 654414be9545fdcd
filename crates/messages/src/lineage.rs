//! What led to an image or a service, as the REST API gives it.

use serde::{Deserialize, Serialize};
pub use slipway_resources::after::Predecessor;
pub use slipway_resources::bento::BuildRun;
use utoipa::{IntoParams, ToSchema};

use crate::rest::Job;

/// The key in a job's details for the digest of its code snapshot.
pub const CODE: &str = "code";
/// The key in the details of a build or a Ray service for its image.
pub const IMAGE: &str = "image";

/// Which image to trace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LineageQuery {
    /// A digest such as `sha256:…`, or an image's name with its digest or its tag.
    pub image: String,
    /// Needed unless you may list jobs in all namespaces.
    pub namespace: Option<String>,
}

/// A chain of work, from what was asked about back to its origin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lineage {
    pub steps: Vec<LineageStep>,
    /// The chain goes on to work that you may not see, or that history no longer has.
    pub incomplete: bool,
}

/// A service, a build or a job in a chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LineageStep {
    pub job: Job,
    /// For a build: the run that made the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<BuildRun>,
}
