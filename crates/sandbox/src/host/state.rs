//! Each sandbox's directory. Its owner holds a lock in it, so a free lock marks a dead sandbox.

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
const LONGEST_NAME: usize = 40;
/// Others may pass through (Postgres, and the caller of sudo) but not look around.
const PASSABLE: u32 = 0o711;

fn home_of(uid: u32) -> PathBuf {
    format!("/var/tmp/slipway-{uid}").into()
}

/// Anyone can create names in /var/tmp, so a home counts only if it is that user's own directory.
fn is_trusted(uid: u32) -> bool {
    fs::symlink_metadata(home_of(uid)).is_ok_and(|meta| meta.is_dir() && meta.uid() == uid)
}

pub fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(
        plain && (1..=LONGEST_NAME).contains(&name.len()),
        "{name:?} cannot name a sandbox: use 1 to {LONGEST_NAME} letters, digits, - and _"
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
    Ok(users.map(|uid| home_of(uid).join(name)).find(|dir| is_owned(dir)))
}

pub fn already_up(name: &str) -> anyhow::Error {
    anyhow!(
        "sandbox {name:?} is already up, and keeps the flags that it was started with; stop it \
         with `slipway sandbox down`, or name another in SLIPWAY_SANDBOX"
    )
}

/// Whether `name` exists, dead or alive, only among root's sandboxes.
pub fn belongs_to_root(name: &str) -> bool {
    !home_of(geteuid().as_raw()).join(name).exists() && home_of(0).join(name).exists()
}

/// This user's sandboxes, locked against other processes that would add or remove one.
struct Home {
    dir: PathBuf,
    _lock: File,
}

impl Home {
    fn lock() -> Result<Self> {
        let uid = geteuid().as_raw();
        let dir = home_of(uid);
        match fs::DirBuilder::new().mode(PASSABLE).create(&dir) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(error).with_context(|| format!("cannot create {}", dir.display()));
            }
            _ => ensure!(is_trusted(uid), "{} is another user's; remove it", dir.display()),
        }
        fs::set_permissions(&dir, Permissions::from_mode(PASSABLE))?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Self { dir, _lock: lock })
    }

    /// Removes what dead sandboxes left. One that resists does not hold up the others.
    fn sweep(&self) -> Result<()> {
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

/// The right to a sandbox's name and directory. Dropping it removes the directory and cgroups.
pub struct Claim {
    pub dir: PathBuf,
    _owner: File,
}

impl Claim {
    pub fn take(name: &str) -> Result<Self> {
        check_name(name)?;
        let home = Home::lock()?;
        home.sweep()?;
        let dir = home.dir.join(name);
        if is_owned(&dir) {
            return Err(already_up(name));
        }
        fs::create_dir(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        fs::set_permissions(&dir, Permissions::from_mode(PASSABLE))?;
        let mut owner = File::create(dir.join(OWNER))?;
        owner.set_permissions(Permissions::from_mode(0o644))?;
        owner.lock()?;
        write!(owner, "{}", std::process::id())?;
        Ok(Self { dir, _owner: owner })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Err(error) = Home::lock().and_then(|_home| remove(&self.dir)) {
            progress::say(format!("warning: {error:#}"));
        }
    }
}

/// Stops this user's sandbox `name` and clears up after dead ones. Returns whether it existed.
pub fn stop(name: &str) -> Result<bool> {
    check_name(name)?;
    let dir = Home::lock()?.dir.join(name);
    let existed = dir.exists();
    if let Ok(owner) = File::open(dir.join(OWNER)) {
        let pid = std::io::read_to_string(&owner)?.parse().ok().and_then(Pid::from_raw);
        for signal in [Signal::TERM, Signal::KILL] {
            if let Some(pid) = pid.filter(|_| owner.try_lock_shared().is_err()) {
                // A failure means that it has just ended.
                let _ = kill_process(pid, signal);
                wait::blocking(Duration::from_secs(60), || owner.try_lock_shared().is_ok());
            }
        }
    }
    Home::lock()?.sweep()?;
    ensure!(!dir.exists(), "sandbox {name:?} could not be removed from {}", dir.display());
    Ok(existed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_leave_the_home_directory() {
        for name in ["", "..", "a/b", "a b", &"x".repeat(LONGEST_NAME + 1)] {
            assert!(check_name(name).is_err(), "{name:?}");
        }
        check_name("test-12_a").unwrap();
    }
}
