//! Runs a command and captures its output.

use std::process::{Command, Stdio};
use std::time::Duration;

use jiff::SignedDuration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::eventually::TIMEOUT;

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

/// Runs `command` with `input` on its standard input. Panics, showing what it printed, if it takes
/// three minutes more than any `--timeout=` of its own.
pub async fn run(command: Command, input: &str) -> Output {
    let own = command.get_args().find_map(|arg| {
        let span: SignedDuration = arg.to_str()?.strip_prefix("--timeout=")?.parse().ok()?;
        Some(span.unsigned_abs())
    });
    run_within(TIMEOUT + own.unwrap_or_default(), command, input).await
}

/// Like [`run`], for a command that needs another limit.
pub async fn run_within(limit: Duration, command: Command, input: &str) -> Output {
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
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let out = child.stdout.take();
    let err = child.stderr.take();
    let end = async {
        tokio::join!(child.wait(), feed, drain(out, &mut stdout), drain(err, &mut stderr)).0
    };
    let ended = tokio::time::timeout(limit, end).await;

    let [stdout, stderr] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    let Ok(status) = ended else {
        panic!("waited {limit:?} for `{line}` to end; it printed:\n{stdout}{stderr}");
    };
    let code = status.expect("the command can be waited for").code();
    Output { command: line, code, stdout, stderr }
}

/// What has been read stays in `into`, even if this is cancelled.
async fn drain(pipe: Option<impl AsyncRead + Unpin>, into: &mut Vec<u8>) {
    let mut pipe = pipe.expect("the output is piped");
    while pipe.read_buf(into).await.is_ok_and(|count| count > 0) {}
}
