//! A build's errors, classified by whether a retry can help.

use reqwest::StatusCode;
use slipway_reconcile::ApiError;
use slipway_runtime::guard;

pub type Result<T, E = BuildError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct BuildError {
    pub kind: ErrorKind,
    pub message: String,
    /// The end of a failed pod's log. It is kept apart from the message, because only those who may
    /// read `pods/log` may see it.
    pub log_tail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Retried without limit.
    Transient,
    /// The pod was evicted or lost. Retried without limit, and not counted in the status.
    Disrupted,
    /// The build gave up its download while its pod waited for quota. It starts again once admitted.
    Queued,
    /// Retried a few times, as for a missing file that may be about to appear.
    LikelyPermanent,
    /// Other builds hold the scratch space. The download restarts once enough is free.
    ScratchFull(ScratchDemand),
    Permanent,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScratchDemand {
    pub needed: u64,
    /// Enough that the next download is unlikely to run out of space too.
    pub preferred: u64,
}

// Like `anyhow!`, each of these makes an error of one kind from a format string.
macro_rules! transient {
    ($($message:tt)+) => { $crate::error::BuildError::new($crate::error::ErrorKind::Transient, format!($($message)+)) };
}
macro_rules! likely_permanent {
    ($($message:tt)+) => { $crate::error::BuildError::new($crate::error::ErrorKind::LikelyPermanent, format!($($message)+)) };
}
macro_rules! permanent {
    ($($message:tt)+) => { $crate::error::BuildError::new($crate::error::ErrorKind::Permanent, format!($($message)+)) };
}
pub(crate) use {likely_permanent, permanent, transient};

pub trait ErrorContext {
    /// Prefixes the error's message with the action that failed.
    fn context(self, action: impl std::fmt::Display) -> Self;
}

impl ErrorContext for BuildError {
    fn context(self, action: impl std::fmt::Display) -> Self {
        Self { message: format!("{action}: {}", self.message), ..self }
    }
}

impl<T> ErrorContext for Result<T> {
    fn context(self, action: impl std::fmt::Display) -> Self {
        self.map_err(|error| error.context(action))
    }
}

impl BuildError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), log_tail: String::new() }
    }

    /// A transient error whose message includes each source of `error`.
    pub fn caused_by(error: &(dyn std::error::Error + 'static)) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            if !message.contains(&cause.to_string()) {
                message += &format!(": {cause}");
            }
        }
        transient!("{message}")
    }

    pub fn from_status(status: StatusCode) -> Self {
        let is_transient = status.is_server_error() || [408, 429].contains(&status.as_u16());
        let kind = if is_transient { ErrorKind::Transient } else { ErrorKind::LikelyPermanent };
        Self::new(kind, format!("the server answered {status}"))
    }
}

impl From<guard::Error> for BuildError {
    fn from(error: guard::Error) -> Self {
        match error {
            guard::Error::Refused(why) => permanent!("{why}"),
            guard::Error::Unchecked(why) => transient!("{why}"),
            guard::Error::Request(error) => error.into(),
        }
    }
}

impl From<reqwest::Error> for BuildError {
    fn from(error: reqwest::Error) -> Self {
        let kind = if error.is_builder() { ErrorKind::Permanent } else { ErrorKind::Transient };
        Self { kind, ..Self::caused_by(&error.without_url()) }
    }
}

impl From<ApiError> for BuildError {
    fn from(error: ApiError) -> Self {
        let message = error.to_string();
        // The denial of a webhook or an admission policy is transient, since either can be changed.
        // It may have any status code, so only its text identifies it.
        let is_denied =
            ["denied request", "denied the request"].iter().any(|it| message.contains(it));
        match error.code() {
            Some(400 | 422) if !is_denied => permanent!("{message}"),
            _ => transient!("{message}"),
        }
    }
}

impl From<std::io::Error> for BuildError {
    fn from(error: std::io::Error) -> Self {
        Self::caused_by(&error)
    }
}
