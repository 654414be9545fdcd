//! Manifests and image configurations. Both families are read, and OCI's is written.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{BuildError, Result};
use crate::reference::hex;
use crate::streams;

pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const INDEXES: &str = "application/vnd.oci.image.index.v1+json, \
                           application/vnd.docker.distribution.manifest.list.v2+json";
const OCI_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
/// The annotation that holds what the builder knows of an image.
const NOTES: &str = "dev.slipway.build";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: String,
    pub size: u64,
}

impl Descriptor {
    pub fn plain_layer(size: u64, digest: String) -> Self {
        Self { media_type: OCI_LAYER.to_owned(), digest, size }
    }

    pub fn of(media_type: &str, content: &[u8]) -> Self {
        let (digest, size) = (streams::digest(content), content.len() as u64);
        Self { media_type: media_type.to_owned(), digest, size }
    }

    pub fn hex(&self) -> &str {
        hex(&self.digest).unwrap_or_default()
    }

    fn as_oci_layer(&self) -> Self {
        let compression = ["gzip", "zstd"].into_iter().find(|it| self.media_type.ends_with(it));
        let media_type = compression.map_or(OCI_LAYER.to_owned(), |it| format!("{OCI_LAYER}+{it}"));
        Self { media_type, ..self.clone() }
    }
}

/// The manifest of an image, or an index of one for each platform.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    #[serde(skip)]
    pub digest: String,
    #[serde(skip)]
    pub bytes: Bytes,
    pub config: Option<Descriptor>,
    pub layers: Vec<Descriptor>,
    manifests: Vec<Value>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Manifest {
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let is_sound =
            |it: &Self| it.layers.iter().chain(&it.config).all(|it| !it.hex().is_empty());
        let manifest = serde_json::from_slice(&bytes).ok().filter(is_sound);
        let manifest =
            manifest.ok_or_else(|| BuildError::likely_permanent("the manifest is malformed"))?;
        Ok(Self { digest: streams::digest(&bytes), bytes, ..manifest })
    }

    pub fn notes<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.annotations.as_ref()?.get(NOTES)?).ok()
    }

    /// The digest that an index gives for Linux on this architecture.
    pub fn for_architecture(&self, architecture: &str) -> Option<&str> {
        let fits = |platform: &Value| {
            platform["os"] == "linux" && platform["architecture"] == architecture
        };
        let entry = self.manifests.iter().find(|entry| fits(&entry["platform"]))?;
        entry["digest"].as_str().filter(|digest| hex(digest).is_some())
    }
}

#[derive(Clone)]
pub struct Image {
    /// As text, since its digest is the image's identity.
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
            for (list, item) in [("/rootfs/diff_ids", json!(layer.digest)), ("/history", step)] {
                if let Some(Value::Array(items)) = config.pointer_mut(list) {
                    items.push(item);
                }
            }
            all.push(layer);
        }
        Self { config: config.to_string(), layers: all }
    }

    pub fn config_descriptor(&self) -> Descriptor {
        Descriptor::of("application/vnd.oci.image.config.v1+json", self.config.as_bytes())
    }

    pub fn manifest(&self, notes: &impl Serialize) -> String {
        json!({
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": self.config_descriptor(),
            "layers": Vec::from_iter(self.layers.iter().map(Descriptor::as_oci_layer)),
            "annotations": {NOTES: json!(notes).to_string()},
        })
        .to_string()
    }
}
