//! Programs that only tests run.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{Source, cache, fetch, library_dirs, program_in, which};
use crate::progress::Spinner;

/// A Python interpreter that has these packages from PyPI.
pub async fn python_with(pypi: &'static [&'static str]) -> Result<PathBuf> {
    let source = Source::Conda { packages: &["python=3.12", "pip"], pypi };
    Ok(source.provide(&cache::dir()?.join("packages"), "pytest").await?.join("bin/python"))
}

/// A browser, and the variables that it needs.
pub struct Chromium {
    pub program: PathBuf,
    pub variables: Vec<(&'static str, OsString)>,
}

impl Chromium {
    /// The one on `PATH`, or else Debian's, unpacked with the libraries that the host lacks.
    pub async fn provide() -> Result<Self> {
        if let Some(program) = ["chromium", "google-chrome"].into_iter().find_map(which) {
            return Ok(Self { program, variables: Vec::new() });
        }
        let root = cache::dir()?.join("packages/chromium");
        let fonts = root.join("fonts.conf");
        cache::fill_once(&root, async {
            let spinner = Spinner::start(format!("Fetching chromium into {}", root.display()));
            fs::create_dir_all(&root)?;
            let packages = ["chromium", "fonts-inter", "fonts-dejavu-core"];
            fetch::debian(&root, &packages, Some(is_missing), &spinner).await?;
            let dirs = "<dir prefix='relative'>usr/share/fonts</dir>\
                        <cachedir prefix='xdg'>fontconfig</cachedir>";
            Ok(fs::write(&fonts, format!("<fontconfig>{dirs}</fontconfig>"))?)
        })
        .await?;
        let libraries = library_dirs(&root).flat_map(|dir| [dir.join("pulseaudio"), dir]);
        let variables = vec![
            ("LD_LIBRARY_PATH", std::env::join_paths(libraries)?),
            ("FONTCONFIG_FILE", fonts.into()),
        ];
        Ok(Self { program: root.join("usr/lib/chromium/chromium"), variables })
    }
}

/// The distribution's PgBouncer, unpacked with the libraries that the host lacks.
pub(crate) async fn pgbouncer() -> Result<Command> {
    let root = cache::dir()?.join("packages/pgbouncer");
    cache::fill_once(&root, async {
        let spinner = Spinner::start(format!("Fetching pgbouncer into {}", root.display()));
        fs::create_dir_all(&root)?;
        let is_needed = |name: &str| name.starts_with("lib") && is_missing(name);
        fetch::debian(&root, &["pgbouncer"], Some(is_needed), &spinner).await
    })
    .await?;
    let mut command = Command::new(program_in(&root, "pgbouncer")?);
    command.env("LD_LIBRARY_PATH", std::env::join_paths(library_dirs(&root))?);
    Ok(command)
}

fn is_missing(package: &str) -> bool {
    let query = ["--show", "--showformat=${db:Status-Status}", package];
    let status = Command::new("dpkg-query").args(query).output();
    !status.is_ok_and(|status| status.stdout.starts_with(b"installed"))
}
