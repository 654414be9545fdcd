//! Building images from plain files and pushing them to a sandbox's registry.

use std::path::Path;

use anyhow::{Context, Result};
use reqwest::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::tools::{self, GLIBC, STATIC_PROGRAMS};

/// The search path of the sandbox's own images.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where the node mounts its kubectl in every container, which keeps 60 MB out of the registry.
pub(crate) const KUBECTL: &str = "/opt/sandbox/kubectl";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// One layer. The same files always give the same digest.
pub struct Layer(tar::Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        let mut archive = tar::Builder::new(Vec::new());
        archive.mode(tar::HeaderMode::Deterministic);
        archive.follow_symlinks(false);
        // Some file systems keep runs of zeros as holes, and containerd unpacks no sparse entry.
        archive.sparse(false);
        Self(archive)
    }
}

impl Layer {
    /// Adds a file at `path`, which is relative to the image's root.
    pub fn file(&mut self, path: &str, mode: u32, content: &[u8]) -> Result<()> {
        let mut header = header(EntryType::Regular, mode, content.len());
        Ok(self.0.append_data(&mut header, path, content)?)
    }

    pub fn directory(&mut self, path: &str, mode: u32) -> Result<()> {
        Ok(self.0.append_data(&mut header(EntryType::Directory, mode, 0), path, &[][..])?)
    }

    pub fn symlink(&mut self, path: &str, target: &str) -> Result<()> {
        Ok(self.0.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?)
    }

    /// Adds everything under the host's directory `source` at `path`.
    pub fn tree(&mut self, path: &str, source: &Path) -> Result<()> {
        Ok(self.0.append_dir_all(path, source)?)
    }
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[derive(Default)]
pub struct Image {
    /// A gzipped layer below the others, and the SHA-256 of its tar.
    pub base: Option<(Vec<u8>, String)>,
    pub layers: Vec<Layer>,
    /// `NAME=value` pairs.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    /// Root if empty.
    pub user: String,
}

impl Image {
    /// Pushes the image under each `repository:tag`. Pods find `library/x` as plain `x`, and any
    /// repository under the hosts of the well-known registries.
    pub async fn push(self, registry: &str, references: &[&str]) -> Result<()> {
        let layers = self.layers.into_iter().map(|layer| {
            Ok(Blob::new("application/vnd.oci.image.layer.v1.tar", layer.0.into_inner()?))
        });
        let mut layers = layers.collect::<Result<Vec<_>>>()?;
        let mut digests: Vec<_> = layers.iter().map(|layer| layer.digest.clone()).collect();
        if let Some((packed, digest)) = self.base {
            layers.insert(0, Blob::new("application/vnd.oci.image.layer.v1.tar+gzip", packed));
            digests.insert(0, format!("sha256:{digest}"));
        }
        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": {
                "Env": self.env, "Entrypoint": self.entrypoint, "Cmd": self.command,
                "User": self.user,
            },
            "rootfs": {"type": "layers", "diff_ids": digests},
            "history": vec![json!({"created": "2000-01-01T00:00:00Z"}); layers.len()],
        });
        let config =
            Blob::new("application/vnd.oci.image.config.v1+json", config.to_string().into());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": config.descriptor(),
            "layers": layers.iter().map(Blob::descriptor).collect::<Vec<_>>(),
        })
        .to_string();

        // The registry rewrites its link files in place, which fails any concurrent read. So pushes
        // are serialized, and skip what the registry already has.
        let _lock = tools::cache::lock("push-lock", "Waiting for another push to end").await?;
        let client = crate::http_client().timeout(crate::wait::TIMEOUT).build()?;
        for reference in references {
            let (repository, tag) = reference.rsplit_once(':').unwrap_or((reference, "latest"));
            let base = format!("http://{registry}/v2/{repository}");
            let url = format!("{base}/manifests/{tag}");
            if client.get(&url).header(ACCEPT, MANIFEST).send().await?.text().await? == manifest {
                continue;
            }
            for blob in layers.iter().chain([&config]) {
                let uploaded = blob.upload(&client, &base).await;
                uploaded.with_context(|| format!("pushing {reference}"))?;
            }
            let put = client.put(url).header(CONTENT_TYPE, MANIFEST).body(manifest.clone());
            put.send().await?.error_for_status()?;
        }
        Ok(())
    }
}

struct Blob {
    media_type: &'static str,
    digest: String,
    content: Vec<u8>,
}

impl Blob {
    fn new(media_type: &'static str, content: Vec<u8>) -> Self {
        Self { media_type, digest: format!("sha256:{}", sha256(&content)), content }
    }

    fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest, "size": self.content.len()})
    }

    async fn upload(&self, client: &reqwest::Client, base: &str) -> Result<()> {
        let known = client.head(format!("{base}/blobs/{}", self.digest)).send().await?;
        if known.status().is_success() {
            return Ok(());
        }
        let started =
            client.post(format!("{base}/blobs/uploads/")).send().await?.error_for_status()?;
        let location =
            started.headers().get(LOCATION).context("the registry gave no upload URL")?;
        let put = client.put(started.url().join(location.to_str()?)?);
        let put = put.query(&[("digest", &self.digest)]).body(self.content.clone());
        put.send().await?.error_for_status()?;
        Ok(())
    }
}

pub(crate) fn sha256(content: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A shell, the usual commands, `/tmp`, and the users `root` and `nobody`.
pub async fn busybox_layer() -> Result<Layer> {
    let busybox = STATIC_PROGRAMS.program("busybox").await?;
    let applets = tools::output(tokio::process::Command::new(&busybox).arg("--list")).await?;
    let mut layer = Layer::default();
    for (path, mode) in [("bin", 0o755), ("etc", 0o755), ("root", 0o700), ("tmp", 0o1777)] {
        layer.directory(path, mode)?;
    }
    layer.file("bin/busybox", 0o755, &std::fs::read(&busybox)?)?;
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        layer.symlink(&format!("bin/{applet}"), "busybox")?;
    }
    layer.symlink("usr/bin/env", "/bin/busybox")?;
    let users = b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
    layer.file("etc/passwd", 0o644, users)?;
    layer.file("etc/group", 0o644, b"root:x:0:\nnogroup:x:65534:\n")?;
    Ok(layer)
}

/// The C library of the host's release, for dynamically linked programs.
pub async fn glibc_layer() -> Result<Layer> {
    let root = GLIBC.unpacked().await?;
    let mut layer = Layer::default();
    for dir in ["lib", "lib64"] {
        // Newer releases keep these under /usr only, but the loader's path is still the old one.
        let candidates = [root.join(dir), root.join("usr").join(dir)];
        if let Some(source) = candidates.iter().find(|source| source.is_dir()) {
            layer.tree(dir, source)?;
        }
    }
    layer.file("etc/nsswitch.conf", 0o644, b"hosts: files dns\n")?;
    Ok(layer)
}

/// Pushes what every node needs.
pub(crate) async fn push_basics(registry: &str) -> Result<()> {
    let with_busybox = async || {
        let layers = vec![busybox_layer().await?];
        anyhow::Ok(Image { layers, env: vec![format!("PATH={PATH}")], ..Image::default() })
    };
    let busybox = Image { command: vec!["sh".into()], ..with_busybox().await? };
    busybox.push(registry, &["busybox", "library/busybox", "library/alpine:3.10"]).await?;

    let entrypoint = vec!["sh".into(), "-c".into(), format!("cp {KUBECTL} \"$TARGET_DIR\"")];
    let delivery = Image { entrypoint, ..with_busybox().await? };
    delivery.push(registry, &["kubeflow/kubectl-delivery", "kubedl/kubectl-delivery"]).await?;

    let catatonit = STATIC_PROGRAMS.program("catatonit").await?;
    let mut layer = Layer::default();
    layer.file("catatonit", 0o755, &std::fs::read(catatonit)?)?;
    let entrypoint = vec!["/catatonit".into(), "-P".into()];
    Image { layers: vec![layer], entrypoint, ..Image::default() }.push(registry, &["pause"]).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_holes_is_an_ordinary_entry() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::File::create(dir.path().join("holes")).unwrap().set_len(1 << 20).unwrap();
        let mut layer = Layer::default();
        layer.tree("lib", dir.path()).unwrap();
        let packed = layer.0.into_inner().unwrap();
        let mut archive = tar::Archive::new(&packed[..]);
        let kinds = archive.entries().unwrap().map(|it| it.unwrap().header().entry_type());
        assert_eq!(Vec::from_iter(kinds), [EntryType::Directory, EntryType::Regular]);
    }
}
