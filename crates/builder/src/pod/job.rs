//! The inputs of one build pod.

use std::sync::Arc;

use crate::cluster_config::{Defaults, Variables};
use crate::network::Network;
use crate::progress::ProgressTracker;
use crate::recipe::{Environment, Recipe};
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

/// What a build has read from the bento and the cluster.
pub struct BuildInputs {
    pub tree: Arc<FileTree>,
    pub recipe: Recipe,
    pub arguments: Vec<String>,
    pub defaults: Defaults,
    pub variables: Variables,
    /// The pod's scheduling fields, from [`placement`](super::placement).
    pub placement: serde_json::Value,
}

pub struct PodJob<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub scratch: &'a Scratch,
    pub request: &'a BuildRequest,
    pub tracker: &'a ProgressTracker,
    /// Distinguishes this pod from the other pods of the same build.
    pub id: String,
    pub inputs: &'a BuildInputs,
    /// If set, the pod builds only this instead of the whole Dockerfile.
    pub environment: Option<&'a Environment>,
    pub base: Option<StoredImage<'a>>,
    pub cached_steps: Vec<StoredImage<'a>>,
    pub secret_args: SecretArgs,
    /// The request's own credentials, for images that the pod pulls itself.
    pub login: &'a DockerConfig,
    pub service_account: Option<String>,
}

impl PodJob<'_> {
    /// The images that are streamed into the pod.
    pub(super) fn input_images(&self) -> impl Iterator<Item = &StoredImage<'_>> {
        self.base.iter().chain(&self.cached_steps)
    }
}
