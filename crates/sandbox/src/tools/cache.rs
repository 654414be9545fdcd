//! The directory of downloads that all of a user's sandboxes share.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::progress::Spinner;

const COMPLETE: &str = ".complete";

/// Root's cache is outside its home, because Postgres must run from it as another user.
pub fn dir() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
    if let Some(dir) = variable("SLIPWAY_CACHE_DIR") {
        return Ok(std::path::absolute(dir)?);
    }
    if crate::host::is_root() {
        return Ok("/var/cache/slipway".into());
    }
    let base = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    Ok(base.context("there is no home directory; set SLIPWAY_CACHE_DIR")?.join("slipway"))
}

pub fn has(entry: &Path) -> bool {
    entry.join(COMPLETE).exists()
}

/// Runs `fill` unless `entry` is complete. An entry counts only once it is marked, so one that was
/// interrupted is made again. (Renaming would not do: conda writes the final path into its files.)
pub async fn fill_once(entry: &Path, fill: impl Future<Output = Result<()>>) -> Result<()> {
    if has(entry) {
        return Ok(());
    }
    // One lock for the whole cache, since installers share their indexes.
    let _lock = lock("lock", "Waiting for another download to end").await?;
    if has(entry) {
        return Ok(());
    }
    crate::host::remove_dir(entry)?;
    if let Err(error) = fill.await {
        crate::host::remove_dir(entry)?;
        return Err(error);
    }
    Ok(fs::write(entry.join(COMPLETE), "")?)
}

/// Takes a lock that excludes all of the user's processes, until the file is dropped.
pub(crate) async fn lock(name: &str, while_waiting: &str) -> Result<File> {
    let dir = dir()?;
    let file = fs::create_dir_all(&dir).and_then(|()| File::create(dir.join(name)));
    let file = file.with_context(|| {
        format!("cannot write to {}; set SLIPWAY_CACHE_DIR to another place", dir.display())
    })?;
    let mut waiting = None;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the cache"),
            Err(TryLockError::WouldBlock) => {
                waiting.get_or_insert_with(|| Spinner::start(while_waiting));
                tokio::time::sleep(crate::wait::POLL).await;
            }
        }
    }
}
