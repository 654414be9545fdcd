//! Disk space for bentos under `TMPDIR`. The files are not unlinked while in use, so the kubelet
//! counts them as the pod's ephemeral storage.
//!
//! An archive does not state its unpacked size, so a reservation grows with its files. If it cannot
//! grow, it is released, and its build waits for a larger one. No build waits while it holds space,
//! because such builds could deadlock.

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

use crate::error::{BuildError, ErrorContext, ErrorKind, Result, ScratchDemand, permanent};
use crate::streams::Size;

const PREFIX: &str = "slipway-scratch-";

pub struct Scratch {
    directory: PathBuf,
    pub capacity: u64,
    usage: watch::Sender<UsageByNamespace>,
}

type UsageByNamespace = BTreeMap<String, Usage>;

#[derive(Default, PartialEq)]
struct Usage {
    held: u64,
    waiting: usize,
}

/// Counts a build as waiting until it is dropped.
struct Waiter<'a> {
    scratch: &'a Scratch,
    namespace: &'a str,
}

/// One build's scratch space. It is released when the last of its files is dropped.
pub struct Reservation {
    scratch: Arc<Scratch>,
    namespace: String,
    bytes: Mutex<ReservedBytes>,
}

struct ReservedBytes {
    held: u64,
    used: u64,
}

pub struct ScratchFile {
    file: NamedTempFile,
    size: u64,
    pub reservation: Arc<Reservation>,
}

impl Scratch {
    pub fn new(directory: PathBuf, capacity: u64) -> Arc<Self> {
        Arc::new(Self { directory, capacity, usage: watch::Sender::default() })
    }

    /// Removes the files of builders that were killed. A running builder holds a lock on each of
    /// its files.
    pub fn remove_abandoned_files(&self) {
        let is_abandoned = |path: &Path| File::open(path).is_ok_and(|file| file.try_lock().is_ok());
        for entry in std::fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.file_type().is_ok_and(|kind| kind.is_file());
            if is_ours && is_abandoned(&entry.path()) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    pub fn try_reserve(self: &Arc<Self>, namespace: &str, size: u64) -> Option<Arc<Reservation>> {
        let bytes = Mutex::new(ReservedBytes { held: size, used: 0 });
        let reservation =
            || Reservation { scratch: self.clone(), namespace: namespace.to_owned(), bytes };
        self.try_add(namespace, size).then(reservation).map(Arc::new)
    }

    /// Waiters are not served in order, so that a large bento does not block a small one.
    pub async fn reserve(self: &Arc<Self>, namespace: &str, size: u64) -> Arc<Reservation> {
        self.update(namespace, |entry| entry.waiting += 1);
        let _waiter = Waiter { scratch: self, namespace };
        let mut changes = self.usage.subscribe();
        loop {
            match self.try_reserve(namespace, size) {
                Some(reservation) => return reservation,
                None => drop(changes.changed().await),
            }
        }
    }

    pub fn has_waiters(&self) -> bool {
        self.usage.borrow().values().any(|entry| entry.waiting > 0)
    }

    /// Returns once the namespace has held over a quarter of the capacity for `limit`, while
    /// another namespace was waiting.
    pub async fn preempted(&self, namespace: &str, limit: Duration) {
        let blocks_others = |usage: &UsageByNamespace| {
            usage.get(namespace).is_some_and(|own| own.held > self.capacity / 4)
                && usage.iter().any(|(other, entry)| other != namespace && entry.waiting > 0)
        };
        let mut changes = self.usage.subscribe();
        loop {
            drop(changes.wait_for(blocks_others).await);
            if timeout(limit, changes.wait_for(|it| !blocks_others(it))).await.is_err() {
                return;
            }
        }
    }

    fn try_add(&self, namespace: &str, size: u64) -> bool {
        let mut fits = true;
        self.usage.send_if_modified(|usage| {
            fits = size <= self.capacity - usage.values().map(|entry| entry.held).sum::<u64>();
            let grows = fits && size > 0;
            if grows {
                usage.entry(namespace.to_owned()).or_default().held += size;
            }
            // Subscribers need to know of higher usage only while a build is waiting.
            grows && usage.values().any(|entry| entry.waiting > 0)
        });
        fits
    }

    fn update(&self, namespace: &str, update: impl FnOnce(&mut Usage)) {
        self.usage.send_modify(|usage| {
            update(usage.entry(namespace.to_owned()).or_default());
            usage.retain(|_, entry| *entry != Usage::default());
        });
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.scratch.update(self.namespace, |entry| entry.waiting -= 1);
    }
}

impl Reservation {
    pub fn file(self: &Arc<Self>) -> Result<ScratchFile> {
        let file = NamedTempFile::with_prefix_in(PREFIX, &self.scratch.directory);
        let file = file.and_then(|file| file.as_file().lock().map(|()| file));
        Ok(ScratchFile { file: file.map_err(write_error)?, size: 0, reservation: self.clone() })
    }

    /// Grows the reservation to fit `size` more bytes. Calling it before a download finds a lack of
    /// space early.
    pub fn ensure_room(&self, size: u64) -> Result<()> {
        let Scratch { capacity, .. } = *self.scratch;
        let mut bytes = self.bytes.lock();
        let needed = bytes.used.saturating_add(size);
        if needed > capacity {
            let capacity = Size(capacity);
            return Err(permanent!(
                "it needs more than the builder's {capacity} of scratch space (--max-scratch-size)"
            ));
        }
        if !self.scratch.try_add(&self.namespace, needed.saturating_sub(bytes.held)) {
            // Doubling the size limits the number of restarted downloads.
            let preferred = needed.saturating_add(bytes.used).min(capacity);
            let kind = ErrorKind::ScratchFull(ScratchDemand { needed, preferred });
            return Err(BuildError::new(kind, "the builder's scratch space is full"));
        }
        bytes.held = bytes.held.max(needed);
        Ok(())
    }

    /// Releases the space that the files do not use.
    pub fn trim(&self) {
        let mut bytes = self.bytes.lock();
        self.scratch.update(&self.namespace, |entry| entry.held -= bytes.held - bytes.used);
        bytes.held = bytes.used;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let held = self.bytes.get_mut().held;
        self.scratch.update(&self.namespace, |entry| entry.held -= held);
    }
}

impl ScratchFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let count = bytes.len() as u64;
        self.reservation.ensure_room(count)?;
        self.reservation.bytes.lock().used += count;
        self.size += count;
        self.file.as_file().write_all(bytes).map_err(write_error)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn as_file(&self) -> &File {
        self.file.as_file()
    }
}

impl Drop for ScratchFile {
    fn drop(&mut self) {
        self.reservation.bytes.lock().used -= self.size;
    }
}

fn write_error(error: io::Error) -> BuildError {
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
    fn files_are_visible_and_capped_together_and_a_small_reservation_passes_a_large_one() {
        let directory = tempfile::tempdir().unwrap();
        let scratch = Scratch::new(directory.path().to_owned(), 100);
        let file = || scratch.try_reserve("a", 0).unwrap().file().unwrap();
        let (mut first, mut second) = (file(), file());
        first.append(&[0; 60]).unwrap();
        second.append(&[0; 20]).unwrap();
        assert_eq!(
            second.append(&[0; 30]).unwrap_err().kind,
            ErrorKind::ScratchFull(ScratchDemand { needed: 50, preferred: 70 })
        );
        assert_eq!(second.append(&[0; 81]).unwrap_err().kind, ErrorKind::Permanent);
        drop(second);
        assert_eq!(sizes(directory.path()), [60]);

        let mut large = Box::pin(scratch.reserve("a", 70));
        assert!((&mut large).now_or_never().is_none() && scratch.has_waiters());
        assert!(scratch.reserve("a", 40).now_or_never().is_some());
        drop(first);
        let large = large.now_or_never().unwrap();
        assert!(sizes(directory.path()).is_empty() && scratch.try_reserve("a", 31).is_none());
        large.trim();
        assert!(scratch.try_reserve("a", 100).is_some() && !scratch.has_waiters());
    }

    #[tokio::test]
    async fn only_a_large_share_that_keeps_another_namespace_waiting_is_preempted() {
        let scratch = Scratch::new(PathBuf::new(), 100);
        let is_preempted = async |namespace| {
            tokio::select! {
                biased;
                () = scratch.preempted(namespace, Duration::ZERO) => true,
                () = tokio::time::sleep(Duration::from_millis(50)) => false,
            }
        };
        let _held = [("large", 20), ("large", 20), ("small", 25)]
            .map(|(namespace, size)| scratch.try_reserve(namespace, size).unwrap());
        let mut own = Box::pin(scratch.reserve("large", 50));
        assert!((&mut own).now_or_never().is_none() && !is_preempted("large").await);
        let mut other = Box::pin(scratch.reserve("other", 50));
        assert!((&mut other).now_or_never().is_none() && !is_preempted("small").await);
        scratch.preempted("large", Duration::ZERO).await;
        drop(other);
        assert!(!is_preempted("large").await);
    }

    #[test]
    fn cleanup_keeps_a_live_builders_files_and_unrelated_ones() {
        let directory = tempfile::tempdir().unwrap();
        let scratch = Scratch::new(directory.path().to_owned(), 100);
        let mut live = scratch.try_reserve("a", 0).unwrap().file().unwrap();
        live.append(b"1").unwrap();
        std::fs::write(directory.path().join("unrelated"), "1").unwrap();
        std::fs::write(directory.path().join(format!("{PREFIX}left")), "22").unwrap();
        scratch.remove_abandoned_files();
        assert_eq!(sizes(directory.path()), [1, 1]);
    }
}
