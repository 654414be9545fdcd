//! How a run tells the controller where it stands.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slipway_resources::bento::BentoSpec;

use crate::fault::{Fault, Outlook, Result};
use crate::registry::Reference;

/// Its name is the reason in the request's status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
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
pub enum Method {
    #[default]
    Existing,
    FastPath,
    NewEnvironment,
    FullBuild,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Made {
    pub bento: BentoSpec,
    pub method: Method,
    pub remark: String,
    pub source_digest: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub step: Step,
    /// Empty between attempts.
    pub doing: String,
    /// The image's name, once the registry has been asked for it.
    pub image: Option<String>,
    pub retries: u32,
    /// The latest passing fault, until an attempt gets past its step.
    pub setback: Option<(Step, String)>,
    pub outcome: Option<Result<Made>>,
}

pub struct Tracker {
    progress: Mutex<Progress>,
    notify: Box<dyn Fn() + Send + Sync>,
}

impl Step {
    pub fn failure(self) -> &'static str {
        match self {
            Self::Checking | Self::Waiting => "CheckFailed",
            Self::Downloading => "DownloadFailed",
            Self::Preparing | Self::Building => "BuildFailed",
            Self::Pushing => "PushFailed",
        }
    }
}

impl Method {
    pub fn account(self) -> &'static str {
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

impl Tracker {
    pub fn new(retries: u32, notify: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            progress: Mutex::new(Progress { retries, ..Progress::default() }),
            notify: Box::new(notify),
        }
    }

    pub fn progress(&self) -> Progress {
        self.progress.lock().clone()
    }

    pub fn begin(&self, step: Step, doing: impl Into<String>) {
        self.change(|progress| {
            let previous = progress.step;
            progress.setback.take_if(|(failed, _)| *failed == previous && step > previous);
            (progress.step, progress.doing) = (step, doing.into());
        });
    }

    pub fn checked(&self, image: &Reference) {
        self.progress.lock().image = Some(image.to_string());
    }

    pub fn setback(&self, fault: Fault) {
        self.change(|progress| {
            let counts = fault.outlook != Outlook::Disrupted;
            progress.retries = progress.retries.saturating_add(counts.into());
            progress.doing.clear();
            progress.setback = Some((progress.step, fault.message));
        });
    }

    pub fn finish(&self, outcome: Result<Made>) {
        self.change(|progress| progress.outcome = Some(outcome));
    }

    fn change(&self, edit: impl FnOnce(&mut Progress)) {
        edit(&mut self.progress.lock());
        (self.notify)();
    }
}
