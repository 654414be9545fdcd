//! Postgres.

use std::fs;
use std::os::unix::fs::chown;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Site;
use crate::host::launcher::NOBODY;
use crate::{Process, host, wait};

pub async fn start(site: &Site) -> Result<Process> {
    let data = site.claim.dir.join("postgres/data");
    if !data.exists() {
        create_database(site).await?;
    }
    let mut command = Command::new(site.tools.path("postgres"));
    command.arg("-D").arg(&data).args([
        &*format!("--port={}", site.ports.postgres),
        "--listen_addresses=127.0.0.1",
        "--unix_socket_directories=",
        "--dynamic_shared_memory_type=mmap",
        "--max_connections=300",
        "--fsync=off",
    ]);
    let postgres = site.launcher.spawn_postgres("postgres", &command)?;
    wait::until("Postgres", &[&postgres], || async {
        let state = fs::read_to_string(data.join("postmaster.pid"))?;
        ensure!(state.lines().any(|line| line.trim() == "ready"), "it is still starting");
        Ok(())
    })
    .await?;
    Ok(postgres)
}

async fn create_database(site: &Site) -> Result<()> {
    let home = site.claim.dir.join("postgres");
    let password = home.join("password");
    host::write_file(&password, 0o600, &site.database_password)?;
    if host::is_root() {
        for path in [&password, &home] {
            chown(path, Some(NOBODY), Some(NOBODY))?;
        }
    }
    let mut command = Command::new(site.tools.path("initdb"));
    command.arg("--pgdata").arg(home.join("data")).arg("--pwfile").arg(password);
    command.args(["--username=slipway", "--auth=password", "--encoding=UTF8", "--no-locale"]);
    site.launcher.spawn_postgres("initdb", command.arg("--no-sync"))?.succeeds().await
}
