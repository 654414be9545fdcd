//! The `slipway` binary, with no cluster.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic too")]

mod calls;
mod corpus;
mod crds;
mod import;
mod limits;
mod manifests;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The binary, cut off from the developer's own cluster and settings.
fn slipway(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
    command.env_clear().env("KUBECONFIG", "/nonexistent").args(args);
    command
}

#[derive(Debug)]
struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

fn run(args: &[&str], input: impl AsRef<[u8]>) -> Ran {
    let mut command = slipway(args);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A command may exit without reading its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    Ran {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

const JOB: &str = "\
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata:
  name: sum
spec:
  jaxReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
          - name: jax
            image: busybox
";
