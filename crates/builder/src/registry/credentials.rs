//! Docker's `config.json`, and the credential helpers that it may name.

use std::collections::BTreeMap;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use slipway_resources::text;
use tokio::io::AsyncWriteExt;

use crate::error::{ErrorContext, Result, transient};
use crate::network::TIMEOUT;
use crate::reference::{Server, login_name};

#[derive(Clone, PartialEq, Eq)]
pub enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// Exchanged for a bearer token by OAuth.
    RefreshToken(String),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DockerConfig {
    auths: BTreeMap<String, AuthEntry>,
    #[serde(skip_serializing)]
    cred_helpers: BTreeMap<String, String>,
    #[serde(skip_serializing)]
    creds_store: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl DockerConfig {
    pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Self> {
        // The JSON parser's own message may quote a password.
        let invalid = |line| transient!("it is not a Docker config.json (line {line})");
        let text = text::decode(bytes.as_ref()).map_err(|error| invalid(error.line))?;
        serde_json::from_str(&text).map_err(|error| invalid(error.line()))
    }

    /// The credentials for exactly this host whose path is the longest prefix of the repository.
    pub fn stored(&self, host: &str, repository: &str) -> Option<Credentials> {
        let entries = self.auths.iter().filter_map(|(name, entry)| {
            let server = name.parse::<Server>().ok()?;
            let applies = server.host == host && format!("{repository}/").starts_with(&server.path);
            Some((server.path.len(), entry.credentials().filter(|_| applies)?))
        });
        entries.max_by_key(|(length, _)| *length).map(|(_, credentials)| credentials)
    }

    /// May run a credential helper, so it must be called only on the operator's own file.
    pub async fn stored_or_from_helper(
        &self,
        host: &str,
        repository: &str,
    ) -> Result<Option<Credentials>> {
        let is_host = |name: &&String| name.parse::<Server>().is_ok_and(|it| it.host == host);
        let named = self.cred_helpers.iter().find(|(name, _)| is_host(name));
        let helper = named.map_or(&self.creds_store, |(_, helper)| helper);
        if helper.is_empty() {
            return Ok(self.stored(host, repository));
        }
        let program = format!("docker-credential-{helper}");
        let result = tokio::time::timeout(TIMEOUT, run_helper(&program, login_name(host))).await;
        let result = result.unwrap_or_else(|_| Err(transient!("it did not answer")));
        Ok(result.context(program)?.or_else(|| self.stored(host, repository)))
    }
}

impl AuthEntry {
    fn credentials(&self) -> Option<Credentials> {
        if !self.identitytoken.is_empty() {
            return Some(Credentials::RefreshToken(self.identitytoken.clone()));
        }
        let joined = BASE64_STANDARD.decode(self.auth.trim()).unwrap_or_default();
        let joined = String::from_utf8_lossy(&joined);
        let (user, password) = joined.split_once(':').unwrap_or((&self.username, &self.password));
        let user = user.to_owned();
        let password = password.trim_end_matches(['\r', '\n']).to_owned();
        (!user.is_empty()).then_some(Credentials::Password { user, password })
    }
}

async fn run_helper(program: &str, server: &str) -> Result<Option<Credentials>> {
    let mut command = tokio::process::Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // If the helper has already exited, its status explains more than the write error.
        let _ = input.write_all(server.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    // The helper protocol has only this text for a missing entry.
    if output.stdout.starts_with(b"credentials not found") {
        return Ok(None);
    }
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let login = answer["Username"].as_str().zip(answer["Secret"].as_str());
    let (user, secret) =
        login.ok_or_else(|| transient!("it gave no credentials ({})", output.status))?;
    Ok(Some(match user {
        "<token>" => Credentials::RefreshToken(secret.into()),
        _ => Credentials::Password { user: user.into(), password: secret.into() },
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_only_to_their_own_host_and_path() {
        let config = DockerConfig::parse(
            r#"{"auths": {
                "https://index.docker.io/v1/": {"auth": "aHViOmE6Ygo="},
                "a.io": {"username": "all", "password": "1"},
                "a.io/team": {"username": "team", "password": "2"}
            }}"#,
        );
        let config = config.unwrap();
        let login = |host, repository| match config.stored(host, repository) {
            Some(Credentials::Password { user, password }) => format!("{user} {password}"),
            _ => String::new(),
        };
        assert_eq!(login("docker.io", "library/python"), "hub a:b");
        assert_eq!([login("a.io", "team/x"), login("a.io", "teams")], ["team 2", "all 1"]);
        assert_eq!([login("a.io:5000", "x"), login("a.io.example", "x")], ["", ""]);
    }
}
