//! The builder's flags.

use std::path::PathBuf;

use serde_json::{Map, Value};
use slipway_resources::quantity::Quantity;
use slipway_runtime::SecretUrl;

use crate::reference::{DOCKER_HUB, Server, is_repository_name};

const NAMESPACE: &str = "{namespace}";

#[derive(Clone, Debug, clap::Args)]
#[group(id = "builder")]
pub struct Settings {
    /// The registry that images go to, as nodes reach it, with an account or a project if it needs
    /// one: docker.io/acme. Only `http://` turns TLS off
    #[arg(long, env = "SLIPWAY_REGISTRY", value_name = "SERVER")]
    pub(crate) registry: Option<Server>,

    /// The same registry as the builder reaches it, if that differs
    #[arg(long, env = "SLIPWAY_REGISTRY_IN_CLUSTER", value_name = "SERVER", requires = "registry")]
    #[arg(value_parser = parse_server)]
    pub(crate) registry_in_cluster: Option<Server>,

    /// The repository of each namespace. Without the placeholder, all namespaces share one
    /// [default: yatai-bentos/{namespace}, and yatai-bentos-{namespace} on Docker Hub]
    #[arg(long, env = "SLIPWAY_REGISTRY_REPOSITORY", value_name = "NAME")]
    #[arg(value_parser = parse_repository)]
    registry_repository: Option<String>,

    /// Put the namespace in each image's tag
    #[arg(long, env = "SLIPWAY_REGISTRY_TAG_NAMESPACE")]
    pub(crate) registry_tag_namespace: bool,

    /// A Docker config.json with credentials or credential helpers, read again for each build
    #[arg(long, env = "SLIPWAY_REGISTRY_CONFIG", value_name = "FILE")]
    pub(crate) registry_config: Option<PathBuf>,

    /// Where to get the base images of a registry instead, such as docker.io=harbor.example/hub
    #[arg(long, env = "SLIPWAY_REGISTRY_MIRROR", value_name = "HOST=SERVER")]
    #[arg(value_delimiter = ',', value_parser = parse_mirror)]
    pub(crate) registry_mirror: Vec<(String, Server)>,

    /// Let a namespace, or * for all, use the builder's own credentials below a prefix such as
    /// s3://bentos/{namespace}, yatai://iris or harbor.example/bases
    #[arg(long, env = "SLIPWAY_BUILD_GRANT", value_name = "NAMESPACE=PREFIX")]
    #[arg(value_delimiter = ',', value_parser = parse_pair)]
    build_grant: Vec<(String, String)>,

    /// The image of build pods. It needs buildah, sh, tar and the usual commands
    #[arg(long, env = "SLIPWAY_BUILD_IMAGE", value_name = "IMAGE")]
    #[arg(default_value = "quay.io/buildah/stable:v1.41")]
    pub(crate) build_image: String,

    /// Run every build pod in this namespace, and not in its request's
    #[arg(long, env = "SLIPWAY_BUILD_NAMESPACE", value_name = "NAME", value_parser = parse_namespace)]
    pub build_namespace: Option<String>,

    /// Fields of the build container's securityContext, as JSON or YAML. A null removes one of ours
    #[arg(long, env = "SLIPWAY_BUILD_SECURITY_CONTEXT", value_name = "JSON")]
    #[arg(value_parser = crate::security_context::parse)]
    pub(crate) build_security_context: Option<Map<String, Value>>,

    /// A proxy for downloads, registries and the steps of a Dockerfile
    #[arg(long, env = "SLIPWAY_BUILD_PROXY", hide_env_values = true, value_name = "URL")]
    pub(crate) build_proxy: Option<SecretUrl>,

    /// Hosts, domains and ranges that are reached without the proxy, separated by commas
    #[arg(long, env = "SLIPWAY_BUILD_NO_PROXY", value_name = "HOSTS")]
    #[arg(default_value = "", hide_default_value = true)]
    pub(crate) build_no_proxy: String,

    /// A private authority's certificates, for downloads, registries and the steps of a Dockerfile
    #[arg(long, env = "SLIPWAY_BUILD_CA_FILE", value_name = "FILE")]
    pub(crate) build_ca_file: Option<PathBuf>,

    /// Keep Istio's sidecar off build pods, unless a request asks for it
    #[arg(long, env = "SLIPWAY_BUILD_WITHOUT_ISTIO")]
    pub(crate) build_without_istio: bool,

    /// How many build pods may run at once
    #[arg(long, env = "SLIPWAY_MAX_BUILD_PODS", value_name = "COUNT", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    pub(crate) max_build_pods: u8,

    /// The most that a bento and its models may unpack to
    #[arg(long, env = "SLIPWAY_MAX_BENTO_SIZE", value_name = "SIZE", default_value = "50Gi")]
    #[arg(value_parser = parse_size)]
    pub(crate) max_bento_size: u64,

    /// The most that all bentos in work may take under TMPDIR [default: twice --max-bento-size]
    #[arg(long, env = "SLIPWAY_MAX_SCRATCH_SIZE", value_name = "SIZE", value_parser = parse_size)]
    max_scratch_size: Option<u64>,

    /// Models and code are split into layers of at most this. A larger file gets one to itself
    #[arg(long, env = "SLIPWAY_MAX_LAYER_SIZE", value_name = "SIZE", default_value = "2Gi")]
    #[arg(value_parser = parse_size)]
    pub(crate) max_layer_size: u64,

    /// Larger layers are uploaded in chunks of this size [default: 64Mi, or what the registry is
    /// known to take]
    #[arg(long, env = "SLIPWAY_UPLOAD_CHUNK_SIZE", value_name = "SIZE", value_parser = parse_size)]
    pub(crate) upload_chunk_size: Option<u64>,

    /// Yatai's address, for requests with no downloadUrl
    #[arg(long, env = "SLIPWAY_YATAI_URL", value_name = "URL")]
    pub(crate) yatai_url: Option<reqwest::Url>,

    /// The builder's API token for Yatai
    #[arg(long, env = "SLIPWAY_YATAI_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    pub(crate) yatai_token: Option<SecretUrl>,
}

impl Settings {
    /// Whether `--build-grant` lets the namespace fetch `address` with the builder's credentials.
    pub(crate) fn grants(&self, namespace: &str, address: &str) -> bool {
        let mut grants = self.build_grant.iter().filter(|(to, _)| to == "*" || to == namespace);
        grants.any(|(_, prefix)| is_below(address, &prefix.replace(NAMESPACE, namespace)))
    }

    /// The default is twice the largest bento, because a zip file is stored while it is unpacked.
    pub(crate) fn scratch_size(&self) -> u64 {
        self.max_scratch_size.unwrap_or(self.max_bento_size.saturating_mul(2))
    }

    /// Whether the default repository is on Docker Hub and `--registry` names no account.
    pub(crate) fn lacks_hub_account(&self) -> bool {
        let is_bare = |it: &Server| it.host == DOCKER_HUB && it.path.is_empty();
        self.registry_repository.is_none() && self.registry.as_ref().is_some_and(is_bare)
    }

    pub(crate) fn repository_of(&self, namespace: &str) -> String {
        let (host, path) = self.registry.as_ref().map_or(("", ""), |it| (&it.host, &it.path));
        // Docker Hub has only one level below an account.
        let default = match host {
            DOCKER_HUB => "yatai-bentos-{namespace}",
            _ => "yatai-bentos/{namespace}",
        };
        let name = self.registry_repository.as_deref().unwrap_or(default);
        format!("{path}{}", name.replace(NAMESPACE, namespace))
    }

    /// Whether the namespace may push to this repository of the operator's registry.
    pub(crate) fn owns(&self, namespace: &str, repository: &str) -> bool {
        let own = self.repository_of(namespace);
        let is_shared = self.registry_repository.as_ref().is_some_and(|it| !it.contains(NAMESPACE));
        repository == own || (!is_shared && is_below(repository, &own))
    }

    #[cfg(test)]
    pub(crate) fn from_flags(flags: &str) -> Self {
        use clap::{Args, FromArgMatches};
        let command = Self::augment_args(clap::Command::new("")).no_binary_name(true);
        let command = command.mut_args(|flag| flag.env(None));
        Self::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace()).unwrap())
            .unwrap()
    }
}

fn is_below(address: &str, prefix: &str) -> bool {
    let rest =
        address.strip_prefix(prefix).filter(|rest| !rest.split('/').any(|part| part == ".."));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || prefix.ends_with('/'))
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.trim().split_once('=').filter(|(a, b)| !a.is_empty() && !b.is_empty());
    parts.map(|(a, b)| (a.to_owned(), b.to_owned())).ok_or("expected two values joined by '='")
}

fn parse_server(text: &str) -> Result<Server, String> {
    let server = Some(text.parse::<Server>()?).filter(|server| server.path.is_empty());
    server.ok_or_else(|| "a path belongs in --registry".to_owned())
}

fn parse_mirror(text: &str) -> Result<(String, Server), String> {
    let (host, server) = parse_pair(text)?;
    Ok((host.parse::<Server>()?.host, server.parse()?))
}

fn parse_repository(text: &str) -> Result<String, &'static str> {
    let is_valid = is_repository_name(&text.replace(NAMESPACE, "a"));
    is_valid.then(|| text.to_owned()).ok_or("expected lower-case names joined by '/'")
}

fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() <= 63 && is_repository_name(text) && !text.contains(['/', '.', '_']);
    is_valid.then(|| text.to_owned()).ok_or("expected the name of a namespace")
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let bytes = Quantity::parse(text).ok().and_then(|size| size.ceil().try_into().ok());
    bytes.filter(|bytes| *bytes > 0).ok_or("expected a size such as 50Gi")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_docker_hub_a_namespace_has_a_repository_of_two_parts_and_no_other() {
        let hub = Settings::from_flags("--registry=index.docker.io/acme");
        assert_eq!(hub.repository_of("a"), "acme/yatai-bentos-a");
        assert!(hub.owns("a", "acme/yatai-bentos-a") && !hub.owns("a", "acme/yatai-bentos-a-b"));
        let other = Settings::from_flags("--registry=ghcr.io/acme");
        assert_eq!(other.repository_of("a"), "acme/yatai-bentos/a");
    }

    #[test]
    fn a_grant_covers_whole_path_segments_of_its_own_namespace() {
        let settings = Settings::from_flags("--build-grant=*=s3://b/{namespace},ml=yatai://");
        assert!(
            settings.grants("a", "s3://b/a/iris.bento") && settings.grants("ml", "yatai://iris")
        );
        for address in ["s3://b/ab/iris.bento", "s3://b/a/../c/iris.bento", "yatai://iris"] {
            assert!(!settings.grants("a", address), "{address}");
        }
    }
}
