//! The progress of a running build, which the controller copies to the request's status.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use slipway_resources::after::Predecessor;
use slipway_resources::bento::{BentoSpec, BuildReason};
use slipway_resources::queue::Placement;
use tokio::sync::watch;

use crate::error::{BuildError, ErrorKind, Result};
use crate::reference::Reference;

/// In the order in which a build goes through them.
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

/// How a build got its image. Images store the name in an annotation.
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
    /// A sentence to add to the status message. It may be empty.
    pub remark: String,
    pub source_digest: Option<String>,
    /// The work that the image names.
    pub after: Option<Predecessor>,
}

/// Whether a build needs a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum PodNeed {
    /// It has not come that far, though an earlier leader's build may have.
    #[default]
    Unknown,
    /// With the fields of the pod's spec that bear on quota.
    Wanted(Arc<Value>),
    Done,
}

/// Lets a build create its pod. The controller gives it once the status has the grant.
#[derive(Clone, Debug, PartialEq)]
pub struct PodPermit {
    /// As in [`PodNeed::Wanted`].
    pub spec: Arc<Value>,
    pub is_queued: bool,
    pub flavor: Option<Placement>,
}

#[derive(Clone, Debug, Default)]
pub struct BuildProgress {
    pub pod: PodNeed,
    pub permit: Option<PodPermit>,
    pub stage: BuildStage,
    /// What the build is doing, for the status message. Empty between attempts.
    pub activity: String,
    /// The image's name, once the registry has been asked for it.
    pub image: Option<String>,
    pub retries: u32,
    /// The latest error that was retried, until an attempt gets past the stage where it occurred.
    pub last_error: Option<StageError>,
    pub outcome: Option<Result<BuildOutput>>,
}

#[derive(Clone, Debug)]
pub struct StageError {
    pub stage: BuildStage,
    pub message: String,
}

/// Holds a build's progress, and notifies the controller of each change.
pub struct ProgressTracker {
    progress: Mutex<BuildProgress>,
    permit_changes: watch::Sender<()>,
    notify: Box<dyn Fn() + Send + Sync>,
}

impl BuildStage {
    pub fn reason(self) -> BuildReason {
        match self {
            Self::Checking => BuildReason::Checking,
            Self::Waiting => BuildReason::Waiting,
            Self::Downloading => BuildReason::Downloading,
            Self::Preparing => BuildReason::Preparing,
            Self::Building => BuildReason::Building,
            Self::Pushing => BuildReason::Pushing,
        }
    }

    /// The reason of a build that failed at this stage.
    pub fn failure_reason(self) -> BuildReason {
        match self {
            Self::Checking | Self::Waiting => BuildReason::CheckFailed,
            Self::Downloading => BuildReason::DownloadFailed,
            Self::Preparing | Self::Building => BuildReason::BuildFailed,
            Self::Pushing => BuildReason::PushFailed,
        }
    }
}

impl BuildMethod {
    pub fn reason(self) -> BuildReason {
        match self {
            Self::Existing => BuildReason::Existing,
            Self::FastPath => BuildReason::FastPath,
            Self::NewEnvironment => BuildReason::NewEnvironment,
            Self::FullBuild => BuildReason::FullBuild,
        }
    }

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
        let progress = Mutex::new(BuildProgress { retries, ..BuildProgress::default() });
        Self { progress, permit_changes: watch::Sender::new(()), notify: Box::new(notify) }
    }

    pub fn progress(&self) -> BuildProgress {
        self.progress.lock().clone()
    }

    /// Notifies the controller only if the stage or the activity has changed.
    pub fn begin(&self, stage: BuildStage, activity: impl Into<String>) {
        let activity = activity.into();
        let mut progress = self.progress.lock();
        let previous = progress.stage;
        if previous != stage || progress.activity != activity {
            progress.last_error.take_if(|error| error.stage == previous && stage > previous);
            progress.stage = stage;
            progress.activity = activity;
            drop(progress);
            (self.notify)();
        }
    }

    pub fn set_image(&self, image: &Reference) {
        self.progress.lock().image = Some(image.to_string());
    }

    /// A permit lasts only for as long as the need that it was given for.
    pub fn set_pod_need(&self, need: PodNeed) {
        self.update(|progress| {
            if progress.pod != need {
                (progress.pod, progress.permit) = (need, None);
            }
        });
    }

    pub fn permit_pod(&self, permit: PodPermit) {
        let mut progress = self.progress.lock();
        if progress.pod == PodNeed::Wanted(permit.spec.clone()) {
            progress.permit = Some(permit);
            self.permit_changes.send_replace(());
        }
    }

    pub fn pod_permit(&self) -> Option<PodPermit> {
        self.progress.lock().permit.clone()
    }

    pub async fn wait_for_pod_permit(&self) {
        let mut changes = self.permit_changes.subscribe();
        while self.pod_permit().is_none() {
            let _ = changes.changed().await;
        }
    }

    pub fn record_error(&self, error: BuildError) {
        self.update(|progress| {
            let is_retry = error.kind != ErrorKind::Disrupted;
            progress.retries = progress.retries.saturating_add(is_retry.into());
            progress.activity.clear();
            progress.last_error =
                Some(StageError { stage: progress.stage, message: error.message });
        });
    }

    pub fn finish(&self, outcome: Result<BuildOutput>) {
        self.update(|progress| progress.outcome = Some(outcome));
    }

    fn update(&self, edit: impl FnOnce(&mut BuildProgress)) {
        edit(&mut self.progress.lock());
        (self.notify)();
    }
}
