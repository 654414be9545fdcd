//! Programs and images that only the tests of the chart and the compose file need.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{POSTGRES, Package, Source, environments, which};
use crate::Nats;
use crate::images::{self, Image, Layer};

const PACKAGES: &[Package] = &[
    Package { name: "helm", programs: &["helm"], source: Source::conda(&["kubernetes-helm"]) },
    Package {
        name: "prometheus",
        programs: &["prometheus", "promtool"],
        source: Source::Debian(&["prometheus"]),
    },
    Package { programs: &["pg_dump", "pg_restore", "psql"], ..POSTGRES },
];

/// Finds a program on `PATH`, or else fetches it.
pub async fn program(name: &str) -> Result<PathBuf> {
    if name == "nats-server" {
        return Nats::CURRENT.program().await;
    }
    if let Some(path) = which(name) {
        return Ok(path);
    }
    let package = PACKAGES.iter().find(|package| package.programs.contains(&name));
    package.with_context(|| format!("no package has {name}"))?.program(name).await
}

/// Pushes real NATS and Postgres under the names of their public images, such as `library/nats:2`.
pub async fn provide_stores(registry: &str, nats: &str, postgres: &str) -> Result<()> {
    let mut server = Layer::default();
    server.file("bin/nats-server", 0o755, &std::fs::read(Nats::CURRENT.program().await?)?)?;
    let mut user = Layer::default();
    user.file("etc/passwd", 0o644, b"postgres:x:999:999::/var/lib/postgresql:/bin/sh\n")?;
    user.directory("var/lib/postgresql", 0o1777)?;
    let prefix = POSTGRES.source.provide(&environments::dir()?, POSTGRES.name).await?;
    // Postgres finds its files by the path at which it was installed.
    user.tree(&prefix.strip_prefix("/")?.to_string_lossy(), &prefix)?;
    for (layer, name) in [(server, nats), (user, postgres)] {
        let image = Image {
            layers: vec![images::busybox_layer().await?, images::glibc_layer().await?, layer],
            env: vec![format!("PATH={}:{}/bin", images::PATH, prefix.display())],
            ..Image::default()
        };
        image.push(registry, &[name]).await?;
    }
    Ok(())
}
