//! A build that runs in the background, beside its request's passes.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use slipway_runtime::{Term, job_span};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::build::{Build, BuilderContext};
use crate::error::permanent;
use crate::progress::ProgressTracker;
use crate::request::BuildRequest;

/// Dropping it stops the build.
pub struct BuildTask {
    /// The revision of the request that it builds.
    pub revision: String,
    pub tracker: Arc<ProgressTracker>,
    _task: AbortOnDropHandle<()>,
}

impl BuildTask {
    /// The build also stops when the leader's term ends.
    pub fn spawn(
        context: Arc<BuilderContext>,
        request: BuildRequest,
        tracker: ProgressTracker,
        term: Term,
    ) -> Self {
        let revision = request.revision.clone();
        let span = job_span(&request.uid, "build");
        let shared = Arc::new(tracker);
        let tracker = shared.clone();
        let work = async move {
            let build = Build { context: &context, request: &request, tracker: &tracker };
            let panicked = |_| Err(permanent!("the builder panicked; its log says where"));
            tokio::select! {
                biased;
                () = term.ended() => {}
                outcome = AssertUnwindSafe(build.run()).catch_unwind() => {
                    tracker.finish(outcome.unwrap_or_else(panicked));
                }
            }
        };
        let task = AbortOnDropHandle::new(tokio::spawn(work.instrument(span)));
        Self { revision, tracker: shared, _task: task }
    }
}
