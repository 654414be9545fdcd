//! How a run tells the controller where it stands.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slipway_resources::bento::BentoSpec;

use crate::error::{BuildError, ErrorKind, Result};
use crate::reference::Reference;

/// Its name is the reason in the request's status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BuildStage {
    #[default]
    Checking,
    Waiting,
    Downloading,
    Preparing,
    Building,
    Pushing,
}

/// How an image came to be. Its name is the reason of a request that has succeeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildMethod {
    #[default]
    Existing,
    FastPath,
    NewEnvironment,
    FullBuild,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BuildOutput {
    pub bento: BentoSpec,
    pub method: BuildMethod,
    pub remark: String,
    pub source_digest: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct BuildProgress {
    pub stage: BuildStage,
    /// Empty between attempts.
    pub activity: String,
    /// The image's name, once the registry has been asked for it.
    pub image: Option<String>,
    pub retries: u32,
    /// The latest passing fault, until an attempt gets past its step.
    pub last_error: Option<(BuildStage, String)>,
    pub outcome: Option<Result<BuildOutput>>,
}

pub struct ProgressTracker {
    progress: Mutex<BuildProgress>,
    notify: Box<dyn Fn() + Send + Sync>,
}

impl BuildStage {
    pub fn failure(self) -> &'static str {
        match self {
            Self::Checking | Self::Waiting => "CheckFailed",
            Self::Downloading => "DownloadFailed",
            Self::Preparing | Self::Building => "BuildFailed",
            Self::Pushing => "PushFailed",
        }
    }
}

impl BuildMethod {
    pub fn description(self) -> &'static str {
        match self {
            Self::Existing => "The image was already in the registry.",
            Self::FastPath => {
                "The code and the models were added to a known environment, with no pod."
            }
            Self::NewEnvironment => {
                "The environment was built, and the code and the models were added."
            }
            Self::FullBuild => "The whole Dockerfile was built.",
        }
    }
}

impl ProgressTracker {
    pub fn new(retries: u32, notify: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            progress: Mutex::new(BuildProgress { retries, ..BuildProgress::default() }),
            notify: Box::new(notify),
        }
    }

    pub fn progress(&self) -> BuildProgress {
        self.progress.lock().clone()
    }

    pub fn begin(&self, stage: BuildStage, activity: impl Into<String>) {
        self.change(|progress| {
            let previous = progress.stage;
            progress.last_error.take_if(|(failed, _)| *failed == previous && stage > previous);
            (progress.stage, progress.activity) = (stage, activity.into());
        });
    }

    pub fn checked(&self, image: &Reference) {
        self.progress.lock().image = Some(image.to_string());
    }

    pub fn record_error(&self, error: BuildError) {
        self.change(|progress| {
            let counts = error.kind != ErrorKind::Disrupted;
            progress.retries = progress.retries.saturating_add(counts.into());
            progress.activity.clear();
            progress.last_error = Some((progress.stage, error.message));
        });
    }

    pub fn finish(&self, outcome: Result<BuildOutput>) {
        self.change(|progress| progress.outcome = Some(outcome));
    }

    fn change(&self, edit: impl FnOnce(&mut BuildProgress)) {
        edit(&mut self.progress.lock());
        (self.notify)();
    }
}
