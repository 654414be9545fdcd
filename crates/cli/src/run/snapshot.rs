//! Packs a script's folder. The same files give the same bytes, whoever packs them and when.

use std::cmp::Reverse;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use slipway_resources::code::{MAX_BYTES, MAX_UNPACKED_BYTES};
use tar::{EntryType, Header};

use super::files::{self, File, IGNORE_FILE, Selection, cannot_read};

/// The start of 2000. Python cannot put files from before 1980 in a wheel.
const MODIFIED: u64 = 946_684_800;
const MAX_WARNINGS: usize = 10;
const LARGEST_NAMED: usize = 5;

#[derive(Debug)]
pub struct Snapshot {
    /// The script's name in the archive.
    pub script: String,
    pub archive: Vec<u8>,
    pub summary: String,
    pub warnings: Vec<String>,
}

impl Snapshot {
    pub fn take(script: &Path) -> Result<Self> {
        // Python too imports from the folder that a linked script is really in.
        let script = script.canonicalize().with_context(|| cannot_read(script))?;
        ensure!(script.is_file(), "{} is not a file", script.display());
        let folder = script.parent().unwrap_or(&script);
        let name = script.file_name().and_then(|name| name.to_str());
        let name = name.context("the script's name is not UTF-8")?;
        let Selection { files, mut warnings } = files::select(folder, &script)?;
        let archive = pack(folder, &files)?;
        warnings.sort();
        if let Some(more @ 1..) = warnings.len().checked_sub(MAX_WARNINGS) {
            warnings.truncate(MAX_WARNINGS);
            warnings.push(format!("{more} more are left out"));
        }
        let count =
            if files.len() == 1 { "1 file".into() } else { format!("{} files", files.len()) };
        let packed = size(archive.len() as u64);
        let summary = format!("packed {count} of {} in {packed}", folder.display());
        Ok(Self { script: name.to_owned(), archive, summary, warnings })
    }
}

fn pack(folder: &Path, files: &[File]) -> Result<Vec<u8>> {
    let total = files.iter().fold(0, |total: u64, file| total.saturating_add(file.size));
    ensure!(total <= MAX_UNPACKED_BYTES, too_large(folder, files));
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for file in files {
        let path = folder.join(&file.path);
        append(&mut tar, &path, file).with_context(|| cannot_read(&path))?;
        ensure!(tar.get_ref().get_ref().len() <= MAX_BYTES, too_large(folder, files));
    }
    let archive = tar.into_inner()?.finish()?;
    ensure!(archive.len() <= MAX_BYTES, too_large(folder, files));
    Ok(archive)
}

fn append(tar: &mut tar::Builder<impl io::Write>, path: &Path, file: &File) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(if file.is_executable { 0o755 } else { 0o644 });
    header.set_mtime(MODIFIED);
    header.set_uid(0);
    header.set_gid(0);
    if let Some(target) = &file.link {
        header.set_entry_type(EntryType::Symlink);
        header.set_size(0);
        return tar.append_link(&mut header, &file.path, target);
    }
    // An editor may have saved it since it was measured.
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_UNPACKED_BYTES).read_to_end(&mut bytes)?;
    header.set_entry_type(EntryType::Regular);
    header.set_size(bytes.len() as u64);
    tar.append_data(&mut header, &file.path, &bytes[..])
}

fn too_large(folder: &Path, files: &[File]) -> String {
    let mut largest = Vec::from_iter(files);
    largest.sort_by_key(|file| Reverse(file.size));
    let row = |file: &&File| format!("\n  {:>10}  {}", size(file.size), file.path.display());
    format!(
        "{} is too large: a snapshot may have {} MiB, and {} MiB once compressed. Name what the job \
         does not need in {IGNORE_FILE}, and put data on a volume. The largest files:{}",
        folder.display(),
        MAX_UNPACKED_BYTES >> 20,
        MAX_BYTES >> 20,
        String::from_iter(largest.iter().take(LARGEST_NAMED).map(row)),
    )
}

fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / f64::from(1 << shift)),
        None => format!("{bytes} B"),
    }
}
