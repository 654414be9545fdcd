//! Chooses the address, HTTP client and credentials with which a namespace reaches a repository.

use reqwest::Method;

use super::credentials::Credentials;
use super::{DockerConfig, Ecr, Repository, ecr, upload};
use crate::error::{BuildError, ErrorContext, Result, permanent, transient};
use crate::network::{self, Network};
use crate::reference::{DOCKER_HUB, Reference, Server, api_host, is_repository_name};
use crate::settings::Settings;

pub struct RegistryAccess<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub ecr: &'a Ecr,
    pub namespace: &'a str,
    /// From the Secret that the request names. It takes precedence over the operator's credentials.
    pub named: DockerConfig,
    /// From the namespace's `yatai-regcred`. It is used only if there are no other credentials.
    pub fallback: DockerConfig,
    /// The host that the request allows to be reached without TLS.
    pub insecure_host: Option<String>,
}

impl RegistryAccess<'_> {
    /// The repository of a base image, or its mirror.
    pub async fn for_pulling(&self, image: &Reference) -> Result<Repository> {
        let mirror = self.settings.registry_mirror.iter().find(|(host, _)| *host == image.host);
        let Some((_, mirror)) = mirror else {
            let server = self.configured_server(&image.host);
            return self.open(image, server, self.may_use_builder_credentials(image), false).await;
        };
        let repository = format!("{}{}", mirror.path, image.repository);
        let mirrored = Reference { host: mirror.host.clone(), repository, ..image.clone() };
        // A mirror whose path contains the namespaces' repositories must not expose another
        // namespace's images.
        let own = self.settings.repository_of(self.namespace);
        let may_use_builder_credentials = !own.starts_with(&mirror.path)
            || self.configured_server(&mirror.host).is_none()
            || self.may_use_builder_credentials(&mirrored);
        self.open(&mirrored, Some(mirror), may_use_builder_credentials, false).await
    }

    pub async fn for_pushing(&self, image: &Reference) -> Result<Repository> {
        let server = self.configured_server(&image.host);
        // Docker Hub itself would only say that access is denied.
        if image.host == DOCKER_HUB && image.repository.split('/').count() != 2 {
            let why = format!("Docker Hub takes only ACCOUNT/NAME, and not {}", image.repository);
            return Err(match self.settings.repository_of(self.namespace) == image.repository {
                true => transient!(
                    "{why}. An operator can set --registry to docker.io/ACCOUNT, with no \
                     --registry-repository"
                ),
                false => permanent!("{why}"),
            });
        }
        // `--build-grant` allows only pulls.
        self.open(image, server, self.is_own(image), true).await
    }

    /// The address at which the builder reaches `host`, if that is the operator's registry.
    fn configured_server(&self, host: &str) -> Option<&Server> {
        let Settings { registry, registry_in_cluster, .. } = self.settings;
        let is_named =
            [registry, registry_in_cluster].into_iter().flatten().any(|it| it.host == host);
        registry_in_cluster.as_ref().or(registry.as_ref()).filter(|_| is_named)
    }

    fn is_own(&self, image: &Reference) -> bool {
        self.configured_server(&image.host).is_some()
            && self.settings.owns(self.namespace, &image.repository)
    }

    fn may_use_builder_credentials(&self, image: &Reference) -> bool {
        self.is_own(image)
            || self.settings.grants(self.namespace, &format!("{}/{}", image.host, image.repository))
    }

    /// `server` is set if the operator configured the address, which is then trusted.
    async fn open(
        &self,
        image: &Reference,
        server: Option<&Server>,
        may_use_builder_credentials: bool,
        pushes: bool,
    ) -> Result<Repository> {
        let name = &image.repository;
        let host = server.map_or(&image.host, |server| &server.host);
        let stored = |config: &DockerConfig| {
            config.stored(host, name).or_else(|| config.stored(&image.host, name))
        };
        let public =
            self.settings.registry.as_ref().filter(|_| self.configured_server(host).is_some());
        let public = public.map_or(host, |it| &it.host);
        let mut credentials = stored(&self.named);
        let mut ecr = None;
        if credentials.is_none() && may_use_builder_credentials {
            let config = configured_credentials(self.settings).await?;
            credentials =
                config.stored_or_from_helper(host, name).await?.or_else(|| stored(&config));
            if credentials.is_none() {
                ecr = self.ecr.login(public)?;
            }
        }
        let fallback = stored(&self.fallback);
        // The builder's AWS identity may be meant only for buckets, so fall back if it cannot log
        // in.
        if let Some(login) = ecr.clone().filter(|_| fallback.is_some()) {
            ecr = login.password().await.ok().map(|_| login);
        }
        let chunk_size = self.settings.upload_chunk_size;
        let http = &self.network.client(server.is_some(), self.namespace)?;
        let root =
            |scheme| network::parse_url(&format!("{scheme}://{}/v2/{name}/", api_host(host)));
        let is_plain_http = match server {
            Some(server) => server.is_plain_http,
            None if self.insecure_host.as_ref() == Some(host) => {
                network::send(http, http.request(Method::HEAD, root("https")?)).await.is_err()
            }
            None => false,
        };
        Ok(Repository {
            http: http.clone(),
            root: root(if is_plain_http { "http" } else { "https" })?,
            host: host.clone(),
            name: name.clone(),
            credentials: credentials.or(fallback),
            ecr,
            is_ecr: ecr::is_ecr(public),
            chunk_size: chunk_size.unwrap_or_else(|| upload::default_chunk_size(public)).into(),
            pushes,
            authorization: Default::default(),
        })
    }
}

async fn configured_credentials(settings: &Settings) -> Result<DockerConfig> {
    let Some(file) = &settings.registry_config else { return Ok(DockerConfig::default()) };
    let bytes = tokio::fs::read(file).await.map_err(BuildError::from);
    bytes.and_then(DockerConfig::parse).context("--registry-config")
}

/// If `--registry` is Docker Hub and names no account, sets it to the user of the operator's login.
pub async fn find_hub_account(settings: &mut Settings) {
    if !settings.lacks_hub_account() {
        return;
    }
    // If no account is found, each request's status explains what is missing.
    let Ok(config) = configured_credentials(settings).await else { return };
    if let Ok(Some(Credentials::Password { user, .. })) =
        config.stored_or_from_helper(DOCKER_HUB, "").await
        && let Some(registry) = &mut settings.registry
        && is_repository_name(&user.to_ascii_lowercase())
    {
        registry.path = format!("{}/", user.to_ascii_lowercase());
    }
}

#[cfg(test)]
mod tests {
    use slipway_runtime::guard::Guard;

    use super::*;

    /// Nothing here connects: a repository is only opened.
    #[tokio::test]
    async fn the_operators_credentials_serve_only_the_namespaces_own_and_granted_repositories() {
        slipway_runtime::install_crypto();
        let file = tempfile::NamedTempFile::new().unwrap();
        let login = r#"{"username": "operator", "password": "p"}"#;
        std::fs::write(&file, format!(r#"{{"auths": {{"r.test": {login}, "b.test": {login}}}}}"#))
            .unwrap();
        let settings = Settings::from_flags(&format!(
            "--registry=r.test --registry-config={} --build-grant=*=b.test/bases \
             --registry-mirror=docker.io=r.test/hub,quay.io=r.test,gcr.io=r.test/yatai-bentos",
            file.path().display()
        ));
        let kube = kube::Config::new("http://127.0.0.1:1".parse().unwrap()).try_into().unwrap();
        let network = Network::new(&settings, &Guard::default(), kube).unwrap();
        let registry_access = RegistryAccess {
            network: &network,
            ecr: &Ecr::new(&settings, &network).unwrap(),
            settings: &settings,
            namespace: "a",
            named: DockerConfig::default(),
            fallback: DockerConfig::default(),
            insecure_host: None,
        };
        for (image, pulls, pushes) in [
            ("r.test/yatai-bentos/a", true, true),
            ("r.test/yatai-bentos/a/iris", true, true),
            ("r.test/yatai-bentos/ab", false, false),
            ("b.test/yatai-bentos/a", false, false),
            ("b.test/bases/cuda", true, false),
            ("python", true, false),
            ("quay.io/yatai-bentos/b", false, false),
            ("gcr.io/b", false, false),
        ] {
            let reference = Reference::parse(image).unwrap();
            let opened = [
                registry_access.for_pulling(&reference).await,
                registry_access.for_pushing(&reference).await,
            ];
            let opened = opened.map(Result::unwrap);
            assert_eq!(
                opened.each_ref().map(|it| it.credentials.is_some()),
                [pulls, pushes],
                "{image}"
            );
            assert!(opened.iter().all(|it| it.root.scheme() == "https"));
        }
    }
}
