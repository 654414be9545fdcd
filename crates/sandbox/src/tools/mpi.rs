//! What an MPI stand-in image needs beyond its environment: SSH for root and for `mpiuser`, laid
//! out as manifests for the MPI Operator expect, and a program to run.

use std::path::Path;

use anyhow::Result;

use crate::images::{Image, Layer};

pub const REPOSITORY: &str = "mpioperator/mpi-pi:";
/// Above 1024, so that `mpiuser` can listen on it.
const PORT: u16 = 2222;
/// Ahead of the environment on `PATH`, whose `ssh` reads no settings of the image's.
const WRAPPERS: &str = "opt/ssh";

const USERS: &str = "root:x:0:0::/root:/bin/sh
sshd:x:100:65534::/var/empty:/bin/false
mpiuser:x:1000:1000::/home/mpiuser:/bin/sh
";
const GROUPS: &str = "root:x:0:\nmpiuser:x:1000:\nnogroup:x:65534:\n";

const PI: &str = r#"#!/usr/bin/env python
import os
import socket

from mpi4py import MPI

world, slices = MPI.COMM_WORLD, 100_000
own = sum(4 / (1 + ((i + 0.5) / slices) ** 2) for i in range(world.rank, slices, world.size))
pi = world.allreduce(own) / slices
who = f"rank {world.rank} of {world.size} on {socket.gethostname()} as user {os.getuid()}"
print(f"{who}: pi = {pi:.6f}\n", end="")
"#;

pub fn complete(image: &mut Image, prefix: &Path) -> Result<()> {
    let bin = prefix.join("bin");
    let bin = bin.display();
    for variable in &mut image.env {
        if let Some(path) = variable.strip_prefix("PATH=") {
            *variable = format!("PATH=/{WRAPPERS}:{path}");
        }
    }
    // A session gets none of the container's variables. The job's key is in a directory that anyone
    // can write to, as every Secret's is.
    let server = format!(
        "Port {PORT}\nHostKey /tmp/ssh-host-key\nPidFile none\nStrictModes no\nSetEnv {}\n",
        image.env.join(" ")
    );
    let client = format!(
        "Port {PORT}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n"
    );
    let sshd = format!(
        "#!/bin/sh\n[ -e /tmp/ssh-host-key ] || {bin}/ssh-keygen -q -N '' -f /tmp/ssh-host-key\n\
         exec {bin}/sshd -f /etc/ssh/sshd_config \"$@\"\n"
    );
    let ssh = format!("#!/bin/sh\nexec {bin}/ssh -F /etc/ssh/ssh_config \"$@\"\n");

    let mut layer = Layer::default();
    layer.directory("var/empty", 0o755)?;
    layer.directory("home/mpiuser", 0o777)?;
    for (path, mode, content) in [
        ("etc/passwd", 0o644, USERS),
        ("etc/group", 0o644, GROUPS),
        ("etc/ssh/ssh_config", 0o644, &client),
        ("etc/ssh/sshd_config", 0o644, &server),
        ("home/mpiuser/.sshd_config", 0o644, &server),
        ("home/mpiuser/pi", 0o755, PI),
        ("usr/sbin/sshd", 0o755, &sshd),
        ("usr/bin/ssh", 0o755, &ssh),
    ] {
        layer.file(path, mode, content.as_bytes())?;
    }
    layer.symlink(&format!("{WRAPPERS}/ssh"), "/usr/bin/ssh")?;
    image.layers.push(layer);
    Ok(())
}
