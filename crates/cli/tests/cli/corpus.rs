//! Checks `examples/`, and any other folders of manifests named by `SLIPWAY_TEST_MANIFESTS`.

use std::path::{Path, PathBuf};

use serde_json::Value;
use slipway_resources::kinds::JobKind;
use slipway_resources::{bento, manifest};

use crate::{Ran, repository, run};

fn manifests(directory: &Path, is_kind: fn(&str, &str) -> bool) -> Vec<PathBuf> {
    let entries = directory.read_dir().unwrap_or_else(|error| panic!("{directory:?}: {error}"));
    let mut files = Vec::new();
    for path in entries.map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(manifests(&path, is_kind));
        } else if path.extension().is_some_and(|it| it == "yaml") && may_hold(&path, is_kind) {
            files.push(path);
        }
    }
    files
}

/// A file that cannot be read counts, so that a fault in the reader cannot hide it.
fn may_hold(file: &Path, is_kind: fn(&str, &str) -> bool) -> bool {
    let Ok(documents) = manifest::read(&std::fs::read(file).unwrap()) else { return true };
    documents.iter().any(|document| {
        let text = |field: &str| document.object[field].as_str().unwrap_or_default();
        is_kind(text("apiVersion"), text("kind"))
    })
}

/// Pod templates have no `apiVersion` or `kind`. kubectl refuses them for upstream's CRDs too.
fn is_refused_as_by_kubectl(ran: &Ran) -> bool {
    let errors = Vec::from_iter(ran.stderr.lines().filter(|line| line.contains(": error: ")));
    let strays = [".template.apiVersion: unknown field", ".template.kind: unknown field"];
    !errors.is_empty()
        && errors.iter().all(|error| strays.iter().any(|stray| error.contains(stray)))
}

/// `examples/`, and the folders in the variable, which are separated as in `PATH`.
fn folders() -> Vec<PathBuf> {
    let more = std::env::var_os("SLIPWAY_TEST_MANIFESTS").unwrap_or_default();
    let more = std::env::split_paths(&more).filter(|folder| !folder.as_os_str().is_empty());
    ["examples".into()].into_iter().chain(more).map(|folder| repository().join(folder)).collect()
}

fn is_as_expected(file: &Path) -> Result<(), Ran> {
    let ran = run(&["render", "-o", "json", "-f", file.to_str().unwrap()], "");
    let as_expected = if file.file_name().unwrap().to_string_lossy().starts_with("invalid-") {
        ran.code == 1 && ran.stderr.contains(": error: ")
    } else if ran.code == 0 {
        let list: Value = serde_json::from_str(&ran.stdout).unwrap();
        list["items"].as_array().unwrap().iter().any(|item| item["kind"] == "Pod")
    } else {
        is_refused_as_by_kubectl(&ran)
    };
    if as_expected { Ok(()) } else { Err(ran) }
}

#[test]
fn every_training_manifest_gets_pods_unless_it_is_named_invalid() {
    for folder in folders() {
        let files = manifests(&folder, |version, kind| JobKind::find(version, kind).is_some());
        assert!(!files.is_empty(), "{folder:?} has no training manifest");
        let wrong =
            files.iter().filter_map(|file| Some((file, is_as_expected(file).err()?.stderr)));
        let wrong = Vec::from_iter(wrong);
        assert!(wrong.is_empty(), "{wrong:#?}");
    }
}

#[test]
fn every_other_manifest_is_valid_unless_it_is_named_invalid() {
    for folder in folders() {
        let files = manifests(&folder, |version, kind| {
            version == bento::API_VERSION || kind.ends_with("TrainingRuntime") || kind == "RayJob"
        });
        assert!(!files.is_empty(), "{folder:?} has no Bento, runtime or RayJob");
        for file in files {
            let ran = run(&["validate", "-f", file.to_str().unwrap()], "");
            let is_invalid = file.file_name().unwrap().to_string_lossy().starts_with("invalid-");
            let verdict = (ran.code, ran.stderr.contains(": error: "));
            assert_eq!(verdict, (is_invalid.into(), is_invalid), "{file:?}: {}", ran.stderr);
        }
    }
}
