//! Unpacks an archive of any format that BentoML exports, detected from its first bytes.

use std::cell::Cell;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};
use tar::EntryType;

use super::tree::{self, FileTree, TreeEntry, corrupt, normalize_path};
use crate::error::{Result, permanent};
use crate::streams::CHUNK_BYTES;

/// Enough for `xz -9`.
const MAX_XZ_BYTES: u64 = 80 << 20;
/// The tar library holds an entry's extended headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The zip library holds the whole index in memory.
const MAX_ZIP_INDEX_BYTES: u64 = 64 << 20;
const MAX_LINK_BYTES: usize = 4096;

/// Adds the archive's entries below `root`, which is empty or ends with a slash.
pub fn unpack(input: &mut dyn Read, root: &str, tree: &mut FileTree) -> Result<()> {
    let mut start = Vec::new();
    input.take(512).read_to_end(&mut start)?;
    let input = start.as_slice().chain(input);
    let buffered = |input| BufReader::with_capacity(CHUNK_BYTES, input);
    let mut plain: Box<dyn Read> = match start.as_slice() {
        _ if start.get(257..262) == Some(b"ustar") => Box::new(input),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(buffered(input))),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(buffered(input))),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            let stream = Stream::new_stream_decoder(MAX_XZ_BYTES, CONCATENATED).map_err(corrupt)?;
            Box::new(XzDecoder::new_stream(buffered(input), stream))
        }
        [b'P', b'K', 3, 4, ..] => return unzip(input, root, tree),
        [] => return Err(permanent!("the file is empty")),
        _ => return Err(permanent!("it is not a tar, gzip, bzip2, xz or zip archive")),
    };
    untar(&mut plain, root, tree)
}

fn untar(input: &mut dyn Read, root: &str, tree: &mut FileTree) -> Result<()> {
    let bytes_left = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(LimitedReader::new(input, &bytes_left));
    for (count, entry) in archive.entries().map_err(corrupt)?.enumerate() {
        // Repeated and skipped entries do not count towards the tree's limits.
        if count > 2 * tree::MAX_ENTRIES {
            return Err(tree::too_many_files());
        }
        let mut entry = entry.map_err(corrupt)?;
        let kind = entry.header().entry_type();
        let size = entry.size();
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        let mode = entry.header().mode().map_err(corrupt)? & 0o7777;
        let name = normalize_path(&entry.path_bytes())?;
        let path = format!("{root}{name}");
        let link = entry.link_name_bytes().unwrap_or_default().into_owned();
        bytes_left.set(size.saturating_add(MAX_HEADER_BYTES));
        match kind {
            _ if name.is_empty() && size == 0 => {}
            EntryType::Regular | EntryType::Continuous if !name.is_empty() => {
                tree.add_file(&path, mode, size, &mut entry)?;
            }
            EntryType::Directory if !name.is_empty() => {
                tree.add(&path, TreeEntry::Directory { mode })?
            }
            EntryType::Symlink if !name.is_empty() => tree.add(&path, symlink(&name, link)?)?,
            EntryType::Link if !name.is_empty() => {
                let original = format!("{root}{}", normalize_path(&link)?);
                let file = tree.get(&original).filter(|_| tree.is_file(&original)).cloned();
                let dangling = || permanent!("{name:?} is a hard link to no earlier file");
                tree.add(&path, file.ok_or_else(dangling)?)?;
            }
            _ => return Err(permanent!("{name:?} is not a file, directory or link")),
        }
        bytes_left.set(MAX_HEADER_BYTES);
    }
    let mut rest = archive.into_inner();
    if rest.ended {
        return Err(corrupt("it has no end mark"));
    }
    // Read to the end, where a compressed stream has its checksum.
    bytes_left.set(16 * MAX_HEADER_BYTES);
    io::copy(&mut rest, &mut io::sink()).map(drop).map_err(corrupt)
}

/// A zip file's index is at its end, so the file is saved to disk before it is read.
fn unzip(mut input: impl Read, root: &str, tree: &mut FileTree) -> Result<()> {
    let mut file = tree.reservation().file()?;
    let mut buffer = vec![0; CHUNK_BYTES];
    while let count @ 1.. = input.read(&mut buffer)? {
        if file.size() + count as u64 > tree.max_size {
            return Err(tree::too_large(tree.max_size));
        }
        file.append(&buffer[..count])?;
    }
    let bytes_left = Cell::new(MAX_ZIP_INDEX_BYTES);
    let input = LimitedReader::new(BufReader::new(file.as_file()), &bytes_left);
    let mut archive = zip::ZipArchive::new(input).map_err(corrupt)?;
    bytes_left.set(u64::MAX);
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(corrupt)?;
        let name = normalize_path(entry.name_raw())?;
        let path = format!("{root}{name}");
        let mode = entry.unix_mode().map(|mode| mode & 0o7777).filter(|mode| *mode != 0);
        if name.is_empty() {
            continue;
        } else if entry.is_dir() {
            tree.add(&path, TreeEntry::Directory { mode: mode.unwrap_or(0o755) })?;
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            entry.take(MAX_LINK_BYTES as u64 + 1).read_to_end(&mut target).map_err(corrupt)?;
            tree.add(&path, symlink(&name, target)?)?;
        } else {
            tree.add_file(&path, mode.unwrap_or(0o644), entry.size(), &mut entry)?;
        }
    }
    Ok(())
}

/// Any target is allowed, because the builder never follows a link.
fn symlink(name: &str, target: Vec<u8>) -> Result<TreeEntry> {
    let is_valid =
        |text: &String| (1..=MAX_LINK_BYTES).contains(&text.len()) && !text.contains('\0');
    let target = String::from_utf8(target).ok().filter(is_valid);
    let target = target.ok_or_else(|| corrupt(format!("the link {name:?} has no valid target")))?;
    Ok(TreeEntry::Symlink { target })
}

/// Fails once it has read more than `bytes_left`, which its owner may reset between reads.
struct LimitedReader<'a, R> {
    input: R,
    bytes_left: &'a Cell<u64>,
    ended: bool,
}

impl<'a, R> LimitedReader<'a, R> {
    fn new(input: R, bytes_left: &'a Cell<u64>) -> Self {
        Self { input, bytes_left, ended: false }
    }
}

impl<R: Seek> Seek for LimitedReader<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.input.seek(to)
    }
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.ended |= count == 0 && !buffer.is_empty();
        let left = self.bytes_left.get().checked_sub(count as u64);
        self.bytes_left
            .set(left.ok_or_else(|| io::Error::other("a header or the padding is too long"))?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Names are written raw, since the tar library refuses the bad ones.
    fn tar_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let is_link = matches!(kind, EntryType::Symlink | EntryType::Link);
            let content = if is_link { "" } else { text };
            let mut header = tree::header(kind, 0o640, content.len() as u64);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            if is_link {
                header.set_link_name_literal(text).unwrap();
            }
            header.set_cksum();
            archive.append(&header, content.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn read(mut bytes: &[u8]) -> Result<FileTree> {
        let mut tree = FileTree::empty(4096);
        unpack(&mut bytes, "", &mut tree).map(|()| tree)
    }

    fn formats() -> [Vec<u8>; 5] {
        let plain =
            tar_of(&[(EntryType::Directory, "./", ""), (EntryType::Regular, "./src/a", "hi")]);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&plain).unwrap();
        let mut bzip = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
        bzip.write_all(&plain).unwrap();
        let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        zip.start_file("src/a", zip::write::SimpleFileOptions::default().unix_permissions(0o640))
            .unwrap();
        zip.write_all(b"hi").unwrap();
        let zip = zip.finish().unwrap().into_inner();
        let xz = liblzma::encode_all(&plain[..], 0).unwrap();
        [plain, gzip.finish().unwrap(), bzip.finish().unwrap(), zip, xz]
    }

    #[test]
    fn every_format_gives_the_same_files() {
        for bytes in formats() {
            let tree = read(&bytes).unwrap();
            let expected = [
                TreeEntry::Directory { mode: 0o755 },
                TreeEntry::File { mode: 0o640, offset: 0, size: 2 },
            ];
            assert_eq!(Vec::from_iter(tree.iter().map(|(_, entry)| entry.clone())), expected);
            assert_eq!(tree.text("src/a").unwrap(), "hi");
        }
    }

    #[test]
    fn xz_may_have_several_streams_but_no_dictionary_past_that_of_its_highest_level() {
        use liblzma::stream::{Check, Filters, LzmaOptions};
        let plain = tar_of(&[(EntryType::Regular, "a", "hi")]);
        let with_dictionary = |bytes: u32, part: &[u8]| {
            let mut options = LzmaOptions::new_preset(0).unwrap();
            let mut filters = Filters::new();
            filters.lzma2(options.dict_size(bytes));
            let stream = Stream::new_stream_encoder(&filters, Check::Crc64).unwrap();
            let mut xz = liblzma::write::XzEncoder::new_stream(Vec::new(), stream);
            xz.write_all(part).unwrap();
            xz.finish().unwrap()
        };
        let streams = plain.chunks(1100).flat_map(|part| with_dictionary(64 << 20, part));
        assert_eq!(read(&Vec::from_iter(streams)).unwrap().text("a").unwrap(), "hi");
        let message = read(&with_dictionary(96 << 20, &plain)).err().unwrap().message;
        assert!(message.contains("memory limit"), "{message}");
    }

    #[test]
    fn an_archive_cut_anywhere_is_refused() {
        for (format, bytes) in formats().iter().enumerate() {
            // A plain tar is whole once it has the first block of its end mark.
            let needed = bytes.len() - if format == 0 { 512 } else { 0 };
            for length in 0..needed {
                let error =
                    read(&bytes[..length]).err().unwrap_or_else(|| panic!("{format} at {length}"));
                assert_eq!(error.kind, crate::error::ErrorKind::Permanent, "{error}");
            }
        }
    }

    #[test]
    fn a_corrupt_archive_is_refused_for_good_or_stays_within_bounds() {
        let (mut random, formats) = (fastrand::Rng::with_seed(1), formats());
        for _ in 0..2000 {
            let mut bytes = formats[random.usize(..formats.len())].clone();
            for _ in 0..random.usize(1..4) {
                let position = random.usize(..bytes.len().min(1100));
                bytes[position] = [0, 255, random.u8(..)][random.usize(..3)];
            }
            match read(&bytes) {
                Ok(tree) => assert!(tree.iter().all(|(path, _)| {
                    normalize_path(path.as_bytes()).is_ok_and(|cleaned| cleaned == *path)
                })),
                Err(error) => {
                    assert_eq!(error.kind, crate::error::ErrorKind::Permanent, "{error}")
                }
            }
        }
    }

    #[test]
    fn entries_that_could_do_harm_are_refused_by_name() {
        use EntryType::*;
        let (large, half) = ("x".repeat(4097), "x".repeat(3000));
        let header = "x".repeat(2 << 20);
        for (entries, expected) in [
            (vec![(Regular, "a/../../b", "")], "leads out"),
            (vec![(Regular, "/etc/passwd", "")], "leads out"),
            (vec![(Regular, "a/.wh.b", "")], "would delete"),
            (vec![(Symlink, "a", "/etc"), (Regular, "a/b/c", "")], "below the link"),
            (vec![(Regular, "a/b", ""), (Symlink, "a", "/etc")], "both a directory"),
            (vec![(Link, "a", "/etc/passwd")], "leads out"),
            (vec![(Link, "a", "b")], "hard link"),
            (vec![(Char, "a", "")], "not a file"),
            (vec![(Regular, "a", &large)], "limit of 4096 bytes"),
            (vec![(Regular, "a", &half), (Link, "b", "a")], "limit of 4096 bytes"),
            (vec![(GNULongName, "a", &header), (Regular, "a", "")], "too long"),
        ] {
            let message = read(&tar_of(&entries)).err().unwrap().message;
            assert!(message.contains(expected), "{message}");
        }
    }

    /// The blocks that `block` makes for 0, 1, 2 and so on, without end.
    struct Endless<F>(F, usize, io::Cursor<Vec<u8>>);

    impl<F: Fn(usize) -> Vec<u8>> Read for Endless<F> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let Self(block, count, current) = self;
            if current.position() == current.get_ref().len() as u64 {
                *current = io::Cursor::new(block(*count));
                *count += 1;
            }
            current.read(buffer)
        }
    }

    fn refusal_of_endless(block: impl Fn(usize) -> Vec<u8>) -> String {
        let mut input = Endless(block, 0, io::Cursor::default());
        unpack(&mut input, "", &mut FileTree::empty(64 << 20)).err().unwrap().message
    }

    fn entry(kind: EntryType, name: &str, size: u64) -> Vec<u8> {
        let mut header = tree::header(kind, 0o640, size);
        header.set_path(name).unwrap();
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    #[test]
    fn an_archive_without_end_is_refused_under_a_cap() {
        slipway_fuzz::capped(|| {
            let files = refusal_of_endless(|n| entry(EntryType::Regular, &format!("f{n}"), 0));
            assert!(files.contains("limit of 200000 files"), "{files}");

            let gzip = |plain: &[u8]| {
                let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
                gzip.write_all(plain).unwrap();
                gzip.finish().unwrap()
            };
            let zeros = gzip(&[0; 1 << 20]);
            for (kind, size, expected) in [
                (EntryType::Regular, 1 << 40, "--max-bento-size"),
                (EntryType::XHeader, 1 << 40, "too long"),
                (EntryType::Regular, 0, "too long"),
            ] {
                let first = gzip(&entry(kind, "a", size));
                let bomb = refusal_of_endless(|n| if n == 0 { &first } else { &zeros }.clone());
                assert!(bomb.contains(expected), "{bomb}");
            }
            let zip = refusal_of_endless(|_| b"PK\x03\x04".repeat(1 << 16));
            assert!(zip.contains("--max-bento-size"), "{zip}");
        });
    }
}
