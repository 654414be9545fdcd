//! An earlier release, built from the repository's history.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use slipway_tests::{run, run_within};

/// The first release that users stored anything with.
pub const FIRST: &str = "c572b14";
const LONGEST_BUILD: Duration = Duration::from_mins(20);

/// Its `slipway` binary, which is kept in the sandbox's cache.
pub async fn binary(commit: &str) -> PathBuf {
    let home = slipway_sandbox::cache_dir().unwrap().join("releases").join(commit);
    let (binary, source, target) = (home.join("slipway"), home.join("source"), home.join("target"));
    fs::create_dir_all(&home).unwrap();
    let lock = File::create(home.join("lock")).unwrap();
    lock.lock().unwrap();
    if binary.exists() {
        return binary;
    }

    let (package, archive) = (std::env::var_os("CARGO_MANIFEST_DIR").unwrap(), home.join("tar"));
    let mut git = Command::new("git");
    git.current_dir(Path::new(&package).parent().unwrap());
    git.args(["archive", "--format=tar", commit, "--output"]).arg(&archive);
    if let Err(error) = run(git, "").await.ok() {
        panic!(
            "this test builds the commit {commit}; in a shallow clone, run `git fetch --unshallow`: {error}"
        );
    }
    tar::Archive::new(File::open(&archive).unwrap()).unpack(&source).unwrap();

    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(&source).args(["build", "--locked", "--workspace", "--bin=slipway"]);
    cargo.env("CARGO_TARGET_DIR", &target);
    cargo.envs([("CARGO_PROFILE_DEV_DEBUG", "0"), ("CARGO_INCREMENTAL", "0")]);
    run_within(LONGEST_BUILD, cargo, "").await.success();
    fs::rename(target.join("debug/slipway"), &binary).unwrap();
    fs::remove_file(archive)
        .and(fs::remove_dir_all(source))
        .and(fs::remove_dir_all(target))
        .unwrap();
    binary
}
