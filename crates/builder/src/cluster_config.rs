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

use crate::error::{ErrorContext, Result, permanent, transient};
use crate::registry::DockerConfig;
use crate::request::BuildRequest;
use crate::secret_args;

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
    fn add(&mut self, prefix: &str, data: Data) -> Result<()> {
        let prefixed = data.into_iter().map(|(key, value)| (format!("{prefix:.253}{key}"), value));
        self.values.extend(prefixed);
        let texts = self.values.keys().chain(self.values.values()).chain(&self.secrets);
        if texts.map(String::len).sum::<usize>() <= MAX_VARIABLE_BYTES {
            return Ok(());
        }
        let limit = MAX_VARIABLE_BYTES >> 20;
        Err(permanent!("the request's variables come to over {limit} MiB"))
    }
}

impl ConfigReader<'_> {
    /// The registry credentials in a Secret, if one is named.
    pub async fn registry_login(
        &self,
        secret: Option<&str>,
        optional: bool,
    ) -> Result<Option<DockerConfig>> {
        let Some(name) = secret else { return Ok(None) };
        let text = self.value(ConfigKind::Secret, name, DOCKER_CONFIG, Some(optional)).await?;
        text.map(DockerConfig::parse).transpose().context(format!("the Secret {name}"))
    }

    pub async fn variables(&self) -> Result<Variables> {
        let spec = &self.request.spec;
        let mut all = Variables::default();
        for source in &spec.downloader_container_env_from {
            let source = EnvFromSource::deserialize(&source.0).unwrap_or_default();
            let prefix = source.prefix.unwrap_or_default();
            if let Some(it) = source.secret_ref {
                all.add(&prefix, self.data(ConfigKind::Secret, &it.name, it.optional).await?)?;
            }
            if let Some(it) = source.config_map_ref {
                all.add(&prefix, self.data(ConfigKind::ConfigMap, &it.name, it.optional).await?)?;
            }
        }
        if let Some(name) = self.request.annotation(annotation::AWS_SECRET) {
            all.add("", self.data(ConfigKind::Secret, name, None).await?)?;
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
            all.add("", Data::from_iter(value.map(|value| (variable.name, value))))?;
        }
        Ok(all)
    }

    pub async fn defaults(&self) -> Result<Defaults> {
        let namespace = self.kube.client().default_namespace().to_owned();
        let (texts, secret) = tokio::try_join!(
            self.read(ConfigKind::ConfigMap, &namespace, DEFAULTS),
            self.secret(&namespace, secret_args::SECRET),
        )?;
        let malformed = |why: String| transient!("the ConfigMap {namespace}/{DEFAULTS}: {why}");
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
            None if optional != Some(true) => Err(transient!("the {kind} {name} has no key {key}")),
            value => Ok(value),
        }
    }

    async fn data(&self, kind: ConfigKind, name: &str, optional: Option<bool>) -> Result<Data> {
        let data = self.read(kind, &self.request.key.namespace, name).await?;
        let data = data.or_else(|| (optional == Some(true)).then(Data::new));
        data.ok_or_else(|| transient!("the {kind} {name} does not exist"))
    }

    async fn read(&self, kind: ConfigKind, namespace: &str, name: &str) -> Result<Option<Data>> {
        // The name becomes part of a URL, where a slash could lead to another namespace.
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
        if !is_name {
            return Err(permanent!("{name:?} is not the name of a {kind}"));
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
