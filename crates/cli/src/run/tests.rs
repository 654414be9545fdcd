use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use flate2::read::GzDecoder;
use slipway_resources::code::MAX_BYTES;
use tempfile::TempDir;

use super::snapshot::Snapshot;

/// Each is a path, with its text after a colon.
fn folder(files: &[&str]) -> TempDir {
    let root = TempDir::new().unwrap();
    for file in files {
        let (path, text) = file.split_once(':').unwrap_or((file, ""));
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

/// The entries as `ls -F` marks them, less the ignore files.
fn listing(script: &Path) -> String {
    let archive = Snapshot::take(script).unwrap().archive;
    let mut tar = tar::Archive::new(GzDecoder::new(&archive[..]));
    let names = tar.entries().unwrap().map(Result::unwrap).map(|entry| {
        let path = entry.path().unwrap().display().to_string();
        match entry.link_name().unwrap() {
            Some(target) => format!("{path}@{}", target.display()),
            None if entry.header().mode().unwrap() == 0o755 => path + "*",
            None => path,
        }
    });
    Vec::from_iter(names.filter(|name| !name.ends_with("ignore"))).join(" ")
}

#[test]
fn parents_rules_count_only_within_a_repository() {
    let root = folder(&[
        ".gitignore:*.log\n/job/out\njob/",
        "job/.gitignore:*.tmp\n!keep.log\nt*.py\n{a,b}",
        "job/.slipwayignore:notes/\n!wanted.tmp",
        "job/train.py",
        "job/a",
        "job/a.log",
        "job/keep.log",
        "job/a.tmp",
        "job/wanted.tmp",
        "job/out/a",
        "job/lib/out",
        "job/notes/a",
        "job/lib/__pycache__/a.pyc",
        "job/lib/.git",
        "job/any-name/pyvenv.cfg",
        "job/conda/conda-meta/history",
    ]);
    let script = root.path().join("job/train.py");
    assert_eq!(listing(&script), "a a.log keep.log lib/out out/a train.py wanted.tmp");
    fs::create_dir(root.path().join(".git")).unwrap();
    assert_eq!(listing(&script), "a keep.log lib/out train.py wanted.tmp");
}

#[test]
fn credentials_and_files_outside_are_left_out_with_a_warning() {
    let root = folder(&[
        "secret",
        "job/.slipwayignore:!ca.pem",
        "job/train.py",
        "job/lib/a.py",
        "job/.env",
        "job/.env.example",
        "job/ca.pem",
        "job/.ssh/config",
    ]);
    let job = root.path().join("job");
    symlink("../secret", job.join("out")).unwrap();
    symlink("..", job.join("up")).unwrap();
    symlink("loop", job.join("loop")).unwrap();
    symlink(job.join("train.py"), job.join("lib/in")).unwrap();
    fs::set_permissions(job.join("train.py"), fs::Permissions::from_mode(0o700)).unwrap();
    let script = job.join("train.py");
    assert_eq!(listing(&script), ".env.example ca.pem lib/a.py lib/in@../train.py train.py*");
    let warnings = Snapshot::take(&script).unwrap().warnings;
    let named = Vec::from_iter(warnings.iter().filter_map(|it| it.split(' ').next()));
    assert_eq!(named, [".env", ".ssh", "loop", "out", "up"]);
}

#[test]
fn only_names_and_contents_decide_the_bytes() {
    let pack = |root: &TempDir| Snapshot::take(&root.path().join("a.py")).unwrap().archive;
    let (one, other) = (folder(&["a.py:1", "b/c:2", "d"]), folder(&["d", "b/c:2", "a.py:1"]));
    let file = fs::File::open(other.path().join("d")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
    assert_eq!(pack(&one), pack(&other));
    assert_ne!(pack(&one), pack(&folder(&["a.py:2", "b/c:2", "d"])));
}

#[test]
fn a_folder_past_either_limit_is_refused_with_its_largest_files() {
    let root = folder(&["a.py:1"]);
    let refusal = || Snapshot::take(&root.path().join("a.py")).unwrap_err().to_string();
    let mut noise = vec![0; MAX_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    fs::write(root.path().join("weights"), noise).unwrap();
    assert!(refusal().ends_with("4.0 MiB  weights\n         1 B  a.py"), "{}", refusal());
    // It is sparse, and reading it would take minutes.
    fs::File::create(root.path().join("data")).unwrap().set_len(100 << 30).unwrap();
    assert!(refusal().contains("100.0 GiB  data\n     4.0 MiB  weights"), "{}", refusal());
}
