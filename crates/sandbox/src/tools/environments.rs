//! Python frameworks for pods.
//!
//! A framework's public image is gigabytes, and a sandbox has no route to it. So the registry
//! serves a small stand-in under the same name: glibc and busybox, with `PATH` leading to an
//! environment in the cache, which the node mounts read-only into every container.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::roots::Root;
use super::{Source, cache};
use crate::images::{self, Image};

/// A Python environment, and the public image that it stands in for.
#[derive(Debug)]
pub struct Environment {
    pub name: &'static str,
    /// Without the registry's host: the node mirrors the well-known ones.
    pub image: &'static str,
    source: Source,
}

const ENVIRONMENTS: &[Environment] = &[
    Environment {
        name: "bentoml",
        image: Root::PYTHON.image,
        source: Source::Conda { packages: Root::PYTHON.conda, pypi: Root::PYTHON.wheels },
    },
    Environment {
        name: "pytorch",
        image: "pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime",
        source: Source::Conda {
            // Kubeflow's SDKs start their functions through bash.
            packages: &["python=3.13", "pip", "pytorch-cpu=2.14.1", "scikit-learn=1.9.1", "bash"],
            pypi: &["kubeflow==0.5.0"],
        },
    },
    Environment {
        name: "ray",
        image: "rayproject/ray:2.61.0",
        source: Source::Conda {
            // Probes call `wget -T`, on which Debian 12's busybox crashes.
            packages: &["python=3.12", "pip", "libstdcxx", "bash", "wget"],
            pypi: &["ray[serve]==2.61.0"],
        },
    },
    Environment {
        name: "jax",
        image: "nvidia/jax:jax",
        source: Source::Conda {
            packages: &["python=3.12", "pip", "libstdcxx"],
            pypi: &["jax==0.12.1"],
        },
    },
    Environment {
        name: "tensorflow",
        image: "tensorflow/tensorflow:2.22.0",
        source: Source::Conda {
            packages: &["python=3.12", "pip", "libstdcxx"],
            // It cannot be imported with NumPy 2.6, and does not say so to pip.
            pypi: &["tensorflow-cpu==2.22.0", "numpy==2.5.5"],
        },
    },
    Environment {
        name: "paddle",
        image: "paddlepaddle/paddle:3.3.1",
        source: Source::Conda {
            packages: &["python=3.12", "pip", "libstdcxx", "libgomp"],
            pypi: &["paddlepaddle==3.3.1"],
        },
    },
    // The last release with the scheduler, web service and workers that a MarsJob starts.
    Environment {
        name: "mars",
        image: "marsproject/mars:v0.6.11",
        source: Source::Conda {
            packages: &["python=3.8", "pip", "libstdcxx"],
            pypi: &[
                "pymars[distributed]==0.6.11",
                "numpy==1.19.5",
                "pandas==1.1.5",
                "pyarrow==2.0.0",
                "protobuf==3.20.3",
                "bokeh==2.3.3",
                "jinja2==3.0.3",
                "greenlet==1.1.3",
                "cloudpickle==1.6.0",
                "kubernetes==31.0.0",
            ],
        },
    },
    Environment {
        name: "openmpi",
        image: "mpioperator/mpi-pi:openmpi",
        source: Source::conda(&["python=3.13", "openmpi=5.0.11", "mpi4py", "openssh", "bash"]),
    },
    Environment {
        name: "mpich",
        image: "mpioperator/mpi-pi:mpich",
        source: Source::conda(&["python=3.13", "mpich=5.0.2", "mpi4py", "openssh", "bash"]),
    },
    Environment {
        name: "intel-mpi",
        image: "mpioperator/mpi-pi:intel",
        source: Source::conda(&["python=3.13", "impi_rt=2021.17.0", "mpi4py", "openssh", "bash"]),
    },
    // The small libraries, which have no image of their own.
    Environment {
        name: "python",
        image: "library/python:3.13",
        source: Source::Conda {
            packages: &["python=3.13", "pip", "libstdcxx", "openmpi=5.0.11", "mpi4py=4.1.2"],
            pypi: &["xgboost-cpu==3.4.1", "kubeflow-training==1.9.4", "kubernetes==31.0.0"],
        },
    },
];

/// The directory of all environments. It has the same path in containers.
pub fn dir() -> Result<PathBuf> {
    Ok(cache::dir()?.join("python"))
}

impl Environment {
    /// Installs programs of conda-forge that only a test needs, and returns their prefix.
    pub async fn programs(name: &str, packages: &'static [&'static str]) -> Result<PathBuf> {
        Source::conda(packages).provide(&cache::dir()?.join("packages"), name).await
    }

    pub fn all() -> &'static [Self] {
        ENVIRONMENTS
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        ENVIRONMENTS.iter().find(|environment| environment.name == name).with_context(|| {
            let names: Vec<_> = ENVIRONMENTS.iter().map(|environment| environment.name).collect();
            format!("there is no framework {name:?}; choose from {}", names.join(", "))
        })
    }

    /// Builds the environment unless the cache has it, and returns its prefix.
    pub async fn install(&self) -> Result<PathBuf> {
        super::GLIBC.unpacked().await?;
        self.source.provide(&dir()?, self.name).await
    }

    /// Installs the environment and makes its image available to a running sandbox's pods.
    pub async fn provide(&self, registry: &str) -> Result<()> {
        if self.image == Root::PYTHON.image {
            // Bentos are built on this image, so it cannot rely on the node's mounts.
            Root::BUILDAH.provide(registry).await?;
            return Root::PYTHON.provide(registry).await;
        }
        let prefix = self.install().await?;
        let mut image = Image {
            layers: vec![images::busybox_layer().await?, images::glibc_layer().await?],
            env: vec![
                format!("PATH={}/bin:{}", prefix.display(), images::PATH),
                // Wheels expect the system to have the C++ library.
                format!("LD_LIBRARY_PATH={}/lib", prefix.display()),
            ],
            command: vec!["python".into()],
            ..Image::default()
        };
        if self.name == "ray" {
            super::ray::complete(&mut image, &prefix)?;
        } else if self.image.starts_with(super::mpi::REPOSITORY) {
            super::mpi::complete(&mut image, &prefix)?;
        }
        image.push(registry, &[self.image]).await
    }
}
