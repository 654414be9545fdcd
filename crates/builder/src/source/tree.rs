//! A bento's files. Their contents lie in one scratch file and their names only in memory, so no
//! archive can write to a path.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tar::{EntryType, Header};

use crate::error::{BuildError, Result};
use crate::scratch::{Claim, ScratchFile};
use crate::streams::CHUNK_BYTES;

pub const MAX_ENTRIES: usize = 200_000;
const MAX_NAME_BYTES: usize = 4096;
const MAX_BYTES_OF_NAMES: usize = 32 << 20;
const MAX_TEXT_BYTES: u64 = 4 << 20;
/// Every entry's time, so that equal files give equal layers. Zip files cannot hold 1970.
const YEAR_2000: u64 = 946_684_800;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Directory { mode: u32 },
    File { mode: u32, offset: u64, size: u64 },
    Symlink { target: String },
}

pub struct Tree {
    spool: ScratchFile,
    entries: BTreeMap<String, Entry>,
    buffer: Vec<u8>,
    name_bytes: usize,
    size: u64,
    pub max_size: u64,
}

impl Tree {
    pub fn new(max_size: u64, claim: &Arc<Claim>) -> Result<Self> {
        let (spool, buffer) = (claim.file()?, vec![0; CHUNK_BYTES]);
        let entries = BTreeMap::new();
        Ok(Self { spool, entries, buffer, name_bytes: 0, size: 0, max_size })
    }

    pub fn claim(&self) -> &Arc<Claim> {
        self.spool.claim()
    }

    pub fn get(&self, path: &str) -> Option<&Entry> {
        self.entries.get(path)
    }

    pub fn is_file(&self, path: &str) -> bool {
        matches!(self.get(path), Some(Entry::File { .. }))
    }

    /// Every entry, parents first.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Entry)> {
        self.entries.iter()
    }

    /// The entry at `path` and all below it.
    pub fn subtree(&self, path: &str) -> impl Iterator<Item = (&String, &Entry)> + use<'_> {
        // '0' follows '/'.
        let below = (Bound::Excluded(format!("{path}/")), Bound::Excluded(format!("{path}0")));
        self.entries.get_key_value(path).into_iter().chain(self.entries.range(below))
    }

    pub fn remove(&mut self, path: &str) {
        for name in Vec::from_iter(self.subtree(path).map(|(name, _)| name.clone())) {
            self.entries.remove(&name);
        }
    }

    /// `path` must come from [`clean`].
    pub fn add(&mut self, path: &str, entry: Entry) -> Result<()> {
        let known = ancestors(path).rev().find_map(|parent| Some((parent, self.get(parent)?)));
        if let Some((parent, Entry::File { .. } | Entry::Symlink { .. })) = known {
            return Err(BuildError::permanent(format!(
                "{path:?} lies below the link or file {parent:?}"
            )));
        }
        let known = known.map_or(0, |(parent, _)| parent.len());
        for parent in ancestors(path).filter(|parent| parent.len() > known) {
            self.insert(parent, Entry::Directory { mode: 0o755 })?;
        }
        let is_directory = |entry: &Entry| matches!(entry, Entry::Directory { .. });
        if self.get(path).is_some_and(|earlier| is_directory(earlier) != is_directory(&entry)) {
            return Err(BuildError::permanent(format!("{path:?} is both a directory and a file")));
        }
        self.insert(path, entry)
    }

    fn insert(&mut self, path: &str, entry: Entry) -> Result<()> {
        match &entry {
            Entry::File { size, .. } => self.size = self.size_with(*size)?,
            Entry::Symlink { target } => self.name_bytes += target.len(),
            Entry::Directory { .. } => {}
        }
        self.name_bytes += path.len();
        self.entries.insert(path.to_owned(), entry);
        if self.entries.len() > MAX_ENTRIES || self.name_bytes > MAX_BYTES_OF_NAMES {
            return Err(too_many());
        }
        Ok(())
    }

    fn size_with(&self, more: u64) -> Result<u64> {
        let size = self.size.checked_add(more).filter(|size| *size <= self.max_size);
        size.ok_or_else(|| too_large(self.max_size))
    }

    pub fn add_file(
        &mut self,
        path: &str,
        mode: u32,
        size: u64,
        mut content: impl Read,
    ) -> Result<()> {
        self.size_with(size)?;
        self.claim().expect(size)?;
        let offset = self.spool.size();
        loop {
            let count = content.read(&mut self.buffer).map_err(damaged)?;
            let left = size - (self.spool.size() - offset);
            if count == 0 && left == 0 {
                break;
            } else if count == 0 || count as u64 > left {
                return Err(damaged(format!(
                    "{path:?} does not have the size that its header gives"
                )));
            }
            self.spool.append(&self.buffer[..count])?;
        }
        self.add(path, Entry::File { mode, offset, size })
    }

    /// The content of a file, and nothing for any other entry.
    pub fn content(&self, entry: &Entry) -> impl Read + use<'_> {
        let (offset, left) = match *entry {
            Entry::File { offset, size, .. } => (offset, size),
            _ => (0, 0),
        };
        let capacity = left.min(CHUNK_BYTES as u64) as usize;
        BufReader::with_capacity(capacity, Section { file: self.spool.as_file(), offset, left })
    }

    pub fn text(&self, path: &str) -> Result<String> {
        let problem = match self.get(path) {
            Some(entry @ Entry::File { size: ..=MAX_TEXT_BYTES, .. }) => {
                let mut bytes = Vec::new();
                self.content(entry).read_to_end(&mut bytes)?;
                match slipway_resources::text::decode(&bytes) {
                    Ok(text) => return Ok(text.into_owned()),
                    Err(_) => format!("{path} is not UTF-8"),
                }
            }
            Some(Entry::File { .. }) => format!("{path} is over {} MiB", MAX_TEXT_BYTES >> 20),
            _ => format!("the archive has no file {path}"),
        };
        Err(BuildError::permanent(problem))
    }

    /// Writes an entry under any name, with `owner` as its user and group.
    pub fn append(
        &self,
        archive: &mut tar::Builder<impl Write>,
        name: &str,
        entry: &Entry,
        owner: (u32, u32),
    ) -> io::Result<()> {
        let mut header = match *entry {
            Entry::Directory { mode } => header(EntryType::Directory, mode, 0),
            Entry::File { mode, size, .. } => header(EntryType::Regular, mode, size),
            Entry::Symlink { .. } => header(EntryType::Symlink, 0o777, 0),
        };
        header.set_uid(owner.0.into());
        header.set_gid(owner.1.into());
        match entry {
            Entry::Symlink { target } => archive.append_link(&mut header, name, target),
            _ => archive.append_data(&mut header, name, self.content(entry)),
        }
    }
}

pub fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(YEAR_2000);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// The directories above a path, outermost first.
pub fn ancestors(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}

/// A name from an archive, without `.` or repeated slashes. The root is the empty name.
pub fn clean(name: &[u8]) -> Result<String> {
    let shown = String::from_utf8_lossy(&name[..name.len().min(200)]);
    let refuse = |why| Err(BuildError::permanent(format!("the path {shown:?} {why}")));
    let Ok(name) = str::from_utf8(name) else { return refuse("is not UTF-8") };
    let parts = Vec::from_iter(name.split('/').filter(|part| !["", "."].contains(part)));
    if name.starts_with('/') || parts.contains(&"..") {
        refuse("leads out of the archive")
    } else if parts.iter().any(|part| part.starts_with(".wh.")) {
        refuse("would delete a file of the image, as names that start with .wh. do")
    } else if name.len() > MAX_NAME_BYTES || name.contains('\0') {
        refuse("is over 4096 bytes long or holds a zero byte")
    } else {
        Ok(parts.join("/"))
    }
}

pub fn damaged(cause: impl std::fmt::Display) -> BuildError {
    BuildError::permanent(format!("the archive is truncated or corrupt: {cause}"))
}

pub fn too_many() -> BuildError {
    let mebibytes = MAX_BYTES_OF_NAMES >> 20;
    BuildError::permanent(format!(
        "it is past the limit of {MAX_ENTRIES} files or {mebibytes} MiB of names"
    ))
}

pub fn too_large(limit: u64) -> BuildError {
    BuildError::permanent(format!(
        "it unpacks to more than the limit of {limit} bytes (--max-bento-size)"
    ))
}

struct Section<'a> {
    file: &'a File,
    offset: u64,
    left: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..wanted], self.offset)?;
        (self.offset, self.left) = (self.offset + wanted as u64, self.left - wanted as u64);
        Ok(wanted)
    }
}

#[cfg(test)]
impl Tree {
    pub fn empty(max_size: u64) -> Self {
        let scratch = crate::scratch::Scratch::new(std::env::temp_dir(), u64::MAX);
        Self::new(max_size, &scratch.try_claim("a", 0).unwrap()).unwrap()
    }

    pub fn of(files: &[(&str, &str)]) -> Self {
        let mut tree = Self::empty(1 << 20);
        for (path, text) in files {
            tree.add_file(path, 0o644, text.len() as u64, text.as_bytes()).unwrap();
        }
        tree
    }
}
