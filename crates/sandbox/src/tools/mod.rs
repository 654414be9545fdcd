//! The programs that a sandbox runs: taken from `PATH`, or else unpacked into the cache.

pub mod cache;
pub mod deploying;
pub mod docker;
pub mod environments;
mod fetch;
pub mod for_tests;
pub mod kubernetes;
mod mpi;
pub mod nats;
mod ray;
pub mod roots;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

pub use fetch::{Source, output};

use crate::{Kubernetes, Shape};

/// Programs that come together, so that versions are never mixed.
pub struct Package {
    name: &'static str,
    /// If all of these are on `PATH`, the package is not unpacked.
    programs: &'static [&'static str],
    source: Source,
}

const ETCD: Package =
    Package { name: "etcd", programs: &["etcd"], source: Source::Debian(&["etcd-server"]) };
const POSTGRES: Package = Package {
    name: "postgres",
    programs: &["initdb", "postgres"],
    source: Source::conda(&["postgresql=18"]),
};
const COREDNS: Package =
    Package { name: "coredns", programs: &["coredns"], source: Source::conda(&["coredns"]) };
const REGISTRY: Package = Package {
    name: "registry",
    programs: &["docker-registry"],
    source: Source::Debian(&["docker-registry"]),
};
const CONTAINERD: Package = Package {
    name: "containerd",
    programs: &["containerd", "containerd-shim-runc-v2", "ctr", "runc"],
    source: Source::Debian(&["containerd", "runc", "libseccomp2"]),
};
const IPTABLES: Package = Package {
    name: "iptables",
    programs: &["xtables-nft-multi"],
    source: Source::Debian(&[
        "iptables",
        "libxtables12",
        "libnftnl11",
        "libmnl0",
        "libnetfilter-conntrack3",
        "libnfnetlink0",
    ]),
};
pub const CNI: Package = Package::files("cni", Source::Debian(&["containernetworking-plugins"]));
/// Statically linked, so they run in an otherwise empty image.
pub const STATIC_PROGRAMS: Package =
    Package::files("busybox", Source::Debian(&["busybox-static", "catatonit"]));
pub const GLIBC: Package = Package::files("glibc", Source::Debian(&["libc6"]));

const ALWAYS: &[Package] = &[ETCD, POSTGRES];
const FOR_NODE: &[Package] = &[COREDNS, REGISTRY, CONTAINERD, IPTABLES, CNI, STATIC_PROGRAMS];

impl Package {
    /// A package that is always unpacked, whatever is on `PATH`.
    const fn files(name: &'static str, source: Source) -> Self {
        Self { name, programs: &[], source }
    }

    /// The root of the unpacked package, which is fetched if the cache lacks it.
    pub async fn unpacked(&self) -> Result<PathBuf> {
        self.source.provide(&cache::dir()?.join("packages"), self.name).await
    }

    pub async fn program(&self, name: &str) -> Result<PathBuf> {
        program_in(&self.unpacked().await?, name)
    }

    fn on_path(&self) -> Option<Vec<PathBuf>> {
        let found: Option<Vec<_>> = self.programs.iter().map(|name| which(name)).collect();
        found.filter(|paths| !paths.is_empty())
    }
}

/// The root of an environment with grpcurl, curl and Python's gRPC tools, which tests call with.
pub async fn grpc_clients() -> Result<PathBuf> {
    let packages = &["python=3.12", "pip", "grpcurl", "curl"];
    let source = Source::Conda { packages, pypi: &["grpcio-tools==1.86.0"] };
    Package::files("grpc-clients", source).unpacked().await
}

/// Where each program is.
pub struct Tools {
    programs: BTreeMap<&'static str, PathBuf>,
    /// Library directories of the unpacked Debian packages.
    pub libraries: Vec<PathBuf>,
}

impl Tools {
    /// Finds or fetches every program. A missing installer is reported before any download.
    pub async fn provide(shape: Shape, version: Option<&Kubernetes>) -> Result<Self> {
        let kubernetes = version.unwrap_or(Kubernetes::NEWEST).package();
        let packages: Vec<_> = match shape {
            Shape::StoresOnly => vec![&POSTGRES],
            Shape::ApiOnly | Shape::Controllers => ALWAYS.iter().chain([&kubernetes]).collect(),
            Shape::Node => ALWAYS.iter().chain([&kubernetes]).chain(FOR_NODE).collect(),
        };
        // The Kubernetes on `PATH` could be any version.
        let on_path = |package: &Package| {
            package.on_path().filter(|_| version.is_none() || package.name != kubernetes.name)
        };
        let parent = cache::dir()?.join("packages");
        for package in packages.iter().filter(|package| on_path(package).is_none()) {
            package.source.check_installer(&parent, package.name)?;
        }
        let mut tools = Self { programs: BTreeMap::new(), libraries: Vec::new() };
        for package in packages {
            let paths = match on_path(package) {
                Some(paths) => paths,
                None => {
                    let root = package.unpacked().await?;
                    tools.libraries.extend(library_dirs(&root));
                    let paths = package.programs.iter().map(|name| program_in(&root, name));
                    paths.collect::<Result<_>>()?
                }
            };
            tools.programs.extend(package.programs.iter().copied().zip(paths));
        }
        Ok(tools)
    }

    /// # Panics
    /// If no package of this sandbox lists `program`.
    pub fn path(&self, program: &str) -> &Path {
        &self.programs[program]
    }
}

pub fn library_dirs(root: &Path) -> impl Iterator<Item = PathBuf> {
    let triplet = format!("{}-linux-gnu", std::env::consts::ARCH);
    ["lib", "usr/lib"].map(|dir| root.join(dir).join(&triplet)).into_iter().filter(|d| d.is_dir())
}

pub fn program_in(root: &Path, name: &str) -> Result<PathBuf> {
    let candidates = ["bin", "sbin", "usr/bin", "usr/sbin"].map(|dir| root.join(dir).join(name));
    let found = candidates.into_iter().find(|path| path.is_file());
    found.with_context(|| format!("{name} is not in {}", root.display()))
}

pub fn which(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    let is_executable = |file: &PathBuf| file.is_file() && access(file, Access::EXEC_OK).is_ok();
    let found = std::env::split_paths(&path).map(|dir| dir.join(name)).find(is_executable)?;
    std::path::absolute(found).ok()
}

/// Fails, saying what to do, unless `program` is on `PATH`.
pub fn require(program: &str, advice: &str) -> Result<()> {
    let missing = || format!("the sandbox needs {program}, which is not on PATH; {advice}");
    which(program).map(drop).with_context(missing)
}
