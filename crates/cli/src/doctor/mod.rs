//! `slipway doctor`: checks all that Slipway depends on, and says how to fix what is wrong.
//! It changes nothing.

mod backup;
mod cluster;
mod holding;
mod install;
mod rights;
mod stores;

use std::process::ExitCode;
use std::time::Duration;

use slipway_runtime::{NatsFiles, SecretUrl};

pub use self::install::Install;
use crate::connection::Connection;
use crate::terminal;

const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Check this NATS directly [default: ask the installed services]
    #[arg(long, env = "SLIPWAY_NATS_URL", hide_env_values = true, value_name = "URL")]
    nats_url: Option<SecretUrl>,
    #[command(flatten)]
    nats_files: NatsFiles,
    /// Check this Postgres directly [default: ask the installed services]
    #[arg(long, env = "SLIPWAY_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<SecretUrl>,
    /// Check this registry [default: the installed builder's]
    #[arg(long, env = "SLIPWAY_REGISTRY", value_name = "SERVER")]
    registry: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

enum Finding {
    Ok(String),
    /// What is wrong, and how to fix it.
    Warning(String, String),
    Failure(String, String),
}

impl Finding {
    fn ok(what: impl Into<String>) -> Self {
        Self::Ok(what.into())
    }

    fn warning(what: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Warning(what.into(), remedy.into())
    }

    fn failure(what: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Failure(what.into(), remedy.into())
    }
}

/// The problems, or else that all is well.
fn or_ok(problems: Vec<Finding>, what: impl Into<String>) -> Vec<Finding> {
    if problems.is_empty() { vec![Finding::ok(what)] } else { problems }
}

type Findings = anyhow::Result<Vec<Finding>>;

#[derive(Default)]
struct Printer {
    has_failed: bool,
}

impl Printer {
    async fn check(
        &mut self,
        name: &str,
        check: impl Future<Output = Findings>,
    ) -> anyhow::Result<()> {
        let findings = tokio::time::timeout(CHECK_TIMEOUT, check).await;
        let findings = findings.unwrap_or_else(|_| Err(anyhow::anyhow!("no answer in a minute")));
        let findings = findings.unwrap_or_else(|error| {
            let what = format!("cannot be checked: {}", error.root_cause());
            vec![Finding::failure(what, "Run this as a cluster administrator.")]
        });
        findings.into_iter().try_for_each(|finding| self.print(name, finding))
    }

    fn print(&mut self, name: &str, finding: Finding) -> anyhow::Result<()> {
        self.has_failed |= matches!(finding, Finding::Failure(..));
        let (label, what, remedy) = match finding {
            Finding::Ok(what) => ("ok", what, None),
            Finding::Warning(what, remedy) => ("warn", what, Some(remedy)),
            Finding::Failure(what, remedy) => ("FAIL", what, Some(remedy)),
        };
        terminal::print(&format!("{label:<5} {name:<9} {what}"))?;
        remedy.map_or(Ok(()), |remedy| terminal::print(&format!("{:<15} {remedy}", "")))
    }
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cluster = args.connection.cluster().await?;
    let version = cluster.client.apiserver_version().await.map_err(|e| cluster.explain(e))?;
    let install = Install::find(&cluster, args.connection.namespace.as_deref()).await?;

    let mut report = Printer::default();
    report.print("cluster", cluster::version(&version))?;
    report.check("CRDs", cluster::crds(&cluster, &install)).await?;
    report.check("rivals", cluster::rivals(&cluster, &install)).await?;
    report.check("services", async { Ok(install.health()) }).await?;
    report.check("rights", rights::check(&cluster, &install)).await?;
    report.check("limits", rights::limits(&cluster, &install)).await?;
    report.check("webhook", cluster::webhook(&cluster, &install)).await?;
    report.check("holding", holding::check(&cluster, &install)).await?;
    report.check("NATS", stores::nats(args, &install)).await?;
    report.check("Postgres", stores::postgres(args, &install)).await?;
    report.check("backup", backup::check(&cluster, &install)).await?;
    report.check("registry", stores::registry(args, &install)).await?;
    Ok(if report.has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
