//! An unpacked bento. The contents of all files are in one scratch file and their names are only in
//! memory, so an archive cannot write to any path on disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tar::{EntryType, Header};

use crate::error::{BuildError, Result, permanent};
use crate::scratch::{Reservation, ScratchFile};
use crate::streams::CHUNK_BYTES;

pub const MAX_ENTRIES: usize = 200_000;
const MAX_NAME_BYTES: usize = 4096;
const MAX_BYTES_OF_NAMES: usize = 32 << 20;
const MAX_TEXT_BYTES: u64 = 4 << 20;
/// The modification time of every entry, so that equal files give equal layers. Zip files cannot
/// store 1970.
const YEAR_2000: u64 = 946_684_800;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TreeEntry {
    Directory { mode: u32 },
    File { mode: u32, offset: u64, size: u64 },
    Symlink { target: String },
}

pub struct FileTree {
    contents: ScratchFile,
    entries: BTreeMap<String, TreeEntry>,
    buffer: Vec<u8>,
    name_bytes: usize,
    size: u64,
    pub max_size: u64,
}

impl FileTree {
    pub fn new(max_size: u64, reservation: &Arc<Reservation>) -> Result<Self> {
        let contents = reservation.file()?;
        let buffer = vec![0; CHUNK_BYTES];
        let entries = BTreeMap::new();
        Ok(Self { contents, entries, buffer, name_bytes: 0, size: 0, max_size })
    }

    pub fn reservation(&self) -> &Arc<Reservation> {
        &self.contents.reservation
    }

    pub fn get(&self, path: &str) -> Option<&TreeEntry> {
        self.entries.get(path)
    }

    pub fn is_file(&self, path: &str) -> bool {
        matches!(self.get(path), Some(TreeEntry::File { .. }))
    }

    /// Every entry, parents first.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &TreeEntry)> {
        self.entries.iter()
    }

    /// The entry at `path` and all below it.
    pub fn subtree(&self, path: &str) -> impl Iterator<Item = (&String, &TreeEntry)> + use<'_> {
        // '0' is the character after '/', so this range has exactly the paths below `path`.
        let below = (Bound::Excluded(format!("{path}/")), Bound::Excluded(format!("{path}0")));
        self.entries.get_key_value(path).into_iter().chain(self.entries.range(below))
    }

    pub fn remove(&mut self, path: &str) {
        for name in Vec::from_iter(self.subtree(path).map(|(name, _)| name.clone())) {
            self.entries.remove(&name);
        }
    }

    /// `path` must come from [`normalize_path`].
    pub fn add(&mut self, path: &str, entry: TreeEntry) -> Result<()> {
        let known = ancestors(path).rev().find_map(|parent| Some((parent, self.get(parent)?)));
        if let Some((parent, TreeEntry::File { .. } | TreeEntry::Symlink { .. })) = known {
            return Err(permanent!("{path:?} lies below the link or file {parent:?}"));
        }
        let known = known.map_or(0, |(parent, _)| parent.len());
        for parent in ancestors(path).filter(|parent| parent.len() > known) {
            self.insert(parent, TreeEntry::Directory { mode: 0o755 })?;
        }
        let is_directory = |entry: &TreeEntry| matches!(entry, TreeEntry::Directory { .. });
        if self.get(path).is_some_and(|earlier| is_directory(earlier) != is_directory(&entry)) {
            return Err(permanent!("{path:?} is both a directory and a file"));
        }
        self.insert(path, entry)
    }

    fn insert(&mut self, path: &str, entry: TreeEntry) -> Result<()> {
        match &entry {
            TreeEntry::File { size, .. } => self.size = self.size_with(*size)?,
            TreeEntry::Symlink { target } => self.name_bytes += target.len(),
            TreeEntry::Directory { .. } => {}
        }
        self.name_bytes += path.len();
        self.entries.insert(path.to_owned(), entry);
        if self.entries.len() > MAX_ENTRIES || self.name_bytes > MAX_BYTES_OF_NAMES {
            return Err(too_many_files());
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
        self.reservation().ensure_room(size)?;
        let offset = self.contents.size();
        loop {
            let count = content.read(&mut self.buffer).map_err(corrupt)?;
            let left = size - (self.contents.size() - offset);
            if count == 0 && left == 0 {
                break;
            } else if count == 0 || count as u64 > left {
                return Err(corrupt(format!(
                    "{path:?} does not have the size that its header gives"
                )));
            }
            self.contents.append(&self.buffer[..count])?;
        }
        self.add(path, TreeEntry::File { mode, offset, size })
    }

    /// The content of a file, and nothing for any other entry.
    pub fn content(&self, entry: &TreeEntry) -> impl Read + use<'_> {
        let (offset, size) = match *entry {
            TreeEntry::File { offset, size, .. } => (offset, size),
            _ => (0, 0),
        };
        let reader = PositionedReader { file: self.contents.as_file(), offset };
        BufReader::with_capacity(size.min(CHUNK_BYTES as u64) as usize, reader.take(size))
    }

    pub fn text(&self, path: &str) -> Result<String> {
        match self.get(path) {
            Some(entry @ TreeEntry::File { size: ..=MAX_TEXT_BYTES, .. }) => {
                let mut bytes = Vec::new();
                self.content(entry).read_to_end(&mut bytes)?;
                let text = slipway_resources::text::decode(&bytes);
                Ok(text.map_err(|_| permanent!("{path} is not UTF-8"))?.into_owned())
            }
            Some(TreeEntry::File { .. }) => {
                Err(permanent!("{path} is over {} MiB", MAX_TEXT_BYTES >> 20))
            }
            _ => Err(permanent!("the archive has no file {path}")),
        }
    }

    /// Writes an entry to a tar archive as `name`, with `owner` as its user and group.
    pub fn append(
        &self,
        archive: &mut tar::Builder<impl Write>,
        name: &str,
        entry: &TreeEntry,
        owner: (u32, u32),
    ) -> io::Result<()> {
        let mut header = match *entry {
            TreeEntry::Directory { mode } => header(EntryType::Directory, mode, 0),
            TreeEntry::File { mode, size, .. } => header(EntryType::Regular, mode, size),
            TreeEntry::Symlink { .. } => header(EntryType::Symlink, 0o777, 0),
        };
        header.set_uid(owner.0.into());
        header.set_gid(owner.1.into());
        match entry {
            TreeEntry::Symlink { target } => archive.append_link(&mut header, name, target),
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

/// Validates a name from an archive, and removes `.` and repeated slashes. The root becomes the
/// empty name.
pub fn normalize_path(name: &[u8]) -> Result<String> {
    let shown = String::from_utf8_lossy(&name[..name.len().min(200)]);
    let refuse = |why| Err(permanent!("the path {shown:?} {why}"));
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

pub fn corrupt(cause: impl std::fmt::Display) -> BuildError {
    permanent!("the archive is truncated or corrupt: {cause}")
}

pub fn too_many_files() -> BuildError {
    let mebibytes = MAX_BYTES_OF_NAMES >> 20;
    permanent!("it is past the limit of {MAX_ENTRIES} files or {mebibytes} MiB of names")
}

pub fn too_large(limit: u64) -> BuildError {
    permanent!("it unpacks to more than the limit of {limit} bytes (--max-bento-size)")
}

/// Reads without moving the file's own position, so that many can read at once.
struct PositionedReader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for PositionedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_exact_at(buffer, self.offset)?;
        self.offset += buffer.len() as u64;
        Ok(buffer.len())
    }
}

#[cfg(test)]
impl FileTree {
    pub fn empty(max_size: u64) -> Self {
        let scratch = crate::scratch::Scratch::new(std::env::temp_dir(), u64::MAX);
        Self::new(max_size, &scratch.try_reserve("a", 0).unwrap()).unwrap()
    }

    pub fn of(files: &[(&str, &str)]) -> Self {
        let mut tree = Self::empty(1 << 20);
        for (path, text) in files {
            tree.add_file(path, 0o644, text.len() as u64, text.as_bytes()).unwrap();
        }
        tree
    }
}
