//! Whether a watch works, for readiness and for those who wait for its first list.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kube::core::ApiResource;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::api::ApiError;

/// A watch may fail for this long, as while an API server restarts, before its service is unready.
const LONGEST_FAILURE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchState {
    Listing,
    /// It has listed at least once. It may still lag.
    Synced,
    /// The cluster does not serve the kind.
    NotInstalled,
    /// It has never listed.
    Failing {
        code: Option<u16>,
        message: String,
    },
}

pub(crate) struct WatchHealth {
    pub resource: ApiResource,
    pub state: watch::Sender<WatchState>,
    /// The watches that have listed but no longer work, by namespace.
    failures: Mutex<BTreeMap<String, Failure>>,
}

struct Failure {
    since: Instant,
    error: ApiError,
}

impl WatchHealth {
    pub fn new(resource: ApiResource) -> Self {
        let state = watch::Sender::new(WatchState::Listing);
        Self { resource, state, failures: Mutex::default() }
    }

    /// For `/readyz`. A kind whose CRD is not installed does not keep a process from being ready.
    pub fn readiness(&self) -> Result<(), String> {
        let plural = &self.resource.plural;
        match &*self.state.borrow() {
            WatchState::NotInstalled => Ok(()),
            WatchState::Synced => self.failures.lock().values().try_for_each(|failure| {
                let Failure { since, error } = failure;
                match error.code() == Some(403) || since.elapsed() >= LONGEST_FAILURE {
                    true => Err(format!("cannot watch {plural} in Kubernetes: {error}")),
                    false => Ok(()),
                }
            }),
            WatchState::Listing => Err(format!("listing {plural}")),
            WatchState::Failing { message, .. } => {
                Err(format!("cannot list {plural} from Kubernetes: {message}"))
            }
        }
    }

    pub fn watch_succeeded(&self, scope: &str) {
        self.failures.lock().remove(scope);
    }

    pub fn watch_failed(&self, scope: &str, error: ApiError) {
        tracing::info!(kind = self.resource.plural, %error, "watching again");
        let mut failures = self.failures.lock();
        let since = failures.remove(scope).map_or_else(Instant::now, |earlier| earlier.since);
        // A 404 means that the CRD was deleted, and its objects before it.
        if !error.is_not_found() {
            failures.insert(scope.to_owned(), Failure { since, error });
        }
    }

    pub fn first_list_failed(&self, error: &ApiError) {
        let kind = &self.resource.plural;
        let next = match error.is_not_found() {
            true => WatchState::NotInstalled,
            false => WatchState::Failing { code: error.code(), message: error.to_string() },
        };
        match next {
            _ if *self.state.borrow() == next => return,
            WatchState::NotInstalled => {
                tracing::warn!(kind, group = self.resource.group, "waiting for its CRD");
            }
            _ => tracing::warn!(kind, %error, "cannot list"),
        }
        self.state.send_replace(next);
    }
}
