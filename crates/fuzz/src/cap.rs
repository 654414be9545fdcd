//! Running a test under a cap on memory and processor time.

use std::process::Command;

const IS_CHILD: &str = "SLIPWAY_FUZZ_CAPPED";
/// 256 MiB of data and a minute of processor time.
const CAPPED: &str = r#"ulimit -d 262144 && ulimit -t 60 && exec "$0" --exact "$1""#;

/// Runs `body` in a capped copy of this test's process.
pub fn capped(body: impl FnOnce()) {
    if std::env::var_os(IS_CHILD).is_some() {
        return body();
    }
    let thread = std::thread::current();
    let program = std::env::current_exe();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", CAPPED]).env(IS_CHILD, "1");
    command.arg(program.expect("the test has a path")).arg(thread.name().expect("it has a name"));
    let output = command.output().expect("there is a shell");
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(printed.contains("ok. 1 passed"), "{}: {printed}", output.status);
}
