//! Reads the Secrets, ConfigMaps and ServiceAccount that a build uses. Nothing is cached between
//! attempts.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, EnvFromSource, EnvVar, Secret, ServiceAccount};
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use serde::Deserialize;
use serde_json::Value;
use slipway_reconcile::Kube;
use slipway_resources::bento::annotation;

use crate::error::{BuildError, Result};
use crate::registry::DockerConfig;
use crate::request::{BuildRequest, non_empty};
use crate::secret_args;

pub const DEFAULT_REGISTRY_SECRET: &str = "yatai-regcred";
const DOCKER_CONFIG: &str = ".dockerconfigjson";
const DEFAULTS: &str = "yatai-image-builder-config";
/// The limit on all the variables that a request takes from Secrets and ConfigMaps.
const MAX_VARIABLE_BYTES: usize = 4 << 20;

type Data = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
enum ConfigKind {
    Secret,
    ConfigMap,
}

pub struct ConfigReader<'a> {
    pub kube: &'a Kube,
    pub request: &'a BuildRequest,
}

/// The environment that yatai-image-builder would give its download containers.
#[derive(Default)]
pub struct Variables {
    pub values: Data,
    /// The values that came from Secrets, to be kept out of messages.
    pub secrets: Vec<String>,
}

/// The operator's additions to every build, from yatai-image-builder's optional ConfigMap and
/// Secret.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Defaults {
    pub build_args: Vec<String>,
    pub extra_pod_metadata: Value,
    pub extra_pod_spec: serde_json::Map<String, Value>,
    pub extra_container_env: Vec<Value>,
    pub default_image_builder_container_resources: Value,
    #[serde(skip)]
    pub secret_args: Data,
    /// The UID of the Secret that holds `secret_args`. Users cannot read it, so it serves as a
    /// salt.
    #[serde(skip)]
    pub secret_uid: String,
}

impl Variables {
    fn check_size(&self) -> Result<()> {
        let texts = self.values.keys().chain(self.values.values()).chain(&self.secrets);
        if texts.map(String::len).sum::<usize>() <= MAX_VARIABLE_BYTES {
            return Ok(());
        }
        let limit = MAX_VARIABLE_BYTES >> 20;
        Err(BuildError::permanent(format!("the request's variables come to over {limit} MiB")))
    }
}

impl ConfigReader<'_> {
    pub async fn named_registry_login(&self) -> Result<DockerConfig> {
        let Some(name) = non_empty(&self.request.spec.docker_config_json_secret_name) else {
            return Ok(DockerConfig::default());
        };
        let text =
            self.value(ConfigKind::Secret, name, DOCKER_CONFIG, None).await?.unwrap_or_default();
        DockerConfig::parse(&text).map_err(|error| error.context(format!("the Secret {name}")))
    }

    pub async fn default_registry_login(&self) -> Result<Option<DockerConfig>> {
        let text = self
            .value(ConfigKind::Secret, DEFAULT_REGISTRY_SECRET, DOCKER_CONFIG, Some(true))
            .await?;
        let config = text.map(DockerConfig::parse).transpose();
        config.map_err(|error| error.context(format!("the Secret {DEFAULT_REGISTRY_SECRET}")))
    }

    pub async fn variables(&self) -> Result<Variables> {
        let spec = &self.request.spec;
        let mut all = Variables::default();
        let sources = spec.downloader_container_env_from.iter();
        let sources =
            sources.map(|source| EnvFromSource::deserialize(&source.0).unwrap_or_default());
        let mut env_from = Vec::new();
        for EnvFromSource { secret_ref, config_map_ref, prefix } in sources {
            let prefix = prefix.unwrap_or_default();
            env_from.extend(
                secret_ref.map(|it| (ConfigKind::Secret, it.name, it.optional, prefix.clone())),
            );
            env_from.extend(
                config_map_ref.map(|it| (ConfigKind::ConfigMap, it.name, it.optional, prefix)),
            );
        }
        let aws_secret = self.request.annotation(annotation::AWS_SECRET);
        env_from.extend(
            aws_secret.map(|name| (ConfigKind::Secret, name.to_owned(), None, String::new())),
        );
        for (kind, name, optional, prefix) in env_from {
            let data = self.data(kind, &name, optional).await?;
            all.values.extend(
                data.into_iter().map(|(key, value)| (format!("{prefix:.253}{key}"), value)),
            );
            all.check_size()?;
        }
        for variable in &spec.image_builder_extra_container_env {
            let variable = EnvVar::deserialize(&variable.0).unwrap_or_default();
            let mut value = variable.value;
            let from = variable.value_from.unwrap_or_default();
            if let Some(it) = from.secret_key_ref {
                value = self.value(ConfigKind::Secret, &it.name, &it.key, it.optional).await?;
                all.secrets.extend(value.clone());
            } else if let Some(it) = from.config_map_key_ref {
                value = self.value(ConfigKind::ConfigMap, &it.name, &it.key, it.optional).await?;
            }
            all.values.extend(value.map(|value| (variable.name, value)));
            all.check_size()?;
        }
        Ok(all)
    }

    pub async fn defaults(&self) -> Result<Defaults> {
        let namespace = self.kube.client().default_namespace().to_owned();
        let (texts, secret) = tokio::try_join!(
            self.read(ConfigKind::ConfigMap, &namespace, DEFAULTS),
            self.secret(&namespace, secret_args::SECRET),
        )?;
        let malformed = |why: String| {
            BuildError::transient(format!("the ConfigMap {namespace}/{DEFAULTS}: {why}"))
        };
        let mut fields = serde_json::Map::new();
        for (key, text) in texts.into_iter().flatten().filter(|(_, text)| !text.trim().is_empty()) {
            let value: Value = serde_saphyr::from_str(&text)
                .map_err(|_| malformed(format!("{key} is not YAML")))?;
            fields.extend((!value.is_null()).then_some((key, value)));
        }
        let defaults =
            Defaults::deserialize(fields).map_err(|error| malformed(error.to_string()))?;
        let (secret_uid, secret_args) = secret.unwrap_or_default();
        Ok(Defaults { secret_args, secret_uid, ..defaults })
    }

    /// The ServiceAccount in `namespace` that is labelled for build pods.
    pub async fn service_account(&self, namespace: &str) -> Result<Option<String>> {
        let resource = ApiResource::erase::<ServiceAccount>(&());
        let query = ListParams::default().labels("yatai.ai/yatai-image-builder-pod=true").limit(1);
        let accounts = self.kube.objects(&resource, namespace);
        let found: ObjectList<ServiceAccount> = accounts.list(&query).await?;
        Ok(found.into_iter().find_map(|account| account.metadata.name))
    }

    async fn value(
        &self,
        kind: ConfigKind,
        name: &str,
        key: &str,
        optional: Option<bool>,
    ) -> Result<Option<String>> {
        match self.data(kind, name, optional).await?.remove(key) {
            None if optional != Some(true) => {
                Err(BuildError::transient(format!("the {kind} {name} has no key {key}")))
            }
            value => Ok(value),
        }
    }

    async fn data(&self, kind: ConfigKind, name: &str, optional: Option<bool>) -> Result<Data> {
        let data = self.read(kind, &self.request.key.namespace, name).await?;
        let data = data.or_else(|| (optional == Some(true)).then(Data::new));
        data.ok_or_else(|| BuildError::transient(format!("the {kind} {name} does not exist")))
    }

    async fn read(&self, kind: ConfigKind, namespace: &str, name: &str) -> Result<Option<Data>> {
        // The name becomes part of a URL, where a slash could lead to another namespace.
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
        if !is_name {
            return Err(BuildError::permanent(format!("{name:?} is not the name of a {kind}")));
        }
        Ok(if kind == ConfigKind::Secret {
            self.secret(namespace, name).await?.map(|(_, data)| data)
        } else {
            let resource = ApiResource::erase::<ConfigMap>(&());
            let map: Option<ConfigMap> = self.kube.objects(&resource, namespace).get(name).await?;
            map.map(|map| map.data.unwrap_or_default())
        })
    }

    /// Returns the Secret's UID and its data.
    async fn secret(&self, namespace: &str, name: &str) -> Result<Option<(String, Data)>> {
        let resource = ApiResource::erase::<Secret>(&());
        let secret: Option<Secret> = self.kube.objects(&resource, namespace).get(name).await?;
        let text = |(key, bytes): (_, k8s_openapi::ByteString)| {
            (key, String::from_utf8_lossy(&bytes.0).into_owned())
        };
        Ok(secret.map(|Secret { metadata, data, .. }| {
            (metadata.uid.unwrap_or_default(), data.into_iter().flatten().map(text).collect())
        }))
    }
}
