//! The room that bentos take under `TMPDIR`. Its files have names, so the kubelet counts them.
//!
//! An archive does not say what it unpacks to, so a claim grows with its files. One that cannot grow
//! is given up, and its build waits for a larger one. Nobody waits while holding a part, since
//! builds that did would wait for each other.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::error::{BuildError, ErrorKind, Result};
use crate::streams::Size;

const PREFIX: &str = "slipway-scratch-";

pub struct Scratch {
    directory: PathBuf,
    pub capacity: u64,
    shares: watch::Sender<Shares>,
}

/// By namespace.
type Shares = BTreeMap<String, Share>;

#[derive(Default, PartialEq)]
struct Share {
    held: u64,
    waiting: usize,
}

/// Counts a build as waiting until it is dropped.
struct Waiter<'a>(&'a Scratch, &'a str);

/// One build's part. It is free again once the last of its files is gone.
pub struct Claim {
    scratch: Arc<Scratch>,
    namespace: String,
    amounts: Mutex<Amounts>,
}

struct Amounts {
    held: u64,
    used: u64,
}

pub struct ScratchFile {
    file: NamedTempFile,
    size: u64,
    claim: Arc<Claim>,
}

impl Scratch {
    pub fn new(directory: PathBuf, capacity: u64) -> Arc<Self> {
        Arc::new(Self { directory, capacity, shares: watch::Sender::default() })
    }

    /// Removes what killed builders have left. A live one holds a lock on each of its files.
    pub fn sweep(&self) {
        let is_left = |path: &Path| File::open(path).is_ok_and(|file| file.try_lock().is_ok());
        for entry in std::fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.file_type().is_ok_and(|kind| kind.is_file());
            if is_ours && is_left(&entry.path()) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    pub fn try_claim(self: &Arc<Self>, namespace: &str, size: u64) -> Option<Arc<Claim>> {
        let amounts = Mutex::new(Amounts { held: size, used: 0 });
        let claim = || Claim { scratch: self.clone(), namespace: namespace.to_owned(), amounts };
        self.take(namespace, size).then(claim).map(Arc::new)
    }

    /// Whoever fits goes first, so a large bento holds up no small one.
    pub async fn claim(self: &Arc<Self>, namespace: &str, size: u64) -> Arc<Claim> {
        self.change(namespace, |share| share.waiting += 1);
        let (_waiter, mut changes) = (Waiter(self, namespace), self.shares.subscribe());
        loop {
            match self.try_claim(namespace, size) {
                Some(claim) => return claim,
                None => drop(changes.changed().await),
            }
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.shares.borrow().values().any(|share| share.waiting > 0)
    }

    /// Returns once the namespace has held over a quarter of the room for so long while another waited.
    pub async fn overstayed(&self, namespace: &str, patience: Duration) {
        let is_in_the_way = |shares: &Shares| {
            shares.get(namespace).is_some_and(|own| own.held > self.capacity / 4)
                && shares.iter().any(|(other, share)| other != namespace && share.waiting > 0)
        };
        let mut changes = self.shares.subscribe();
        loop {
            drop(changes.wait_for(is_in_the_way).await);
            if timeout(patience, changes.wait_for(|it| !is_in_the_way(it))).await.is_err() {
                return;
            }
        }
    }

    fn take(&self, namespace: &str, size: u64) -> bool {
        let mut fits = true;
        self.shares.send_if_modified(|shares| {
            fits = size <= self.capacity - shares.values().map(|share| share.held).sum::<u64>();
            let grows = fits && size > 0;
            if grows {
                shares.entry(namespace.to_owned()).or_default().held += size;
            }
            // Less room is news only while someone waits.
            grows && shares.values().any(|share| share.waiting > 0)
        });
        fits
    }

    fn change(&self, namespace: &str, change: impl FnOnce(&mut Share)) {
        self.shares.send_modify(|shares| {
            change(shares.entry(namespace.to_owned()).or_default());
            shares.retain(|_, share| *share != Share::default());
        });
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.change(self.1, |share| share.waiting -= 1);
    }
}

impl Claim {
    pub fn file(self: &Arc<Self>) -> Result<ScratchFile> {
        let file = NamedTempFile::with_prefix_in(PREFIX, &self.scratch.directory);
        let file = file.and_then(|file| file.as_file().lock().map(|()| file));
        Ok(ScratchFile { file: file.map_err(unwritable)?, size: 0, claim: self.clone() })
    }

    /// Makes room ahead, so that a lack of it shows before the download and not at its end.
    pub fn expect(&self, size: u64) -> Result<()> {
        let Scratch { capacity, .. } = *self.scratch;
        let mut amounts = self.amounts.lock();
        let needed = amounts.used.saturating_add(size);
        if needed > capacity {
            let capacity = Size(capacity);
            return Err(BuildError::permanent(format!(
                "it needs more than the builder's {capacity} of scratch space (--max-scratch-size)"
            )));
        }
        if !self.scratch.take(&self.namespace, needed.saturating_sub(amounts.held)) {
            // Doubling keeps the downloads that begin again few.
            let preferred = needed.saturating_add(amounts.used).min(capacity);
            let kind = ErrorKind::ScratchFull { needed, preferred };
            return Err(BuildError::new(kind, "the builder's scratch space is full"));
        }
        amounts.held = amounts.held.max(needed);
        Ok(())
    }

    /// Gives back what its files do not take.
    pub fn trim(&self) {
        let mut amounts = self.amounts.lock();
        self.scratch.change(&self.namespace, |share| share.held -= amounts.held - amounts.used);
        amounts.held = amounts.used;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let held = self.amounts.get_mut().held;
        self.scratch.change(&self.namespace, |share| share.held -= held);
    }
}

impl ScratchFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let count = bytes.len() as u64;
        self.claim.expect(count)?;
        self.claim.amounts.lock().used += count;
        self.size += count;
        self.file.as_file().write_all(bytes).map_err(unwritable)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn claim(&self) -> &Arc<Claim> {
        &self.claim
    }

    pub fn as_file(&self) -> &File {
        self.file.as_file()
    }
}

impl Drop for ScratchFile {
    fn drop(&mut self) {
        self.claim.amounts.lock().used -= self.size;
    }
}

fn unwritable(error: io::Error) -> BuildError {
    BuildError::from(error).context("cannot write to the builder's scratch space")
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn sizes(directory: &Path) -> Vec<u64> {
        let entries = std::fs::read_dir(directory).unwrap();
        entries.map(|entry| entry.unwrap().metadata().unwrap().len()).collect()
    }

    #[test]
    fn files_are_seen_and_capped_together_and_a_small_claim_passes_a_large_one() {
        let directory = tempfile::tempdir().unwrap();
        let scratch = Scratch::new(directory.path().to_owned(), 100);
        let file = || scratch.try_claim("a", 0).unwrap().file().unwrap();
        let (mut first, mut second) = (file(), file());
        first.append(&[0; 60]).unwrap();
        second.append(&[0; 20]).unwrap();
        assert_eq!(
            second.append(&[0; 30]).unwrap_err().kind,
            ErrorKind::ScratchFull { needed: 50, preferred: 70 }
        );
        assert_eq!(second.append(&[0; 81]).unwrap_err().kind, ErrorKind::Permanent);
        drop(second);
        assert_eq!(sizes(directory.path()), [60]);

        let mut large = Box::pin(scratch.claim("a", 70));
        assert!((&mut large).now_or_never().is_none() && scratch.is_wanted());
        assert!(scratch.claim("a", 40).now_or_never().is_some());
        drop(first);
        let large = large.now_or_never().unwrap();
        assert!(sizes(directory.path()).is_empty() && scratch.try_claim("a", 31).is_none());
        large.trim();
        assert!(scratch.try_claim("a", 100).is_some() && !scratch.is_wanted());
    }

    #[tokio::test]
    async fn only_a_large_share_that_keeps_another_namespace_waiting_overstays() {
        let scratch = Scratch::new(PathBuf::new(), 100);
        let overstays = async |namespace| {
            tokio::select! {
                biased;
                () = scratch.overstayed(namespace, Duration::ZERO) => true,
                () = tokio::time::sleep(Duration::from_millis(50)) => false,
            }
        };
        let _held = [("large", 20), ("large", 20), ("small", 25)]
            .map(|(namespace, size)| scratch.try_claim(namespace, size).unwrap());
        let mut own = Box::pin(scratch.claim("large", 50));
        assert!((&mut own).now_or_never().is_none() && !overstays("large").await);
        let mut other = Box::pin(scratch.claim("other", 50));
        assert!((&mut other).now_or_never().is_none() && !overstays("small").await);
        scratch.overstayed("large", Duration::ZERO).await;
        drop(other);
        assert!(!overstays("large").await);
    }

    #[test]
    fn a_sweep_spares_a_live_builders_files_and_strangers() {
        let directory = tempfile::tempdir().unwrap();
        let scratch = Scratch::new(directory.path().to_owned(), 100);
        let mut live = scratch.try_claim("a", 0).unwrap().file().unwrap();
        live.append(b"1").unwrap();
        std::fs::write(directory.path().join("stranger"), "1").unwrap();
        std::fs::write(directory.path().join(format!("{PREFIX}left")), "22").unwrap();
        scratch.sweep();
        assert_eq!(sizes(directory.path()), [1, 1]);
    }
}
