//! The names of registries and images.
//!
//! oci-spec's `Reference` is not used, because it accepts other names than the builder does: it
//! refuses IPv6 hosts, allows non-ASCII tags and digests other than SHA-256, and keeps a host's
//! case. It also adds `:latest`, which would change the image's name in a request's status.

use std::fmt;
use std::str::FromStr;

use oci_spec::image::{Digest, DigestAlgorithm};

pub const DOCKER_HUB: &str = "docker.io";

/// A registry's address, as written in a flag or in a Docker `config.json`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// Includes the port. All of Docker Hub's names become [`DOCKER_HUB`].
    pub host: String,
    /// A prefix for each repository. It is empty or ends with a slash.
    pub path: String,
    pub is_plain_http: bool,
}

impl FromStr for Server {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("https", text.trim()));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let path = match path.trim_matches('/') {
            "" | "v1" | "v2" => String::new(),
            path if is_repository_name(path) => format!("{path}/"),
            _ => return Err("its path must be lower-case names joined by '/'".into()),
        };
        let host = canonical_host(host).filter(|_| ["http", "https"].contains(&scheme));
        let host =
            host.ok_or("expected HOST or HOST:PORT, with https:// or http:// if you like")?;
        Ok(Self { host, path, is_plain_http: scheme == "http" })
    }
}

fn canonical_host(text: &str) -> Option<String> {
    let host = text.to_ascii_lowercase();
    let is_plain = host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c));
    reqwest::Url::parse(&format!("https://{host}")).ok().filter(|_| is_plain)?;
    let hub = ["index.docker.io", "registry-1.docker.io", "registry.hub.docker.com"];
    Some(if hub.contains(&&*host) { DOCKER_HUB.to_owned() } else { host })
}

/// Where a registry's API is served.
pub fn api_host(host: &str) -> &str {
    if host == DOCKER_HUB { "registry-1.docker.io" } else { host }
}

/// The name by which Docker asks a credential helper for a registry.
pub fn login_name(host: &str) -> &str {
    if host == DOCKER_HUB { "https://index.docker.io/v1/" } else { host }
}

pub fn is_repository_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_plain)
            && part.ends_with(is_plain)
            && part.chars().all(|c| is_plain(c) || "._-".contains(c))
    };
    text.len() <= 255 && text.split('/').all(is_part)
}

pub fn is_tag(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128
        && text.starts_with(is_word)
        && text.chars().all(|c| is_word(c) || ".-".contains(c))
}

/// Parses `sha256:HEX`. The result is safe to use in a path or a URL.
pub fn parse_sha256(text: &str) -> Option<Digest> {
    Digest::try_from(text).ok().filter(|digest| *digest.algorithm() == DigestAlgorithm::Sha256)
}

/// An image's name, with Docker's defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub host: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<String>,
}

impl Reference {
    pub fn parse(text: &str) -> Option<Self> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (name, tag) = tagged.map_or((name, None), |(name, tag)| (name, Some(tag)));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (host, path) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        let host = canonical_host(host)?;
        let is_official = host == DOCKER_HUB && !path.contains('/');
        let is_valid = is_repository_name(path)
            && tag.is_none_or(is_tag)
            && digest.is_none_or(|digest| parse_sha256(digest).is_some());
        is_valid.then(|| Self {
            host,
            repository: if is_official { format!("library/{path}") } else { path.to_owned() },
            tag: tag.map(str::to_owned),
            digest: digest.map(str::to_owned),
        })
    }

    /// The digest or tag to request from the repository.
    pub fn version(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or("latest")
    }

    pub fn pinned(&self, digest: &str) -> Self {
        Self { digest: Some(digest.to_owned()), ..self.clone() }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.host, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_server_is_the_same_server() {
        let spellings = "docker.io index.docker.io https://index.docker.io/v1/ \
                         https://registry-1.docker.io/v2 Docker.io/";
        for text in spellings.split(' ') {
            let expected =
                Server { host: DOCKER_HUB.into(), path: "".into(), is_plain_http: false };
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for text in ["", "ftp://a", "user:word@a", "a:port", "a/../b"] {
            assert!(text.parse::<Server>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_reference_gets_dockers_defaults_and_cannot_leave_its_repository() {
        let full = |text| Reference::parse(text).map(|it| it.to_string());
        assert_eq!(full("python:3.11").unwrap(), "docker.io/library/python:3.11");
        assert_eq!(full("team/a").unwrap(), "docker.io/team/a");
        assert_eq!(full("localhost:5000/a/b:V_1").unwrap(), "localhost:5000/a/b:V_1");
        for text in ["a.io/b/../c", "a.io/B", "a:b?c", "a@sha256:../b", "https://a.io/b", "a.io/"] {
            assert_eq!(full(text), None, "{text}");
        }
    }

    #[test]
    fn a_damaged_reference_is_refused_or_survives_its_text() {
        let pinned = format!("a.io:5000/b/c-d:V_1@sha256:{}", "0".repeat(64));
        slipway_fuzz::texts(&[&pinned, "python:3.11", "[::1]:5000/a"], |text| {
            let Some(reference) = Reference::parse(text) else { return false };
            assert_eq!(Reference::parse(&reference.to_string()), Some(reference));
            true
        });
    }
}
