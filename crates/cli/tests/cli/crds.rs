use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use slipway_resources::manifest;

use crate::{repository, run, slipway};

fn files(directory: &Path) -> BTreeMap<OsString, String> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read_to_string(entry.path()).unwrap())).collect()
}

#[test]
fn the_committed_crds_are_current() {
    let fresh = tempfile::tempdir().unwrap();
    assert!(slipway(&["crds", "--output-dir"]).arg(fresh.path()).status().unwrap().success());
    assert!(
        files(fresh.path()) == files(&repository().join("deploy/helm/slipway/files/crds")),
        "run `cargo run -- crds --output-dir deploy/helm/slipway/files/crds`"
    );
}

#[test]
fn the_printed_crds_read_back_as_they_are_defined() {
    let documents = manifest::read(&slipway(&["crds"]).output().unwrap().stdout).unwrap();
    let printed: Vec<_> = documents.into_iter().map(|document| document.object).collect();
    assert_eq!(serde_json::json!(printed), serde_json::json!(slipway_kinds::crds()));
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = slipway(&["crds"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn the_committed_schema_of_events_is_current() {
    let fresh = slipway(&["schema", "events"]).output().unwrap().stdout;
    assert!(
        fresh == fs::read(repository().join("docs/schemas/event.json")).unwrap(),
        "run `cargo run -- schema events > docs/schemas/event.json`"
    );
}

#[test]
fn the_charts_list_of_settings_is_current() {
    let file = "deploy/helm/slipway/files/settings.yaml";
    let fresh = run(&["helper", "settings"], "");
    assert_eq!(fresh.code, 0, "{fresh:?}");
    assert!(
        fresh.stdout == fs::read_to_string(repository().join(file)).unwrap(),
        "run `cargo run -- helper settings > {file}`"
    );
}
