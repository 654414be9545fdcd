//! The host's resources that a sandbox uses: a directory, ports, processes, namespaces and cgroups.

pub mod cgroups;
pub mod daemon;
pub mod launcher;
pub mod machine;
pub mod namespaces;
pub mod network;
pub mod ports;
pub mod process;
pub mod state;

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Removes a directory, if it exists, with all that it holds.
pub fn remove_dir(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", dir.display())),
    }
}

pub fn create_private_dir(dir: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.with_context(|| format!("cannot create {}", dir.display()))
}

/// Writes a file with the given mode, making private directories above it as needed.
pub fn write_file(path: &Path, mode: u32, content: impl AsRef<[u8]>) -> Result<()> {
    path.parent().map(create_private_dir).transpose()?;
    let file = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(path);
    file.and_then(|mut file| file.write_all(content.as_ref()))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Quotes text as one word of a shell script.
pub fn quoted(text: impl AsRef<std::ffi::OsStr>) -> String {
    format!("'{}'", text.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
