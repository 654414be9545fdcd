//! Which address, client and credentials a namespace gets for a repository.

use reqwest::Method;

use super::credentials::Credentials;
use super::{DockerConfig, Ecr, Repository, ecr, upload};
use crate::error::{BuildError, Result};
use crate::network::{self, Network};
use crate::reference::{DOCKER_HUB, Reference, Server, api_host, is_repository_name};
use crate::settings::Settings;

pub struct Keyring<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
    pub ecr: &'a Ecr,
    pub namespace: &'a str,
    /// From the Secret that the request names. It comes before the operator's credentials.
    pub named: DockerConfig,
    /// From the namespace's `yatai-regcred`. It comes after them.
    pub fallback: DockerConfig,
    /// The host that the request allows to be reached without TLS.
    pub insecure_host: Option<String>,
}

impl Keyring<'_> {
    /// The repository of a base image, or its mirror.
    pub async fn for_pulling(&self, image: &Reference) -> Result<Repository> {
        match self.settings.registry_mirror.iter().find(|(host, _)| *host == image.host) {
            Some((_, mirror)) => {
                let name = format!("{}{}", mirror.path, image.repository);
                let mirrored =
                    Reference { host: mirror.host.clone(), repository: name, ..image.clone() };
                // A mirror above the tenants' repositories would lead to others' images.
                let own = self.settings.repository_of(self.namespace);
                let is_entitled = !own.starts_with(&mirror.path)
                    || self.operators_server(&mirror.host).is_none()
                    || self.is_entitled(&mirrored);
                self.open(&mirrored, Some(mirror), is_entitled, false).await
            }
            None => {
                self.open(image, self.operators_server(&image.host), self.is_entitled(image), false)
                    .await
            }
        }
    }

    pub async fn for_pushing(&self, image: &Reference) -> Result<Repository> {
        let server = self.operators_server(&image.host);
        // Docker Hub itself would only say that access is denied.
        if image.host == DOCKER_HUB && image.repository.split('/').count() != 2 {
            let why = format!("Docker Hub takes only ACCOUNT/NAME, and not {}", image.repository);
            return Err(match self.settings.repository_of(self.namespace) == image.repository {
                true => BuildError::transient(format!(
                    "{why}. An operator can set --registry to docker.io/ACCOUNT, with no \
                     --registry-repository"
                )),
                false => BuildError::permanent(why),
            });
        }
        // Grants are for reading.
        self.open(image, server, self.is_own(image), true).await
    }

    /// How the builder reaches `host`, if that is the operator's registry.
    fn operators_server(&self, host: &str) -> Option<&Server> {
        let Settings { registry, registry_in_cluster, .. } = self.settings;
        let is_named =
            [registry, registry_in_cluster].into_iter().flatten().any(|it| it.host == host);
        registry_in_cluster.as_ref().or(registry.as_ref()).filter(|_| is_named)
    }

    fn is_own(&self, image: &Reference) -> bool {
        self.operators_server(&image.host).is_some()
            && self.settings.owns(self.namespace, &image.repository)
    }

    fn is_entitled(&self, image: &Reference) -> bool {
        self.is_own(image)
            || self.settings.grants(self.namespace, &format!("{}/{}", image.host, image.repository))
    }

    /// `server` is set for an address that the operator gave.
    async fn open(
        &self,
        image: &Reference,
        server: Option<&Server>,
        is_entitled: bool,
        pushes: bool,
    ) -> Result<Repository> {
        let (name, host) = (&image.repository, server.map_or(&image.host, |server| &server.host));
        let stored = |config: &DockerConfig| {
            config.stored(host, name).or_else(|| config.stored(&image.host, name))
        };
        let mut credentials = stored(&self.named);
        if credentials.is_none() && is_entitled {
            let config = operators_config(self.settings).await?;
            credentials = config.stored_or_helped(host, name).await?.or_else(|| stored(&config));
        }
        let public =
            self.settings.registry.as_ref().filter(|_| self.operators_server(host).is_some());
        let (public, fallback) = (public.map_or(host, |it| &it.host), stored(&self.fallback));
        let mut ecr = None;
        if credentials.is_none() && is_entitled {
            ecr = self.ecr.login(public)?;
        }
        // The identity may be meant only for buckets.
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
            chunk_size: chunk_size.unwrap_or_else(|| upload::usual_chunk_size(public)).into(),
            pushes,
            authorization: Default::default(),
        })
    }
}

async fn operators_config(settings: &Settings) -> Result<DockerConfig> {
    let Some(file) = &settings.registry_config else { return Ok(DockerConfig::default()) };
    let bytes = tokio::fs::read(file).await.map_err(BuildError::from);
    bytes.and_then(DockerConfig::parse).map_err(|it| it.context("--registry-config"))
}

/// If `--registry` is Docker Hub and names no account, it is that of the operator's login.
pub async fn find_hub_account(settings: &mut Settings) {
    if !settings.lacks_hub_account() {
        return;
    }
    // Without one, each request says what is missing.
    let Ok(config) = operators_config(settings).await else { return };
    if let Ok(Some(Credentials::Password { user, .. })) =
        config.stored_or_helped(DOCKER_HUB, "").await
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
        let keyring = Keyring {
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
            let opened =
                [keyring.for_pulling(&reference).await, keyring.for_pushing(&reference).await];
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
