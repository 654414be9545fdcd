//! Running a command to its end.

use std::process::{Command, Stdio};

use tokio::io::AsyncWriteExt;

#[derive(Debug)]
pub struct Output {
    command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output, or an error that shows everything if the command failed.
    pub fn ok(self) -> anyhow::Result<String> {
        let Self { command, code, stdout, stderr } = self;
        anyhow::ensure!(code == Some(0), "`{command}` exited with {code:?}\n{stdout}{stderr}");
        Ok(stdout)
    }

    /// Standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        match self.ok() {
            Ok(stdout) => stdout,
            Err(error) => panic!("{error}"),
        }
    }
}

/// Runs `command` with `input` on its standard input.
pub async fn run(command: Command, input: &str) -> Output {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let mut child = tokio::process::Command::from(command)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run `{line}`: {error}"));
    let mut stdin = child.stdin.take().expect("stdin is piped");
    // A command may exit without reading its input.
    let feed = async move { stdin.write_all(input.as_bytes()).await.ok() };
    let (_, output) = tokio::join!(feed, child.wait_with_output());
    let output = output.expect("the command can be waited for");
    Output {
        command: line,
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}
