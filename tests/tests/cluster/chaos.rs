//! A short run of `cargo xtask chaos`.

use std::process::Command;

use slipway_tests::{WHOLE_TEST, run_within};

#[tokio::test]
async fn a_short_run_under_faults_breaks_no_guarantee() {
    let mut chaos = Command::new(env!("CARGO_BIN_EXE_chaos"));
    chaos.args(["--seed=1", "--jobs=15", "--faults=20"]);
    let report = run_within(WHOLE_TEST, chaos, "").await.success();
    assert!(report.contains("26 jobs") && report.contains("every guarantee held"), "{report}");
}
