//! Checks a snapshot here, so that a bad one does not fail only when its job leaves the queue.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use flate2::read::GzDecoder;
use slipway_resources::code::{MAX_BYTES, MAX_UNPACKED_BYTES};
use tar::EntryType;

pub(super) fn check(archive: &[u8], script: &str) -> Result<(), String> {
    if archive.len() > MAX_BYTES {
        let size = archive.len();
        return Err(format!("archive: has {size} bytes, and the limit is {} MiB", MAX_BYTES >> 20));
    }
    let mut tar = GzDecoder::new(archive).take(MAX_UNPACKED_BYTES + 1);
    let mode = mode_of(&mut tar, Path::new(script));
    if tar.limit() == 0 {
        return Err(format!("archive: unpacks to more than {} MiB", MAX_UNPACKED_BYTES >> 20));
    }
    match mode.map_err(|error| format!("archive: is not a gzipped tar of a folder: {error}"))? {
        None => Err(format!("script: the archive has no file {script:?}")),
        Some(mode) if mode & 0o100 == 0 && !super::is_python(script) => {
            Err(format!("script: {script:?} must end in .py, or be executable"))
        }
        Some(_) => Ok(()),
    }
}

/// Reads the whole tar, and gives the mode of the file at `wanted`.
fn mode_of(tar: &mut impl Read, wanted: &Path) -> io::Result<Option<u32>> {
    let mut mode = None;
    for entry in tar::Archive::new(&mut *tar).entries()? {
        let entry = entry?;
        let path = entry.path()?;
        let refuse = |why| io::Error::other(format!("{:.200} {why}", path.to_string_lossy()));
        let inside = resolve(&path).ok_or_else(|| refuse("is outside it"))?;
        match entry.header().entry_type() {
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            EntryType::Regular => {}
            EntryType::Symlink => {
                let target = inside.with_file_name("").join(entry.link_name()?.unwrap_or_default());
                resolve(&target).ok_or_else(|| refuse("links to a file outside it"))?;
            }
            _ => return Err(refuse("is not a file, a folder or a symbolic link")),
        }
        if inside == wanted {
            mode = Some(entry.header().mode()?);
        }
    }
    // The checksum comes last.
    io::copy(tar, &mut io::sink())?;
    Ok(mode)
}

/// The path without `.` and `..`, unless it leaves the folder.
fn resolve(path: &Path) -> Option<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::CurDir => {}
            Component::ParentDir if resolved.pop() => {}
            _ => return None,
        }
    }
    Some(resolved)
}
