//! Whole root file systems, which stand in for the public images that an image build needs.
//!
//! The steps of a Dockerfile see nothing that the node mounts, so these images hold all they use.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::process::Command;

use super::{cache, fetch, output};
use crate::images::{self, Image};
use crate::progress::Spinner;

/// An image made of the host's Debian or Ubuntu release, and perhaps a Python in `/usr/local`.
#[derive(Debug)]
pub struct Root {
    pub name: &'static str,
    /// Without the registry's host: the node and the builder mirror the well-known ones.
    pub image: &'static str,
    pub debian: &'static [&'static str],
    pub conda: &'static [&'static str],
    /// Packages from PyPI that are installed in the image.
    pub installed: &'static [&'static str],
    /// Packages from PyPI that pip and uv can install with no network.
    pub wheels: &'static [&'static str],
}

/// Dependencies that only serve to install packages, or for features that no build here uses.
const UNUSED: &[&str] =
    &["perl", "libperl", "gnupg", "gpg", "dirmngr", "containernetworking", "iptables", "uidmap"];

impl Root {
    /// What the builder's pods run.
    pub const BUILDAH: Self = Self {
        name: "buildah",
        image: "buildah/stable:v1.41",
        debian: &["buildah", "dash", "coreutils", "tar", "gzip", "xz-utils", "grep", "sed"],
        conda: &[],
        installed: &[],
        wheels: &[],
    };

    /// The base of a bento that uses scikit-learn, and that Ray may serve.
    pub const PYTHON: Self = Self {
        name: "python",
        image: "library/python:3.11-slim",
        debian: &["bash", "dash", "coreutils", "grep", "sed", "mawk", "passwd", "libstdc++6"],
        conda: &["python=3.11", "pip"],
        installed: &["uv"],
        wheels: &["bentoml==1.4.40", "scikit-learn==1.9.1", "ray[serve]==2.61.0", "uv"],
    };

    /// Builds it unless the cache has it, and returns the directory that is its `/`.
    pub async fn unpacked(&self) -> Result<PathBuf> {
        let digest = images::sha256(format!("{self:?}").as_bytes());
        let entry = cache::dir()?.join("roots").join(format!("{}-{}", self.name, &digest[..8]));
        cache::fill_once(&entry, self.fill(&entry)).await?;
        Ok(entry.join("root"))
    }

    pub async fn provide(&self, registry: &str) -> Result<()> {
        let root = self.unpacked().await?;
        let mut env = vec![format!("PATH={}", images::PATH)];
        if !self.wheels.is_empty() {
            let pip = ["PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"];
            let uv = ["UV_OFFLINE=1", "UV_FIND_LINKS=/wheels"];
            env.extend(pip.into_iter().chain(uv).map(String::from));
        }
        let base = fs::read(root.with_file_name("layer.tar.gz"))?;
        let base = Some((base, fs::read_to_string(root.with_file_name("layer.sha256"))?));
        let mut image = Image { base, env, command: vec!["sh".into()], ..Image::default() };
        if self.wheels.iter().any(|wheel| wheel.starts_with("ray")) {
            super::ray::keep_offline(&mut image)?;
        }
        image.push(registry, &[self.image]).await
    }

    async fn fill(&self, entry: &Path) -> Result<()> {
        let spinner =
            Spinner::start(format!("Making the {} image in {}", self.name, entry.display()));
        let root = entry.join("root");
        fs::create_dir_all(&root)?;
        let is_used = |name: &str| !UNUSED.iter().any(|unused| name.starts_with(unused));
        fetch::debian(&root, self.debian, Some(is_used), &spinner).await?;
        configure(&root)?;
        if !self.conda.is_empty() {
            let prefix = root.join("usr/local");
            crate::host::remove_dir(&prefix)?;
            fetch::conda(&prefix, self.conda, self.installed, &spinner).await?;
            if !self.wheels.is_empty() {
                let mut pip = Command::new(prefix.join("bin/python"));
                pip.args(["-I", "-m", "pip", "wheel", "--no-cache-dir", "--wheel-dir"]);
                output(pip.arg(root.join("wheels")).args(self.wheels)).await?;
            }
            relocate_scripts(&prefix.join("bin"), &root)?;
        }
        spinner.detail("packing");
        let pack = "tar -cf layer.tar -C root --numeric-owner --exclude=./usr/share/doc \
                    --exclude=./usr/share/man --exclude=./usr/share/locale . \
                    && sha256sum layer.tar | head -c 64 > layer.sha256 && gzip -1 layer.tar";
        output(Command::new("sh").args(["-c", pack]).current_dir(entry)).await.map(drop)
    }
}

/// Does what the packages' own scripts would have done.
fn configure(root: &Path) -> Result<()> {
    for dir in ["tmp", "var/tmp", "home", "root", "run", "etc"] {
        fs::create_dir_all(root.join(dir))?;
    }
    for dir in ["tmp", "var/tmp"] {
        fs::set_permissions(root.join(dir), std::os::unix::fs::PermissionsExt::from_mode(0o1777))?;
    }
    fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/sh\n")?;
    fs::write(root.join("etc/group"), "root:x:0:\n")?;
    let merged = ["bin", "sbin", "lib", "lib64"].map(|dir| (dir, format!("usr/{dir}")));
    for (link, target) in merged.into_iter().chain([("usr/bin/awk", "mawk".into())]) {
        if root.join(link).symlink_metadata().is_err() {
            symlink(target, root.join(link))?;
        }
    }
    Ok(())
}

/// Rewrites `#!` lines, which name the interpreter by its path on the host.
fn relocate_scripts(bin: &Path, root: &Path) -> Result<()> {
    for entry in fs::read_dir(bin)? {
        let path = entry?.path();
        let script = fs::read_to_string(&path).ok().filter(|text| text.starts_with("#!"));
        if let Some(script) = script {
            fs::write(path, script.replace(&*root.to_string_lossy(), ""))?;
        }
    }
    Ok(())
}
