//! The inputs of one build pod.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cluster_config::Defaults;
use crate::network::Network;
use crate::progress::ProgressTracker;
use crate::registry::{DockerConfig, Image, Repository};
use crate::request::BuildRequest;
use crate::scratch::Scratch;
use crate::secret_args::SecretArgs;
use crate::settings::Settings;
use crate::source::tree::FileTree;

/// An image, and the repository that holds its layers.
pub struct StoredImage<'a> {
    pub image: Image,
    pub repository: &'a Repository,
}

pub struct PodJob<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub scratch: &'a Scratch,
    pub request: &'a BuildRequest,
    pub tracker: &'a ProgressTracker,
    /// Distinguishes this pod from the other pods of the same build.
    pub id: String,
    pub dockerfile: String,
    pub tree: Arc<FileTree>,
    /// The only paths in the build context, when the pod builds just the environment.
    pub environment_paths: Option<Vec<String>>,
    pub base: Option<StoredImage<'a>>,
    pub cached_steps: Vec<StoredImage<'a>>,
    pub arguments: &'a [String],
    pub secret_args: &'a SecretArgs,
    pub secret_ids: &'a BTreeSet<String>,
    /// The request's own credentials, for images that the pod pulls itself.
    pub login: Option<&'a DockerConfig>,
    /// The pod's scheduling fields, from [`placement`](super::placement).
    pub placement: &'a serde_json::Value,
    pub defaults: &'a Defaults,
    /// The values of the request's environment variables.
    pub variables: &'a BTreeMap<String, String>,
    /// Values to redact from the pod's log.
    pub secret_values: Vec<String>,
    pub service_account: Option<String>,
}

impl PodJob<'_> {
    /// The images that are streamed into the pod.
    pub(super) fn input_images(&self) -> impl Iterator<Item = &StoredImage<'_>> {
        self.base.iter().chain(&self.cached_steps)
    }
}
