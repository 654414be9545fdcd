//! Turns a registry's error response into a message and an error kind.

use oci_spec::distribution::ErrorCode;
use reqwest::StatusCode;
use serde_json::Value;
use slipway_reconcile::journal;

use crate::error::{BuildError, ErrorKind};

/// How far authentication got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthState {
    NoCredentials,
    CredentialsSent,
    TokenIssued,
}

pub struct ErrorResponse<'a> {
    pub status: StatusCode,
    pub body: &'a [u8],
    pub auth_state: AuthState,
    pub pushes: bool,
    pub is_ecr: bool,
}

impl ErrorResponse<'_> {
    pub fn error(&self) -> BuildError {
        let Self { status, auth_state, pushes, is_ecr, .. } = *self;
        let mut error = BuildError::from_status(status);
        let detail = self.detail();
        let code = self.code();
        // ECR has no error code for an expired password.
        let is_expired = is_ecr && detail.to_ascii_lowercase().contains("expired");
        let access = if pushes { "push to" } else { "pull from" };
        let explanation = match (status.as_u16(), auth_state) {
            (404, _) if code == Some(ErrorCode::NameUnknown) => "the repository does not exist".to_owned(),
            (401 | 403, AuthState::NoCredentials) if is_ecr => {
                "there are no credentials for it, and no AWS identity that may be used".to_owned()
            }
            (401 | 403, AuthState::NoCredentials) => "there are no credentials for it".to_owned(),
            (401 | 403, _) if is_expired => {
                "a password for ECR lasts 12 hours, so give the builder an AWS identity in its place"
                    .to_owned()
            }
            (401, AuthState::CredentialsSent) => "it refuses the credentials".to_owned(),
            (401, AuthState::TokenIssued) => {
                format!("the login was accepted, but may not {access} this repository, if it exists")
            }
            (403, _) if detail.is_empty() => format!("the login may not {access} this repository"),
            _ => String::new(),
        };
        if !detail.is_empty() {
            error.message += &format!(" ({detail})");
        }
        if !explanation.is_empty() {
            error.message += &format!("; {explanation}");
        }
        let is_blob_gone =
            matches!(code, Some(ErrorCode::BlobUnknown | ErrorCode::ManifestBlobUnknown));
        match status.as_u16() {
            413 => error.kind = ErrorKind::Permanent,
            // Retrying cannot bring back a blob that was garbage-collected.
            404 if is_blob_gone => {}
            // An operator can fix these for a push. For a pull, Docker Hub also answers 401 to a
            // mistyped base image, so retries stay limited.
            401 | 403 | 404 if pushes => error.kind = ErrorKind::Transient,
            _ => {}
        }
        error
    }

    /// The code of the first error. oci-spec's `ErrorResponse` would refuse the whole body if any
    /// error had a code of the registry's own.
    fn code(&self) -> Option<ErrorCode> {
        let body: Value = serde_json::from_slice(self.body).ok()?;
        body["errors"][0]["code"].as_str()?.to_ascii_uppercase().parse().ok()
    }

    /// The registry's own message: from the API's list of errors, a token service's JSON, or the
    /// first line of plain text.
    fn detail(&self) -> String {
        let detail = match serde_json::from_slice::<Value>(self.body) {
            Ok(body) => {
                let first = &body["errors"][0];
                let own = ["code", "message", "detail"].map(|field| &first[field]);
                let others = ["error", "error_description", "details"].map(|field| &body[field]);
                let texts = own.into_iter().chain(others).filter_map(Value::as_str);
                Vec::from_iter(texts.filter(|text| !text.is_empty())).join(": ")
            }
            Err(_) => {
                let text = str::from_utf8(self.body).unwrap_or_default().trim();
                text.lines().next().filter(|line| !line.starts_with('<')).unwrap_or("").to_owned()
            }
        };
        journal::head(&detail, 500)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_credentials_are_blamed_only_when_they_are_the_cause() {
        use AuthState::*;
        let error = |code, message| {
            serde_json::json!({"errors": [{"code": code, "message": message}]}).to_string()
        };
        for (status, body, auth_state, ending) in [
            (
                401,
                r#"{"details": "wrong"}"#.into(),
                CredentialsSent,
                "(wrong); it refuses the credentials",
            ),
            (401, String::new(), TokenIssued, "may not push to this repository, if it exists"),
            (401, "<html>".into(), NoCredentials, "Unauthorized; there are no credentials for it"),
            (403, error("DENIED", "over quota"), TokenIssued, "Forbidden (DENIED: over quota)"),
            (404, error("NAME_UNKNOWN", ""), CredentialsSent, "; the repository does not exist"),
            (429, "slow down\nplease".into(), TokenIssued, "(slow down)"),
        ] {
            let (status, body) = (StatusCode::from_u16(status).unwrap(), String::as_bytes(&body));
            let error =
                ErrorResponse { status, body, auth_state, pushes: true, is_ecr: false }.error();
            assert!(error.message.ends_with(ending), "{error}");
            assert_eq!(error.kind, ErrorKind::Transient, "{error}");
        }
        let (status, body) = (StatusCode::NOT_FOUND, error("BLOB_UNKNOWN", ""));
        let body = body.as_bytes();
        let lost =
            ErrorResponse { status, body, auth_state: TokenIssued, pushes: true, is_ecr: false };
        assert_eq!(lost.error().kind, ErrorKind::LikelyPermanent);
    }
}
