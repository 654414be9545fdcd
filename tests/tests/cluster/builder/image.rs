//! Reads an image back from the registry, as a runtime would.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;

use serde_json::Value;

use super::http;

pub struct Image {
    pub config: Value,
    pub layers: Vec<String>,
    blobs: String,
}

impl Image {
    /// `name` is `HOST/REPOSITORY:TAG@DIGEST`.
    pub async fn pull(name: &str) -> Self {
        let ((host, rest), digest) =
            (name.split_once('/').unwrap(), name.split_once('@').unwrap().1);
        let root = format!("http://{host}/v2/{}", rest.split_once(':').unwrap().0);
        let json = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap();
        let manifest = json(fetch(&format!("{root}/manifests/{digest}")).await);
        let digest = |blob: &Value| blob["digest"].as_str().unwrap().to_owned();
        Self {
            config: json(fetch(&format!("{root}/blobs/{}", digest(&manifest["config"]))).await),
            layers: manifest["layers"].as_array().unwrap().iter().map(digest).collect(),
            blobs: format!("{root}/blobs"),
        }
    }

    pub async fn tar(&self, layer: &str) -> Vec<u8> {
        let (bytes, mut plain) = (fetch(&format!("{}/{layer}", self.blobs)).await, Vec::new());
        if !bytes.starts_with(&[0x1f, 0x8b]) {
            return bytes;
        }
        flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_end(&mut plain).unwrap();
        plain
    }

    /// Each path's type, mode, owner, link target and a hash of its content, after these layers.
    async fn files(&self, layers: &[String]) -> BTreeMap<String, String> {
        let mut files = BTreeMap::<String, String>::new();
        for layer in layers {
            for entry in tar::Archive::new(&self.tar(layer).await[..]).entries().unwrap() {
                let (mut entry, mut content) = (entry.unwrap(), Vec::new());
                let path = entry.path().unwrap().display().to_string();
                let path = path.trim_start_matches("./").trim_matches('/').to_owned();
                entry.read_to_end(&mut content).unwrap();
                let (header, mut hasher) = (entry.header(), DefaultHasher::new());
                hasher.write(&content);
                let (kind, mode) = (header.entry_type(), header.mode().unwrap() & 0o7777);
                let (owner, link) =
                    ((header.uid().unwrap(), header.gid().unwrap()), entry.link_name().unwrap());
                // A whiteout is listed like any file, so one that only one image has is a difference.
                files.insert(
                    path,
                    format!("{kind:?} {mode:o} {owner:?} {link:?} {}", hasher.finish()),
                );
            }
        }
        files
    }

    /// Both have the same files, owners, modes and runtime configuration.
    pub async fn assert_same_as(&self, other: &Self) {
        let (own, theirs) = (self.files(&self.layers).await, other.files(&other.layers).await);
        assert!(own.contains_key("home/bentoml/bento/src/service.py"));
        let paths =
            own.keys().chain(theirs.keys()).filter(|path| own.get(*path) != theirs.get(*path));
        let differences = Vec::from_iter(paths.map(|path| (path, own.get(path), theirs.get(path))));
        assert!(differences.is_empty(), "{differences:#?}");
        let runtime = |image: &Self| {
            let mut config = image.config["config"].clone();
            // The name of the container that it was built in.
            config["Hostname"].take();
            config
        };
        assert_eq!(runtime(self), runtime(other));
        assert_eq!(runtime(self)["User"], "bentoml");
    }
}

async fn fetch(url: &str) -> Vec<u8> {
    let request = http().get(url).header("accept", "application/vnd.oci.image.manifest.v1+json");
    request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap().into()
}
