//! Each sandbox's directory. The process that owns a sandbox holds a file lock in it, so a
//! directory whose lock is free belongs to a dead sandbox.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process};

use super::cgroups;
use crate::{progress, wait};

const OWNER: &str = "owner";
/// Keeps the paths of Unix sockets within the kernel's limit.
const MAX_NAME_BYTES: usize = 40;
/// Other users (Postgres, and the caller of sudo) may traverse the directory but not list it.
const TRAVERSE_ONLY: u32 = 0o711;

fn user_dir(uid: u32) -> PathBuf {
    format!("/var/tmp/slipway-{uid}").into()
}

/// Anyone can create names in /var/tmp, so a user's directory is trusted only if that user owns it.
fn is_trusted(uid: u32) -> bool {
    fs::symlink_metadata(user_dir(uid)).is_ok_and(|meta| meta.is_dir() && meta.uid() == uid)
}

pub fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(
        plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
        "{name:?} cannot name a sandbox: use 1 to {MAX_NAME_BYTES} letters, digits, - and _"
    );
    Ok(())
}

fn is_owned(dir: &Path) -> bool {
    File::open(dir.join(OWNER)).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// The directory of the live sandbox `name`: this user's, or else root's.
pub fn running(name: &str) -> Result<Option<PathBuf>> {
    check_name(name)?;
    let users = [geteuid().as_raw(), 0].into_iter().filter(|uid| is_trusted(*uid));
    Ok(users.map(|uid| user_dir(uid).join(name)).find(|dir| is_owned(dir)))
}

pub fn already_up(name: &str) -> anyhow::Error {
    anyhow!(
        "sandbox {name:?} is already up, and keeps the flags that it was started with; stop it \
         with `slipway sandbox down`, or name another in SLIPWAY_SANDBOX"
    )
}

/// Whether `name` exists, dead or alive, only among root's sandboxes.
pub fn belongs_to_root(name: &str) -> bool {
    !user_dir(geteuid().as_raw()).join(name).exists() && user_dir(0).join(name).exists()
}

/// The directory of this user's sandboxes, locked against other processes that add or remove one.
struct UserDir {
    dir: PathBuf,
    _lock: File,
}

impl UserDir {
    fn lock() -> Result<Self> {
        let uid = geteuid().as_raw();
        let dir = user_dir(uid);
        match fs::DirBuilder::new().mode(TRAVERSE_ONLY).create(&dir) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(error).with_context(|| format!("cannot create {}", dir.display()));
            }
            _ => ensure!(is_trusted(uid), "{} is another user's; remove it", dir.display()),
        }
        fs::set_permissions(&dir, Permissions::from_mode(TRAVERSE_ONLY))?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Self { dir, _lock: lock })
    }

    /// Removes the files and cgroups of dead sandboxes. A failure for one does not stop the others.
    fn remove_dead(&self) -> Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let dir = entry?.path();
            if !is_owned(&dir)
                && let Err(error) = remove(&dir)
            {
                progress::say(format!("warning: {error:#}"));
            }
        }
        Ok(())
    }
}

fn remove(dir: &Path) -> Result<()> {
    cgroups::remove_recorded(dir)?;
    super::remove_dir(dir)
}

/// Exclusive use of a sandbox's name and directory. Dropping it removes the directory and cgroups.
pub struct SandboxLock {
    pub dir: PathBuf,
    _owner: File,
}

impl SandboxLock {
    pub fn acquire(name: &str) -> Result<Self> {
        check_name(name)?;
        let parent = UserDir::lock()?;
        parent.remove_dead()?;
        let dir = parent.dir.join(name);
        if is_owned(&dir) {
            return Err(already_up(name));
        }
        fs::create_dir(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        fs::set_permissions(&dir, Permissions::from_mode(TRAVERSE_ONLY))?;
        let mut owner = File::create(dir.join(OWNER))?;
        owner.set_permissions(Permissions::from_mode(0o644))?;
        owner.lock()?;
        write!(owner, "{}", std::process::id())?;
        Ok(Self { dir, _owner: owner })
    }
}

impl Drop for SandboxLock {
    fn drop(&mut self) {
        if let Err(error) = UserDir::lock().and_then(|_lock| remove(&self.dir)) {
            progress::say(format!("warning: {error:#}"));
        }
    }
}

/// Stops this user's sandbox `name` and clears up after dead ones. Returns whether it existed.
pub fn stop(name: &str) -> Result<bool> {
    check_name(name)?;
    let dir = UserDir::lock()?.dir.join(name);
    let existed = dir.exists();
    if let Ok(owner) = File::open(dir.join(OWNER)) {
        let pid = std::io::read_to_string(&owner)?.parse().ok().and_then(Pid::from_raw);
        for signal in [Signal::TERM, Signal::KILL] {
            if let Some(pid) = pid.filter(|_| owner.try_lock_shared().is_err()) {
                // This fails only if the process has just exited.
                let _ = kill_process(pid, signal);
                wait::blocking(Duration::from_secs(60), || owner.try_lock_shared().is_ok());
            }
        }
    }
    UserDir::lock()?.remove_dead()?;
    ensure!(!dir.exists(), "sandbox {name:?} could not be removed from {}", dir.display());
    Ok(existed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_leave_the_users_directory() {
        for name in ["", "..", "a/b", "a b", &"x".repeat(MAX_NAME_BYTES + 1)] {
            assert!(check_name(name).is_err(), "{name:?}");
        }
        check_name("test-12_a").unwrap();
    }
}
