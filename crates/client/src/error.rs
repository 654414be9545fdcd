//! What a call can fail with.

use http::StatusCode;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The Kubernetes API refused a request, or could not be reached.
    #[error("a request to Kubernetes failed")]
    Kubernetes(#[source] Box<kube::Error>),
    /// The job was deleted before it finished, or before its end could be seen.
    #[error("the job was deleted")]
    Deleted,
    /// The server's address cannot be used.
    #[error("the Slipway server's URL must look like https://slipway.example.com")]
    InvalidUrl,
    /// The server wants a token, and there is none.
    #[error(
        "the Slipway server needs a bearer token, and a client certificate cannot stand in for \
         one; get one with `kubectl create token SERVICE-ACCOUNT`"
    )]
    NoToken,
    /// The token cannot be read or renewed.
    #[error("cannot get a token")]
    Token(#[source] BoxError),
    /// The server did not answer, or closed the connection early.
    #[error("cannot reach the Slipway server at {url}")]
    Unreachable {
        /// The server's address.
        url: String,
        /// What the connection failed with.
        source: BoxError,
    },
    /// The server answered with an error.
    #[error("the Slipway server answered {status}: {detail}")]
    Refused {
        /// The HTTP status.
        status: StatusCode,
        /// What went wrong, and what to do about it.
        detail: String,
    },
    /// The answer is not one that a Slipway server gives.
    #[error("the answer does not look like a Slipway server's")]
    Unreadable(#[source] BoxError),
}

impl Error {
    /// Whether the same call may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        let is_retryable = |code: u16| matches!(code, 408 | 429 | 500..);
        match self {
            Self::Unreachable { .. } => true,
            Self::Refused { status, .. } => is_retryable(status.as_u16()),
            Self::Kubernetes(error) => match &**error {
                kube::Error::Api(status) => is_retryable(status.code),
                kube::Error::Service(_)
                | kube::Error::HyperError(_)
                | kube::Error::ReadEvents(_) => true,
                _ => false,
            },
            _ => false,
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kubernetes(Box::new(error))
    }
}
