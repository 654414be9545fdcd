//! Manifests and image configurations. Docker's and OCI's formats are read, and OCI's is written.

use std::collections::BTreeMap;

use oci_spec::image::{
    Descriptor, Digest, ImageManifestBuilder, MediaType, Os, SCHEMA_VERSION, ToDockerV2S2,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Result, likely_permanent};
use crate::streams;

/// The manifest annotation that holds the builder's metadata about an image, as JSON.
const METADATA: &str = "dev.slipway.build";

/// Docker's name for an OCI manifest, index, configuration or gzipped layer.
pub fn docker_media_type(oci: &MediaType) -> MediaType {
    oci.to_docker_v2s2().expect("Docker has these four types").into()
}

pub fn descriptor(media_type: MediaType, size: u64, digest: String) -> Descriptor {
    Descriptor::new(media_type, size, Digest::try_from(digest).expect("we computed the digest"))
}

/// Also drops the optional fields, such as `urls` and `annotations`.
pub fn with_media_type(blob: &Descriptor, media_type: MediaType) -> Descriptor {
    Descriptor::new(media_type, blob.size(), blob.digest().clone())
}

fn as_oci_layer(blob: &Descriptor) -> Descriptor {
    let media_type = match blob.media_type().as_ref() {
        name if name.ends_with("gzip") => MediaType::ImageLayerGzip,
        name if name.ends_with("zstd") => MediaType::ImageLayerZstd,
        _ => MediaType::ImageLayer,
    };
    with_media_type(blob, media_type)
}

/// Whatever a registry has under a tag: an image manifest, an index, or another artifact. oci-spec
/// has no type that reads all of them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    #[serde(skip)]
    pub digest: String,
    pub config: Option<Descriptor>,
    pub layers: Vec<Descriptor>,
    /// An index's entries. Each is parsed separately, so that a malformed one hides no other.
    manifests: Vec<Value>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let is_valid = |it: &Self| {
            it.layers.iter().chain(&it.config).all(|blob| blob.as_digest_sha256().is_some())
        };
        let manifest = serde_json::from_slice(bytes).ok().filter(is_valid);
        let manifest = manifest.ok_or_else(|| likely_permanent!("the manifest is malformed"))?;
        Ok(Self { digest: streams::digest(bytes), ..manifest })
    }

    pub fn metadata<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.annotations.as_ref()?.get(METADATA)?).ok()
    }

    /// The digest that an index gives for Linux on this architecture.
    pub fn for_architecture(&self, architecture: &str) -> Option<String> {
        let mut entries = self.manifests.iter().filter_map(|it| Descriptor::deserialize(it).ok());
        let entry = entries.find(|entry| {
            let platform = entry.platform().as_ref();
            platform.is_some_and(|it| {
                *it.os() == Os::Linux && *it.architecture() == architecture.into()
            })
        })?;
        entry.as_digest_sha256().map(|_| entry.digest().to_string())
    }
}

#[derive(Clone)]
pub struct Image {
    /// Kept as text, because its digest is the image's ID, and because oci-spec's type would drop
    /// Docker's fields, such as `Healthcheck`, `OnBuild` and `container_config`.
    pub config: String,
    pub layers: Vec<Descriptor>,
}

impl Image {
    /// An earlier step of the image that has `layers`.
    pub fn within(config: String, layers: &[Descriptor]) -> Option<Self> {
        let image = Self { config, layers: Vec::new() };
        Some(Self { layers: layers.get(..image.diff_ids().len())?.to_vec(), ..image })
    }

    pub fn configuration(&self) -> Value {
        serde_json::from_str(&self.config).unwrap_or_default()
    }

    /// The digest of each layer's uncompressed tar.
    pub fn diff_ids(&self) -> Vec<String> {
        Vec::deserialize(&self.configuration()["rootfs"]["diff_ids"]).unwrap_or_default()
    }

    /// The image with more layers on top. They must be uncompressed.
    pub fn extended(&self, layers: impl Iterator<Item = (Descriptor, String)>) -> Self {
        let (mut config, mut all) = (self.configuration(), self.layers.clone());
        let created = config["created"].clone();
        for (layer, purpose) in layers {
            let step = json!({"created": created, "created_by": purpose});
            for (list, item) in [("/rootfs/diff_ids", json!(layer.digest())), ("/history", step)] {
                if let Some(Value::Array(items)) = config.pointer_mut(list) {
                    items.push(item);
                }
            }
            all.push(layer);
        }
        Self { config: config.to_string(), layers: all }
    }

    pub fn config_descriptor(&self) -> Descriptor {
        let bytes = self.config.as_bytes();
        descriptor(MediaType::ImageConfig, bytes.len() as u64, streams::digest(bytes))
    }

    pub fn manifest(&self, metadata: &impl Serialize) -> String {
        let manifest = ImageManifestBuilder::default()
            .schema_version(SCHEMA_VERSION)
            .media_type(MediaType::ImageManifest)
            .config(self.config_descriptor())
            .layers(Vec::from_iter(self.layers.iter().map(as_oci_layer)))
            .annotations([(METADATA.to_owned(), json!(metadata).to_string())]);
        // Going through `Value` sorts the keys. The image's digest depends on their order.
        json!(manifest.build().expect("all required fields are set")).to_string()
    }
}

#[test]
fn an_extended_docker_image_has_fixed_bytes_and_keeps_unknown_fields() {
    let digest = format!("sha256:{}", "1".repeat(64));
    let layer = json!({
        "mediaType": "application/vnd.docker.image.rootfs.diff.tar.gzip",
        "digest": digest, "size": 1, "urls": ["https://a.test"], "annotations": {"a": "b"},
    });
    let base = Manifest::parse(json!({"layers": [layer]}).to_string().as_bytes()).unwrap();
    let config = json!({
        "config": {"Healthcheck": {"Test": ["NONE"]}}, "container_config": {}, "history": [],
        "rootfs": {"diff_ids": [digest]},
    });
    let added = descriptor(MediaType::ImageLayer, 4, streams::digest(b"code"));
    let image = Image { config: config.to_string(), layers: base.layers };
    let image = image.extended([(added, "add".to_owned())].into_iter());
    assert_eq!(image.configuration()["config"], config["config"]);
    let manifest = image.manifest(&json!({"run": "u/1"}));
    assert_eq!(
        streams::digest(manifest.as_bytes()),
        "sha256:eb5552fbd1ef36814123315067a5dde90eb6995f47aa45d2019d402e7570cc5b",
        "{manifest}"
    );
}
