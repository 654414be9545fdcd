//! Postgres, and the standby and the connection pooler that tests can add.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::SandboxContext;
use crate::host::launcher::NOBODY;
use crate::{Process, host, tools, wait};

pub async fn start(ctx: &SandboxContext) -> Result<Process> {
    let data = ctx.lock.dir.join("postgres/data");
    if !data.exists() {
        create_database(ctx).await?;
    }
    run(ctx, "postgres", &data, ctx.ports.postgres).await
}

/// Copies the data of the primary, which must be stopped, and starts a standby that streams from it.
pub async fn start_standby(ctx: &SandboxContext, port: u16) -> Result<Process> {
    let [primary, data] = ["data", "standby"].map(|it| ctx.lock.dir.join("postgres").join(it));
    tools::output(tokio::process::Command::new("cp").arg("-a").args([&primary, &data])).await?;
    fs::write(data.join("standby.signal"), "")?;
    let source = format!("primary_conninfo = '{}'\n", ctx.access.database_url);
    fs::write(data.join("postgresql.auto.conf"), source)?;
    run(ctx, "postgres-standby", &data, port).await
}

/// Runs in transaction mode, with so few server connections that clients keep switching between
/// them.
pub async fn start_pgbouncer(ctx: &SandboxContext, port: u16) -> Result<Process> {
    let [settings, users] =
        ["pgbouncer.ini", "users"].map(|it| ctx.lock.dir.join("postgres").join(it));
    write_for_postgres(&users, &format!("\"slipway\" \"{}\"\n", ctx.database_password))?;
    let text = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
         auth_type = plain\nauth_file = {}\n\
         pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n",
        ctx.ports.postgres,
        users.display()
    );
    write_for_postgres(&settings, &text)?;
    let mut command = tools::for_tests::pgbouncer().await?;
    let pooler = ctx.launcher.spawn_postgres("pgbouncer", command.arg(settings))?;
    wait::until("PgBouncer", &[&pooler], || async {
        ensure!(fs::read_to_string(pooler.log())?.contains("process up"), "it is still starting");
        Ok(())
    })
    .await?;
    Ok(pooler)
}

async fn run(ctx: &SandboxContext, name: &str, data: &Path, port: u16) -> Result<Process> {
    let mut command = Command::new(ctx.tools.path("postgres"));
    command.arg("-D").arg(data).args([
        &*format!("--port={port}"),
        "--listen_addresses=127.0.0.1",
        "--unix_socket_directories=",
        "--dynamic_shared_memory_type=mmap",
        "--max_connections=300",
        "--fsync=off",
    ]);
    let postgres = ctx.launcher.spawn_postgres(name, &command)?;
    wait::until("Postgres", &[&postgres], || async {
        let state = fs::read_to_string(data.join("postmaster.pid"))?;
        ensure!(state.lines().any(|line| line.trim() == "ready"), "it is still starting");
        Ok(())
    })
    .await?;
    Ok(postgres)
}

/// Gives the file and its directory to the user that Postgres runs as.
fn write_for_postgres(file: &Path, content: &str) -> Result<()> {
    host::write_file(file, 0o600, content)?;
    for path in file.ancestors().take(2).filter(|_| host::is_root()) {
        chown(path, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}

async fn create_database(ctx: &SandboxContext) -> Result<()> {
    let home = ctx.lock.dir.join("postgres");
    let password = home.join("password");
    write_for_postgres(&password, &ctx.database_password)?;
    let mut command = Command::new(ctx.tools.path("initdb"));
    command.arg("--pgdata").arg(home.join("data")).arg("--pwfile").arg(password);
    command.args(["--username=slipway", "--auth=password", "--encoding=UTF8", "--no-locale"]);
    ctx.launcher.spawn_postgres("initdb", command.arg("--no-sync"))?.wait_for_success().await
}
