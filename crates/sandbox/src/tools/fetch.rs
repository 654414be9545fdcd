//! Unpacking conda-forge, PyPI and Debian packages without installing them on the host.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

use super::{cache, require};
use crate::progress::Spinner;

/// Package lists older than this may name files that the mirror has dropped.
const LISTS_LIFETIME: Duration = Duration::from_secs(3600);
const DEBIAN_MIRROR: &str = "http://deb.debian.org/debian";

#[derive(Debug)]
pub enum Source {
    /// A conda-forge environment, with packages from PyPI on top.
    Conda { packages: &'static [&'static str], pypi: &'static [&'static str] },
    /// Packages of the host's Debian or Ubuntu release. Dependencies are not followed.
    Debian(&'static [&'static str]),
    /// A package of a Debian suite that need not be the host's. `version` names the cache entry:
    /// a suite has one version at a time, and a later one is better than none.
    DebianSuite { suite: &'static str, package: &'static str, version: &'static str },
}

impl Source {
    pub const fn conda(packages: &'static [&'static str]) -> Self {
        Self::Conda { packages, pypi: &[] }
    }

    /// The cache entry. Its name changes with the list of packages.
    pub fn entry(&self, parent: &Path, name: &str) -> PathBuf {
        let packages = match self {
            Self::Conda { packages, pypi } => [*packages, *pypi].concat(),
            Self::Debian(packages) => packages.to_vec(),
            Self::DebianSuite { suite, package, version } => vec![*suite, *package, *version],
        };
        let digest = crate::images::sha256(packages.join(" ").as_bytes());
        parent.join(format!("{name}-{}", &digest[..8]))
    }

    pub fn check_installer(&self, parent: &Path, name: &str) -> Result<()> {
        if cache::has(&self.entry(parent, name)) {
            return Ok(());
        }
        let packages = match self {
            Self::Conda { .. } => {
                let advice = "Install it as https://mamba.readthedocs.io describes";
                return require("micromamba", &format!("it fetches {name}. {advice}"));
            }
            Self::Debian(packages) => packages.join(", "),
            Self::DebianSuite { package, .. } => (*package).to_owned(),
        };
        require("apt-get", &format!("it fetches {packages}. Use Debian or Ubuntu"))
    }

    pub async fn provide(&self, parent: &Path, name: &str) -> Result<PathBuf> {
        self.check_installer(parent, name)?;
        let entry = self.entry(parent, name);
        let fill = async {
            let spinner = Spinner::start(format!("Fetching {name} into {}", entry.display()));
            fs::create_dir_all(parent)?;
            match self {
                Self::Conda { packages, pypi } => conda(&entry, packages, pypi, &spinner).await,
                Self::Debian(packages) => debian(&entry, packages, None, &spinner).await,
                Self::DebianSuite { suite, package, .. } => {
                    debian_suite(&entry, suite, package, &spinner).await
                }
            }
        };
        cache::fill_once(&entry, fill).await.with_context(|| format!("cannot fetch {name}"))?;
        Ok(entry)
    }
}

pub(super) async fn conda(
    prefix: &Path,
    packages: &[&str],
    pypi: &[&str],
    spinner: &Spinner,
) -> Result<()> {
    let mut create = Command::new("micromamba");
    create.args(["create", "--yes", "--override-channels", "--channel=conda-forge", "--prefix"]);
    create.arg(prefix).args(packages).env("MAMBA_ROOT_PREFIX", cache::dir()?.join("mamba"));
    run(&mut create, |line| spinner.detail(line)).await?;
    if !pypi.is_empty() {
        let mut pip = Command::new(prefix.join("bin/python"));
        pip.args(["-I", "-m", "pip", "install", "--no-cache-dir"]).args(pypi);
        run(&mut pip, |line| spinner.detail(line)).await?;
    }
    Ok(())
}

/// Also unpacks the dependencies for which the `dependencies` filter is true.
pub(super) async fn debian(
    root: &Path,
    packages: &[&str],
    dependencies: Option<fn(&str) -> bool>,
    spinner: &Spinner,
) -> Result<()> {
    unpack(&cache::dir()?.join("apt"), "", root, packages, dependencies, spinner).await
}

/// The host's own sources supply the keys by which apt checks the suite.
async fn debian_suite(root: &Path, suite: &str, package: &str, spinner: &Spinner) -> Result<()> {
    let apt = cache::dir()?.join(format!("apt-{suite}"));
    fs::create_dir_all(&apt)?;
    debian(&apt.join("keys"), &["debian-archive-keyring"], None, spinner).await?;
    let keys = apt.join("keys/usr/share/keyrings/debian-archive-keyring.gpg");
    let source = format!("deb [signed-by={}] {DEBIAN_MIRROR} {suite} main\n", keys.display());
    fs::write(apt.join("sources.list"), source)?;
    let only_it = format!(
        "Dir::Etc::SourceList \"{}/sources.list\";\nDir::Etc::SourceParts \"-\";\n\
         Dir::State::status \"/dev/null\";\n#clear Acquire::IndexTargets::deb::DEP-11;\n",
        apt.display()
    );
    unpack(&apt, &only_it, root, &[package], None, spinner).await?;
    // The suite's package lists are far larger than the package, and are not needed again.
    crate::host::remove_dir(&apt)
}

/// Keeps apt's state in the directory `apt`.
async fn unpack(
    apt: &Path,
    more_settings: &str,
    root: &Path,
    packages: &[&str],
    dependencies: Option<fn(&str) -> bool>,
    spinner: &Spinner,
) -> Result<()> {
    let downloads = apt.join("downloads");
    crate::host::remove_dir(&downloads)?;
    for dir in [&downloads, &apt.join("lists/partial"), &apt.join("archives/partial")] {
        fs::create_dir_all(dir)?;
    }
    // The host's sources and keys, but lists of our own and none of the host's hooks.
    let settings = format!(
        "Dir::State::Lists \"{0}/lists\";\nDir::Cache \"{0}\";\n\
         #clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n\
         #clear APT::Update::Post-Invoke-Success;\n{more_settings}",
        apt.display()
    );
    fs::write(apt.join("apt.conf"), settings)?;
    let apt_get = |verb| {
        let mut command = Command::new("apt-get");
        command.arg("-c").arg(apt.join("apt.conf")).arg(verb).current_dir(&downloads);
        command
    };

    let stamp = apt.join("updated");
    let age = fs::metadata(&stamp).and_then(|m| m.modified()).ok().and_then(|t| t.elapsed().ok());
    if age.is_none_or(|age| age > LISTS_LIFETIME) {
        run(&mut apt_get("update"), |line| spinner.detail(line)).await?;
    }
    let mut plan = String::new();
    if dependencies.is_some() {
        let from_nothing =
            ["--simulate", "--no-install-recommends", "-oDir::State::status=/dev/null"];
        plan = output(apt_get("install").args(from_nothing).args(packages)).await?;
    }
    let planned = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    let more = planned.filter(|name| dependencies.is_some_and(|is_used| is_used(name)));
    run(apt_get("download").args(packages).args(more), |line| spinner.detail(line)).await?;
    // Stamped only after a download, because `update` also succeeds without a network.
    if age.is_none_or(|age| age > LISTS_LIFETIME) {
        fs::write(stamp, "updated")?;
    }
    for file in fs::read_dir(&downloads)? {
        output(Command::new("dpkg-deb").arg("--extract").arg(file?.path()).arg(root)).await?;
    }
    crate::host::remove_dir(&downloads)
}

/// Runs a command and returns its standard output. An error includes its standard error.
pub async fn output(command: &mut Command) -> Result<String> {
    let mut text = String::new();
    run(command, |line| text.extend([line, "\n"])).await?;
    Ok(text)
}

async fn run(command: &mut Command, mut on_line: impl FnMut(&str)) -> Result<()> {
    let program = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let (stdout, mut stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
    let follow = async {
        let mut lines = BufReader::new(stdout).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            on_line(&String::from_utf8_lossy(&line));
        }
        Ok(())
    };
    let mut error_text = Vec::new();
    let ((), _, status) =
        tokio::try_join!(follow, stderr.read_to_end(&mut error_text), child.wait())?;
    let error_text = String::from_utf8_lossy(&error_text);
    ensure!(status.success(), "{program} failed ({status}): {}", error_text.trim());
    Ok(())
}
