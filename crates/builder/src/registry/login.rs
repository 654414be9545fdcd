//! Answers a registry's `WWW-Authenticate` challenge, with a password or a bearer token.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Response};

use super::credentials::Credentials;
use super::{Repository, authorized};
use crate::error::{ErrorContext, Result, permanent};
use crate::network::{self, secret_header};

pub enum LoginResult {
    /// The `Authorization` header to try, if there is one.
    Try(Option<HeaderValue>),
    /// The token service refused, and its response may say why.
    Refused(Response),
}

impl Repository {
    pub(super) async fn log_in(&self, challenge: &str) -> Result<LoginResult> {
        let (scheme, parameters) = challenge.split_once(' ').unwrap_or((challenge, ""));
        if !scheme.eq_ignore_ascii_case("bearer") {
            return self.basic().map(LoginResult::Try);
        }
        let mut url =
            network::parse_url(parameter(parameters, "realm")).context("its token service")?;
        if url.scheme() != "https" && self.root.scheme() == "https" {
            return Err(permanent!("its token service does not use TLS"));
        }
        let mut scopes = Vec::from_iter(parameter(parameters, "scope").split_whitespace());
        // Requested in addition to the challenge's scopes, so that one token covers a whole push.
        let actions = if self.pushes { "pull,push" } else { "pull" };
        let own_scope = format!("repository:{}:{actions}", self.name);
        if !scopes.contains(&&*own_scope) {
            scopes.push(&own_scope);
        }
        let service = ("service", parameter(parameters, "service"));
        let request = if let Some(Credentials::RefreshToken(token)) = &self.credentials {
            let mut form = url.clone();
            form.query_pairs_mut().clear().extend_pairs([
                service,
                ("scope", &scopes.join(" ")),
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "slipway"),
            ]);
            let post = self.http.request(Method::POST, url);
            post.header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form.query().unwrap_or_default().to_owned())
        } else {
            let scopes = scopes.iter().map(|scope| ("scope", *scope));
            url.query_pairs_mut().extend_pairs(scopes.chain([service]));
            authorized(self.http.request(Method::GET, url), self.basic()?)
        };
        let response = network::send(&self.http, request).await?;
        // OAuth answers 400 to an expired refresh token. The registry's 401 is the clearer error.
        let is_oauth = matches!(self.credentials, Some(Credentials::RefreshToken(_)));
        if response.status() == 400 && is_oauth {
            return Ok(LoginResult::Try(None));
        }
        if [400, 401, 403].contains(&response.status().as_u16()) {
            return Ok(LoginResult::Refused(response));
        }
        let answer = network::json(network::successful(response)?).await?;
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        let bearer = token.map(|token| secret_header(&format!("Bearer {token}")));
        bearer.transpose().map(LoginResult::Try)
    }

    fn basic(&self) -> Result<Option<HeaderValue>> {
        let Some(Credentials::Password { user, password }) = &self.credentials else {
            return Ok(None);
        };
        let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
        secret_header(&format!("Basic {encoded}")).map(Some)
    }
}

/// A parameter of a challenge, or an empty string. A quoted value may hold commas.
fn parameter<'a>(mut rest: &'a str, wanted: &str) -> &'a str {
    while let Some((name, after)) = rest.split_once('=') {
        let (after, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let value;
        (value, rest) = after.split_once(end).unwrap_or((after, ""));
        if name.trim_matches([',', ' ']).eq_ignore_ascii_case(wanted) {
            return value;
        }
    }
    ""
}

#[test]
fn a_challenge_may_quote_commas_and_equal_signs() {
    let challenge = r#"Realm="https://a/t?b=c", service=hub,scope="repository:a/b:pull,push""#;
    let values = ["realm", "service", "scope", "error"].map(|name| parameter(challenge, name));
    assert_eq!(values, ["https://a/t?b=c", "hub", "repository:a/b:pull,push", ""]);
}
