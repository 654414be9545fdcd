//! Answers a registry's `WWW-Authenticate` challenge, with a password or a bearer token.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Response, Url};
use slipway_runtime::guard::Http;

use super::credentials::Credentials;
use crate::error::{ErrorContext, Result, permanent};
use crate::network::{self, secret_header};

pub struct Login<'a> {
    pub http: &'a Http,
    pub registry: &'a Url,
    pub credentials: Option<&'a Credentials>,
    /// Requested in addition to the challenge's scopes, so that one token covers a whole push.
    pub scope: String,
}

pub enum LoginResult {
    /// The `Authorization` header to try, if there is one.
    Try(Option<HeaderValue>),
    /// The token service refused, and its response may say why.
    Refused(Response),
}

impl Login<'_> {
    pub async fn answer(&self, challenge: &str) -> Result<LoginResult> {
        let (scheme, parameters) = challenge.split_once(' ').unwrap_or((challenge, ""));
        if !scheme.eq_ignore_ascii_case("bearer") {
            return self.basic().map(LoginResult::Try);
        }
        let realm = network::parse_url(parameter(parameters, "realm"));
        let mut url = realm.context("its token service")?;
        if url.scheme() != "https" && self.registry.scheme() == "https" {
            return Err(permanent!("its token service does not use TLS"));
        }
        let mut scopes = Vec::from_iter(parameter(parameters, "scope").split_whitespace());
        if !scopes.contains(&&*self.scope) {
            scopes.push(&self.scope);
        }
        let service = ("service", parameter(parameters, "service"));
        let request = if let Some(Credentials::RefreshToken(token)) = self.credentials {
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
            let get = self.http.request(Method::GET, url);
            self.basic()?.into_iter().fold(get, |get, basic| get.header(AUTHORIZATION, basic))
        };
        let response = network::send(self.http, request).await?;
        // OAuth answers 400 to an expired refresh token. The registry's 401 is the clearer error.
        if response.status() == 400
            && matches!(self.credentials, Some(Credentials::RefreshToken(_)))
        {
            return Ok(LoginResult::Try(None));
        }
        if [400, 401, 403].contains(&response.status().as_u16()) {
            return Ok(LoginResult::Refused(response));
        }
        let answer = network::json(network::successful(response)?).await?;
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        token
            .map(|token| secret_header(&format!("Bearer {token}")))
            .transpose()
            .map(LoginResult::Try)
    }

    fn basic(&self) -> Result<Option<HeaderValue>> {
        let Some(Credentials::Password { user, password }) = self.credentials else {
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
