//! A test that would hang fails instead, and says what it waited for.

use std::process::Command;
use std::time::Duration;

use slipway_tests::run_within;

#[tokio::test]
#[should_panic(expected = "exec sleep 600` to end; it printed:\nso far\n")]
async fn a_command_that_hangs_is_named_with_what_it_printed() {
    let mut command = Command::new("sh");
    command.args(["-c", "echo so far; exec sleep 600"]);
    run_within(Duration::from_secs(3), command, "").await;
}
